//! Turns a request into a new job on disk. It reads what the job will read, and makes what it will
//! write, before anything is changed.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, anyhow, ensure};

use super::apply::{DryRun, log_beside};
use super::error::{InvalidRequest, JobError};
use super::plan::{Plan, Source};
use super::report::{JobId, Report};
use super::source::{Imported, ListFiles, import_list};
use super::spec::{CALLER, Spec};
use super::state::{Folder, KeyLog, Record, Runner};
use crate::backup::{OnDamage, Reader, Writer};
use crate::control::Target;
use crate::disk::{FileReader, FileWriter, Opening};
use crate::keys::{ListError, Selection};
use crate::units::keys;
use crate::upstream::Access;

/// A command keeps a list from a pipe under this name in the state directory, for the job to read.
pub const PIPED_LIST_PREFIX: &str = "piped-keys-";

/// Where a job is made.
pub(super) struct Origin<'a> {
    pub id: JobId,
    pub runner: Runner,
    pub access: Access,
    pub target: Target,
    /// The dry run that it carries out.
    pub dry_run: Option<&'a DryRun>,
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
    Ok(())
}

/// `spec` has passed `check`.
pub(super) fn make(mut spec: Spec, origin: Origin, folder: &Folder) -> Result<NewJob, JobError> {
    let disk = &*folder.disk;
    let plan = Plan::new(&spec)?;
    let restored = match &plan.source {
        Source::Backup { file, on_damage } => {
            Some(Arc::new(open_backup(file, *on_damage, &origin, folder)?))
        }
        _ => None,
    };
    let usual_db = restored.as_ref().map_or(origin.access.address.db, |it| it.header().db);
    // A db of 0 that goes without saying stays out of the commands that the job prints.
    spec.select.db = spec.select.db.or(Some(usual_db).filter(|db| *db != 0));
    let db = spec.select.db.unwrap_or(0);
    let mut repeats = 0;
    let listed = match (&spec.select.keys_from, origin.dry_run) {
        (None, _) => None,
        (Some(_), Some(dry_run)) => {
            copy_list(&dry_run.claim.folder, folder)
                .context("cannot copy the dry run's key list")?;
            dry_run.record.listed
        }
        (Some(list), None) => {
            let imported = read_list(list, &spec.select, folder)?;
            repeats = imported.repeats;
            Some(imported.keys)
        }
    };
    if let Some(list) = spec.select.keys_from.as_mut().filter(|list| is_piped(list, folder)) {
        disk.remove(list);
        *list = CALLER.into();
    }

    let report = Report {
        id: origin.id,
        task: Some(spec.task),
        upstream: origin.access.address.to_string(),
        db,
        dry_run: !spec.execute,
        is_from_list: spec.select.keys_from.is_some(),
        created: Some(SystemTime::now()),
        applies: origin.dry_run.map(|dry_run| dry_run.claim.id),
        ..Report::default()
    };
    let mut record = Record::new(spec, origin.runner, origin.access, origin.target, report);
    record.report.command = record.spec.command().then(&record.server_flags()).to_string();
    if repeats > 0 {
        record.note(format!("the list repeats {}, and each key counts once", keys(repeats)));
    }
    if listed == Some(0) {
        record.warn("the list names no key, so there is nothing to do".into());
    }
    if record.is_dry_run() {
        note_what_apply_will_do(&mut record);
    }
    if let Some(log) = &mut record.spec.log {
        if log == Path::new(CALLER) {
            *log = folder.callers_log();
        }
        create_log(log, folder)?;
    }
    let written = plan.backup.as_ref().map(|path| {
        Writer::create(disk, path, db)
            .with_context(|| format!("cannot make the backup {}", path.display()))
    });
    record.backup = written.transpose()?;
    record.listed = listed;
    if let Some(reader) = &restored {
        if let Some(listed) = listed {
            let listed = keys(listed);
            record.note(format!(
                "the list names {listed}, and any that the backup lacks are left out"
            ));
        }
        record.backup = Some(reader.header());
        record.backup_length = reader.length();
        record.listed = Some(reader.keys());
    }
    Ok(NewJob { record, restored })
}

fn is_piped(list: &Path, folder: &Folder) -> bool {
    let name = list.strip_prefix(folder.state_dir());
    name.is_ok_and(|name| name.to_string_lossy().starts_with(PIPED_LIST_PREFIX))
}

fn open_backup(
    file: &Path,
    on_damage: OnDamage,
    origin: &Origin,
    folder: &Folder,
) -> anyhow::Result<Reader> {
    let reader = Reader::open_up_to(&*folder.disk, file, on_damage, origin.runner.largest_value())
        .with_context(|| format!("cannot read the backup {}", file.display()))?;
    if let Some(DryRun { record, claim }) = origin.dry_run {
        ensure!(
            record.backup == Some(reader.header()) && record.backup_length == reader.length(),
            "the backup {} has changed since dry run {}: make a new one",
            file.display(),
            claim.id
        );
    }
    Ok(reader)
}

fn note_what_apply_will_do(record: &mut Record) {
    let is_file = |path: &PathBuf| path != Path::new(CALLER);
    if record.spec.select.keys_from.as_ref().is_some_and(is_file) {
        record.note("`apply` takes the list as this dry run has read it, and no later edit".into());
    }
    if let Some(log) = record.spec.log.clone().filter(is_file) {
        let next = log_beside(&log);
        let is_used = next.metadata().is_ok_and(|found| found.is_file() && found.len() > 0);
        if is_used || record.spec.backup.as_ref() == Some(&next) {
            record.warn(format!("`apply` will need a --log, since {} is taken", next.display()));
        } else {
            record.note(format!("`apply` writes its log to {}", next.display()));
        }
    }
}

fn read_list(list: &Path, select: &Selection, folder: &Folder) -> anyhow::Result<Imported> {
    let read = || {
        let source = folder.disk.open(list, Opening::Read)?;
        let new = |path: PathBuf| folder.disk.open(&path, Opening::New);
        let files = ListFiles {
            keys: new(folder.list())?,
            doubts: new(folder.list_doubts())?,
            scratch: new(folder.scratch())?,
        };
        folder.disk.remove(&folder.scratch());
        import_list(source, select, files)
    };
    read().map_err(|error| match error {
        ListError::Line { .. } => anyhow!("the key list, {error}"),
        ListError::Whole(cause) => anyhow!("the key list: {cause}"),
        ListError::Io(error) => anyhow!("cannot copy the key list {}: {error}", list.display()),
    })
}

fn copy_list(from: &Folder, to: &Folder) -> io::Result<()> {
    for (source, copy) in [(from.list(), to.list()), (from.list_doubts(), to.list_doubts())] {
        let source = match from.disk.open(&source, Opening::Read) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && source != from.list() => {
                continue;
            }
            source => source?,
        };
        let file = to.disk.open(&copy, Opening::New)?;
        io::copy(
            &mut FileReader::whole(source)?,
            &mut FileWriter { file: file.clone(), offset: 0 },
        )?;
        file.sync()?;
    }
    Ok(())
}

fn create_log(log: &Path, folder: &Folder) -> anyhow::Result<()> {
    KeyLog::create(&*folder.disk, log)
        .with_context(|| format!("cannot use the log {}", log.display()))
}
