//! Waits at the end of a job until a primary's connected replicas have its changes.

use std::time::Duration;

use super::sweep::Sweep;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::paced::Pace;
use crate::upstream::{Connection, Info, ReplicaWatch};

/// Replicas acknowledge once a second.
const ASK_EVERY: Duration = Duration::from_millis(50);

/// What a primary had written at one moment.
pub(super) struct Backlog {
    primary: Box<dyn Connection>,
    head: u64,
}

impl Backlog {
    /// `None` if every replica has it all, by `INFO replication`.
    pub(super) fn of(primary: Box<dyn Connection>, info: &Info) -> Option<Self> {
        let head = info.number("master_repl_offset")?;
        info.replicas().any(|link| !link.has(head)).then_some(Self { primary, head })
    }

    pub(super) async fn await_replicas(
        mut self,
        sweep: &Sweep,
        pace: &Pace,
    ) -> Result<(), Interrupt> {
        let mut watch = ReplicaWatch::default();
        loop {
            let info = self.primary.info(&["replication"]).await?;
            let patience = sweep.job.host.servers.replica_patience();
            let replicas = watch.observe(&info, patience, pace.clock.now());
            let behind = replicas.awaited.iter().find(|link| !link.has(self.head));
            *sweep.hold.lock() = behind.map(|link| link.hold(self.head));
            if behind.is_none() {
                for link in replicas.stuck.iter().filter(|link| !link.has(self.head)) {
                    sweep.job.note(format!(
                        "the replica {} has not moved within replica_patience, and lacks changes \
                         of this job; a failover to it would undo them",
                        link.endpoint
                    ));
                }
                return Ok(());
            }
            pace.sleep(ASK_EVERY).await?;
        }
    }
}
