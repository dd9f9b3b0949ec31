//! A bounded copy of one request's words.

use serde::{Deserialize, Serialize};

use super::Arguments;

/// Room for a BLPOP or XREAD of a thousand keys.
const MOST_BYTES: usize = 64 << 10;
const MOST_WORDS: usize = 4 << 10;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Words {
    bytes: Vec<u8>,
    /// Where each word ends in `bytes`.
    ends: Vec<u32>,
    is_cut_short: bool,
}

impl Words {
    pub(super) fn starting_with(name: &[u8]) -> Self {
        let mut words = Self::default();
        words.piece(name);
        words.end_argument();
        words
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start as usize..self.ends[index] as usize]
    }

    /// Whether the request had more words than were kept.
    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }
}

impl Arguments for Words {
    fn piece(&mut self, bytes: &[u8]) {
        self.is_cut_short |= self.bytes.len() + bytes.len() > MOST_BYTES;
        if !self.is_cut_short {
            self.bytes.extend_from_slice(bytes);
        }
    }

    fn end_argument(&mut self) {
        self.is_cut_short |= self.ends.len() == MOST_WORDS;
        if !self.is_cut_short {
            self.ends.push(self.bytes.len() as u32);
        }
    }
}
