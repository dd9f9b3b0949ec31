//! Takes in observations one at a time, and turns them into a report.

use std::collections::BTreeMap;

use super::estimate::Scale;
use super::findings::findings;
use super::giants::Largest;
use super::ranges::{Range, doubling, number_label, time_label, time_range};
use super::rows::{Row, Rows};
use super::stats::{Observation, Stats, Usage};
use super::{
    Band, Design, Interval, LargeKey, Memory, PrefixRow, SampleOptions, SampleReport, SizeKind,
    Subject,
};
use crate::keys::Name;

const LARGEST_KEYS: usize = 10;
/// A name is for recognising the key.
const LONGEST_NAME: usize = 1024;

#[derive(Debug, Default)]
pub struct Survey {
    options: SampleOptions,
    largest: Largest,
    rows: Rows,
    all: Stats,
    by_size: BTreeMap<Range, Stats>,
    by_type: BTreeMap<String, Stats>,
    by_ttl: BTreeMap<Option<Range>, Stats>,
    by_idle: BTreeMap<Range, Stats>,
    by_frequency: BTreeMap<Range, Stats>,
    lacks_memory: bool,
}

impl Survey {
    pub fn new(options: SampleOptions) -> Self {
        Self { options, ..Self::default() }
    }

    pub fn add(&mut self, key: Observation) {
        self.lacks_memory |= key.memory.is_none();
        if let Some(key) = self.largest.hold(key) {
            self.count(&key, Stats::add);
            self.rows.add(key);
        }
    }

    fn count(&mut self, key: &Observation, add: fn(&mut Stats, &Observation)) {
        add(&mut self.all, key);
        if let Some(size) =
            if self.options.size == SizeKind::Length { key.length } else { key.memory }
        {
            add(self.by_size.entry(self.options.size_range(size)).or_default(), key);
        }
        add(self.by_type.entry(key.key_type.clone()).or_default(), key);
        add(self.by_ttl.entry(key.ttl_seconds.map(|ttl| time_range(ttl as u64))).or_default(), key);
        match key.usage {
            Some(Usage::IdleSeconds(idle)) => {
                add(self.by_idle.entry(time_range(idle)).or_default(), key)
            }
            Some(Usage::Frequency(counter)) => {
                add(self.by_frequency.entry(doubling(counter)).or_default(), key)
            }
            None => {}
        }
    }

    /// Counts the keys that were held aside, and sorts all into rows.
    fn close(&mut self, design: Design, used: Option<u64>, subject: &Subject) -> Vec<Row> {
        let (giants, others) = std::mem::take(&mut self.largest).split(&self.all, design, used);
        for giant in &giants {
            self.count(giant, Stats::add_once);
        }
        for key in others {
            self.count(&key, Stats::add);
            self.rows.add(key);
        }
        std::mem::take(&mut self.rows).finish(&giants, design == Design::Census, &subject.select)
    }

    /// `keys` are in the db, and `sampled` of them were drawn, selected or not.
    pub fn into_report(
        mut self,
        design: Design,
        keys: u64,
        sampled: u64,
        mut memory: Option<Memory>,
        subject: &Subject,
    ) -> SampleReport {
        let largest = self.largest.keys().iter().take(LARGEST_KEYS).map(large_key).collect();
        let used = memory.as_ref().map(|memory| memory.used);
        let rows = self.close(design, used, subject);
        let scale = Scale::new(design, &self.all, used);
        let is_everything = subject.select.is_everything();
        let selected_bytes = (!self.lacks_memory).then(|| scale.bytes(&self.all));
        if let Some((memory, selected)) = memory.as_mut().zip(selected_bytes) {
            // MEMORY USAGE counts each key's table entry, which the server books as overhead.
            let accounted = selected.estimate.min(memory.dataset);
            memory.accounted_share = Some(accounted as f64 / memory.dataset.max(1) as f64);
            memory.unexplained = is_everything.then(|| memory.dataset - accounted);
        }
        let bands = |ranges: &BTreeMap<Range, Stats>, label: &dyn Fn(Range) -> String| {
            ranges
                .iter()
                .map(|(range, stats)| self.band(label(*range), Some(*range), stats, scale))
                .collect()
        };
        let ttl_band = |(range, stats): (&Option<Range>, _)| {
            self.band(range.map_or("no TTL".into(), time_label), *range, stats, scale)
        };
        let (prefixes, selections): (Vec<_>, Vec<_>) =
            rows.into_iter().map(|row| (self.row(&row, scale), row.selection)).unzip();
        let mut report = SampleReport {
            keys,
            sampled,
            exact: design == Design::Census,
            selected_keys: match design {
                Design::Sample { population, .. } if is_everything => Interval::exactly(population),
                _ => scale.keys(&self.all),
            },
            selected_bytes,
            prefixes,
            size: self.options.size,
            by_size: bands(&self.by_size, &|range| number_label(range, " B")),
            by_type: self
                .by_type
                .iter()
                .map(|(name, stats)| self.band(name.clone(), None, stats, scale))
                .collect(),
            by_ttl: self.by_ttl.iter().map(ttl_band).collect(),
            by_idle: bands(&self.by_idle, &time_label),
            by_frequency: bands(&self.by_frequency, &|range| number_label(range, "")),
            largest,
            memory,
            findings: Vec::new(),
        };
        report.findings = findings(&report, &selections, subject);
        report
    }

