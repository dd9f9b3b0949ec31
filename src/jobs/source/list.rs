//! The job's own copy of a key list.

use std::io::{self, BufRead, BufReader};
use std::sync::Arc;

use super::part::{Offsets, Page, Part};
use crate::disk::{DiskFile, FileReader};
use crate::jobs::interrupt::Failure;
use crate::keys::{ListError, ListReader};

pub(super) struct ListSource {
    file: Arc<dyn DiskFile>,
    open: Option<Stretch>,
}

struct Stretch {
    start: u64,
    end: u64,
    reader: ListReader<BufReader<FileReader>>,
}

pub(super) fn unreadable(error: impl std::fmt::Display) -> Failure {
    Failure::disk("read the job's key list", error)
}

/// Cuts a list at line ends, into as many parts as `parts` says for its length.
pub(super) fn cut(file: &Arc<dyn DiskFile>, parts: impl Fn(u64) -> u64) -> io::Result<Vec<Part>> {
    let length = file.length()?;
    let parts = parts(length);
    let mut stretches = Vec::new();
    let mut first = 0;
    for number in 1..=parts {
        let near = length * number / parts;
        let mut rest = BufReader::new(FileReader { file: file.clone(), range: near..length });
        let end = near + rest.skip_until(b'\n')? as u64;
        stretches.push(Part::List((first..end).into()));
        first = end;
    }
    Ok(stretches)
}

impl ListSource {
    pub(super) fn new(file: Arc<dyn DiskFile>) -> Self {
        Self { file, open: None }
    }

    pub(super) fn read(&mut self, offsets: &mut Offsets, wanted: usize) -> Result<Page, ListError> {
        let Offsets { next, end, .. } = *offsets;
        self.open.take_if(|open| open.start + open.reader.consumed() != next || open.end != end);
        let Stretch { start, reader, .. } = self.open.get_or_insert_with(|| {
            let bytes = FileReader { file: self.file.clone(), range: next..end };
            Stretch { start: next, end, reader: ListReader::new(BufReader::new(bytes)) }
        });
        let keys = std::iter::from_fn(|| reader.next_key().transpose()).take(wanted);
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        offsets.next = *start + reader.consumed();
        let is_last = keys.len() < wanted;
        Ok(Page::of(keys, is_last))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::{Disk, Opening, SystemDisk};

    #[test]
    fn parts_hold_each_line_once_even_where_one_line_spans_several() {
        let mut keys: Vec<Vec<u8>> = (0..100_000).map(|n| format!("key:{n}").into()).collect();
        keys[50_000] = vec![b'x'; 1 << 20];
        let list = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&list, keys.join(&b'\n')).unwrap();
        let file = SystemDisk.open(list.path(), Opening::Read).unwrap();
        let mut source = ListSource::new(file.clone());
        let mut read = Vec::new();
        for part in cut(&file, |_| 7).unwrap() {
            let Part::List(mut offsets) = part else { panic!("{part:?}") };
            while offsets.next < offsets.end {
                let page = source.read(&mut offsets, 777).unwrap();
                read.extend(page.items.into_iter().map(|item| item.key));
            }
        }
        assert!(read == keys);
    }
}
