//! A request that has been checked. The engine reads this, and never the request.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use super::error::InvalidRequest;
use super::spec::{Expiry, Limits, Restore, ScanOn, Spec, Task};
use crate::backup::OnDamage;
use crate::keys::Selection;
use crate::sample::SampleOptions;
use crate::usage::UnusedGuard;

const DEFAULT_JITTER: f64 = 0.1;
const DEFAULT_WATCH: Duration = Duration::from_secs(10);
/// DUMP of this much takes a few milliseconds.
const DEFAULT_LARGEST_COPY: u64 = 1_000_000;
const SMALLEST_SHARE: f64 = 0.001;
/// The size of the sample from which a dry run makes its forecast.
const FORECAST_SAMPLES: u64 = 4000;

#[derive(Debug, Clone, PartialEq)]
pub struct Plan {
    pub db: u32,
    pub source: Source,
    pub select: Selection,
    /// Which TTLs a key may have.
    pub ttl: TtlRule,
    pub action: Action,
    /// False for a dry run and for a sample.
    pub makes_changes: bool,
    pub limit: Option<NonZeroU64>,
    pub max_rate: Option<NonZeroU32>,
    pub max_share: Option<f64>,
    pub unused_guard: Option<UnusedGuard>,
    pub log: Option<PathBuf>,
    pub backup: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    Scan(ScanOn),
    /// The job's own copy of `--keys-from`.
    List,
    Backup {
        file: PathBuf,
        on_damage: OnDamage,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TtlRule {
    Any,
    None,
    /// No TTL, or one of over so many milliseconds.
    NoneOrOver(u64),
}

/// Each has its file in `operation`.
#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Unlink,
    CopyThenUnlink { largest_copy: u64 },
    Expire(NewTtl),
    Restore(RestoreRules),
    Sample(SampleOptions),
}

/// From `least` to `least + spread` milliseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NewTtl {
    pub least: u64,
    pub spread: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RestoreRules {
    pub replaces: bool,
    pub may_evict: bool,
}

fn refuse_if(is_wrong: bool, why: &str) -> Result<(), InvalidRequest> {
    if is_wrong { Err(InvalidRequest(why.into())) } else { Ok(()) }
}

impl Plan {
    /// A log or a backup must know of a batch even after a power cut.
    pub fn syncs_each_batch(&self) -> bool {
        self.makes_changes && (self.log.is_some() || self.backup.is_some())
    }

    pub(super) fn new(spec: &Spec) -> Result<Self, InvalidRequest> {
        spec.select.check().map_err(InvalidRequest)?;
        check_belonging(spec)?;
        let action = action(spec)?;
        let Limits { limit, max_rate, max_share, if_unused, watch_for, accept_unseen, .. } =
            spec.limits;
        let max_share = max_share.map(|share| share.fraction());
        refuse_if(
            max_share.is_some_and(|share| share < SMALLEST_SHARE),
            "--max-share must be at least 0.1%",
        )?;
        let period = watch_for.map_or(DEFAULT_WATCH, |period| period.get());
        Ok(Self {
            db: spec.select.db.unwrap_or(0),
            source: source(spec)?,
            select: spec.select.clone(),
            ttl: ttl_rule(spec),
            action,
            makes_changes: spec.execute,
            limit,
            max_rate,
            max_share,
            unused_guard: if_unused.then_some(UnusedGuard { period, accept_unseen }),
            log: spec.log.clone(),
            backup: spec.backup.clone().filter(|_| spec.execute),
        })
    }

    pub(super) fn sample(&self) -> Option<&SampleOptions> {
        match &self.action {
            Action::Sample(options) => Some(options),
            _ => None,
        }
    }

    pub(super) fn scans(&self) -> bool {
        matches!(self.source, Source::Scan(_))
    }

    /// Whether it takes keys away, now or later, from clients who may still want them.
    pub(super) fn removes_keys(&self) -> bool {
        !matches!(self.action, Action::Restore(_) | Action::Sample(_))
    }

    pub(super) fn frees_memory(&self) -> bool {
        matches!(self.action, Action::Unlink | Action::CopyThenUnlink { .. })
    }

    /// Whether `protect` keeps keys out. It keeps them from being changed, not from a count of all.
    pub(super) fn heeds_protection(&self) -> bool {
        self.sample().is_none() || !self.select.is_everything()
    }

