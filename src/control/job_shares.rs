//! `--max-share`: each job's own ceiling on a server's time.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A longer wait is a server that was paused or frozen. At a share of 1%, this is paid in a minute.
const MOST_CHARGED: Duration = Duration::from_millis(600);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct JobShare {
    job: u64,
    fraction: f64,
}

impl JobShare {
    /// For one job. Its copies draw on the same share.
    pub fn new(fraction: f64) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { job: NEXT.fetch_add(1, Relaxed), fraction }
    }
}

/// When each job's slices so far are paid for.
#[derive(Debug, Default)]
pub(super) struct JobShares(BTreeMap<u64, Instant>);

impl JobShares {
    pub(super) fn due(&self, share: JobShare, now: Instant) -> Option<Instant> {
        self.0.get(&share.job).copied().filter(|due| *due > now)
    }

    pub(super) fn book(&mut self, share: JobShare, expected: Duration, now: Instant) {
        self.0.retain(|_, due| *due > now);
        *self.0.entry(share.job).or_insert(now) +=
            expected.min(MOST_CHARGED).div_f64(share.fraction);
    }

    /// A slice that was booked at `started` has taken `busy`.
    pub(super) fn correct(
        &mut self,
        share: JobShare,
        started: Instant,
        expected: Duration,
        busy: Duration,
    ) {
        let booked = expected.min(MOST_CHARGED).div_f64(share.fraction);
        let due = self.0.entry(share.job).or_insert(started + booked);
        *due = *due + busy.min(MOST_CHARGED).div_f64(share.fraction) - booked;
    }
}
