//! Writing to a terminal or pipe that may have gone away, which must not stop a job midway.

use std::fmt::Display;
use std::io::Write;

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

pub(super) fn result(text: impl Display) {
    writeln!(std::io::stdout(), "{text}").ok();
}

pub(super) fn aside(text: impl Display) {
    writeln!(std::io::stderr(), "{text}").ok();
}

/// A heading that starts with `>` aligns its column to the right.
pub(super) fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(headings.iter().map(|heading| heading.trim_start_matches('>')));
    table.add_rows(rows);
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

impl super::arguments::Json {
    pub(super) fn print<T: Serialize>(self, value: &T, as_text: impl FnOnce(&T) -> String) {
        if self.json {
            result(serde_json::to_string(value).expect("reports have only text keys"));
        } else {
            result(as_text(value));
        }
    }
}
