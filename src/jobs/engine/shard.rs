//! Takes one primary through a pass, whatever happens to it on the way.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::lane::Lanes;
use super::rehash;
use super::replica::{self, Follower};
use super::sight::{IDENTITY, Sight, process};
use super::{Purpose, Sweep};
use crate::backup::Direction;
use crate::control::Hold;
use crate::jobs::action::{IdleTrust, Terrain};
use crate::jobs::interrupt::Interrupt;
use crate::jobs::pass::{Pass, Tally};
use crate::jobs::source::{Layout, Part};
use crate::jobs::spec::ScanOn;
use crate::jobs::wire::Gauges;
use crate::upstream::{BlockingConnection, Endpoint, Slots};

/// How often the server is asked whether the pass still stands.
const LOOK_EVERY: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(20);
/// Fills a round trip of 20 ms with slices for a 1 ms target.
const MOST_LANES: usize = 32;

pub(super) struct Shard<'a> {
    sweep: &'a Sweep<'a>,
    endpoint: &'a Endpoint,
    is_cluster: bool,
    gauges: &'a Gauges,
    connection: BlockingConnection,
    follower: Option<Follower>,
    /// GeminiDB's, or 0.
    partitions: usize,
}

impl<'a> Shard<'a> {
    /// Begins a pass or goes on with one, until it is finished or interrupted.
    pub(super) fn attempt(
        sweep: &'a Sweep<'a>,
        endpoint: &'a Endpoint,
        is_cluster: bool,
        gauges: &'a Gauges,
    ) -> Result<(), Interrupt> {
        let job = sweep.job;
        let primary = job.deployment.node(endpoint).begin_use();
        let mut connection = job.connect(endpoint)?;
        let partitions = connection.info(&["route"])?.partitions();
        let mut shard =
            Self { sweep, endpoint, is_cluster, gauges, connection, follower: None, partitions };
        let (sight, idle) = shard.look()?;
        let Some(pass) = shard.choose_pass(&sight)? else { return Ok(()) };
        let replica =
            pass.replica.as_ref().map(|(endpoint, _)| job.deployment.node(endpoint).begin_use());
        let waiting = (0..pass.parts.len()).rev().filter(|index| pass.parts[*index] != Part::Ended);
        let lanes = Lanes {
            sweep,
            pass: &pass,
            terrain: Terrain { is_cluster, idle, copying_touches: false },
            gauges,
            primary: &primary,
            replica: replica.as_deref(),
            keys_walked: pass.size.map_or_else(
                || {
                    futures_lite::future::block_on(<dyn crate::upstream::Connection>::key_count(
                        &mut shard.connection,
                        job.spec.db(),
                    ))
                    .map(Option::unwrap_or_default)
                },
                Ok,
            )?,
            settling: Mutex::default(),
            waiting: Mutex::new(waiting.collect()),
        };
        shard.run(&lanes)?;
        shard.recheck(&pass)?;
        sweep.passes.update(pass.number, |pass| pass.is_finished = true);
        Ok(())
    }

    fn look(&mut self) -> Result<(Sight, IdleTrust), Interrupt> {
        let select = &self.sweep.job.spec.select;
        let sections =
            if select.idle_over.is_some() { &IdleTrust::SECTIONS[..] } else { &IDENTITY };
        let sight = Sight::take(&mut self.connection, self.endpoint, self.is_cluster, sections)?;
        if self.partitions == 0 {
            sight.check_mode()?;
        }
        if sight.is_replica() && (self.is_cluster || matches!(self.sweep.purpose, Purpose::Change))
        {
            return Err(Interrupt::Rescan(Hold::Refused {
                error: "READONLY it is a replica".into(),
            }));
        }
        let idle = IdleTrust::judge(select, &sight.info).map_err(Interrupt::Fatal)?;
        Ok((sight, idle))
    }

