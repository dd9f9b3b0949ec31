//! Groups keys as a person would name them, in bounded memory.
//!
//! Names go into a tree, one word a level. Words that look like ids share a wildcard at once. Words
//! that turn out to be many and rare are folded into one later, keeping any stem that they share.

use std::collections::BTreeMap;

use super::stats::{Observation, Stats};
use super::words::{Word, is_hex, words};
use crate::keys::{Key, push_literal};

const DEEPEST: usize = 8;
const WIDEST: usize = 2048;
const MOST_NODES: usize = 12_000;
/// Fewer rare words than this are names in their own right.
const FEWEST_FOLDED: usize = 6;
/// Words that begin with the same this many letters may share a stem.
const STEM_KEY: usize = 3;
const MOST_GROUPS: usize = 24;
/// A group has at least this part of the keys or of the bytes.
const SMALLEST_SHARE: f64 = 0.002;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Word(Vec<u8>),
    /// Any word that begins with these letters, which may be none.
    Wild(Vec<u8>),
}

type Edge = (Label, Option<u8>);

#[derive(Debug, Default)]
struct Node {
    children: BTreeMap<Edge, Node>,
    /// Of the keys that end here, or that go no deeper.
    own: Stats,
    keys: u64,
    bytes: u64,
    /// What all words of a wildcard begin with.
    stem: Option<Vec<u8>>,
    /// New words go to a wildcard. So a word is always counted in one place, and sums stay exact.
    is_folded: bool,
    is_closed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Tree {
    root: Node,
    nodes: usize,
}

#[derive(Debug)]
pub(super) struct Group {
    /// `None` stands for a wildcard. No pieces at all are the long tail.
    pub pieces: Vec<Option<u8>>,
    pub stats: Stats,
}

/// What makes a part of the tree worth a row.
#[derive(Clone, Copy)]
struct Bar {
    keys: u64,
    bytes: u64,
}

impl Tree {
    pub(super) fn add(&mut self, key: &Observation) {
        let (mut node, bytes) = (&mut self.root, key.memory.unwrap_or(0));
        for word in words(&key.key).take(DEEPEST) {
            if node.is_closed {
                break;
            }
            if node.children.len() >= WIDEST && !node.is_folded {
                node.fold(Bar { keys: 2, bytes: u64::MAX });
            }
            (node.keys, node.bytes) = (node.keys + 1, node.bytes + bytes);
            let edge = node.edge_for(word);
            let is_stemmed = matches!(&edge.0, Label::Wild(letters) if !letters.is_empty());
            self.nodes += usize::from(!node.children.contains_key(&edge));
            node = node.children.entry(edge).or_default();
            if is_stemmed {
                node.narrow_stem(word.text);
            }
        }
        (node.keys, node.bytes) = (node.keys + 1, node.bytes + bytes);
        node.own.add(key);
        if self.nodes > MOST_NODES {
            self.shrink();
        }
    }

    fn shrink(&mut self) {
        let mut bar = Bar { keys: 2, bytes: u64::MAX };
        self.nodes = self.root.size();
        while self.nodes > MOST_NODES / 2 {
            self.root.prune(bar);
            self.nodes = self.root.size();
            bar.keys *= 2;
        }
    }

    /// Groups with the most bytes come first, and the long tail last.
    pub(super) fn into_groups(mut self) -> Vec<Group> {
        let mut share = SMALLEST_SHARE;
        loop {
            let part = |total: u64| (total as f64 * share).ceil() as u64;
            // In a small sample, every single key has a large share of the bytes.
            let bytes =
                part(self.root.bytes).max(10 * self.root.bytes / self.root.keys.max(1)).max(1);
            let bar = Bar { keys: part(self.root.keys).max(2), bytes };
            self.root.settle(bar);
            let mut groups = Vec::new();
            let tail = self.root.collect(&mut Vec::new(), bar, &mut groups);
            if groups.len() <= MOST_GROUPS {
                groups
                    .sort_by_key(|group| std::cmp::Reverse((group.stats.bytes, group.stats.keys)));
                groups.extend((tail.keys > 0).then(|| Group { pieces: Vec::new(), stats: tail }));
                return groups;
            }
            share *= 1.5;
        }
    }
}

fn stem_key(word: &[u8]) -> Vec<u8> {
    let letters = word.iter().take(STEM_KEY).take_while(|byte| byte.is_ascii_alphabetic()).count();
    // A shorter stem, as in `id42`, counts only before what is plainly an id.
    if letters == STEM_KEY || is_hex(&word[letters..]) {
        word[..letters].to_vec()
    } else {
        Vec::new()
    }
}

impl Node {
    fn size(&self) -> usize {
        1 + self.children.values().map(Self::size).sum::<usize>()
    }

