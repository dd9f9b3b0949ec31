//! Decides when deletes give the pages that they empty back to the system at once.
//!
//! Left alone, the server's allocator does that over the next ten seconds, on a thread of its own.
//! Where clients wait for that thread, a rest comes too late to help. MEMORY PURGE after each batch
//! makes the cost part of the slice. It returns every empty page, though, whoever emptied it. So it
//! is sent only while few are known to wait.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::controller::Pace;
use super::page_evidence::{DECAY, PageEvidence};
use super::{Heap, MemoryFigures};

/// The server renews its figures this often.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// An older look does not say what waits now.
const FRESH_FOR: Duration = LOOK_EVERY.saturating_mul(2);
/// A fall has ended after five looks without a new low.
const LULL: Duration = LOOK_EVERY.saturating_mul(5);
/// Memory is falling if it is this far under its lowest within `DECAY`: an amount that takes a
/// tenth of a millisecond to give back.
const FALL: u64 = 128 << 10;
/// An audit stalls the server for a millisecond or two, which is then a tenth of what a p99 allows.
const AUDIT_EVERY: Duration = Duration::from_secs(1);
/// Pages go back at under 1 ms a megabyte, so the first purge is one stall of a few targets.
const BACKLOG_PER_TARGET_SECOND: f64 = 8e9;
const LARGEST_BACKLOG: u64 = 32 << 20;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum State {
    #[default]
    Watching,
    Purging(Heap),
    /// Deletes hold, until the allocator has made the backlog small.
    Waiting {
        until: Instant,
    },
    /// The server has another allocator, or forbids the commands.
    Unable,
}

/// What is known of one stretch of deletes.
#[derive(Debug, Default)]
struct Stretch {
    state: State,
    /// The pages in use at each look within `DECAY`, oldest first.
    looks: VecDeque<(Instant, u64)>,
    /// When the latest fall began, and when it was last seen.
    fall: Option<(Instant, Instant)>,
    audited: Option<Instant>,
    wants_audit: bool,
    /// A backlog that outlasts one wait is not ours.
    has_waited_in_vain: bool,
    /// Objects that had gone to the background thread by the last look.
    ever_queued: u64,
}

#[derive(Debug, Default)]
pub(super) struct PagePurge {
    evidence: PageEvidence,
    /// `None` until an audit has told.
    has_one_core: Option<bool>,
    stretch: Stretch,
    looked: Option<Instant>,
    deleted: Option<Instant>,
    most_backlog: u64,
}

impl PagePurge {
    /// The last job's lows say nothing of the keys that have been written since.
    pub(super) fn start_over(&mut self) {
        self.stretch = Stretch::default();
        self.looked = None;
    }

    /// Whether a delete must wait for a look.
    pub(super) fn needs_a_look(&self, now: Instant) -> bool {
        let is_purging = matches!(self.stretch.state, State::Purging(_));
        self.looked.is_none() || (is_purging && self.is_stale(now))
    }

    /// Whether pages that were emptied may still be making clients late, and a look is due.
    pub(super) fn wants_a_look(&self, now: Instant) -> bool {
        let is_recent = self.deleted.is_some_and(|deleted| now - deleted < DECAY);
        (is_recent || self.holds_deletes()) && self.is_stale(now)
    }

    fn is_stale(&self, now: Instant) -> bool {
        self.looked.is_none_or(|looked| now - looked >= FRESH_FOR)
    }

    pub(super) fn observe(&mut self, memory: Option<MemoryFigures>, pace: &Pace, now: Instant) {
        if self.looked.is_some_and(|looked| now - looked < LOOK_EVERY) {
            return;
        }
        self.looked = Some(now);
        self.most_backlog =
            ((pace.target.as_secs_f64() * BACKLOG_PER_TARGET_SECOND) as u64).min(LARGEST_BACKLOG);
        let Some(memory) = memory.filter(|memory| memory.resident > 0) else {
            self.evidence = PageEvidence::default();
            return self.give_up();
        };
        self.note_pages(memory.active, now);
        let was_suspected = self.evidence.is_suspected();
        let overhead = memory.resident.saturating_sub(memory.active);
        self.evidence.observe(overhead, pace.late_windows, pace.room, now);
        if was_suspected && self.evidence.is_proved() && self.stretch.state == State::Watching {
            self.stretch.state = State::Waiting { until: now + DECAY };
        }
        self.follow_stretch(memory, now);
    }

