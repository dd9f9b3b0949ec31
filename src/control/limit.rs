//! What keeps a running job from going faster.

use std::fmt;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    /// The server works on jobs for most of its time.
    Server,
    Target,
    MaxRate,
    MaxShare,
    RoundTrip,
    Freeing,
    Replicas,
    Disk,
    /// No slice was ready when the server could have taken one.
    OwnCpu,
}

impl Limit {
    const ALL: [Self; 9] = [
        Self::Server,
        Self::Target,
        Self::MaxRate,
        Self::MaxShare,
        Self::RoundTrip,
        Self::Freeing,
        Self::Replicas,
        Self::Disk,
        Self::OwnCpu,
    ];

    /// What the operator can do about it.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Server => "The server's own speed sets the pace. There is nothing to change.",
            Self::Target => {
                "To go faster, raise the target with `slacktide target` or --target, or run the job \
                 at a quieter hour."
            }
            Self::MaxRate => "To go faster, raise --max-rate, or max_rate in the config.",
            Self::MaxShare => "To go faster, raise --max-share, or max_share in the config.",
            Self::RoundTrip => {
                "To go faster, raise the target so that each batch is larger. If the server is far \
                 away, run slacktide nearer to it."
            }
            Self::Freeing => {
                "If the server has one core, a higher target or a second core lets it free faster."
            }
            Self::Replicas => {
                "Check the replicas and their links. A larger client-output-buffer-limit for \
                 replicas, up to 64mb, lets the job run further ahead."
            }
            Self::Disk => "To go faster, put the backup, the log and --state-dir on a faster disk.",
            Self::OwnCpu => {
                "To go faster, give slacktide more CPU, or run the job with --upstream on a less \
                 busy machine."
            }
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Server => "the server's speed",
            Self::Target => "the latency target",
            Self::MaxRate => "its maximum rate",
            Self::MaxShare => "its maximum share of the server's time",
            Self::RoundTrip => "the round trip to the server",
            Self::Freeing => "the server's freeing of what was deleted",
            Self::Replicas => "the replicas' speed",
            Self::Disk => "syncs of its files to disk",
            Self::OwnCpu => "the CPU that slacktide gets",
        })
    }
}

/// Where the server's time has gone lately.
#[derive(Debug)]
pub(super) struct Timeline {
    seconds: [f64; Limit::ALL.len()],
    current: Limit,
    since: Instant,
}

impl Timeline {
    pub(super) fn new(now: Instant) -> Self {
        Self { seconds: [0.0; _], current: Limit::Server, since: now }
    }

    /// From `now` on, time goes to `limit`.
    pub(super) fn turn_to(&mut self, limit: Limit, now: Instant) {
        self.seconds[self.current as usize] +=
            now.saturating_duration_since(self.since).as_secs_f64();
        self.since = self.since.max(now);
        self.current = limit;
    }

    /// Of the time that slices were in flight, the server was working for `busy`, which goes to
    /// `limit`.
    pub(super) fn note_work(&mut self, busy: Duration, limit: Limit) {
        self.seconds[limit as usize] += busy.as_secs_f64();
        self.seconds[Limit::RoundTrip as usize] -= busy.as_secs_f64();
    }

    pub(super) fn fade(&mut self, kept: f64, now: Instant) {
        // Only its reply tells how much of a slice's time was the round trip.
        if self.current != Limit::RoundTrip {
            self.turn_to(self.current, now);
        }
        self.seconds = self.seconds.map(|seconds| seconds * kept);
    }

    pub(super) fn largest(&self) -> Limit {
        let seconds = |limit: &Limit| self.seconds[*limit as usize];
        Limit::ALL
            .into_iter()
            .rev()
            .max_by(|a, b| seconds(a).total_cmp(&seconds(b)))
            .unwrap_or(self.current)
    }
}
