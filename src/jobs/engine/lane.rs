//! One connection's share of a pass: gather a batch of keys, act on it, move the checkpoint.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::sight::{IDENTITY, process};
use super::{Purpose, Sweep};
use crate::control::Hold;
use crate::jobs::action::{Action, BackUp, Change, Inspect, Rehearse, Round, Terrain};
use crate::jobs::interrupt::Interrupt;
use crate::jobs::pass::Pass;
use crate::jobs::source::{Part, Source};
use crate::jobs::wire::{Gauges, Wire};
use crate::keys::{Key, Verdict};
use crate::upstream::{Info, Node, Slots};

/// Where matches are rare, a batch goes unfilled after this long, to keep the checkpoint moving.
const LONGEST_GATHERING: Duration = Duration::from_millis(100);
/// Bounds memory where names are long.
const MOST_GATHERED_BYTES: usize = 1 << 20;

/// What the lanes of one pass have in common.
pub(super) struct Lanes<'a> {
    pub sweep: &'a Sweep<'a>,
    pub pass: &'a Pass,
    pub terrain: Terrain,
    pub gauges: &'a Gauges,
    pub primary: &'a Node,
    pub replica: Option<&'a Node>,
    /// How many keys the walked server holds, or 0.
    pub keys_walked: u64,
    /// Indexes of the parts that no lane has taken, last first.
    pub waiting: Mutex<Vec<usize>>,
    /// No lane walks while doubts are settled, or it might change their keys and hide the answer.
    pub settling: Mutex<()>,
}

struct Lane<'a> {
    primary: Wire<'a>,
    replica: Option<Wire<'a>>,
    source: Source<'a>,
    slots: Slots,
}

impl Lanes<'_> {
    pub(super) fn run_one(&self) -> Result<(), Interrupt> {
        let (job, pass) = (self.sweep.job, self.pass);
        let is_same_replica =
            |info: &Info| info.text("run_id") == pass.replica.as_ref().map(|(_, id)| &id[..]);
        let mut primary = self.connect_to_primary()?;
        let mut lane = Lane {
            source: Source::new(job, &self.sweep.prefilter, self.keys_walked, &mut primary)?,
            primary,
            replica: self
                .replica
                .map(|replica| self.connect(replica, is_same_replica))
                .transpose()?,
            slots: pass.slots.clone(),
        };
        let mut action: Box<dyn Action> = match &self.sweep.purpose {
            Purpose::Rehearse => Box::new(Rehearse::new(job, &self.sweep.passes, self.terrain)),
            Purpose::Survey(surveying) => Box::new(Inspect::new(
                job,
                &surveying.select,
                surveying.options.size,
                &mut lane.primary,
            )?),
            Purpose::Change => {
                let terrain = Terrain {
                    copying_touches: self.copying_touches(&mut lane.primary)?,
                    ..self.terrain
                };
                let mut change = Change::new(job, terrain)?;
                let _other_lanes_wait = self.settling.lock();
                change.settle_doubts(|key| self.lives_in(&lane.slots, key), &mut lane.primary)?;
                match &job.files.backup {
                    Some(file) => Box::new(BackUp::new(job, file, change, terrain)),
                    None => Box::new(change),
                }
            }
        };
        let next_part = || self.waiting.lock().pop();
        while let Some(index) = next_part() {
            let mut part = pass.parts[index].clone();
            while part != Part::Ended {
                self.round(&mut lane, &mut *action, index, &mut part)?;
            }
        }
        Ok(())
    }

    pub(super) fn connect_to_primary(&self) -> Result<Wire<'_>, Interrupt> {
        self.connect(self.primary, |info| process(info) == self.pass.process)
    }

    /// A cursor is valid only in the process that gave it, so each connection is checked.
    fn connect<'a>(
        &'a self,
        node: &'a Node,
        is_same: impl Fn(&Info) -> bool,
    ) -> Result<Wire<'a>, Interrupt> {
        let job = self.sweep.job;
        let mut connection = job.connect(node.endpoint())?;
        if !is_same(&connection.info(&IDENTITY)?) {
            return Err(Interrupt::Rescan(Hold::server_changed()));
        }
        let max_share = job.spec.limits.max_share.map(|share| share.fraction());
        Ok(Wire {
            connection,
            node,
            gauges: self.gauges,
            stopping: &job.stopping,
            max_share,
            is_deleting: false,
        })
    }

    /// Keeps a backup's DUMP from resetting idle times, where the server allows that.
    fn copying_touches(&self, wire: &mut Wire) -> Result<bool, Interrupt> {
        let spec = &self.sweep.job.spec;
        let touches = spec.backup.is_some()
            && wire.connection.call_if_allowed::<()>(&["CLIENT", "NO-TOUCH", "ON"])?.is_none();
        if touches && spec.select.idle_over.is_some() && !spec.select.trust_idle {
            return Err(Interrupt::Fatal(
                "--idle-over with --backup needs CLIENT NO-TOUCH (Redis 7.2 or Valkey), because DUMP resets idle \
                 times; with --trust-idle, idle time is checked at the copy and not again at the delete"
                    .into(),
            ));
        }
        Ok(touches)
    }

    fn lives_in(&self, slots: &Slots, key: &[u8]) -> bool {
        !self.terrain.is_cluster || slots.contains(Slots::of_key(key))
    }

    fn round(
        &self,
        lane: &mut Lane,
        action: &mut dyn Action,
        index: usize,
        part: &mut Part,
    ) -> Result<(), Interrupt> {
        let mut round = Round::default();
        let keys = self.gather(lane, action.appetite(&lane.primary), part, &mut round)?;
        let has_acted = !keys.is_empty();
        let outcome = action.handle(keys, &mut lane.primary, &mut round);
        // At the limit the job ends, so what was counted on the way must be kept.
        if matches!(outcome, Ok(()) | Err(Interrupt::LimitReached)) {
            let slots = self.sweep.passes.commit(self.pass.number, index, part, &round);
            lane.slots = slots.ok_or(Interrupt::Halted)?;
            if let Purpose::Survey(surveying) = &self.sweep.purpose {
                surveying.add(&round.observations);
            }
            self.gauges.hold.lock().take_if(|hold| has_acted || !hold.concerns_writes());
        }
        outcome
    }

    /// Fetches until one more page would overfill a batch.
    fn gather(
        &self,
        lane: &mut Lane,
        appetite: usize,
        part: &mut Part,
        round: &mut Round,
    ) -> Result<Vec<Key>, Interrupt> {
        let (began, mut keys, mut bytes) = (Instant::now(), Vec::new(), 0);
        let wire = lane.replica.as_mut().unwrap_or(&mut lane.primary);
        loop {
            if wire.is_halted() {
                return Err(Interrupt::Halted);
            }
            let before = keys.len();
            for key in lane.source.fetch(part, wire, appetite, round)? {
                match self.sweep.job.matcher.judge(&key) {
                    _ if !self.lives_in(&lane.slots, &key) => {}
                    Verdict::NotSelected => {}
                    Verdict::Protected => round.tally.protected += 1,
                    Verdict::Selected => {
                        bytes += key.len();
                        keys.push(key);
                    }
                }
            }
            let is_full = 2 * keys.len() - before > appetite
                || bytes + round.copied_bytes > MOST_GATHERED_BYTES;
            if is_full || *part == Part::Ended || began.elapsed() > LONGEST_GATHERING {
                return Ok(keys);
            }
        }
    }
}
