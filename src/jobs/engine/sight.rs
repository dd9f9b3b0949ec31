//! What a primary says of itself, and whether a pass over it still stands.

use crate::jobs::interrupt::Interrupt;
use crate::jobs::pass::Pass;
use crate::upstream::{BlockingConnection, Endpoint, Fault, Info, Slots, Topology};

/// The INFO sections that `process` reads.
pub(super) const IDENTITY: [&str; 2] = ["server", "replication"];

/// A restart changes `run_id`. A spell as a replica, which can bring deleted keys back, changes
/// `master_replid2`.
pub(super) fn process(info: &Info) -> Option<String> {
    Some(format!("{}/{}", info.text("run_id")?, info.text("master_replid2").unwrap_or_default()))
}

pub(super) struct Sight {
    pub info: Info,
    /// The cluster as this node sees it.
    pub cluster: Option<Topology>,
}

impl Sight {
    pub(super) fn take(
        connection: &mut BlockingConnection,
        endpoint: &Endpoint,
        is_cluster: bool,
        sections: &[&str],
    ) -> Result<Self, Fault> {
        let info = connection.info(sections)?;
        let cluster = is_cluster
            .then(|| futures_lite::future::block_on(Topology::of_cluster(connection, endpoint)))
            .transpose()?;
        Ok(Self { info, cluster })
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

    /// Whether this is still the process and term that `pass` has walked.
    pub(super) fn is_same_primary(&self, pass: &Pass) -> bool {
        process(&self.info) == pass.process
    }

    /// Whether an unfinished pass can go on.
    pub(super) fn upholds(&self, pass: &Pass) -> bool {
        self.is_same_primary(pass) && self.epoch() == pass.epoch
    }

    /// Refuses a server that has turned into something else under the same address.
    pub(super) fn check_mode(&self) -> Result<(), Interrupt> {
        if self.info.mode() == Some("cluster") && self.cluster.is_none() {
            return Err(Interrupt::Fatal(
                "the server has become a cluster node: restart slacktide".into(),
            ));
        }
        Ok(())
    }
}
