//! The operator's files that a job reads and writes: lists, the log and backups.

use anyhow::{Context, anyhow, ensure};

use super::store::{Folder, KeyLog};
use super::{Record, Spec};
use crate::backup::{Contents, Header, Writer};
use crate::keys::{KeySet, ListError};

#[derive(Debug, Default)]
pub(super) struct Files {
    pub log: Option<KeyLog>,
    pub backup: Option<Writer>,
    pub restored: Option<Contents>,
    /// The list that narrows a restore.
    pub narrowing: Option<KeySet>,
}

/// What a new job learns from its files.
pub(super) struct Prepared {
    /// The number of keys in its list or backup.
    pub listed: Option<u64>,
    pub backup: Option<Header>,
    pub restored: Option<Contents>,
}

impl Files {
    /// Reads what the job will read and makes what it will write, before anything is changed.
    pub(super) fn prepare(
        spec: &mut Spec,
        folder: &Folder,
        default_db: u32,
    ) -> anyhow::Result<Prepared> {
        let listed = spec.select.keys_from.as_deref().map(|path| folder.import_list(path));
        let mut listed = listed.transpose().map_err(|error| match error {
            ListError::Line { .. } => anyhow!("the key list, {error}"),
            ListError::Io(error) => anyhow!("cannot copy the key list: {error}"),
        })?;
        let restored = check_backup(spec)?;
        let mut backup = restored.as_ref().map(|contents| contents.header);
        listed = restored.as_ref().map(|contents| contents.records).or(listed);
        let db = *spec.select.db.get_or_insert(backup.map_or(default_db, |header| header.db));
        if let Some(path) = &spec.log {
            ensure!(spec.backup.as_ref() != Some(path), "the log and the backup must be two files");
            KeyLog::create(path)
                .with_context(|| format!("cannot use the log {}", path.display()))?;
        }
        if let Some(path) = spec.backup.as_ref().filter(|_| spec.execute) {
            backup = Some(
                Writer::create(path, db)
                    .with_context(|| format!("cannot make the backup {}", path.display()))?,
            );
        }
        Ok(Prepared { listed, backup, restored })
    }

    /// `restored` is what `check_backup` has just given.
    pub(super) fn open(
        record: &mut Record,
        folder: &Folder,
        restored: Option<Contents>,
    ) -> anyhow::Result<Self> {
        let spec = &record.spec;
        let log = spec.log.as_ref().map(|path| {
            KeyLog::reopen(path).with_context(|| format!("cannot open the log {}", path.display()))
        });
        let backup = spec.backup.as_ref().zip(record.backup).map(|(path, header)| {
            Writer::reopen(path, header)
                .with_context(|| format!("cannot go on with the backup {}", path.display()))
        });
        let is_same = |contents: &Contents| {
            Some(contents.header) == record.backup && Some(contents.records) == record.listed
        };
        ensure!(
            restored.as_ref().is_none_or(is_same),
            "the backup has changed since this restore began"
        );
        let narrowing = (restored.is_some() && spec.select.keys_from.is_some())
            .then(|| KeySet::read(&folder.list()));
        let files = Self {
            log: log.transpose()?,
            backup: backup.transpose()?,
            restored,
            narrowing: narrowing.transpose()?,
        };
        if files.restored.as_ref().is_some_and(|contents| contents.is_cut_off) {
            record.note("the backup is cut off, as after a crash or an incomplete copy: only its whole records are used".into());
        }
        Ok(files)
    }
}

/// Reads the whole of the backup that `spec` restores.
pub(super) fn check_backup(spec: &Spec) -> anyhow::Result<Option<Contents>> {
    let read = |file: &std::path::PathBuf| {
        Contents::check(file).with_context(|| format!("cannot read the backup {}", file.display()))
    };
    spec.restore.as_ref().map(|restore| read(&restore.file)).transpose()
}