    /// `None` if this primary has nothing that needs a pass.
    fn choose_pass(&mut self, sight: &Sight) -> Result<Option<Pass>, Interrupt> {
        if let Some(pass) = self.sweep.passes.unfinished_on(self.endpoint) {
            let replicas = pass.replica.as_ref().map(|_| replica::candidates(sight)).transpose()?;
            let kept = pass
                .replica
                .as_ref()
                .filter(|(kept, _)| replicas.iter().flatten().any(|it| it == kept));
            // With no INFO there is no telling whether this is the same process.
            if pass.process.is_some()
                && sight.upholds(&pass)
                && kept.is_some() == pass.replica.is_some()
            {
                self.follower = kept.map(|(endpoint, _)| self.follow(endpoint)).transpose()?;
                self.recheck(&pass)?;
                return Ok(self.sweep.passes.unfinished_on(self.endpoint));
            }
            self.sweep.discard(|other| other.number == pass.number)?;
        }
        let slots = sight.settled_slots().without(&self.sweep.passes.covered());
        if slots.is_empty() {
            return Ok(None);
        }
        if process(&sight.info).is_none() {
            self.sweep.job.record.lock().note(
                "INFO is forbidden, so replica lag and the lazy-free backlog are not watched"
                    .into(),
            );
        }
        let replica = match self.sweep.job.spec.limits.scan_on {
            ScanOn::Primary => None,
            ScanOn::Replica => Some(self.await_replica(sight)?),
        };
        let (size, parts) = self.cut_into_parts()?;
        Ok(Some(self.sweep.passes.begin(Pass {
            number: 0,
            primary: self.endpoint.clone(),
            process: process(&sight.info),
            epoch: sight.epoch(),
            replica,
            slots,
            size,
            parts,
            tally: Tally::default(),
            yields: Vec::new(),
            is_finished: false,
        })))
    }

    fn cut_into_parts(&mut self) -> Result<(Option<u64>, Vec<Part>), Interrupt> {
        let job = self.sweep.job;
        let listed = job.record.lock().listed;
        if let Some((restore, contents)) =
            job.spec.restore.as_ref().zip(job.files.restored.as_ref())
        {
            // A key may be in a backup twice, and its newer copy must be the one that stays.
            let direction =
                if restore.replace { Direction::OldestFirst } else { Direction::NewestFirst };
            return Ok((
                None,
                vec![Part::Backup {
                    offset: contents.start(direction),
                    length: contents.length,
                    direction,
                }],
            ));
        }
        if let Some(listed) = listed {
            self.sweep.draw(None, 0, 0)?;
            // Under a limit, the start of a list should go first.
            let parts = Part::of_list(&job.folder.list(), job.spec.limits.limit.is_some())?;
            return Ok(((!self.is_cluster).then_some(listed), parts));
        }
        let connection = self
            .follower
            .as_mut()
            .map_or(&mut self.connection, |follower| &mut follower.connection);
        let size = futures_lite::future::block_on(<dyn crate::upstream::Connection>::key_count(
            connection,
            job.spec.db(),
        ))?;
        let server = connection.info(&["server"])?;
        let layout = match self.partitions {
            0 => Layout::detect(connection, &server, size.unwrap_or(0))?,
            _ => None,
        };
        Ok(match self.sweep.draw(layout, self.partitions, size.unwrap_or(0))? {
            Some(parts) => (None, parts),
            None => (size, Part::whole_keyspace(layout, self.partitions, size.unwrap_or(0))),
        })
    }

    fn follow(&self, replica: &Endpoint) -> Result<Follower, Interrupt> {
        Ok(Follower { endpoint: replica.clone(), connection: self.sweep.job.connect(replica)? })
    }

