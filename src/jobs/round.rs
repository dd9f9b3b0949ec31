//! What passes through a lane: items, what becomes of each, and the counts of one round.

use serde::{Deserialize, Serialize};

use super::host::LargeValuePermit;
use super::report::EXAMPLES;
use crate::backup::{Dump, Entry};
use crate::keys::{Key, Name};
use crate::sample::Observation;
use crate::upstream::Slots;

/// A key on its way from a source to an operation.
#[derive(Debug, Clone)]
pub struct Item {
    pub key: Key,
    /// What a restore brings back, or what a purge has copied.
    pub dump: Option<Box<Dump>>,
    /// The purge that wrote the backup may not have deleted it.
    pub is_in_doubt: bool,
    /// How often it has changed between its copy and its delete.
    pub stale_copies: u8,
    /// Its size on the server, if it was too large for the batch in which it was to be copied.
    pub size: Option<u32>,
    pub permit: Option<LargeValuePermit>,
}

impl Item {
    /// The bytes that it adds to a batch.
    pub(super) fn bytes(&self) -> usize {
        let value = self.dump.as_ref().map(|dump| dump.payload.len());
        self.key.len() + value.unwrap_or(self.size.unwrap_or(0) as usize)
    }

    /// How far it has come. A batch has items of one stage, and later stages go first.
    pub(super) fn stage(&self) -> u8 {
        if self.dump.is_some() { 2 } else { self.size.is_some().into() }
    }
}

impl From<Key> for Item {
    fn from(key: Key) -> Self {
        Self { key, dump: None, is_in_doubt: false, stale_copies: 0, size: None, permit: None }
    }
}

impl From<Entry> for Item {
    fn from(Entry { key, dump, is_in_doubt }: Entry) -> Self {
        Self { dump: Some(dump.into()), is_in_doubt, ..key.into() }
    }
}

/// What one step has made of one item.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    /// It has passed this step. After a change that means changed.
    Taken,
    Missing,
    /// It fails a condition.
    Unfit,
    /// It fails the condition that it must have no TTL, or a long one.
    HasTtl,
    Protected,
    /// It is not restored, because it exists.
    Existing,
    /// It is not restored, because its time has passed.
    Expired,
    Refused(Box<str>),
    Moved,
    /// Nothing happened to it, and it should be sent again.
    Again,
    /// Nobody can tell whether it was changed.
    InDoubt,
}

/// Counts that belong to a position, and go when it goes.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    /// Keys that the source gave, and roughly how many it looked at for them.
    pub returned: u64,
    pub examined: u64,
    /// In a dry run or a sample: keys that meet the whole selection.
    pub previewed: u64,
    /// Keys that the job has changed. The ledger counts them too, and keeps them when these go.
    pub changed: u64,
    pub refused: u64,
    pub missing: u64,
    pub protected: u64,
    pub with_ttl: u64,
    pub existing: u64,
    pub expired: u64,
    pub in_doubt: u64,
}

impl Tally {
    pub(super) fn add(&mut self, other: &Self) {
        self.returned += other.returned;
        self.examined += other.examined;
        self.previewed += other.previewed;
        self.changed += other.changed;
        self.refused += other.refused;
        self.missing += other.missing;
        self.protected += other.protected;
        self.with_ttl += other.with_ttl;
        self.existing += other.existing;
        self.expired += other.expired;
        self.in_doubt += other.in_doubt;
    }
}

/// What a lane commits together with its cursor.
#[derive(Debug, Default)]
pub struct Round {
    pub tally: Tally,
    /// Keys whose names matched, and those of them that were left for a good reason.
    pub named: u64,
    pub passed_over: u64,
    /// Slots that turned out to be elsewhere. Another pass must cover them.
    pub moved: Vec<u16>,
    /// It may hold keys that another lane has just changed.
    pub overlaps: bool,
    pub observations: Vec<Observation>,
    pub missing_examples: Vec<Name>,
    pub first_refusal: Option<String>,
    pub first_in_doubt: Option<Name>,
    pub notes: Vec<String>,
}

impl Round {
    /// Counts an item that goes no further.
    pub(super) fn count(&mut self, key: &[u8], outcome: Outcome) {
        let is_open = matches!(
            outcome,
            Outcome::Taken | Outcome::Refused(_) | Outcome::Again | Outcome::InDoubt
        );
        self.passed_over += u64::from(!is_open);
        match outcome {
            Outcome::Missing => {
                self.tally.missing += 1;
                if self.missing_examples.len() < EXAMPLES {
                    self.missing_examples.push(Name::example(key));
                }
            }
            Outcome::HasTtl => self.tally.with_ttl += 1,
            Outcome::Protected => self.tally.protected += 1,
            Outcome::Existing => self.tally.existing += 1,
            Outcome::Expired => self.tally.expired += 1,
            Outcome::Moved => self.moved.push(Slots::of_key(key)),
            Outcome::Refused(why) => {
                self.tally.refused += 1;
                self.first_refusal.get_or_insert_with(|| format!("{}: {why}", Name::example(key)));
            }
            Outcome::Taken | Outcome::Unfit | Outcome::Again | Outcome::InDoubt => {}
        }
    }

    /// Gives the items that were taken, and counts the others.
    pub(super) fn sift(&mut self, items: Vec<Item>, outcomes: Vec<Outcome>) -> Vec<Item> {
        let mut taken = Vec::with_capacity(items.len());
        for (item, outcome) in items.into_iter().zip(outcomes) {
            match outcome {
                Outcome::Taken => taken.push(item),
                other => self.count(&item.key, other),
            }
        }
        taken
    }
}
