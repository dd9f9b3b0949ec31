//! Starts, stops and takes up the jobs of one process.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use futures_lite::future::block_on;
use parking_lot::{Condvar, Mutex};

use super::apply::DryRun;
use super::error::JobError;
use super::host::system_host;
use super::intake::{self, NewJob, Origin};
use super::job::{Job, Phase};
use super::plan::Plan;
use super::report::{JobId, PolicyRun, Report, State, Stop};
use super::rules::Rules;
use super::run::{self, Proxied, STOPS_WITHIN, Start};
use super::spec::Spec;
use super::state::{self, Claim, Record, Runner, Store};
use crate::backup::Reader;
use crate::keys::Selection;
use crate::upstream::{Deployment, Fault};
use crate::usage::Watchlist;

/// They share one budget, so more would only cost threads and connections.
const MOST_RUNNING: usize = 32;
/// For a job's own thread to get a CPU, beyond the time in which it stops.
const STOP_MARGIN: Duration = Duration::from_secs(5);
/// A job that was running at so many crashes may be their cause.
const MOST_CRASHES: u32 = 2;
const CRASHED_TWICE: &str = "the sidecar has died twice while this job ran, so the job is not taken up by itself; resume it to go on, or cancel it";
const POLL: Duration = Duration::from_millis(20);

/// The process that a manager runs in.
pub enum Process {
    /// With its proxy's watchlist.
    Sidecar(Arc<Watchlist>),
    Command,
}

pub enum Request {
    New(Box<Spec>, Option<PolicyRun>),
    Apply { dry_run: JobId, log: Option<PathBuf> },
}

/// Who wants a stored job to go on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Resumer {
    Operator,
    Sidecar,
}

pub struct Manager {
    watchlist: Option<Arc<Watchlist>>,
    store: Store,
    deployment: Arc<Deployment>,
    runner: Runner,
    /// Held while a job joins `jobs`, so that none misses a change.
    rules: Mutex<Rules>,
    /// Jobs that run here, and those whose last state is not on disk.
    jobs: Mutex<BTreeMap<JobId, Held>>,
    run_ended: Condvar,
    is_stopping: AtomicBool,
    /// Jobs that `adopt` need not read again.
    passed_over: Mutex<BTreeSet<JobId>>,
    /// An ended job never changes, so its file is read once.
    ended: Mutex<BTreeMap<JobId, Report>>,
    failures: AtomicU64,
}

struct Held {
    job: Arc<Job>,
    claim: Claim,
    /// Its run is over, and has failed to save its state.
    is_unsaved: bool,
}

impl Manager {
    pub fn new(
        store: Store,
        deployment: Arc<Deployment>,
        process: Process,
        rules: Rules,
    ) -> Arc<Self> {
        let (runner, watchlist) = match process {
            Process::Sidecar(watchlist) => (Runner::Sidecar, Some(watchlist)),
            Process::Command => (Runner::Command, None),
        };
        Arc::new(Self {
            watchlist,
            store,
            deployment,
            runner,
            rules: Mutex::new(rules),
            jobs: Mutex::default(),
            run_ended: Condvar::new(),
            is_stopping: AtomicBool::new(false),
            passed_over: Mutex::default(),
            ended: Mutex::default(),
            failures: AtomicU64::new(0),
        })
    }

    pub fn deployment(&self) -> &Arc<Deployment> {
        &self.deployment
    }

    /// Makes a job and starts it.
    pub fn submit(self: &Arc<Self>, request: Request) -> Result<Report, JobError> {
        let (NewJob { record, restored }, claim) = self.make(request, State::Running)?;
        self.start(record, claim, restored, Resumer::Sidecar)
    }

    /// Makes a job for another process to resume.
    pub fn prepare(&self, request: Request) -> Result<Report, JobError> {
        Ok(self.make(request, State::Paused)?.0.record.report)
    }

