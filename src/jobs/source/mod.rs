//! Where keys come from. Every way to cut up a keyspace gives `Part`s with a cursor each.

mod layout;
mod list;
mod scan;

use std::path::Path;

use serde::{Deserialize, Serialize};

pub(super) use layout::Layout;
use list::ListSource;
use scan::Scanner;

use super::interrupt::Interrupt;
use super::pass::Tally;
use super::wire::Wire;
use crate::keys::{Key, KeyType};

/// Enough for the deepest pipeline to stay full until near the end.
const MOST_RANGES: u64 = 64;
/// Each range costs one page more, so ranges should be many pages long.
const KEYS_PER_RANGE: u64 = 10_000;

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
    /// The job's own copy of a key list.
    List {
        offset: u64,
        length: u64,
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
            Self::List { offset, length } => Some(offset as f64 / length.max(1) as f64),
            Self::Ended => Some(1.0),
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
    list: ListSource<'a>,
}

impl<'a> Source<'a> {
    /// `size` is the number of keys on the server.
    pub(super) fn new(prefilter: &'a Prefilter, size: u64, list: &'a Path) -> Self {
        Self { scanner: Scanner::new(prefilter, size), list: ListSource::new(list) }
    }

    /// Takes one step, of at most one slice, and moves `part` past the keys that it gives.
    /// `wanted` is how many keys the action could take at once.
    pub(super) fn fetch(
        &mut self,
        part: &mut Part,
        wire: &mut Wire,
        wanted: usize,
        tally: &mut Tally,
    ) -> Result<Vec<Key>, Interrupt> {
        let (keys, examined, has_ended) = match part {
            Part::Opaque { cursor, partition } => self.scanner.opaque(cursor, *partition, wire)?,
            Part::Range { layout, next, last, .. } => {
                self.scanner.range(*layout, next, *last, wire)?
            }
            Part::List { offset, .. } => self.list.read(offset, wanted)?,
            Part::Ended => return Ok(Vec::new()),
        };
        tally.returned += keys.len() as u64;
        tally.examined += examined as u64;
        if has_ended {
            *part = Part::Ended;
        }
        Ok(keys)
    }
}

/// Keys, how many were looked at for them, and whether they are the part's last.
type Page = (Vec<Key>, usize, bool);
