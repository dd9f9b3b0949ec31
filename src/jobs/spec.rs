//! What a job is asked to do. One definition serves the flags, the API and the state files.

use std::num::{NonZeroU32, NonZeroU64};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::keys::{Glob, Name, Selection};
use crate::units::{Percent, Span};

const DEFAULT_JITTER: f64 = 0.1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    Purge,
    Expire,
}

impl Task {
    pub fn name(self) -> &'static str {
        match self {
            Self::Purge => "purge",
            Self::Expire => "expire",
        }
    }

    pub fn past_tense(self) -> &'static str {
        match self {
            Self::Purge => "deleted",
            Self::Expire => "given a TTL",
        }
    }
}

#[derive(Debug, Clone, PartialEq, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "TTL")]
#[serde(deny_unknown_fields)]
pub struct Expiry {
    /// The TTL to give, such as 7d
    #[arg(long, value_name = "TIME")]
    pub ttl: Span,
    /// Make each TTL longer by up to this much, so that keys do not expire at once [default: 10%]
    #[arg(long, value_name = "PERCENT")]
    pub jitter: Option<Percent>,
    /// Also shorten TTLs that are longer
    #[arg(long)]
    #[serde(default)]
    pub shorten: bool,
}

impl Expiry {
    pub(super) fn spread(&self) -> Duration {
        self.ttl.get().mul_f64(self.jitter.map_or(DEFAULT_JITTER, Percent::fraction))
    }
}

#[derive(Debug, Default, Clone, PartialEq, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Limits")]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Change at most this many keys
    #[arg(long, value_name = "N")]
    pub limit: Option<NonZeroU64>,
    /// Change at most this many keys a second
    #[arg(long, value_name = "KEYS_PER_S")]
    pub max_rate: Option<NonZeroU32>,
    /// Take at most this much of each server's time, such as 50%
    #[arg(long, value_name = "PERCENT")]
    pub max_share: Option<Percent>,
    /// Which server to walk. Changes and their conditions always go to the primary
    #[arg(long, value_name = "ROLE", default_value = "primary")]
    pub scan_on: ScanOn,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ScanOn {
    #[default]
    Primary,
    Replica,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    pub task: Task,
    #[serde(default)]
    pub execute: bool,
    #[serde(default)]
    pub select: Selection,
    #[serde(default)]
    pub limits: Limits,
    pub expire: Option<Expiry>,
    pub log: Option<PathBuf>,
    /// Patterns that this job may not touch, beside those of the config.
    #[serde(default)]
    pub protect: Vec<Glob>,
}

impl Spec {
    pub fn new(task: Task, select: Selection, limits: Limits) -> Self {
        Self { task, execute: false, select, limits, expire: None, log: None, protect: Vec::new() }
    }

    pub fn check(&self) -> Result<(), String> {
        self.select.check()?;
        let refusal = if self.expire.is_some() != (self.task == Task::Expire) {
            "a TTL goes with the expire task, and only with it"
        } else if self.expire.as_ref().is_some_and(|expiry| expiry.ttl.get().as_millis() == 0) {
            "--ttl must be at least 1ms"
        } else if self.limits.max_share.is_some_and(|share| share.fraction() < 0.001) {
            "--max-share must be at least 0.1%"
        } else if self.limits.scan_on == ScanOn::Replica && self.select.keys_from.is_some() {
            "--scan-on replica cannot go with a list of keys, which needs no scan"
        } else {
            return Ok(());
        };
        Err(refusal.into())
    }

    /// The command line that asks for this job, less `slacktide` and `--log`.
    pub fn command(&self) -> String {
        let mut words = vec![self.task.name().to_owned()];
        words.extend(self.select.flags());
        if let Some(Expiry { ttl, jitter, shorten }) = &self.expire {
            words.push(format!("--ttl {ttl}"));
            words.extend(jitter.map(|jitter| format!("--jitter {jitter}")));
            words.extend(shorten.then(|| "--shorten".into()));
        }
        let Limits { limit, max_rate, max_share, scan_on } = &self.limits;
        words.extend(limit.map(|limit| format!("--limit {limit}")));
        words.extend(max_rate.map(|rate| format!("--max-rate {rate}")));
        words.extend(max_share.map(|share| format!("--max-share {share}")));
        words.extend((*scan_on == ScanOn::Replica).then(|| "--scan-on replica".into()));
        words.extend(self.execute.then(|| "--execute".into()));
        words.join(" ")
    }

    pub(super) fn db(&self) -> u32 {
        self.select.db.unwrap_or(0)
    }
}

/// A path as one word for a shell.
pub fn path_word(path: &Path) -> String {
    Name(path.as_os_str().as_bytes().into()).shell_word()
}
