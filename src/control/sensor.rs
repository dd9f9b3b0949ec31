//! Where the relay leaves its samples for the budget.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Latencies;

/// No request is watched.
const NOBODY: u64 = 0;

#[derive(Debug)]
pub struct Sensor {
    window: Mutex<Latencies>,
    epoch: Instant,
    /// The send time of one client request in flight. A stall delays all of them alike, so one is
    /// enough to see it before any reply comes.
    watched: AtomicU64,
}

impl Default for Sensor {
    fn default() -> Self {
        Self { window: Mutex::default(), epoch: Instant::now(), watched: AtomicU64::new(NOBODY) }
    }
}

impl Sensor {
    pub fn record_client(&self, latency: Duration) {
        self.window.lock().record(latency);
    }

    /// Trades the samples so far for the empty window `spare`.
    pub fn swap(&self, spare: &mut Latencies) {
        std::mem::swap(&mut *self.window.lock(), spare);
    }

    /// A connection's oldest request in flight, named by its send time, went from one to another.
    #[inline]
    pub fn oldest_changed(&self, from: Option<Instant>, to: Option<Instant>) {
        let watched = self.watched.load(Relaxed);
        if watched == NOBODY || watched == self.stamp(from) {
            // Losing a race only changes which request is watched.
            let _ = self.watched.compare_exchange(watched, self.stamp(to), Relaxed, Relaxed);
        }
    }

    /// When the watched request was sent.
    pub(super) fn watched(&self) -> Option<Instant> {
        let stamp = self.watched.load(Relaxed);
        (stamp != NOBODY).then(|| self.epoch + Duration::from_nanos(stamp))
    }

    /// Stops watching a request that may never be answered.
    pub(super) fn watch_another(&self) {
        self.watched.store(NOBODY, Relaxed);
    }

    fn stamp(&self, sent: Option<Instant>) -> u64 {
        sent.map_or(NOBODY, |sent| (sent - self.epoch).as_nanos() as u64)
    }
}
