//! What a job says about itself. `--json` and the API print exactly this.

use std::cmp::Ordering::Equal;
use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::spec::Task;
use crate::control::{Hold, Limit};
use crate::keys::Name;
use crate::sample::{Interval, SampleReport};
use crate::upstream::Endpoint;

pub(super) const EXAMPLES: usize = 5;

pub type JobId = u64;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Running,
    Paused,
    /// Its process died. A sidecar takes its own jobs up again; others need `resume`.
    Interrupted,
    Done,
    /// It reached the end, but some keys could not be changed.
    Incomplete,
    Failed,
    Cancelled,
}

impl State {
    pub fn has_ended(self) -> bool {
        self != Self::Running && !self.can_resume()
    }

    pub fn can_resume(self) -> bool {
        matches!(self, Self::Paused | Self::Interrupted | Self::Failed)
    }
}

impl fmt::Display for State {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stop {
    Pause,
    Cancel,
    /// Stop here, but stay `running` for whichever sidecar comes next.
    Suspend,
}

impl Stop {
    pub(super) fn state(self) -> State {
        match self {
            Self::Pause => State::Paused,
            Self::Cancel => State::Cancelled,
            Self::Suspend => State::Running,
        }
    }
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub id: JobId,
    pub state: State,
    pub task: Option<Task>,
    pub command: String,
    pub upstream: String,
    pub db: u32,
    pub dry_run: bool,
    /// Its keys come from `--keys-from`.
    pub is_from_list: bool,
    #[serde(with = "humantime_serde")]
    pub created: Option<SystemTime>,
    /// Time spent running, holds included.
    pub seconds: f64,
    /// Keys walked. The server filters as it walks, so this comes from the cursor's position.
    pub scanned: u64,
    /// Keys that met the whole selection.
    pub matched: u64,
    /// Keys that the server reported as changed.
    pub changed: u64,
    /// Keys that matched but could not be changed.
    pub refused: u64,
    /// One of them, and why.
    pub first_refusal: Option<String>,
    /// Keys whose change was sent and may have run, but whose reply was lost.
    pub unconfirmed: u64,
    /// Keys that were gone when their turn came.
    pub missing: u64,
    /// Some of those, if they are from a list.
    pub missing_examples: Vec<Name>,
    /// In an expire: keys that matched by name, and were left because they have a TTL.
    pub with_ttl: u64,
    /// Keys that matched by name and that `protect` covers.
    pub protected: u64,
    /// In a restore: keys left as they are because they exist, and keys that have expired since.
    pub existing: u64,
    pub expired: u64,
    /// In a restore: keys that the purge may not have deleted, which replace no live key.
    pub in_doubt: u64,
    pub first_in_doubt: Option<Name>,
    /// Keys that belong in the log, and that it has not taken.
    pub unlogged: u64,
    /// Where a sidecar's proxy could watch.
    pub live_use: Option<crate::usage::LiveUse>,
    /// The standing policy that started it.
    pub policy: Option<PolicyRun>,
    /// The dry run that it carries out.
    pub applies: Option<JobId>,
    pub limit_reached: bool,
    /// From 0 to 1, where it can be told.
    pub progress: Option<f64>,
    /// About how many matching keys it has not come to, where that can be told.
    pub remaining: Option<u64>,
    /// Matches a second, lately.
    pub rate: f64,
    pub eta_seconds: Option<f64>,
    /// Of the first shard that is held.
    pub hold: Option<Hold>,
    /// What keeps its slowest shard from going faster, unless a hold says more.
    pub limited_by: Option<Limit>,
    /// What the operator can do about the hold, or else about that limit.
    pub advice: Option<String>,
    pub shards: Vec<ShardReport>,
    pub examples: Vec<Name>,
    /// In a dry run.
    pub forecast: Option<Forecast>,
    #[serde(flatten)]
    pub sample: Option<SampleReport>,
    /// When nothing matched: some names that are there, why none may have matched, and the other dbs
    /// in which some do, each with its number of keys.
    pub stored_examples: Vec<Name>,
    pub likely_cause: Option<String>,
    pub other_dbs: Vec<(u32, u64)>,
    /// In a dry run: what would keep the real run from doing what it shows.
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
    /// Where it was a guard that paused the job.
    pub paused_because: Option<String>,
    pub error: Option<String>,
}

/// What a dry run expects of the real run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Forecast {
    pub keys: Interval,
    /// Unknown where MEMORY is forbidden, or where the sample met no match.
    pub bytes: Option<Interval>,
    /// A rough figure, from the dry run's own pace.
    pub seconds: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyRun {
    pub name: String,
    #[serde(with = "humantime_serde")]
    pub at: SystemTime,
}

impl Report {
    /// Takes the hold and the limit from the shards. `hold` is one that is no shard's.
    pub(super) fn explain_pace(&mut self, hold: Option<Hold>) {
        self.hold = hold.or_else(|| self.shards.iter().find_map(|shard| shard.hold.clone()));
        let working = self.shards.iter().filter(|shard| shard.limited_by.is_some());
        let slowest = working.min_by(|a, b| a.progress.partial_cmp(&b.progress).unwrap_or(Equal));
        self.limited_by =
            slowest.and_then(|shard| shard.limited_by).filter(|_| self.lasting_hold().is_none());
        let advice = match self.lasting_hold() {
            Some(hold) => hold.advice(),
            None => self.limited_by.map(Limit::advice),
        };
        self.advice = advice.map(Into::into);
    }

