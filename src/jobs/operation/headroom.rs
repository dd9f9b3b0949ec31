//! How much a restore may add to a server before the server would evict other keys.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::upstream::Info;

/// The application's own writes make an older reading worthless.
const FRESH_FOR: Duration = Duration::from_millis(100);
/// This part of `maxmemory` is left for those writes, and at least enough for our own buffers.
const MARGIN_DIVISOR: u64 = 50;
const SMALLEST_MARGIN: u64 = 1 << 20;
/// As many as a sidecar runs at once.
const MOST_RESTORES: u64 = 32;

/// What `INFO memory` says about eviction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Eviction {
    Never,
    After { free: u64, maxmemory: u64 },
    Unknown,
}

impl Eviction {
    pub(super) fn of(memory: &Info) -> Self {
        let number = |field| memory.number::<u64>(field);
        match (memory.text("maxmemory_policy"), number("maxmemory"), number("used_memory")) {
            (Some("noeviction"), ..) | (_, Some(0), _) => Self::Never,
            (_, Some(maxmemory), Some(used)) => {
                let counted = used.saturating_sub(number("mem_not_counted_for_evict").unwrap_or(0));
                let margin = SMALLEST_MARGIN.max(maxmemory / MARGIN_DIVISOR);
                Self::After { free: maxmemory.saturating_sub(counted + margin), maxmemory }
            }
            // A server that keeps its data on disk gives INFO, and has no policy.
            (None, None, _) if !memory.is_empty() => Self::Never,
            _ => Self::Unknown,
        }
    }
}

/// Shared by the lanes of one shard.
#[derive(Debug, Default)]
pub(super) struct Headroom(Mutex<Account>);

#[derive(Debug, Default)]
struct Account {
    /// All bytes that were ever booked, and those of them whose batch is over.
    booked: u64,
    finished: u64,
    /// `booked` may rise to this, by the reading at that time.
    ceiling: Option<(u64, Instant)>,
}

/// Memory that a batch may take. Dropping it says that the batch is over.
#[derive(Debug)]
pub(super) struct Booking {
    headroom: Arc<Headroom>,
    bytes: u64,
}

impl Headroom {
    /// To be called before INFO is sent: only these bytes are sure to show in it.
    pub(super) fn finished(&self) -> u64 {
        self.0.lock().finished
    }

    /// Only a part of what is free is given out, since other restores may count on it too.
    pub(super) fn observe(&self, finished: u64, free: u64, at_least: u64, now: Instant) {
        let share = (free / MOST_RESTORES).max(at_least.min(free));
        self.0.lock().ceiling = Some((finished.saturating_add(share), now));
    }

    /// Books as many of `sizes` as fit, from the first on, and gives their number.
    pub(super) fn book(
        self: &Arc<Self>,
        sizes: impl Iterator<Item = u64>,
        now: Instant,
    ) -> Option<(usize, Booking)> {
        let mut account = self.0.lock();
        let (ceiling, _) = account.ceiling.filter(|(_, read_at)| now - *read_at <= FRESH_FOR)?;
        let mut count = 0;
        let mut bytes = 0;
        for size in sizes {
            if account.booked + bytes + size > ceiling {
                break;
            }
            count += 1;
            bytes += size;
        }
        account.booked += bytes;
        (count > 0).then(|| (count, Booking { headroom: self.clone(), bytes }))
    }
}

impl Drop for Booking {
    fn drop(&mut self) {
        self.headroom.0.lock().finished += self.bytes;
    }
}
