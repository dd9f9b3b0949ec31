//! Decides when a server is helped through the rehashing of a table.
//!
//! Up to Redis 7.2, the server rehashes in stalls of 1 to 2 ms, ten times a second, for minutes.
//! Holding would only prolong that. Each lookup moves a bucket, so paced lookups end it in seconds.

use std::time::{Duration, Instant};

use super::controller::Pace;
use super::target::ALLOWED_LATE_RATE;

/// With more room than the longest stall and a slice, a rehash makes no request late.
const HARMLESS_ROOM: Duration = Duration::from_millis(4);
/// The rate at which a rehash makes requests late under a 1 ms target is at least twice this.
const SUSPECT_LATE_RATE: f64 = ALLOWED_LATE_RATE / 4.0;
/// So that no more than two or three of its stalls pass unnoticed.
const CHECK_EVERY: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct Rehash {
    checked: Option<Instant>,
    /// The buckets of the table that is being helped.
    helped: Option<u64>,
    /// Those of one that lookups did not finish.
    helped_in_vain: Option<u64>,
}

impl Rehash {
    /// Whether to ask the server now if it is rehashing.
    pub(super) fn take_check(&mut self, pace: &Pace, now: Instant) -> bool {
        let could_help = pace.room < HARMLESS_ROOM && pace.late_rate > SUSPECT_LATE_RATE;
        let is_due = self.checked.is_none_or(|checked| now - checked >= CHECK_EVERY);
        let should_check = could_help && is_due && self.helped.is_none();
        if should_check {
            self.checked = Some(now);
        }
        should_check
    }

    /// Gives whether the caller is to help.
    pub(super) fn begin(&mut self, buckets: u64) -> bool {
        let should_help = self.helped.is_none() && self.helped_in_vain != Some(buckets);
        if should_help {
            self.helped = Some(buckets);
        }
        should_help
    }

    pub(super) fn end(&mut self, was_in_vain: bool) {
        self.helped_in_vain = self.helped.take().filter(|_| was_in_vain);
    }

    pub(super) fn is_helped(&self) -> bool {
        self.helped.is_some()
    }
}
