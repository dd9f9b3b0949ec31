//! Asks a primary and its replicas what `IdleJudge` needs to know.

use std::collections::BTreeMap;

use super::identity::ServerIdentity;
use crate::jobs::condition::{Distrust, History, IdleClock, IdleJudge, Witness};
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::job::Job;
use crate::upstream::{Connection, Endpoint, Fault};

/// The idle clocks of one shard. They are `None` where idle times are taken on trust.
#[derive(Debug, Default, Clone)]
pub(super) struct IdleClocks {
    pub primary: Option<IdleClock>,
    /// The replicas that must agree that a key is idle.
    pub replicas: Vec<(Endpoint, Option<IdleClock>)>,
}

impl IdleClocks {
    /// Whether conditions that were made from `other` are still right.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let outline = |clocks: &Self| {
            let replicas = clocks.replicas.iter();
            let replicas = replicas.map(|(at, clock)| (at.clone(), clock.map(|it| it.lfu_data)));
            (clocks.primary.map(|it| it.lfu_data), replicas.collect::<BTreeMap<_, _>>())
        };
        outline(self) == outline(other)
    }
}

/// Keeps its connections from one examination to the next.
#[derive(Default)]
pub(super) struct IdleExaminer {
    replicas: BTreeMap<Endpoint, Box<dyn Connection>>,
}

impl From<Distrust> for Interrupt {
    fn from(distrust: Distrust) -> Self {
        Failure::Unsafe(format!("--idle-over cannot tell which keys are in use: {distrust}")).into()
    }
}

async fn witness(
    job: &Job,
    endpoint: &Endpoint,
    connection: &mut dyn Connection,
) -> Result<Witness, Fault> {
    let info = connection.info(&IdleJudge::SECTIONS).await?;
    let history = History::recall(&*job.host.disk, job.folder.state_dir(), endpoint, &info);
    Ok(Witness { endpoint: endpoint.clone(), info, history })
}

/// For how many seconds each replica has been connected. Empty where the login may not ask.
async fn link_ages(primary: &mut dyn Connection) -> Result<Vec<u64>, Fault> {
    let list = primary.call_if_allowed::<String>(&["CLIENT", "LIST", "TYPE", "replica"]).await?;
    let list = list.unwrap_or_default();
    Ok(list
        .split_whitespace()
        .filter_map(|field| field.strip_prefix("age=")?.parse().ok())
        .collect())
}

impl IdleExaminer {
    /// Fails where `--idle-over` could take a key that is in use.
    pub(super) async fn examine(
        &mut self,
        job: &Job,
        (endpoint, connection): (&Endpoint, &mut dyn Connection),
        identity: &ServerIdentity,
    ) -> Result<IdleClocks, Interrupt> {
        let select = &job.plan.select;
        let Some(threshold) = select.idle_seconds() else { return Ok(IdleClocks::default()) };
        let primary = witness(job, endpoint, connection).await?;
        IdleJudge::check_kept(&primary)?;
        let judge = IdleJudge { threshold, now: job.host.clock.now() };
        let replicas = identity.replicas();
        let mut clocks = IdleClocks::default();
        if !select.trust_idle {
            let ages = if replicas.is_empty() { Vec::new() } else { link_ages(connection).await? };
            clocks.primary = Some(judge.primary(&primary, &ages)?);
            if primary.info.number("connected_slaves") > Some(replicas.len()) {
                return Err(Distrust::UnlistedReplicas(endpoint.clone()).into());
            }
        }
        for (replica, _) in replicas {
            let witness = self.ask_replica(job, &replica).await;
            if !select.trust_idle {
                clocks.replicas.push((replica, Some(judge.replica(&witness?, &primary.info)?)));
            } else if witness.is_ok_and(|witness| can_testify(&witness, &primary)) {
                clocks.replicas.push((replica, None));
            }
        }
        Ok(clocks)
    }

    async fn ask_replica(&mut self, job: &Job, replica: &Endpoint) -> Result<Witness, Distrust> {
        let away = |fault: Fault| Distrust::ReplicaAway(replica.clone(), fault.to_string());
        let mut connection = match self.replicas.remove(replica) {
            Some(kept) => kept,
            None => job.connect(replica).await.map_err(away)?,
        };
        let witness = witness(job, replica, &mut *connection).await.map_err(away)?;
        self.replicas.insert(replica.clone(), connection);
        Ok(witness)
    }
}

/// Under `--trust-idle`, the replicas that can be asked still are.
fn can_testify(replica: &Witness, primary: &Witness) -> bool {
    replica.info.follows(&primary.info) && IdleJudge::check_kept(replica).is_ok()
}
