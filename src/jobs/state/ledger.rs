//! The account of changes, which keeps `--limit` through lost replies and crashes.
//!
//! A key is paid for before its change is sent, out of a reserve that is on disk before it is
//! used. After a crash the whole reserve counts as spent.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use crate::keys::{Key, Name};

/// A crash forfeits at most this part of what is left of the limit, and the batches in flight.
const RESERVE_DIVISOR: u64 = 16;

pub type BatchId = u64;

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    changed: u64,
    /// Keys that were in doubt, and are not tried again.
    unconfirmed: u64,
    /// Keys whose change was sent and not answered. They are paid for and logged.
    in_doubt: BTreeSet<Name>,
    in_flight: BTreeMap<BatchId, Names>,
    last_batch: BatchId,
    /// Keys that are counted above, but in no pass's tally: the cursor is still before them. When
    /// the job meets them again, it must not take its own work for someone else's.
    unclaimed: u64,
    forfeited: u64,
    reserved: u64,
    #[serde(skip)]
    reserved_on_disk: u64,
    /// The part of `unclaimed` that rounds under way will claim.
    #[serde(skip)]
    being_claimed: u64,
}

/// The names of a batch in one allocation, each after its length.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<Name>", into = "Vec<Name>")]
pub struct Names {
    pub(super) packed: Vec<u8>,
    count: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Settlement {
    Changed,
    Unchanged,
    InDoubt,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Grant {
    /// So many of the keys, from the first on.
    Keys(usize),
    /// The reserve has been raised, and must be saved first.
    AfterSaving,
    /// Keys in flight may yet turn out unchanged.
    Wait,
    Exhausted,
}

impl Names {
    pub(super) fn of<'a>(keys: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut names = Self::default();
        for key in keys {
            names.packed.put_u32_le(key.len() as u32);
            names.packed.put_slice(key);
            names.count += 1;
        }
        names
    }

    pub(super) fn unpack(packed: &[u8]) -> Self {
        Self::of(names_in(packed))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        names_in(&self.packed)
    }
}

fn names_in(mut packed: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = packed.try_get_u32_le().ok()?;
        packed.split_off(..length as usize)
    })
}

impl From<Vec<Name>> for Names {
    fn from(names: Vec<Name>) -> Self {
        Self::of(names.iter().map(|name| &name.0[..]))
    }
}

impl From<Names> for Vec<Name> {
    fn from(names: Names) -> Self {
        names.iter().map(|key| Name(key.into())).collect()
    }
}

impl Ledger {
    pub fn changed(&self) -> u64 {
        self.changed
    }

    /// Keys that may have been changed.
    pub fn unconfirmed(&self) -> u64 {
        self.unconfirmed + self.in_doubt.len() as u64
    }

    pub fn has_doubts(&self) -> bool {
        !self.in_doubt.is_empty()
    }

    pub fn is_in_doubt(&self, key: &[u8]) -> bool {
        self.in_doubt.contains(key)
    }

    pub fn doubts(&self) -> impl Iterator<Item = &Key> {
        self.in_doubt.iter().map(|name| &name.0)
    }

    fn spent(&self) -> u64 {
        self.changed + self.unconfirmed() + self.forfeited
    }

