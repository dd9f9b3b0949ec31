//! Takes one primary through a pass, whatever happens to it on the way.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;

use super::identity::ServerIdentity;
use super::idle_evidence::{IdleClocks, IdleExaminer};
use super::lane::{Lane, Lanes};
use super::rehash;
use super::replica::{self, Follower};
use super::sweep::Sweep;
use crate::control::Hold;
use crate::jobs::condition::{Conditions, FieldTtls};
use crate::jobs::host::{Budget, Tasks};
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::operation::{Capabilities, Site};
use crate::jobs::paced::{POLL, Pace};
use crate::jobs::plan::Source;
use crate::jobs::round::Tally;
use crate::jobs::source::{CursorKind, Part};
use crate::jobs::spec::ScanOn;
use crate::jobs::state::{Outlook, Pass, Rewalks};
use crate::upstream::{Connection, Endpoint, Slots};

/// How often the server is asked whether the pass still stands.
const RECHECK_EVERY: Duration = Duration::from_millis(500);
/// Fills a round trip of 20 ms with slices for a 1 ms target.
const MOST_LANES: usize = 32;
/// With each sync shared among them, these keep a server busy through the syncs of a local disk.
const FEWEST_SYNCING_LANES: usize = 12;

pub(super) struct Shard<'a> {
    sweep: &'a Arc<Sweep>,
    endpoint: &'a Endpoint,
    capabilities: Capabilities,
    budget: Arc<dyn Budget>,
    pace: Pace,
    connection: Box<dyn Connection>,
    follower: Option<Follower>,
    examiner: IdleExaminer,
    /// As they were at the latest check.
    idle: IdleClocks,
}

/// How a server's keys are walked.
struct Cut {
    size: Option<u64>,
    parts: Vec<Part>,
    may_skip_keys: bool,
}

impl<'a> Shard<'a> {
    /// Begins a pass or goes on with one, until it is finished or interrupted.
    pub(super) async fn attempt(
        sweep: &'a Arc<Sweep>,
        endpoint: &'a Endpoint,
        is_cluster: bool,
        budget: Arc<dyn Budget>,
        pace: Pace,
    ) -> Result<(), Interrupt> {
        let mut connection = sweep.job.connect(endpoint).await?;
        let partitions = connection.info(&["route"]).await?.partitions();
        let mut shard = Self {
            sweep,
            endpoint,
            capabilities: Capabilities { is_cluster, partitions },
            budget,
            pace,
            connection,
            follower: None,
            examiner: IdleExaminer::default(),
            idle: IdleClocks::default(),
        };
        let identity = shard.identify().await?;
        let mut next = shard.choose_pass(&identity).await?;
        while let Some(pass) = next {
            shard.walk(pass.clone()).await?;
            shard.recheck(&pass).await?;
            next = shard.end_walk(pass.number).await?;
        }
        Ok(())
    }

    /// Refuses a server that this job cannot work on.
    async fn identify(&mut self) -> Result<ServerIdentity, Interrupt> {
        let Capabilities { is_cluster, partitions } = self.capabilities;
        let cluster_node = is_cluster.then_some(self.endpoint);
        let identity = ServerIdentity::ask(&mut *self.connection, cluster_node).await?;
        if identity.info.is_cluster_node() && !is_cluster && partitions == 0 {
            let why = "the server has become a cluster node: restart slacktide";
            return Err(Failure::Unsupported(why.into()).into());
        }
        if identity.is_replica() && (is_cluster || self.sweep.plan.makes_changes) {
            return Err(Interrupt::Rescan(Hold::Refused {
                error: "READONLY it is a replica".into(),
            }));
        }
        let primary = (self.endpoint, &mut *self.connection as &mut dyn Connection);
        self.idle = self.examiner.examine(&self.sweep.job, primary, &identity).await?;
        Ok(identity)
    }

    /// `None` if this primary has nothing that needs a pass.
    async fn choose_pass(&mut self, identity: &ServerIdentity) -> Result<Option<Pass>, Interrupt> {
        let sweep = self.sweep;
        let unfinished = sweep.passes().unfinished_on(self.endpoint);
        if let Some(pass) = unfinished {
            if can_go_on(&pass, identity)? {
                if let Some((replica, _)) = &pass.replica {
                    self.follower = Some(Follower::connect(&sweep.job, replica).await?);
                }
                self.recheck(&pass).await?;
                return Ok(sweep.passes().unfinished_on(self.endpoint));
            }
            sweep.discard(|other| other.number == pass.number)?;
        }
        let slots = identity.settled_slots().without(&sweep.passes().covered());
        if slots.is_empty() {
            return Ok(None);
        }
        if identity.info.is_empty() {
            let note =
                "INFO is forbidden, so replica lag and the lazy-free backlog are not watched";
            sweep.job.note(note.into());
        }
        let replica = self.choose_replica(identity).await?;
        let Cut { size, parts, may_skip_keys } = self.cut().await?;
        Ok(Some(sweep.passes().begin(Pass {
            number: 0,
            primary: self.endpoint.clone(),
            process: identity.process(),
            epoch: identity.epoch(),
            replica,
            slots,
            size,
            parts,
            tally: Tally::default(),
            yields: Vec::new(),
            outlook: Outlook::default(),
            rewalks: (may_skip_keys && sweep.plan.makes_changes).then(Rewalks::default),
            is_finished: false,
        })))
    }

