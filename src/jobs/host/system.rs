//! The real clock and the real servers.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_lite::future::block_on;
use parking_lot::Mutex;

use super::contract::{Budget, Clock, Host, PartSizes, RehashHelp, Servers, Task, Turn};
use super::large_values::LargeValues;
use crate::control::{self, Allowance, Answer, Cost, Extras, Request, Stop, Work};
use crate::disk::SystemDisk;
use crate::upstream::{
    Closer, Connection, Counters, Deployment, Endpoint, Fault, InUse, Node, Reading, Seat, Topology,
};

/// About one batch of keys, and many batches of a file, so that few batches go unfilled.
const PART_SIZES: PartSizes = PartSizes { keys: 250, file_bytes: 256 << 10 };

pub(in crate::jobs) fn system_host(deployment: Arc<Deployment>, largest_value: u64) -> Host {
    Host {
        clock: Arc::new(Threads),
        servers: Arc::new(Upstream { deployment, closers: Mutex::default() }),
        disk: Arc::new(SystemDisk),
        part_sizes: PART_SIZES,
        large_values: LargeValues::up_to(largest_value),
    }
}

/// A thread for each task, because a slice is shorter than a tick of tokio's timer.
struct Threads;

#[async_trait]
impl Clock for Threads {
    fn now(&self) -> Instant {
        Instant::now()
    }

    async fn sleep(&self, time: Duration) {
        futures_timer::Delay::new(time).await;
    }

    fn spawn(&self, task: Task) -> io::Result<()> {
        std::thread::Builder::new().spawn(move || block_on(task)).map(drop)
    }
}

struct Upstream {
    deployment: Arc<Deployment>,
    closers: Mutex<Vec<Closer>>,
}

#[async_trait]
impl Servers for Upstream {
    async fn discover(&self) -> Result<Topology, Fault> {
        self.deployment.discover()
    }

    fn admit(&self) -> Option<Seat> {
        self.deployment.admit_job()
    }

    fn has_too_many_jobs(&self) -> bool {
        self.deployment.has_too_many_jobs()
    }

    async fn connect(&self, server: &Endpoint, db: u32) -> Result<Box<dyn Connection>, Fault> {
        let connection = self.deployment.connect_for_job(server, db)?;
        let mut closers = self.closers.lock();
        closers.retain(Closer::is_open);
        closers.push(connection.closer());
        Ok(Box::new(connection))
    }

    fn hang_up(&self) {
        self.closers.lock().iter().for_each(Closer::close);
    }

    fn budget(&self, server: &Endpoint) -> Arc<dyn Budget> {
        Arc::new(self.deployment.node(server).begin_use())
    }

    fn reading(&self, server: &Endpoint, work: Work) -> Option<Reading> {
        Some(self.deployment.node(server).reading_for(work))
    }

    fn uses_tls(&self) -> bool {
        self.deployment.dialer().access().address.tls
    }

    fn replica_patience(&self) -> Duration {
        self.deployment.tuning().replica_patience
    }
}

#[async_trait]
impl Budget for InUse {
    fn allowance(&self) -> Allowance {
        self.throttle().budget().allowance()
    }

    async fn await_room(
        &self,
        request: &Request,
        connection: &mut dyn Connection,
        is_halted: &(dyn Fn() -> bool + Sync),
    ) -> Result<bool, Fault> {
        loop {
            match self.throttle().await_room(request, is_halted) {
                Ok(()) => return Ok(true),
                Err(Stop::Halted) => return Ok(false),
                Err(Stop::Ask(asking)) => self.ask(asking, connection).await?,
            }
        }
    }

    async fn await_turn<'a>(
        &'a self,
        request: &Request,
        connection: &mut dyn Connection,
        is_halted: &(dyn Fn() -> bool + Sync),
    ) -> Result<Option<Box<dyn Turn + 'a>>, Fault> {
        loop {
            match self.throttle().await_turn(request, is_halted) {
                Ok(turn) => return Ok(Some(Box::new(turn))),
                Err(Stop::Halted) => return Ok(None),
                Err(Stop::Ask(asking)) => self.ask(asking, connection).await?,
            }
        }
    }

    fn further_lane(&self) -> Option<Seat> {
        Node::further_lane(self)
    }

    fn has_too_many_lanes(&self) -> bool {
        Node::has_too_many_lanes(self)
    }

    fn take_rehash_check(&self) -> bool {
        self.throttle().budget().take_rehash_check(Instant::now())
    }

    fn help_rehash(&self, buckets: u64) -> Option<Box<dyn RehashHelp + '_>> {
        let is_wanted = self.throttle().budget().begin_rehash_help(buckets);
        is_wanted.then(|| Box::new(Helping { node: self, was_in_vain: false }) as _)
    }

    fn counters(&self) -> &Counters {
        &self.counters
    }
}

impl Turn for control::Turn<'_> {
    fn extras(&self) -> Extras {
        self.extras
    }

    fn end(self: Box<Self>, answer: Answer) -> Cost {
        control::Turn::end(*self, answer)
    }
}

struct Helping<'a> {
    node: &'a Node,
    was_in_vain: bool,
}

impl RehashHelp for Helping<'_> {
    fn was_in_vain(&mut self) {
        self.was_in_vain = true;
    }
}

impl Drop for Helping<'_> {
    fn drop(&mut self) {
        self.node.throttle().budget().end_rehash_help(self.was_in_vain);
    }
}
