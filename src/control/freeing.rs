//! Bounds the objects that deletes leave to the server's background thread.
//!
//! UNLINK of a large collection returns at once. Where that thread has a core of its own, its work
//! costs clients nothing, and where it has not, they wait for it. So no cost is assumed. Deletes
//! wait only while a window of objects is queued, and that window grows until latency answers.

use std::time::{Duration, Instant};

use super::MemoryFigures;
use super::budget::TICK;
use super::controller::Feedback;
use super::gains::Gains;

/// One object that is being freed, and one that waits.
const FIRST_WINDOW: f64 = 2.0;
/// While none is freed in the background, one batch in this many asks. INFO takes a few percent of
/// a slice, so that keeps its cost under 1%.
const ASK_EVERY: u32 = 4;
/// Less than one object in ten of the largest batches counts as none.
const NEGLIGIBLE_PER_KEY: f64 = 2.5e-5;
/// Once may be another client's doing, and deletes that add nothing need not wait for that.
const CONVINCING_GROWTHS: u32 = 2;
/// At 64 allocations and more each, the server is a tenth of a second behind, whoever queued them.
const MOST_PENDING: u64 = 10_000;
/// A wait is overrun by at most a quarter.
const LOOKS_PER_WAIT: u32 = 4;

#[derive(Debug)]
pub(super) struct Freeing {
    /// The most objects that one batch adds, and the queue at which the next waits.
    window: f64,
    /// `None` until a batch has shown it.
    objects_per_key: Option<f64>,
    pending: u64,
    /// The batches with which the queue has grown, since none was last seen to add to it.
    growths: u32,
    /// The objects ever queued, as of the last batch that asked.
    ever_queued: Option<u64>,
    keys_since_asked: usize,
    batches_since_asked: u32,
    keys_in_flight: usize,
    looked: Option<Instant>,
    waiting_since: Option<Instant>,
    /// These two are of the current window of latency.
    was_binding: bool,
    longest_wait: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Queue {
    HasRoom,
    /// A batch in flight will tell more.
    AwaitsAReply,
    Full {
        objects: u64,
        since: Instant,
        next_look: Instant,
    },
}

impl Default for Freeing {
    fn default() -> Self {
        Self {
            window: FIRST_WINDOW,
            objects_per_key: None,
            pending: 0,
            growths: 0,
            ever_queued: None,
            keys_since_asked: 0,
            batches_since_asked: 0,
            keys_in_flight: 0,
            looked: None,
            waiting_since: None,
            was_binding: false,
            longest_wait: Duration::ZERO,
        }
    }
}

impl Freeing {
    /// The next job's keys may be of another kind.
    pub(super) fn start_over(&mut self) {
        *self = Self { keys_in_flight: self.keys_in_flight, ..Self::default() };
    }

    pub(super) fn most_keys(&self) -> usize {
        (self.window / self.objects_per_key.unwrap_or(0.0)).max(1.0) as usize
    }

    /// No look follows another by less than `shortest_gap`.
    pub(super) fn queue(&mut self, shortest_gap: Duration, now: Instant) -> Queue {
        let has_room = match self.objects_per_key {
            None => self.keys_in_flight == 0,
            Some(per_key) => {
                let queued = self.pending as f64 + per_key * self.keys_in_flight as f64;
                per_key == 0.0 || self.growths < CONVINCING_GROWTHS || queued < self.window.floor()
            }
        };
        if has_room && self.pending <= MOST_PENDING {
            self.waiting_since = None;
            return Queue::HasRoom;
        }
        self.was_binding = true;
        if self.keys_in_flight > 0 {
            return Queue::AwaitsAReply;
        }
        let since = *self.waiting_since.get_or_insert(now);
        self.longest_wait = self.longest_wait.max(now - since);
        let looked = self.looked.unwrap_or(now);
        let gap = looked.saturating_duration_since(since) / LOOKS_PER_WAIT;
        let next_look = looked + gap.min(TICK).max(shortest_gap);
        Queue::Full { objects: self.pending, since, next_look }
    }

