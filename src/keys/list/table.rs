//! Finds the keys' column in a CSV or TSV file, and reads it.

use std::io::Read;
use std::num::NonZeroUsize;

use csv::{ByteRecord, ReaderBuilder};

use super::doubt::{Doubt, DoubtKind};
use super::reader::{LONGEST_LINE, ListError, UTF8_BOM, content};
use crate::keys::Name;

/// Reports put a title, a date or an Excel `sep=` line above the header.
const MOST_TITLE_LINES: usize = 20;
const DELIMITERS: [u8; 3] = *b",;\t";
/// For a table of one column. No text has it.
const NO_DELIMITER: u8 = 0;

#[derive(Debug)]
pub(super) struct Table {
    delimiter: u8,
    /// The header, or the first row of a table that has none.
    first_row: ByteRecord,
    has_header: bool,
    has_crlf: bool,
    column: usize,
    /// The bytes and the lines above the first row.
    pub offset: usize,
    pub lines_above: u64,
}

/// The first lines that are not blank, each with its offset and the number of lines above it.
fn first_lines(head: &[u8]) -> impl Iterator<Item = (usize, u64, &[u8])> {
    let mut offset = 0;
    let lines = head.split_inclusive(|byte| *byte == b'\n').zip(0..).map(move |(line, above)| {
        offset += line.len();
        (offset - line.len(), above, line)
    });
    lines.filter(|(_, _, line)| !line.trim_ascii().is_empty()).take(MOST_TITLE_LINES)
}

fn reader<R: Read>(input: R, delimiter: u8) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(input)
}

/// Each way to cut `line` into several cells, or else the line as one cell.
fn cuts(line: &[u8]) -> Vec<(u8, ByteRecord)> {
    let cut = |delimiter| Some((delimiter, reader(line, delimiter).byte_records().next()?.ok()?));
    let several = DELIMITERS.into_iter().filter_map(cut).filter(|(_, cells)| cells.len() > 1);
    let several: Vec<_> = several.collect();
    if several.is_empty() { cut(NO_DELIMITER).into_iter().collect() } else { several }
}

fn heading(cell: &[u8]) -> String {
    let cell = cell.strip_prefix(UTF8_BOM).unwrap_or(cell);
    String::from_utf8_lossy(cell).trim().to_lowercase()
}

fn places_of(name: &str, row: &ByteRecord) -> Vec<usize> {
    let name = heading(name.as_bytes());
    (0..row.len()).filter(|place| heading(&row[*place]) == name).collect()
}

impl Table {
    /// `column` is a heading, or a number from 1 for a table with no header.
    pub(super) fn with_column(head: &[u8], column: &str) -> Result<Self, ListError> {
        if let Some(table) = Self::with_heading(head, column)? {
            return Ok(table);
        }
        let Some((offset, lines_above, line)) = first_lines(head).next() else {
            return Err(ListError::Whole("it is empty, so it has no columns".into()));
        };
        let wrong = |cause: String| ListError::at(lines_above + 1, cause);
        let mut cuts = cuts(line);
        let Ok(number) = column.parse::<NonZeroUsize>() else {
            let widest = cuts.iter().map(|(_, cells)| cells).max_by_key(|cells| cells.len());
            let cells = widest.into_iter().flatten().take(MOST_TITLE_LINES);
            let cells: Vec<String> = cells.map(|cell| Name::example(cell).to_string()).collect();
            return Err(wrong(format!(
                "no column is named {}: the first row has {}. For a table with no header, give \
                 the column's number",
                Name::example(column.as_bytes()),
                cells.join(", ")
            )));
        };
        let (Some((delimiter, first_row)), None) = (cuts.pop(), cuts.pop()) else {
            let why = "it has more than one of commas, semicolons and tabs, so its cells cannot \
                       be told: add a header, and name the column";
            return Err(wrong(why.into()));
        };
        if number.get() > first_row.len() {
            return Err(wrong(format!("there is no column {number}: it has {}", first_row.len())));
        }
        let column = number.get() - 1;
        let has_header = heading(&first_row[column]) == "key";
        let has_crlf = line.ends_with(b"\r\n");
        Ok(Self { delimiter, first_row, has_header, has_crlf, column, offset, lines_above })
    }

    pub(super) fn with_heading(head: &[u8], name: &str) -> Result<Option<Self>, ListError> {
        for (offset, lines_above, line) in first_lines(head) {
            let with_it =
                cuts(line).into_iter().filter(|(_, row)| !places_of(name, row).is_empty());
            let Some((delimiter, first_row)) = with_it.max_by_key(|(_, row)| row.len()) else {
                continue;
            };
            let [column] = places_of(name, &first_row)[..] else {
                let why = format!("several columns are named {}", Name::example(name.as_bytes()));
                return Err(ListError::at(lines_above + 1, why));
            };
            let has_crlf = line.ends_with(b"\r\n");
            return Ok(Some(Self {
                delimiter,
                first_row,
                has_header: true,
                has_crlf,
                column,
                offset,
                lines_above,
            }));
        }
        Ok(None)
    }

    pub(super) fn has_one_column(&self) -> bool {
        self.first_row.len() == 1
    }

    /// The lines of `head` that are taken for a table's, and may each be one name.
    pub(super) fn doubts_of_form(head: &[u8]) -> impl Iterator<Item = Doubt> {
        first_lines(head)
            .map(|(_, above, line)| Doubt::of_literal(above + 1, DoubtKind::Table, content(line)))
    }

