//! A server with one main thread, a thread that frees objects, and an allocator.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::world::{World, micros};
use crate::control::{Extras, Heap, MemoryFigures};

pub(super) const CRON: Duration = Duration::from_millis(100);
pub(super) const LAZY_MICROS: f64 = 250.0;
/// How many objects the scheduler lets the background thread free before the main one runs again.
const LAZY_QUANTUM: u64 = 12;
const PAGE_MICROS_PER_BYTE: f64 = 500e-6;
/// Pages go back over this many runs of the cron.
const DECAY_STEPS: usize = 100;
const BUCKET_MICROS: f64 = 0.3;
const METADATA: u64 = 1 << 30;

pub(super) struct Server {
    /// Giant keys lie at the same places however the batches are cut. In mean gaps between them.
    until_giant: f64,
    random_giants: Rng,
    free_at: Instant,
    lazy_pending: u64,
    lazy_freed: u64,
    /// The objects that the background thread is working on.
    being_freed: u64,
    active: f64,
    /// The bytes that were emptied before each of the latest runs of the cron, newest first.
    emptied: VecDeque<f64>,
    backlog: f64,
    /// As of the latest run of the cron.
    told: Heap,
    pub buckets_left: u64,
}

impl Server {
    pub(super) fn new(seed: u64, now: Instant) -> Self {
        let active = 1 << 40;
        Self {
            until_giant: 1.0,
            random_giants: Rng::with_seed(seed),
            free_at: now,
            lazy_pending: 0,
            lazy_freed: 0,
            being_freed: 0,
            active: active as f64,
            emptied: [0.0].into(),
            backlog: 0.0,
            told: Heap {
                active,
                resident: active + METADATA,
                metadata: METADATA,
                has_one_core: false,
            },
            buckets_left: 0,
        }
    }

    /// Gives when the main thread has done this.
    pub(super) fn serve(&mut self, work_micros: f64, now: Instant) -> Instant {
        self.free_at = self.free_at.max(now) + micros(work_micros);
        self.free_at
    }

    fn serve_in_background(&mut self, work_micros: f64, world: &World, now: Instant) -> Instant {
        if world.shares_core { self.serve(work_micros, now) } else { now + micros(work_micros) }
    }

    pub(super) fn delete(
        &mut self,
        keys: usize,
        extras: Extras,
        world: &World,
        random: &mut Rng,
        now: Instant,
    ) -> Instant {
        let mut work = 10.0 + keys as f64 * world.key_micros;
        self.until_giant -= keys as f64 * world.giant_keys;
        while self.until_giant < 0.0 {
            work += world.giant_micros;
            self.until_giant -= (1.0 - self.random_giants.f64()).ln();
        }
        self.lazy_pending += (keys as f64 * world.lazy_keys + random.f64()) as u64;
        let bytes = keys as f64 * world.key_bytes;
        self.active -= bytes;
        self.backlog += bytes;
        self.emptied[0] += bytes;
        if extras.purges_pages {
            work += std::mem::take(&mut self.backlog) * PAGE_MICROS_PER_BYTE;
            self.emptied = [0.0].into();
        }
        self.serve(work + if extras.asks_memory { 15.0 } else { 0.0 }, now)
    }

    pub(super) fn look_up(&mut self, keys: usize, now: Instant) -> Instant {
        self.buckets_left = self.buckets_left.saturating_sub(keys as u64);
        self.serve(10.0 + keys as f64 * BUCKET_MICROS, now)
    }

    /// Starts the background thread if it has work. Gives when to call `finish_freeing`.
    pub(super) fn start_freeing(&mut self, world: &World, now: Instant) -> Option<Instant> {
        if self.being_freed > 0 || self.lazy_pending == 0 {
            return None;
        }
        self.being_freed = self.lazy_pending.min(if world.shares_core { LAZY_QUANTUM } else { 1 });
        Some(self.serve_in_background(self.being_freed as f64 * LAZY_MICROS, world, now))
    }

    pub(super) fn finish_freeing(&mut self) {
        self.lazy_pending -= self.being_freed;
        self.lazy_freed += std::mem::take(&mut self.being_freed);
    }

    pub(super) fn run_cron(&mut self, world: &World, random: &mut Rng, now: Instant) {
        if self.buckets_left > 0 {
            let stall = 1000.0 + 1000.0 * random.f64();
            self.buckets_left = self.buckets_left.saturating_sub((stall / BUCKET_MICROS) as u64);
            self.serve(stall, now);
        }
        self.emptied.truncate(DECAY_STEPS);
        self.emptied.push_front(0.0);
        let kept = |(age, bytes): (usize, &f64)| {
            let x = age as f64 / DECAY_STEPS as f64;
            bytes * (1.0 - x * x * (3.0 - 2.0 * x))
        };
        let kept: f64 = self.emptied.iter().enumerate().map(kept).sum();
        let returned = (std::mem::replace(&mut self.backlog, kept) - kept).max(0.0);
        self.serve_in_background(returned * PAGE_MICROS_PER_BYTE, world, now);
        self.told = self.heap(world);
    }

    pub(super) fn heap(&self, world: &World) -> Heap {
        Heap {
            active: self.active as u64,
            resident: (self.active + self.backlog) as u64 + METADATA,
            metadata: METADATA,
            has_one_core: world.tells_one_core,
        }
    }

    pub(super) fn memory(&self) -> MemoryFigures {
        MemoryFigures {
            lazy_pending: self.lazy_pending,
            lazy_freed: self.lazy_freed,
            active: self.told.active,
            resident: self.told.resident,
        }
    }
}
