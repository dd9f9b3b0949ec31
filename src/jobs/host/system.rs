//! The real clock and the real servers.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_lite::future::block_on;
use parking_lot::Mutex;

use super::contract::{Budget, Clock, Host, PartSizes, Servers, Task, Turn};
use super::large_values::LargeValues;
use crate::control::{self, Allowance};
use crate::disk::SystemDisk;
use crate::upstream::{
    Booking, Closer, Connection, Counters, Deployment, Endpoint, Fault, InUse, Reading, Seat,
    Topology, Write,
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
        let node = self.deployment.node(server).begin_use();
        Arc::new(NodeBudget { node, deployment: self.deployment.clone() })
    }

    fn reading(&self, server: &Endpoint) -> Option<Reading> {
        Some(self.deployment.node(server).reading())
    }

    fn uses_tls(&self) -> bool {
        self.deployment.dialer().access().address.tls
    }

    fn replica_patience(&self) -> Duration {
        self.deployment.tuning().replica_patience
    }
}

struct NodeBudget {
    node: InUse,
    deployment: Arc<Deployment>,
}

#[async_trait]
impl Budget for NodeBudget {
    fn allowance(&self) -> Allowance {
        self.node.throttle().allowance()
    }

    async fn await_turn<'a>(
        &'a self,
        expected: Duration,
        is_halted: &(dyn Fn() -> bool + Sync),
    ) -> Option<Box<dyn Turn + 'a>> {
        Some(Box::new(self.node.throttle().turn(expected, is_halted)?))
    }

    async fn book_write(
        &self,
        connection: &mut dyn Connection,
        write: Write,
    ) -> Result<Booking, Fault> {
        self.node.book_write(connection, write, self.deployment.tuning().replica_patience).await
    }

    fn purges_pages(&self) -> bool {
        self.node.purges_pages()
    }

    fn further_lane(&self) -> Option<Seat> {
        self.node.further_lane()
    }

    fn has_too_many_lanes(&self) -> bool {
        self.node.has_too_many_lanes()
    }

    fn excuse_stalls(&self) -> Box<dyn Send + '_> {
        Box::new(self.node.excuse_stalls())
    }

    fn counters(&self) -> &Counters {
        &self.node.counters
    }
}

impl Turn for control::Turn<'_> {
    fn end(&mut self, deferred: Duration) -> Duration {
        control::Turn::end(self, deferred)
    }
}
