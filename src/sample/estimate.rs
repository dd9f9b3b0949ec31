//! Scales sums over a sample up to the keyspace, with 95% intervals.

use serde::{Deserialize, Serialize};
use statrs::distribution::{Beta, ContinuousCDF, Gamma};

use super::stats::Stats;

const TAIL: f64 = 0.025;
/// The upper end of the 95% interval for a Poisson count of one.
const MOST_FOR_ONE_SEEN: f64 = 5.57;
/// More draws than this count as this many: quantiles stay accurate, and intervals stay honest.
const MOST_EFFECTIVE_DRAWS: f64 = 200_000.0;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interval {
    pub estimate: u64,
    pub low: u64,
    pub high: u64,
}

impl Interval {
    pub(super) fn exactly(value: u64) -> Self {
        Self { estimate: value, low: value, high: value }
    }

    fn around(estimate: f64, low: f64, high: f64) -> Self {
        Self {
            estimate: estimate.round() as u64,
            low: low.min(estimate) as u64,
            high: high.max(estimate).ceil() as u64,
        }
    }
}

/// How the observed keys were chosen.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Design {
    Census,
    /// Every one of `population` keys had the same chance to be among the `draws`.
    Sample {
        population: u64,
        draws: u64,
        /// By how much the variance exceeds that of independent draws.
        inflation: f64,
    },
}

impl Design {
    /// For draws that came from windows spread evenly over each server's hash table, with
    /// `yields` keys each, in order, where `expected` were expected in all.
    ///
    /// Hashing makes such keys independent draws, except where the table's density jumps, as it
    /// does where a purge was stopped. A jump shows between neighbouring windows, or in the total.
    pub fn of_windows<'a>(
        population: u64,
        expected: f64,
        yields: impl Iterator<Item = &'a [u64]>,
    ) -> Self {
        let (mut draws, mut jumps) = (0, 0.0);
        for server in yields {
            draws += server.iter().sum::<u64>();
            jumps += server
                .windows(2)
                .map(|pair| (pair[0].abs_diff(pair[1]) as f64).powi(2) / 2.0)
                .sum::<f64>();
        }
        // Three standard deviations of the total are mere chance.
        let shortfall = (draws as f64 - expected).powi(2) - 9.0 * expected;
        Self::Sample {
            population,
            draws,
            inflation: (jumps.max(shortfall) / draws.max(1) as f64).max(1.0),
        }
    }

    /// How many keys each observed one stands for.
    pub(super) fn weight(self) -> f64 {
        match self {
            Self::Census => 1.0,
            Self::Sample { population, draws, .. } => population as f64 / draws.max(1) as f64,
        }
    }

    fn inflation(draws: u64, inflation: f64) -> f64 {
        inflation.max(draws as f64 / MOST_EFFECTIVE_DRAWS)
    }

    /// Clopper and Pearson's interval, which also holds for rare groups.
    pub(super) fn keys(self, seen: u64) -> Interval {
        let Self::Sample { population, draws, inflation } = self else {
            return Interval::exactly(seen);
        };
        let inflation = Self::inflation(draws, inflation);
        let (hits, misses) =
            (seen as f64 / inflation, draws.saturating_sub(seen) as f64 / inflation);
        let quantile = |a, b, p, otherwise| {
            Beta::new(a, b).map_or(otherwise, |beta| beta.inverse_cdf(p)) * population as f64
        };
        let (low, high) = (
            quantile(hits, misses + 1.0, TAIL, 0.0),
            quantile(hits + 1.0, misses, 1.0 - TAIL, 1.0),
        );
        Interval::around(seen as f64 * self.weight(), low, high)
    }

    /// Fay and Feuer's gamma interval for a sum of skewed terms. Its upper end allows for one more
    /// key three times as large as the largest seen, since a heavy tail is mostly unseen.
    pub(super) fn bytes(self, stats: &Stats) -> Interval {
        let Self::Sample { draws, inflation, .. } = self else {
            return Interval::exactly(stats.bytes);
        };
        let giants = stats.once.bytes as f64;
        let sum = stats.bytes as f64 - giants;
        let largest = 3.0 * stats.largest as f64;
        let variance = stats.bytes_squared * Self::inflation(draws, inflation);
        let quantile = |mean: f64, variance: f64, p| {
            let standard = Gamma::new(mean * mean / variance, 1.0);
            standard.map_or(mean, |gamma| gamma.inverse_cdf(p) * variance / mean) * self.weight()
        };
        let high = quantile(sum + largest, variance + largest * largest, 1.0 - TAIL);
        let low = quantile(sum, variance, TAIL);
        let all_giants = giants * self.weight() * MOST_FOR_ONE_SEEN;
        Interval::around(sum * self.weight() + giants, low + giants, high + all_giants)
    }
}

