//! Where a command's job is: in the sidecar, in this process, or only on disk.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;

use super::failure::{Failure, Outcome};
use crate::admin::{CallError, Client, Verb};
use crate::config::{Config, Flags};
use crate::control::Target;
use crate::jobs::{JobId, Manager, Process, Report, Stop, Store};
use crate::upstream::{Access, Deployment, Dialer};

pub(super) enum Backend {
    /// While the sidecar restarts, its files stand in for it.
    Sidecar(Box<Client>, Store),
    Own(Arc<Manager>),
    Files(Store),
}

pub(super) fn load(flags: &Flags) -> Outcome<Config> {
    Config::load(flags).map_err(|error| Failure::Usage(format!("{error:#}")))
}

pub(super) fn sidecar(config: &Config) -> Outcome<Client> {
    let absent = || {
        anyhow!(
            "no sidecar is running on {}: start one with `slacktide serve`",
            config.state_dir.display()
        )
    };
    Ok(Client::find(&config.state_dir)?.ok_or_else(absent)?)
}

/// An engine in this process. Its jobs also honour the `protect` of the sidecar on its state directory,
/// because two addresses may well be one server.
pub(super) fn own_manager(
    config: &Config,
    access: Access,
    usual_target: Target,
) -> Outcome<Arc<Manager>> {
    let deployment = Deployment::new(Dialer::new(access)?, config.tuning(usual_target), None);
    Ok(Manager::new(
        Store::new(&config.state_dir),
        Arc::new(deployment),
        Process::Command,
        config.rules.clone(),
    ))
}

impl Backend {
    /// For jobs that something else runs.
    pub(super) fn observer(config: &Config) -> Outcome<Self> {
        let store = Store::new(&config.state_dir);
        Ok(match Client::find(&config.state_dir)? {
            Some(client) => Self::Sidecar(Box::new(client), store),
            None => Self::Files(store),
        })
    }

    pub(super) fn reports(&self) -> Outcome<Vec<Report>> {
        Ok(match self {
            Self::Sidecar(client, _) => client.reports()?,
            Self::Own(manager) => manager.reports(),
            Self::Files(store) => store.reports(),
        })
    }

    pub(super) fn report(&self, id: JobId, patience: Duration) -> Outcome<Report> {
        Ok(match self {
            Self::Sidecar(client, store) => match client.report(id, patience) {
                Err(CallError::Unreachable(_)) => store.await_report(id, patience)?,
                answer => answer?,
            },
            Self::Own(manager) => manager.report(id, patience)?,
            Self::Files(store) => store.await_report(id, patience)?,
        })
    }

    pub(super) fn stop(&self, id: JobId, stop: Stop) -> Outcome<Report> {
        Ok(match self {
            Self::Sidecar(client, store) => {
                let verb = if stop == Stop::Cancel { Verb::Cancel } else { Verb::Pause };
                match client.control(id, verb) {
                    Err(CallError::Unreachable(_)) => store.stop(id, stop)?,
                    answer => answer?,
                }
            }
            Self::Own(manager) => manager.stop(id, stop)?,
            Self::Files(store) => store.stop(id, stop)?,
        })
    }
}
