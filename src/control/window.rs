//! Latency samples over some stretch of time.

use std::time::Duration;

use hdrhistogram::Histogram;

/// Longer waits count as this long.
const LONGEST_MICROS: u64 = 60_000_000;

/// A distribution with 1% resolution, in fixed memory.
#[derive(Debug, Clone)]
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(LONGEST_MICROS, 2).expect("the bounds are constants"))
    }
}

impl Latencies {
    pub fn record(&mut self, latency: Duration) {
        self.0.saturating_record(latency.as_micros() as u64);
    }

    pub fn add(&mut self, other: &Self) {
        self.0.add(&other.0).expect("all histograms have the same bounds");
    }

    pub fn clear(&mut self) {
        self.0.reset();
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    pub fn quantile(&self, quantile: f64) -> Duration {
        Duration::from_micros(self.0.value_at_quantile(quantile))
    }

    pub fn total(&self) -> Duration {
        Duration::from_secs_f64(self.0.mean() * self.count() as f64 / 1e6)
    }

    pub fn p99(&self) -> Option<Duration> {
        (self.count() > 0).then(|| self.quantile(0.99))
    }

    pub fn count_over(&self, limit: Duration) -> u64 {
        self.count() - self.0.count_between(0, limit.as_micros() as u64)
    }
}

/// What was measured over some windows.
#[derive(Debug, Default, Clone)]
pub struct Window {
    pub clients: Latencies,
    pub probes: Latencies,
}

impl Window {
    pub fn clear(&mut self) {
        self.clients.clear();
        self.probes.clear();
    }
}
