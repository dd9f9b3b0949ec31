//! Sets of cluster hash slots.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::units::serde_as_text;

/// Written as in CLUSTER NODES: `0-5460 7000`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Slots(Box<[u64; Self::TOTAL as usize / 64]>);

impl Default for Slots {
    fn default() -> Self {
        Self(Box::new([0; _]))
    }
}

impl Slots {
    pub const TOTAL: u16 = 16_384;

    pub fn all() -> Self {
        Self(Box::new([u64::MAX; _]))
    }

    pub fn of_key(key: &[u8]) -> u16 {
        redis_protocol::redis_keyslot(key)
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    pub fn contains(&self, slot: u16) -> bool {
        self.0[usize::from(slot / 64)] >> (slot % 64) & 1 == 1
    }

    pub fn insert(&mut self, slot: u16) {
        self.0[usize::from(slot / 64)] |= 1 << (slot % 64);
    }

    pub fn remove(&mut self, slot: u16) {
        self.0[usize::from(slot / 64)] &= !(1 << (slot % 64));
    }

    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(&*other.0).for_each(|(word, other)| *word |= other);
    }

    /// The first slot from `from` on that is a member, or that is none.
    fn next(&self, mut from: u16, is_member: bool) -> Option<u16> {
        while from < Self::TOTAL {
            let word = self.0[usize::from(from / 64)];
            let wanted = if is_member { word } else { !word } >> (from % 64);
            if wanted != 0 {
                return Some(from + wanted.trailing_zeros() as u16);
            }
            from = (from / 64 + 1) * 64;
        }
        None
    }

    fn insert_range(&mut self, mut first: u16, last: u16) {
        while first <= last {
            let end = last.min(first | 63);
            self.0[usize::from(first / 64)] |= (u64::MAX >> (63 - (end - first))) << (first % 64);
            first = end + 1;
        }
    }

    #[must_use]
    pub fn without(&self, other: &Self) -> Self {
        Self(Box::new(std::array::from_fn(|index| self.0[index] & !other.0[index])))
    }
}

impl FromStr for Slots {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let slot =
            |text: &str| text.parse().ok().filter(|slot| *slot < Self::TOTAL).ok_or("not a slot");
        let mut slots = Self::default();
        for range in text.split_whitespace() {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            slots.insert_range(slot(first)?, slot(last)?);
        }
        Ok(slots)
    }
}

impl fmt::Display for Slots {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut runs = Vec::new();
        let mut from = 0;
        while let Some(first) = self.next(from, true) {
            from = self.next(first, false).unwrap_or(Self::TOTAL);
            let last = from - 1;
            runs.push(if first == last { first.to_string() } else { format!("{first}-{last}") });
        }
        out.write_str(&runs.join(" "))
    }
}

impl fmt::Debug for Slots {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

serde_as_text!(Slots);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_read_subtract_and_print() {
        let taken: Slots = "1 3-16382".parse().unwrap();
        assert_eq!(Slots::all().without(&taken).to_string(), "0 2 16383");
        assert_eq!(taken.to_string(), "1 3-16382");
        assert!("16384".parse::<Slots>().is_err());
    }
}
