//! Which replicas are still worth waiting for.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{Endpoint, Info, ReplicaLink};
use crate::control::Hold;

/// A full sync shows no progress until it ends, so it gets this many times the patience.
const SYNC_PATIENCE: u32 = 12;

/// Each replica as it was last seen, and since when it has been so.
#[derive(Debug, Default)]
pub struct ReplicaWatch(HashMap<Endpoint, (ReplicaLink, Instant)>);

#[derive(Debug, Default)]
pub struct Replicas {
    pub awaited: Vec<ReplicaLink>,
    /// Those that have not moved within the patience.
    pub stuck: Vec<ReplicaLink>,
}

impl ReplicaWatch {
    /// Takes in a primary's `INFO replication`.
    pub fn observe(&mut self, info: &Info, patience: Duration, now: Instant) -> Replicas {
        let mut before = std::mem::take(&mut self.0);
        let mut replicas = Replicas::default();
        for link in info.replicas() {
            let unchanged = before.remove(&link.endpoint).filter(|(seen, _)| *seen == link);
            let since = unchanged.map_or(now, |(_, since)| since);
            self.0.insert(link.endpoint.clone(), (link.clone(), since));
            let patience = if link.is_online { patience } else { patience * SYNC_PATIENCE };
            if now - since < patience {
                replicas.awaited.push(link);
            } else {
                replicas.stuck.push(link);
            }
        }
        replicas
    }
}

impl ReplicaLink {
    /// Whether it has acknowledged the stream up to `offset`.
    pub fn has(&self, offset: u64) -> bool {
        self.is_online && self.offset >= offset
    }

    /// Why a job waits for this replica, while its primary is at offset `head`.
    pub fn hold(&self, head: u64) -> Hold {
        let replica = self.endpoint.to_string();
        if self.is_online {
            Hold::ReplicaLag { replica, bytes: head.saturating_sub(self.offset) }
        } else {
            Hold::ReplicaSyncing { replica }
        }
    }
}
