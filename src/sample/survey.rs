//! Takes in observations one at a time, and turns them into a report.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use super::findings::findings;
use super::prefixes::{Group, Tree};
use super::stats::{Observation, Stats, Usage};
use super::{Band, Design, LargeKey, Memory, PrefixRow, SampleReport};
use crate::keys::{Glob, Matcher, Name, Selection, Verdict};
use crate::units::{self, Size};

const DEFAULT_SAMPLES: u64 = 10_000;
const DEFAULT_STEPS: u64 = 26;
const MOST_STEPS: u64 = 1000;
const LARGEST_KEYS: usize = 10;
/// A name is for recognising the key.
const LONGEST_NAME: usize = 1024;
const TIME_EDGES: [(u64, &str); 7] = [
    (60, "1 min"),
    (600, "10 min"),
    (3600, "1 h"),
    (86_400, "1 d"),
    (7 * 86_400, "7 d"),
    (30 * 86_400, "30 d"),
    (365 * 86_400, "1 year"),
];

#[derive(Debug, Default, Clone, PartialEq, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Sample")]
#[serde(default, deny_unknown_fields)]
pub struct SampleOptions {
    /// About how many keys to look at [default: 10000]
    #[arg(long, value_name = "N")]
    pub samples: Option<NonZeroU64>,
    /// Look at every key, for exact figures
    #[arg(long, conflicts_with = "samples")]
    pub full: bool,
    /// What size ranges go by
    #[arg(long, value_name = "KIND", default_value = "memory")]
    pub size: SizeKind,
    /// Size ranges of this width, such as 50, in place of ranges that double
    #[arg(long, value_name = "SIZE")]
    pub size_step: Option<Size>,
    /// Where those ranges end, such as 1300 [default: after 26 steps]
    #[arg(long, value_name = "SIZE", requires = "size_step")]
    pub size_max: Option<Size>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SizeKind {
    /// What MEMORY USAGE gives: name, value and overhead
    #[default]
    Memory,
    /// The length of each string's value. Needs Redis 7.2 or Valkey, to reset no idle time
    Length,
}

impl SampleOptions {
    /// `None` for every key.
    pub fn wanted(&self) -> Option<u64> {
        (!self.full).then(|| self.samples.map_or(DEFAULT_SAMPLES, u64::from))
    }

    pub fn check(&self) -> Result<(), String> {
        match (self.size_step, self.size_max) {
            (Some(Size(0)), _) => Err("--size-step must be at least one byte".into()),
            (Some(Size(step)), Some(Size(max))) if max / step > MOST_STEPS => {
                Err(format!("--size-max may be at most {MOST_STEPS} steps"))
            }
            _ => Ok(()),
        }
    }

    pub fn flags(&self) -> Vec<String> {
        let flags = [
            self.samples.map(|samples| format!("--samples {samples}")),
            self.full.then(|| "--full".into()),
            (self.size == SizeKind::Length).then(|| "--size length".into()),
            self.size_step.map(|step| format!("--size-step {step}")),
            self.size_max.map(|max| format!("--size-max {max}")),
        ];
        flags.into_iter().flatten().collect()
    }