    /// Picks a replica, and waits until it has all that the primary had at `sight`.
    fn await_replica(&mut self, sight: &Sight) -> Result<(Endpoint, String), Interrupt> {
        // At random, so that one broken replica cannot hold the job for ever.
        let Some(endpoint) = fastrand::choice(replica::candidates(sight)?) else {
            let detail = format!("{} has no replica to scan", self.endpoint);
            return Err(Interrupt::Retry(Hold::Topology { detail }));
        };
        let head: u64 = sight.info.number("master_repl_offset").unwrap_or(u64::MAX);
        let mut follower = self.follow(&endpoint)?;
        while !self.sweep.job.stopping.load(Relaxed) && !self.gauges.halted.load(Relaxed) {
            let (process, offset) = follower.standing(sight)?;
            if offset >= head {
                self.follower = Some(follower);
                return Ok((endpoint, process));
            }
            *self.gauges.hold.lock() =
                Some(Hold::ReplicaLag { replica: endpoint.to_string(), bytes: head - offset });
            std::thread::sleep(POLL);
        }
        Err(Interrupt::Halted)
    }

    /// Voids the pass if the server is not the one it began on, and takes away slots that moved.
    fn recheck(&mut self, pass: &Pass) -> Result<(), Interrupt> {
        let (sight, _) = self.look()?;
        let replica =
            self.follower.as_mut().map(|follower| follower.standing(&sight)).transpose()?;
        if !sight.upholds(pass)
            || replica.map(|(id, _)| id) != pass.replica.clone().map(|(_, id)| id)
        {
            return Err(Interrupt::Rescan(Hold::server_changed()));
        }
        let unsettled = Slots::all().without(&sight.settled_slots());
        let narrow = |pass: &mut Pass| pass.slots = pass.slots.without(&unsettled);
        self.sweep.passes.update(pass.number, narrow).ok_or(Interrupt::Halted)
    }

    fn help_with_rehash(&mut self, lanes: &Lanes) -> Result<(), Interrupt> {
        let db = self.sweep.job.spec.db();
        match rehash::under_way(&mut self.connection, db)? {
            Some(buckets) => rehash::push_through(lanes.connect_to_primary()?, db, buckets),
            None => Ok(()),
        }
    }

    /// Runs lanes until every part has ended. One lane's interrupt halts them all.
    fn run(&mut self, lanes: &Lanes) -> Result<(), Interrupt> {
        let (report, endings) = mpsc::channel();
        let (mut running, mut looked, mut outcome) = (0, Instant::now(), Ok(()));
        let mut was_late = false;
        // A TLS handshake stalls the server for milliseconds, so they must not come all at once.
        let uses_tls = self.sweep.job.deployment.dialer().access().address.tls;
        let most_at_once = if uses_tls { 1 } else { MOST_LANES };
        std::thread::scope(|scope| {
            loop {
                let depth = lanes.replica.unwrap_or(lanes.primary).throttle().allowance().depth;
                // A spare lane has its slice ready while another parses its reply, or waits for the disk.
                let spare = if self.sweep.job.files.backup.is_some() { 2 } else { 1 };
                let waiting = if outcome.is_ok() { lanes.waiting.lock().len() } else { 0 };
                let missing = (depth + spare).min(MOST_LANES).saturating_sub(running);
                for _ in 0..missing.min(waiting).min(most_at_once) {
                    let report = report.clone();
                    scope.spawn(move || report.send(Interrupt::on_panic(|| lanes.run_one())));
                    running += 1;
                }
                if running == 0 {
                    return outcome;
                }
                let mut news =
                    endings.recv_timeout(POLL).inspect(|_| running -= 1).unwrap_or(Ok(()));
                let hold = lanes.primary.throttle().allowance().hold;
                was_late |= hold.is_some_and(|hold| hold.is_for_lateness());
                if news.is_ok() && outcome.is_ok() && looked.elapsed() >= LOOK_EVERY {
                    news = self.recheck(lanes.pass);
                    if news.is_ok() && std::mem::take(&mut was_late) {
                        news = self.help_with_rehash(lanes);
                    }
                    looked = Instant::now();
                }
                if let Err(interrupt) = news {
                    self.gauges.halted.store(true, Relaxed);
                    outcome = Err(interrupt.or_graver(outcome.err()));
                }
            }
        })
    }
}
