//! A key list as a set, at eight bytes a key.

use std::hash::{BuildHasher, RandomState};
use std::io::BufReader;
use std::path::Path;

use super::ListReader;
use crate::disk::{Disk, FileReader, Opening};

const MOST_KEYS: usize = 1_000_000;

/// Takes a stranger for a member less than once in 10^13 times.
#[derive(Debug, Clone)]
pub struct KeySet {
    hasher: RandomState,
    sorted: Vec<u64>,
}

impl KeySet {
    pub fn read(disk: &dyn Disk, list: &Path) -> anyhow::Result<Self> {
        let whole = FileReader::whole(disk.open(list, Opening::Read)?)?;
        let mut reader = ListReader::new(BufReader::new(whole));
        let hasher = RandomState::new();
        let mut sorted = Vec::new();
        while let Some(key) = reader.next_key()? {
            anyhow::ensure!(sorted.len() < MOST_KEYS, "the list has over a million keys");
            sorted.push(hasher.hash_one(&key[..]));
        }
        sorted.sort_unstable();
        Ok(Self { hasher, sorted })
    }

    pub(super) fn contains(&self, key: &[u8]) -> bool {
        self.sorted.binary_search(&self.hasher.hash_one(key)).is_ok()
    }
}
