//! Turns a request into a new job on disk. It reads what the job will read, and makes what it will
//! write, before anything is changed.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, anyhow};

use super::error::{InvalidRequest, JobError};
use super::plan::{Plan, Source};
use super::report::{JobId, Report};
use super::source::import_list;
use super::spec::Spec;
use super::state::{Folder, KeyLog, Record, Runner};
use crate::backup::{Reader, Writer};
use crate::control::Target;
use crate::disk::Opening;
use crate::keys::ListError;
use crate::upstream::Access;

/// Where a job is made.
pub(super) struct Origin {
    pub id: JobId,
    pub runner: Runner,
    pub access: Access,
    pub target: Target,
}

pub(super) struct NewJob {
    /// Not saved yet.
    pub record: Record,
    /// The backup that it restores, already checked.
    pub restored: Option<Arc<Reader>>,
}

pub(super) fn check(spec: &mut Spec, runner: Runner) -> Result<(), InvalidRequest> {
    spec.complete_and_check()?;
    if spec.limits.if_unused && runner != Runner::Sidecar {
        let why = "--if-unused needs a sidecar: with no proxy, no client can be seen";
        return Err(InvalidRequest(why.into()));
    }
    if spec.paths().any(|path| path.is_relative())
        || spec.select.keys_from.iter().any(|path| path.is_relative())
    {
        return Err(InvalidRequest("paths must be absolute".into()));
    }
    Ok(())
}

/// `spec` has passed `check`.
pub(super) fn make(mut spec: Spec, origin: Origin, folder: &Folder) -> Result<NewJob, JobError> {
    let disk = &*folder.disk;
    let plan = Plan::new(&spec)?;
    let list = spec.select.keys_from.as_deref();
    let listed = list.map(|list| copy_list(list, folder)).transpose()?;
    let restored = match &plan.source {
        Source::Backup { file, on_damage } => Some(Arc::new(
            Reader::open(disk, file, *on_damage)
                .with_context(|| format!("cannot read the backup {}", file.display()))?,
        )),
        _ => None,
    };
    let usual_db = restored.as_ref().map_or(origin.access.address.db, |it| it.header().db);
    // A db of 0 that goes without saying stays out of the commands that the job prints.
    spec.select.db = spec.select.db.or(Some(usual_db).filter(|db| *db != 0));
    let db = spec.select.db.unwrap_or(0);
    if let Some(log) = &plan.log {
        create_log(log, folder)?;
    }
    let written = plan.backup.as_ref().map(|path| {
        Writer::create(disk, path, db)
            .with_context(|| format!("cannot make the backup {}", path.display()))
    });

    let report = Report {
        id: origin.id,
        task: Some(spec.task),
        upstream: origin.access.address.to_string(),
        dry_run: !spec.execute,
        is_from_list: spec.select.keys_from.is_some(),
        created: Some(SystemTime::now()),
        ..Report::default()
    };
    let mut record = Record::new(spec, origin.runner, origin.access, origin.target, report);
    record.report.command = record.spec.command().then(&record.server_flags()).to_string();
    record.backup = written.transpose()?;
    record.listed = listed;
    if let Some(reader) = &restored {
        record.backup = Some(reader.header());
        record.backup_length = reader.length();
        record.listed = Some(reader.keys());
    }
    Ok(NewJob { record, restored })
}

fn copy_list(list: &Path, folder: &Folder) -> anyhow::Result<u64> {
    let copy = || {
        let source = folder.disk.open(list, Opening::Read)?;
        import_list(source, &*folder.disk.open(&folder.list(), Opening::New)?)
    };
    copy().map_err(|error| match error {
        ListError::Line { .. } => anyhow!("the key list, {error}"),
        ListError::Io(error) => anyhow!("cannot copy the key list {}: {error}", list.display()),
    })
}

fn create_log(log: &Path, folder: &Folder) -> anyhow::Result<()> {
    KeyLog::create(&*folder.disk, log)
        .with_context(|| format!("cannot use the log {}", log.display()))
}