    /// The job is on disk, in `state`.
    fn make(&self, request: Request, state: State) -> Result<(NewJob, Claim), JobError> {
        let (mut spec, policy, dry_run) = match request {
            Request::New(spec, policy) => {
                spec.check_paths()?;
                (*spec, policy, None)
            }
            Request::Apply { dry_run, log } => {
                let dry_run = DryRun::claim(&self.store, dry_run)?;
                let spec = dry_run.spec(log);
                // The list is the dry run's own copy, wherever that came from.
                Spec { select: Selection::default(), ..spec.clone() }.check_paths()?;
                (spec, None, Some(dry_run))
            }
        };
        intake::check(&mut spec, self.runner)?;
        spec.check_files()?;
        self.check_room()?;
        spec.add_protection(&self.rules.lock().protect);
        if let Some(dry_run) = &dry_run {
            dry_run.check_server(&self.deployment)?;
        }
        let access = self.deployment.dialer().access().clone();
        // A server that was never reached is more likely a slip than an outage.
        match self.deployment.discover() {
            Ok(_) | Err(Fault::Transient(_) | Fault::TooManyClients(_) | Fault::Replacing(_)) => {}
            Err(fault) => return Err(anyhow!("cannot use {}: {fault}", access.address).into()),
        }
        self.store.prune();
        let claim = self.store.create()?;
        let origin = Origin {
            id: claim.id,
            runner: self.runner,
            access,
            target: self.deployment.tuning().budget.target,
            dry_run: dry_run.as_ref(),
        };
        let made = intake::make(spec, origin, &claim.folder).and_then(|mut job| {
            job.record.report.policy = policy;
            job.record.report.state = state;
            job.record.is_open = state == State::Running;
            job.record.save(&claim.folder).context("cannot save the job's state")?;
            Ok(job)
        });
        match made {
            Ok(job) => Ok((job, claim)),
            Err(error) => {
                claim.remove();
                Err(error)
            }
        }
    }

    fn check_room(&self) -> Result<(), JobError> {
        if self.running().len() >= MOST_RUNNING {
            let why = format!("{MOST_RUNNING} jobs are running, which is the most");
            return Err(JobError::Conflict(why));
        }
        Ok(())
    }

    pub fn resume(self: &Arc<Self>, id: JobId) -> Result<Report, JobError> {
        if let Some(job) = self.job(id).filter(|job| job.phase() == Phase::Running) {
            return Ok(job.report());
        }
        self.check_room()?;
        let claim = match self.take_back(id)? {
            Some(claim) => claim,
            None => self.store.claim(id)?,
        };
        let record = self.store.record(id)?;
        let state = record.report.state;
        if state.has_ended() {
            return Err(JobError::Conflict(format!("job {id} is {state}, and cannot be resumed")));
        }
        claim.folder.forget_request();
        self.take_up(record, claim, Resumer::Operator)
    }

    /// The claim of a job whose run here could not save its end.
    fn take_back(&self, id: JobId) -> Result<Option<Claim>, JobError> {
        let mut jobs = self.jobs.lock();
        let is_closing =
            |jobs: &mut BTreeMap<JobId, Held>| jobs.get(&id).is_some_and(|held| !held.is_unsaved);
        if self.run_ended.wait_while_for(&mut jobs, is_closing, STOPS_WITHIN).timed_out() {
            let why = format!("job {id} has stopped, but still waits for one of its files");
            return Err(JobError::Conflict(why));
        }
        Ok(jobs.remove(&id).map(|held| held.claim))
    }

    /// Takes up the jobs that a sidecar on this upstream left running.
    pub fn adopt(self: &Arc<Self>) {
        for id in self.store.ids() {
            let is_passed_over = self.passed_over.lock().contains(&id);
            if is_passed_over || self.is_stopping.load(Relaxed) || self.store.is_claimed(id) {
                continue;
            }
            if let Err(error) = self.adopt_one(id) {
                tracing::warn!("job {id} is not resumed: {error}");
            }
            let mut passed_over = self.passed_over.lock();
            passed_over.insert(id);
            passed_over.retain(|old| old + 1000 > id);
        }
    }

    fn adopt_one(self: &Arc<Self>, id: JobId) -> Result<(), JobError> {
        let is_orphan = |record: &Record| {
            record.runner == Runner::Sidecar && record.report.state == State::Running
        };
        // Read before and under the lock: the lock alone would get in the way of `resume`.
        if !is_orphan(&self.store.record(id)?) {
            return Ok(());
        }
        let claim = self.store.claim(id)?;
        let mut record = self.store.record(id)?;
        record.crashes += u32::from(record.is_open);
        match claim.folder.requested_stop() {
            _ if !is_orphan(&record) => {}
            // Its last process was asked to stop it, and could not save that.
            Some(stop) => log_state(&self.store.stop_claimed(&claim, stop)?),
            None if record.crashes >= MOST_CRASHES => {
                record.report.paused_because = Some(CRASHED_TWICE.into());
                record.stop_as(State::Paused);
                record.save(&claim.folder).context("cannot save the job")?;
                log_state(&record.report);
            }
            None => drop(self.take_up(record, claim, Resumer::Sidecar)?),
        }
        Ok(())
    }