    fn size_range(&self, size: u64) -> Range {
        let Some(Size(step)) = self.size_step else { return doubling(size) };
        let max = self.size_max.map_or(step.saturating_mul(DEFAULT_STEPS), |max| max.0);
        let from = size / step * step;
        if size >= max { (max, None) } else { (from, Some(from.saturating_add(step).min(max))) }
    }
}

type Range = (u64, Option<u64>);

fn doubling(value: u64) -> Range {
    let from = value.checked_ilog2().map_or(0, |bits| 1 << bits);
    (from, Some((from * 2).max(1)))
}

fn time_range(seconds: u64) -> Range {
    let edges = TIME_EDGES.iter().map(|(edge, _)| *edge);
    (
        edges.clone().rfind(|edge| *edge <= seconds).unwrap_or(0),
        edges.clone().find(|edge| *edge > seconds),
    )
}

fn time_label((from, to): Range) -> String {
    let name =
        |seconds| TIME_EDGES.iter().find(|(edge, _)| Some(*edge) == seconds).map(|(_, name)| name);
    match (name(Some(from)), name(to)) {
        (Some(from), Some(to)) => format!("{from} to {to}"),
        (Some(from), None) => format!("over {from}"),
        (None, to) => format!("under {}", to.unwrap_or(&"")),
    }
}

fn number_label((from, to): Range, unit: &str) -> String {
    match to {
        Some(to) => format!("{} to {}{unit}", units::count(from), units::count(to - 1)),
        None => format!("{}{unit} or more", units::count(from)),
    }
}

#[derive(Debug, Default)]
pub struct Survey {
    options: SampleOptions,
    all: Stats,
    tree: Tree,
    by_size: BTreeMap<Range, Stats>,
    by_type: BTreeMap<String, Stats>,
    by_ttl: BTreeMap<Option<Range>, Stats>,
    by_idle: BTreeMap<Range, Stats>,
    by_frequency: BTreeMap<Range, Stats>,
    largest: Vec<LargeKey>,
    lacks_memory: bool,
}

impl Survey {
    pub fn new(options: SampleOptions) -> Self {
        Self { options, ..Self::default() }
    }

    pub fn add(&mut self, key: &Observation) {
        self.all.add(key);
        self.tree.add(key);
        self.lacks_memory |= key.memory.is_none();
        if let Some(size) =
            if self.options.size == SizeKind::Length { key.length } else { key.memory }
        {
            self.by_size.entry(self.options.size_range(size)).or_default().add(key);
        }
        self.by_type.entry(key.key_type.clone()).or_default().add(key);
        self.by_ttl.entry(key.ttl_seconds.map(|ttl| time_range(ttl as u64))).or_default().add(key);
        match key.usage {
            Some(Usage::IdleSeconds(idle)) => {
                self.by_idle.entry(time_range(idle)).or_default().add(key)
            }
            Some(Usage::Frequency(counter)) => {
                self.by_frequency.entry(doubling(counter)).or_default().add(key)
            }
            None => {}
        }
        let place = self.largest.partition_point(|large| Some(large.bytes) >= key.memory);
        if let Some(bytes) = key.memory.filter(|_| place < LARGEST_KEYS) {
            let name = Name(key.key[..key.key.len().min(LONGEST_NAME)].to_vec());
            if self.largest.iter().all(|large| large.key != name) {
                self.largest.insert(
                    place,
                    LargeKey {
                        key: name,
                        key_type: key.key_type.clone(),
                        bytes,
                        ttl_seconds: key.ttl_seconds,
                    },
                );
                self.largest.truncate(LARGEST_KEYS);
            }
        }
    }

    /// `keys` are in the db, and `sampled` of them were drawn, selected or not.
    pub fn into_report(
        mut self,
        design: Design,
        keys: u64,
        sampled: u64,
        mut memory: Option<Memory>,
        select: &Selection,
    ) -> SampleReport {
        let groups = std::mem::take(&mut self.tree).into_groups();
        let selected_bytes = (!self.lacks_memory).then(|| design.bytes(&self.all));
        if let Some(memory) = &mut memory {
            memory.accounted_share =
                selected_bytes.map(|bytes| bytes.estimate as f64 / memory.dataset.max(1) as f64);
        }
        let bands = |ranges: &BTreeMap<Range, Stats>, label: &dyn Fn(Range) -> String| {
            ranges
                .iter()
                .map(|(range, stats)| self.band(label(*range), Some(*range), stats, design))
                .collect()
        };
        let ttl_band = |(range, stats): (&Option<Range>, _)| {
            self.band(range.map_or("no TTL".into(), time_label), *range, stats, design)
        };
        let mut report = SampleReport {
            keys,
            sampled,
            exact: design == Design::Census,
            selected_keys: match design {
                Design::Sample { population, .. } if select.is_everything() => {
                    Design::Census.keys(population)
                }
                _ => design.keys(self.all.keys),
            },
            selected_bytes,
            prefixes: groups.iter().map(|group| self.row(group, &groups, select, design)).collect(),
            size: self.options.size,
            by_size: bands(&self.by_size, &|range| number_label(range, " B")),
            by_type: self
                .by_type
                .iter()
                .map(|(name, stats)| self.band(name.clone(), None, stats, design))
                .collect(),
            by_ttl: self.by_ttl.iter().map(ttl_band).collect(),
            by_idle: bands(&self.by_idle, &time_label),
            by_frequency: bands(&self.by_frequency, &|range| number_label(range, "")),
            largest: self.largest.clone(),
            memory,
            findings: Vec::new(),
        };
        report.findings = findings(&report, select);
        report
    }

