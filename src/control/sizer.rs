//! Learns what one key costs, and so how many fit in a slice.

use std::time::Duration;

const RECENT: usize = 8;
/// Which of them count, in order of cost per key.
const TRUSTED: std::ops::Range<usize> = 2..6;
const FIRST_SIZE: usize = 10;
const OVERLONG: f64 = 1.5;

/// Sizes one kind of command: COUNT for SCAN, or keys per UNLINK.
///
/// A rise in cost is heeded by the very next slice. A stall that was not the keys' doing is
/// forgotten one slice later.
#[derive(Debug, Clone)]
pub struct Sizer {
    /// Work that the server does after it has replied, which no round trip shows.
    pub deferred_per_key: Duration,
    /// Keys and seconds of the latest slices, newest first.
    recent: [(f64, f64); RECENT],
    seconds_per_key: f64,
    /// Twice the largest recent size, within `largest`.
    proven: usize,
    largest: usize,
}

impl Sizer {
    pub fn up_to(largest: usize) -> Self {
        Self {
            deferred_per_key: Duration::ZERO,
            seconds_per_key: 0.0,
            recent: [(0.0, 0.0); RECENT],
            proven: FIRST_SIZE.min(largest),
            largest,
        }
    }

    pub fn size(&self, slice: Duration) -> usize {
        let (slice, (keys, seconds)) = (slice.as_secs_f64(), self.recent[0]);
        // A slice that is not plainly too long says more about chance than about its keys.
        let latest = if seconds > slice * OVERLONG { seconds / keys } else { 0.0 };
        let per_key = self.seconds_per_key.max(latest) + self.deferred_per_key.as_secs_f64();
        ((slice / per_key) as usize).clamp(1, self.proven)
    }

    /// How long `keys` should occupy the server.
    pub fn cost(&self, keys: usize) -> Duration {
        Duration::from_secs_f64(self.seconds_per_key * keys as f64) + self.deferred(keys)
    }

    pub fn deferred(&self, keys: usize) -> Duration {
        self.deferred_per_key * keys as u32
    }

    pub fn learn(&mut self, keys: usize, busy: Duration) {
        self.recent.rotate_right(1);
        self.recent[0] = (keys.max(1) as f64, busy.as_secs_f64());
        let mut sorted = self.recent;
        sorted.sort_by(|a, b| (a.1 / a.0.max(1.0)).total_cmp(&(b.1 / b.0.max(1.0))));
        // The dearest have most likely waited behind someone else's command, and the cheapest had
        // luck on the network.
        let (counted, seconds) =
            sorted[TRUSTED].iter().fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        self.seconds_per_key = seconds / f64::max(counted, 1.0);
        let largest_recent = self.recent.iter().map(|(keys, _)| *keys as usize).max().unwrap_or(0);
        self.proven = (2 * largest_recent).max(FIRST_SIZE).min(self.largest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICE: Duration = Duration::from_micros(500);

    fn sizes(sizer: &mut Sizer, micros_per_key: u32, slices: usize) -> Vec<usize> {
        let step = |_| {
            let size = sizer.size(SLICE);
            sizer.learn(size, Duration::from_micros(size as u64) * micros_per_key);
            size
        };
        (0..slices).map(step).collect()
    }

    #[test]
    fn starts_small_and_at_most_doubles() {
        assert_eq!(sizes(&mut Sizer::up_to(100), 1, 6), [10, 20, 40, 80, 100, 100]);
    }

    #[test]
    fn heeds_a_rise_in_cost_at_once() {
        let mut sizer = Sizer::up_to(10_000);
        sizes(&mut sizer, 1, 20);
        assert!((49..=50).contains(&sizes(&mut sizer, 10, 2)[1]));
    }

    #[test]
    fn forgets_a_lone_stall() {
        let mut sizer = Sizer::up_to(10_000);
        sizes(&mut sizer, 1, 20);
        sizes(&mut sizer, 50, 1);
        assert!(sizes(&mut sizer, 1, 2)[1] >= 499);
    }

    #[test]
    fn slices_that_seem_free_by_luck_do_not_inflate_the_next() {
        let mut sizer = Sizer::up_to(10_000);
        for jitter in [-400, 0, 400, 0, -500, 100, 0, 300].into_iter().cycle().take(100) {
            let size = sizer.size(SLICE);
            assert!(size <= 700, "{size}");
            sizer.learn(size, Duration::from_micros((size as u64).saturating_add_signed(jitter)));
        }
    }

    #[test]
    fn a_key_dearer_than_a_slice_still_gets_its_turn() {
        assert_eq!(sizes(&mut Sizer::up_to(100), 5000, 3), [10, 1, 1]);
    }
}
