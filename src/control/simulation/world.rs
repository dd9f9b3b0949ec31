//! What a simulated second is like. Times are in microseconds.

use std::time::Duration;

#[derive(Debug, Clone, Copy)]
pub(super) struct World {
    pub requests_per_second: f64,
    pub request_micros: f64,
    /// The clients go round the proxy, so that the probe is the only signal.
    pub are_clients_unseen: bool,
    /// The clients of another sidecar, which are this much further from the server.
    pub peer_requests_per_second: f64,
    pub peer_extra_micros: f64,
    pub transit_micros: f64,
    /// The least and the most that the reply to a write is held back, while others are served.
    pub commit_micros: (f64, f64),
    /// The mean wait of slacktide's threads for a CPU.
    pub cpu_wait_micros: f64,
    pub key_micros: f64,
    /// The chance that a key takes `giant_micros` to free.
    pub giant_keys: f64,
    pub giant_micros: f64,
    /// The chance that a key is freed in the background, which takes 250 µs.
    pub lazy_keys: f64,
    /// The pages that each key empties.
    pub key_bytes: f64,
    /// The server's other threads run on its main thread's core.
    pub shares_core: bool,
    /// Its allocator says so.
    pub tells_one_core: bool,
    /// The buckets of a table that begins to shrink as this second begins.
    pub rehash_buckets: u64,
    /// Stalls of the server that are nobody's doing.
    pub stalls_per_second: f64,
    pub stall_micros: f64,
}

pub(super) const CALM: World = World {
    requests_per_second: 5000.0,
    request_micros: 20.0,
    are_clients_unseen: false,
    peer_requests_per_second: 0.0,
    peer_extra_micros: 0.0,
    transit_micros: 40.0,
    commit_micros: (0.0, 0.0),
    cpu_wait_micros: 0.0,
    key_micros: 2.0,
    giant_keys: 0.0,
    giant_micros: 3000.0,
    lazy_keys: 0.0,
    key_bytes: 0.0,
    shares_core: false,
    tells_one_core: false,
    rehash_buckets: 0,
    stalls_per_second: 0.0,
    stall_micros: 0.0,
};

pub(super) fn micros(micros: f64) -> Duration {
    Duration::from_secs_f64(micros / 1e6)
}
