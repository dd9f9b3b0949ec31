//! Bounds the memory that a job takes for values: it holds one large value at a time.

use std::sync::Arc;

use crate::upstream::{Seat, Seats};

/// Lanes hold values up to this size side by side.
pub const LARGE_VALUE: u64 = 1 << 20;
/// A value is in memory several times on its way, and running out would end the proxy too.
pub const LARGEST_IN_A_SIDECAR: u64 = 32_000_000;

#[derive(Debug)]
pub struct LargeValues {
    /// No larger one is held at all.
    pub largest: u64,
    held: Seats,
}

/// The right to hold a large value. It goes with the value.
#[derive(Debug, Clone)]
pub struct LargeValuePermit {
    _seat: Arc<Seat>,
}

impl LargeValues {
    pub fn up_to(largest: u64) -> Arc<Self> {
        Arc::new(Self { largest, held: Seats::default() })
    }

    pub fn permit(&self) -> Option<LargeValuePermit> {
        self.held.take(1).map(|seat| LargeValuePermit { _seat: seat.into() })
    }
}
