//! Makes a stored record whole again, whichever way its last run ended.

use super::folder::Folder;
use super::journal::{Entry, Journal, JournalMark};
use super::log::KeyLog;
use super::record::Record;
use super::version_1;
use crate::jobs::interrupt::Failure;
use crate::jobs::report::State;
use crate::units::keys;

/// Applies the journal, and saves the record. A batch that was in flight is then in doubt, and what
/// the log may lack is pending. `edit` makes any other change that is to be saved with that.
pub fn recover(
    record: &mut Record,
    folder: &Folder,
    edit: impl FnOnce(&mut Record),
) -> Result<(), Failure> {
    replay(record, folder)?;
    edit(record);
    save(record, folder)
}

/// Ends a job that no process runs.
pub fn cancel(record: &mut Record, folder: &Folder) -> Result<(), Failure> {
    replay(record, folder)?;
    if let Some(path) = record.spec.log.clone().filter(|_| !record.log.pending.is_empty()) {
        let complete = || {
            let mut log = KeyLog::reopen(&*folder.disk, &path, &record.log)?;
            log.flush()?;
            log.appender.as_ref().map_or(Ok(()), |appender| appender.sync())?;
            std::io::Result::Ok(log.mark())
        };
        // A log that cannot be written must not keep a job from being cancelled.
        match complete() {
            Ok(mark) => record.log = mark,
            Err(error) => record.note(format!("cannot write the log: {error}")),
        }
    }
    if record.spec.execute {
        record.count();
    }
    record.report.error = None;
    record.stop_as(State::Cancelled);
    save(record, folder)
}

fn replay(record: &mut Record, folder: &Folder) -> Result<(), Failure> {
    let entries = Journal::read(folder, record.journal);
    let entries = entries.map_err(|error| Failure::disk("read the job's journal", error))?;
    let Record { ledger, log, spec, .. } = record;
    let mut add_to_log = |key: &[u8]| {
        if spec.log.is_some() {
            log.add(key);
        }
    };
    for entry in entries {
        match entry {
            Entry::Begun(batch, names) => ledger.begin(batch, names),
            Entry::Settled { batch, vanished, settlements } => {
                ledger.settle(batch, settlements, vanished, &mut add_to_log);
            }
            Entry::WrittenOff(names) => ledger.write_off(&names),
        }
    }
    for names in version_1::batches_in_flight(folder) {
        ledger.begin(ledger.next_batch(), names);
    }
    // In this order, the batches in flight are paid for on top of the reserve. A power cut may have
    // lost that they ended unchanged, and that other keys then went in their place.
    let forfeited = ledger.forfeit_reserve();
    ledger.abandon_batches(add_to_log);
    if forfeited > 0 {
        let forfeited = keys(forfeited);
        record.note(format!("after a crash, {forfeited} of --limit count as spent to be safe"));
    }
    // Neither file holds this generation or the next.
    record.journal = JournalMark { generation: record.journal.generation + 2, offset: 0 };
    Ok(())
}

fn save(record: &Record, folder: &Folder) -> Result<(), Failure> {
    record.save(folder).map_err(|error| Failure::disk("save the job's state", error))?;
    folder.disk.remove(&folder.version_1_journals());
    Ok(())
}
