//! Keeps a worker on each primary until every slot is covered by a pass that still stands.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::identity::ServerIdentity;
use super::replication::Backlog;
use super::shard::Shard;
use super::sweep::Sweep;
use crate::control::Hold;
use crate::jobs::host::Tasks;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::paced::{Gauges, Pace};
use crate::jobs::state::Pass;
use crate::upstream::{Endpoint, Slots, Topology};

/// Between readings of the topology, and before a shard is tried again.
const PAUSE: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Complete,
    LimitReached,
}

struct Cover {
    sweep: Arc<Sweep>,
    pace: Pace,
    workers: Tasks<Endpoint, ()>,
    working: BTreeSet<Endpoint>,
    /// The replicas have every change that has been made so far.
    is_replicated: bool,
}

pub async fn cover(sweep: &Arc<Sweep>) -> Result<Ending, Interrupt> {
    let mut cover = Cover {
        sweep: sweep.clone(),
        pace: sweep.job.pace(Arc::default()),
        workers: Tasks::new(sweep.job.host.clock.clone()),
        working: BTreeSet::new(),
        is_replicated: false,
    };
    let mut outcome = cover.run().await;
    cover.halt_workers();
    while cover.workers.running() > 0 {
        if let Some((_, Err(interrupt))) = cover.workers.next(PAUSE).await {
            outcome = Err(interrupt.or_graver(outcome.err()));
        }
    }
    match outcome {
        Ok(()) => Ok(Ending::Complete),
        Err(Interrupt::LimitReached) => cover.end_at_limit().await,
        Err(interrupt) => Err(interrupt),
    }
}