    fn follow_stretch(&mut self, memory: MemoryFigures, now: Instant) {
        let could_help = self.has_one_core != Some(false) || self.evidence.is_proved();
        let stretch = &mut self.stretch;
        let is_falling = stretch.fall.is_some_and(|(_, seen)| now - seen < LULL);
        // What takes from one look to the next to free is in no proportion to a batch.
        let is_slow_to_free = memory.lazy_freed < stretch.ever_queued && memory.lazy_pending > 0;
        stretch.ever_queued = memory.ever_queued();
        match stretch.state {
            State::Purging(audited) => {
                let heap = Heap { active: memory.active, resident: memory.resident, ..audited };
                if !is_falling || is_slow_to_free || heap.backlog() > self.most_backlog {
                    stretch.state = State::Watching;
                }
            }
            State::Waiting { until } if now >= until => {
                stretch.state = State::Watching;
                stretch.has_waited_in_vain = true;
            }
            _ => {}
        }
        let is_wanted = match stretch.state {
            State::Waiting { .. } => true,
            State::Watching => is_falling && could_help,
            State::Purging(_) | State::Unable => false,
        };
        let gap = if stretch.has_waited_in_vain { DECAY } else { AUDIT_EVERY };
        let is_due = stretch.audited.is_none_or(|audited| now - audited >= gap);
        stretch.wants_audit = is_wanted && is_due && !is_slow_to_free;
    }

    fn note_pages(&mut self, active: u64, now: Instant) {
        let stretch = &mut self.stretch;
        stretch.looks.retain(|(then, _)| now - *then < DECAY);
        match stretch.looks.iter().map(|(_, active)| *active).min() {
            None => {
                // Large values empty pages from the first batch on, before any look could show it.
                *stretch = Stretch { fall: Some((now, now)), ..Stretch::default() };
                if self.deleted.is_none_or(|deleted| now - deleted >= DECAY) {
                    self.evidence.forget_overhead();
                }
            }
            Some(lowest) if active + FALL <= lowest => {
                let going_on = stretch.fall.filter(|(_, seen)| now - *seen < LULL);
                stretch.fall = Some((going_on.map_or(now, |(began, _)| began), now));
            }
            Some(_) => {}
        }
        stretch.looks.push_back((now, active));
    }

    pub(super) fn wants_audit(&self) -> bool {
        self.stretch.wants_audit
    }

    pub(super) fn audit(&mut self, heap: Option<Heap>, now: Instant) {
        let Some(heap) = heap else { return self.give_up() };
        self.has_one_core = Some(heap.has_one_core);
        let stretch = &mut self.stretch;
        stretch.audited = Some(now);
        stretch.wants_audit = false;
        // A short fall is the last moments of a small job, which has nothing left to hold back.
        let has_lasted = stretch.fall.is_some_and(|(began, seen)| seen - began >= AUDIT_EVERY);
        if !heap.has_one_core && !self.evidence.is_proved() {
            stretch.state = State::Watching;
        } else if heap.backlog() <= self.most_backlog {
            stretch.state = State::Purging(heap);
            stretch.fall = Some((now, now));
        } else if stretch.state == State::Watching && has_lasted && !stretch.has_waited_in_vain {
            stretch.state = State::Waiting { until: now + DECAY };
        }
    }

    /// Stops until the next job, or until nothing has been deleted for `DECAY`.
    pub(super) fn give_up(&mut self) {
        self.stretch.state = State::Unable;
        self.stretch.wants_audit = false;
    }

    pub(super) fn holds_deletes(&self) -> bool {
        match self.stretch.state {
            State::Waiting { .. } => true,
            State::Watching => self.evidence.is_suspected() && !self.stretch.has_waited_in_vain,
            State::Purging(_) | State::Unable => false,
        }
    }

