//! One connection's share of a pass: gather a batch of keys, act on it, move the checkpoint.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::gate::Gate;
use super::identity::ServerIdentity;
use super::idle_evidence::IdleClocks;
use super::near_misses::warn_of_near_misses;
use super::preview::Preview;
use super::screen::Screen;
use super::sweep::Sweep;
use crate::control::Hold;
use crate::jobs::condition::{Conditions, Inspector};
use crate::jobs::host::{Budget, LARGE_VALUE};
use crate::jobs::interrupt::Interrupt;
use crate::jobs::operation::{self, MetAgain, Site, Step, leave_untouched};
use crate::jobs::paced::{Pace, PacedConnection};
use crate::jobs::plan::Source;
use crate::jobs::round::{Item, Round};
use crate::jobs::source::{Fetcher, Part};
use crate::jobs::state::Pass;
use crate::keys::Verdict;
use crate::upstream::{Endpoint, Slots};

/// Where matches are rare, a batch goes unfilled after this long, to keep the checkpoint moving.
const LONGEST_GATHERING: Duration = Duration::from_millis(100);
/// Bounds memory where names or dumps are long.
const MOST_GATHERED_BYTES: usize = LARGE_VALUE as usize;

/// What the lanes of one pass have in common.
pub(super) struct Lanes {
    pub sweep: Arc<Sweep>,
    pub pass: Pass,
    pub site: Site,
    pub idle: IdleClocks,
    pub pace: Pace,
    pub primary: Arc<dyn Budget>,
    /// Of the replica that is walked, if one is.
    pub replica: Option<Arc<dyn Budget>>,
    /// How many keys the walked server holds, or 0.
    pub keys_walked: u64,
    /// Indexes of the parts that no lane has taken, last first.
    pub waiting: Mutex<Vec<usize>>,
}

pub(super) struct Lane {
    shared: Arc<Lanes>,
    primary: PacedConnection,
    replica: Option<PacedConnection>,
    fetcher: Fetcher,
    handler: Handler,
    slots: Slots,
}

enum Handler {
    Gate(Gate),
    Preview(Preview),
}

impl Lanes {
    /// A cursor is valid only in the process that gave it, so each connection is checked.
    pub(super) async fn connect_to_primary(&self) -> Result<PacedConnection, Interrupt> {
        let mut connection = self.connect(&self.pass.primary, self.primary.clone()).await?;
        let identity = ServerIdentity::ask(&mut *connection.unpaced, None).await?;
        if !identity.is_same_primary(&self.pass) {
            return Err(Interrupt::Rescan(Hold::server_changed()));
        }
        Ok(connection)
    }

    async fn connect_to_walked_replica(&self) -> Result<Option<PacedConnection>, Interrupt> {
        let Some(((endpoint, process), budget)) =
            self.pass.replica.as_ref().zip(self.replica.clone())
        else {
            return Ok(None);
        };
        let mut connection = self.connect(endpoint, budget).await?;
        let server = connection.unpaced.info(&["server"]).await?;
        if !server.text("run_id").is_some_and(|run_id| process.starts_with(run_id)) {
            return Err(Interrupt::Rescan(Hold::server_changed()));
        }
        Ok(Some(connection))
    }

    async fn connect(
        &self,
        endpoint: &Endpoint,
        budget: Arc<dyn Budget>,
    ) -> Result<PacedConnection, Interrupt> {
        let unpaced = self.sweep.job.connect(endpoint).await?;
        Ok(PacedConnection { unpaced, budget, pace: self.pace.clone() })
    }

    async fn screen(&self) -> Result<Screen, Interrupt> {
        let plan = &self.sweep.plan;
        let mut replicas = Vec::new();
        for (endpoint, clock) in &self.idle.replicas {
            let budget = self.sweep.job.host.servers.budget(endpoint);
            let mut connection = self.connect(endpoint, budget).await?;
            if self.site.capabilities.is_cluster {
                connection.unpaced.call::<()>(&["READONLY"]).await?;
            }
            replicas.push((Inspector::new(Conditions::on_replica(plan, *clock)), connection));
        }
        let reads_backup = matches!(plan.source, Source::Backup { .. });
        Ok(Screen { dump_conditions: reads_backup.then(|| self.site.conditions.clone()), replicas })
    }

