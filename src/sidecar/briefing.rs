//! What a sidecar tells its successor beforehand, so that one which would serve worse can refuse.

use anyhow::{Result, ensure};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::proxy::Proxy;
use crate::upstream::{Address, Deployment, Endpoint, Member, Topology};

/// Any one that answers tells of the others.
const MOST_SERVERS: usize = 16;
/// For listeners, jobs and the admin port.
const SPARE_DESCRIPTORS: u64 = 32;

/// Empty from a sidecar that gives none.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Briefing {
    upstream: Option<Address>,
    clients: u64,
    /// Each with its epoch. Empty if the deployment has never answered it.
    servers: Vec<(Endpoint, u64)>,
    is_cluster: bool,
    /// A server asks it for a password, and it has none. Sentinels name their primary even so.
    lacks_password: bool,
}

impl Briefing {
    pub(super) fn of(proxy: &Proxy, deployment: &Deployment) -> Self {
        let dialer = deployment.dialer();
        let known = deployment.last_known();
        let members = known.iter().flat_map(|topology| &topology.members).take(MOST_SERVERS);
        Self {
            upstream: Some(dialer.access().address.clone()),
            clients: proxy.traffic().open,
            servers: members.map(|it| (dialer.address_of(&it.endpoint), it.epoch)).collect(),
            is_cluster: known.is_some_and(|topology| topology.is_cluster),
            lacks_password: deployment.nodes().iter().any(|node| node.lacks_password()),
        }
    }

    pub(super) fn check_descriptors(&self) -> Result<()> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let needed = 2 * self.clients + SPARE_DESCRIPTORS;
        ensure!(
            needed <= limit,
            "its clients need {needed} descriptors and this process may have {limit}, so the \
             running sidecar stays: raise the limit with ulimit -n or LimitNOFILE"
        );
        Ok(())
    }

    pub(super) fn has_logged_in(&self) -> bool {
        !self.servers.is_empty() && !self.lacks_password
    }

    /// Where to begin, so that neither a stale sentinel nor a seed that is down misleads us.
    pub(super) fn topology_of(&self, upstream: &Address) -> Option<Topology> {
        let is_same = self.upstream.as_ref()?.is_same_place(upstream);
        if !is_same || self.servers.is_empty() || !(self.is_cluster || upstream.service.is_some()) {
            return None;
        }
        let member = |(server, epoch): &(Endpoint, u64)| Member {
            epoch: *epoch,
            ..Member::sole(server.clone())
        };
        Some(Topology::of(self.servers.iter().map(member).collect(), self.is_cluster))
    }
}
