//! Deletes keys or gives them a TTL, within the job's limits, and accounts for every one.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::batch::{Answered, Batcher, Outcome, Step, weight};
use super::{Action, Round, Terrain};
use crate::jobs::Task;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::job::Job;
use crate::jobs::ledger::Grant;
use crate::jobs::store::Journal;
use crate::jobs::wire::{Unanswered, Wire};
use crate::keys::{Key, Name};
use crate::upstream::Write;

/// What replication adds to each key, at most: a command of its own, with a TTL.
const REPLICATED_OVERHEAD: usize = 50;

/// Whether an earlier try at these keys may have changed them already.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Attempt {
    First,
    AfterDoubt,
}

pub struct Change<'a> {
    job: &'a Job,
    batcher: Batcher<'a>,
    /// Keys that are gone already must stay out of the log.
    expects_missing: bool,
    journal: Option<Journal>,
}

impl<'a> Change<'a> {
    pub(in crate::jobs) fn new(job: &'a Job, terrain: Terrain) -> Result<Self, Interrupt> {
        let journal = job.files.log.as_ref().map(|_| job.folder.journal()).transpose();
        let journal = journal.map_err(|error| Interrupt::disk("save the job's state", error))?;
        let batcher = Batcher::new(&job.spec, Step::Change, terrain);
        Ok(Self { job, batcher, expects_missing: job.spec.select.keys_from.is_some(), journal })
    }

    /// Tries again the keys whose reply was lost, as far as `is_ours` says that they live here.
    pub(in crate::jobs) fn settle_doubts(
        &mut self,
        is_ours: impl Fn(&[u8]) -> bool,
        wire: &mut Wire,
    ) -> Result<(), Interrupt> {
        // These need their copies, which are gone. The walk will come by them again.
        if self.job.spec.backup.is_some() || self.job.spec.restore.is_some() {
            let written_off = self.job.record.lock().write_off_doubts(self.job.files.log.as_ref());
            return written_off.map_err(|error| Interrupt::disk("write the log", error));
        }
        let mut keys = self.job.record.lock().ledger.take_doubts(is_ours);
        self.batcher.is_exact = true;
        let mut outcome = Ok(());
        while !keys.is_empty() && outcome.is_ok() {
            let round = &mut Round::default();
            let batch =
                keys.split_off(keys.len() - self.batcher.next_size(&keys, &round.copies, wire));
            outcome =
                self.apply(batch, Attempt::AfterDoubt, wire, round).map(|again| keys.extend(again));
        }

        self.doubt(keys);
        outcome
    }

    /// Waits for `--limit`, and gives how many of `wanted` keys it allows.
    fn grant(&self, wanted: usize, wire: &Wire) -> Result<usize, Interrupt> {
        let limit = self.job.spec.limits.limit.map(u64::from);
        loop {
            let granting = self.job.granting.lock();
            let grant = self.job.record.lock().ledger.grant(wanted, limit);
            match grant {
                Grant::Keys(keys) => return Ok(keys),
                Grant::AfterSaving(keys) => {
                    // Other lanes must not go on with a reserve that is not on disk.
                    return self
                        .job
                        .save()
                        .map(|()| keys)
                        .inspect_err(|_| self.job.stopping.store(true, Relaxed));
                }
                Grant::Exhausted => return Err(Interrupt::LimitReached),
                Grant::Wait => drop(granting),
            }
            wire.sleep(Duration::from_millis(1))?;
        }
    }

    fn prepare(&mut self, batch: &[Key], wire: &mut Wire, round: &Round) -> Result<(), Interrupt> {
        let bytes: usize =
            batch.iter().map(|key| weight(key, &round.copies) + REPLICATED_OVERHEAD).sum();
        let write = Write { bytes: bytes as u64, deletes: self.job.spec.task == Task::Purge };
        wire.await_room(write, self.job.deployment.tuning().replica_patience)?;
        let journaled = self.journal.as_mut().map_or(Ok(()), |journal| journal.write(batch));
        journaled.map_err(|error| Interrupt::disk("save the job's state", error))
    }

