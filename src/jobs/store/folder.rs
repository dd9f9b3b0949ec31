//! One job's folder, held under its lock.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::{Journal, Record};
use crate::files;
use crate::jobs::ledger::Ledger;
use crate::jobs::{JobId, Stop};
use crate::keys::{ListError, ListReader, Name};

pub(super) const STATE: &str = "state.json";
pub(super) const LOCK: &str = "lock";
const REQUEST: &str = "request";
const LIST: &str = "keys";
const JOURNALS: &str = "in-flight";
const BUFFER: usize = 64 << 10;

#[derive(Debug)]
pub struct Folder {
    pub id: JobId,
    path: PathBuf,
    lock: File,
}

pub(super) fn ask_to_stop(folder: &Path, stop: Stop) -> io::Result<()> {
    fs::write(folder.join(REQUEST), serde_json::to_vec(&stop)?)
}

impl Folder {
    pub(super) fn claim(id: JobId, path: PathBuf) -> io::Result<Option<Self>> {
        let Some(lock) = files::lock(&path.join(LOCK))? else { return Ok(None) };
        // A request to an earlier run is void.
        fs::remove_file(path.join(REQUEST)).ok();
        Ok(Some(Self { id, path, lock }))
    }

    /// Lets another process take the job, although this value may live on for a moment.
    pub fn release(&self) {
        self.lock.unlock().ok();
    }

    pub fn remove(self) {
        fs::remove_dir_all(&self.path).ok();
    }

    pub fn save(&self, record: &Record) -> io::Result<()> {
        files::replace(&self.path.join(STATE), &record.encode()?)?;
        if record.report.state.has_ended() {
            fs::remove_file(self.list()).ok();
            self.clear_journals();
        }
        Ok(())
    }

    pub fn requested_stop(&self) -> Option<Stop> {
        serde_json::from_slice(&fs::read(self.path.join(REQUEST)).ok()?).ok()
    }

    pub fn list(&self) -> PathBuf {
        self.path.join(LIST)
    }

    /// Copies a key list in, so that all of it is known to be readable before any change, and later
    /// edits cannot shift a checkpoint. Gives the number of keys.
    pub fn import_list(&self, source: &Path) -> Result<u64, ListError> {
        let mut reader = ListReader::new(BufReader::with_capacity(BUFFER, File::open(source)?));
        let copy = files::private().create_new(true).open(self.list())?;
        let (mut copy, mut keys) = (BufWriter::with_capacity(BUFFER, copy), 0);
        while reader.next_key()?.is_some() {
            copy.write_all(reader.line())?;
            keys += 1;
        }
        copy.into_inner().map_err(io::Error::from)?.sync_data()?;
        Ok(keys)
    }

    pub fn journal(&self) -> io::Result<Journal> {
        let folder = self.path.join(JOURNALS);
        files::create_private_dirs(&folder)?;
        Journal::create(&folder)
    }

    /// Adds the batches that were in flight at a crash to the doubts.
    pub(in crate::jobs) fn recover_doubts(&self, ledger: &mut Ledger) {
        for entry in fs::read_dir(self.path.join(JOURNALS)).into_iter().flatten().flatten() {
            ledger.doubts.extend(Journal::read(&entry.path()).into_iter().map(Name));
        }
        ledger.doubts.sort_unstable();
        ledger.doubts.dedup();
    }

    pub fn clear_journals(&self) {
        fs::remove_dir_all(self.path.join(JOURNALS)).ok();
    }
}
