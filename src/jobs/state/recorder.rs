//! Keeps the ledger, the journal, the log and the backup of a running job in step.
//!
//! A batch is begun, made durable, sent by the caller, and settled. Once the recorder is closed, a
//! lane that was stuck can write nothing more.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard, RwLock};

use super::folder::Folder;
use super::journal::{Entry, Journal};
use super::ledger::{BatchId, Grant, Names, Settlement};
use super::log::{KeyLog, longest_line};
use super::record::Record;
use crate::backup::{Copies, Fate, Writer};
use crate::disk::Appender;
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::plan::Plan;
use crate::jobs::round::Item;
use crate::keys::Key;

/// Locks are taken in the order of the fields.
pub struct Recorder {
    folder: Folder,
    limit: Option<u64>,
    /// A journal this long is left for the other file at the next checkpoint.
    journal_bytes: u64,
    /// Held while a checkpoint is written, so that an older one cannot land on a newer one.
    saving: Mutex<()>,
    backup: RwLock<Option<Writer>>,
    files: Mutex<Files>,
    /// Never held during a call to the disk or to a server.
    record: Mutex<Record>,
}

#[derive(Default)]
struct Files {
    is_closed: bool,
    journal: Option<Journal>,
    /// Needed until a checkpoint of the present generation is on disk.
    previous_journal: Option<Arc<Appender>>,
    log: Option<KeyLog>,
    /// The room in the log that each batch in flight has reserved.
    log_room: BTreeMap<BatchId, u64>,
}

pub enum Admission {
    Admitted(Batch),
    /// Batches in flight decide whether `--limit` allows more.
    Wait,
    /// The log is a pipe, and its reader is behind.
    LogIsBehind,
}

/// A batch in flight. It must be settled.
#[must_use]
pub struct Batch {
    id: BatchId,
    /// How many of the items it has, from the first on.
    pub size: usize,
    copies: Option<Copies>,
}

fn state_failure(error: io::Error) -> Failure {
    Failure::disk("save the job's state", error)
}

fn log_failure(error: io::Error) -> Failure {
    Failure::disk("write the log", error)
}

fn backup_failure(error: io::Error) -> Failure {
    Failure::disk("write the backup", error)
}

impl Files {
    fn flush_log(&mut self) -> Result<bool, Failure> {
        self.log.as_mut().map_or(Ok(true), KeyLog::flush).map_err(log_failure)
    }

    fn add_to_log(&mut self, key: &[u8]) {
        if let Some(log) = &mut self.log {
            log.add(key);
        }
    }

    fn write_journal(&mut self, entry: &Entry) -> Result<(), Failure> {
        self.journal.as_mut().ok_or(Failure::Bug)?.append(entry).map_err(state_failure)
    }

    fn log_appender(&self) -> Option<Arc<Appender>> {
        self.log.as_ref()?.appender.clone()
    }
}

impl Recorder {
    /// `record` is on disk as it is.
    pub fn new(
        folder: Folder,
        record: Record,
        limit: Option<NonZeroU64>,
        journal_bytes: u64,
    ) -> Self {
        Self {
            folder,
            limit: limit.map(u64::from),
            journal_bytes,
            saving: Mutex::default(),
            backup: RwLock::default(),
            files: Mutex::default(),
            record: Mutex::new(record),
        }
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock()
    }