    fn take_up(
        self: &Arc<Self>,
        mut record: Record,
        claim: Claim,
        resumer: Resumer,
    ) -> Result<Report, JobError> {
        let began_on = &record.access.address;
        let here = &self.deployment.dialer().access().address;
        if !began_on.is_same_place(here) || began_on.db != here.db {
            let id = claim.id;
            let why = format!("job {id} began on {began_on}, so it cannot go on against {here}");
            return Err(JobError::Conflict(why));
        }
        let make_ours = |record: &mut Record| {
            record.runner = self.runner;
            record.report.state = State::Running;
            record.report.error = None;
            record.report.paused_because = None;
            record.is_open = true;
            if resumer == Resumer::Operator {
                record.crashes = 0;
            }
        };
        state::recover(&mut record, &claim.folder, make_ours).map_err(anyhow::Error::from)?;
        self.start(record, claim, None, resumer)
    }

    /// `record` is on disk as it is.
    fn start(
        self: &Arc<Self>,
        record: Record,
        claim: Claim,
        restored: Option<Arc<Reader>>,
        resumer: Resumer,
    ) -> Result<Report, JobError> {
        let id = claim.id;
        let plan = Plan::new(&record.spec)?;
        let host = system_host(self.deployment.clone(), self.runner.largest_value());
        let job = Arc::new(Job::new(record, plan, claim.folder.clone(), host));
        let rules = self.rules.lock();
        impose(&rules, &job);
        if resumer == Resumer::Sidecar {
            pause_if_revoked(&rules, &job);
        }
        self.jobs.lock().insert(id, Held { job: job.clone(), claim, is_unsaved: false });
        drop(rules);
        if self.is_stopping.load(Relaxed) {
            job.ask_to_stop(Stop::Suspend);
        }
        let report = job.report();
        log_state(&report);
        let proxied = self
            .watchlist
            .clone()
            .map(|watchlist| Proxied { watchlist, deployment: self.deployment.clone() });
        let manager = self.clone();
        let thread = std::thread::Builder::new()
            .spawn(move || manager.run(id, &job, Start { restored, proxied }));
        if let Err(error) = thread {
            self.jobs.lock().remove(&id);
            return Err(anyhow!("cannot start a thread for job {id}: {error}").into());
        }
        Ok(report)
    }

    fn run(&self, id: JobId, job: &Arc<Job>, start: Start) {
        if self.runner == Runner::Sidecar {
            give_way_to_the_relay();
        }
        let is_saved = block_on(run::run(job.clone(), start));
        let report = job.recorder.record().report.clone();
        if !is_saved && let Some(stop) = job.asked_stop().filter(|stop| *stop != Stop::Suspend) {
            self.store.request_stop(id, stop).ok();
        }
        log_end(&report);
        if matches!(report.state, State::Failed | State::Incomplete) {
            self.failures.fetch_add(1, Relaxed);
        }
        let mut jobs = self.jobs.lock();
        if is_saved {
            jobs.remove(&id);
        } else if let Some(held) = jobs.get_mut(&id) {
            held.is_unsaved = true;
        }
        job.enter(if is_saved { Phase::Saved } else { Phase::Unsaved });
        self.run_ended.notify_all();
    }

    fn job(&self, id: JobId) -> Option<Arc<Job>> {
        self.jobs.lock().get(&id).map(|held| held.job.clone())
    }

    fn all_jobs(&self) -> Vec<Arc<Job>> {
        self.jobs.lock().values().map(|held| held.job.clone()).collect()
    }

    /// Whether the job stopped running by `deadline`.
    fn await_stop(&self, job: &Job, deadline: Instant) -> bool {
        let mut jobs = self.jobs.lock();
        while job.phase() == Phase::Running && Instant::now() < deadline {
            // A run that cannot close enters its next phase with no word to us.
            self.run_ended.wait_until(&mut jobs, deadline.min(Instant::now() + POLL));
        }
        job.phase() != Phase::Running
    }

    /// Waits up to `patience` for the job to end, and reports on it either way.
    pub fn report(&self, id: JobId, patience: Duration) -> Result<Report, JobError> {
        let Some(job) = self.job(id) else { return self.store.await_report(id, patience) };
        self.await_stop(&job, Instant::now() + patience);
        Ok(job.report())
    }

