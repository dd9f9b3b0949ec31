//! What is kept about a server for `status`, the metrics and the live page.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::Endpoint;
use crate::control::{Hold, Latencies, Limit, Window};
use crate::units::milliseconds;

const KEPT_SECONDS: usize = 600;
const BUCKET_MICROS: [u64; 14] =
    [50, 100, 200, 300, 500, 750, 1000, 1500, 2000, 5000, 10_000, 50_000, 250_000, 1_000_000];

/// How a server is doing. Latencies are of the last whole second.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub server: Endpoint,
    /// Why the probe fails, if it does.
    pub error: Option<String>,
    #[serde(default)]
    pub is_loading: bool,
    #[serde(default)]
    pub is_replica: bool,
    pub client_samples: u64,
    pub client_p99_ms: Option<f64>,
    pub probe_p99_ms: Option<f64>,
    pub baseline_p99_ms: Option<f64>,
    pub target_ms: f64,
    pub slice_ms: f64,
    /// The part of the server's time that jobs may take, and the part that they took.
    pub share: f64,
    pub used_share: f64,
    pub depth: usize,
    pub hold: Option<Hold>,
    /// What has kept its jobs from going faster, lately.
    #[serde(default)]
    pub limited_by: Option<Limit>,
}

/// Totals over all jobs since the process started.
#[derive(Debug, Default)]
pub struct Counters {
    pub scanned: AtomicU64,
    pub changed: AtomicU64,
    /// Lost connections and refusals that a job waited out.
    pub errors: AtomicU64,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize)]
pub struct Second {
    pub unix_time: u64,
    pub client_samples: u64,
    pub client_p99_ms: Option<f64>,
    pub probe_p99_ms: Option<f64>,
    pub target_ms: f64,
    pub used_share: f64,
    pub changed_per_second: f64,
}

/// Client latency since the process started.
#[derive(Debug, Default, Clone)]
pub struct Distribution {
    /// How many were over each of `BUCKET_MICROS`.
    over: [u64; BUCKET_MICROS.len()],
    pub count: u64,
    pub seconds: f64,
}

impl Distribution {
    fn add(&mut self, latencies: &Latencies) {
        for (over, micros) in self.over.iter_mut().zip(BUCKET_MICROS) {
            *over += latencies.count_over(Duration::from_micros(micros));
        }
        self.count += latencies.count();
        self.seconds += latencies.total().as_secs_f64();
    }

    /// Each bucket's upper bound in seconds, and how many fell into it alone.
    pub fn buckets(&self) -> Vec<(f64, u64)> {
        let bounds = BUCKET_MICROS.iter().map(|micros| *micros as f64 / 1e6).chain([f64::INFINITY]);
        let (from, to) =
            ([self.count].into_iter().chain(self.over), self.over.into_iter().chain([0]));
        bounds.zip(from.zip(to).map(|(from, to)| from - to)).collect()
    }
}

#[derive(Debug, Default, Clone)]
pub struct History {
    /// Oldest first.
    pub seconds: VecDeque<Second>,
    pub clients: Distribution,
}

impl History {
    pub(super) fn add(
        &mut self,
        window: &Window,
        target: Duration,
        used_share: f64,
        changed_per_second: f64,
    ) {
        if self.seconds.len() == KEPT_SECONDS {
            self.seconds.pop_front();
        }
        self.clients.add(&window.clients);
        self.seconds.push_back(Second {
            unix_time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            client_samples: window.clients.count(),
            client_p99_ms: window.clients.p99().map(milliseconds),
            probe_p99_ms: window.probes.p99().map(milliseconds),
            target_ms: milliseconds(target),
            used_share,
            changed_per_second,
        });
    }

    pub(super) fn last(&self) -> Second {
        self.seconds.back().cloned().unwrap_or_default()
    }
}
