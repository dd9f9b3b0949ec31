//! What latency is like while no maintenance runs.

use std::time::{Duration, Instant};

use super::{Latencies, Window};

/// The baseline covers between one and two generations. A generation ends with this much quiet...
const GENERATION_QUIET: Duration = Duration::from_millis(2500);
/// ...or at this age, because a long job leaves little quiet...
const GENERATION_AGE: Duration = Duration::from_secs(30);
/// ...but not before it says something about a tail.
const GENERATION_SAMPLES: u64 = 100;

#[derive(Debug)]
pub(super) struct Baseline {
    both_generations: Window,
    generation: Window,
    generation_quiet: Duration,
    generation_start: Instant,
    all: Latencies,
    latest: Latencies,
}

impl Baseline {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            both_generations: Window::default(),
            generation: Window::default(),
            generation_quiet: Duration::ZERO,
            generation_start: now,
            all: Latencies::default(),
            latest: Latencies::default(),
        }
    }

    pub(super) fn add(&mut self, window: &Window, length: Duration, now: Instant) {
        self.generation.add(window);
        self.both_generations.add(window);
        self.generation_quiet += length;
        let due = self.generation_quiet >= GENERATION_QUIET
            || now - self.generation_start >= GENERATION_AGE;
        let samples = self.generation.clients.count() + self.generation.probes.count();
        if due && samples >= GENERATION_SAMPLES {
            self.both_generations = std::mem::take(&mut self.generation);
            self.generation_quiet = Duration::ZERO;
            self.generation_start = now;
        }
        self.all = self.both_generations.all();
        let latest = window.all();
        if latest.count() > 0 {
            self.latest = latest;
        }
    }

    /// No higher than in the latest quiet window, so that a surge that has passed is not mistaken
    /// for the baseline during all the work that follows it.
    pub(super) fn usual(&self, quantile: f64) -> Duration {
        self.all.quantile(quantile).min(self.latest.quantile(quantile))
    }

    pub(super) fn latencies(&self) -> &Latencies {
        &self.all
    }

    /// The part of a round trip that is not the server's work. It covers a network's jitter, up to
    /// `most_jitter`, but cannot grow with a busy server's queue, which would hide our own cost.
    pub(super) fn transit(&self, most_jitter: Duration) -> Duration {
        let probes = &self.both_generations.probes;
        let fastest = probes.quantile(0.0);
        probes.quantile(0.5).min(fastest + most_jitter.min(fastest / 2))
    }
}