    /// Gives whether a batch that starts now should be followed by MEMORY PURGE.
    pub(super) fn start_delete(&mut self, now: Instant) -> bool {
        self.deleted = Some(now);
        matches!(self.stretch.state, State::Purging(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::controller::Controller;
    use crate::control::gains::Gains;

    const MB: u64 = 1 << 20;

    /// One with a single core.
    struct Server {
        pages: PagePurge,
        pace: Pace,
        heap: Heap,
        lazy_pending: u64,
        now: Instant,
        audits: usize,
    }

    impl Server {
        fn with_backlog(backlog: u64) -> Self {
            let (active, metadata, now) = (50_000 * MB, 1500 * MB, Instant::now());
            let resident = active + metadata + backlog;
            Self {
                pages: PagePurge::default(),
                pace: Controller::new("1ms".parse().unwrap(), Gains::default(), now).pace(),
                heap: Heap { active, resident, metadata, has_one_core: true },
                lazy_pending: 0,
                now,
                audits: 0,
            }
        }

        /// A job that empties `bytes` between two looks. Gives `p` if it purged, `w` if it waited,
        /// and `-` for neither.
        fn step(&mut self, bytes: u64) -> char {
            self.now += LOOK_EVERY;
            let Heap { active, resident, .. } = self.heap;
            let memory =
                MemoryFigures { lazy_pending: self.lazy_pending, lazy_freed: 0, active, resident };
            self.pages.observe(Some(memory), &self.pace, self.now);
            if self.pages.wants_audit() {
                self.audits += 1;
                self.pages.audit(Some(self.heap), self.now);
            }
            if self.pages.holds_deletes() {
                return 'w';
            }
            let is_purging = self.pages.start_delete(self.now);
            assert!(!is_purging || self.heap.backlog() <= 8 * MB, "a long stall");
            self.heap.active -= bytes;
            if !is_purging {
                return '-';
            }
            self.decay();
            'p'
        }

        fn run(&mut self, looks: usize, bytes: u64) -> String {
            (0..looks).map(|_| self.step(bytes)).collect()
        }

        fn decay(&mut self) {
            self.heap.resident -= self.heap.backlog();
        }
    }

    #[test]
    fn purges_from_the_first_batch_for_as_long_as_memory_falls() {
        let mut server = Server::with_backlog(MB);
        assert_eq!(server.run(30, 50 * MB), "p".repeat(30));
        assert_eq!(server.run(8, 0), "ppppp---");
        assert_eq!(server.audits, 1);
    }

    #[test]
    fn a_server_with_more_cores_is_audited_once() {
        let mut server = Server::with_backlog(0);
        server.heap.has_one_core = false;
        assert_eq!((server.run(300, 10 * MB), server.audits), ("-".repeat(300), 1));
    }

    #[test]
    fn begins_when_pages_of_small_keys_begin_to_empty() {
        let mut server = Server::with_backlog(0);
        server.run(300, 0);
        assert_eq!(server.run(4, MB), "-ppp");
        assert_eq!(server.run(50, 100 * MB), "p".repeat(50));
    }

    #[test]
    fn an_applications_ups_and_downs_are_left_alone() {
        let (mut server, mut random) = (Server::with_backlog(0), fastrand::Rng::with_seed(1));
        let (top, mut purges) = (server.heap.active, 0);
        for _ in 0..3000 {
            server.heap.active = top - random.u64(..5 * MB);
            server.heap.resident = top + server.heap.metadata;
            purges += usize::from(server.step(0) == 'p');
        }
        assert!(purges < 60, "{purges}");
    }

    #[test]
    fn a_backlog_is_waited_out_and_never_purged() {
        let mut server = Server::with_backlog(0);
        server.run(20, 10 * MB);
        server.heap.resident += 500 * MB;
        assert_eq!(server.run(5, 10 * MB), "wwwww");
        server.decay();
        assert_eq!(server.run(8, 10 * MB), "wwwwwppp");
    }

    #[test]
    fn a_backlog_that_stays_holds_a_job_only_once() {
        let mut server = Server::with_backlog(500 * MB);
        let run = server.run(600, MB);
        assert_eq!(run, ["-".repeat(10), "w".repeat(120), "-".repeat(470)].concat());
        assert!(server.audits < 20, "{}", server.audits);
    }

    #[test]
    fn what_takes_long_to_free_in_the_background_is_left_to_the_allocator() {
        let mut server = Server::with_backlog(0);
        server.run(1, MB);
        server.lazy_pending = 5;
        assert_eq!(server.run(50, MB), "p".to_owned() + &"-".repeat(49));
    }

    #[test]
    fn a_batch_that_was_held_after_its_look_needs_another_before_it_purges() {
        let mut server = Server::with_backlog(0);
        assert_eq!(server.run(1, MB), "p");
        assert!(server.pages.needs_a_look(server.now + 3 * LOOK_EVERY));
    }
}
