//! Keeps a worker on each primary until every slot is covered by a pass that still stands.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;

use super::shard::Shard;
use super::sight::{IDENTITY, Sight};
use super::{Passes, Surveying};
use crate::control::Hold;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::job::Job;
use crate::jobs::pass::Pass;
use crate::jobs::source::{Layout, Part, Prefilter};
use crate::jobs::wire::Gauges;
use crate::upstream::{Endpoint, Slots, Topology};

/// Between looks at the topology, and before a shard is tried again.
const PAUSE: Duration = Duration::from_millis(200);

pub enum Purpose {
    Change,
    Rehearse,
    Survey(Box<Surveying>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Complete,
    LimitReached,
    Stopped,
}

pub struct Sweep<'a> {
    pub(super) job: &'a Job,
    pub purpose: Purpose,
    pub(super) prefilter: Prefilter,
    pub passes: Passes,
    pub(in crate::jobs) shards: Mutex<BTreeMap<Endpoint, Arc<Gauges>>>,
    /// A reason to wait that is no one shard's.
    pub hold: Mutex<Option<Hold>>,
    is_over: AtomicBool,
}

impl<'a> Sweep<'a> {
    pub(in crate::jobs) fn new(job: &'a Job, purpose: Purpose, passes: Vec<Pass>) -> Self {
        let prefilter = match purpose {
            // A sample must see the keys that do not match as well, to know their share.
            Purpose::Survey(_) => Prefilter::default(),
            _ => Prefilter {
                pattern: job.matcher.covering_pattern(),
                key_type: job.spec.select.key_type,
            },
        };
        Self {
            job,
            purpose,
            prefilter,
            passes: Passes::new(passes),
            shards: Mutex::default(),
            hold: Mutex::default(),
            is_over: AtomicBool::new(false),
        }
    }

    pub fn run(&self) -> Result<Ending, String> {
        let (report, endings) = mpsc::channel();
        let mut working = BTreeSet::new();
        let mut outcome = std::thread::scope(|scope| {
            let outcome = loop {
                if self.job.stopping.load(Relaxed) {
                    break Err(Interrupt::Halted);
                }
                match self.next_shards(&working) {
                    Ok(None) => break Ok(()),
                    Ok(Some((shards, is_cluster))) => {
                        for endpoint in shards {
                            working.insert(endpoint.clone());
                            let report = report.clone();
                            scope.spawn(move || {
                                let outcome =
                                    Interrupt::on_panic(|| self.work(&endpoint, is_cluster));
                                report.send((endpoint, outcome))
                            });
                        }
                    }
                    Err(Interrupt::Retry(hold) | Interrupt::Rescan(hold)) => {
                        *self.hold.lock() = Some(hold)
                    }
                    Err(interrupt) => break Err(interrupt),
                }
                if let Ok((endpoint, outcome)) = endings.recv_timeout(PAUSE) {
                    working.remove(&endpoint);
                    if outcome.is_err() {
                        break outcome;
                    }
                }
            };
            self.is_over.store(true, Relaxed);
            self.shards.lock().values().for_each(|gauges| gauges.halted.store(true, Relaxed));
            outcome
        });
        for interrupt in endings.try_iter().filter_map(|(_, outcome)| outcome.err()) {
            outcome = Err(interrupt.or_graver(outcome.err()));
        }
        match outcome {
            Ok(()) => Ok(Ending::Complete),
            Err(Interrupt::LimitReached) => Ok(Ending::LimitReached),
            Err(Interrupt::Fatal(error)) => Err(error),
            Err(_) => Ok(Ending::Stopped),
        }
    }

