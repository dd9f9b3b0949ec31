//! Sorts keys into rows by the very patterns that the rows' selections have.
//!
//! A key belongs to the first row that matches it, and a row's selection leaves out the rows before
//! it. So a selection takes its row's keys and none of another's, whatever the names are.

use fastbloom::BloomFilter;

use super::pattern::Pattern;
use super::prefixes::{Totals, propose};
use super::stats::{Observation, Stats};
use crate::keys::{Key, Name, Selection};

/// Rows are proposed from so many keys at a time, or from so many bytes of names.
const MOST_WAITING: usize = 40_000;
const MOST_WAITING_BYTES: usize = 4 << 20;
/// Each key is tried against these, and more than are shown are of no use.
const MOST_PATTERNS: usize = 64;
const MOST_SHOWN: usize = 24;
/// Of a key that is forgotten, this many first bytes are remembered.
const TRACE: usize = 4;
const TRACE_BITS: usize = 1 << 21;

#[derive(Debug, Clone, PartialEq, Eq)]
enum Names {
    None,
    One(Key),
    Several,
}

#[derive(Debug)]
struct Slot {
    pattern: Pattern,
    names: Names,
    stats: Stats,
}

#[derive(Debug, Default)]
pub(super) struct Rows {
    slots: Vec<Slot>,
    totals: Totals,
    /// Keys that no row takes so far.
    waiting: Vec<Observation>,
    waiting_bytes: usize,
    /// Those that there was no more room for. No later row may be one that could match them.
    forgotten: Stats,
    forgotten_starts: Option<BloomFilter>,
}

#[derive(Debug)]
pub(super) struct Row {
    pub label: Name,
    pub selection: Option<Selection>,
    pub stats: Stats,
}

impl Slot {
    fn add(&mut self, key: &Observation) {
        self.stats.add(key);
        match &self.names {
            Names::None => self.names = Names::One(key.key.clone()),
            Names::One(name) if *name != key.key => self.names = Names::Several,
            _ => {}
        }
    }
}

impl Rows {
    pub(super) fn add(&mut self, key: Observation) {
        self.totals.add(&key);
        self.place(key);
        if self.waiting.len() >= MOST_WAITING || self.waiting_bytes >= MOST_WAITING_BYTES {
            self.make_rows(false);
            self.make_room();
        }
    }

    fn place(&mut self, key: Observation) {
        match self.slots.iter_mut().find(|slot| slot.pattern.glob().matches(&key.key)) {
            Some(slot) => slot.add(&key),
            None => {
                self.waiting_bytes += key.key.len();
                self.waiting.push(key);
            }
        }
    }

    fn make_rows(&mut self, names_lone_keys: bool) {
        let mut patterns = propose(&self.waiting, self.totals, names_lone_keys);
        patterns.retain(|pattern| !self.may_match_forgotten(pattern));
        patterns.truncate(MOST_PATTERNS - self.slots.len());
        patterns.sort_by_key(|pattern| std::cmp::Reverse(pattern.narrowness()));
        let empty = |pattern| Slot { pattern, names: Names::None, stats: Stats::default() };
        self.slots.extend(patterns.into_iter().map(empty));
        self.waiting_bytes = 0;
        for key in std::mem::take(&mut self.waiting) {
            self.place(key);
        }
    }

    fn may_match_forgotten(&self, pattern: &Pattern) -> bool {
        let Some(starts) = &self.forgotten_starts else { return false };
        pattern.start().get(..TRACE).is_none_or(|start| starts.contains(start))
    }

    /// The smallest keys go, since they are the least likely to make a row.
    fn make_room(&mut self) {
        self.waiting.sort_unstable_by_key(|key| std::cmp::Reverse(key.memory));
        while self.waiting.len() > MOST_WAITING / 4 || self.waiting_bytes > MOST_WAITING_BYTES / 4 {
            let Some(key) = self.waiting.pop() else { break };
            self.waiting_bytes -= key.key.len();
            self.forgotten.add(&key);
            let new_filter = || BloomFilter::with_num_bits(TRACE_BITS).hashes(3);
            let start = &key.key[..key.key.len().min(TRACE)];
            self.forgotten_starts.get_or_insert_with(new_filter).insert(start);
        }
    }