    /// A key in doubt is paid for already, and so goes even where the limit is just spent.
    pub(super) fn grant<'a>(
        &mut self,
        keys: impl ExactSizeIterator<Item = &'a [u8]>,
        limit: Option<u64>,
    ) -> Grant {
        let Some(limit) = limit else { return Grant::Keys(keys.len()) };
        if self.spent() > limit {
            return Grant::Exhausted;
        }
        let in_flight: u64 = self.in_flight.values().map(|names| names.count as u64).sum();
        let committed = self.spent() + in_flight;
        let left = limit.saturating_sub(committed);
        let mut count = 0;
        let mut cost = 0;
        for key in keys {
            let price = u64::from(!self.is_in_doubt(key));
            if cost + price > left {
                break;
            }
            count += 1;
            cost += price;
        }
        if count == 0 {
            return if in_flight > 0 { Grant::Wait } else { Grant::Exhausted };
        }
        if cost > 0 && committed + cost > self.reserved_on_disk {
            self.reserved = self.reserved.max(committed + cost.max(left / RESERVE_DIVISOR));
            return Grant::AfterSaving;
        }
        Grant::Keys(count)
    }

    /// `saved` is a copy of this ledger, and is now on disk.
    pub(super) fn note_saved(&mut self, saved: &Self) {
        self.reserved_on_disk = saved.reserved;
    }

    pub(super) fn next_batch(&self) -> BatchId {
        self.last_batch + 1
    }

    pub(super) fn begin(&mut self, batch: BatchId, names: Names) {
        self.last_batch = self.last_batch.max(batch);
        self.in_flight.insert(batch, names);
    }

    /// Ends a batch, of whose changed keys `vanished` were in fact missing. Calls `log` once for
    /// each key that is or may be changed. Gives how many were changed.
    pub(super) fn settle(
        &mut self,
        batch: BatchId,
        settlements: impl IntoIterator<Item = Settlement>,
        vanished: u64,
        mut log: impl FnMut(&[u8]),
    ) -> u64 {
        let names = self.in_flight.remove(&batch).unwrap_or_default();
        let mut changed: u64 = 0;
        for (key, settlement) in names.iter().zip(settlements) {
            let is_news = match settlement {
                Settlement::Unchanged => false,
                Settlement::InDoubt => self.in_doubt.insert(Name(key.into())),
                Settlement::Changed => {
                    changed += 1;
                    !self.in_doubt.remove(key)
                }
            };
            if is_news {
                log(key);
            }
        }
        let changed = changed.saturating_sub(vanished);
        self.changed += changed;
        self.unclaimed += changed;
        changed
    }

    /// No reply to the batches in flight will be read.
    pub(super) fn abandon_batches(&mut self, mut log: impl FnMut(&[u8])) {
        while let Some(&batch) = self.in_flight.keys().next() {
            self.settle(batch, std::iter::repeat(Settlement::InDoubt), 0, &mut log);
        }
    }

    /// Those of `names` that are still in doubt will stay so.
    pub(super) fn write_off(&mut self, names: &Names) {
        for key in names.iter() {
            if self.in_doubt.remove(key) {
                self.unconfirmed += 1;
                self.unclaimed += 1;
            }
        }
    }

    pub(super) fn write_off_all(&mut self) {
        self.unconfirmed += std::mem::take(&mut self.in_doubt).len() as u64;
    }

    /// A round under way has changed `keys` more.
    pub(super) fn begin_claim(&mut self, keys: u64) {
        self.being_claimed += keys;
    }

    /// That round has been cut short.
    pub fn drop_claim(&mut self, keys: u64) {
        self.being_claimed -= keys;
    }

    /// That round moves its cursor. It has also found `look_changed` keys as this job leaves them.
    /// Gives how many of those are this job's own earlier work.
    pub fn end_claim(&mut self, keys: u64, look_changed: u64) -> u64 {
        let own = look_changed.min(self.unclaimed - self.being_claimed);
        self.being_claimed -= keys;
        self.unclaimed -= keys + own;
        own
    }

    /// A tally that had claimed `keys` is void.
    pub fn void_claim(&mut self, keys: u64) {
        self.unclaimed += keys;
    }

    /// The process stops in good order, so the rest of the reserve was not used.
    pub(super) fn close(&mut self) {
        self.reserved = 0;
        self.reserved_on_disk = 0;
    }

    /// Gives how much of the limit a crash has cost.
    pub(super) fn forfeit_reserve(&mut self) -> u64 {
        let lost = self.reserved.saturating_sub(self.spent());
        self.forfeited += lost;
        lost
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn names(numbers: std::ops::Range<usize>) -> Vec<Key> {
        numbers.map(|number| number.to_string().into()).collect()
    }

    /// Saves to `disk` where the ledger asks for that.
    fn grant(ledger: &mut Ledger, keys: &[Key], limit: u64, disk: &mut String) -> Grant {
        loop {
            match ledger.grant(keys.iter().map(Vec::as_slice), Some(limit)) {
                Grant::AfterSaving => {
                    *disk = serde_json::to_string(ledger).unwrap();
                    ledger.note_saved(&ledger.clone());
                }
                Grant::Keys(count) => {
                    let granted = Names::of(keys[..count].iter().map(Vec::as_slice));
                    ledger.begin(ledger.next_batch(), granted);
                    return Grant::Keys(count);
                }
                refusal => return refusal,
            }
        }
    }

    fn settle(ledger: &mut Ledger, settlements: &[Settlement]) -> usize {
        let mut logged = 0;
        ledger.settle(ledger.last_batch, settlements.iter().copied(), 0, |_| logged += 1);
        logged
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_run_of_crashes_changes_more_than_the_limit(
            limit in 1..5000u64,
            steps in prop::collection::vec((1..300usize, prop::bool::weighted(0.2)), 1..100),
        ) {
            let mut ledger = Ledger::default();
            let mut disk = "{}".to_owned();
            let mut changed = 0;
            for (wanted, crashes) in steps {
                let keys = names(changed..changed + wanted);
                let Grant::Keys(count) = grant(&mut ledger, &keys, limit, &mut disk) else { break };
                changed += count;
                settle(&mut ledger, &vec![Settlement::Changed; count]);
                if crashes {
                    ledger = serde_json::from_str(&disk).unwrap();
                    ledger.forfeit_reserve();
                }
            }
            prop_assert!(changed as u64 <= limit);
        }
    }

    #[test]
    fn keys_that_turn_out_unchanged_cost_nothing() {
        let mut ledger = Ledger::default();
        let disk = &mut String::new();
        assert_eq!(grant(&mut ledger, &names(0..20), 3, disk), Grant::Keys(3));
        assert_eq!(grant(&mut ledger, &names(20..21), 3, disk), Grant::Wait);
        settle(&mut ledger, &[Settlement::Changed, Settlement::Unchanged, Settlement::Unchanged]);
        assert_eq!(grant(&mut ledger, &names(20..40), 3, disk), Grant::Keys(2));
    }

    #[test]
    fn a_key_in_doubt_is_paid_for_and_logged_once() {
        let mut ledger = Ledger::default();
        let disk = &mut String::new();
        grant(&mut ledger, &names(0..2), 2, disk);
        assert_eq!(settle(&mut ledger, &[Settlement::InDoubt; 2]), 2);
        assert_eq!(grant(&mut ledger, &names(2..4), 2, disk), Grant::Exhausted);
        assert_eq!(grant(&mut ledger, &names(0..4), 2, disk), Grant::Keys(2));
        assert_eq!(settle(&mut ledger, &[Settlement::Changed, Settlement::Unchanged]), 0);
        assert_eq!((ledger.changed(), ledger.unconfirmed()), (1, 1));
    }
}
