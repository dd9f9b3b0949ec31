//! Spaces slices in time so that together they take a share of the server.

use std::time::{Duration, Instant};

use super::{Allowance, Timing};

/// Five times the longest slice that is ever planned. More was a stall of the server's own, or a
/// key that the accounts of late requests pay for.
const MOST_CHARGED: Duration = Duration::from_millis(50);

/// Slices that follow each other with no gap would let the server's queue grow without bound. With
/// this part of each left free, a delay is worked off within five of them.
const GAP: f64 = 0.2;

#[derive(Debug)]
pub(super) struct Pacer {
    in_flight: usize,
    next_start: Instant,
    /// No reply brings this forward.
    not_before: Instant,
    last_answered: Instant,
}

impl Pacer {
    pub(super) fn new(now: Instant) -> Self {
        Self { in_flight: 0, next_start: now, not_before: now, last_answered: now }
    }

    pub(super) fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub(super) fn next_start(&self) -> Instant {
        self.next_start.max(self.not_before)
    }

    /// Books a slice that is expected to occupy the server for `expected`.
    pub(super) fn start(&mut self, expected: Duration, allowance: &Allowance, now: Instant) {
        self.in_flight += 1;
        // Its cost includes the clients' commands that came in between, so a short gap is enough.
        let gap = allowance.transit.min(expected.mul_f64(GAP));
        self.next_start = now + spacing(expected + gap, allowance);
    }

    /// Books a slice whose reply will come long after its work.
    pub(super) fn start_unwatched(
        &mut self,
        expected: Duration,
        allowance: &Allowance,
        now: Instant,
    ) {
        self.put_off(now + spacing(expected.mul_f64(1.0 + GAP), allowance));
    }

    pub(super) fn put_off(&mut self, until: Instant) {
        self.not_before = self.not_before.max(until);
    }

    /// Corrects the booking, and gives how long the slice occupied the server: its round trip, less
    /// the transit and any wait behind another slice. No more than `most_work` of that is charged.
    pub(super) fn finish(
        &mut self,
        timing: Timing,
        most_work: Duration,
        allowance: &Allowance,
    ) -> Duration {
        let mut began = timing.sent + allowance.transit;
        // A lane that has waited for a CPU reports out of order.
        if self.last_answered <= timing.answered {
            began = began.max(self.last_answered);
            self.last_answered = timing.answered;
        }
        let busy = timing.answered.saturating_duration_since(began);
        self.in_flight -= 1;
        let earned = timing.sent + spacing(busy.min(most_work), allowance);
        self.next_start = if self.in_flight == 0 { earned } else { self.next_start.max(earned) };
        busy
    }

    /// A slice was not sent after all, or its reply is lost.
    pub(super) fn abandon(&mut self) {
        self.in_flight -= 1;
    }
}

fn spacing(busy: Duration, allowance: &Allowance) -> Duration {
    busy.min(MOST_CHARGED).div_f64(allowance.share)
}