    /// A figure of usage as idle time and as frequency, of which the server keeps one.
    fn usage(&self, figure: Option<f64>) -> (Option<f64>, Option<f64>) {
        if self.by_frequency.is_empty() { (figure, None) } else { (None, figure) }
    }

    fn band(&self, label: String, range: Option<Range>, stats: &Stats, scale: Scale) -> Band {
        let (mean_idle_seconds, mean_frequency) = self.usage(stats.mean_usage());
        Band {
            label,
            from: range.map(|(from, _)| from),
            to: range.and_then(|(_, to)| to),
            keys: scale.sum_of_keys(stats.keys, stats.once.keys),
            bytes: (!self.lacks_memory).then(|| scale.sum_of_bytes(stats.bytes, stats.once.bytes)),
            with_ttl: scale.sum_of_keys(stats.with_ttl, stats.once.with_ttl),
            mean_ttl_seconds: stats.mean_ttl(),
            mean_idle_seconds,
            mean_frequency,
        }
    }

    fn row(&self, Row { label, selection, stats }: &Row, scale: Scale) -> PrefixRow {
        let (median_idle_seconds, median_frequency) = self.usage(stats.median_usage());
        let is_giant = selection.is_some() && stats.once.keys > 0;
        let bytes = scale.bytes(stats);
        PrefixRow {
            prefix: label.clone(),
            selection: selection.as_ref().map(|selection| selection.flags().to_string()),
            is_giant,
            keys: scale.keys(stats),
            bytes: (!self.lacks_memory)
                .then(|| if is_giant { Interval::exactly(bytes.estimate) } else { bytes }),
            no_ttl_share: stats.share_without_ttl(),
            no_ttl_bytes: scale.sum_of_bytes(stats.bytes_without_ttl, stats.once.bytes_without_ttl),
            median_idle_seconds,
            median_frequency,
        }
    }
}

fn large_key(key: &Observation) -> LargeKey {
    LargeKey {
        key: Name(key.key[..key.key.len().min(LONGEST_NAME)].to_vec()),
        key_type: key.key_type.clone(),
        bytes: key.memory.unwrap_or(0),
        ttl_seconds: key.ttl_seconds,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::{CommandLine, Selection};

    const SMALL: u64 = 60;

    /// One key in 45 of a server that has `large` keys of `bytes`, and of those `seen` are drawn.
    fn report(large: u64, bytes: u64, seen: &[u64]) -> SampleReport {
        let mut survey = Survey::default();
        for number in 0..10_000 {
            survey.add(Observation::sized(&format!("k:{number}"), SMALL));
        }
        for number in seen {
            survey.add(Observation::sized(&format!("k:big{number}"), bytes));
        }
        let used = 450_000 * SMALL + large * bytes;
        let memory = Memory { used, dataset: used, ..Memory::default() };
        let design = Design::Sample { population: 450_000, draws: 10_000, inflation: 1.0 };
        let select = Selection { all: true, ..Selection::default() };
        let subject = Subject { select, server: CommandLine::default() };
        let report = survey.into_report(design, 450_000, 10_000, Some(memory), &subject);
        let rows: u64 = report.prefixes.iter().map(|row| row.bytes.unwrap().estimate).sum();
        let bands: u64 = report.by_size.iter().filter_map(|band| band.bytes).sum();
        assert!(rows <= used && bands <= used && report.selected_bytes.unwrap().high <= used);
        report
    }

    fn giants(report: &SampleReport) -> usize {
        report.prefixes.iter().filter(|row| row.is_giant).count()
    }

    #[test]
    fn a_giant_counts_once_even_if_it_is_drawn_twice() {
        let report = report(1, 30_000_000, &[1, 1]);
        let [giant, others] = &report.prefixes[..] else { panic!("{:?}", report.prefixes) };
        assert!(giant.is_giant && giant.keys == Interval::exactly(1));
        assert_eq!(giant.bytes, Some(Interval::exactly(30_000_000)));
        assert_eq!(others.selection.as_deref(), Some("--prefix k: --exclude k:big1"));
        assert_eq!(report.memory.unwrap().unexplained, Some(0));
    }

    #[test]
    fn giants_that_were_missed_are_unexplained_and_within_the_interval() {
        let report = report(6, 30_000_000, &[1, 2, 3, 4]);
        assert_eq!((giants(&report), report.lacks_memory()), (4, true));
        assert_eq!(report.selected_bytes.unwrap().high, 207_000_000);
        assert_eq!(report.memory.unwrap().unexplained, Some(60_000_000));
    }

    #[test]
    fn large_keys_of_one_kind_are_scaled_up_but_not_past_the_server() {
        let report = report(400, 1_000_000, &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]);
        assert_eq!((giants(&report), report.lacks_memory()), (0, false));
    }
}
