//! Dates what a server only counts.
//!
//! INFO says how many replicas have ever attached and how often CONFIG SET was called, but not
//! when. So each job with `--idle-over` notes those counts in the state directory. If a later job
//! finds them the same, nothing of the kind has happened in between.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::disk::Disk;
use crate::upstream::{Endpoint, Info};

const VERSION: u32 = 1;
const REPLICATION: [&str; 8] = [
    "run_id",
    "role",
    "master_replid",
    "master_replid2",
    "connected_slaves",
    "sync_full",
    "sync_partial_ok",
    "cmdstat_config|resetstat",
];
const CONFIGURATION: [&str; 4] =
    ["run_id", "cmdstat_config|set", "cmdstat_config|resetstat", "cmdstat_config"];

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    version: u32,
    replication: Sighting,
    configuration: Sighting,
}

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Sighting {
    values: Vec<Option<String>>,
    /// The server's uptime when they were first seen, which no change of a clock of ours moves.
    since: u64,
}

impl Sighting {
    fn renew(&mut self, fields: &[&str], info: &Info) {
        let values = fields.iter().map(|field| info.text(field).map(String::from)).collect();
        if self.values != values {
            *self = Self { values, since: uptime(info) };
        }
    }
}

fn uptime(info: &Info) -> u64 {
    info.number("uptime_in_seconds").unwrap_or(0)
}

impl History {
    /// What is known of `server`, now that it has said `info`. A note that cannot be read or
    /// written only means that less is known.
    pub fn recall(disk: &dyn Disk, state_dir: &Path, server: &Endpoint, info: &Info) -> Self {
        let name = format!("idle-{:08x}.json", crc32fast::hash(server.to_string().as_bytes()));
        let path = state_dir.join(name);
        let stored = disk.read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let stored = stored.filter(|stored: &Self| stored.version == VERSION).unwrap_or_default();
        let history = stored.clone().renewed(info);
        if history != stored
            && let Ok(bytes) = serde_json::to_vec(&history)
        {
            disk.replace(&path, &bytes).ok();
        }
        history
    }

    pub(super) fn renewed(mut self, info: &Info) -> Self {
        self.version = VERSION;
        self.replication.renew(&REPLICATION, info);
        self.configuration.renew(&CONFIGURATION, info);
        self
    }

    /// For how many seconds it has kept its role and its replicas, at least.
    pub(super) fn same_replication_for(&self, info: &Info) -> u64 {
        uptime(info).saturating_sub(self.replication.since)
    }

    pub(super) fn same_configuration_for(&self, info: &Info) -> u64 {
        uptime(info).saturating_sub(self.configuration.since)
    }
}
