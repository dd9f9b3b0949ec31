//! Turns a dry run into the job that it has shown, or says why that can no longer be done.

use std::path::{Path, PathBuf};

use anyhow::anyhow;

use super::error::JobError;
use super::report::{JobId, State};
use super::spec::{CALLER, Spec, Task};
use super::state::{Claim, Record, Store};
use crate::upstream::Deployment;

/// A dry run that may be applied. Nobody else can apply it while this lives.
pub(super) struct DryRun {
    pub record: Record,
    pub claim: Claim,
}

/// The dry run's log is never overwritten, so the job's goes beside it.
pub(super) fn log_beside(log: &Path) -> PathBuf {
    let is_stream = log.metadata().is_ok_and(|found| !found.is_file());
    if is_stream { log.into() } else { log.with_added_extension("applied") }
}

impl DryRun {
    pub(super) fn claim(store: &Store, id: JobId) -> Result<Self, JobError> {
        let refuse = |why: String| Err(JobError::Conflict(why));
        let spec = store.record(id)?.spec;
        if spec.execute || spec.task == Task::Sample {
            return refuse(format!("job {id} is no dry run, so there is nothing to apply"));
        }
        let claim = match store.claim(id) {
            Err(JobError::Claimed(_)) => {
                return refuse(format!("dry run {id} is still running: let it end, or pause it"));
            }
            claim => claim?,
        };
        let record = store.record(id)?;
        if record.report.state == State::Failed {
            return refuse(format!("dry run {id} has failed: mend the cause, and make a new one"));
        }
        if record.report.state == State::Cancelled {
            return refuse(format!("dry run {id} was cancelled: make a new one"));
        }
        if let Some(job) = store.reports().iter().find(|job| job.applies == Some(id)) {
            return refuse(format!(
                "dry run {id} has already been applied, as job {}, which is {}",
                job.id, job.state
            ));
        }
        if spec.select.keys_from.is_some() && !claim.folder.list().exists() {
            return refuse(format!(
                "the key list of dry run {id} is no longer kept: make a new one"
            ));
        }
        Ok(Self { record, claim })
    }

    /// `log` takes the place of the dry run's.
    pub(super) fn spec(&self, log: Option<PathBuf>) -> Spec {
        let spec = &self.record.spec;
        let usual_log = spec.log.as_deref().map(|log| {
            if log == self.claim.folder.callers_log() { CALLER.into() } else { log_beside(log) }
        });
        Spec { execute: true, log: log.or(usual_log), ..spec.clone() }
    }

    /// An address can come to lead elsewhere, as a forwarded port does. A server that has taken
    /// over in a failover still names the history of the one before it.
    pub(super) fn check_server(&self, deployment: &Deployment) -> Result<(), JobError> {
        let id = self.claim.id;
        let began_on = &self.record.access.address;
        let here = &deployment.dialer().access().address;
        if !began_on.is_same_place(here) || began_on.db != here.db {
            let why =
                format!("dry run {id} was made on {began_on}, so it cannot be applied to {here}");
            return Err(JobError::Conflict(why));
        }
        let seen = self.record.servers_seen();
        if seen.is_empty() {
            return Ok(());
        }
        let unusable = |fault| anyhow!("cannot use {here}: {fault}");
        let mut fault = None;
        for primary in deployment.discover().map_err(unusable)?.primaries() {
            match deployment.ask(&primary.endpoint, |it| it.info(&["server", "replication"])) {
                Ok(info) => {
                    let names = ["run_id", "master_replid", "master_replid2"];
                    if names.iter().filter_map(|name| info.text(name)).any(|it| seen.contains(it)) {
                        return Ok(());
                    }
                }
                Err(unasked) => fault = Some(unasked),
            }
        }
        match fault {
            Some(fault) => Err(unusable(fault).into()),
            None => Err(JobError::Conflict(format!(
                "the server at {here} is not the one that dry run {id} saw: it has restarted, or \
                 the address now leads elsewhere. Make a new dry run"
            ))),
        }
    }
}
