//! The shape of a row's names: bytes, and wildcards where ids stand.

use crate::keys::{Glob, Key, Name, Piece};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Pattern {
    pieces: Vec<Piece>,
    glob: Glob,
}

fn bytes_until_wildcard<'a>(pieces: impl Iterator<Item = &'a Piece>) -> impl Iterator<Item = u8> {
    pieces.map_while(|piece| *piece)
}

impl Pattern {
    /// `None` if no glob can be that long or that empty.
    pub(super) fn new(pieces: Vec<Piece>) -> Option<Self> {
        Some(Self { glob: Glob::of_pieces(&pieces)?, pieces })
    }

    pub(super) fn of_name(key: &[u8]) -> Option<Self> {
        Self::new(key.iter().copied().map(Some).collect())
    }

    pub(super) fn glob(&self) -> &Glob {
        &self.glob
    }

    pub(super) fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// The text that all of its names start with.
    pub(super) fn start(&self) -> Key {
        bytes_until_wildcard(self.pieces.iter()).collect()
    }

    /// That text, if it is all there is to say.
    pub(super) fn plain_prefix(&self) -> Option<Key> {
        Some(self.start()).filter(|start| start.len() + 1 == self.pieces.len())
    }

    pub(super) fn label(&self) -> Name {
        let literal = self.plain_prefix().or_else(|| self.glob.only_name());
        literal.map_or_else(|| self.glob.text().clone(), Name)
    }

    /// A pattern that lies within another has at least as much of each of these.
    pub(super) fn narrowness(&self) -> (usize, usize, bool) {
        let bytes = self.pieces.iter().flatten().count();
        (self.start().len(), bytes, bytes == self.pieces.len())
    }

    /// Whether some name matches both. With a wildcard in each, only their ends can disagree.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        if let Some(name) = self.glob.only_name() {
            return other.glob.matches(&name);
        }
        if let Some(name) = other.glob.only_name() {
            return self.glob.matches(&name);
        }
        let ends =
            |pattern: &Self| bytes_until_wildcard(pattern.pieces.iter().rev()).collect::<Key>();
        let agree = |one: Key, another: Key| one.iter().zip(&another).all(|(a, b)| a == b);
        agree(self.start(), other.start()) && agree(ends(self), ends(other))
    }
}
