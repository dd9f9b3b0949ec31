//! Learns what one key costs, and so how many fit in a slice.

use std::collections::VecDeque;
use std::time::Duration;

use super::Cost;

/// The cost is the mean of the middle half of this many slices. The dearest have most likely waited
/// behind someone else's command, and the cheapest had luck on the network.
const RECENT: usize = 8;
const TRUSTED: std::ops::Range<usize> = RECENT / 4..RECENT * 3 / 4;
/// The quickest of this many replies that are held back was hardly held longer than any must be.
const KEPT_HELD: usize = 32;
/// Fits in a slice of 1 ms for all but giant keys, and six doublings lead from it to a full batch.
pub(super) const FIRST_SIZE: usize = 10;
/// A slice that is less overlong than this says more about chance than about its keys.
pub(super) const OVERLONG: f64 = 1.5;

#[derive(Debug, Clone, Copy)]
struct HeldSlice {
    keys: f64,
    excess: Duration,
    delay: Duration,
}

/// Sizes one kind of command: COUNT for SCAN, or keys per UNLINK.
///
/// A rise in cost is heeded by the very next slice. A stall that was not the keys' doing is
/// forgotten one slice later. A size is at most twice one that has been tried.
#[derive(Debug, Clone)]
pub struct Sizer {
    /// Keys and seconds of the latest slices, newest first.
    recent: [(f64, f64); RECENT],
    seconds_per_key: f64,
    /// The latest slices, newest first, while replies are held back.
    held: VecDeque<HeldSlice>,
    /// Twice the largest recent size, between `first` and `largest`.
    proven: usize,
    first: usize,
    largest: usize,
}

impl Sizer {
    pub fn up_to(largest: usize) -> Self {
        Self::between(FIRST_SIZE.min(largest), largest)
    }

    /// For changes. A single key can take a server long to free, so nothing is assumed of them.
    pub fn from_one_to(largest: usize) -> Self {
        Self::between(1, largest)
    }

    fn between(first: usize, largest: usize) -> Self {
        Self {
            seconds_per_key: 0.0,
            recent: [(0.0, 0.0); RECENT],
            held: VecDeque::new(),
            proven: first,
            first,
            largest,
        }
    }

    pub fn size(&self, slice: Duration) -> usize {
        let slice = slice.as_secs_f64();
        if let Some(bound) = self.bound_per_key(slice) {
            return ((slice / bound) as usize).clamp(1, self.largest);
        }
        let (keys, seconds) = self.recent[0];
        // An overlong slice is believed for as long as the shorter ones after it bear it out.
        let is_dear =
            |(keys, seconds): &&(f64, f64)| *seconds > OVERLONG * keys * self.seconds_per_key;
        let is_overlong = |(_, seconds): &(f64, f64)| *seconds > OVERLONG * slice;
        let has_risen =
            is_overlong(&self.recent[0]) || self.recent.iter().take_while(is_dear).any(is_overlong);
        let latest = if has_risen { seconds / keys } else { 0.0 };
        ((slice / self.seconds_per_key.max(latest)) as usize).clamp(1, self.proven)
    }

    /// How long `keys` should occupy the server, where batches are sized for `slice`.
    pub fn cost(&self, keys: usize, slice: Duration) -> Duration {
        let per_key = self.bound_per_key(slice.as_secs_f64()).unwrap_or(self.seconds_per_key);
        Duration::from_secs_f64(per_key * keys as f64)
    }

    /// The most that a key can cost, while replies are held back.
    fn bound_per_key(&self, slice: f64) -> Option<f64> {
        // A delay that has become shorter may have been so for some time.
        let latest_delay = self.held.front()?.delay;
        let bound = |held: &HeldSlice| {
            let most = held.excess.saturating_sub(held.delay.min(latest_delay));
            most.as_secs_f64().max(slice / 2.0) / held.keys
        };
        self.held.iter().map(bound).reduce(f64::min)
    }

    pub fn learn(&mut self, keys: usize, cost: Cost) {
        let keys = keys.max(1) as f64;
        match cost {
            Cost::About(busy) => self.learn_cost(keys, busy.as_secs_f64()),
            Cost::HeldBack { excess, delay } => {
                self.held.truncate(KEPT_HELD - 1);
                self.held.push_front(HeldSlice { keys, excess, delay });
            }
        }
    }

    fn learn_cost(&mut self, keys: f64, seconds: f64) {
        self.held.clear();
        self.recent.rotate_right(1);
        self.recent[0] = (keys, seconds);
        let mut sorted = self.recent;
        sorted.sort_by(|a, b| (a.1 / a.0.max(1.0)).total_cmp(&(b.1 / b.0.max(1.0))));
        let (counted, seconds) =
            sorted[TRUSTED].iter().fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        self.seconds_per_key = seconds / f64::max(counted, 1.0);
        let largest_recent = self.recent.iter().map(|(keys, _)| *keys as usize).max().unwrap_or(0);
        self.proven = (2 * largest_recent).clamp(self.first, self.largest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICE: Duration = Duration::from_micros(500);

    fn sizes(sizer: &mut Sizer, micros_per_key: u32, slices: usize) -> Vec<usize> {
        let step = |_| {
            let size = sizer.size(SLICE);
            sizer.learn(size, Cost::About(Duration::from_micros(size as u64) * micros_per_key));
            size
        };
        (0..slices).map(step).collect()
    }

    #[test]
    fn starts_small_and_at_most_doubles() {
        assert_eq!(sizes(&mut Sizer::up_to(100), 1, 6), [10, 20, 40, 80, 100, 100]);
        assert_eq!(sizes(&mut Sizer::from_one_to(20), 1, 6), [1, 2, 4, 8, 16, 20]);
    }

    #[test]
    fn heeds_a_rise_in_cost_at_once() {
        let mut sizer = Sizer::up_to(10_000);
        sizes(&mut sizer, 1, 20);
        assert!(sizes(&mut sizer, 10, 12)[1..].iter().all(|size| (49..=50).contains(size)));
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
            let busy = Duration::from_micros((size as u64).saturating_add_signed(jitter));
            sizer.learn(size, Cost::About(busy));
        }
    }

    #[test]
    fn a_key_dearer_than_a_slice_still_gets_its_turn() {
        assert_eq!(sizes(&mut Sizer::up_to(100), 5000, 3), [10, 1, 1]);
    }
}