    /// The primaries that need a worker, and whether they are a cluster. `None` when all is done.
    fn next_shards(
        &self,
        working: &BTreeSet<Endpoint>,
    ) -> Result<Option<(Vec<Endpoint>, bool)>, Interrupt> {
        let topology = self.job.deployment.discover()?;

        let is_primary =
            |endpoint: &Endpoint| topology.primaries().any(|member| member.endpoint == *endpoint);
        self.discard(|pass| !is_primary(&pass.primary))?;
        self.shards.lock().retain(|endpoint, gauges| {
            gauges.halted.fetch_or(!is_primary(endpoint), Relaxed);
            is_primary(endpoint)
        });
        let needed = Slots::all().without(&self.passes.covered());
        if needed.is_empty() && working.is_empty() {
            return self.confirm(&topology).map(|()| None);
        }
        let has_work = |slots: &Slots| slots.without(&needed) != *slots;
        let shards = topology.primaries().filter(|member| has_work(&member.slots));
        let shards: Vec<Endpoint> = shards.map(|member| member.endpoint.clone()).collect();
        *self.hold.lock() = (shards.is_empty() && working.is_empty())
            .then(|| Hold::Topology { detail: format!("no primary serves slots {needed}") });
        Ok(Some((
            shards.into_iter().filter(|shard| !working.contains(shard)).collect(),
            topology.is_cluster,
        )))
    }

    /// Makes one attempt on a shard. Errors are those that end the whole sweep.
    fn work(&self, endpoint: &Endpoint, is_cluster: bool) -> Result<(), Interrupt> {
        let gauges = {
            let mut shards = self.shards.lock();
            let gauges = shards.entry(endpoint.clone()).or_default();
            gauges.halted.store(self.is_over.load(Relaxed), Relaxed);
            gauges.clone()
        };
        let covered = self.passes.covered();
        let hold = match Shard::attempt(self, endpoint, is_cluster, &gauges) {
            Ok(()) if self.passes.covered() == covered => {
                Some(Hold::Topology { detail: "a slot is moving".into() })
            }
            Ok(()) | Err(Interrupt::Halted) => None,
            Err(Interrupt::Retry(hold)) => Some(hold),
            Err(Interrupt::Rescan(hold)) => {
                self.discard(|pass| pass.primary == *endpoint)?;
                Some(hold)
            }
            Err(interrupt) => return Err(interrupt),
        };
        if matches!(hold, Some(Hold::Unreachable { .. } | Hold::Refused { .. } | Hold::NoAnswer)) {
            self.job.deployment.node(endpoint).counters.errors.fetch_add(1, Relaxed);
        }
        *gauges.hold.lock() = hold.clone();
        if hold.is_some() {
            std::thread::sleep(PAUSE);
        }
        Ok(())
    }

    /// A primary that restarted or was replaced after its pass may have lost the last changes.
    fn confirm(&self, topology: &Topology) -> Result<(), Interrupt> {
        if topology.is_failing_over {
            return Err(Interrupt::Retry(Hold::Topology {
                detail: "a failover is in progress".into(),
            }));
        }
        for pass in self.passes.snapshot().iter().filter(|pass| pass.is_finished) {
            let mut connection = self.job.connect(&pass.primary)?;
            let sight = Sight::take(&mut connection, &pass.primary, false, &IDENTITY)?;
            let was_demoted = sight.is_replica() && matches!(self.purpose, Purpose::Change);
            if !sight.is_same_primary(pass) || was_demoted {
                self.discard(|other| other.primary == pass.primary)?;
                return Err(Interrupt::Retry(Hold::server_changed()));
            }
        }
        Ok(())
    }

    /// The parts that a sample draws from a shard of `size` keys. `None` if all of it is walked.
    pub(super) fn draw(
        &self,
        layout: Option<Layout>,
        partitions: usize,
        size: u64,
    ) -> Result<Option<Vec<Part>>, Interrupt> {
        match &self.purpose {
            Purpose::Survey(surveying) => surveying.parts(self.job, layout, partitions, size),
            _ => Ok(None),
        }
    }

    pub(super) fn discard(&self, is_void: impl Fn(&Pass) -> bool) -> Result<(), Interrupt> {
        let (discarded, left) = self.passes.discard(is_void);
        if discarded > 0 {
            self.job
                .record
                .lock()
                .note("a server changed during the job, so its keys were walked again".into());
        }
        match (&self.purpose, &self.job.files.log) {
            (Purpose::Rehearse, Some(log)) if discarded > 0 && left == 0 => {
                log.clear().map_err(|error| Interrupt::disk("write the log", error))
            }
            // Observations cannot be taken back one shard at a time.
            (Purpose::Survey(surveying), _) if discarded > 0 => {
                self.passes.discard(|_| true);
                surveying.start_over();
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
