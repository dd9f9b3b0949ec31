//! What a server says of itself, and whether a pass over it still stands.

use crate::jobs::state::Pass;
use crate::upstream::{Connection, Endpoint, Fault, Info, Role, Slots, Topology};

pub(super) struct ServerIdentity {
    pub info: Info,
    /// The cluster as this node sees it.
    pub cluster: Option<Topology>,
}

impl ServerIdentity {
    /// `cluster_node` is the server's address, if its slots are wanted too.
    pub(super) async fn ask(
        connection: &mut dyn Connection,
        cluster_node: Option<&Endpoint>,
    ) -> Result<Self, Fault> {
        let info = connection.info(&["server", "cluster", "replication", "stats"]).await?;
        let cluster = match cluster_node {
            Some(endpoint) => Some(Topology::of_cluster(connection, endpoint).await?),
            None => None,
        };
        Ok(Self { info, cluster })
    }

    /// A restart changes `run_id`. A spell as a replica, which can bring deleted keys back, changes
    /// `master_replid`. So does the first replica to attach, which costs a needless walk.
    pub(super) fn process(&self) -> Option<String> {
        let term = self.info.text("master_replid").unwrap_or_default();
        Some(format!("{}/{term}", self.info.text("run_id")?))
    }

    pub(super) fn is_replica(&self) -> bool {
        self.info.is("role", "slave")
    }

    pub(super) fn epoch(&self) -> u64 {
        self.cluster.as_ref().map_or(0, |cluster| cluster.members[0].epoch)
    }

    /// The slots whose keys are all here.
    pub(super) fn settled_slots(&self) -> Slots {
        let myself = self.cluster.as_ref().map(|cluster| &cluster.members[0]);
        myself.map_or_else(Slots::all, |myself| myself.slots.without(&myself.moving))
    }

    /// Its replicas, each with whether it is taken to be up.
    pub(super) fn replicas(&self) -> Vec<(Endpoint, bool)> {
        let Some(cluster) = &self.cluster else {
            return self.info.replicas().map(|link| (link.endpoint, true)).collect();
        };
        let role = Role::Replica { of: cluster.members[0].id.clone() };
        let replicas = cluster.members.iter().filter(|member| member.role == role);
        replicas.map(|member| (member.endpoint.clone(), !member.is_failing)).collect()
    }

    /// Whether this is still the process and term that `pass` has walked.
    pub(super) fn is_same_primary(&self, pass: &Pass) -> bool {
        self.process() == pass.process
    }

    /// Whether an unfinished pass can go on.
    pub(super) fn still_matches(&self, pass: &Pass) -> bool {
        self.is_same_primary(pass) && self.epoch() == pass.epoch
    }
}
