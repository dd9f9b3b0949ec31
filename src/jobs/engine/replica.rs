//! `--scan-on replica`: a walk of a replica counts only if the replica had every key that the
//! primary had when the pass began, and followed that primary to the end.

use super::sight::{IDENTITY, Sight};
use crate::control::Hold;
use crate::jobs::interrupt::Interrupt;
use crate::upstream::{BlockingConnection, Endpoint, Info, Role};

/// The primary's replicas that are in sync, as far as it knows.
pub(super) fn candidates(primary: &Sight) -> Result<Vec<Endpoint>, Interrupt> {
    if let Some(cluster) = &primary.cluster {
        let role = Role::Replica { of: cluster.members[0].id.clone() };
        let replicas =
            cluster.members.iter().filter(|member| member.role == role && !member.is_failing);
        return Ok(replicas.map(|member| member.endpoint.clone()).collect());
    }
    if primary.info.text("role").is_none() {
        return Err(Interrupt::Fatal(
            "--scan-on replica needs INFO, which the server forbids".into(),
        ));
    }
    let endpoint = |(_, replica): (u32, Info)| {
        Some(Endpoint::tcp(replica.text("ip")?, replica.number("port")?))
    };
    Ok(primary.info.numbered("slave").filter_map(endpoint).collect())
}

pub(super) struct Follower {
    pub endpoint: Endpoint,
    pub connection: BlockingConnection,
}

impl Follower {
    /// The replica's process and how far it has got, if it follows `primary` now.
    pub(super) fn standing(&mut self, primary: &Sight) -> Result<(String, u64), Interrupt> {
        let info = self.connection.info(&IDENTITY)?;
        let follows = info.is("master_link_status", "up")
            && info.text("master_replid") == primary.info.text("master_replid");
        match (info.text("run_id"), info.number("slave_repl_offset")) {
            (Some(process), Some(offset)) if follows => Ok((process.into(), offset)),
            _ => {
                Err(Interrupt::Rescan(Hold::ReplicaSyncing { replica: self.endpoint.to_string() }))
            }
        }
    }
}