    /// Each of `giants` has a row of its own. The rows with the most bytes follow, and the rest is
    /// last. In a sample, one key that is no giant stands for many others, and has no row.
    pub(super) fn finish(
        mut self,
        giants: &[Observation],
        is_census: bool,
        sampled: &Selection,
    ) -> Vec<Row> {
        self.make_rows(is_census);
        let mut rest = self.forgotten;
        for key in &self.waiting {
            rest.add(key);
        }
        let mut slots = Vec::new();
        for giant in giants {
            let mut stats = Stats::default();
            stats.add_once(giant);
            match Pattern::of_name(&giant.key) {
                Some(pattern) => {
                    slots.push(Slot { pattern, names: Names::One(giant.key.clone()), stats })
                }
                None => rest.merge(&stats),
            }
        }
        slots.extend(self.slots.into_iter().filter(|slot| slot.names != Names::None));
        for slot in &mut slots {
            if let Names::One(name) = &slot.names
                && let Some(own_name) = Pattern::of_name(name)
            {
                slot.pattern = own_name;
            }
        }

        let takes_all_the_rest = |place: usize| place + 1 == slots.len() && rest.keys == 0;
        let selections: Vec<Option<Selection>> = (0..slots.len())
            .map(|place| {
                selection_of(&slots[place], &slots[..place], sampled, takes_all_the_rest(place))
            })
            .collect();
        let mut rows = Vec::new();
        for (slot, selection) in slots.into_iter().zip(selections) {
            let is_named = slot.pattern.glob().only_name().is_some();
            let is_counted = is_census || slot.stats.once.keys > 0;
            if slot.names == Names::Several || (is_named && is_counted) {
                rows.push(Row { label: slot.pattern.label(), selection, stats: slot.stats });
            } else {
                rest.merge(&slot.stats);
            }
        }
        rows.sort_by_key(|row| {
            std::cmp::Reverse((row.stats.once.keys, row.stats.bytes, row.stats.keys))
        });
        let shown = rows.len().min(MOST_SHOWN + giants.len());
        for small in rows.drain(shown..) {
            rest.merge(&small.stats);
        }
        if rest.keys > 0 {
            rows.push(Row { label: Name(b"(other)".into()), selection: None, stats: rest });
        }
        rows
    }
}

