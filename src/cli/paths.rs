//! Makes a request's paths mean the same in the process that runs the job.

use std::fs::File;
use std::io::{Read, stdin};
use std::path::{Path, PathBuf};

use anyhow::Context;
use tempfile::NamedTempFile;

use super::failure::{Failure, Outcome};
use super::log_stream::Sink;
use crate::disk::files::{create_private_dirs, own_descriptor};
use crate::jobs::{CALLER, PIPED_LIST_PREFIX, Spec};

/// Gives where the caller wants the log, if that is a place which only the caller can reach.
pub(super) fn settle_log(log: &mut Option<PathBuf>) -> Outcome<Option<Sink>> {
    let Some(path) = log else { return Ok(None) };
    if path == Path::new(CALLER) {
        return Ok(Some(Sink::Stdout));
    }
    *path = std::path::absolute(&path)?;
    let Some(descriptor) = own_descriptor(path) else { return Ok(None) };
    let sink = Sink::open(&descriptor)
        .with_context(|| format!("cannot use the log {}", path.display()))?;
    *path = CALLER.into();
    Ok(Some(sink))
}

pub(super) fn settle_backup(spec: &mut Spec) -> Outcome<()> {
    let restored = spec.restore.iter_mut().map(|restore| &mut restore.file);
    for path in spec.backup.iter_mut().chain(restored) {
        if path == Path::new(CALLER) {
            return Err(Failure::Usage("a backup must be a file, and cannot be a stream".into()));
        }
        *path = std::path::absolute(&path)?;
    }
    Ok(())
}

/// A list from a pipe is kept in the returned file.
pub(super) fn settle_list(spec: &mut Spec, state_dir: &Path) -> Outcome<Option<NamedTempFile>> {
    let Some(list) = &mut spec.select.keys_from else { return Ok(None) };
    let unreadable = |list: &Path| format!("cannot read the key list {}", list.display());
    let absolute = std::path::absolute(&list)?;
    let mut input: Box<dyn Read> = if list == Path::new(CALLER) {
        Box::new(stdin())
    } else if list.is_file() && own_descriptor(&absolute).is_none() {
        *list = absolute;
        return Ok(None);
    } else {
        Box::new(File::open(&list).with_context(|| unreadable(list))?)
    };
    create_private_dirs(state_dir)?;
    let mut spool = NamedTempFile::with_prefix_in(PIPED_LIST_PREFIX, state_dir)?;
    std::io::copy(&mut input, &mut spool).with_context(|| unreadable(list))?;
    *list = spool.path().into();
    Ok(Some(spool))
}