    async fn choose_replica(
        &mut self,
        identity: &ServerIdentity,
    ) -> Result<Option<(Endpoint, String)>, Interrupt> {
        if self.sweep.plan.source != Source::Scan(ScanOn::Replica) {
            return Ok(None);
        }
        let chosen = Follower::choose(&self.sweep.job, identity, &self.pace).await?;
        let Some((follower, process)) = chosen else {
            let detail = format!("{} has no replica to scan", self.endpoint);
            return Err(Interrupt::Retry(Hold::Topology { detail }));
        };
        Ok(Some((self.follower.insert(follower).endpoint.clone(), process)))
    }

    async fn cut(&mut self) -> Result<Cut, Interrupt> {
        let Sweep { job, plan, input, sample, scan, .. } = &**self.sweep;
        let sizes = job.host.part_sizes;
        let fraction = match sample {
            Some(sample) => sample.fraction(job).await?,
            None => None,
        };
        if let Some(input) = input {
            // Under a limit, the start of a file should go first.
            let parts = input.cut(plan.limit.is_some(), sizes)?;
            let size = job.recorder.record().listed.filter(|_| !self.capabilities.is_cluster);
            return Ok(Cut { size, parts, may_skip_keys: false });
        }
        let partitions = self.capabilities.partitions;
        let connection =
            self.follower.as_mut().map_or(&mut self.connection, |it| &mut it.connection);
        let size = connection.key_count(plan.db).await?;
        let keys = size.unwrap_or(0);
        let kind = if partitions > 0 || scan.is_layout_void.load(Relaxed) {
            CursorKind::Unknown
        } else {
            CursorKind::detect(&mut **connection, keys, sizes).await?
        };
        let may_skip_keys = kind == CursorKind::Unknown;
        let Some(fraction) = fraction else {
            let parts = Part::whole_keyspace(kind.layout(), partitions, keys, sizes);
            return Ok(Cut { size, parts, may_skip_keys });
        };
        if partitions > 0 {
            let note = "these are the first keys of each partition, a fair sample only if the \
                        server scans in hash order";
            job.note(note.into());
        }
        let parts = Part::sample(kind.layout(), partitions, keys, fraction);
        Ok(Cut { size: None, parts, may_skip_keys })
    }

    /// Gives the pass with new parts, if it must be walked again.
    async fn end_walk(&mut self, number: u64) -> Result<Option<Pass>, Interrupt> {
        let mut ended = self.sweep.passes().get_mut(number).ok_or(Interrupt::Halted)?.clone();
        ended.end_walk();
        if !ended.is_finished {
            ended.walk_again(self.cut().await?.parts);
        }
        *self.sweep.passes().get_mut(number).ok_or(Interrupt::Halted)? = ended.clone();
        Ok(Some(ended).filter(|pass| !pass.is_finished))
    }

    /// Voids the pass if the server is not the one it began on, and takes away slots that moved.
    async fn recheck(&mut self, pass: &Pass) -> Result<(), Interrupt> {
        let identity = self.identify().await?;
        let replica_process = match &mut self.follower {
            Some(follower) => Some(follower.standing(&identity).await?.process),
            None => None,
        };
        let began_with = pass.replica.as_ref().map(|(_, process)| process);
        if !identity.still_matches(pass) || replica_process.as_ref() != began_with {
            return Err(Interrupt::Rescan(Hold::server_changed()));
        }
        let unsettled = Slots::all().without(&identity.settled_slots());
        let mut passes = self.sweep.passes();
        let pass = passes.get_mut(pass.number).ok_or(Interrupt::Halted)?;
        pass.slots = pass.slots.without(&unsettled);
        Ok(())
    }

