//! Starts, stops and takes up the jobs of one process.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, anyhow};
use parking_lot::Mutex;

use super::files::{Files, check_backup};
use super::intake::{self, Made};
use super::interrupt::Interrupt;
use super::job::Job;
use super::store::{Folder, KeyLog, STOP_TIMEOUT};
use super::{JobError, JobId, PolicyRun, Record, Report, Runner, Spec, State, Stop, Store};
use crate::backup::Contents;
use crate::keys::Glob;
use crate::upstream::Deployment;
use crate::usage::Watchlist;

/// They share one budget, so more would only cost threads and connections.
const MOST_RUNNING: usize = 32;

/// What the config imposes on every job.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Rules {
    pub protect: Vec<Glob>,
    pub max_rate: Option<std::num::NonZeroU32>,
}

/// The process that a manager runs in.
pub enum Host {
    /// With its proxy's watchlist.
    Sidecar(Arc<Watchlist>),
    Command,
}

pub struct Manager {
    watchlist: Option<Arc<Watchlist>>,
    store: Store,
    deployment: Arc<Deployment>,
    runner: Runner,
    rules: Mutex<Rules>,
    /// Jobs that run here, and those whose failure could not be saved.
    jobs: Mutex<BTreeMap<JobId, Arc<Job>>>,
    /// Jobs that `adopt` need not look at again.
    passed_over: Mutex<BTreeSet<JobId>>,
    /// An ended job never changes, so its file is read once.
    ended: Mutex<BTreeMap<JobId, Report>>,
    failures: AtomicU64,
}

impl Manager {
    pub fn new(store: Store, deployment: Arc<Deployment>, host: Host, rules: Rules) -> Arc<Self> {
        let (runner, watchlist) = match host {
            Host::Sidecar(watchlist) => (Runner::Sidecar, Some(watchlist)),
            Host::Command => (Runner::Command, None),
        };
        let (rules, jobs, passed_over) = (Mutex::new(rules), Mutex::default(), Mutex::default());
        Arc::new(Self {
            watchlist,
            store,
            deployment,
            runner,
            rules,
            jobs,
            passed_over,
            ended: Mutex::default(),
            failures: AtomicU64::new(0),
        })
    }

    pub fn deployment(&self) -> &Arc<Deployment> {
        &self.deployment
    }

    /// Makes a job and starts it.
    pub fn submit(
        self: &Arc<Self>,
        spec: Spec,
        policy: Option<PolicyRun>,
    ) -> Result<Report, JobError> {
        let Made { mut record, folder, restored } = self.make(spec)?;
        record.report.policy = policy;
        self.start(record, folder, restored)
    }

    /// Makes a job for another process to resume.
    pub fn prepare(&self, spec: Spec) -> Result<Report, JobError> {
        let Made { mut record, folder, .. } = self.make(spec)?;
        record.end(State::Paused);
        folder.save(&record).context("cannot save the job's state")?;
        Ok(record.report)
    }

    fn make(&self, mut spec: Spec) -> Result<Made, JobError> {
        intake::check(&mut spec, self.runner).map_err(JobError::Invalid)?;
        self.check_room()?;
        self.add_protection(&mut spec);
        intake::make(spec, self.runner, &self.deployment, &self.store)
    }

    /// A job keeps every pattern that it has ever run under.
    fn add_protection(&self, spec: &mut Spec) {
        for glob in &self.rules.lock().protect {
            if !spec.protect.contains(glob) {
                spec.protect.push(glob.clone());
            }
        }
    }

    fn check_room(&self) -> Result<(), JobError> {
        if self.running().len() >= MOST_RUNNING {
            return Err(JobError::Conflict(format!(
                "{MOST_RUNNING} jobs are running, which is the most"
            )));
        }
        Ok(())
    }

    pub fn resume(self: &Arc<Self>, id: JobId) -> Result<Report, JobError> {
        if let Some(job) = self.job(id) {
            if !job.await_end(Duration::ZERO) {
                return Ok(job.report());
            }
            job.folder.release();
            self.jobs.lock().remove(&id);
        }
        self.check_room()?;
        let folder = self.store.claim(id)?;
        let record = self.store.record(id)?;
        match record.report.state {
            state if !state.has_ended() => self.take_up(record, folder),
            state => Err(JobError::Conflict(format!("job {id} is {state}, and cannot be resumed"))),
        }
    }

    /// Takes up the jobs that a sidecar on this upstream left running.
    pub fn adopt(self: &Arc<Self>) {
        for id in self.store.ids() {
            if self.passed_over.lock().contains(&id)
                || self.job(id).is_some()
                || self.store.is_claimed(id)
            {
                continue;
            }
            let is_orphan = |record: &Record| {
                record.runner == Runner::Sidecar && record.report.state == State::Running
            };
            // Looked at before and under the lock: the lock alone would get in the way of `resume`.
            let adopted = self.store.record(id).and_then(|record| {
                let folder = is_orphan(&record).then(|| self.store.claim(id)).transpose()?;
                let record = self.store.record(id)?;
                folder
                    .filter(|_| is_orphan(&record))
                    .map(|folder| self.take_up(record, folder))
                    .transpose()
            });
            if let Err(error) = &adopted {
                tracing::warn!("job {id} is not resumed: {error}");
            }
            if !matches!(adopted, Ok(Some(_))) {
                let mut passed_over = self.passed_over.lock();
                passed_over.insert(id);
                passed_over.retain(|old| old + 1000 > id);
            }
        }
    }

