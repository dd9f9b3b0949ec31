//! Turns a request into a new job on disk.

use std::time::SystemTime;

use anyhow::anyhow;

use super::files::{Files, Prepared};
use super::ledger::Ledger;
use super::store::Folder;
use super::{JobError, Record, Report, Runner, Spec, Store};
use crate::backup::Contents;
use crate::upstream::{Deployment, Fault};

pub(super) struct Made {
    pub record: Record,
    pub folder: Folder,
    /// Of the backup that it restores.
    pub restored: Option<Contents>,
}

pub(super) fn check(spec: &mut Spec, runner: Runner) -> Result<(), String> {
    spec.complete_and_check()?;
    if spec.limits.if_unused && runner != Runner::Sidecar {
        return Err("--if-unused needs a sidecar: with no proxy, no client can be seen".into());
    }
    if spec.paths().any(|path| path.is_relative())
        || spec.select.keys_from.iter().any(|path| path.is_relative())
    {
        return Err("paths must be absolute".into());
    }
    Ok(())
}

pub(super) fn make(
    mut spec: Spec,
    runner: Runner,
    deployment: &Deployment,
    store: &Store,
) -> Result<Made, JobError> {
    let access = deployment.dialer().access().clone();
    // A server that was never reached is more likely a slip than an outage.
    match deployment.discover() {
        Ok(_) | Err(Fault::Transient(_) | Fault::TooManyClients(_) | Fault::Replacing(_)) => {}
        Err(fault) => return Err(anyhow!("cannot use {}: {fault}", access.address).into()),
    }
    store.prune();
    let folder = store.create()?;
    let Prepared { listed, backup, restored } =
        match Files::prepare(&mut spec, &folder, access.address.db) {
            Ok(prepared) => prepared,
            Err(error) => {
                folder.remove();
                return Err(error.into());
            }
        };
    let report = Report {
        id: folder.id,
        task: Some(spec.task),
        command: spec.command(),
        upstream: access.address.to_string(),
        dry_run: !spec.execute,
        is_from_list: spec.select.keys_from.is_some(),
        created: Some(SystemTime::now()),
        ..Report::default()
    };
    let (target, passes, ledger) = (deployment.tuning().target, Vec::new(), Ledger::default());
    let record = Record { spec, runner, access, target, report, backup, listed, passes, ledger };
    Ok(Made { record, folder, restored })
}
