//! What a job is asked to do. One definition serves the flags, the API and the state files.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::keys::{CommandLine, Glob, Selection};
use crate::sample::SampleOptions;
use crate::units::{Percent, Size, Span};

/// In place of a path: the stdin or the stdout of whoever has asked for the job.
pub const CALLER: &str = "-";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    Purge,
    Expire,
    Sample,
    Restore,
}

impl Task {
    pub fn name(self) -> &'static str {
        match self {
            Self::Purge => "purge",
            Self::Expire => "expire",
            Self::Sample => "sample",
            Self::Restore => "restore",
        }
    }

    pub fn past_tense(self) -> &'static str {
        match self {
            Self::Purge => "deleted",
            Self::Expire => "given a TTL",
            Self::Sample => "sampled",
            Self::Restore => "restored",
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
    /// Watch the server's clients first, and change nothing if they use the keys or cannot all be seen. Later use pauses the job
    #[arg(long)]
    pub if_unused: bool,
    /// How long --if-unused watches before the first change [default: 10s]
    #[arg(long, value_name = "TIME")]
    pub watch_for: Option<Span>,
    /// Let --if-unused go on although some clients cannot be seen. A use that it sees still stops the job
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub accept_unseen: bool,
}

#[derive(Debug, Clone, PartialEq, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(deny_unknown_fields)]
pub struct Restore {
    /// A file that `purge --backup` wrote
    pub file: PathBuf,
    /// Overwrite keys that exist
    #[arg(long)]
    #[serde(default)]
    pub replace: bool,
    /// Restore what can be read of a file that is damaged
    #[arg(long)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skip_damaged: bool,
    /// Go on even if the server has to evict other keys to make room
    #[arg(long)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_eviction: bool,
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
    pub sample: Option<SampleOptions>,
    pub restore: Option<Restore>,
    pub backup: Option<PathBuf>,
    pub backup_max_size: Option<Size>,
    pub log: Option<PathBuf>,
    /// Patterns that this job may not touch, beside those of the config.
    #[serde(default)]
    pub protect: Vec<Glob>,
}

impl Spec {
    pub fn new(task: Task, select: Selection, limits: Limits) -> Self {
        Self {
            task,
            execute: false,
            select,
            limits,
            expire: None,
            sample: None,
            restore: None,
            backup: None,
            backup_max_size: None,
            log: None,
            protect: Vec::new(),
        }
    }

    /// Gives whether any of `globs` is new to it.
    pub(super) fn add_protection(&mut self, globs: &[Glob]) -> bool {
        let before = self.protect.len();
        for glob in globs {
            if !self.protect.contains(glob) {
                self.protect.push(glob.clone());
            }
        }
        self.protect.len() > before
    }

    /// The command line that asks for this job, less `slacktide` and the server.
    pub fn command(&self) -> CommandLine {
        // `protect` has no flag: it comes from the config.
        let Self {
            task,
            execute,
            select,
            limits,
            expire,
            sample,
            restore,
            backup,
            backup_max_size,
            log,
            protect: _,
        } = self;
        CommandLine::default()
            .word(task.name())
            .then(&restore.as_ref().map(Restore::flags).unwrap_or_default())
            .then(&select.flags())
            .path("backup", backup.as_deref())
            .option("backup-max-size", *backup_max_size)
            .then(&expire.as_ref().map(Expiry::flags).unwrap_or_default())
            .then(&sample.as_ref().map(SampleOptions::flags).unwrap_or_default())
            .then(&limits.flags())
            .path("log", log.as_deref())
            .switch("execute", *execute)
    }

    /// The files that it reads and writes, but for its key list.
    pub fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        self.log
            .iter_mut()
            .chain(&mut self.backup)
            .chain(self.restore.iter_mut().map(|restore| &mut restore.file))
    }
}

impl Expiry {
    fn flags(&self) -> CommandLine {
        let Self { ttl, jitter, shorten } = *self;
        CommandLine::default()
            .option("ttl", Some(ttl))
            .option("jitter", jitter)
            .switch("shorten", shorten)
    }
}

impl Limits {
    fn flags(&self) -> CommandLine {
        let Self { limit, max_rate, max_share, scan_on, if_unused, watch_for, accept_unseen } =
            *self;
        CommandLine::default()
            .switch("if-unused", if_unused)
            .option("watch-for", watch_for)
            .switch("accept-unseen", accept_unseen)
            .option("limit", limit)
            .option("max-rate", max_rate)
            .option("max-share", max_share)
            .option("scan-on", (scan_on == ScanOn::Replica).then_some("replica"))
    }
}

impl Restore {
    fn flags(&self) -> CommandLine {
        let Self { file, replace, skip_damaged, allow_eviction } = self;
        CommandLine::default()
            .file(file)
            .switch("replace", *replace)
            .switch("skip-damaged", *skip_damaged)
            .switch("allow-eviction", *allow_eviction)
    }
}
