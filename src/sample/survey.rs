//! Takes in observations one at a time, and turns them into a report.

use std::collections::BTreeMap;

use super::findings::findings;
use super::prefixes::{Group, Tree};
use super::ranges::{Range, doubling, number_label, time_label, time_range};
use super::stats::{Observation, Stats, Usage};
use super::{Band, Design, LargeKey, Memory, PrefixRow, SampleOptions, SampleReport, SizeKind};
use crate::keys::{Glob, Matcher, Name, Selection, Verdict};

const LARGEST_KEYS: usize = 10;
/// A name is for recognising the key.
const LONGEST_NAME: usize = 1024;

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
                .map(|selection| selection.flags().to_string()),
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
