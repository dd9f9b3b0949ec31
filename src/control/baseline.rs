//! What one source's latency is like while no maintenance runs.

use std::time::{Duration, Instant};

use super::Latencies;
use super::gains::Gains;

/// The fewest that have a p99.
const TAIL_SAMPLES: u64 = 100;

#[derive(Debug)]
pub(super) struct Baseline {
    both_generations: Latencies,
    generation: Latencies,
    generation_quiet: Duration,
    generation_start: Instant,
    latest: Latencies,
}

impl Baseline {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            both_generations: Latencies::default(),
            generation: Latencies::default(),
            generation_quiet: Duration::ZERO,
            generation_start: now,
            latest: Latencies::default(),
        }
    }

    pub(super) fn add(
        &mut self,
        window: &Latencies,
        length: Duration,
        gains: &Gains,
        now: Instant,
    ) {
        self.generation.add(window);
        self.both_generations.add(window);
        self.generation_quiet += length;
        let is_due = self.generation_quiet.as_secs_f64() >= gains.generation_quiet_seconds
            || (now - self.generation_start).as_secs_f64() >= gains.generation_age_seconds;
        if is_due && self.generation.count() >= TAIL_SAMPLES {
            self.both_generations = std::mem::take(&mut self.generation);
            self.generation_quiet = Duration::ZERO;
            self.generation_start = now;
        }
        if window.count() > 0 {
            self.latest.clone_from(window);
        }
    }

    /// No higher than in the latest quiet window, so that a surge that has passed is not mistaken
    /// for the baseline during all the work that follows it.
    pub(super) fn usual(&self, quantile: f64) -> Duration {
        self.both_generations.quantile(quantile).min(self.latest.quantile(quantile))
    }

    pub(super) fn latencies(&self) -> &Latencies {
        &self.both_generations
    }

    pub(super) fn has_a_tail(&self) -> bool {
        self.both_generations.count() >= TAIL_SAMPLES
    }

    /// The part of a probe's round trip that is not the server's work. It covers a network's jitter,
    /// up to `most_jitter`, but cannot grow with a busy server's queue, which would hide our own cost.
    pub(super) fn transit(&self, most_jitter: Duration) -> Duration {
        let fastest = self.both_generations.quantile(0.0);
        self.both_generations.quantile(0.5).min(fastest + most_jitter.min(fastest / 2))
    }
}
