//! A keyspace with each kind of SCAN that the engine must cope with.

use std::collections::BTreeMap;

use crate::keys::Key;
use crate::upstream::Slots;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stored {
    pub is_hash: bool,
    pub bytes: Vec<u8>,
    pub expires_at: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scan {
    /// Reverse-binary, over a table that grows and shrinks. Redis has about one key a bucket, and
    /// Valkey seven.
    Hashed { keys_per_bucket: usize },
    /// Slot after slot, as in newer clusters.
    BySlot,
    /// In the order of names. The next page begins after the first key from the cursor's on, so it
    /// skips one if that has been deleted, as Kvrocks does.
    Skipping,
    /// Two hashed tables behind one address, with the shard in a high bit of the cursor.
    Sharded,
}

const SHARD_BIT: u64 = 1 << 48;

#[derive(Debug, Clone)]
pub struct Table {
    scan: Scan,
    seed: u64,
    /// By position in the scan.
    keys: BTreeMap<(u64, Key), Stored>,
    /// The table has 2^bits buckets. In a rehash, a scan goes by the smaller of the two tables.
    bits: u32,
    rehashing_to: Option<u32>,
    /// The last key of each page that has been given.
    page_ends: Vec<Key>,
}

impl Table {
    pub fn new(scan: Scan, seed: u64) -> Self {
        Self {
            scan,
            seed,
            keys: BTreeMap::new(),
            bits: 0,
            rehashing_to: None,
            page_ends: Vec::new(),
        }
    }

    /// The same keys in another process, which hashes them differently.
    pub fn reseeded(&self, seed: u64) -> Self {
        let mut table = Self::new(self.scan, seed);
        for (key, stored) in self.iter() {
            table.set(key, Some(stored.clone()));
        }
        table
    }

    fn place(&self, key: &[u8]) -> (u64, Key) {
        let position = match self.scan {
            Scan::Skipping => 0,
            Scan::BySlot => Slots::of_key(key).into(),
            _ => fastrand::Rng::with_seed(self.seed ^ u64::from(crc32fast::hash(key))).u64(..),
        };
        (position, key.into())
    }

    pub fn get(&self, key: &[u8]) -> Option<&Stored> {
        self.keys.get(&self.place(key))
    }

    /// Gives what was there.
    pub fn set(&mut self, key: &[u8], stored: Option<Stored>) -> Option<Stored> {
        let place = self.place(key);
        let before = match stored {
            Some(stored) => self.keys.insert(place, stored),
            None => self.keys.remove(&place),
        };
        self.resize();
        before
    }

    /// Each write ends a rehash or, where the table is too full or too empty, begins one.
    fn resize(&mut self) {
        if let Some(bits) = self.rehashing_to.take() {
            self.bits = bits;
            return;
        }
        let load =
            if let Scan::Hashed { keys_per_bucket } = self.scan { keys_per_bucket } else { 1 };
        let wanted = self.len().div_ceil(load).next_power_of_two().ilog2();
        if wanted > self.bits || wanted + 2 <= self.bits {
            self.rehashing_to = Some(wanted);
        }
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Stored)> {
        self.keys.iter().map(|((_, key), stored)| (key, stored))
    }

    /// The next cursor, and the keys on the way.
    pub fn scan(&mut self, cursor: u64, count: usize) -> (u64, Vec<Key>) {
        match self.scan {
            Scan::Hashed { .. } => self.scan_buckets(cursor, count),
            Scan::BySlot => self.scan_slots(cursor % u64::from(Slots::TOTAL), count),
            Scan::Skipping => self.scan_names(cursor, count),
            Scan::Sharded => {
                let shard = cursor & SHARD_BIT;
                let (next, mut keys) = self.scan_buckets(cursor, count);
                keys.retain(|key| crc32fast::hash(key).is_multiple_of(2) == (shard == 0));
                (if next == 0 { shard ^ SHARD_BIT } else { shard | next }, keys)
            }
        }
    }

    fn between(&self, first: u64, last: u64) -> impl Iterator<Item = &(u64, Key)> {
        let from_first = self.keys.range((first, Key::new())..).map(|(place, _)| place);
        from_first.take_while(move |(position, _)| *position <= last)
    }

    fn scan_buckets(&self, cursor: u64, count: usize) -> (u64, Vec<Key>) {
        let bits = self.bits.min(self.rehashing_to.unwrap_or(self.bits));
        let within_bucket = u64::MAX >> bits;
        let mut first = cursor.reverse_bits() & !within_bucket;
        let mut keys = Vec::new();
        for _ in 0..count * 10 {
            keys.extend(self.between(first, first | within_bucket).map(|(_, key)| key.clone()));
            first = (first | within_bucket).wrapping_add(1);
            if first == 0 || keys.len() >= count {
                break;
            }
        }
        (first.reverse_bits(), keys)
    }

    fn scan_slots(&self, slot: u64, count: usize) -> (u64, Vec<Key>) {
        let mut keys = Vec::new();
        let mut current = slot;
        for (slot, key) in self.between(slot, u64::MAX) {
            if *slot != current && keys.len() >= count {
                return (*slot, keys);
            }
            current = *slot;
            keys.push(key.clone());
        }
        (0, keys)
    }

    fn scan_names(&mut self, cursor: u64, count: usize) -> (u64, Vec<Key>) {
        let last = cursor.checked_sub(1).and_then(|index| self.page_ends.get(index as usize));
        let from_last = self.keys.range((0, last.cloned().unwrap_or_default())..);
        let names = from_last.map(|((_, key), _)| key.clone());
        let keys: Vec<Key> = names.skip(last.is_some().into()).take(count).collect();
        if keys.len() < count {
            return (0, keys);
        }
        self.page_ends.push(keys[count - 1].clone());
        (self.page_ends.len() as u64, keys)
    }
}
