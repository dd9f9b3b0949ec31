//! Lines whose text alone does not say which key is meant. The server is asked about each before
//! any change. Its answer can stop the job, but never makes it take another key.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::keys::Name;
use crate::keys::name::{as_ordinary_text, is_visible};
use crate::keys::slips::has_byte_escape;

/// Enough for the key's column in any report.
const MOST_PARTS: usize = 64;
const CELL_ENDS: [char; 4] = [',', ';', '\t', '|'];
/// What a name gets around it in code, in a chat or in a word processor.
const WRAPPING: [char; 11] = ['"', '\'', '`', '[', ']', '“', '”', '„', '‘', '’', ' '];

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Doubt {
    pub line: u64,
    pub kind: DoubtKind,
    /// If one of these is a key, the line may mean that one.
    pub rivals: Vec<Name>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DoubtKind {
    /// Its quotes were taken away, and may be part of the name.
    Quotes,
    /// It was taken for a line of a table, and may be one name.
    Table,
    /// It was left out as a title above the header, and may be a row.
    Title,
    /// Its cell was taken for a key, and may be a heading.
    Heading,
    /// It was taken for a table's only row, and may be several names.
    LoneRow,
    /// It was taken whole, and may be more than a name. There is no doubt if this key exists.
    Whole(Name),
}

impl Doubt {
    pub(super) fn of_literal(line: u64, kind: DoubtKind, text: &[u8]) -> Self {
        Self { line, kind, rivals: vec![Name(text.into())] }
    }

    /// `None` if `text` can be nothing but one name.
    pub(super) fn of_whole(line: u64, text: &[u8]) -> Option<Self> {
        let is_clear = |byte: &u8| byte.is_ascii_graphic() && !b",;|\"'`[]\\".contains(byte);
        if text.iter().fold(true, |all, byte| all & is_clear(byte)) {
            return None;
        }
        // What is no UTF-8 may be a spreadsheet's plain CSV.
        let decoded = match str::from_utf8(text) {
            Ok(decoded) => decoded.into(),
            Err(_) => encoding_rs::WINDOWS_1252.decode_without_bom_handling(text).0,
        };
        let as_seen = |letter: char| match letter {
            '\t' => Some(letter),
            _ if letter.is_whitespace() => Some(' '),
            _ => is_visible(letter).then_some(letter),
        };
        let seen: String = decoded.chars().filter_map(as_seen).collect();
        let cells = seen.split(CELL_ENDS).take(MOST_PARTS);
        let words = seen.split(|it| CELL_ENDS.contains(&it) || WRAPPING.contains(&it));
        let words = words.filter(|word| !word.is_empty()).take(MOST_PARTS);
        // A name can have one of the signs in it while another ends its cell.
        let wider_cells = [',', ';', '\t', '"'].map(|end| seen.split(end).take(MOST_PARTS));
        let parts = cells.chain(words).chain(wider_cells.into_iter().flatten());
        let unescaped = has_byte_escape(text).then(|| Name::from_quoted(text).ok());
        let mut rivals = Vec::from_iter(unescaped.flatten());
        for part in [&seen[..]].into_iter().chain(parts) {
            let rival = Name(part.trim_matches(WRAPPING).into());
            if !rival.0.is_empty() && rival.0 != text && !rivals.contains(&rival) {
                rivals.push(rival);
            }
        }
        let kind = DoubtKind::Whole(Name(text.into()));
        (!rivals.is_empty()).then_some(Self { line, kind, rivals })
    }

    /// What the operator is told when `rival` has turned out to be a key.
    pub fn objection(&self, rival: &Name) -> impl fmt::Display {
        let rival = Name::example(&rival.0);
        let cause = match &self.kind {
            DoubtKind::Quotes => format!(
                "its quotes may be part of the name, since the key {rival} exists. {QUOTES_ADVICE}"
            ),
            DoubtKind::Table => format!(
                "it may be part of a table, or the key {rival}, which exists. Give --column for \
                 a table, or --list-format raw if each line is a name"
            ),
            DoubtKind::Title => format!(
                "it stands above the header, where it would be left out, but the key {rival} \
                 exists. Move the header to the top, or remove the line"
            ),
            DoubtKind::Heading => format!(
                "{rival} may be a heading, or the key of that name, which exists. Give the heading \
                 as --column, or add --list-format raw if the table has no header"
            ),
            DoubtKind::LoneRow => format!(
                "only one cell of it would be taken, but the key {rival} exists too. Put one name \
                 on each line, or add --list-format raw if it is a table of one row"
            ),
            DoubtKind::Whole(text) if has_byte_escape(&text.0) => format!(
                "there is no key with its backslashes, but there is {rival}. Escapes are read only \
                 between double quotes, so write each such name like that on a line of its own"
            ),
            DoubtKind::Whole(text)
                if as_ordinary_text(&text.0).is_none() && !text.0.contains(&b'\t') =>
            {
                format!(
                    "there is no key {}, but there is {rival}. Remove the invisible characters and \
                 save the list as UTF-8, or give --list-format raw if it is right as it stands",
                    Name::example(&text.0)
                )
            }
            DoubtKind::Whole(text) => format!(
                "there is no key {}, but there is {rival}. Give --column if the list is a table, \
                 put one name on each line, or give --list-format raw if it is right as it stands",
                Name::example(&text.0)
            ),
        };
        format!("the key list, line {}: {cause}", self.line)
    }
}

pub(super) const QUOTES_ADVICE: &str = "Give --list-format raw if the quotes belong to the names, \
                                        --list-format quoted if they do not, or --column for a table";
