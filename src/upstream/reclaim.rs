//! Decides when deletes give the pages that they empty back to the system at once.
//!
//! Left alone, the server's allocator does that over the next ten seconds, on a thread of its own.
//! Where that thread shares the server's core, clients wait for it, and by then a rest no longer
//! helps. MEMORY PURGE after each batch makes that cost part of the slice. It returns every empty
//! page, though, whoever emptied it. So it is sent only while few are known to wait.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Info;

/// How long the allocator takes to give pages back, and a little more.
const DECAY: Duration = Duration::from_secs(12);
/// Memory is falling if it is this far under its lowest within `DECAY`. An application's own ups
/// and downs seldom pass that.
const FALL: u64 = 128 << 10;
/// A fall has ended after this long without a new low.
const LULL: Duration = Duration::from_millis(500);
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// An older look does not say what waits now.
const FRESH_FOR: Duration = Duration::from_millis(200);
/// An audit takes the server a millisecond or two.
const AUDIT_EVERY: Duration = Duration::from_secs(1);
/// Pages go back at 0.3 to 0.7 ms a megabyte, so the first purge is one stall of a few targets.
const BACKLOG_PER_TARGET_SECOND: f64 = 8e9;
const LARGEST_BACKLOG: u64 = 32 << 20;

/// The allocator's sizes, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Heap {
    active: u64,
    resident: u64,
    metadata: u64,
}

impl Heap {
    /// From the text of MEMORY MALLOC-STATS, which unlike INFO is current and has the metadata.
    pub(super) fn parse(stats: &str) -> Option<Self> {
        let totals = stats.lines().find(|line| line.starts_with("Allocated: "))?;
        let size = |name: &str| {
            let (_, rest) = totals.split_once(&format!(" {name}: "))?;
            rest.split([' ', ',']).next()?.parse().ok()
        };
        Some(Self {
            active: size("active")?,
            resident: size("resident")?,
            metadata: size("metadata")?,
        })
    }

