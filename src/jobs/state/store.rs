//! All jobs in a state directory, and who runs them.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};

use super::folder::Folder;
use super::record::Record;
use super::recovery;
use crate::disk::{SystemDisk, files};
use crate::jobs::error::JobError;
use crate::jobs::report::{JobId, Report, State, Stop};

/// Ended jobs past this many are forgotten, oldest first.
const HISTORY: usize = 100;
/// A key list can be large, so only this many dry runs keep theirs for `apply`.
const KEPT_LISTS: usize = 10;
/// A job stops within two seconds, so a process that takes this long is itself stopped.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

/// The right to run a job or change its state. It ends when this is dropped.
pub struct Claim {
    pub id: JobId,
    pub folder: Folder,
    _lock: File,
}

impl Claim {
    pub fn remove(self) {
        self.folder.disk.remove(&self.folder.path);
    }
}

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

    fn folder(&self, id: JobId) -> Folder {
        Folder { disk: Arc::new(SystemDisk), path: self.path(id) }
    }

    /// Where a job keeps the log that its caller takes as a stream.
    pub fn callers_log(&self, id: JobId) -> PathBuf {
        self.folder(id).callers_log()
    }

    /// Oldest first. A folder with no state yet is a job that is still being made.
    pub(in crate::jobs) fn ids(&self) -> Vec<JobId> {
        self.folders().into_iter().filter(|id| self.folder(*id).record().exists()).collect()
    }

    fn folders(&self) -> Vec<JobId> {
        let entries = std::fs::read_dir(&self.root).into_iter().flatten().flatten();
        let mut ids: Vec<JobId> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        ids.sort_unstable();
        ids
    }

    pub(in crate::jobs) fn create(&self) -> Result<Claim, JobError> {
        let create = || {
            files::create_private_dirs(&self.root)?;
            let mut id = self.folders().last().map_or(1, |last| last + 1);
            loop {
                match std::fs::create_dir(self.path(id)) {
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => id += 1,
                    Err(error) => return Err(error),
                    Ok(()) => return files::sync_folder_of(&self.path(id)).map(|()| id),
                }
            }
        };
        self.claim(
            create().with_context(|| format!("cannot make a job in {}", self.root.display()))?,
        )
    }

    pub(in crate::jobs) fn claim(&self, id: JobId) -> Result<Claim, JobError> {
        let folder = self.folder(id);
        match files::lock(&folder.lock()) {
            Ok(Some(lock)) => Ok(Claim { id, folder, _lock: lock }),
            Ok(None) => Err(JobError::Claimed(id)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(JobError::NoSuchJob(id)),
            Err(error) => Err(anyhow!("cannot lock job {id}: {error}").into()),
        }
    }

    pub fn record(&self, id: JobId) -> Result<Record, JobError> {
        Record::load(&self.folder(id))?.ok_or(JobError::NoSuchJob(id))
    }

    pub(in crate::jobs) fn is_claimed(&self, id: JobId) -> bool {
        files::is_locked(&self.folder(id).lock())
    }

    /// A job whose state cannot be read is reported as failed.
    pub fn report(&self, id: JobId) -> Result<Report, JobError> {
        // In this order, a job that ends in between is not taken for interrupted.
        let was_claimed = self.is_claimed(id);
        match self.record(id) {
            Ok(Record { mut report, .. }) if report.state == State::Running && !was_claimed => {
                report.stopped_as(State::Interrupted);
                Ok(report)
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

    /// Leaves word for whichever process has the job, or takes it up next.
    pub(in crate::jobs) fn request_stop(&self, id: JobId, stop: Stop) -> io::Result<()> {
        std::fs::write(self.folder(id).request(), serde_json::to_vec(&stop)?)
    }

    /// Stops a job that runs in another process, or in none.
    pub fn stop(&self, id: JobId, stop: Stop) -> Result<Report, JobError> {
        let deadline = Instant::now() + STOP_TIMEOUT;
        loop {
            match self.claim(id) {
                Err(JobError::Claimed(_)) if Instant::now() < deadline => {
                    self.request_stop(id, stop).context("cannot leave the request")?;
                }
                claim => return self.stop_claimed(&claim?, stop),
            }
        }
    }

    pub(in crate::jobs) fn stop_claimed(
        &self,
        claim: &Claim,
        stop: Stop,
    ) -> Result<Report, JobError> {
        let Claim { id, folder, .. } = claim;
        let mut record = self.record(*id)?;
        let state = record.report.state;
        if state.has_ended() {
            if state != stop.state() {
                return Err(JobError::Conflict(format!("job {id} is already {state}")));
            }
        } else if stop == Stop::Cancel {
            recovery::cancel(&mut record, folder).map_err(anyhow::Error::from)?;
        } else {
            record.report.error = None;
            record.stop_as(stop.state());
            record.save(folder).context("cannot save the job")?;
        }
        folder.forget_request();
        Ok(record.report)
    }

    /// Forgets old jobs, but not those that someone may still want to resume.
    pub(in crate::jobs) fn prune(&self) {
        let folders = self.folders();
        for &id in &folders[..folders.len().saturating_sub(HISTORY)] {
            let is_unfinished = |report: Report| match report.state {
                State::Paused | State::Interrupted => !report.dry_run,
                // A policy's next run takes the place of one that failed.
                State::Failed => report.changed + report.unconfirmed > 0 && report.policy.is_none(),
                _ => false,
            };
            if !self.is_claimed(id) && !self.report(id).is_ok_and(is_unfinished) {
                self.claim(id).map(Claim::remove).ok();
            }
        }
        let has_spare_list = |id: &&JobId| {
            self.folder(**id).list().exists()
                && self.report(**id).is_ok_and(|report| report.state.has_ended())
        };
        for &id in folders.iter().rev().filter(has_spare_list).skip(KEPT_LISTS) {
            self.claim(id).map(|claim| claim.folder.forget_list()).ok();
        }
    }
}
