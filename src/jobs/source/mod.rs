//! Where keys come from. Every way to cut up a keyspace gives `Part`s with a cursor each.

mod backup;
mod layout;
mod list;
mod scan;

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

pub(super) use layout::Layout;
use list::ListSource;
use scan::Scanner;

use super::action::Round;
use super::interrupt::Interrupt;
use super::job::Job;
use super::wire::Wire;
use crate::backup::Direction;
use crate::keys::{Key, KeyType};
use backup::BackupSource;

/// Enough for the deepest pipeline to stay full until near the end.
const MOST_RANGES: u64 = 64;
/// Each range costs one page more, so ranges should be many pages long.
const KEYS_PER_RANGE: u64 = 10_000;
/// More windows place a jump in density more exactly, and each costs two round trips.
const KEYS_PER_WINDOW: u64 = 50;
const FEWEST_WINDOWS: u64 = 64;
const MOST_WINDOWS: u64 = 1024;
const DRAWS_PER_PART: u64 = 500;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Part {
    /// A cursor that only the server understands, over everything or one partition.
    Opaque {
        cursor: String,
        partition: Option<usize>,
    },
    /// The positions from `first` to `last` of a known layout, of which `next` is the next to walk.
    Range {
        layout: Layout,
        first: u64,
        next: u64,
        last: u64,
    },
    /// The bytes from `first` up to `end` of the job's own copy of a key list.
    List {
        #[serde(default)]
        first: u64,
        offset: u64,
        #[serde(rename = "length")]
        end: u64,
    },
    Backup {
        offset: u64,
        length: u64,
        direction: Direction,
    },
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

impl Part {
    pub(super) fn whole_keyspace(
        layout: Option<Layout>,
        partitions: usize,
        size: u64,
    ) -> Vec<Self> {
        let opaque = |partition| Self::Opaque { cursor: "0".into(), partition };
        match layout {
            _ if partitions > 0 => (0..partitions).map(Some).map(opaque).collect(),
            None => vec![opaque(None)],
            Some(layout) => {
                let ranges = (size / KEYS_PER_RANGE).next_power_of_two().min(MOST_RANGES);
                (0..ranges).map(|index| Self::range(layout, index, ranges)).collect()
            }
        }
    }

    /// Parts that give each of a server's `size` keys the chance `fraction` of being drawn.
    ///
    /// In a hashed table these are narrow windows, one in each of many equal ranges. RANDOMKEY is
    /// biased there after a half-finished purge, but weighs a cluster node's slots correctly.
    pub(super) fn sample(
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
            let parts = wanted.div_ceil(DRAWS_PER_PART).min(MOST_RANGES);
            return (0..parts)
                .map(|index| Self::Draws { left: (wanted + index) / parts })
                .collect();
        }
        let windows = (wanted / KEYS_PER_WINDOW).clamp(FEWEST_WINDOWS, MOST_WINDOWS);
        let stride = u64::MAX / windows;
        let width = ((stride as f64 * fraction) as u64).clamp(2, stride);
        let window = |index| {
            let first = index * stride + fastrand::u64(..=stride - width);
            Self::Range { layout: Layout::Hashed, first, next: first, last: first + width - 1 }
        };
        (0..windows).map(window).collect()
    }

    /// Range `index` of `ranges` equal ones.
    pub(super) fn range(layout: Layout, index: u64, ranges: u64) -> Self {
        let start = |index: u64| (u128::from(index) << 64) / u128::from(ranges);
        let (first, last) = (start(index) as u64, (start(index + 1) - 1) as u64);
        Self::Range { layout, first, next: first, last }
    }

    pub(super) fn progress(&self) -> Option<f64> {
        match *self {
            Self::Range { layout: Layout::Hashed, first, next, last } => {
                Some((next - first) as f64 / (last - first) as f64)
            }
            Self::List { first, offset, end } => {
                Some((offset - first) as f64 / (end - first).max(1) as f64)
            }
            Self::Ended => Some(1.0),
            Self::Backup { offset, length, direction } => {
                let passed =
                    if direction == Direction::OldestFirst { offset } else { length - offset };
                Some(passed as f64 / length as f64)
            }
            Self::Draws { .. } | Self::Head { .. } => Some(0.0),
            Self::Opaque { .. } | Self::Range { .. } => None,
        }
    }
}

/// What the server may leave out of a page, because it would be filtered anyway.
#[derive(Debug, Default, Clone)]
pub(super) struct Prefilter {
    pub pattern: Option<Vec<u8>>,
    pub key_type: Option<KeyType>,
}

/// One lane's means to advance any part.
pub(super) struct Source<'a> {
    scanner: Scanner<'a>,
    list: ListSource,
    backup: Option<BackupSource<'a>>,
}

impl<'a> Source<'a> {
    /// `size` is the number of keys on the server.
    pub(super) fn new(
        job: &'a Job,
        prefilter: &'a Prefilter,
        size: u64,
        wire: &mut Wire,
    ) -> Result<Self, Interrupt> {
        let (list, backup) = (ListSource::new(job.folder.list()), BackupSource::open(job, wire)?);
        Ok(Self { scanner: Scanner::new(prefilter, size), list, backup })
    }

    /// Takes one step, of at most one slice, and moves `part` past the keys that it gives.
    /// `wanted` is how many keys the action could take at once.
    pub(super) fn fetch(
        &mut self,
        part: &mut Part,
        wire: &mut Wire,
        wanted: usize,
        round: &mut Round,
    ) -> Result<Vec<Key>, Interrupt> {
        let (keys, examined, has_ended) = match part {
            Part::Opaque { cursor, partition } => self.scanner.opaque(cursor, *partition, wire)?,
            Part::Range { layout, next, last, .. } => {
                self.scanner.range(*layout, next, *last, wire)?
            }
            Part::List { offset, end, .. } => self.list.read(offset, *end, wanted)?,
            Part::Head { cursor, partition, left } => {
                let (mut keys, examined, has_ended) =
                    self.scanner.opaque(cursor, Some(*partition), wire)?;
                keys.truncate(*left as usize);
                *left -= keys.len() as u64;
                (keys, examined, has_ended || *left == 0)
            }
            Part::Draws { left } => self.scanner.draw(left, wire)?,
            Part::Backup { offset, direction, .. } => self
                .backup
                .as_mut()
                .expect("only a restore has such a part")
                .read(offset, *direction, round)?,
            Part::Ended => return Ok(Vec::new()),
        };
        round.tally.returned += keys.len() as u64;
        round.tally.examined += examined as u64;
        wire.node.counters.scanned.fetch_add(examined as u64, Relaxed);
        if has_ended {
            round.ends_a_range = matches!(part, Part::Range { .. });
            *part = Part::Ended;
        }
        Ok(keys)
    }
}

/// Keys, how many were looked at for them, and whether they are the part's last.
type Page = (Vec<Key>, usize, bool);