    /// Sends a batch that the ledger has in flight, and settles it. Gives the keys to send again,
    /// which after a doubt are still in flight.
    fn apply(
        &mut self,
        mut batch: Vec<Key>,
        attempt: Attempt,
        wire: &mut Wire,
        round: &mut Round,
    ) -> Result<Vec<Key>, Interrupt> {
        let sent = self
            .prepare(&batch, wire, round)
            .map(|()| self.batcher.send(&mut batch, &round.copies, wire));
        let (interrupt, may_have_run) = match sent {
            Ok(Ok(answered)) => return self.settle(batch, answered, attempt, wire, round),
            Ok(Err(Unanswered::MayHaveRun(fault))) => (fault.into(), true),
            Ok(Err(Unanswered::NeverSent)) => (Interrupt::Halted, false),
            Err(interrupt) => (interrupt, false),
        };
        if may_have_run || attempt == Attempt::AfterDoubt {
            round.spend_copies(&batch);
            self.doubt(batch);
        } else {
            self.job.record.lock().ledger.release(batch.len());
        }
        Err(interrupt)
    }

    fn settle(
        &mut self,
        batch: Vec<Key>,
        Answered { mut outcomes, vanished, interrupt, .. }: Answered,
        attempt: Attempt,
        wire: &Wire,
        round: &mut Round,
    ) -> Result<Vec<Key>, Interrupt> {
        let (size, mut unconfirmed, mut again) = (batch.len(), 0, Vec::new());
        if attempt == Attempt::AfterDoubt {
            for outcome in &mut outcomes {
                // It looks as it would if the lost try had run.
                let looks_changed = match outcome {
                    Outcome::Missing | Outcome::Moved => true,
                    Outcome::Unfit => self.job.spec.task == Task::Expire,
                    _ => false,
                };
                if looks_changed {
                    *outcome = Outcome::Taken;
                    unconfirmed += 1;
                }
            }
        }
        let taken = round.sort_out(self.job, batch, outcomes, &mut again);
        round.spend_copies(&taken);
        round.tally.missing += vanished;
        self.expects_missing |= vanished > 0;
        let changed = taken.len() as u64 - vanished - unconfirmed;
        wire.gauges.changed.fetch_add(changed, Relaxed);
        wire.node.counters.changed.fetch_add(changed, Relaxed);
        let mut record = self.job.record.lock();
        record.ledger.changed += changed;
        record.ledger.unconfirmed += unconfirmed;
        record.ledger.release(size - if attempt == Attempt::AfterDoubt { again.len() } else { 0 });
        drop(record);
        let listed = self.job.list_taken(taken.iter());
        if listed.is_err() {
            self.job.record.lock().ledger.unlogged.extend(taken.into_iter().map(Name));
        }
        match listed.err().or(interrupt) {
            None => Ok(again),
            Some(interrupt) => {
                if attempt == Attempt::AfterDoubt {
                    self.doubt(again);
                }
                Err(interrupt)
            }
        }
    }

    /// Moves keys that are in flight to the doubts.
    fn doubt(&self, keys: Vec<Key>) {
        let ledger = &mut self.job.record.lock().ledger;
        ledger.release(keys.len());
        ledger.doubts.extend(keys.into_iter().map(Name));
    }
}

impl Action for Change<'_> {
    fn appetite(&self, wire: &Wire) -> usize {
        self.batcher.appetite(wire)
    }

    fn handle(
        &mut self,
        mut keys: Vec<Key>,
        wire: &mut Wire,
        round: &mut Round,
    ) -> Result<(), Interrupt> {
        // SCAN repeats keys when the table shrinks, and the log should not.
        if self.job.files.log.is_some() {
            keys.sort_unstable();
            keys.dedup();
        }
        self.batcher.is_exact =
            self.job.files.log.is_some() && (self.expects_missing || round.ends_a_range);
        while !keys.is_empty() {
            let wanted = self.job.pace(self.batcher.next_size(&keys, &round.copies, wire), wire)?;
            let batch = keys.split_off(keys.len() - self.grant(wanted, wire)?);
            keys.extend(self.apply(batch, Attempt::First, wire, round)?);
        }
        Ok(())
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        // Loose ends must be on disk before the journal that names them goes.
        let has_loose_ends = self.job.record.lock().ledger.has_loose_ends();
        if let Some(journal) = &self.journal
            && (!has_loose_ends || self.job.save().is_ok())
        {
            journal.remove();
        }
    }
}
