//! Makes the job's own copy of a key list, so that all of it is known to be readable before any
//! change, and later edits cannot shift a checkpoint. The copy has each key once.

use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::sync::Arc;

use super::repeats::{RepeatFinder, Repeats};
use crate::disk::{DiskFile, FileReader, FileWriter};
use crate::keys::{Doubt, ListError, ListSink, Selection, import, write_line};

const BUFFER: usize = 64 << 10;

/// New and empty files.
pub struct ListFiles {
    pub keys: Arc<dyn DiskFile>,
    /// Gets one `Doubt` a line, in JSON.
    pub doubts: Arc<dyn DiskFile>,
    pub scratch: Arc<dyn DiskFile>,
}

pub struct Imported {
    pub keys: u64,
    pub repeats: u64,
}

struct Copier {
    keys: BufWriter<FileWriter>,
    doubts: BufWriter<FileWriter>,
    finder: RepeatFinder,
    line: Vec<u8>,
}

impl ListSink for Copier {
    fn key(&mut self, key: &[u8]) -> io::Result<()> {
        self.line.clear();
        write_line(&mut self.line, key);
        self.keys.write_all(&self.line)?;
        self.finder.add(key)
    }

    fn doubt(&mut self, doubt: &Doubt) -> io::Result<()> {
        serde_json::to_writer(&mut self.doubts, doubt)?;
        self.doubts.write_all(b"\n")
    }
}

fn writer(file: &Arc<dyn DiskFile>) -> BufWriter<FileWriter> {
    BufWriter::with_capacity(BUFFER, FileWriter { file: file.clone(), offset: 0 })
}

pub fn import_list(
    source: Arc<dyn DiskFile>,
    select: &Selection,
    files: ListFiles,
) -> Result<Imported, ListError> {
    if source.is_stream() {
        return Err(io::Error::other("it is no regular file").into());
    }
    let mut copier = Copier {
        keys: writer(&files.keys),
        doubts: writer(&files.doubts),
        finder: RepeatFinder::new(files.scratch, source.length()?),
        line: Vec::new(),
    };
    let db = select.db.unwrap_or(0);
    import(
        FileReader::whole(source)?,
        select.column.as_deref(),
        select.list_format,
        db,
        &mut copier,
    )?;
    copier.keys.flush()?;
    copier.doubts.flush()?;
    let lines = copier.finder.keys();
    let repeats = copier.finder.finish()?;
    if repeats.count > 0 {
        remove_lines(&files.keys, &repeats)?;
    }
    files.keys.sync()?;
    files.doubts.sync()?;
    Ok(Imported { keys: lines - repeats.count, repeats: repeats.count })
}

/// In place: what is written never overtakes what is read.
fn remove_lines(file: &Arc<dyn DiskFile>, repeats: &Repeats) -> io::Result<()> {
    let mut lines = BufReader::with_capacity(BUFFER, FileReader::whole(file.clone())?);
    let mut kept = writer(file);
    let mut line = Vec::new();
    for place in 0.. {
        line.clear();
        if lines.read_until(b'\n', &mut line)? == 0 {
            break;
        }
        if !repeats.contains(place) {
            kept.write_all(&line)?;
        }
    }
    kept.flush()?;
    file.set_length(kept.get_ref().offset)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::disk::{Disk, Opening, SystemDisk};

    #[test]
    fn the_copy_has_each_key_once_in_the_order_of_the_list() {
        let folder = tempfile::tempdir().unwrap();
        let open =
            |name| SystemDisk.open(&folder.path().join(name), Opening::ExistingOrNew).unwrap();
        let mut random = fastrand::Rng::with_seed(3);
        let lines: Vec<String> =
            (0..400_000).map(|_| format!("key:{}\n", random.u32(..300_000))).collect();
        open("list").write_all_at(lines.concat().as_bytes(), 0).unwrap();
        let files =
            ListFiles { keys: open("keys"), doubts: open("doubts"), scratch: open("scratch") };
        let imported = import_list(open("list"), &Selection::default(), files).unwrap();
        let mut seen = HashSet::new();
        let expected: String =
            lines.iter().filter(|line| seen.insert(*line)).map(String::as_str).collect();
        assert!(std::fs::read_to_string(folder.path().join("keys")).unwrap() == expected);
        assert_eq!((imported.keys, imported.keys + imported.repeats), (seen.len() as u64, 400_000));
    }
}
