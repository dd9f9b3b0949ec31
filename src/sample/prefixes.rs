//! Proposes patterns that group keys as a person would name them, in bounded memory.
//!
//! Names go into a tree, one word a level. Words that look like ids share a wildcard at once. Words
//! that turn out to be many and rare are folded into one later, keeping any stem that they share.

use std::collections::BTreeMap;

use super::pattern::Pattern;
use super::stats::Observation;
use super::words::{Word, is_hex, words};
use crate::keys::Piece;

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
    own: Members,
    keys: u64,
    bytes: u64,
    /// What all words of a wildcard begin with.
    stem: Option<Vec<u8>>,
    /// New words go to a wildcard. So a word is always counted in one place, and sums stay exact.
    is_folded: bool,
    is_closed: bool,
}

#[derive(Debug, Default)]
struct Tree {
    root: Node,
    nodes: usize,
}

/// Of all keys that have been seen.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Totals {
    keys: u64,
    bytes: u64,
}

#[derive(Debug, Default, Clone, Copy)]
struct Members {
    keys: u64,
    bytes: u64,
    /// The index of one of them.
    any: usize,
}

#[derive(Debug)]
struct Group {
    pieces: Vec<Piece>,
    members: Members,
}

impl Totals {
    pub(super) fn add(&mut self, key: &Observation) {
        self.keys += 1;
        self.bytes += key.memory.unwrap_or(0);
    }
}

impl Members {
    fn merge(&mut self, other: Self) {
        self.keys += other.keys;
        self.bytes += other.bytes;
        self.any = self.any.max(other.any);
    }
}

/// Patterns for the groups among `keys`, those with the most bytes first.
pub(super) fn propose(keys: &[Observation], totals: Totals, names_lone_keys: bool) -> Vec<Pattern> {
    let mut tree = Tree::default();
    for (index, key) in keys.iter().enumerate() {
        tree.add(index, key);
    }
    let pattern = |Group { pieces, members }| match members.keys as usize {
        1 => Pattern::of_name(&keys[members.any].key).filter(|_| names_lone_keys),
        // A few keys that end alike are chance, and would give a very wide pattern.
        ..FEWEST_FOLDED if pieces.first() == Some(&None) => None,
        _ => Pattern::new(pieces),
    };
    tree.into_groups(totals).into_iter().filter_map(pattern).collect()
}

/// What makes a part of the tree worth a row.
#[derive(Clone, Copy)]
struct Bar {
    keys: u64,
    bytes: u64,
}

impl Tree {
    fn add(&mut self, index: usize, key: &Observation) {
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
        node.own.merge(Members { keys: 1, bytes, any: index });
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

    fn into_groups(mut self, totals: Totals) -> Vec<Group> {
        let mut share = SMALLEST_SHARE;
        loop {
            let part = |total: u64| (total as f64 * share).ceil() as u64;
            // In a small sample, every single key has a large share of the bytes.
            let bytes = part(totals.bytes).max(10 * totals.bytes / totals.keys.max(1)).max(1);
            let bar = Bar { keys: part(totals.keys).max(2), bytes };
            self.root.settle(bar);
            let mut groups = Vec::new();
            self.root.collect(&mut Vec::new(), bar, &mut groups);
            if groups.len() <= MOST_GROUPS {
                groups.sort_by_key(|group| {
                    std::cmp::Reverse((group.members.bytes, group.members.keys))
                });
                return groups;
            }
            share *= 1.5;
        }
    }
}

fn stem_key(word: &[u8]) -> Vec<u8> {
    let letters = word
        .iter()
        .take(STEM_KEY)
        .take_while(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii())
        .count();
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
        self.own.merge(other.own);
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

    fn total(&self) -> Members {
        let mut total = self.own;
        for child in self.children.values() {
            total.merge(child.total());
        }
        total
    }

    /// Adds the groups below this node, and gives the keys that are in none of them.
    fn collect(&self, path: &mut Vec<Piece>, bar: Bar, groups: &mut Vec<Group>) -> Members {
        let (mut rest, length) = (self.own, path.len());
        let is_small_root = path.is_empty() && self.children.len() <= MOST_GROUPS / 2;
        for ((label, separator), child) in &self.children {
            if !(child.clears(bar) || child.keys == self.keys || is_small_root) {
                rest.merge(child.total());
                continue;
            }
            match label {
                Label::Word(text) => path.extend(text.iter().copied().map(Some)),
                Label::Wild(_) => {
                    let stem = without_ids(child.stem.as_deref().unwrap_or_default());
                    path.extend(stem.iter().copied().map(Some).chain([None]));
                }
            }
            path.extend(separator.map(Some));
            let leftover = child.collect(path, bar, groups);
            // With no name after the wildcard, these keys are just more of this node's.
            let adds_no_name =
                path[length..].iter().all(|piece| piece.is_none() || piece == separator)
                    && matches!(label, Label::Wild(_));
            if adds_no_name {
                rest.merge(leftover);
            } else if leftover.keys > 0 {
                let is_open = separator.is_some();
                groups.push(Group {
                    pieces: path.iter().copied().chain(is_open.then_some(None)).collect(),
                    members: leftover,
                });
            }
            path.truncate(length);
        }
        rest
    }
}

/// A stem up to its first digit, and not into the middle of a character.
fn without_ids(stem: &[u8]) -> &[u8] {
    let stem = stem.split(u8::is_ascii_digit).next().unwrap_or_default();
    match str::from_utf8(stem) {
        Err(cut) if cut.error_len().is_none() => &stem[..cut.valid_up_to()],
        _ => stem,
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
            let key: String = template.chars().map(fill).collect();
            tree.add(0, &Observation::sized(&key, 50));
            assert!(tree.nodes <= MOST_NODES);
        }
        tree
    }

    const UUID_SHAPE: &str = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";

    fn groups(templates: &[&str], each: usize) -> Vec<(String, u64)> {
        let tree = tree(templates, each);
        let totals = Totals { keys: tree.root.keys, bytes: tree.root.bytes };
        let text = |pieces: Vec<Piece>| pieces.into_iter().map(|it| it.unwrap_or(b'*')).collect();
        let named =
            |group: Group| (String::from_utf8(text(group.pieces)).unwrap(), group.members.keys);
        let mut named: Vec<_> = tree.into_groups(totals).into_iter().map(named).collect();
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
            ("用户#", "用户*"),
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
    fn memory_is_bounded_when_every_prefix_differs() {
        let found = groups(&["@:@:@:@", "@/@", "real:#"], 40_000);
        assert_eq!(found, [("real:*".into(), 40_000)]);
    }
}