    /// The lines above the header, which are left out as a title, and may be rows.
    pub(super) fn doubts_of_title(&self, head: &[u8]) -> impl Iterator<Item = Doubt> {
        first_lines(&head[..self.offset]).filter_map(|(_, above, line)| {
            let cells = reader(line, self.delimiter).byte_records().next()?.ok()?;
            Some(Doubt::of_literal(above + 1, DoubtKind::Title, cells.get(self.column)?))
        })
    }

    /// What is taken for the first row of a table with no header may be something else.
    pub(super) fn doubts_of_first_row(&self, head: &[u8]) -> Vec<Doubt> {
        if self.has_header {
            return Vec::new();
        }
        let line = self.lines_above + 1;
        let cell = &self.first_row[self.column];
        if first_lines(head).nth(1).is_none() {
            let others =
                self.first_row.iter().filter(|other| *other != cell).take(MOST_TITLE_LINES);
            return others
                .map(|other| Doubt::of_literal(line, DoubtKind::LoneRow, other))
                .collect();
        }
        let is_worded = heading(cell).chars().all(|it| it.is_alphabetic() || " _-".contains(it));
        Vec::from_iter(is_worded.then(|| Doubt::of_literal(line, DoubtKind::Heading, cell)))
    }

    /// `input` begins at the first row. `take` is given each key's line and cell.
    pub(super) fn read(
        &self,
        input: impl Read,
        db: u32,
        mut take: impl FnMut(u64, &[u8]) -> Result<(), ListError>,
    ) -> Result<(), ListError> {
        let db_columns =
            ["database", "db"].iter().flat_map(|name| places_of(name, &self.first_row));
        let db_column = db_columns.filter(|_| self.has_header).find(|it| *it != self.column);
        let last_end: &[u8] = if self.has_crlf { b"\r\n" } else { b"\n" };
        let mut rows = reader(input.chain(last_end).take(LONGEST_LINE), self.delimiter);
        let mut row = ByteRecord::new();
        while rows.read_byte_record(&mut row).map_err(std::io::Error::from)? {
            let line = self.line_of(&row, rows.position());
            let wrong = |cause: String| Err(ListError::at(line, cause));
            if rows.get_ref().limit() == 0 {
                return wrong("the row is longer than 4 MiB: is a quote never closed?".into());
            }
            rows.get_mut().set_limit(LONGEST_LINE);
            if self.is_no_data(&row) {
                continue;
            }
            if self.may_be_several_rows(&row) {
                return wrong(
                    "a quote here takes in later lines, which may be rows with keys of their own: \
                     remove the quote if it is a stray one, or else the cell's line breaks"
                        .into(),
                );
            }
            if row.len() != self.first_row.len() {
                return wrong(format!(
                    "the first row has {} cells and this one has {}, so its key cannot be told",
                    self.first_row.len(),
                    row.len()
                ));
            }
            if row[self.column].is_empty() {
                return wrong("the key's cell is empty: fill it in, or remove the row".into());
            }
            let its_db = db_column.and_then(|column| db_number(&row[column]));
            if let Some(its_db) = its_db.filter(|its_db| *its_db != db) {
                return wrong(format!(
                    "this key is in db {its_db}, and the job is for db {db}: give --db, with a \
                     list of one db's rows"
                ));
            }
            take(line, &row[self.column])?;
        }
        Ok(())
    }

    /// A stray quote makes one cell of all up to the next quote, or to the end of the file.
    fn may_be_several_rows(&self, row: &ByteRecord) -> bool {
        if memchr::memchr2(b'\n', b'\r', row.as_slice()).is_none() {
            return false;
        }
        let text = row.iter().collect::<Vec<_>>().join(&self.delimiter);
        let is_a_row = |line: &[u8]| {
            let cells = line.split(|byte| *byte == self.delimiter).count();
            !line.is_empty() && cells >= self.first_row.len()
        };
        let mut lines = text.split(|byte| b"\r\n".contains(byte));
        lines.next().is_some_and(is_a_row) && lines.any(is_a_row)
    }

    /// Tables get joined with `cat`, so a header can come again.
    fn is_no_data(&self, row: &ByteRecord) -> bool {
        let may_be_header = self.has_header
            && row.get(self.column).is_some_and(|it| it.ends_with(&self.first_row[self.column]));
        (may_be_header && row.iter().map(heading).eq(self.first_row.iter().map(heading)))
            || row.as_slice().trim_ascii().is_empty()
    }

    /// The reader does not say where a row begins, past blank lines, so this counts back from its
    /// end. It has read the row's own LF, but not that of a CRLF, and an open quote takes that in.
    fn line_of(&self, row: &ByteRecord, after: &csv::Position) -> u64 {
        let inner_ends = memchr::memchr_iter(b'\n', row.as_slice()).count() as u64;
        let own_end = u64::from(!self.has_crlf && !row.as_slice().ends_with(b"\n"));
        self.lines_above + (after.line() - inner_ends).saturating_sub(own_end).max(1)
    }
}

fn db_number(cell: &[u8]) -> Option<u32> {
    let text = str::from_utf8(cell).ok()?.trim();
    text.strip_prefix("db").unwrap_or(text).parse().ok()
}
