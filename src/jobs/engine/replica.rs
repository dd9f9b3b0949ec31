//! `--scan-on replica`: a walk of a replica counts only if the replica had every key that the
//! primary had when the pass began, and followed that primary to the end.

use super::identity::ServerIdentity;
use crate::control::Hold;
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::job::Job;
use crate::jobs::paced::Pace;
use crate::upstream::{Connection, Endpoint};

/// The primary's replicas that are in sync, as far as it knows.
pub(super) fn candidates(primary: &ServerIdentity) -> Result<Vec<Endpoint>, Failure> {
    if primary.info.is_empty() {
        let why = "--scan-on replica needs INFO, which the server forbids";
        return Err(Failure::Unsupported(why.into()));
    }
    let replicas = primary.replicas().into_iter();
    Ok(replicas.filter_map(|(endpoint, is_up)| is_up.then_some(endpoint)).collect())
}

fn untold(field: &str) -> Failure {
    Failure::Unsupported(format!(
        "--scan-on replica cannot tell whether a replica has every key, since INFO gives no {field}"
    ))
}

pub(super) struct Follower {
    pub endpoint: Endpoint,
    pub connection: Box<dyn Connection>,
}

pub(super) struct Standing {
    /// Its `run_id`, and then its primary's count of full syncs: it may have been emptied before one.
    pub process: String,
    offset: u64,
}

impl Follower {
    pub(super) async fn connect(job: &Job, endpoint: &Endpoint) -> Result<Self, Interrupt> {
        Ok(Self { endpoint: endpoint.clone(), connection: job.connect(endpoint).await? })
    }

    /// Picks a replica, and waits until it has all that `primary` had. Also gives its process.
    pub(super) async fn choose(
        job: &Job,
        primary: &ServerIdentity,
        pace: &Pace,
    ) -> Result<Option<(Self, String)>, Interrupt> {
        // At random, so that one broken replica cannot hold the job for ever.
        let Some(endpoint) = fastrand::choice(candidates(primary)?) else { return Ok(None) };
        let head: u64 = primary
            .info
            .number("master_repl_offset")
            .ok_or_else(|| untold("master_repl_offset"))?;
        let mut follower = Self::connect(job, &endpoint).await?;
        loop {
            let Standing { process, offset } = follower.standing(primary).await?;
            if offset >= head {
                return Ok(Some((follower, process)));
            }
            pace.hold(Hold::ReplicaLag { replica: endpoint.to_string(), bytes: head - offset })
                .await?;
        }
    }

    /// Fails unless it follows `primary` now.
    pub(super) async fn standing(
        &mut self,
        primary: &ServerIdentity,
    ) -> Result<Standing, Interrupt> {
        let info = ServerIdentity::ask(&mut *self.connection, None).await?.info;
        let run_id = info.text("run_id").ok_or_else(|| untold("run_id"))?;
        if info.is("role", "master")
            || info.text("master_link_status").is_some() && !info.follows(&primary.info)
        {
            return Err(Interrupt::Rescan(Hold::ReplicaSyncing {
                replica: self.endpoint.to_string(),
            }));
        }
        info.text("master_link_status").ok_or_else(|| untold("master_link_status"))?;
        let offset = info.number("slave_repl_offset").ok_or_else(|| untold("slave_repl_offset"))?;
        let full_syncs = primary.info.text("sync_full").unwrap_or_default();
        Ok(Standing { process: format!("{run_id}/{full_syncs}"), offset })
    }
}
