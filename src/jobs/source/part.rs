//! The pieces of a pass, each with its own cursor.

use serde::{Deserialize, Serialize};

use super::layout::Layout;
use crate::jobs::host::PartSizes;
use crate::jobs::round::Item;

/// Enough for the deepest pipeline to stay full until near the end.
pub(super) const MOST_PARTS: u64 = 64;
/// Each range costs one page more. Up to this many that is worth it for the lanes that they allow,
/// and past it only for ranges that are this many times the smallest.
const FEW_RANGES: u64 = 16;
const LONG_RANGE: u64 = 40;
/// More windows place a jump in density more exactly, and each costs two round trips.
const KEYS_PER_WINDOW: u64 = 50;
const FEWEST_WINDOWS: u64 = 256;
const MOST_WINDOWS: u64 = 1024;
const DRAWS_PER_PART: u64 = 500;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// A cursor that only the server understands, over everything or one partition.
    Opaque {
        cursor: String,
        partition: Option<usize>,
    },
    /// One of the ranges that together cover a keyspace.
    Range(Positions),
    /// A narrow range, for a sample.
    Window(Positions),
    /// Of the job's own copy of a key list.
    List(Offsets),
    Backup(Offsets),
    /// The first keys of a partition, for a sample of a server that offers nothing better.
    Head {
        cursor: String,
        partition: usize,
        left: u64,
    },
    /// Keys from RANDOMKEY, for a sample of a server whose cursors cannot be placed.
    Draws {
        left: u64,
    },
    Ended,
}

/// The positions from `first` to `last` of a known layout, of which `next` is the next to walk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Positions {
    pub layout: Layout,
    pub first: u64,
    pub next: u64,
    pub last: u64,
}

/// The bytes of a file from `first` up to `end`, of which `next` is the next to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offsets {
    pub first: u64,
    pub next: u64,
    pub end: u64,
}

/// What one step through a part gives.
pub(super) struct Page {
    pub items: Vec<Item>,
    /// Roughly how many keys were looked at for them.
    pub examined: usize,
    pub is_last: bool,
}

impl Page {
    pub(super) fn of(items: impl IntoIterator<Item: Into<Item>>, is_last: bool) -> Self {
        let items: Vec<Item> = items.into_iter().map(Into::into).collect();
        Self { examined: items.len(), items, is_last }
    }
}

impl From<std::ops::Range<u64>> for Offsets {
    fn from(range: std::ops::Range<u64>) -> Self {
        Self { first: range.start, next: range.start, end: range.end }
    }
}

impl Part {
    /// For a server that holds `size` keys.
    pub fn whole_keyspace(
        layout: Option<Layout>,
        partitions: usize,
        size: u64,
        sizes: PartSizes,
    ) -> Vec<Self> {
        let opaque = |partition| Self::Opaque { cursor: "0".into(), partition };
        match layout {
            _ if partitions > 0 => (0..partitions).map(Some).map(opaque).collect(),
            None => vec![opaque(None)],
            Some(layout) => {
                let smallest = size / sizes.keys;
                let ranges = smallest.min(FEW_RANGES).max(smallest / LONG_RANGE);
                let ranges = ranges.next_power_of_two().min(MOST_PARTS);
                (0..ranges).map(|index| Self::range(layout, index, ranges)).collect()
            }
        }
    }

    /// Parts that give each of a server's `size` keys the chance `fraction` of being drawn.
    ///
    /// In a hashed table these are narrow windows, one in each of many equal ranges. RANDOMKEY is
    /// biased there after a half-finished purge, but weighs a cluster node's slots correctly.
    pub fn sample(
        layout: Option<Layout>,
        partitions: usize,
        size: u64,
        fraction: f64,
    ) -> Vec<Self> {
        let wanted = (size as f64 * fraction + fastrand::f64()) as u64;
        if partitions > 0 {
            let left = wanted.div_ceil(partitions as u64);
            return (0..partitions)
                .map(|partition| Self::Head { cursor: "0".into(), partition, left })
                .collect();
        }
        if layout != Some(Layout::Hashed) {
            let parts = wanted.div_ceil(DRAWS_PER_PART).min(MOST_PARTS);
            return (0..parts)
                .map(|index| Self::Draws { left: (wanted + index) / parts })
                .collect();
        }
        let windows = (wanted / KEYS_PER_WINDOW).clamp(FEWEST_WINDOWS, MOST_WINDOWS);
        let stride = u64::MAX / windows;
        let width = ((stride as f64 * fraction) as u64).clamp(2, stride);
        // A window seldom reaches the edges of its range, so the ranges begin anywhere.
        let origin = fastrand::u64(..stride);
        let window = |first, last| {
            Self::Window(Positions { layout: Layout::Hashed, first, next: first, last })
        };
        let mut parts = Vec::new();
        for index in 0..windows {
            let first = origin.wrapping_add(index * stride + fastrand::u64(..=stride - width));
            let last = first.wrapping_add(width - 1);
            if first < last {
                parts.push(window(first, last));
            } else {
                parts.extend([window(first, u64::MAX), window(0, last)]);
            }
        }
        parts
    }

    /// Range `index` of `ranges` equal ones.
    fn range(layout: Layout, index: u64, ranges: u64) -> Self {
        let start = |index: u64| (u128::from(index) << 64) / u128::from(ranges);
        let first = start(index) as u64;
        let last = (start(index + 1) - 1) as u64;
        Self::Range(Positions { layout, first, next: first, last })
    }

    pub fn progress(&self) -> Option<f64> {
        match *self {
            Self::Range(Positions { layout, first, next, last })
            | Self::Window(Positions { layout, first, next, last }) => {
                (layout == Layout::Hashed).then(|| (next - first) as f64 / (last - first) as f64)
            }
            Self::List(Offsets { first, next, end })
            | Self::Backup(Offsets { first, next, end }) => {
                Some((next - first) as f64 / (end - first).max(1) as f64)
            }
            Self::Ended => Some(1.0),
            Self::Draws { .. } | Self::Head { .. } => Some(0.0),
            Self::Opaque { .. } => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_gives_every_position_the_same_chance() {
        fastrand::seed(1);
        let stride = u64::MAX / FEWEST_WINDOWS;
        let positions = [0, stride / 2, stride - 1, stride, u64::MAX];
        let mut hits = [0; 5];
        for _ in 0..3000 {
            for part in Part::sample(Some(Layout::Hashed), 0, 6000, 1.0 / 3.0) {
                let Part::Window(Positions { first, last, .. }) = part else { panic!("{part:?}") };
                for (hits, position) in hits.iter_mut().zip(positions) {
                    *hits += u32::from((first..=last).contains(&position));
                }
            }
        }
        assert!(hits.iter().all(|hits| (900..1100).contains(hits)), "{hits:?}");
    }
}