impl Cover {
    async fn run(&mut self) -> Result<(), Interrupt> {
        while !self.pace.is_halted() {
            match self.step().await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(Interrupt::Retry(hold) | Interrupt::Rescan(hold)) => {
                    *self.sweep.hold.lock() = Some(hold);
                }
                Err(interrupt) => return Err(interrupt),
            }
            if let Some((endpoint, outcome)) = self.workers.next(PAUSE).await {
                self.working.remove(&endpoint);
                outcome?;
            }
        }
        Err(Interrupt::Halted)
    }

    fn halt_workers(&self) {
        for gauges in self.sweep.shards.lock().values() {
            gauges.is_halted.store(true, Relaxed);
        }
    }

    /// Starts a worker on each primary that needs one. Gives whether all is done.
    async fn step(&mut self) -> Result<bool, Interrupt> {
        let topology = self.sweep.job.host.servers.discover().await?;
        let is_primary =
            |endpoint: &Endpoint| topology.primaries().any(|member| member.endpoint == *endpoint);
        self.sweep.discard(|pass| !is_primary(&pass.primary))?;
        self.sweep.shards.lock().retain(|endpoint, gauges| {
            gauges.is_halted.fetch_or(!is_primary(endpoint), Relaxed);
            is_primary(endpoint)
        });
        let needed = Slots::all().without(&self.sweep.passes().covered());
        if needed.is_empty() && self.working.is_empty() {
            return self.confirm(&topology).await;
        }
        self.is_replicated = false;
        let has_seat = self.sweep.job.renew_seat();
        if !has_seat {
            self.halt_workers();
            return Err(Interrupt::Retry(Hold::Connections));
        }
        for member in topology.primaries() {
            let has_work = member.slots.without(&needed) != member.slots;
            if has_work && !self.working.contains(&member.endpoint) {
                self.start_worker(&member.endpoint, topology.is_cluster);
            }
        }
        let unserved = || Hold::Topology { detail: format!("no primary serves slots {needed}") };
        *self.sweep.hold.lock() = self.working.is_empty().then(unserved);
        Ok(false)
    }

    fn start_worker(&mut self, endpoint: &Endpoint, is_cluster: bool) {
        let gauges = self.sweep.shards.lock().entry(endpoint.clone()).or_default().clone();
        gauges.is_halted.store(false, Relaxed);
        self.working.insert(endpoint.clone());
        let worker = work(self.sweep.clone(), endpoint.clone(), is_cluster, gauges);
        self.workers.spawn(endpoint.clone(), worker);
    }

    /// A primary that restarted or was replaced after its pass may have lost the last changes, and
    /// so may one that is replaced before its replicas have them.
    async fn confirm(&mut self, topology: &Topology) -> Result<bool, Interrupt> {
        if topology.is_failing_over {
            let detail = "a failover is in progress".into();
            return Err(Interrupt::Retry(Hold::Topology { detail }));
        }
        let passes: Vec<Pass> = self.sweep.passes().iter().cloned().collect();
        let mut backlogs = Vec::new();
        for pass in passes.iter().filter(|pass| pass.is_finished) {
            let mut connection = self.sweep.job.connect(&pass.primary).await?;
            let identity = ServerIdentity::ask(&mut *connection, None).await?;
            let was_demoted = identity.is_replica() && self.sweep.plan.makes_changes;
            if !identity.is_same_primary(pass) || was_demoted {
                self.sweep.discard(|other| other.primary == pass.primary)?;
                return Err(Interrupt::Retry(Hold::server_changed()));
            }
            backlogs.extend(Backlog::of(connection, &identity.info));
        }
        if self.is_replicated || backlogs.is_empty() || !self.has_changed_keys() {
            return Ok(true);
        }
        for backlog in backlogs {
            backlog.await_replicas(&self.sweep, &self.pace).await?;
        }
        // The wait may have been long, so all of this is asked once more.
        self.is_replicated = true;
        Ok(false)
    }

    fn has_changed_keys(&self) -> bool {
        self.sweep.job.recorder.record().may_have_changed_keys()
    }

    /// No more may be changed, so a primary that is lost now leaves nothing to do.
    async fn end_at_limit(&self) -> Result<Ending, Interrupt> {
        let primaries: BTreeSet<Endpoint> =
            self.sweep.passes().iter().map(|pass| pass.primary.clone()).collect();
        for primary in primaries.iter().filter(|_| self.has_changed_keys()) {
            if self.await_replicas_of(primary).await == Err(Interrupt::Halted) {
                return Err(Interrupt::Halted);
            }
        }
        Ok(Ending::LimitReached)
    }

    async fn await_replicas_of(&self, primary: &Endpoint) -> Result<(), Interrupt> {
        let mut connection = self.sweep.job.connect(primary).await?;
        let info = connection.info(&["replication"]).await?;
        match Backlog::of(connection, &info) {
            Some(backlog) => backlog.await_replicas(&self.sweep, &self.pace).await,
            None => Ok(()),
        }
    }
}

/// Makes one attempt on a shard. Errors are those that end the whole sweep.
async fn work(
    sweep: Arc<Sweep>,
    endpoint: Endpoint,
    is_cluster: bool,
    gauges: Arc<Gauges>,
) -> Result<(), Interrupt> {
    let budget = sweep.job.host.servers.budget(&endpoint);
    let covered = sweep.passes().covered();
    let pace = sweep.job.pace(gauges.clone());
    let attempt = Shard::attempt(&sweep, &endpoint, is_cluster, budget.clone(), pace).await;
    let hold = match attempt {
        Ok(()) if sweep.passes().covered() == covered => {
            Some(Hold::Topology { detail: "a slot is moving".into() })
        }
        Ok(()) | Err(Interrupt::Halted) => None,
        Err(Interrupt::Retry(hold)) => Some(hold),
        Err(Interrupt::Rescan(hold)) => {
            sweep.discard(|pass| pass.primary == endpoint)?;
            Some(hold)
        }
        Err(interrupt) => return Err(interrupt),
    };
    if matches!(hold, Some(Hold::Unreachable { .. } | Hold::Refused { .. } | Hold::NoAnswer)) {
        budget.counters().errors.fetch_add(1, Relaxed);
    }
    gauges.hold.lock().clone_from(&hold);
    if hold.is_some() && !sweep.job.is_stopping.load(Relaxed) {
        sweep.job.host.clock.sleep(PAUSE).await;
    }
    Ok(())
}
