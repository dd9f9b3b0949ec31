//! What a sample found. Counts and bytes are scaled to the whole keyspace.

use serde::{Deserialize, Serialize};

use super::{Interval, SizeKind};
use crate::keys::Name;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SampleReport {
    /// In the db, over all shards.
    pub keys: u64,
    pub sampled: u64,
    /// Every key was looked at.
    pub exact: bool,
    /// Of the keys that meet the selection. All that follows is about those.
    pub selected_keys: Interval,
    pub selected_bytes: Option<Interval>,
    pub prefixes: Vec<PrefixRow>,
    /// What `by_size` goes by.
    pub size: SizeKind,
    pub by_size: Vec<Band>,
    pub by_type: Vec<Band>,
    pub by_ttl: Vec<Band>,
    pub by_idle: Vec<Band>,
    /// In place of `by_idle`, under an LFU policy.
    pub by_frequency: Vec<Band>,
    pub largest: Vec<LargeKey>,
    pub memory: Option<Memory>,
    pub findings: Vec<Finding>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PrefixRow {
    /// A literal prefix, or a pattern where an id stands inside the name, or a lone key's name, or
    /// `(other)`.
    pub prefix: Name,
    /// The flags that select this row. The long tail has none.
    pub selection: Option<String>,
    /// It is one key, which is counted once and stands for no others.
    #[serde(default)]
    pub is_giant: bool,
    pub keys: Interval,
    pub bytes: Option<Interval>,
    pub no_ttl_share: f64,
    pub no_ttl_bytes: u64,
    pub median_idle_seconds: Option<f64>,
    pub median_frequency: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Band {
    pub label: String,
    /// In bytes, seconds or the LFU counter. `to` is not included.
    pub from: Option<u64>,
    pub to: Option<u64>,
    pub keys: u64,
    pub bytes: Option<u64>,
    pub with_ttl: u64,
    pub mean_ttl_seconds: Option<f64>,
    pub mean_idle_seconds: Option<f64>,
    pub mean_frequency: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LargeKey {
    pub key: Name,
    #[serde(rename = "type")]
    pub key_type: String,
    pub bytes: u64,
    pub ttl_seconds: Option<f64>,
}

/// From INFO, summed over the primaries.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub used: u64,
    /// 0 is no limit.
    pub maxmemory: u64,
    pub policy: String,
    /// Of the fullest primary.
    pub fullness: Option<f64>,
    pub resident: u64,
    pub fragmentation: f64,
    pub dataset: u64,
    /// The part of `dataset` that the estimate of the selected keys accounts for.
    pub accounted_share: Option<f64>,
    /// In a sample of every key: the bytes of `dataset` that the estimate leaves.
    #[serde(default)]
    pub unexplained: Option<u64>,
    pub keys_in_other_dbs: u64,
    /// The fullest of them.
    #[serde(default)]
    pub other_dbs: Vec<OtherDb>,
    #[serde(default)]
    pub shards: Vec<ShardMemory>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OtherDb {
    pub db: u32,
    pub keys: u64,
    /// A rough figure, taken only where much memory is unexplained.
    pub bytes: Option<u64>,
}

impl OtherDb {
    /// Enough to tell the db with the memory from one with a few small keys.
    pub const KEYS_WEIGHED: u64 = 300;
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ShardMemory {
    pub server: String,
    pub keys: u64,
    pub dataset: u64,
    pub resident: u64,
    pub fullness: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub text: String,
    /// What to run next. It changes nothing.
    pub command: String,
}
