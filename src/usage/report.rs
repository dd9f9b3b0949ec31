//! What a lookout has seen, and what it could not see.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::keys::{Name, printable};
use crate::units::{count, roughly};
use crate::upstream::Endpoint;

/// Unseen clients past this many are only counted.
pub(super) const MOST_NAMED: usize = 10;
/// Clients choose their own names, of any length.
const LONGEST_LABEL: usize = 100;

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct LiveUse {
    /// Commands that named a selected key.
    pub uses: u64,
    /// All commands that were looked at, and for how long.
    pub requests: u64,
    pub seconds: f64,
    pub examples: Vec<Use>,
    /// Open connections whose latency is not measured. Their commands are still looked at.
    pub unmeasured_connections: u64,
    /// Only under `--if-unused`.
    #[serde(default)]
    pub clients: Option<Coverage>,
}

impl fmt::Display for LiveUse {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let times =
            if self.uses == 1 { "once".into() } else { format!("{} times", count(self.uses)) };
        write!(out, "clients used matching keys {times} in {}", roughly(self.seconds))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Use {
    pub key: Name,
    pub command: String,
    pub client: Endpoint,
}

/// How many of the servers' clients `--if-unused` can speak for.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Coverage {
    /// Of the clients at the last census: this proxy's, and others that were silent throughout.
    pub seen: u64,
    /// How many of `seen` are the silent others.
    pub silent: u64,
    /// `seen`, and every client that was unseen at any time, even if it has left.
    pub total: u64,
    /// The first few.
    pub unseen: Vec<UnseenClient>,
    /// Unseen connections that came and went between two lists, so that they have no name.
    pub short_lived: u64,
    /// These may have clients that are not in `total`.
    pub unseen_servers: Vec<UnseenServer>,
    pub accept_unseen: bool,
}

impl Coverage {
    pub fn is_complete(&self) -> bool {
        self.seen == self.total && self.unseen_servers.is_empty()
    }

    /// What was not seen, naming at most `most` servers and as many clients.
    pub fn unseen_lines(&self, most: usize) -> Vec<String> {
        let mut lines: Vec<String> =
            self.unseen_servers.iter().take(most).map(ToString::to_string).collect();
        let more_servers = self.unseen_servers.len().saturating_sub(most) as u64;
        if more_servers > 0 {
            lines.push(counted(more_servers, "more server"));
        }
        lines.extend(self.unseen.iter().take(most).map(ToString::to_string));
        let named = self.unseen.len().min(most) as u64;
        let more_clients = self.total.saturating_sub(self.seen + self.short_lived + named);
        if more_clients > 0 {
            lines.push(counted(more_clients, "more client"));
        }
        if self.short_lived > 0 {
            let connections = counted(self.short_lived, "connection");
            lines.push(format!("{connections} that came and went without this proxy"));
        }
        lines
    }

    /// Adds what another server, or the proxy, has to say.
    pub(super) fn add(&mut self, other: Self) {
        self.seen += other.seen;
        self.silent += other.silent;
        self.total += other.total;
        self.short_lived += other.short_lived;
        self.unseen.extend(other.unseen);
        self.unseen.truncate(MOST_NAMED);
        self.unseen_servers.extend(other.unseen_servers);
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "saw {} of the server's {}", count(self.seen), counted(self.total, "client"))?;
        if self.silent > 0 {
            let proxied = count(self.seen.saturating_sub(self.silent));
            write!(out, " ({proxied} through this proxy, {} silent)", count(self.silent))?;
        }
        if !self.unseen_servers.is_empty() {
            write!(out, ", and there may be more")?;
        }
        Ok(())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UnseenClient {
    /// As in CLIENT LIST. Where the proxy is the witness, the address that connected to the proxy.
    pub addr: String,
    pub name: Option<String>,
    pub last_command: Option<String>,
    pub server: Endpoint,
    pub reason: UnseenReason,
}

impl fmt::Display for UnseenClient {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} (", self.addr)?;
        if let Some(name) = &self.name {
            write!(out, "name {name}, ")?;
        }
        if let Some(command) = &self.last_command {
            write!(out, "last command {}, ", command.to_uppercase())?;
        }
        write!(out, "on {}) {}", self.server, self.reason)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnseenReason {
    Active,
    Blocked,
    Arrived,
    Left,
    Indistinguishable,
    Tracking,
    BlockedBeforeWatch,
    PipelinedBehindBlocking,
    SentBeforeWatch,
    Unframed,
    TooLarge,
    RefusedSelect,
}

impl fmt::Display for UnseenReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Active => "is active without this proxy",
            Self::Blocked => "is blocked on a command that did not come through this proxy",
            Self::Arrived => "connected without this proxy during the watch",
            Self::Left => "was connected without this proxy, and left during the watch",
            Self::Indistinguishable => {
                "may not be this proxy's, since its address has more connections than the proxy made"
            }
            Self::Tracking => "uses client-side caching, so it can read keys without asking",
            Self::BlockedBeforeWatch => "has been blocked on unknown keys since before the watch",
            Self::PipelinedBehindBlocking => {
                "pipelined requests behind a blocking command before the watch"
            }
            Self::SentBeforeWatch => "began a request or a transaction before the watch",
            Self::Unframed => "sent requests that the proxy cannot parse",
            Self::TooLarge => "sent a request too large to look at in full",
            Self::RefusedSelect => "pipelined requests behind a SELECT that failed",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UnseenServer {
    pub server: Endpoint,
    #[serde(flatten)]
    pub gap: ServerGap,
}

impl fmt::Display for UnseenServer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the clients of {}, which {}", self.server, self.gap)
    }
}

/// Why a server's own evidence does not cover the whole watch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "reason", rename_all = "snake_case")]
pub enum ServerGap {
    #[error("cannot be asked ({error})")]
    Unreachable { error: String },
    #[error("does not allow {command}")]
    Forbidden { command: String },
    #[error("leaves too much out of {command}")]
    Incomplete { command: String },
    #[error("restarted during the watch")]
    Restarted,
    #[error("changed its role during the watch")]
    RoleChanged,
    #[error("had its statistics reset during the watch")]
    StatsReset,
    #[error("joined during the watch")]
    Joined,
}

/// Text from a client or a server, made safe to print and store. `None` if there is none.
pub(super) fn label(text: &str) -> Option<String> {
    let short: String = text.chars().take(LONGEST_LABEL).collect();
    (!short.is_empty()).then(|| printable(&short))
}

fn counted(number: u64, noun: &str) -> String {
    let ending = if number == 1 { "" } else { "s" };
    format!("{} {noun}{ending}", count(number))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_stored_before_clients_were_counted_still_loads() {
        let stored =
            r#"{"uses":0,"requests":9,"seconds":1.5,"examples":[],"unmeasured_connections":0}"#;
        assert_eq!(serde_json::from_str::<LiveUse>(stored).unwrap().clients, None);
    }

    #[test]
    fn a_label_is_short_and_printable() {
        assert_eq!(label("a\x1b[2Jb").unwrap(), "a?[2Jb");
        assert_eq!(label(&"é".repeat(1000)).unwrap().chars().count(), LONGEST_LABEL);
    }
}
