//! Job state on disk: one folder a job, locked by the process that runs it.

mod folder;
mod journal;
mod log;
mod record;

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};

pub(super) use folder::Folder;
pub(super) use journal::Journal;
pub(super) use log::KeyLog;
pub use record::{Record, Runner};

use super::{JobError, JobId, Report, State, Stop};
use crate::files;

/// Ended jobs past this many are forgotten, oldest first.
const HISTORY: usize = 100;
/// Longer than a job can be stuck on a server that does not answer.
pub(super) const STOP_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, Clone)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    pub fn new(state_dir: &Path) -> Self {
        Self { root: state_dir.join("jobs") }
    }

    fn path(&self, id: JobId) -> PathBuf {
        self.root.join(id.to_string())
    }

    /// Oldest first. A folder with no state yet is a job that is still being made.
    pub(super) fn ids(&self) -> Vec<JobId> {
        self.folders()
            .into_iter()
            .filter(|id| self.path(*id).join(folder::STATE).exists())
            .collect()
    }

    fn folders(&self) -> Vec<JobId> {
        let entries = std::fs::read_dir(&self.root).into_iter().flatten().flatten();
        let mut ids: Vec<JobId> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        ids.sort_unstable();
        ids
    }

    pub(super) fn create(&self) -> Result<Folder, JobError> {
        let create = || {
            files::create_private_dirs(&self.root)?;
            let mut id = self.folders().last().map_or(1, |last| last + 1);
            loop {
                match std::fs::create_dir(self.path(id)) {
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => id += 1,
                    outcome => return outcome.map(|()| id),
                }
            }
        };
        self.claim(
            create().with_context(|| format!("cannot make a job in {}", self.root.display()))?,
        )
    }

    pub(super) fn claim(&self, id: JobId) -> Result<Folder, JobError> {
        match Folder::claim(id, self.path(id)) {
            Ok(Some(folder)) => Ok(folder),
            Ok(None) => Err(JobError::Conflict(format!("job {id} is running in another process"))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(JobError::NoSuchJob(id)),
            Err(error) => Err(anyhow!("cannot lock job {id}: {error}").into()),
        }
    }

    pub fn record(&self, id: JobId) -> Result<Record, JobError> {
        let path = self.path(id).join(folder::STATE);
        match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(JobError::NoSuchJob(id)),
            bytes => {
                let record = bytes.map_err(Into::into).and_then(|bytes| Record::decode(&bytes));
                Ok(record.with_context(|| format!("cannot read job state {}", path.display()))?)
            }
        }
    }

    pub(super) fn is_claimed(&self, id: JobId) -> bool {
        files::is_locked(&self.path(id).join(folder::LOCK))
    }

    /// A job whose state cannot be read is reported as failed.
    pub fn report(&self, id: JobId) -> Result<Report, JobError> {
        // In this order, a job that ends in between is not taken for interrupted.
        let was_claimed = self.is_claimed(id);
        match self.record(id) {
            Ok(Record { report, .. }) if report.state == State::Running && !was_claimed => {
                Ok(Report {
                    state: State::Interrupted,
                    hold: None,
                    rate: 0.0,
                    eta_seconds: None,
                    ..report
                })
            }
            Ok(record) => Ok(record.report),
            Err(JobError::Failed(error)) => Ok(Report {
                id,
                state: State::Failed,
                error: Some(format!("{error:#}")),
                ..Report::default()
            }),
            Err(error) => Err(error),
        }
    }

    /// As `report`, but a running job is first given `patience` to end.
    pub fn await_report(&self, id: JobId, patience: Duration) -> Result<Report, JobError> {
        if self.is_claimed(id) {
            std::thread::sleep(patience);
        }
        self.report(id)
    }

    pub fn reports(&self) -> Vec<Report> {
        self.ids().into_iter().filter_map(|id| self.report(id).ok()).collect()
    }

    /// Stops a job that runs in another process, or in none.
    pub fn stop(&self, id: JobId, stop: Stop) -> Result<Report, JobError> {
        let deadline = Instant::now() + STOP_TIMEOUT;
        let folder = loop {
            match self.claim(id) {
                Err(JobError::Conflict(_)) if Instant::now() < deadline => {
                    folder::ask_to_stop(&self.path(id), stop)
                        .context("cannot leave the request")?;
                }
                claimed => break claimed?,
            }
        };
        let mut record = self.record(id)?;
        let state = record.report.state;
        if !state.has_ended() {
            if stop == Stop::Cancel {
                folder.recover_doubts(&mut record.ledger);
                let log = record.spec.log.as_deref().filter(|_| record.ledger.has_loose_ends());
                let log = log.map(KeyLog::reopen).transpose().context("cannot open the log")?;
                record.write_off_doubts(log.as_ref()).context("cannot write the log")?;
            }
            record.report.error = None;
            record.end(stop.state());
            folder.save(&record).context("cannot save the job")?;
        } else if state != stop.state() {
            return Err(JobError::Conflict(format!("job {id} is already {state}")));
        }
        Ok(record.report)
    }

    /// Forgets old jobs, but not those that someone may still want to resume.
    pub(super) fn prune(&self) {
        let folders = self.folders();
        for &id in &folders[..folders.len().saturating_sub(HISTORY)] {
            let is_unfinished = |report: Report| match report.state {
                State::Paused | State::Interrupted => !report.dry_run,
                // A policy's next run takes the place of one that failed.
                State::Failed => report.changed + report.unconfirmed > 0 && report.policy.is_none(),
                _ => false,
            };
            if !self.is_claimed(id) && !self.report(id).is_ok_and(is_unfinished) {
                self.claim(id).map(Folder::remove).ok();
            }
        }
    }
}