    fn clears(&self, bar: Bar) -> bool {
        self.keys >= bar.keys || self.bytes >= bar.bytes
    }

    fn edge_for(&self, word: Word) -> Edge {
        let any = (Label::Wild(Vec::new()), word.separator);
        if word.is_id() {
            return any;
        }
        let named = (Label::Word(word.text.to_vec()), word.separator);
        if !self.is_folded || self.children.contains_key(&named) {
            return named;
        }
        let stemmed = (Label::Wild(stem_key(word.text)), word.separator);
        if self.children.contains_key(&stemmed) { stemmed } else { any }
    }

    fn narrow_stem(&mut self, word: &[u8]) {
        let stem = self.stem.get_or_insert_with(|| word.to_vec());
        stem.truncate(stem.iter().zip(word).take_while(|(a, b)| a == b).count());
    }

    fn absorb(&mut self, other: Self) {
        self.own.merge(&other.own);
        (self.keys, self.bytes) = (self.keys + other.keys, self.bytes + other.bytes);
        self.is_folded |= other.is_folded;
        self.is_closed |= other.is_closed;
        other.stem.iter().for_each(|stem| self.narrow_stem(stem));
        for (edge, child) in other.children {
            self.children.entry(edge).or_default().absorb(child);
        }
    }

    fn absorb_as(&mut self, letters: Vec<u8>, separator: Option<u8>, mut child: Self) {
        child.stem.take_if(|_| letters.is_empty());
        self.children.entry((Label::Wild(letters), separator)).or_default().absorb(child);
    }

    /// Folds the words that do not clear `bar` into wildcards, if they are many.
    fn fold(&mut self, bar: Bar) {
        let is_rare =
            |edge: &Edge, child: &Self| edge.0 != Label::Wild(Vec::new()) && !child.clears(bar);
        if self.children.iter().filter(|(edge, child)| is_rare(edge, child)).count() < FEWEST_FOLDED
        {
            return;
        }
        let rare: Vec<_> =
            self.children.extract_if(.., |edge, child| is_rare(edge, child)).collect();
        for ((label, separator), mut child) in rare {
            let (Label::Word(text) | Label::Wild(text)) = &label;
            let is_known = self.children.contains_key(&(Label::Wild(stem_key(text)), separator));
            if matches!(label, Label::Word(_)) {
                child.narrow_stem(text);
            }
            // Once folded, kin of this word may have gone to the plain wildcard.
            self.absorb_as(
                if is_known || !self.is_folded { stem_key(text) } else { Vec::new() },
                separator,
                child,
            );
        }
        // A stem of a few words is chance.
        let is_chance = |edge: &Edge, child: &mut Self| {
            matches!(&edge.0, Label::Wild(letters) if !letters.is_empty())
                && (!child.clears(bar) || child.keys < 4)
        };
        for ((_, separator), child) in self.children.extract_if(.., is_chance).collect::<Vec<_>>() {
            self.absorb_as(Vec::new(), separator, child);
        }
        self.is_folded = true;
    }

    /// Makes the tree smaller, to save memory.
    fn prune(&mut self, bar: Bar) {
        self.fold(bar);
        for child in self.children.values_mut() {
            if child.clears(bar) || child.children.is_empty() {
                child.prune(bar);
            } else {
                (child.own, child.children, child.is_closed) =
                    (child.total(), BTreeMap::new(), true);
            }
        }
    }

    /// Folds what can be folded, now that all keys are known.
    fn settle(&mut self, bar: Bar) {
        self.fold(bar);
        // Short hex ids that happen to have a letter belong with those that do not.
        let beside_ids = |(label, separator): &Edge, child: &Self| {
            let ids = self.children.get(&(Label::Wild(Vec::new()), *separator));
            matches!(label, Label::Word(text) if is_hex(text))
                && ids.is_some_and(|ids| child.keys * 4 < ids.keys)
        };
        let strays: Vec<Edge> = self
            .children
            .iter()
            .filter(|(edge, child)| beside_ids(edge, child))
            .map(|(edge, _)| edge.clone())
            .collect();
        for edge in strays {
            let child = self.children.remove(&edge).unwrap_or_default();
            self.absorb_as(Vec::new(), edge.1, child);
        }
        self.children.values_mut().for_each(|child| child.settle(bar));
    }

    fn total(&self) -> Stats {
        let mut total = self.own.clone();
        self.children.values().for_each(|child| total.merge(&child.total()));
        total
    }

