//! Whether clients wait for the thread on which the server's allocator gives empty pages back.
//!
//! They do where it shares the server's core. The proof is lateness that comes with a backlog of
//! pages, and goes with it while deletes hold.

use std::time::{Duration, Instant};

use super::target::ALLOWED_LATE_RATE;

/// How long the allocator takes to give pages back, and a little more.
pub(super) const DECAY: Duration = Duration::from_secs(12);
/// It wakes ten times a second, gives back at most 2% of its backlog, and takes under 1 ms a
/// megabyte. So 50 MB cannot make a request wait for a millisecond.
const HARMLESS_BYTES_PER_SECOND_OF_ROOM: f64 = 5e10;
/// The rate of late requests has by then forgotten most of what came before.
const SETTLING: Duration = Duration::from_secs(2);
/// A server may have been moved by then, and the proof costs one hold.
const PROOF_LASTS: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, PartialEq)]
enum State {
    Unproved { usual_late_rate: f64 },
    Suspected { worst_late_rate: f64, since: Instant, backlog_seen: Instant },
    Proved { at: Instant },
}

#[derive(Debug)]
pub(super) struct PageEvidence {
    state: State,
    /// What the allocator holds beyond its pages in use when it has no backlog.
    least_overhead: u64,
}

impl Default for PageEvidence {
    fn default() -> Self {
        Self { state: State::Unproved { usual_late_rate: 0.0 }, least_overhead: u64::MAX }
    }
}

impl PageEvidence {
    /// `overhead` is what the allocator holds beyond its pages in use.
    pub(super) fn observe(&mut self, overhead: u64, late_rate: f64, room: Duration, now: Instant) {
        self.least_overhead = self.least_overhead.min(overhead);
        let harmless = room.as_secs_f64() * HARMLESS_BYTES_PER_SECOND_OF_ROOM;
        let has_backlog = (overhead - self.least_overhead) as f64 > harmless;
        self.state = match self.state {
            State::Unproved { .. } if !has_backlog => {
                State::Unproved { usual_late_rate: late_rate }
            }
            State::Unproved { usual_late_rate }
                if late_rate > ALLOWED_LATE_RATE + 2.0 * usual_late_rate =>
            {
                State::Suspected { worst_late_rate: late_rate, since: now, backlog_seen: now }
            }
            State::Suspected { worst_late_rate, since, .. } if has_backlog && now - since < DECAY => {
                let worst_late_rate = worst_late_rate.max(late_rate);
                State::Suspected { worst_late_rate, since, backlog_seen: now }
            }
            State::Suspected { backlog_seen, .. } if now - backlog_seen < SETTLING => self.state,
            State::Suspected { worst_late_rate, .. } if late_rate < worst_late_rate / 2.0 => {
                State::Proved { at: now }
            }
            State::Suspected { .. } => State::Unproved { usual_late_rate: late_rate },
            State::Proved { at } if now - at >= PROOF_LASTS => {
                State::Unproved { usual_late_rate: late_rate }
            }
            state => state,
        };
    }

    /// The heap may have grown since the last job.
    pub(super) fn forget_overhead(&mut self) {
        self.least_overhead = u64::MAX;
    }

    pub(super) fn is_suspected(&self) -> bool {
        matches!(self.state, State::Suspected { .. })
    }

    pub(super) fn is_proved(&self) -> bool {
        matches!(self.state, State::Proved { .. })
    }
}
