//! Reads lines, and a list in the form that `--log` writes, in flat memory.

use std::io::{self, BufRead, Read};

use crate::keys::{Key, Name};

/// Far above any real key, and small enough that a file with no line ends is refused quickly.
pub(super) const LONGEST_LINE: u64 = 4 << 20;
/// A key that fills such a line, with each byte escaped.
const LONGEST_QUOTED_LINE: u64 = 4 * LONGEST_LINE + 4;
pub(super) const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

#[derive(Debug, thiserror::Error)]
pub enum ListError {
    #[error("line {line}: {cause}")]
    Line { line: u64, cause: String },
    #[error("{0}")]
    Whole(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl ListError {
    pub(super) fn at(line: u64, cause: impl Into<String>) -> Self {
        Self::Line { line, cause: cause.into() }
    }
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

    pub fn next_key(&mut self) -> Result<Option<Key>, ListError> {
        let Some((line, text)) = self.next_line(LONGEST_QUOTED_LINE)? else { return Ok(None) };
        let name = Name::read(text.trim_ascii_start()).map_err(|why| ListError::at(line, why))?;
        Ok(Some(name.0))
    }

    /// The next line that is not blank, with its number.
    pub(super) fn next_line(&mut self, longest: u64) -> Result<Option<(u64, &[u8])>, ListError> {
        loop {
            self.text.clear();
            let length = (&mut self.input).take(longest).read_until(b'\n', &mut self.text)?;
            if length == 0 {
                return Ok(None);
            }
            self.line += 1;
            self.consumed += length as u64;
            if length as u64 == longest {
                return Err(ListError::at(self.line, "the line is longer than 4 MiB"));
            }
            if !content(&self.text).trim_ascii().is_empty() {
                return Ok(Some((self.line, content(&self.text))));
            }
        }
    }
}

pub(super) fn content(line: &[u8]) -> &[u8] {
    // On any line, because lists get joined with `cat`.
    let text = line.strip_prefix(UTF8_BOM).unwrap_or(line);
    let text = text.strip_suffix(b"\n").unwrap_or(text);
    text.strip_suffix(b"\r").unwrap_or(text)
}