    fn open_files(&self) -> Result<MutexGuard<'_, Files>, Interrupt> {
        Some(self.files.lock()).filter(|files| !files.is_closed).ok_or(Interrupt::Halted)
    }

    /// Opens the files that `plan` writes. That reads the whole of a backup.
    pub fn open(&self, plan: &Plan) -> Result<(), Interrupt> {
        let disk = &*self.folder.disk;
        let mut backup = self.backup.write();
        let mut files = self.open_files()?;
        let record = self.record().clone();
        if let Some(path) = &plan.log {
            let action = || format!("open the log {}", path.display());
            let log = KeyLog::reopen(disk, path, &record.log);
            let log = log.map_err(|error| Failure::disk(action(), error))?;
            if log.was_shortened {
                let note =
                    "the log has been cut or replaced, so it lacks keys from before this run";
                self.record().note(note.into());
            }
            files.log = Some(log);
            files.flush_log()?;
        }
        if let Some((path, header)) = plan.backup.as_ref().zip(record.backup) {
            let action = || format!("go on with the backup {}", path.display());
            let writer = Writer::reopen(disk, path, header, record.backup_length);
            let writer = writer.map_err(|error| Failure::disk(action(), error))?;
            if let Some(offset) = writer.damaged_at {
                self.record().note(format!("the backup is damaged at byte {offset}"));
            }
            *backup = Some(writer);
        }
        if plan.makes_changes {
            let journal = Journal::begin(&self.folder, record.journal.generation);
            files.journal = Some(journal.map_err(state_failure)?);
        }
        Ok(())
    }

    /// Pays for as many of `items` as `--limit` allows, and journals them.
    pub fn begin(&self, items: &[Item]) -> Result<Admission, Interrupt> {
        let keys = items.iter().map(|item| &item.key[..]);
        let (mut files, size) = loop {
            let mut files = self.open_files()?;
            if !files.flush_log()? {
                return Ok(Admission::LogIsBehind);
            }
            let grant = self.record().ledger.grant(keys.clone(), self.limit);
            match grant {
                Grant::Keys(size) => break (files, size),
                Grant::Wait => return Ok(Admission::Wait),
                Grant::Exhausted => return Err(Interrupt::LimitReached),
                Grant::AfterSaving => drop(files),
            }
            self.checkpoint()?;
        };
        let keys = keys.take(size);
        let id = self.record().ledger.next_batch();
        if let Some(log) = &files.log {
            let room = keys.clone().map(longest_line).sum();
            log.reserve(room).map_err(log_failure)?;
            files.log_room.insert(id, room);
        }
        let entry = Entry::Begun(id, Names::of(keys));
        files.write_journal(&entry)?;
        if let Entry::Begun(id, names) = entry {
            self.record().ledger.begin(id, names);
        }
        Ok(Admission::Admitted(Batch { id, size, copies: None }))
    }

    /// Writes the copies of `items` to the backup, if there is one.
    pub fn back_up(&self, batch: &mut Batch, items: &[Item]) -> Result<(), Interrupt> {
        if let Some(backup) = &*self.backup.read() {
            let records =
                items.iter().filter_map(|item| Some((&item.key[..], item.dump.as_deref()?)));
            batch.copies = Some(backup.append(records).map_err(backup_failure)?);
        }
        Ok(())
    }

    /// Puts on disk all that must be there, even after a power cut, before a batch is sent.
    pub fn make_durable(&self) -> Result<(), Interrupt> {
        if let Some(backup) = &*self.backup.read() {
            backup.sync().map_err(backup_failure)?;
        }
        let files = self.open_files()?;
        let journals = files.journal.iter().map(|journal| &journal.file);
        let journals = files.previous_journal.iter().chain(journals);
        // With no log, a power cut costs only counts.
        let journals: Vec<_> = journals.filter(|_| files.log.is_some()).cloned().collect();
        drop(files);
        for journal in journals {
            journal.sync().map_err(state_failure)?;
        }
        Ok(self.check_files()?)
    }

    /// Fails if the log or the backup has been moved, removed or changed.
    pub fn check_files(&self) -> Result<(), Failure> {
        if let Some(backup) = &*self.backup.read() {
            backup.check_in_place().map_err(backup_failure)?;
        }
        let log = self.files.lock().log_appender();
        log.map_or(Ok(()), |log| log.check_in_place()).map_err(log_failure)
    }

    /// Gives how many keys were changed. They count even if they cannot all be recorded.
    pub fn settle(
        &self,
        batch: Batch,
        settlements: Vec<Settlement>,
        vanished: u64,
    ) -> (u64, Result<(), Interrupt>) {
        let backup = self.backup.read();
        let mut files = match self.open_files() {
            Ok(files) => files,
            Err(closed) => return (0, Err(closed)),
        };
        let fates = settlements.iter().map(|settlement| match settlement {
            Settlement::Changed => Fate::Deleted,
            Settlement::Unchanged => Fate::Kept,
            Settlement::InDoubt => Fate::InDoubt,
        });
        let backed_up = match backup.as_ref().zip(batch.copies) {
            Some((backup, copies)) => backup.settle(copies, fates).map_err(backup_failure),
            None => Ok(()),
        };
        let mut record = self.record();
        let log = |key: &[u8]| files.add_to_log(key);
        let changed = record.ledger.settle(batch.id, settlements.iter().copied(), vanished, log);
        record.ledger.begin_claim(changed);
        drop(record);
        let journaled =
            files.write_journal(&Entry::Settled { batch: batch.id, vanished, settlements });
        let logged = files.flush_log().map(drop);
        if let Some((room, log)) = files.log_room.remove(&batch.id).zip(files.log.as_ref()) {
            log.release(room);
        }
        (changed, backed_up.and(journaled).and(logged).map_err(Into::into))
    }

    /// Those of `keys` that are still in doubt are not tried again.
    pub fn write_off(&self, keys: &[Key]) -> Result<(), Interrupt> {
        let names = Names::of(keys.iter().map(Vec::as_slice));
        let mut files = self.open_files()?;
        self.record().ledger.write_off(&names);
        Ok(files.write_journal(&Entry::WrittenOff(names))?)
    }

    /// Adds keys that a dry run has matched to the log. Gives whether the log has taken all so far.
    pub fn log(&self, items: &[Item]) -> Result<bool, Interrupt> {
        let mut files = self.open_files()?;
        for item in items {
            files.add_to_log(&item.key);
        }
        Ok(files.flush_log()?)
    }

    /// A dry run starts over.
    pub fn clear_log(&self) -> Result<(), Interrupt> {
        let mut files = self.open_files()?;
        Ok(files.log.as_mut().map_or(Ok(()), KeyLog::clear).map_err(log_failure)?)
    }

    pub fn checkpoint(&self) -> Result<(), Interrupt> {
        let _in_order = self.saving.lock();
        let files = self.open_files()?;
        let mark = files.journal.as_ref().map(Journal::mark);
        let full = mark
            .filter(|mark| mark.offset >= self.journal_bytes && files.previous_journal.is_none());
        drop(files);
        if let Some(full) = full {
            let next = Journal::begin(&self.folder, full.generation + 1).map_err(state_failure)?;
            let mut files = self.files.lock();
            files.previous_journal = files.journal.replace(next).map(|journal| journal.file);
        }
        Ok(self.save()?)
    }

    /// The caller holds `saving`.
    fn save(&self) -> Result<(), Failure> {
        let backup_length = self.backup.read().as_ref().map(Writer::synced);
        let files = self.files.lock();
        let log = files.log_appender();
        let mut record = self.record();
        record.backup_length = backup_length.unwrap_or(record.backup_length);
        record.journal = files.journal.as_ref().map_or(record.journal, Journal::mark);
        if let Some(log) = &files.log {
            record.log = log.mark();
        }
        let snapshot = record.clone();
        drop(record);
        drop(files);
        // A checkpoint must not be ahead of the log.
        log.map_or(Ok(()), |log| log.sync()).map_err(log_failure)?;
        snapshot.save(&self.folder).map_err(state_failure)?;
        self.files.lock().previous_journal = None;
        self.record().ledger.note_saved(&snapshot.ledger);
        Ok(())
    }

    /// Ends the run. A batch that is still in flight is in doubt. `conclude` sets the job's state,
    /// and is told whether the files could be closed. Fails if that state is not on disk.
    pub fn close(
        &self,
        conclude: impl FnOnce(&mut Record, Result<(), Failure>),
    ) -> Result<(), Failure> {
        let _in_order = self.saving.lock();
        let in_place = self.check_files();
        let mut backup = self.backup.write();
        let mut files = self.files.lock();
        files.is_closed = true;
        self.record().ledger.abandon_batches(|key| files.add_to_log(key));
        let logged = files.flush_log().map(drop);
        let log_mark = files.log.as_ref().map(KeyLog::mark);
        drop(files);
        let writer = backup.take();
        drop(backup);
        let backed_up = writer.as_ref().map_or(Ok(()), Writer::close).map_err(backup_failure);

        let mut record = self.record();
        record.backup_length = writer.map_or(record.backup_length, |writer| writer.synced());
        if let Some(mark) = log_mark {
            record.log = mark;
        }
        record.ledger.close();
        conclude(&mut record, in_place.and(logged).and(backed_up));
        drop(record);
        let saved = self.save();
        if let Some(log) = self.files.lock().log.take() {
            log.close();
        }
        saved
    }
}
