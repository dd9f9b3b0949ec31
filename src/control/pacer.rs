//! Spaces slices in time so that together they take a share of the server.

use std::time::{Duration, Instant};

use super::Allowance;

/// A longer slice was most likely a stall of the server's own, and does not call for a long gap.
const MOST_CHARGED: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Start {
    Now,
    At(Instant),
    AfterAReply,
}

#[derive(Debug)]
pub(super) struct Pacer {
    in_flight: usize,
    next_start: Instant,
    last_finish: Instant,
}

impl Pacer {
    pub(super) fn new(now: Instant) -> Self {
        Self { in_flight: 0, next_start: now, last_finish: now }
    }

    pub(super) fn is_full(&self, allowance: &Allowance) -> bool {
        self.in_flight >= allowance.depth
    }

    pub(super) fn next_start(&self, allowance: &Allowance, now: Instant) -> Start {
        if self.is_full(allowance) {
            Start::AfterAReply
        } else if now < self.next_start {
            Start::At(self.next_start)
        } else {
            Start::Now
        }
    }

    /// Books a slice that is expected to occupy the server for `expected`.
    pub(super) fn start(&mut self, expected: Duration, allowance: &Allowance, now: Instant) {
        self.in_flight += 1;
        self.next_start = now + expected.min(MOST_CHARGED).div_f64(allowance.share);
    }

    /// Corrects the booking, and gives how long the slice occupied the server: its round trip, less
    /// the transit and any wait behind another slice. It has left `deferred` work behind.
    pub(super) fn finish(
        &mut self,
        started: Instant,
        deferred: Duration,
        allowance: &Allowance,
        now: Instant,
    ) -> Duration {
        let busy =
            now - (started + allowance.transit).max(std::mem::replace(&mut self.last_finish, now));
        self.in_flight -= 1;
        let earned = started + (busy + deferred).min(MOST_CHARGED).div_f64(allowance.share);
        self.next_start = if self.in_flight == 0 { earned } else { self.next_start.max(earned) };
        busy
    }

    pub(super) fn is_idle(&self) -> bool {
        self.in_flight == 0
    }
}
