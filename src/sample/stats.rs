//! Sums over a group of keys, from which every figure in the report follows.

use crate::keys::Key;

/// What the server keeps about how much a key is used.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    IdleSeconds(u64),
    /// The logarithmic counter of an LFU policy.
    Frequency(u64),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Observation {
    pub key: Key,
    pub key_type: String,
    pub ttl_seconds: Option<f64>,
    pub memory: Option<u64>,
    /// Of a string, where it was asked for.
    pub length: Option<u64>,
    pub usage: Option<Usage>,
}

impl Usage {
    pub(super) fn value(self) -> u64 {
        let (Self::IdleSeconds(value) | Self::Frequency(value)) = self;
        value
    }
}

#[cfg(test)]
impl Observation {
    pub(super) fn sized(name: &str, bytes: u64) -> Self {
        let key_type = "string".into();
        Self {
            key: name.into(),
            key_type,
            ttl_seconds: None,
            memory: Some(bytes),
            length: None,
            usage: None,
        }
    }
}

/// The part of a group's sums that comes from giants, and is not scaled up.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) struct Once {
    pub keys: u64,
    pub bytes: u64,
    pub with_ttl: u64,
    pub bytes_without_ttl: u64,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub(super) struct Stats {
    pub keys: u64,
    pub bytes: u64,
    pub once: Once,
    /// These two leave giants out.
    pub bytes_squared: f64,
    pub largest: u64,
    pub with_ttl: u64,
    pub ttl_seconds: f64,
    pub bytes_without_ttl: u64,
    usage_sum: f64,
    /// Counts by value, rounded to five bits, in order. Sparse, because most groups are tiny.
    usage: Vec<(u64, u64)>,
}

impl Stats {
    pub(super) fn add(&mut self, key: &Observation) {
        let bytes = key.memory.unwrap_or(0);
        self.keys += 1;
        self.bytes += bytes;
        self.bytes_squared += (bytes as f64).powi(2);
        self.largest = self.largest.max(bytes);
        match key.ttl_seconds {
            Some(ttl) => {
                (self.with_ttl, self.ttl_seconds) = (self.with_ttl + 1, self.ttl_seconds + ttl)
            }
            None => self.bytes_without_ttl += bytes,
        }
        if let Some(value) = key.usage.map(Usage::value) {
            self.usage_sum += value as f64;
            let dropped = value.max(1).ilog2().saturating_sub(4);
            self.count_usage((value >> dropped << dropped) + (1 << dropped >> 1), 1);
        }
    }

    pub(super) fn add_once(&mut self, key: &Observation) {
        let mut giant = Self::default();
        giant.add(key);
        let Self { keys, bytes, with_ttl, bytes_without_ttl, .. } = giant;
        let once = Once { keys, bytes, with_ttl, bytes_without_ttl };
        self.merge(&Self { once, bytes_squared: 0.0, largest: 0, ..giant });
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.once.keys += other.once.keys;
        self.once.bytes += other.once.bytes;
        self.once.with_ttl += other.once.with_ttl;
        self.once.bytes_without_ttl += other.once.bytes_without_ttl;
        self.keys += other.keys;
        self.bytes += other.bytes;
        self.bytes_squared += other.bytes_squared;
        self.largest = self.largest.max(other.largest);
        self.with_ttl += other.with_ttl;
        self.ttl_seconds += other.ttl_seconds;
        self.bytes_without_ttl += other.bytes_without_ttl;
        self.usage_sum += other.usage_sum;
        other.usage.iter().for_each(|&(value, count)| self.count_usage(value, count));
    }

    fn count_usage(&mut self, value: u64, count: u64) {
        match self.usage.binary_search_by_key(&value, |(value, _)| *value) {
            Ok(index) => self.usage[index].1 += count,
            Err(index) => self.usage.insert(index, (value, count)),
        }
    }

    fn keys_with_usage(&self) -> u64 {
        self.usage.iter().map(|(_, count)| count).sum()
    }

    pub(super) fn mean_usage(&self) -> Option<f64> {
        (!self.usage.is_empty()).then(|| self.usage_sum / self.keys_with_usage() as f64)
    }

    /// Within about 3%.
    pub(super) fn median_usage(&self) -> Option<f64> {
        let (half, mut seen) = (self.keys_with_usage().div_ceil(2), 0);
        let reaches_half = |(_, count): &&(u64, u64)| {
            seen += count;
            seen >= half
        };
        self.usage.iter().find(reaches_half).map(|(value, _)| *value as f64)
    }

    pub(super) fn mean_ttl(&self) -> Option<f64> {
        (self.with_ttl > 0).then(|| self.ttl_seconds / self.with_ttl as f64)
    }

    pub(super) fn share_without_ttl(&self) -> f64 {
        (self.keys - self.with_ttl) as f64 / self.keys.max(1) as f64
    }
}
