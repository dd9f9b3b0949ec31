//! Finds the keys that a list has more than once, with about a bit of memory for each.
//!
//! Hashes are sorted into buckets on disk, and one bucket at a time is searched.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use foldhash::{HashSet, HashSetExt};
use xxhash_rust::xxh3::xxh3_128;

use crate::disk::DiskFile;

/// So a bucket has at most some 100,000 keys, whose hashes take a few megabytes.
const LIST_BYTES_PER_BUCKET: u64 = 1 << 20;
/// With their buffers, these take 50 MB. Past 8 GB of list, the buckets grow instead.
const MOST_BUCKETS: u64 = 8192;
/// A hash of 128 bits, so that no two keys of any list share one, and the key's place.
const ENTRY_BYTES: usize = 16 + 8;
const BUFFER_BYTES: usize = 256 * ENTRY_BYTES;

#[derive(Default, Clone)]
struct Bucket {
    on_disk: Vec<Range<u64>>,
    buffer: Vec<u8>,
}

pub(super) struct RepeatFinder {
    scratch: Arc<dyn DiskFile>,
    scratch_length: u64,
    buckets: Vec<Bucket>,
    keys: u64,
}

/// The places at which a key stands that has stood earlier too.
pub(super) struct Repeats {
    bits: Vec<u64>,
    pub count: u64,
}

impl RepeatFinder {
    pub(super) fn new(scratch: Arc<dyn DiskFile>, list_bytes: u64) -> Self {
        let buckets = (list_bytes / LIST_BYTES_PER_BUCKET).clamp(1, MOST_BUCKETS) as usize;
        Self { scratch, scratch_length: 0, buckets: vec![Bucket::default(); buckets], keys: 0 }
    }

    pub(super) fn keys(&self) -> u64 {
        self.keys
    }

    pub(super) fn add(&mut self, key: &[u8]) -> io::Result<()> {
        let hash = xxh3_128(key);
        let place = hash as usize % self.buckets.len();
        let bucket = &mut self.buckets[place];
        bucket.buffer.put_u128_le(hash);
        bucket.buffer.put_u64_le(self.keys);
        self.keys += 1;
        if bucket.buffer.len() >= BUFFER_BYTES {
            let start = self.scratch_length;
            self.scratch.write_all_at(&bucket.buffer, start)?;
            self.scratch_length += bucket.buffer.len() as u64;
            bucket.on_disk.push(start..self.scratch_length);
            bucket.buffer.clear();
        }
        Ok(())
    }

    pub(super) fn finish(self) -> io::Result<Repeats> {
        let mut repeats = Repeats { bits: vec![0; self.keys.div_ceil(64) as usize], count: 0 };
        let mut seen = HashSet::new();
        for Bucket { on_disk, buffer } in self.buckets {
            seen.clear();
            let stored = on_disk.into_iter().map(|range| self.scratch.read_range(range));
            for entries in stored.chain([Ok(buffer)]) {
                for mut entry in entries?.chunks(ENTRY_BYTES) {
                    if !seen.insert(entry.get_u128_le()) {
                        repeats.insert(entry.get_u64_le());
                    }
                }
            }
        }
        Ok(repeats)
    }
}

impl Repeats {
    fn insert(&mut self, place: u64) {
        self.bits[(place / 64) as usize] |= 1 << (place % 64);
        self.count += 1;
    }

    pub(super) fn contains(&self, place: u64) -> bool {
        self.bits[(place / 64) as usize] & (1 << (place % 64)) != 0
    }
}
