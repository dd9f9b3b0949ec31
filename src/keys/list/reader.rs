//! Reads a list of keys, one a line, in flat memory.

use std::io::{self, BufRead, Read};

use crate::keys::{Key, Name};

/// Far above any real key, and small enough that a file with no line ends is refused quickly.
const LONGEST_LINE: u64 = 4 << 20;
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

#[derive(Debug, thiserror::Error)]
pub enum ListError {
    #[error("line {line}: {cause}")]
    Line { line: u64, cause: &'static str },
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Debug)]
pub struct ListReader<R> {
    input: R,
    text: Vec<u8>,
    line: u64,
    consumed: u64,
}

impl<R: BufRead> ListReader<R> {
    pub fn new(input: R) -> Self {
        Self { input, text: Vec::new(), line: 0, consumed: 0 }
    }

    /// How many bytes the keys so far took.
    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    /// The latest key, as it stood in the list.
    pub fn line(&self) -> &[u8] {
        &self.text
    }

    pub fn next_key(&mut self) -> Result<Option<Key>, ListError> {
        loop {
            self.text.clear();
            let length = (&mut self.input).take(LONGEST_LINE).read_until(b'\n', &mut self.text)?;
            if length == 0 {
                return Ok(None);
            }
            self.line += 1;
            self.consumed += length as u64;
            let key = read_line(&self.text)
                .map_err(|cause| ListError::Line { line: self.line, cause })?;
            if key.is_some() {
                return Ok(key);
            }
        }
    }
}

fn read_line(line: &[u8]) -> Result<Option<Key>, &'static str> {
    if line.len() as u64 == LONGEST_LINE {
        return Err("the line is longer than 4 MiB");
    }
    // On any line, because lists get joined with `cat`.
    let text = line.strip_prefix(UTF8_BOM).unwrap_or(line);
    let text = text.strip_suffix(b"\n").unwrap_or(text);
    let text = text.strip_suffix(b"\r").unwrap_or(text);
    if text.trim_ascii().is_empty() {
        Ok(None)
    } else if memchr::memchr(0, text).is_some() {
        Err("a NUL byte: save the list as UTF-8, not UTF-16, and write NUL in a key as \"\\x00\"")
    } else if memchr::memchr(b'\r', text).is_some() {
        Err("a lone carriage return: end lines with LF or CRLF, and write it in a key as \"\\r\"")
    } else if text.trim_ascii_start().starts_with(b"\"") {
        Name::read(text.trim_ascii_start()).map(|name| Some(name.0))
    } else if text.trim_ascii() != text {
        Err("space at the start or end: remove it, or put the key in double quotes")
    } else {
        Ok(Some(text.to_vec()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::keys::write_line;
    use crate::testing::seeded;

    fn read(text: &[u8]) -> Result<Vec<Key>, String> {
        let mut reader = ListReader::new(text);
        std::iter::from_fn(|| reader.next_key().map_err(|error| error.to_string()).transpose())
            .collect()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_bytes_give_an_error_or_keys_that_can_be_logged_again(
            bytes in prop::collection::vec(prop::sample::select(&b"\"\"\\\\xnaf0 \n\n\r\0\xef\xbb\xbf"[..]), 0..24),
        ) {
            match read(&bytes) {
                Err(error) => prop_assert!(error.starts_with("line ")),
                Ok(keys) => {
                    let mut log = Vec::new();
                    keys.iter().for_each(|key| write_line(&mut log, key));
                    prop_assert_eq!(read(&log), Ok(keys));
                }
            }
        }

        #[test]
        fn reads_back_what_a_log_wrote(keys in any::<Vec<Key>>()) {
            let mut log = Vec::new();
            keys.iter().for_each(|key| write_line(&mut log, key));
            prop_assert_eq!(read(&log), Ok(keys));
        }
    }

    #[test]
    fn line_ends_bom_and_blank_lines_make_no_difference() {
        let clean = read(b"a\n\"b c\"\nd e\n").unwrap();
        assert_eq!(clean, [&b"a"[..], b"b c", b"d e"]);
        assert_eq!(read(b"\xef\xbb\xbfa\r\n\r\n  \r\n\"b c\" \r\nd e").unwrap(), clean);
    }

    #[test]
    fn an_unreadable_line_is_named() {
        for line in [&b"\"open"[..], b"\"a\"b", b"\"\\xZ1\"", b"\"\\q\"", b"a\0b\0", b"a\rb", b"a "]
        {
            let error = read(&[b"fine\n\n", line].concat()).unwrap_err();
            assert!(error.starts_with("line 3: "), "{error}");
        }
        assert!(read(&vec![b'a'; 5 << 20]).unwrap_err().contains("4 MiB"));
    }
}