    /// Runs lanes until every part of `pass` has ended.
    async fn walk(&mut self, pass: Pass) -> Result<(), Interrupt> {
        let Sweep { job, plan, .. } = &**self.sweep;
        let field_ttls = FieldTtls::ask(plan, &mut *self.connection).await?;
        let conditions = Conditions::new(plan, field_ttls, self.idle.primary);
        let keys_walked = match pass.size {
            Some(size) => size,
            None => self.connection.key_count(plan.db).await?.unwrap_or(0),
        };
        let waiting = (0..pass.parts.len()).rev().filter(|index| pass.parts[*index] != Part::Ended);
        let lanes = Arc::new(Lanes {
            sweep: self.sweep.clone(),
            site: Site::new(self.capabilities, conditions),
            idle: self.idle.clone(),
            pace: self.pace.clone(),
            primary: self.budget.clone(),
            replica: pass.replica.as_ref().map(|(replica, _)| job.host.servers.budget(replica)),
            keys_walked,
            waiting: Mutex::new(waiting.collect()),
            pass,
        });
        let has_doubts = job.recorder.record().ledger.has_doubts();
        if has_doubts {
            Lane::open(lanes.clone()).await?.retry_doubts().await?;
        }
        self.run_lanes(&lanes).await
    }

    /// A spare lane has its slice ready while another parses its reply, or waits for the disk.
    fn wanted_lanes(&self, lanes: &Lanes) -> usize {
        let depth = lanes.replica.as_ref().unwrap_or(&lanes.primary).allowance().depth;
        let syncs = self.sweep.plan.syncs_each_batch();
        let spare = if syncs { FEWEST_SYNCING_LANES + self.slices_per_sync(lanes) } else { 1 };
        (depth + lanes.primary.allowance().held_writes + spare).min(MOST_LANES)
    }

    fn slices_per_sync(&self, lanes: &Lanes) -> usize {
        let slice = lanes.primary.allowance().slice;
        self.pace.gauges.sync_time().div_duration_f64(slice) as usize
    }

    /// One lane's interrupt halts them all.
    async fn run_lanes(&mut self, lanes: &Arc<Lanes>) -> Result<(), Interrupt> {
        let clock = self.pace.clock.clone();
        // A TLS handshake stalls the server for milliseconds, so they must not come all at once.
        let most_at_once = if self.sweep.job.host.servers.uses_tls() { 1 } else { MOST_LANES };
        let mut tasks = Tasks::new(clock.clone());
        let mut rechecked = clock.now();
        let mut outcome = Ok(());
        loop {
            let waiting = if outcome.is_ok() { lanes.waiting.lock().len() } else { 0 };
            let missing = self.wanted_lanes(lanes).saturating_sub(tasks.running());
            for _ in 0..missing.min(waiting).min(most_at_once) {
                let seat = self.budget.further_lane().filter(|_| tasks.running() > 0);
                if seat.is_none() && tasks.running() > 0 {
                    break;
                }
                let lanes = lanes.clone();
                tasks.spawn((), async move {
                    let _seat = seat;
                    Lane::open(lanes).await?.run().await
                });
            }
            self.pace.gauges.lanes.store(tasks.running(), Relaxed);
            if tasks.running() == 0 {
                return outcome;
            }
            let mut news = tasks.next(POLL).await.map_or(Ok(()), |((), ending)| ending);
            if news.is_ok() && outcome.is_ok() {
                news = self.help_any_rehash(lanes).await;
            }
            if news.is_ok() && outcome.is_ok() && clock.now() - rechecked >= RECHECK_EVERY {
                news = self.keep_watch(lanes).await;
                rechecked = clock.now();
            }
            if let Err(interrupt) = news {
                self.pace.gauges.is_halted.store(true, Relaxed);
                outcome = Err(interrupt.or_graver(outcome.err()));
            }
        }
    }

    async fn keep_watch(&mut self, lanes: &Lanes) -> Result<(), Interrupt> {
        self.recheck(&lanes.pass).await?;
        if !self.idle.is_like(&lanes.idle) {
            let detail = "the replicas or the settings of the server have changed".into();
            return Err(Interrupt::Retry(Hold::Topology { detail }));
        }
        if self.pace.gauges.lanes.load(Relaxed) > 1 && self.budget.has_too_many_lanes() {
            return Err(Interrupt::Retry(Hold::Connections));
        }
        Ok(())
    }

    async fn help_any_rehash(&mut self, lanes: &Lanes) -> Result<(), Interrupt> {
        if !self.sweep.plan.makes_changes || !lanes.primary.take_rehash_check() {
            return Ok(());
        }
        let db = self.sweep.plan.db;
        let Some(buckets) = rehash::under_way(&mut *self.connection, db).await? else {
            return Ok(());
        };
        let Some(mut help) = lanes.primary.help_rehash(buckets) else { return Ok(()) };
        rehash::push_through(lanes.connect_to_primary().await?, db, buckets, &mut *help).await
    }
}

/// With no `run_id` there is no telling whether this is the process that gave the cursors.
fn can_go_on(pass: &Pass, identity: &ServerIdentity) -> Result<bool, Failure> {
    let has_its_replica = match &pass.replica {
        Some((replica, _)) => replica::candidates(identity)?.contains(replica),
        None => true,
    };
    Ok(pass.process.is_some() && identity.still_matches(pass) && has_its_replica)
}
