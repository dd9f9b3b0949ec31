//! Reads a key list as people have it: lines, redis-cli's numbered output, or a table.

use std::io::{self, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::doubt::Doubt;
use super::line::{ListFormat, Reading};
use super::reader::{LONGEST_LINE, ListError, ListReader};
use super::table::Table;

/// A table's header is looked for in this much.
const HEAD: u64 = 64 << 10;
const USUAL_HEADING: &str = "key";
/// A line that is taken whole can delete no wrong key. This many tell whether a list is misread.
const MOST_WHOLE_DOUBTS: u64 = 10_000;

pub trait ListSink {
    fn key(&mut self, key: &[u8]) -> io::Result<()>;

    fn doubt(&mut self, doubt: &Doubt) -> io::Result<()>;
}

struct Import<'a> {
    format: Option<ListFormat>,
    whole_doubts: u64,
    sink: &'a mut dyn ListSink,
}

/// `db` is the job's, which the rows of a memory report must be for.
pub fn import(
    input: impl Read,
    column: Option<&str>,
    format: Option<ListFormat>,
    db: u32,
    sink: &mut dyn ListSink,
) -> Result<(), ListError> {
    let mut rest = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
    let mut head = Vec::new();
    (&mut rest).take(HEAD).read_to_end(&mut head)?;
    let mut import = Import { format, whole_doubts: 0, sink };
    let table = match column {
        Some(column) => Some(Table::with_column(&head, column)?),
        None if format.is_none() => import.usual_table(&head)?,
        None => None,
    };
    let Some(table) = table else { return import.lines(head.as_slice().chain(rest)) };
    for doubt in table.doubts_of_title(&head) {
        import.sink.doubt(&doubt)?;
    }
    if format.is_none() {
        for doubt in table.doubts_of_first_row(&head) {
            import.sink.doubt(&doubt)?;
        }
    }
    table.read((&head[table.offset..]).chain(rest), db, |line, cell| {
        import.take(&Reading::of_cell(line, cell, format)?)
    })
}

impl Import<'_> {
    /// A table that needs no `--column`: its first line is a header with a column named `key`.
    fn usual_table(&mut self, head: &[u8]) -> Result<Option<Table>, ListError> {
        let Some(table) = Table::with_heading(head, USUAL_HEADING)? else { return Ok(None) };
        let line = table.lines_above + 1;
        if head[..table.offset].trim_ascii().is_empty() {
            // With one column, a line below the header is the same name either way.
            let lines = if table.has_one_column() { 1 } else { usize::MAX };
            for doubt in Table::doubts_of_form(head).take(lines) {
                self.sink.doubt(&doubt)?;
            }
            Ok(Some(table))
        } else if table.has_one_column() {
            Ok(None)
        } else {
            let why = "it looks like a table's header, below other lines. Give --column key if \
                       those are a title, or --list-format raw if each line is a name";
            Err(ListError::at(line, why))
        }
    }

    fn lines(&mut self, input: impl Read) -> Result<(), ListError> {
        let mut lines = ListReader::new(BufReader::with_capacity(HEAD as usize, input));
        while let Some((line, text)) = lines.next_line(LONGEST_LINE)? {
            self.take(&Reading::of_line(line, text, self.format)?)?;
        }
        Ok(())
    }

    fn take(&mut self, reading: &Reading) -> Result<(), ListError> {
        let is_asked = self.format.is_none()
            && (reading.is_unquoted() || self.whole_doubts < MOST_WHOLE_DOUBTS);
        if is_asked && let Some(doubt) = reading.doubt() {
            self.whole_doubts += u64::from(!reading.is_unquoted());
            self.sink.doubt(&doubt)?;
        }
        Ok(self.sink.key(&reading.key)?)
    }
}
