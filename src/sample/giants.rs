//! Holds the largest keys aside until it is known which of them stand for no others.

use super::Design;
use super::stats::{Observation, Stats};

const HELD: usize = 20;
/// A giant has at least this part of the memory that was seen, or would claim that of the server's.
const SMALLEST_SHARE: f64 = 0.05;
const SMALLEST_BYTES: u64 = 64_000;
const TIMES_THE_USUAL: f64 = 50.0;
/// This many keys within a factor of `KIN_RATIO` in size are a kind of key, and are scaled up.
const FEWEST_KIN: usize = 4;
const KIN_RATIO: u64 = 4;
/// An estimate this far above the server's memory is no bad luck in the count.
const IMPOSSIBLE: f64 = 1.5;

/// Largest first.
#[derive(Debug, Default)]
pub(super) struct Largest(Vec<Observation>);

fn size(key: &Observation) -> u64 {
    key.memory.unwrap_or(0)
}

impl Largest {
    /// Gives back the key that is not held, if there is one. A key that is drawn twice is held once,
    /// unless it is too small to be a giant.
    pub(super) fn hold(&mut self, key: Observation) -> Option<Observation> {
        let place = self.0.partition_point(|held| size(held) >= size(&key));
        if key.memory.is_none() || (place >= HELD && size(&key) < SMALLEST_BYTES) {
            return Some(key);
        }
        if self.0.iter().any(|held| held.key == key.key) {
            return Some(key).filter(|key| size(key) < SMALLEST_BYTES);
        }
        self.0.insert(place, key);
        if self.0.len() > HELD { self.0.pop() } else { None }
    }

    pub(super) fn keys(&self) -> &[Observation] {
        &self.0
    }

    /// The giants, and the other keys. `rest` is all that was seen but not held, and `used` is the
    /// server's memory.
    pub(super) fn split(
        self,
        rest: &Stats,
        design: Design,
        used: Option<u64>,
    ) -> (Vec<Observation>, Vec<Observation>) {
        let sizes: Vec<u64> = self.0.iter().map(size).collect();
        let seen = (rest.bytes + sizes.iter().sum::<u64>()) as f64;
        let weight = design.weight();
        let used = used.map_or(f64::INFINITY, |used| used as f64);
        let usual = rest.bytes as f64 / rest.keys.max(1) as f64;
        let mut estimate = seen * weight;
        let is_giant = |key: &Observation| {
            let bytes = size(key);
            let stands_out = bytes >= SMALLEST_BYTES
                && bytes as f64 >= TIMES_THE_USUAL * usual
                && bytes as f64 >= SMALLEST_SHARE * seen.min(used / weight);
            let is_kin = |other: &&u64| (bytes / KIN_RATIO..=bytes * KIN_RATIO).contains(*other);
            let is_alone = sizes.iter().filter(is_kin).count() < FEWEST_KIN;
            let is_giant = stands_out
                && (design == Design::Census || is_alone || estimate > IMPOSSIBLE * used);
            if is_giant {
                estimate -= bytes as f64 * (weight - 1.0);
            }
            is_giant
        };
        self.0.into_iter().partition(is_giant)
    }
}
