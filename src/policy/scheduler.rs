//! Starts each policy's job when it is due.
//!
//! A job's own state says which run of which policy it is, and is on disk before the timetable is.
//! So a crash between the two neither skips a run nor repeats one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::definition::Trigger;
use super::timetable::Entry;
use super::{Policies, Policy};
use crate::disk::files;
use crate::jobs::{Manager, PolicyRun, Report, Request, State};
use crate::upstream::{Info, Member};

const VERSION: u32 = 1;
const FILE: &str = "policies.json";
/// Keeps two sidecars apart during a takeover.
const LOCK: &str = "policies.lock";
const AFTER_FAILURE: Duration = Duration::from_secs(10);

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
struct Timetable {
    version: u32,
    policies: BTreeMap<String, Entry>,
}

/// What keeps policies from ever running, for `status`.
pub type Warnings = Arc<Mutex<Vec<String>>>;

pub struct Scheduler {
    state_dir: PathBuf,
    manager: Arc<Manager>,
    /// When each policy last could not start, and when the timetable last could not be used.
    failed: BTreeMap<String, Instant>,
    timetable_failed: Option<Instant>,
    warnings: Warnings,
}

impl Scheduler {
    pub fn new(state_dir: &Path, manager: Arc<Manager>, warnings: Warnings) -> Self {
        Self {
            state_dir: state_dir.into(),
            manager,
            failed: BTreeMap::new(),
            timetable_failed: None,
            warnings,
        }
    }

    /// To be called about once a second.
    pub fn tick(&mut self, policies: &Policies) {
        self.failed.retain(|_, at| at.elapsed() < AFTER_FAILURE);
        if !policies.values().any(watches_memory) {
            self.warnings.lock().clear();
        }
        if !policies.is_empty()
            && self.timetable_failed.is_none_or(|at| at.elapsed() >= AFTER_FAILURE)
            && let Err(error) = self.try_tick(policies)
        {
            warn!("no policy runs: {error:#}");
            self.timetable_failed = Some(Instant::now());
        }
    }

    fn try_tick(&mut self, policies: &Policies) -> Result<()> {
        let Some(_lock) = files::lock(&self.state_dir.join(LOCK))? else { return Ok(()) };
        let path = self.state_dir.join(FILE);
        let stored = read(&path).with_context(|| {
            format!("cannot read {}; remove it to start afresh", path.display())
        })?;
        let fullness = self.fullness(policies);
        let mut timetable = Timetable { version: VERSION, policies: BTreeMap::new() };
        for (name, policy) in policies {
            let now = SystemTime::now();
            let mut entry =
                stored.policies.get(name).cloned().unwrap_or(Entry { last: now, futile: None });
            let fullness = fullness.filter(|_| watches_memory(policy));
            if !self.failed.contains_key(name) && entry.is_due(&policy.trigger, fullness, now) {
                self.start(name, policy, &mut entry, fullness, now);
            }
            timetable.policies.insert(name.clone(), entry);
        }
        if timetable != stored {
            files::replace(&path, &serde_json::to_vec(&timetable)?)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    fn start(
        &mut self,
        name: &str,
        policy: &Policy,
        entry: &mut Entry,
        fullness: Option<f64>,
        now: SystemTime,
    ) {
        let run_of = |report: &Report| {
            report.policy.as_ref().filter(|run| run.name == name).map(|run| (run.at, report.state))
        };
        if self.manager.running().iter().any(|report| run_of(report).is_some()) {
            return;
        }
        let earlier: Vec<_> = self.manager.reports().iter().filter_map(run_of).collect();
        if let Some(&(at, _)) = earlier.last().filter(|(at, _)| *at > entry.last) {
            return entry.ran(fullness, at);
        }
        if earlier
            .iter()
            .any(|(_, state)| matches!(state, State::Running | State::Paused | State::Interrupted))
        {
            return;
        }
        let job = policy.job_at(now);
        let run = PolicyRun { name: name.into(), at: now };
        match self.manager.submit(Request::New(job.into(), Some(run))) {
            Ok(report) => {
                info!("policy {name} started job {}", report.id);
                entry.ran(fullness, now);
            }
            Err(error) => {
                warn!("policy {name} could not start, and will try again: {error}");
                self.failed.insert(name.into(), Instant::now());
            }
        }
    }

    /// Of the fullest primary, if some policy cares and some primary says.
    fn fullness(&self, policies: &Policies) -> Option<f64> {
        policies.values().find(|policy| watches_memory(policy))?;
        let deployment = self.manager.deployment();
        let ask =
            |member: &Member| deployment.ask(&member.endpoint, |it| it.info(&["memory"])).ok();
        let infos: Vec<Info> = deployment.discover().ok()?.primaries().filter_map(ask).collect();
        let fullness = infos.iter().filter_map(Info::fullness).reduce(f64::max);
        let why = match infos.first()?.text("maxmemory") {
            _ if fullness.is_some() => None,
            Some("0") => Some("the server has no maxmemory"),
            _ => Some("INFO does not tell the server's maxmemory"),
        };
        self.warn_of_blind_policies(policies, why);
        fullness
    }

    fn warn_of_blind_policies(&self, policies: &Policies, why: Option<&str>) {
        let names = policies.iter().filter(|(_, policy)| watches_memory(policy));
        let warning = |(name, _)| {
            Some(format!("the policy {name} will never run: it has memory_over, and {}", why?))
        };
        let latest: Vec<String> = names.filter_map(warning).collect();
        let earlier = std::mem::replace(&mut *self.warnings.lock(), latest.clone());
        for new in latest.iter().filter(|warning| !earlier.contains(warning)) {
            warn!("{new}");
        }
    }
}

fn watches_memory(policy: &Policy) -> bool {
    matches!(policy.trigger, Trigger::MemoryOver(_))
}

fn read(path: &Path) -> Result<Timetable> {
    let timetable: Timetable = match std::fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            return Ok(Timetable::default());
        }
        bytes => serde_json::from_slice(&bytes?)?,
    };
    ensure!(timetable.version == VERSION, "it has format version {}", timetable.version);
    Ok(timetable)
}
