//! What is done with selected keys.

mod back_up;
mod batch;
mod change;
mod freeing;
mod idle;
mod inspect;
mod rehearse;
mod script;

pub(super) use back_up::BackUp;
pub(super) use batch::{LARGEST_BATCH, LARGEST_BATCH_BYTES};
pub(super) use change::Change;
pub(super) use idle::IdleTrust;
pub(super) use inspect::Inspect;
pub(super) use rehearse::Rehearse;

use super::interrupt::Interrupt;
use super::job::Job;
use super::pass::Tally;
use super::wire::Wire;
use crate::keys::{Key, Name};
use crate::upstream::Slots;
use batch::Outcome;

pub(super) type Copies = foldhash::HashMap<Key, crate::backup::Copy>;

/// What a lane commits together with its cursor.
#[derive(Debug, Default)]
pub(super) struct Round {
    pub tally: Tally,
    /// Slots that turned out to be elsewhere. Another pass must cover them.
    pub moved: Vec<u16>,
    /// A range's last page may hold keys that the next range's lane has just changed.
    pub ends_a_range: bool,
    pub observations: Vec<crate::sample::Observation>,
    /// Of keys that are about to be deleted or restored, and their size.
    pub copies: Copies,
    pub copied_bytes: usize,
    /// Keys that changed after they were copied.
    stale: Vec<Key>,
}

impl Round {
    /// Counts a batch's outcomes. Gives the keys that were taken, and adds to `again` those to resend.
    fn sort_out(
        &mut self,
        job: &Job,
        batch: Vec<Key>,
        outcomes: Vec<Outcome>,
        again: &mut Vec<Key>,
    ) -> Vec<Key> {
        let mut taken = Vec::with_capacity(batch.len());
        for (key, outcome) in batch.into_iter().zip(outcomes) {
            match outcome {
                Outcome::Taken => taken.push(key),
                Outcome::Again => again.push(key),
                Outcome::Unfit => {}
                Outcome::Existing => self.tally.existing += 1,
                Outcome::Stale => self.stale.push(key),
                Outcome::Missing => self.tally.missing += 1,
                Outcome::Moved => self.moved.push(Slots::of_key(&key)),
                Outcome::Refused(why) => self.refuse(job, key, &why),
            }
        }
        taken
    }

    /// Takes out the copies of keys that are, or may be, changed.
    fn spend_copies(&mut self, keys: &[Key]) {
        if !self.copies.is_empty() {
            keys.iter().for_each(|key| drop(self.copies.remove(key)));
        }
    }

    fn refuse(&mut self, job: &Job, key: Key, why: &str) {
        self.tally.refused += 1;
        job.record
            .lock()
            .report
            .first_refusal
            .get_or_insert_with(|| format!("{}: {why}", Name(key)));
    }
}

/// What an action must know about the shard that it works on.
#[derive(Debug, Clone, Copy)]
pub(super) struct Terrain {
    pub is_cluster: bool,
    pub idle: IdleTrust,
    /// DUMP resets a key's idle time here, since there is no CLIENT NO-TOUCH.
    pub copying_touches: bool,
}

pub(super) trait Action {
    /// How many keys it would like to be given at once.
    fn appetite(&self, wire: &Wire) -> usize;

    /// Deals with all of `keys`. After an error they are given again, from the last checkpoint.
    fn handle(
        &mut self,
        keys: Vec<Key>,
        wire: &mut Wire,
        round: &mut Round,
    ) -> Result<(), Interrupt>;
}
