//! Learns what one key costs, and so how many fit in a slice.

use std::time::Duration;

/// After a costly slice, the estimate comes down by this factor per slice.
const DECAY: f64 = 0.93;
const FIRST_SIZE: usize = 10;

/// Sizes one kind of command: COUNT for SCAN, or keys per UNLINK.
///
/// It keeps a decaying peak and not a mean, so a rise in cost is heeded by the very next slice.
#[derive(Debug, Clone)]
pub struct Sizer {
    seconds_per_key: f64,
    /// Twice the largest size that has been tried, within `largest`.
    proven: usize,
    largest: usize,
}

impl Sizer {
    pub fn up_to(largest: usize) -> Self {
        Self { seconds_per_key: 0.0, proven: FIRST_SIZE.min(largest), largest }
    }

    pub fn size(&self, slice: Duration) -> usize {
        ((slice.as_secs_f64() / self.seconds_per_key) as usize).clamp(1, self.proven)
    }

    /// How long `keys` should occupy the server.
    pub fn cost(&self, keys: usize) -> Duration {
        Duration::from_secs_f64(self.seconds_per_key * keys as f64)
    }

    pub fn learn(&mut self, keys: usize, busy: Duration) {
        let observed = busy.as_secs_f64() / keys.max(1) as f64;
        self.seconds_per_key = observed.max(self.seconds_per_key * DECAY);
        self.proven = self.proven.max(2 * keys).min(self.largest);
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
    fn a_key_dearer_than_a_slice_still_gets_its_turn() {
        assert_eq!(sizes(&mut Sizer::up_to(100), 5000, 3), [10, 1, 1]);
    }
}
