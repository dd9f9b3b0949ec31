//! Pages from the job's copy of a key list.

use std::fs::File;
use std::io::{BufReader, Seek, SeekFrom};
use std::path::PathBuf;

use super::Page;
use crate::jobs::interrupt::Interrupt;
use crate::keys::{ListError, ListReader};

pub(super) struct ListSource {
    path: PathBuf,
    /// With the offset at which it was opened.
    reader: Option<(u64, ListReader<BufReader<File>>)>,
}

impl ListSource {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, reader: None }
    }

    pub(super) fn read(&mut self, offset: &mut u64, wanted: usize) -> Result<Page, Interrupt> {
        self.try_read(offset, wanted)
            .map_err(|error| Interrupt::disk("read the job's key list", error))
    }

    fn try_read(&mut self, offset: &mut u64, wanted: usize) -> Result<Page, ListError> {
        let (opened_at, reader) = match &mut self.reader {
            Some(open) => open,
            None => {
                let mut file = File::open(&self.path)?;
                file.seek(SeekFrom::Start(*offset))?;
                self.reader.insert((*offset, ListReader::new(BufReader::new(file))))
            }
        };
        let keys = std::iter::from_fn(|| reader.next_key().transpose()).take(wanted);
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        *offset = *opened_at + reader.consumed();
        let read = keys.len();
        Ok((keys, read, read < wanted))
    }
}
