//! What a job is asked to do. One definition serves the flags, the API and the state files.

use std::num::{NonZeroU32, NonZeroU64};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::keys::{Glob, Name, Selection};
use crate::sample::SampleOptions;
use crate::units::{Percent, Size, Span};
use crate::usage::UnusedGuard;

const DEFAULT_JITTER: f64 = 0.1;
const DEFAULT_WATCH: Duration = Duration::from_secs(10);
/// DUMP of this much takes a few milliseconds.
const DEFAULT_LARGEST_COPY: u64 = 1_000_000;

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
    /// Watch the server's clients first, and change nothing if they use the keys or cannot all be seen. Later use pauses the job
    #[arg(long)]
    pub if_unused: bool,
    /// How long --if-unused watches before the first change [default: 10s]
    #[arg(long, value_name = "TIME", requires = "if_unused")]
    pub watch_for: Option<Span>,
    /// Let --if-unused go on although some clients cannot be seen. A use that it sees still stops the job
    #[arg(long, requires = "if_unused")]
    pub accept_unseen: bool,
}

impl Limits {
    pub(super) fn unused_guard(&self) -> Option<UnusedGuard> {
        self.if_unused.then(|| UnusedGuard {
            period: self.watch_for.map_or(DEFAULT_WATCH, Span::get),
            accept_unseen: self.accept_unseen,
        })
    }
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

    /// Only a sample and a restore may leave out which keys they are about.
    pub fn complete_and_check(&mut self) -> Result<(), String> {
        let removes = matches!(self.task, Task::Purge | Task::Expire);
        self.select.all |= !removes && !self.select.names_keys();
        self.select.check()?;
        self.sample.iter().try_for_each(SampleOptions::check)?;
        let is_sample = self.task == Task::Sample;
        let refusal = if is_sample
            && (self.execute || self.log.is_some() || self.limits.limit.is_some())
        {
            "a sample changes nothing, so it takes no --execute, --log or --limit; --samples sets its size"
        } else if self.restore.is_some() != (self.task == Task::Restore) {
            "a file to restore goes with the restore task, and only with it"
        } else if self.restore.is_some()
            && (self.select.idle_over.is_some() || self.select.larger_than.is_some())
        {
            "a backup holds no idle times or sizes in memory, so a restore cannot select by them"
        } else if self.backup.is_some() && self.task != Task::Purge {
            "only a purge takes a backup"
        } else if self.limits.if_unused && !removes {
            "--if-unused goes with purge and expire"
        } else if self.limits.accept_unseen && !self.limits.if_unused {
            "--accept-unseen goes with --if-unused"
        } else if self.sample.is_some() && !is_sample {
            "sample options go only with the sample task"
        } else if self.expire.is_some() != (self.task == Task::Expire) {
            "a TTL goes with the expire task, and only with it"
        } else if self.expire.as_ref().is_some_and(|expiry| expiry.ttl.get().as_millis() == 0) {
            "--ttl must be at least 1ms"
        } else if self.limits.max_share.is_some_and(|share| share.fraction() < 0.001) {
            "--max-share must be at least 0.1%"
        } else if self.limits.scan_on == ScanOn::Replica
            && (self.select.keys_from.is_some() || self.restore.is_some())
        {
            "--scan-on replica cannot go with a list or a backup, which need no scan"
        } else {
            return Ok(());
        };
        Err(refusal.into())
    }

    /// The command line that asks for this job, less `slacktide` and `--log`.
    pub fn command(&self) -> String {
        let mut words = vec![self.task.name().to_owned()];
        if let Some(Restore { file, replace }) = &self.restore {
            words.push(path_word(file));
            words.extend(replace.then(|| "--replace".into()));
        }
        words.extend(self.select.flags());
        words.extend(self.backup.as_ref().map(|file| format!("--backup {}", path_word(file))));
        words.extend(self.backup_max_size.map(|size| format!("--backup-max-size {size}")));
        if let Some(Expiry { ttl, jitter, shorten }) = &self.expire {
            words.push(format!("--ttl {ttl}"));
            words.extend(jitter.map(|jitter| format!("--jitter {jitter}")));
            words.extend(shorten.then(|| "--shorten".into()));
        }
        words.extend(self.sample.iter().flat_map(SampleOptions::flags));
        let Limits { limit, max_rate, max_share, scan_on, if_unused, watch_for, accept_unseen } =
            &self.limits;
        words.extend(if_unused.then(|| "--if-unused".into()));
        words.extend(watch_for.map(|time| format!("--watch-for {time}")));
        words.extend(accept_unseen.then(|| "--accept-unseen".into()));
        words.extend(limit.map(|limit| format!("--limit {limit}")));
        words.extend(max_rate.map(|rate| format!("--max-rate {rate}")));
        words.extend(max_share.map(|share| format!("--max-share {share}")));
        words.extend((*scan_on == ScanOn::Replica).then(|| "--scan-on replica".into()));
        words.extend(self.execute.then(|| "--execute".into()));
        words.join(" ")
    }

    /// The files that it reads and writes, but for its key list.
    pub fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        self.log
            .iter_mut()
            .chain(&mut self.backup)
            .chain(self.restore.iter_mut().map(|restore| &mut restore.file))
    }

    pub(super) fn largest_copy(&self) -> u64 {
        self.backup_max_size.map_or(DEFAULT_LARGEST_COPY, |size| size.0)
    }

    pub(super) fn db(&self) -> u32 {
        self.select.db.unwrap_or(0)
    }
}

/// A path as one word for a shell.
pub fn path_word(path: &Path) -> String {
    Name(path.as_os_str().as_bytes().into()).shell_word()
}