    /// Adds the groups below this node, and gives the keys that are in none of them.
    fn collect(&self, path: &mut Vec<Option<u8>>, bar: Bar, groups: &mut Vec<Group>) -> Stats {
        let (mut rest, length) = (self.own.clone(), path.len());
        let is_small_root = path.is_empty() && self.children.len() <= MOST_GROUPS / 2;
        for ((label, separator), child) in &self.children {
            if !(child.clears(bar) || child.keys == self.keys || is_small_root) {
                rest.merge(&child.total());
                continue;
            }
            match label {
                Label::Word(text) => path.extend(text.iter().copied().map(Some)),
                Label::Wild(_) => {
                    let stem =
                        child.stem.iter().flatten().take_while(|byte| !byte.is_ascii_digit());
                    path.extend(stem.copied().map(Some).chain([None]));
                }
            }
            path.extend(separator.map(Some));
            let leftover = child.collect(path, bar, groups);
            // With no name after the wildcard, these keys are just more of this node's.
            let adds_no_name =
                path[length..].iter().all(|piece| piece.is_none() || piece == separator)
                    && matches!(label, Label::Wild(_));
            if adds_no_name {
                rest.merge(&leftover);
            } else if leftover.keys > 0 {
                let is_open = separator.is_some();
                groups.push(Group {
                    pieces: path.iter().copied().chain(is_open.then_some(None)).collect(),
                    stats: leftover,
                });
            }
            path.truncate(length);
        }
        rest
    }
}

impl Group {
    /// The text that all of its keys start with, if that is all there is to say.
    pub(super) fn plain_prefix(&self) -> Option<Key> {
        let (None, start) = self.pieces.split_last()? else { return None };
        start.iter().copied().collect()
    }

    pub(super) fn pattern(&self) -> Vec<u8> {
        let mut pattern = Vec::new();
        for piece in &self.pieces {
            match piece {
                Some(byte) => push_literal(&mut pattern, *byte),
                None => pattern.push(b'*'),
            }
        }
        pattern
    }

    /// A name that is in this group, and in no narrower one.
    pub(super) fn specimen(&self) -> Key {
        self.pieces.iter().map(|piece| piece.unwrap_or(0)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each `#` is a number, each `%` some hex digits, each `@` a random word and `$` a UUID.
    fn tree(templates: &[&str], each: usize) -> Tree {
        let (mut tree, mut random) = (Tree::default(), fastrand::Rng::with_seed(5));
        for template in templates.iter().cycle().take(templates.len() * each) {
            let fill = |piece| match piece {
                '#' => random.u32(..1_000_000).to_string(),
                '%' => format!("{:04x}", random.u16(..)),
                '@' => (0..random.usize(5..12)).map(|_| random.alphanumeric()).collect(),
                '$' => UUID_SHAPE
                    .chars()
                    .map(|c| if c == '-' { c } else { random.digit(16) })
                    .collect(),
                literal => literal.to_string(),
            };
            let key = template.chars().map(fill).collect::<String>().into_bytes();
            tree.add(&Observation {
                key,
                key_type: String::new(),
                ttl_seconds: None,
                memory: Some(50),
                length: None,
                usage: None,
            });
            assert!(tree.nodes <= MOST_NODES);
        }
        tree
    }

    const UUID_SHAPE: &str = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";

    fn groups(templates: &[&str], each: usize) -> Vec<(String, u64)> {
        let groups = tree(templates, each).into_groups().into_iter();
        let mut named: Vec<_> = groups
            .map(|group| (String::from_utf8(group.pattern()).unwrap(), group.stats.keys))
            .collect();
        named.sort();
        named
    }

    #[test]
    fn keys_land_in_groups_that_a_person_would_name() {
        let (templates, expected): (Vec<_>, Vec<_>) = [
            ("cache.v2.$", "cache.v2.*"),
            ("dba_#", "dba_*"),
            ("mail:@.@-@", "mail:*"),
            ("order#", "order*"),
            ("system_WX/NO_Userinfo/unionid%", "system_WX/NO_Userinfo/unionid*"),
            ("url_id#", "url_id*"),
            ("user:#:cart", "user:*:cart"),
            ("user:#:profile", "user:*:profile"),
            ("web:@:hits:#-#-#", "web:*:hits:*"),
        ]
        .into_iter()
        .unzip();
        for each in [40, 1200, 20_000] {
            let expected: Vec<_> =
                expected.iter().map(|name| (name.to_string(), each as u64)).collect();
            assert_eq!(groups(&templates, each), expected);
        }
    }

    #[test]
    fn a_lone_key_keeps_its_shape() {
        assert_eq!(
            groups(&["dba_7", "user:123:cart"], 1),
            [("dba_*".into(), 1), ("user:*:cart".into(), 1)]
        );
    }

    #[test]
    fn memory_is_bounded_and_nothing_is_lost_when_every_prefix_differs() {
        let found = groups(&["@:@:@:@", "@/@", "real:#"], 40_000);
        assert_eq!(found, [(String::new(), 80_000), ("real:*".into(), 40_000)]);
    }
}