    /// The sample that a dry run takes first, if it takes one.
    pub(super) fn forecast_sample(&self) -> Option<Self> {
        let options =
            SampleOptions { samples: FORECAST_SAMPLES.try_into().ok(), ..SampleOptions::default() };
        let is_dry_run = !self.makes_changes && self.sample().is_none();
        (is_dry_run && self.scans()).then(|| Self {
            action: Action::Sample(options),
            limit: None,
            log: None,
            ..self.clone()
        })
    }
}

/// Refuses the options of one task with another.
fn check_belonging(spec: &Spec) -> Result<(), InvalidRequest> {
    let is = |task| spec.task == task;
    refuse_if(
        is(Task::Sample) && (spec.execute || spec.log.is_some() || spec.limits.limit.is_some()),
        "a sample changes nothing, so it takes no --execute, --log or --limit; --samples sets its size",
    )?;
    refuse_if(
        spec.restore.is_some() != is(Task::Restore),
        "a file to restore goes with the restore task, and only with it",
    )?;
    refuse_if(spec.backup.is_some() && !is(Task::Purge), "only a purge takes a backup")?;
    refuse_if(
        spec.limits.if_unused && !is(Task::Purge) && !is(Task::Expire),
        "--if-unused goes with purge and expire",
    )?;
    refuse_if(
        spec.limits.accept_unseen && !spec.limits.if_unused,
        "--accept-unseen goes with --if-unused",
    )?;
    refuse_if(
        spec.sample.is_some() && !is(Task::Sample),
        "sample options go only with the sample task",
    )?;
    refuse_if(
        spec.expire.is_some() != is(Task::Expire),
        "a TTL goes with the expire task, and only with it",
    )
}

fn action(spec: &Spec) -> Result<Action, InvalidRequest> {
    if let Some(expiry) = &spec.expire {
        refuse_if(expiry.ttl.get().as_millis() == 0, "--ttl must be at least 1ms")?;
        Ok(Action::Expire(new_ttl(expiry)))
    } else if let Some(restore) = &spec.restore {
        refuse_if(
            spec.select.idle_over.is_some() || spec.select.larger_than.is_some(),
            "a backup holds no idle times or sizes in memory, so a restore cannot select by them",
        )?;
        let rules = RestoreRules { replaces: restore.replace, may_evict: restore.allow_eviction };
        Ok(Action::Restore(rules))
    } else if spec.task == Task::Sample {
        let options = spec.sample.clone().unwrap_or_default();
        options.check().map_err(InvalidRequest)?;
        Ok(Action::Sample(options))
    } else if spec.backup.is_some() {
        let largest_copy = spec.backup_max_size.map_or(DEFAULT_LARGEST_COPY, |size| size.0);
        Ok(Action::CopyThenUnlink { largest_copy })
    } else {
        Ok(Action::Unlink)
    }
}

fn source(spec: &Spec) -> Result<Source, InvalidRequest> {
    let source = match (&spec.restore, &spec.select.keys_from) {
        (Some(Restore { file, skip_damaged, .. }), _) => {
            let on_damage = if *skip_damaged { OnDamage::Skip } else { OnDamage::Refuse };
            Source::Backup { file: file.clone(), on_damage }
        }
        (None, Some(_)) => Source::List,
        (None, None) => return Ok(Source::Scan(spec.limits.scan_on)),
    };
    refuse_if(
        spec.limits.scan_on == ScanOn::Replica,
        "--scan-on replica cannot go with a list or a backup, which need no scan",
    )?;
    Ok(source)
}

fn new_ttl(expiry: &Expiry) -> NewTtl {
    let millis = |time: Duration| time.as_nanos().div_ceil(1_000_000) as u64;
    let jitter = expiry.jitter.map_or(DEFAULT_JITTER, |jitter| jitter.fraction());
    NewTtl { least: millis(expiry.ttl.get()), spread: millis(expiry.ttl.get().mul_f64(jitter)) }
}

fn ttl_rule(spec: &Spec) -> TtlRule {
    match &spec.expire {
        _ if spec.select.no_ttl => TtlRule::None,
        Some(expiry) if expiry.shorten => {
            let NewTtl { least, spread } = new_ttl(expiry);
            TtlRule::NoneOrOver(least + spread)
        }
        Some(_) => TtlRule::None,
        None => TtlRule::Any,
    }
}