/// Never more than the sample itself selected. `None` where flags cannot say that.
fn selection_of(
    slot: &Slot,
    earlier: &[Slot],
    sampled: &Selection,
    takes_all_the_rest: bool,
) -> Option<Selection> {
    let pattern = &slot.pattern;
    let mut selection = sampled.without_names();
    if pattern.glob().only_name().is_some() {
        selection.exclude.clear();
        selection.patterns.push(pattern.glob().clone());
        return Some(selection);
    }
    let is_within_the_sample = sampled.covers(pattern.pieces());
    match pattern.plain_prefix() {
        _ if !is_within_the_sample && takes_all_the_rest => selection = sampled.clone(),
        _ if !is_within_the_sample => return None,
        Some(prefix) => selection.prefix.push(Name(prefix)),
        None => selection.patterns.push(pattern.glob().clone()),
    }
    let taken_earlier = earlier.iter().map(|other| &other.pattern);
    let in_the_way = taken_earlier.filter(|other| !is_within_the_sample || other.overlaps(pattern));
    selection.exclude.extend(in_the_way.map(|other| other.glob().clone()));
    selection.check().ok().map(|()| selection)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::keys::{Matcher, Verdict};
    use crate::testing::seeded;

    fn all() -> Selection {
        Selection { all: true, ..Selection::default() }
    }

    fn takes(selection: &Selection, keys: &[Observation]) -> Vec<usize> {
        let matcher = Matcher::new(selection, &[]);
        (0..keys.len()).filter(|at| matcher.judge(&keys[*at].key) == Verdict::Selected).collect()
    }

    /// The first `giants` that `sampled` selects are giants.
    fn assert_true_rows(keys: &[Observation], giants: usize, sampled: &Selection) -> Vec<Row> {
        let selected: Vec<Observation> =
            takes(sampled, keys).into_iter().map(|at| keys[at].clone()).collect();
        let (giants, others) = selected.split_at(giants.min(selected.len()));
        let mut rows = Rows::default();
        for key in others {
            rows.add(key.clone());
            assert!(rows.waiting.len() < MOST_WAITING);
        }
        let rows = rows.finish(giants, true, sampled);
        assert_eq!(rows.iter().map(|row| row.stats.keys).sum::<u64>(), selected.len() as u64);
        let mut is_taken = vec![false; keys.len()];
        for row in &rows {
            let Some(selection) = &row.selection else { continue };
            let taken = takes(selection, keys);
            let bytes: u64 = taken.iter().filter_map(|at| keys[*at].memory).sum();
            assert_eq!(
                (taken.len() as u64, bytes),
                (row.stats.keys, row.stats.bytes),
                "{}",
                selection.flags()
            );
            assert!(taken.iter().all(|at| !std::mem::replace(&mut is_taken[*at], true)));
            assert!(selection.exclude.iter().all(|glob| glob.check_as_guard().is_ok()));
            if let [lone] = taken[..] {
                assert_eq!(selection.patterns[0].only_name().as_ref(), Some(&keys[lone].key));
            }
        }
        rows
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_selection_takes_its_rows_keys_and_no_others(
            names in prop::collection::hash_set("((user|cart|by|[a-c]{1,4}|[0-9]{1,3}|[*^$ ]|用户)[:_.]?){1,4}", 1..400),
            giants in 0..3usize,
            prefix in prop::option::weighted(0.3, "user|user:1|[a1]"),
        ) {
            let mut names: Vec<String> = names.into_iter().collect();
            names.sort();
            let sized = names.iter().zip(1u64..).map(|(name, at)| Observation::sized(name, at * at % 997));
            let sampled = prefix.map_or_else(all, |prefix| Selection { prefix: vec![Name(prefix.into())], ..Selection::default() });
            assert_true_rows(&sized.collect::<Vec<_>>(), giants, &sampled);
        }
    }

    #[test]
    fn rows_stay_true_and_new_ones_appear_long_after_the_first_keys() {
        let mut random = fastrand::Rng::with_seed(2);
        let name = |at: u32| match at {
            _ if at.is_multiple_of(2) => format!("{:016x}", random.u64(..)),
            ..100_000 => format!("user:{at}:cart"),
            _ => format!("user:{at}:{}", ["cart", "name"][(at / 2 % 2) as usize]),
        };
        let mut keys: Vec<Observation> =
            (0..200_000).map(name).map(|name| Observation::sized(&name, 50)).collect();
        keys.extend((0..20).map(|at| Observation::sized(&format!("report:{at}"), 1_000_000)));
        let labels: Vec<String> =
            assert_true_rows(&keys, 0, &all()).iter().map(|row| row.label.to_string()).collect();
        assert_eq!(labels, ["report:", "user:*:cart", "user:*:name", "(other)"]);
    }

    #[test]
    fn a_lone_key_among_thousands_of_rare_words_gets_its_own_name() {
        let mut keys: Vec<Observation> =
            (0..9000).map(|at| Observation::sized(&format!("w{at}x:y{at}z"), 50)).collect();
        keys.push(Observation::sized("events:by_time", 40_000));
        let rows = assert_true_rows(&keys, 0, &all());
        assert_eq!(
            rows[0].selection.as_ref().unwrap().flags().to_string(),
            "--match events:by_time"
        );
    }
}