    fn take_up(self: &Arc<Self>, mut record: Record, folder: Folder) -> Result<Report, JobError> {
        let (began_on, here) = (&record.access.address, &self.deployment.dialer().access().address);
        if !began_on.is_same_place(here) || began_on.db != here.db {
            let id = folder.id;
            return Err(JobError::Conflict(format!(
                "job {id} began on {began_on}, so it cannot go on against {here}"
            )));
        }
        folder.recover_doubts(&mut record.ledger);
        record.reopen();
        self.add_protection(&mut record.spec);
        (record.runner, record.report.state, record.report.error) =
            (self.runner, State::Running, None);
        let restored = check_backup(&record.spec)?;
        self.start(record, folder, restored)
    }

    fn start(
        self: &Arc<Self>,
        mut record: Record,
        folder: Folder,
        restored: Option<Contents>,
    ) -> Result<Report, JobError> {
        let id = folder.id;
        let files = Files::open(&mut record, &folder, restored)?;
        record.ledger.is_open = true;
        let job = Arc::new(Job::new(
            record,
            folder,
            files,
            self.deployment.clone(),
            self.rules.lock().max_rate,
        ));
        if let Err(Interrupt::Fatal(error)) = job.save() {
            return Err(anyhow!(error).into());
        }
        job.folder.clear_journals();
        self.passed_over.lock().remove(&id);
        self.jobs.lock().insert(id, job.clone());
        let (manager, report) = (self.clone(), job.report());
        std::thread::spawn(move || {
            if manager.runner == Runner::Sidecar {
                give_way_to_the_relay();
            }
            let is_saved = super::run::run(&job, manager.watchlist.as_ref());
            job.files.log.iter().for_each(KeyLog::release);
            if is_saved {
                job.folder.release();
                manager.jobs.lock().retain(|_, other| !Arc::ptr_eq(other, &job));
            }
            if let Some(error) = job.report().error.filter(|_| manager.runner == Runner::Sidecar) {
                tracing::warn!("job {id} failed: {error}");
            }
            manager.failures.fetch_add(
                matches!(job.report().state, State::Failed | State::Incomplete).into(),
                Relaxed,
            );
            job.mark_ended();
        });
        Ok(report)
    }

    fn job(&self, id: JobId) -> Option<Arc<Job>> {
        self.jobs.lock().get(&id).cloned()
    }

    /// Waits up to `patience` for the job to end, and reports on it either way.
    pub fn report(&self, id: JobId, patience: Duration) -> Result<Report, JobError> {
        let Some(job) = self.job(id) else { return self.store.await_report(id, patience) };
        let has_ended = job.await_end(patience);
        // An end that is not yet on disk is not announced.
        let report = job.report();
        Ok(if has_ended { report } else { Report { state: State::Running, ..report } })
    }

    pub fn reports(&self) -> Vec<Report> {
        let mut ended = self.ended.lock();
        let mut report = |id| ended.remove(&id).or_else(|| self.report(id, Duration::ZERO).ok());
        let reports: Vec<Report> = self.store.ids().into_iter().filter_map(&mut report).collect();
        *ended = reports
            .iter()
            .filter(|report| report.state.has_ended())
            .map(|report| (report.id, report.clone()))
            .collect();
        reports
    }

    /// How many runs here have failed or been incomplete.
    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    /// The jobs that run in this process. Reads no file.
    pub fn running(&self) -> Vec<Report> {
        let reports = self.jobs.lock().values().map(|job| job.report()).collect::<Vec<_>>();
        reports.into_iter().filter(|report| report.state == State::Running).collect()
    }

    /// Returns once the job sends nothing more.
    pub fn stop(&self, id: JobId, stop: Stop) -> Result<Report, JobError> {
        if let Some(job) = self.job(id) {
            let was_running = !job.await_end(Duration::ZERO);
            job.ask_to_stop(stop);
            if !job.await_end(STOP_TIMEOUT) {
                return Err(anyhow!("job {id} will stop once the server answers").into());
            }
            if was_running {
                return Ok(job.report());
            }
            job.folder.release();
            self.jobs.lock().remove(&id);
        }
        self.store.stop(id, stop)
    }

    /// Running jobs are suspended, and meet the new rules when they are adopted.
    pub fn set_rules(&self, rules: Rules) {
        if std::mem::replace(&mut *self.rules.lock(), rules.clone()) != rules {
            self.suspend_all();
        }
    }

    /// Checkpoints every job and leaves it for the next `adopt`, here or in another sidecar.
    pub fn suspend_all(&self) {
        let jobs: Vec<Arc<Job>> = self.jobs.lock().values().cloned().collect();
        jobs.iter().for_each(|job| job.ask_to_stop(Stop::Suspend));
        for job in jobs {
            job.await_end(STOP_TIMEOUT);
        }
    }
}

/// On a shared core, a client must not wait while a page is parsed. Linux keeps a priority for each
/// thread, which new threads inherit; elsewhere this would slow the whole process.
fn give_way_to_the_relay() {
    #[cfg(target_os = "linux")]
    rustix::process::nice(10).ok();
}