    /// The pages that are empty and not yet given back.
    fn backlog(self) -> u64 {
        self.resident.saturating_sub(self.active + self.metadata)
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum State {
    #[default]
    Watching,
    Purging {
        metadata: u64,
    },
    /// Deletes hold, until the allocator has made the backlog small.
    Waiting {
        until: Instant,
    },
    /// The server has another allocator, or forbids the commands.
    Unable,
}

#[derive(Debug, Default)]
pub(super) struct Reclaim {
    state: State,
    /// The pages in use at each look within `DECAY`, oldest first.
    looks: VecDeque<(Instant, u64)>,
    /// When the latest fall began, and when it was last seen.
    fall: Option<(Instant, Instant)>,
    looked: Option<Instant>,
    audited: Option<Instant>,
    /// A backlog that outlasts one wait is not ours.
    has_waited_in_vain: bool,
    most_backlog: u64,
    /// Objects that had gone to the background thread by the last look that found it busy.
    ever_deferred: u64,
}

impl Reclaim {
    pub(super) fn needs_a_look(&self, now: Instant) -> bool {
        self.looked.is_none_or(|looked| now - looked >= LOOK_EVERY)
    }

    /// Takes in `INFO memory`. Gives whether purging should begin, if an audit allows it.
    pub(super) fn observe(&mut self, info: &Info, target: Duration, now: Instant) -> bool {
        self.looked = Some(now);
        let (Some(active), Some(resident)) =
            (info.number("allocator_active"), info.number("allocator_resident"))
        else {
            return false;
        };
        self.note_pages(active, now);
        self.most_backlog =
            ((target.as_secs_f64() * BACKLOG_PER_TARGET_SECOND) as u64).min(LARGEST_BACKLOG);
        let is_falling = self.fall.is_some_and(|(_, seen)| now - seen < LULL);
        // What a background thread frees from one look to the next is in no proportion to a batch.
        let [freed, pending] = ["lazyfreed_objects", "lazyfree_pending_objects"]
            .map(|field| info.number::<u64>(field).unwrap_or(0));
        let is_lazy =
            pending > 0 && freed < std::mem::replace(&mut self.ever_deferred, freed + pending);
        match self.state {
            State::Purging { metadata } => {
                let backlog = Heap { active, resident, metadata }.backlog();
                if !is_falling || is_lazy || backlog > self.most_backlog {
                    self.state = State::Watching;
                }
            }
            State::Waiting { until } if now >= until => {
                (self.state, self.has_waited_in_vain) = (State::Watching, true);
            }
            _ => {}
        }
        let is_wanted = self.is_waiting() || (self.state == State::Watching && is_falling);
        let gap = if self.has_waited_in_vain { DECAY } else { AUDIT_EVERY };
        is_wanted && !is_lazy && self.audited.is_none_or(|then| now - then >= gap)
    }

    /// Takes in the audit that `observe` has asked for.
    pub(super) fn audit(&mut self, heap: Option<Heap>, now: Instant) {
        self.audited = Some(now);
        // A short fall is the last moments of a small job, which has nothing left to hold back.
        let has_lasted = self.fall.is_some_and(|(began, seen)| seen - began >= AUDIT_EVERY);
        match heap {
            None => self.give_up(),
            Some(heap) if heap.backlog() <= self.most_backlog => {
                self.state = State::Purging { metadata: heap.metadata };
                self.fall = Some((now, now));
            }
            Some(_) if self.state == State::Watching && has_lasted && !self.has_waited_in_vain => {
                self.state = State::Waiting { until: now + DECAY };
            }
            Some(_) => {}
        }
    }

    /// Stops until the next job, or until nothing has been deleted for `DECAY`.
    pub(super) fn give_up(&mut self) {
        self.state = State::Unable;
    }

    pub(super) fn is_waiting(&self) -> bool {
        matches!(self.state, State::Waiting { .. })
    }

    /// Whether a batch that is sent at `now` should be followed by MEMORY PURGE.
    pub(super) fn is_purging(&self, now: Instant) -> bool {
        matches!(self.state, State::Purging { .. })
            && self.looked.is_some_and(|looked| now - looked <= FRESH_FOR)
    }

    fn note_pages(&mut self, active: u64, now: Instant) {
        self.looks.retain(|(then, _)| now - *then < DECAY);
        match self.looks.iter().map(|(_, active)| *active).min() {
            // Large values empty pages from the first batch on, before any look could show it.
            None => *self = Self { fall: Some((now, now)), looked: self.looked, ..Self::default() },
            Some(lowest) if active + FALL <= lowest => {
                let going_on = self.fall.filter(|(_, seen)| now - *seen < LULL);
                self.fall = Some((going_on.map_or(now, |(began, _)| began), now));
            }
            Some(_) => {}
        }
        self.looks.push_back((now, active));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;
    const TICK: Duration = Duration::from_millis(100);

    struct Server {
        reclaim: Reclaim,
        heap: Heap,
        lazy_objects: u64,
        now: Instant,
        audits: usize,
    }

    impl Server {
        fn with_backlog(backlog: u64) -> Self {
            let (active, metadata) = (50_000 * MB, 1500 * MB);
            let heap = Heap { active, resident: active + metadata + backlog, metadata };
            let (reclaim, now) = (Reclaim::default(), Instant::now());
            Self { reclaim, heap, lazy_objects: 0, now, audits: 0 }
        }

        /// A job that empties `bytes` in each tick. Gives a letter a tick: `p` it purged, `w` it
        /// waited, `-` neither.
        fn run(&mut self, ticks: usize, bytes: u64) -> String {
            let tick = |_| {
                self.now += TICK;
                let info = format!(
                    "allocator_active:{}\nallocator_resident:{}\nlazyfree_pending_objects:{}",
                    self.heap.active, self.heap.resident, self.lazy_objects
                );
                if self.reclaim.observe(&info.into(), Duration::from_millis(1), self.now) {
                    self.audits += 1;
                    self.reclaim.audit(Some(self.heap), self.now);
                }
                if self.reclaim.is_waiting() {
                    return 'w';
                }
                let is_purging = self.reclaim.is_purging(self.now);
                assert!(!is_purging || self.heap.backlog() <= 8 * MB, "a long stall");
                self.heap.active -= bytes;
                if is_purging {
                    self.decay();
                }
                if is_purging { 'p' } else { '-' }
            };
            (0..ticks).map(tick).collect()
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
            purges += server.run(1, 0).matches('p').count();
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
        server.lazy_objects = 5;
        assert_eq!(server.run(50, MB), "p".to_owned() + &"-".repeat(49));
    }

    #[test]
    fn a_batch_that_was_held_after_its_look_does_not_purge() {
        let mut server = Server::with_backlog(0);
        assert_eq!(server.run(1, MB), "p");
        assert!(!server.reclaim.is_purging(server.now + 3 * TICK));
    }

    #[test]
    fn reads_the_totals_of_jemalloc_and_nothing_else() {
        let stats =
            "Arenas: 8\nAllocated: 1, active: 20, metadata: 3 (n_thp 0), resident: 50, x: 6";
        assert_eq!(Heap::parse(stats).map(Heap::backlog), Some(27));
        assert_eq!(Heap::parse("Stats not supported for the current allocator"), None);
    }
}