    pub fn reports(&self) -> Vec<Report> {
        let mut ended = std::mem::take(&mut *self.ended.lock());
        let mut report = |id| ended.remove(&id).or_else(|| self.report(id, Duration::ZERO).ok());
        let reports: Vec<Report> = self.store.ids().into_iter().filter_map(&mut report).collect();
        let is_final = |report: &&Report| report.state.has_ended() && self.job(report.id).is_none();
        let ended = reports.iter().filter(is_final).map(|report| (report.id, report.clone()));
        *self.ended.lock() = ended.collect();
        reports
    }

    /// How many runs here have failed or been incomplete.
    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    /// The jobs that run in this process. Reads no file.
    pub fn running(&self) -> Vec<Report> {
        let reports = self.all_jobs().into_iter().map(|job| job.report());
        reports.filter(|report| report.state == State::Running).collect()
    }

    /// Returns once the job sends nothing more.
    pub fn stop(&self, id: JobId, stop: Stop) -> Result<Report, JobError> {
        if let Some(job) = self.job(id).filter(|job| job.phase() != Phase::Unsaved) {
            job.ask_to_stop(stop);
            if !self.await_stop(&job, Instant::now() + STOPS_WITHIN + STOP_MARGIN) {
                return Err(
                    anyhow!("job {id} sends no more changes, but has not stopped yet").into()
                );
            }
            if job.phase() == Phase::Stopped {
                // In case this process ends first. The disk may be what is stuck.
                let store = self.store.clone();
                std::thread::spawn(move || store.request_stop(id, stop));
            }
            let report = job.report();
            // Its state may have been decided just before it was asked.
            let is_too_late = report.state.can_resume() && stop == Stop::Cancel;
            if !is_too_late || job.phase() != Phase::Saved {
                return Ok(report);
            }
        }
        let report = match self.take_back(id)? {
            Some(claim) => self.store.stop_claimed(&claim, stop)?,
            None => self.store.stop(id, stop)?,
        };
        log_state(&report);
        Ok(report)
    }

    /// They bind the running jobs from their next batch on.
    pub fn set_rules(&self, new: Rules) {
        let mut rules = self.rules.lock();
        let has_new_policies = rules.policies != new.policies;
        *rules = new;
        for job in self.all_jobs() {
            impose(&rules, &job);
            if has_new_policies && job.phase() == Phase::Running {
                pause_if_revoked(&rules, &job);
            }
        }
    }

    /// Checkpoints every job and leaves it for the next sidecar. No more jobs run here.
    pub fn suspend_all(&self) {
        let rules = self.rules.lock();
        self.is_stopping.store(true, Relaxed);
        let jobs = self.all_jobs();
        drop(rules);
        for job in &jobs {
            job.ask_to_stop(Stop::Suspend);
        }
        let deadline = Instant::now() + STOPS_WITHIN + STOP_MARGIN;
        for job in &jobs {
            self.await_stop(job, deadline);
        }
    }
}

fn impose(rules: &Rules, job: &Job) {
    job.protect(&rules.protect);
    job.limit_rate(rules.max_rate);
}

fn pause_if_revoked(rules: &Rules, job: &Job) {
    let mut record = job.recorder.record();
    if let Some(why) = rules.revocation(&record) {
        record.report.paused_because = Some(why);
        job.ask_to_stop(Stop::Pause);
    }
}

/// A job that is still `running` after its run is left for the next sidecar.
fn log_end(report: &Report) {
    if report.state == State::Running {
        let Report { id, changed, .. } = report;
        tracing::info!(job = id, state = "suspended", changed, "job {id} is suspended");
    } else {
        log_state(report);
    }
}

fn log_state(report: &Report) {
    let Report { id, command, matched, changed, .. } = report;
    let state = report.state.to_string();
    match report.error.as_ref().or(report.paused_because.as_ref()) {
        Some(why) => {
            tracing::warn!(job = id, state, command, matched, changed, "job {id} {state}: {why}");
        }
        None => tracing::info!(job = id, state, command, matched, changed, "job {id} is {state}"),
    }
}

/// On a shared core, a client must not wait while a page is parsed. Linux keeps a priority for each
/// thread, which new threads inherit; elsewhere this would slow the whole process.
fn give_way_to_the_relay() {
    #[cfg(target_os = "linux")]
    rustix::process::nice(10).ok();
}