    /// A figure of usage as idle time and as frequency, of which the server keeps one.
    fn usage(&self, figure: Option<f64>) -> (Option<f64>, Option<f64>) {
        if self.by_frequency.is_empty() { (figure, None) } else { (None, figure) }
    }

    fn band(&self, label: String, range: Option<Range>, stats: &Stats, design: Design) -> Band {
        let scaled = |sum: u64| (sum as f64 * design.weight()).round() as u64;
        let (mean_idle_seconds, mean_frequency) = self.usage(stats.mean_usage());
        Band {
            label,
            from: range.map(|(from, _)| from),
            to: range.and_then(|(_, to)| to),
            keys: scaled(stats.keys),
            bytes: (!self.lacks_memory).then(|| scaled(stats.bytes)),
            with_ttl: scaled(stats.with_ttl),
            mean_ttl_seconds: stats.mean_ttl(),
            mean_idle_seconds,
            mean_frequency,
        }
    }

    fn row(
        &self,
        group: &Group,
        groups: &[Group],
        select: &Selection,
        design: Design,
    ) -> PrefixRow {
        let (median_idle_seconds, median_frequency) = self.usage(group.stats.median_usage());
        let name = if group.pieces.is_empty() {
            b"(other)".into()
        } else {
            group.plain_prefix().unwrap_or_else(|| group.pattern())
        };
        PrefixRow {
            prefix: Name(name),
            selection: selection_of(group, groups, select)
                .map(|selection| selection.flags().join(" ")),
            keys: design.keys(group.stats.keys),
            bytes: (!self.lacks_memory).then(|| design.bytes(&group.stats)),
            no_ttl_share: group.stats.share_without_ttl(),
            no_ttl_bytes: (group.stats.bytes_without_ttl as f64 * design.weight()) as u64,
            median_idle_seconds,
            median_frequency,
        }
    }
}

/// Selects a group without the narrower groups inside it, and never more than the sample did.
fn selection_of(group: &Group, groups: &[Group], sampled: &Selection) -> Option<Selection> {
    let glob = |group: &Group| Glob::try_from(Name(group.pattern())).ok();
    let pattern = glob(group).filter(|_| sampled.keys_from.is_none())?;
    let is_inside =
        |other: &&Group| other.pieces != group.pieces && pattern.matches(&other.specimen());
    let mut selection =
        Selection { all: false, prefix: Vec::new(), patterns: Vec::new(), ..sampled.clone() };
    selection.exclude.extend(groups.iter().filter(is_inside).filter_map(glob));
    if Matcher::new(sampled, &[]).judge(&group.specimen()) != Verdict::Selected {
        // The sample's own names are narrower than the group, so they stand.
        return (groups.len() == 1).then(|| sampled.clone());
    }
    match group.plain_prefix() {
        Some(prefix) => selection.prefix.push(Name(prefix)),
        None => selection.patterns.push(pattern),
    }
    selection.check().ok().map(|()| selection)
}
