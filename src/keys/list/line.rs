//! Reads the name in one line of a list, or in one cell of a table.

use serde::{Deserialize, Serialize};

use super::doubt::{Doubt, DoubtKind, QUOTES_ADVICE};
use super::reader::ListError;
use crate::keys::name::{is_plain, unseen_end};
use crate::keys::{Key, Name};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ListFormat {
    /// Each line is a name as it stands, as `redis-cli --scan` writes to a file
    Raw,
    /// Double quotes are no part of a name, and hold escapes, as --log writes
    Quoted,
}

impl ListFormat {
    pub fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Quoted => "quoted",
        }
    }
}

/// A name, and the text that it was read from.
pub(super) struct Reading<'a> {
    pub key: Key,
    line: u64,
    text: &'a [u8],
    is_unquoted: bool,
}

impl<'a> Reading<'a> {
    pub(super) fn of_line(
        line: u64,
        text: &'a [u8],
        format: Option<ListFormat>,
    ) -> Result<Self, ListError> {
        let wrong = |cause: &str| ListError::at(line, cause);
        if memchr::memchr(b'\r', text).is_some() && !text.contains(&0) {
            return Err(wrong(
                "a lone carriage return: end lines with LF or CRLF, and write it in a key as \"\\r\"",
            ));
        }
        if format == Some(ListFormat::Raw) {
            return Self::of_cell(line, text, format);
        }
        let item = numbered_item(text);
        if item.is_some_and(|item| numbered_item(item).is_some() || item.starts_with(b"(")) {
            return Err(wrong(
                "this reply of redis-cli is no plain list of names, as that of KEYS is: make the \
                 list with `redis-cli --scan`",
            ));
        }
        let quoted = item.unwrap_or(text.trim_ascii_start());
        if !quoted.starts_with(b"\"") {
            return Self::of_cell(line, text, format);
        }
        let key = Name::read(quoted).map_err(|why| wrong(&format!("{why}. {QUOTES_ADVICE}")))?.0;
        // `--log` would not have quoted it, and a JSON serializer makes such names.
        let is_needless = item.is_none() && is_plain(&key) && !quoted.contains(&b'\\');
        if is_needless && format.is_none() {
            let name = Name::example(&key);
            return Err(wrong(&format!(
                "\"{name}\" can be the key {name}, or a key with those quotes in its name. {QUOTES_ADVICE}"
            )));
        }
        Ok(Self { key, line, text, is_unquoted: true })
    }

    /// The table's own quoting has been taken away.
    pub(super) fn of_cell(
        line: u64,
        text: &'a [u8],
        format: Option<ListFormat>,
    ) -> Result<Self, ListError> {
        let wrong = |cause: &str| ListError::at(line, cause);
        if format != Some(ListFormat::Raw) && memchr::memchr(0, text).is_some() {
            return Err(wrong(
                "a NUL byte: save the list as UTF-8 text or CSV, and write NUL in a key as \"\\x00\"",
            ));
        }
        if format == Some(ListFormat::Quoted) && text.starts_with(b"\"") {
            let key = Name::read(text).map_err(wrong)?.0;
            return Ok(Self { key, line, text, is_unquoted: true });
        }
        if let Some(unseen) = unseen_end(text).filter(|_| format != Some(ListFormat::Raw)) {
            let what = match unseen {
                ' ' => "a space".into(),
                '\t' => "a tab".into(),
                '\u{a0}' | '\u{202f}' => "a no-break space".into(),
                _ => format!("the invisible character U+{:04X}", u32::from(unseen)),
            };
            return Err(wrong(&format!(
                "{what} at the start or end of {}: remove it, or give --list-format raw if it is \
                 part of the name",
                Name::example(text)
            )));
        }
        Ok(Self { key: text.into(), line, text, is_unquoted: false })
    }

    pub(super) fn is_unquoted(&self) -> bool {
        self.is_unquoted
    }

    pub(super) fn doubt(&self) -> Option<Doubt> {
        if self.is_unquoted {
            Some(Doubt::of_literal(self.line, DoubtKind::Quotes, self.text))
        } else {
            Doubt::of_whole(self.line, self.text)
        }
    }
}

/// What follows the `12) ` that redis-cli puts before each element of a reply.
fn numbered_item(text: &[u8]) -> Option<&[u8]> {
    let text = text.trim_ascii_start();
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    text[digits..].strip_prefix(b") ").filter(|_| digits > 0)
}
