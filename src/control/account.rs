//! Late requests against an allowance: each request earns a fraction of a late one, each late one
//! is charged, and in debt maintenance rests. That holds p99 where the length of slices cannot, as
//! when a single key takes longer to free than the target allows.

use std::time::Duration;

use super::gains::Gains;
use super::target::ALLOWED_LATE_RATE;

/// Half of what a p99 allows is earned as requests come, and half of a second's allowance can be
/// saved up. So no second has more than all of it.
const OWN_LATE_RATE: f64 = ALLOWED_LATE_RATE / 2.0;
const SAVED_SECONDS: f64 = 1.0;
/// With few requests, one or two late ones are chance.
const FEWEST_SAVED: f64 = 2.0;
/// With few requests, a rest lasts for at least this many, so that it is not ended by a gap
/// between two late ones. If half are late, that many are on time in a row once in a million.
const FEWEST_TO_REPAY: f64 = 20.0;

/// One window of one source.
#[derive(Debug, Clone, Copy)]
pub(super) struct Entry {
    pub requests: f64,
    pub late: f64,
    pub requests_per_second: f64,
    /// Of the requests while no maintenance runs.
    pub foreign_late_rate: f64,
    /// Lone stalls are the server's own, and work is what ends them.
    pub excuses_stalls: bool,
}

impl Entry {
    pub(super) fn is_over(&self) -> bool {
        self.late > self.requests * ALLOWED_LATE_RATE
    }
}

#[derive(Debug)]
pub(super) struct Account {
    /// In late requests.
    credit: f64,
    late_windows: u32,
    /// How long a debt may take to repay.
    rest_seconds: f64,
    since_late: Duration,
    /// The latest window brought more debt than such a rest repays.
    was_forgiven: bool,
}

impl Account {
    pub(super) fn new(gains: &Gains) -> Self {
        Self {
            credit: f64::INFINITY,
            late_windows: 0,
            rest_seconds: gains.shortest_rest_seconds,
            since_late: Duration::ZERO,
            was_forgiven: false,
        }
    }

    pub(super) fn is_in_debt(&self) -> bool {
        self.credit < 0.0
    }

    pub(super) fn settle(&mut self, entry: Entry, length: Duration, gains: &Gains) {
        let earning = explained_late_rate(entry.foreign_late_rate).min(ALLOWED_LATE_RATE);
        let most_credit =
            (entry.requests_per_second * OWN_LATE_RATE * SAVED_SECONDS).max(FEWEST_SAVED);
        let most_debt =
            earning * (entry.requests_per_second * self.rest_seconds).max(FEWEST_TO_REPAY);
        if entry.requests > 0.0 {
            self.late_windows = if entry.is_over() { self.late_windows + 1 } else { 0 };
        }
        self.since_late = if entry.late > 0.0 { Duration::ZERO } else { self.since_late + length };
        let savings = self.credit.min(most_credit);
        let credit = savings + entry.requests * earning - entry.late;
        self.was_forgiven = credit < -most_debt;
        self.credit = credit.max(-most_debt);

        let is_excused =
            entry.excuses_stalls && f64::from(self.late_windows) < gains.sustained_windows;
        // Clients that have left can repay nothing.
        let has_lapsed =
            self.since_late.as_secs_f64() > self.rest_seconds.max(gains.silence_seconds);
        if is_excused || has_lapsed {
            self.credit = self.credit.max(0.0);
        }
        if !self.is_in_debt() {
            // Slowly, or keys that stall the server every few seconds would each be forgiven.
            let kept = (-length.as_secs_f64() / gains.rest_memory_seconds).exp();
            self.rest_seconds = (self.rest_seconds * kept).max(gains.shortest_rest_seconds);
        }
    }

    /// A rest begins. `is_ours` is whether the lateness has come with our work.
    pub(super) fn begin_rest(&mut self, is_ours: bool, gains: &Gains) {
        if !is_ours {
            self.rest_seconds = gains.shortest_rest_seconds;
        } else if self.was_forgiven {
            self.rest_seconds =
                (self.rest_seconds * gains.rest_growth).min(gains.longest_rest_seconds);
        }
    }

    pub(super) fn forgive(&mut self, gains: &Gains) {
        self.credit = self.credit.max(0.0);
        self.rest_seconds = gains.shortest_rest_seconds;
    }
}

/// Twice the foreign rate, because a stall that is not ours makes more requests late on a server
/// that we keep busy.
pub(super) fn explained_late_rate(foreign_late_rate: f64) -> f64 {
    OWN_LATE_RATE + 2.0 * foreign_late_rate
}