/// A design, held within the memory that the server says it uses.
#[derive(Debug, Clone, Copy)]
pub(super) struct Scale {
    design: Design,
    ceiling: u64,
    /// The same for every group, so that their sum is the total.
    shrink: f64,
}

impl Scale {
    pub(super) fn new(design: Design, all: &Stats, used: Option<u64>) -> Self {
        let ceiling = used.unwrap_or(u64::MAX);
        let giants = all.once.bytes as f64;
        let others = (all.bytes as f64 - giants) * design.weight();
        let shrink = ((ceiling as f64 - giants) / others.max(1.0)).clamp(0.0, 1.0);
        Self { design, ceiling, shrink }
    }

    pub(super) fn keys(self, stats: &Stats) -> Interval {
        let giants = stats.once.keys;
        if giants > 0 && giants == stats.keys {
            return Interval::exactly(giants);
        }
        let Interval { estimate, low, high } = self.design.keys(stats.keys - giants);
        Interval { estimate: estimate + giants, low: low + giants, high: high + giants }
    }

    pub(super) fn bytes(self, stats: &Stats) -> Interval {
        let estimate = self.sum_of_bytes(stats.bytes, stats.once.bytes);
        if self.design == Design::Census {
            return Interval::exactly(estimate);
        }
        let Interval { low, high, .. } = self.design.bytes(stats);
        let low = (low as f64 * self.shrink) as u64;
        Interval { estimate, low: low.min(estimate), high: high.clamp(estimate, self.ceiling) }
    }

    /// `once` is the part of `sum` that comes from giants.
    pub(super) fn sum_of_keys(self, sum: u64, once: u64) -> u64 {
        ((sum - once) as f64 * self.design.weight()).round() as u64 + once
    }

    pub(super) fn sum_of_bytes(self, sum: u64, once: u64) -> u64 {
        let others = (sum - once) as f64 * self.design.weight() * self.shrink;
        (others as u64 + once).min(self.ceiling)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample::Observation;

    const POPULATION: usize = 200_000;

    /// A twentieth of the keys are in the group, with sizes from `size` of a uniform number.
    fn coverage(size: fn(f64) -> f64) -> (usize, usize) {
        let mut random = fastrand::Rng::with_seed(1);
        let sizes: Vec<u64> =
            (0..POPULATION / 20).map(|_| size(1.0 - random.f64()) as u64).collect();
        let design =
            Design::Sample { population: POPULATION as u64, draws: 10_000, inflation: 1.0 };
        let mut key = Observation::sized("", 0);
        let holds = |interval: Interval, truth| {
            usize::from((interval.low..=interval.high).contains(&truth))
        };
        (0..200).fold((0, 0), |(counts, bytes), _| {
            let mut stats = Stats::default();
            for size in (0..10_000).filter_map(|_| sizes.get(random.usize(..POPULATION))) {
                key.memory = Some(*size);
                stats.add(&key);
            }
            let truth = (sizes.len() as u64, sizes.iter().sum());
            (
                counts + holds(design.keys(stats.keys), truth.0),
                bytes + holds(design.bytes(&stats), truth.1),
            )
        })
    }

    #[test]
    fn intervals_hold_the_truth_in_nine_of_ten_trials_with_skewed_sizes() {
        let pareto = |chance: f64| 60.0 / chance.powf(1.0 / 1.3);
        let one_percent_giants = |chance: f64| if chance < 0.01 { 100_000.0 } else { 80.0 };
        for size in [pareto as fn(f64) -> f64, one_percent_giants, |_| 70.0] {
            let (counts, bytes) = coverage(size);
            assert!(counts >= 180 && bytes >= 180, "{counts} and {bytes} of 200");
        }
    }

    #[test]
    fn intervals_are_no_wider_than_the_sample_warrants() {
        for (draws, seen, low, high) in [
            (10_000, 5000, 490_151, 509_849),
            (10_000, 0, 0, 369),
            (10_000_000, 10_000_000, 999_981, 1_000_000),
        ] {
            let found = Design::Sample { population: 1_000_000, draws, inflation: 1.0 }.keys(seen);
            assert!(found.low.abs_diff(low) < 30 && found.high.abs_diff(high) < 30, "{found:?}");
        }
    }

    #[test]
    fn a_jump_in_density_or_a_short_total_widens_the_interval() {
        let inflation = |expected, yields: &[u64]| match Design::of_windows(
            1_000_000,
            expected,
            [yields].into_iter(),
        ) {
            Design::Sample { inflation, .. } => inflation,
            Design::Census => unreachable!(),
        };
        assert_eq!(inflation(400.0, &[100, 100, 100, 100]), 1.0);
        assert!(inflation(400.0, &[5, 5, 5, 385]) > 100.0);
        assert!(inflation(400.0, &[5, 5, 5, 5]) > 100.0);
    }
}
