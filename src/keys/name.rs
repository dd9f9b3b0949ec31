//! Bytes as text that is safe to print and can be read back: redis-cli's quoting.

use std::fmt;
use std::str::FromStr;

use icu_properties::props::{DefaultIgnorableCodePoint, GeneralCategory, GeneralCategoryGroup};
use icu_properties::{CodePointMapData, CodePointSetData};
use serde::{Deserialize, Serialize};

use crate::units::serde_as_text;

/// What people put between the words of a name.
pub const SEPARATORS: &[u8] = b":_/.-|#";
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

/// Any bytes. As text they stand for themselves if they are one visible word, and are quoted if
/// not.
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

    /// Reads a name as it is shown, whether or not a shell has taken its quotes away.
    pub fn from_quoted(text: &[u8]) -> Result<Self, &'static str> {
        if text.starts_with(b"\"") {
            Self::read(text)
        } else {
            Self::read(&[b"\"", text, b"\""].concat())
        }
    }
}

/// Whether a reader sees it, and it has no power over the terminal or the text around it.
pub(super) fn is_visible(letter: char) -> bool {
    const UNSEEN: GeneralCategoryGroup =
        GeneralCategoryGroup::Other.union(GeneralCategoryGroup::Separator);
    if letter.is_ascii() {
        return letter.is_ascii_graphic();
    }
    !UNSEEN.contains(CodePointMapData::<GeneralCategory>::new().get(letter))
        && !CodePointSetData::new::<DefaultIgnorableCodePoint>().contains(letter)
}

/// A space or the like at either end. Control bytes are no result of pasting, but of binary names.
pub(super) fn unseen_end(text: &[u8]) -> Option<char> {
    let ends = [text.first()?, text.last()?];
    if ends.iter().all(|byte| byte.is_ascii_graphic()) {
        return None;
    }
    let text = String::from_utf8_lossy(text);
    let is_unseen = |end: &char| end.is_whitespace() || !(end.is_ascii() || is_visible(*end));
    [text.chars().next()?, text.chars().next_back()?].into_iter().find(is_unseen)
}

/// `bytes` as text, if that shows all that there is to them.
pub(super) fn as_ordinary_text(bytes: &[u8]) -> Option<&str> {
    let text = str::from_utf8(bytes).ok()?;
    text.chars().all(|letter| letter == ' ' || is_visible(letter)).then_some(text)
}

/// Whether `bytes` are written with no quotes around them.
pub(super) fn is_plain(bytes: &[u8]) -> bool {
    let is_special = |byte: &u8| matches!(byte, b' ' | b'"' | b'\'' | b'\\');
    // With no early exit, this is done many bytes at a time.
    let is_plain_ascii =
        bytes.iter().fold(true, |all, byte| all & byte.is_ascii_graphic() & !is_special(byte));
    !bytes.is_empty()
        && (is_plain_ascii || (!bytes.iter().any(is_special) && as_ordinary_text(bytes).is_some()))
}

/// What stands between the quotes.
pub(super) fn write_escaped(out: &mut Vec<u8>, bytes: &[u8]) {
    let write_byte =
        |out: &mut Vec<u8>, byte: u8| match ESCAPES.iter().find(|(escaped, _)| *escaped == byte) {
            Some(&(_, letter)) => out.extend([b'\\', letter]),
            None if (b' '..=b'~').contains(&byte) => out.push(byte),
            None => out.extend(byte.escape_ascii()),
        };
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            let mut buffer = [0; 4];
            let encoded = letter.encode_utf8(&mut buffer).as_bytes();
            if !letter.is_ascii() && is_visible(letter) {
                out.extend_from_slice(encoded);
                continue;
            }
            for byte in encoded {
                write_byte(out, *byte);
            }
        }
        for byte in chunk.invalid() {
            write_byte(out, *byte);
        }
    }
}

fn write_text(out: &mut Vec<u8>, bytes: &[u8]) {
    if is_plain(bytes) {
        return out.extend_from_slice(bytes);
    }
    out.push(b'"');
    write_escaped(out, bytes);
    out.push(b'"');
}

/// Appends a key as one line of a key list.
pub fn write_line(out: &mut Vec<u8>, key: &[u8]) {
    write_text(out, key);
    out.push(b'\n');
}

/// Text from a server, which may quote a key, without anything that could drive a terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c == ' ' || is_visible(c) { c } else { '?' }).collect()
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
        fn any_bytes_print_as_visible_text_and_read_back(bytes in any::<Vec<u8>>()) {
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
    fn ordinary_text_in_any_script_shows_as_it_is() {
        for text in ["用户:1", "café", "cafe\u{301}", "ผู้ใช้", "משתמש", "🔑"]
        {
            assert_eq!(Name(text.into()).to_string(), text);
        }
        assert_eq!(Name(["用户 ".as_bytes(), b"\xff"].concat()).to_string(), r#""用户 \xff""#);
    }

    #[test]
    fn control_direction_and_invisible_characters_stay_escaped() {
        for letter in "\u{85}\u{9b}\u{a0}\u{ad}\u{61c}\u{200b}\u{200f}\u{2028}\u{202e}\u{2066}\u{3000}\u{3164}\u{e000}\u{feff}".chars() {
            let text = Name(format!("a{letter}").into()).to_string();
            assert!(text.is_ascii(), "{text:?}");
        }
    }
}
