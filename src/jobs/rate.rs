//! `--max-rate`. Time is an argument, and the rate may change at any moment.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

/// This part of a second's keys may go at once.
const BURSTS_PER_SECOND: u32 = 20;
/// A lane that oversleeps by this much loses none of the rate.
const OVERSLEEP: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub(super) struct RateLimit {
    pub per_second: Option<NonZeroU32>,
    /// When the keys so far are paid for.
    paid_at: Option<Instant>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Permit {
    Keys(usize),
    Wait(Duration),
}

impl RateLimit {
    pub(super) fn take(&mut self, wanted: usize, now: Instant) -> Permit {
        let Some(rate) = self.per_second else { return Permit::Keys(wanted) };
        let paid_at = self.paid_at.unwrap_or(now);
        if paid_at > now {
            return Permit::Wait(paid_at - now);
        }
        let keys = wanted.min(rate.get().div_ceil(BURSTS_PER_SECOND) as usize);
        let from = now - (now - paid_at).min(OVERSLEEP);
        self.paid_at = Some(from + Duration::from_secs(keys as u64) / rate.get());
        Permit::Keys(keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lanes_that_wake_late_get_the_rate_and_no_more() {
        for rate in [1, 7, 2000, 300_000] {
            let mut limit = RateLimit { per_second: NonZeroU32::new(rate), paid_at: None };
            let start = Instant::now();
            let mut now = start;
            let mut total = 0;
            while now - start < Duration::from_secs(10) {
                match limit.take(500, now) {
                    Permit::Keys(keys) => total += keys as u32,
                    Permit::Wait(time) => now += time + Duration::from_millis(3),
                }
            }
            assert!((rate * 99 / 10..=rate * 101 / 10 + 1).contains(&total), "{rate}: {total}");
        }
    }
}