    /// Gives whether the batch should ask how the queue stands after it.
    pub(super) fn start(&mut self, keys: usize) -> bool {
        self.was_binding |= 2 * keys >= self.most_keys();
        self.keys_in_flight += keys;
        self.batches_since_asked += 1;
        let asks = self.objects_per_key != Some(0.0) || self.batches_since_asked >= ASK_EVERY;
        if asks {
            self.batches_since_asked = 0;
        }
        asks
    }

    pub(super) fn finish(&mut self, keys: usize) {
        self.keys_in_flight -= keys;
        self.keys_since_asked += keys;
    }

    /// Takes in what a batch has asked.
    pub(super) fn learn(&mut self, memory: MemoryFigures, gains: &Gains, now: Instant) {
        let ever_queued = memory.ever_queued();
        let queued = ever_queued.saturating_sub(self.ever_queued.unwrap_or(ever_queued));
        let keys = std::mem::take(&mut self.keys_since_asked).max(1);
        // What other clients have queued counts too, since nothing tells it from ours.
        let latest = (queued as f64 / keys as f64).min(1.0);
        let per_key = latest.max(self.objects_per_key.unwrap_or(0.0) * gains.freeing_memory);
        self.objects_per_key = Some(if per_key < NEGLIGIBLE_PER_KEY { 0.0 } else { per_key });
        if queued > 0 {
            self.growths = self.growths.saturating_add(1);
        } else if memory.lazy_pending == 0 && self.objects_per_key == Some(0.0) {
            self.growths = 0;
        }
        self.ever_queued = Some(ever_queued);
        self.look(memory, now);
    }

    pub(super) fn look(&mut self, memory: MemoryFigures, now: Instant) {
        self.ever_queued.get_or_insert(memory.ever_queued());
        self.pending = memory.lazy_pending;
        self.looked = Some(now);
    }

    /// The server does not tell, so only lateness can slow deletes.
    pub(super) fn go_blind(&mut self) {
        self.objects_per_key = Some(0.0);
        self.pending = 0;
    }

    pub(super) fn steer(&mut self, feedback: Feedback, gains: &Gains) {
        let was_binding = std::mem::take(&mut self.was_binding);
        // Such a queue keeps the thread busy, and a longer one would only make a rest slow to help.
        let is_long_enough = std::mem::take(&mut self.longest_wait) >= TICK / 2;
        let is_too_small = was_binding && !is_long_enough;
        let is_freeing = self.objects_per_key.is_some_and(|per_key| per_key > 0.0);
        self.window *= match feedback {
            Feedback::Rest if is_freeing => 1.0 - gains.deep_cut,
            // Twice as fast as the slice, which would otherwise take all the room and leave this small.
            Feedback::Steer(factor) if is_freeing && (factor < 1.0 || is_too_small) => {
                factor * factor
            }
            _ => 1.0,
        };
        self.window = self.window.max(1.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many batches go, of at most 100, where each finds the queue longer by `added(batch)`.
    fn batches(added: impl Fn(usize) -> u64) -> usize {
        let (mut freeing, mut memory, now) =
            (Freeing::default(), MemoryFigures::default(), Instant::now());
        freeing.look(memory, now);
        for batch in 0..100 {
            if freeing.queue(Duration::ZERO, now) != Queue::HasRoom {
                return batch;
            }
            freeing.start(10);
            freeing.finish(10);
            memory.lazy_pending += added(batch);
            freeing.learn(memory, &Gains::default(), now);
        }
        100
    }

    #[test]
    fn deletes_wait_for_a_queue_that_they_feed_or_that_is_huge() {
        assert_eq!(batches(|_| 10), 2);
        assert_eq!(batches(|batch| u64::from(batch % 30 == 0)), 31);
        assert_eq!(batches(|batch| if batch == 5 { 500 } else { 0 }), 100);
        assert_eq!(batches(|batch| if batch == 5 { 50_000 } else { 0 }), 6);
    }
}
