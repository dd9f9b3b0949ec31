//! Decides on a key by its name.

use std::collections::BTreeSet;

use super::glob::push_literal;
use super::{Glob, KeySet, Selection};

/// A longer class costs the server more than it saves.
const LARGEST_CLASS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Selected,
    NotSelected,
    /// Selected, but no job may touch it.
    Protected,
}

#[derive(Debug)]
pub struct Matcher {
    any_name: bool,
    /// Sorted, and none starts with another, so a binary search finds the only candidate.
    prefixes: Vec<Vec<u8>>,
    patterns: Vec<Glob>,
    exclude: Vec<Glob>,
    protect: Vec<Glob>,
    listed: Option<KeySet>,
}

impl Matcher {
    pub fn new(selection: &Selection, protect: &[Glob]) -> Self {
        let mut prefixes: Vec<_> = selection.prefix.iter().map(|name| name.0.clone()).collect();
        prefixes.sort();
        prefixes.dedup_by(|later, earlier| later.starts_with(earlier));
        Self {
            any_name: selection.all || !selection.has_patterns(),
            prefixes,
            patterns: selection.patterns.clone(),
            exclude: selection.exclude.clone(),
            protect: protect.to_vec(),
            listed: None,
        }
    }

    /// For keys that do not come from the list itself.
    #[must_use]
    pub fn within(self, listed: Option<KeySet>) -> Self {
        Self { listed, ..self }
    }

    pub fn judge(&self, key: &[u8]) -> Verdict {
        let any = |globs: &[Glob]| globs.iter().any(|glob| glob.matches(key));
        let is_named = self.any_name || self.has_prefix(key) || any(&self.patterns);
        if !is_named
            || any(&self.exclude)
            || self.listed.as_ref().is_some_and(|set| !set.contains(key))
        {
            Verdict::NotSelected
        } else if any(&self.protect) {
            Verdict::Protected
        } else {
            Verdict::Selected
        }
    }

    fn has_prefix(&self, key: &[u8]) -> bool {
        let after = self.prefixes.partition_point(|prefix| prefix.as_slice() <= key);
        self.prefixes[..after].last().is_some_and(|prefix| key.starts_with(prefix))
    }

    /// Runs of bytes, of which every selected key holds at least one. `None` if any name will do.
    pub fn traces(&self) -> Option<Vec<Vec<u8>>> {
        let literals = self.patterns.iter().map(Glob::longest_literal);
        (!self.any_name).then(|| self.prefixes.iter().cloned().chain(literals).collect())
    }

    /// One pattern for SCAN's MATCH that covers all selected keys, and few others.
    pub fn covering_pattern(&self) -> Option<Vec<u8>> {
        if self.any_name {
            return None;
        }
        if let ([], [only]) = (&self.prefixes[..], &self.patterns[..]) {
            return Some(only.text().0.clone());
        }
        let mut starts = self.prefixes.clone();
        starts.extend(self.patterns.iter().map(Glob::literal_start));
        let shortest = starts.iter().map(Vec::len).min().filter(|length| *length > 0)?;
        let mut pattern = Vec::new();
        for position in 0..shortest {
            let bytes: BTreeSet<u8> = starts.iter().map(|start| start[position]).collect();
            match bytes.first() {
                Some(&only) if bytes.len() == 1 => push_literal(&mut pattern, only),
                _ if bytes.len() > LARGEST_CLASS => pattern.push(b'?'),
                _ => {
                    pattern.push(b'[');
                    pattern.extend(bytes.iter().flat_map(|&byte| [b'\\', byte]));
                    pattern.push(b']');
                }
            }
        }
        pattern.push(b'*');
        Some(pattern)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::keys::Name;
    use crate::testing::seeded;

    fn prefixes(texts: &[impl AsRef<str>]) -> Selection {
        let prefix = texts.iter().map(|text| Name(text.as_ref().into())).collect();
        Selection { prefix, ..Selection::default() }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_selected_key_holds_a_trace(
            texts in prop::collection::vec("[ab]{1,3}", 0..2),
            pattern in "([ab*?]|\\[ab\\]){1,5}",
            key in "[ab]{0,6}",
        ) {
            let patterns = vec![Name(pattern.into()).try_into().unwrap()];
            let matcher = Matcher::new(&Selection { patterns, ..prefixes(&texts) }, &[]);
            let is_held = |trace: &Vec<u8>| key.contains(str::from_utf8(trace).unwrap());
            let has_trace = matcher.traces().unwrap().iter().any(is_held);
            prop_assert!(has_trace || matcher.judge(key.as_bytes()) == Verdict::NotSelected);
        }

        #[test]
        fn prefix_search_agrees_with_trying_each(
            texts in prop::collection::vec("[ab]{1,4}", 1..8),
            key in "[ab]{0,6}",
        ) {
            let selected = Matcher::new(&prefixes(&texts), &[]).judge(key.as_bytes());
            let expected = texts.iter().any(|text| key.starts_with(text));
            prop_assert_eq!(selected == Verdict::Selected, expected);
        }
    }

    #[test]
    fn a_prefix_is_literal_in_the_covering_pattern() {
        let pattern = |texts| Matcher::new(&prefixes(texts), &[]).covering_pattern().unwrap();
        assert_eq!(pattern(&["a*[b]"]), br"a\*\[b\]*");
        assert_eq!(pattern(&["k1:", "k2:x"]), br"k[\1\2]:*");
    }
}
