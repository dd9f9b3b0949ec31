//! Why maintenance waits.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Limit;
use crate::units;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "reason", rename_all = "snake_case")]
pub enum Hold {
    /// Learning what latency is like without maintenance.
    Baseline,
    /// `--if-unused` is watching the clients before the first change.
    Watching,
    /// Too many requests were late while maintenance ran.
    BackingOff,
    /// Requests are late although maintenance has stopped.
    ClientsSlow {
        p99_ms: f64,
        target_ms: f64,
    },
    ReplicaLag {
        replica: String,
        bytes: u64,
    },
    ReplicaSyncing {
        replica: String,
    },
    LazyFree {
        objects: u64,
    },
    /// The server is giving freed memory back to the system.
    Reclaiming,
    /// Changes wait while the server is helped through the rehashing of a table.
    Rehashing,
    /// A restore would make the server evict other keys.
    MemoryFull {
        maxmemory: u64,
    },
    /// The log is a pipe, and its reader has not taken the last lines.
    LogBehind,
    /// The server has too few connections left under `maxclients`.
    Connections,
    /// A command of ours is unanswered.
    NoAnswer,
    Unreachable {
        error: String,
    },
    /// The cluster or the sentinels are between two stable states.
    Topology {
        detail: String,
    },
    /// The server refuses for now, as with LOADING or READONLY.
    Refused {
        error: String,
    },
}

impl Hold {
    /// As in JSON.
    pub const REASONS: [&str; 16] = [
        "baseline",
        "watching",
        "backing_off",
        "clients_slow",
        "replica_lag",
        "replica_syncing",
        "lazy_free",
        "reclaiming",
        "rehashing",
        "memory_full",
        "log_behind",
        "connections",
        "no_answer",
        "unreachable",
        "topology",
        "refused",
    ];

    pub fn reason(&self) -> String {
        serde_json::to_value(self)
            .ok()
            .and_then(|json| Some(json["reason"].as_str()?.into()))
            .unwrap_or_default()
    }

    pub fn server_changed() -> Self {
        Self::Topology { detail: "the server has changed".into() }
    }

    /// What the operator can do about it, unless it passes by itself or its own words say that.
    pub fn advice(&self) -> Option<&'static str> {
        Some(match self {
            Self::Baseline | Self::Watching | Self::MemoryFull { .. } | Self::Connections => {
                return None;
            }
            Self::BackingOff => Limit::Target.advice(),
            Self::ClientsSlow { .. } => {
                "The job goes on when they recover. If this latency is usual for them, raise the \
                 target with `slacktide target` or --target."
            }
            Self::ReplicaLag { .. } => {
                "The job goes on when it has caught up. If it does not, check that replica and its link."
            }
            Self::ReplicaSyncing { .. } => {
                "The job goes on when the sync has ended. If it never does, look at that replica's log."
            }
            Self::LazyFree { .. } => {
                "The job goes on when the server has freed them. There is nothing to do."
            }
            Self::Reclaiming => {
                "The job goes on within half a minute. With memory_purge = false in the config it \
                 does not wait for this, but clients may."
            }
            Self::Rehashing => {
                "This takes some seconds. With rehash_help = false in the config, the server is left \
                 to do it alone."
            }
            Self::LogBehind => "Read from the pipe, or cancel the job and log to a file.",
            Self::NoAnswer | Self::Unreachable { .. } | Self::Refused { .. } => {
                "The job tries again by itself and loses nothing. Check the server and the way to it."
            }
            Self::Topology { .. } => {
                "The job goes on when the deployment is stable. If that takes long, check its nodes."
            }
        })
    }

    /// Whether it is one of the rests that are part of running.
    pub fn is_brief(&self) -> bool {
        matches!(self, Self::Baseline | Self::BackingOff)
    }

    /// Whether a server that answers SCAN may still be in this state.
    pub fn concerns_writes(&self) -> bool {
        matches!(self, Self::Refused { .. })
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Baseline => write!(out, "measuring the baseline"),
            Self::Watching => write!(out, "watching whether clients use these keys"),
            Self::BackingOff => write!(out, "backing off after late requests"),
            Self::ClientsSlow { p99_ms, target_ms } => write!(
                out,
                "clients are over the target without maintenance (p99 {}, target {})",
                units::latency(*p99_ms),
                units::latency(*target_ms),
            ),
            Self::ReplicaLag { replica, bytes } => {
                write!(out, "replica lag: {replica} is {} behind", units::bytes(*bytes))
            }
            Self::ReplicaSyncing { replica } => write!(out, "replica {replica} is in a full sync"),
            Self::LazyFree { objects } => {
                let objects = units::count(*objects);
                write!(
                    out,
                    "the server is freeing deleted values in the background ({objects} left)"
                )
            }
            Self::Reclaiming => write!(out, "the server is giving freed memory back to the system"),
            Self::Rehashing => write!(out, "helping the server to finish resizing its table"),
            Self::MemoryFull { maxmemory } => write!(
                out,
                "the server is near its maxmemory of {}, and would evict other keys; free memory \
                 or raise maxmemory",
                units::bytes(*maxmemory)
            ),
            Self::LogBehind => write!(out, "the log is a pipe, and nothing is reading it"),
            Self::Connections => write!(
                out,
                "the server has too few connections to spare; end another job, or raise maxclients"
            ),
            Self::NoAnswer => write!(out, "the server is not answering (CLIENT PAUSE, or a stall)"),
            Self::Unreachable { error } => write!(out, "the server is unreachable: {error}"),
            Self::Topology { detail } => out.write_str(detail),
            Self::Refused { error } => write!(out, "the server refuses for now: {error}"),
        }
    }
}
