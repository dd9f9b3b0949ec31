//! Pages from the job's copy of a key list.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Take};
use std::path::{Path, PathBuf};

use super::{MOST_RANGES, Page, Part};
use crate::jobs::interrupt::Interrupt;
use crate::keys::{ListError, ListReader};

/// Many batches, so that few of them go unfilled.
const BYTES_PER_PART: u64 = 256 << 10;

pub(super) struct ListSource {
    path: PathBuf,
    open: Option<Stretch>,
}

struct Stretch {
    start: u64,
    end: u64,
    reader: ListReader<BufReader<Take<File>>>,
}

fn unreadable(error: impl std::fmt::Display) -> Interrupt {
    Interrupt::disk("read the job's key list", error)
}

impl Part {
    /// Cuts a list at line ends. One that must be taken `in_order` stays whole.
    pub(in crate::jobs) fn of_list(path: &Path, in_order: bool) -> Result<Vec<Self>, Interrupt> {
        let cut = || -> io::Result<Vec<Self>> {
            let (length, mut file) = (path.metadata()?.len(), BufReader::new(File::open(path)?));
            let parts = if in_order { 1 } else { (length / BYTES_PER_PART).clamp(1, MOST_RANGES) };
            let mut first = 0;
            let part = |number| {
                let near = file.seek(SeekFrom::Start(length * number / parts))?;
                let end = near + file.skip_until(b'\n')? as u64;
                Ok(Self::List { offset: first, first: std::mem::replace(&mut first, end), end })
            };
            (1..=parts).map(part).collect()
        };
        cut().map_err(unreadable)
    }
}

impl ListSource {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, open: None }
    }

    pub(super) fn read(
        &mut self,
        offset: &mut u64,
        end: u64,
        wanted: usize,
    ) -> Result<Page, Interrupt> {
        self.try_read(offset, end, wanted).map_err(unreadable)
    }

    fn try_read(&mut self, offset: &mut u64, end: u64, wanted: usize) -> Result<Page, ListError> {
        self.open.take_if(|open| (open.start + open.reader.consumed(), open.end) != (*offset, end));
        let Stretch { start, reader, .. } = match &mut self.open {
            Some(open) => open,
            None => {
                let mut file = File::open(&self.path)?;
                file.seek(SeekFrom::Start(*offset))?;
                let reader = ListReader::new(BufReader::new(file.take(end - *offset)));
                self.open.insert(Stretch { start: *offset, end, reader })
            }
        };
        let keys = std::iter::from_fn(|| reader.next_key().transpose()).take(wanted);
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        *offset = *start + reader.consumed();
        let read = keys.len();
        Ok((keys, read, read < wanted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys_of(path: &Path, parts: Vec<Part>) -> Vec<Vec<u8>> {
        let (mut source, mut keys) = (ListSource::new(path.into()), Vec::new());
        for part in parts {
            let Part::List { mut offset, end, .. } = part else { panic!("{part:?}") };
            while offset < end {
                keys.extend(source.read(&mut offset, end, 777).unwrap().0);
            }
        }
        keys
    }

    #[test]
    fn parts_hold_each_line_once_even_where_one_line_spans_several() {
        let mut keys: Vec<Vec<u8>> = (0..100_000).map(|n| format!("key:{n}").into()).collect();
        keys[50_000] = vec![b'x'; 1 << 20];
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, keys.join(&b'\n')).unwrap();
        let parts = Part::of_list(file.path(), false).unwrap();
        assert!(parts.len() > 4);
        assert!(keys_of(file.path(), parts) == keys);
        assert_eq!(Part::of_list(file.path(), true).unwrap().len(), 1);
    }

    #[test]
    fn a_checkpoint_with_no_first_offset_starts_its_part_at_zero() {
        let part: Part = serde_json::from_str(r#"{"list": {"offset": 10, "length": 40}}"#).unwrap();
        assert_eq!(part, Part::List { first: 0, offset: 10, end: 40 });
    }
}
