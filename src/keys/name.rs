//! Bytes as text that is safe to print and can be read back: redis-cli's quoting.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::units::serde_as_text;

const LONGEST_EXAMPLE: usize = 200;
const ESCAPES: [(u8, u8); 7] = [
    (b'\\', b'\\'),
    (b'"', b'"'),
    (b'\n', b'n'),
    (b'\r', b'r'),
    (b'\t', b't'),
    (0x07, b'a'),
    (0x08, b'b'),
];

/// Any bytes. As text they stand for themselves if they are plain ASCII, and are quoted if not.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Name(pub Vec<u8>);

impl Name {
    /// Enough of `key` to recognise it by.
    pub fn example(key: &[u8]) -> Self {
        Self(key[..key.len().min(LONGEST_EXAMPLE)].to_vec())
    }

    /// Reads text in quotes as redis-cli does. Other text stands for itself.
    pub(super) fn read(text: &[u8]) -> Result<Self, &'static str> {
        let Some(mut rest) = text.strip_prefix(b"\"") else { return Ok(Self(text.to_vec())) };
        let mut bytes = Vec::with_capacity(rest.len());
        loop {
            let byte;
            (byte, rest) = match rest {
                [b'"', after @ ..] if after.trim_ascii().is_empty() => return Ok(Self(bytes)),
                [b'"', ..] => return Err("text follows the closing quote"),
                [] | [b'\\'] => return Err("the opening quote is never closed"),
                [b'\\', b'x', after @ ..] => {
                    let digit = |index: usize| char::from(*after.get(index)?).to_digit(16);
                    let (high, low) = digit(0).zip(digit(1)).ok_or("\\x needs two hex digits")?;
                    ((high * 16 + low) as u8, &after[2..])
                }
                [b'\\', letter, after @ ..] => {
                    let escape = ESCAPES.iter().find(|(_, known)| known == letter);
                    (escape.ok_or("unknown escape; a backslash is written \\\\")?.0, after)
                }
                [byte, after @ ..] => (*byte, after),
            };
            bytes.push(byte);
        }
    }

    /// One word that gives these bytes to a command in bash or zsh.
    pub fn shell_word(&self) -> String {
        if self.0.iter().all(|byte| (b' '..=b'~').contains(byte)) {
            let text = String::from_utf8_lossy(&self.0);
            shlex::try_quote(&text).expect("printable text has no NUL").into_owned()
        } else {
            format!("$'{}'", self.0.escape_ascii())
        }
    }
}

fn write_text(out: &mut Vec<u8>, bytes: &[u8]) {
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\'' | b'\\');
    // With no early exit, this is done many bytes at a time.
    if bytes.iter().fold(!bytes.is_empty(), |all, byte| all & is_plain(byte)) {
        return out.extend_from_slice(bytes);
    }
    out.push(b'"');
    for &byte in bytes {
        match ESCAPES.iter().find(|(escaped, _)| *escaped == byte) {
            Some(&(_, letter)) => out.extend([b'\\', letter]),
            None if (b' '..=b'~').contains(&byte) => out.push(byte),
            None => out.extend(byte.escape_ascii()),
        }
    }
    out.push(b'"');
}

/// Appends a key as one line of a key list.
pub fn write_line(out: &mut Vec<u8>, key: &[u8]) {
    write_text(out, key);
    out.push(b'\n');
}

/// Text from a server, which may quote a key, without anything that could drive a terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if (' '..='~').contains(&c) { c } else { '?' }).collect()
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = Vec::new();
        write_text(&mut text, &self.0);
        out.pad(&String::from_utf8_lossy(&text))
    }
}

impl std::borrow::Borrow<[u8]> for Name {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::read(text.as_bytes())
    }
}

serde_as_text!(Name);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_bytes_print_as_ascii_and_read_back(bytes in any::<Vec<u8>>()) {
            let text = Name(bytes.clone()).to_string();
            prop_assert_eq!(&printable(&text), &text);
            prop_assert_eq!(text.parse(), Ok(Name(bytes)));
        }
    }

    #[test]
    fn quotes_only_where_needed() {
        assert_eq!(Name(b"user:1".to_vec()).to_string(), "user:1");
        assert_eq!(Name(b"a b\n\0\xff\"".to_vec()).to_string(), r#""a b\n\x00\xff\"""#);
        assert_eq!(Name(Vec::new()).to_string(), r#""""#);
    }

    #[test]
    fn shell_words_stay_one_inert_word() {
        assert_eq!(Name(b"a $(b)".to_vec()).shell_word(), "'a $(b)'");
        assert_eq!(Name(b"it's\x1b\n".to_vec()).shell_word(), r"$'it\'s\x1b\n'");
    }
}