    /// It has stopped, and so has neither a rate nor anything that holds it back.
    pub(super) fn stopped_as(&mut self, state: State) {
        self.state = state;
        self.rate = 0.0;
        self.eta_seconds = None;
        for shard in &mut self.shards {
            shard.hold = None;
            shard.limited_by = None;
        }
        self.explain_pace(None);
    }

    /// Its hold, unless that is one of the short rests that are part of running.
    pub fn lasting_hold(&self) -> Option<&Hold> {
        self.hold.as_ref().filter(|hold| !hold.is_brief())
    }

    /// What slows it, unless that is only the server's own speed.
    pub fn notable_limit(&self) -> Option<Limit> {
        self.limited_by.filter(|limit| *limit != Limit::Server)
    }

    /// The advice, if it is about a hold or a limit that is worth a reader's time.
    pub fn notable_advice(&self) -> Option<&str> {
        self.advice
            .as_deref()
            .filter(|_| self.lasting_hold().is_some() || self.notable_limit().is_some())
    }

    /// Keeps the first few keys that were changed, or would be.
    pub(super) fn add_examples<'a>(&mut self, keys: impl Iterator<Item = &'a [u8]>) {
        let wanted = EXAMPLES.saturating_sub(self.examples.len());
        self.examples.extend(keys.take(wanted).map(Name::example));
    }

    pub(super) fn add_missing_examples(&mut self, names: Vec<Name>) {
        for name in names {
            if self.wants_missing_examples() && !self.missing_examples.contains(&name) {
                self.missing_examples.push(name);
            }
        }
    }

    pub(super) fn wants_missing_examples(&self) -> bool {
        self.missing_examples.len() < EXAMPLES
    }

    /// How many keys a running dry run will have matched at its end.
    pub fn expected_matches(&self) -> Option<u64> {
        // Early on the sample knows more, and later the walk does.
        let sampled =
            self.forecast.as_ref().map(|forecast| forecast.keys.estimate.max(self.matched));
        let progress = self.progress.filter(|progress| self.dry_run && *progress > 0.0);
        let walked = progress
            .filter(|progress| *progress > 0.5 || sampled.is_none_or(|keys| keys == self.matched));
        walked.map(|progress| (self.matched as f64 / progress) as u64).or(sampled)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ShardReport {
    pub server: Endpoint,
    pub progress: Option<f64>,
    pub scanned: u64,
    pub matched: u64,
    pub hold: Option<Hold>,
    #[serde(default)]
    pub limited_by: Option<Limit>,
    /// Of clients where there are any, otherwise of the probe.
    pub p99_ms: Option<f64>,
    pub has_clients: bool,
    pub target_ms: f64,
    /// The latest COUNT, and the latest number of keys in one batch.
    pub count: usize,
    pub batch: usize,
}
