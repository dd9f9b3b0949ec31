//! The account of changes, which keeps `--limit` through lost replies and crashes.
//!
//! A key is paid for before its change is sent, out of a reserve that is on disk before it is
//! used. After a crash the whole reserve counts as spent.

use serde::{Deserialize, Serialize};

use crate::keys::{Key, Name};

/// A crash forfeits at most this part of what is left of the limit, or one batch.
const RESERVE_DIVISOR: u64 = 16;

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Ledger {
    pub changed: u64,
    pub unconfirmed: u64,
    /// Keys whose change was sent and not answered. They are paid for, and are tried again.
    pub doubts: Vec<Name>,
    /// Keys that were changed when the log could not be written.
    pub unlogged: Vec<Name>,
    /// Found set on disk, it means that the last run was killed.
    pub is_open: bool,
    forfeited: u64,
    reserved: u64,
    #[serde(skip)]
    in_flight: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Grant {
    Keys(usize),
    /// As `Keys`, once the ledger is saved.
    AfterSaving(usize),
    /// Keys in flight may yet turn out unchanged.
    Wait,
    Exhausted,
}

impl Ledger {
    fn spent(&self) -> u64 {
        self.changed + self.unconfirmed + self.forfeited + self.doubts.len() as u64
    }

    pub(super) fn has_loose_ends(&self) -> bool {
        !self.doubts.is_empty() || !self.unlogged.is_empty()
    }

    pub(super) fn grant(&mut self, wanted: usize, limit: Option<u64>) -> Grant {
        let committed = self.spent() + self.in_flight;
        let left = limit.map_or(u64::MAX, |limit| limit.saturating_sub(committed));
        let keys = left.min(wanted as u64);
        if keys == 0 {
            return if self.in_flight > 0 { Grant::Wait } else { Grant::Exhausted };
        }
        self.in_flight += keys;
        if limit.is_none() || committed + keys <= self.reserved {
            return Grant::Keys(keys as usize);
        }
        self.reserved = committed + keys.max(left / RESERVE_DIVISOR);
        Grant::AfterSaving(keys as usize)
    }

    /// Ends a grant of `granted` keys. The caller adds those that were changed, under the same lock.
    pub(super) fn release(&mut self, granted: usize) {
        self.in_flight -= granted as u64;
    }

    /// Moves the doubts that `is_ours` picks back into flight.
    pub(super) fn take_doubts(&mut self, is_ours: impl Fn(&[u8]) -> bool) -> Vec<Key> {
        let keys: Vec<Key> =
            self.doubts.extract_if(.., |name| is_ours(&name.0)).map(|name| name.0).collect();
        self.in_flight += keys.len() as u64;
        keys
    }

    /// The process stops in good order, so the rest of the reserve was not used.
    pub(super) fn close(&mut self) {
        (self.reserved, self.is_open) = (0, false);
    }

    /// Opens a ledger from disk. Gives how much of the limit a crash has cost.
    pub(super) fn reopen(&mut self) -> u64 {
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

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_run_of_crashes_changes_more_than_the_limit(
            limit in 1..5000u64,
            steps in prop::collection::vec((1..300usize, prop::bool::weighted(0.2)), 1..100),
        ) {
            let (mut ledger, mut on_disk, mut changed) = (Ledger::default(), "{}".to_owned(), 0);
            for (wanted, crashes) in steps {
                let keys = match ledger.grant(wanted, Some(limit)) {
                    Grant::Keys(keys) => keys,
                    Grant::AfterSaving(keys) => {
                        on_disk = serde_json::to_string(&ledger).unwrap();
                        keys
                    }
                    Grant::Wait | Grant::Exhausted => break,
                };
                changed += keys as u64;
                ledger.release(keys);
                ledger.changed += keys as u64;
                if crashes {
                    ledger = serde_json::from_str(&on_disk).unwrap();
                    ledger.reopen();
                }
            }
            prop_assert!(changed <= limit);
        }
    }

    #[test]
    fn keys_that_turn_out_unchanged_cost_nothing() {
        let mut ledger = Ledger::default();
        assert_eq!(ledger.grant(20, Some(10)), Grant::AfterSaving(10));
        assert_eq!(ledger.grant(1, Some(10)), Grant::Wait);
        ledger.release(10);
        ledger.changed += 4;
        assert_eq!(ledger.grant(20, Some(10)), Grant::Keys(6));
    }
}