    async fn handler(&self, primary: &mut PacedConnection) -> Result<Handler, Interrupt> {
        let sweep = &self.sweep;
        let conditions = &self.site.conditions;
        if conditions.reads_values() {
            leave_untouched(primary).await?;
        }
        let step = operation::start(&sweep.plan, &self.site, primary).await?;
        let screen = self.screen().await?;
        Ok(match step {
            Step::Change(change) => Handler::Gate(Gate::new(sweep.job.clone(), change, screen)),
            Step::Preview(operation) => {
                let conditions = match sweep.plan.source {
                    Source::Backup { .. } => None,
                    Source::List => Some(conditions.clone().at_least_existence()),
                    Source::Scan(_) => Some(conditions.clone()),
                };
                let inspector = conditions.map(Inspector::new);
                Handler::Preview(Preview { sweep: sweep.clone(), screen, inspector, operation })
            }
        })
    }

    fn lives_in(&self, slots: &Slots, key: &[u8]) -> bool {
        !self.site.capabilities.is_cluster || slots.contains(Slots::of_key(key))
    }
}

impl Lane {
    pub(super) async fn open(shared: Arc<Lanes>) -> Result<Self, Interrupt> {
        let sweep = &shared.sweep;
        let mut primary = shared.connect_to_primary().await?;
        Ok(Self {
            replica: shared.connect_to_walked_replica().await?,
            handler: shared.handler(&mut primary).await?,
            primary,
            fetcher: Fetcher::new(sweep.scan.clone(), shared.keys_walked, sweep.input.as_ref()),
            slots: shared.pass.slots.clone(),
            shared,
        })
    }

    pub(super) async fn retry_doubts(mut self) -> Result<(), Interrupt> {
        let Handler::Gate(gate) = &mut self.handler else { return Ok(()) };
        gate.retry_doubts(|key| self.shared.lives_in(&self.slots, key), &mut self.primary).await
    }

    /// Takes one part after another, until none is waiting.
    pub(super) async fn run(mut self) -> Result<(), Interrupt> {
        loop {
            let Some(index) = self.shared.waiting.lock().pop() else { return Ok(()) };
            let mut part = self.shared.pass.parts[index].clone();
            while part != Part::Ended {
                self.round(index, &mut part).await?;
            }
        }
    }

    async fn round(&mut self, index: usize, part: &mut Part) -> Result<(), Interrupt> {
        let mut round = Round::default();
        let start = part.clone();
        let items = self.gather(part, &mut round).await?;
        let has_acted = !items.is_empty();
        round.named = items.len() as u64;
        warn_of_near_misses(&self.shared.sweep, &items);
        let (outcome, met_again) = match &mut self.handler {
            Handler::Gate(gate) => {
                (gate.handle(items, &mut self.primary, &mut round).await, gate.effect.met_again)
            }
            Handler::Preview(preview) => {
                (preview.handle(items, &mut self.primary, &mut round).await, MetAgain::Uncounted)
            }
        };
        let sweep = &self.shared.sweep;
        sweep.note_round(self.shared.pass.number, (&start, part), &round, outcome.is_err());
        let reached = match outcome {
            Ok(()) => &*part,
            // The job ends here, so its counts are kept. The round's keys are not all handled.
            Err(Interrupt::LimitReached) => &start,
            Err(interrupt) => {
                sweep.abandon(&round);
                return Err(interrupt);
            }
        };
        let slots = sweep.commit((self.shared.pass.number, index), reached, round, met_again);
        self.slots = slots.ok_or(Interrupt::Halted)?;
        self.shared.pace.gauges.hold.lock().take_if(|hold| has_acted || !hold.concerns_writes());
        outcome
    }

    /// Fetches until one more page would overfill a batch.
    async fn gather(&mut self, part: &mut Part, round: &mut Round) -> Result<Vec<Item>, Interrupt> {
        let wanted = match &self.handler {
            Handler::Gate(gate) => gate.preferred_batch(&self.primary),
            Handler::Preview(preview) => preview.preferred_batch(&self.primary),
        };
        let Lanes { sweep, pace, .. } = &*self.shared;
        let connection = self.replica.as_mut().unwrap_or(&mut self.primary);
        let until = pace.clock.now() + LONGEST_GATHERING;
        let mut items = Vec::new();
        let mut bytes = 0;
        loop {
            if pace.is_halted() {
                return Err(Interrupt::Halted);
            }
            let mut page = self.fetcher.fetch(part, connection, wanted, round).await?;
            page.retain(|item| {
                sweep.matcher.judge(&item.key) == Verdict::Selected
                    && self.shared.lives_in(&self.slots, &item.key)
            });
            bytes += page.iter().map(Item::bytes).sum::<usize>();
            let is_full = items.len() + 2 * page.len() > wanted || bytes > MOST_GATHERED_BYTES;
            items.append(&mut page);
            if is_full || *part == Part::Ended || pace.clock.now() > until {
                return Ok(items);
            }
        }
    }
}
