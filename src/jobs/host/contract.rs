//! The traits through which the engine meets the world.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;

use super::large_values::LargeValues;
use crate::control::Allowance;
use crate::disk::Disk;
use crate::upstream::{
    Booking, Connection, Counters, Endpoint, Fault, Reading, Seat, Topology, Write,
};

pub type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

#[derive(Clone)]
pub struct Host {
    pub clock: Arc<dyn Clock>,
    pub servers: Arc<dyn Servers>,
    pub disk: Arc<dyn Disk>,
    pub part_sizes: PartSizes,
    pub large_values: Arc<LargeValues>,
}

/// The least that is worth a part of its own.
#[derive(Debug, Clone, Copy)]
pub struct PartSizes {
    pub keys: u64,
    pub file_bytes: u64,
}

#[async_trait]
pub trait Clock: Send + Sync {
    fn now(&self) -> Instant;

    async fn sleep(&self, time: Duration);

    /// The task may block, and delays no other by that.
    fn spawn(&self, task: Task) -> io::Result<()>;
}

/// One job's way to a deployment.
#[async_trait]
pub trait Servers: Send + Sync {
    async fn discover(&self) -> Result<Topology, Fault>;

    /// The right to a job's first few connections. `None` while the servers have none to spare.
    fn admit(&self) -> Option<Seat>;

    /// Whether a server's other clients need the connections of some job.
    fn has_too_many_jobs(&self) -> bool;

    async fn connect(&self, server: &Endpoint, db: u32) -> Result<Box<dyn Connection>, Fault>;

    /// Closes every connection that `connect` has given.
    fn hang_up(&self);

    /// The server is watched closely for as long as this lives.
    fn budget(&self, server: &Endpoint) -> Arc<dyn Budget>;

    fn reading(&self, server: &Endpoint) -> Option<Reading>;

    fn uses_tls(&self) -> bool;

    /// How long a replica that makes no progress may hold a job.
    fn replica_patience(&self) -> Duration;
}

/// One server's spare time, which all jobs on it share.
#[async_trait]
pub trait Budget: Send + Sync {
    fn allowance(&self) -> Allowance;

    /// Waits until a slice that should take `expected` may start. `None` once `is_halted`.
    async fn await_turn<'a>(
        &'a self,
        expected: Duration,
        is_halted: &(dyn Fn() -> bool + Sync),
    ) -> Option<Box<dyn Turn + 'a>>;

    /// May ask the server through `connection` how its replicas and its allocator stand.
    async fn book_write(
        &self,
        connection: &mut dyn Connection,
        write: Write,
    ) -> Result<Booking, Fault>;

    /// Whether deletes that are sent now should be followed by MEMORY PURGE.
    fn purges_pages(&self) -> bool;

    /// The right to a lane beyond a job's first.
    fn further_lane(&self) -> Option<Seat>;

    /// Whether the server's other clients need some of the lanes' connections.
    fn has_too_many_lanes(&self) -> bool;

    /// While the result lives, lone stalls do not hold work.
    fn excuse_stalls(&self) -> Box<dyn Send + '_>;

    fn counters(&self) -> &Counters;
}

/// The right to one slice. Dropping it gives it up.
pub trait Turn: Send {
    /// Gives how long the slice occupied the server. It has left `deferred` work behind.
    fn end(&mut self, deferred: Duration) -> Duration;
}
