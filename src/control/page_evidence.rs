//! Whether clients wait for the thread on which the server's allocator gives empty pages back.
//!
//! They do where it shares the server's core. The proof is lateness that comes with a backlog of
//! pages, and goes with it while deletes hold.

use std::time::{Duration, Instant};

/// How long the allocator takes to give pages back, and a little more.
pub(super) const DECAY: Duration = Duration::from_secs(12);
/// It wakes ten times a second, gives back at most 2% of its backlog, and takes under 1 ms a
/// megabyte. So 50 MB cannot make a request wait for a millisecond.
const HARMLESS_BYTES_PER_SECOND_OF_ROOM: f64 = 5e10;
/// Its stalls then meet one window in five, of which over half must have shown. One long stall, which
/// may be anyone's, meets few.
const SUSPECT_LATE_WINDOWS: f64 = 0.12;
/// The last of a backlog is gone by then, and the part of late windows has forgotten it.
const SETTLING: Duration = Duration::from_secs(4);
/// A server may have been moved by then, and the proof costs one hold.
const PROOF_LASTS: Duration = Duration::from_secs(3600);

/// `usual` and `worst` are parts of the windows that were late.
#[derive(Debug, Clone, Copy, PartialEq)]
enum State {
    Unproved { usual: f64 },
    Suspected { worst: f64, since: Instant, backlog_seen: Instant },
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
        Self { state: State::Unproved { usual: 0.0 }, least_overhead: u64::MAX }
    }
}

impl PageEvidence {
    /// `overhead` is what the allocator holds beyond its pages in use.
    pub(super) fn observe(
        &mut self,
        overhead: u64,
        late_windows: f64,
        room: Duration,
        now: Instant,
    ) {
        self.least_overhead = self.least_overhead.min(overhead);
        let harmless = room.as_secs_f64() * HARMLESS_BYTES_PER_SECOND_OF_ROOM;
        let has_backlog = (overhead - self.least_overhead) as f64 > harmless;
        self.state = match self.state {
            State::Unproved { .. } if !has_backlog => State::Unproved { usual: late_windows },
            State::Unproved { usual } if late_windows > usual + SUSPECT_LATE_WINDOWS => {
                State::Suspected { worst: late_windows, since: now, backlog_seen: now }
            }
            State::Suspected { worst, since, .. } if has_backlog && now - since < DECAY => {
                let worst = worst.max(late_windows);
                State::Suspected { worst, since, backlog_seen: now }
            }
            State::Suspected { worst, .. } if late_windows < worst / 2.0 => {
                State::Proved { at: now }
            }
            State::Suspected { backlog_seen, .. } if now - backlog_seen < SETTLING => self.state,
            State::Suspected { .. } => State::Unproved { usual: late_windows },
            State::Proved { at } if now - at >= PROOF_LASTS => {
                State::Unproved { usual: late_windows }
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
