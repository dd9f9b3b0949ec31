//! The traits through which the engine meets the world.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;

use super::large_values::LargeValues;
use crate::control::{Allowance, Answer, Cost, Extras, Request, Work};
use crate::disk::Disk;
use crate::upstream::{Connection, Counters, Endpoint, Fault, Reading, Seat, Topology};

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

    /// With the hold of a job that does `work`.
    fn reading(&self, server: &Endpoint, work: Work) -> Option<Reading>;

    fn uses_tls(&self) -> bool;

    /// How long a replica that makes no progress may hold a job.
    fn replica_patience(&self) -> Duration;
}

/// One server's spare time, which all jobs on it share.
#[async_trait]
pub trait Budget: Send + Sync {
    fn allowance(&self) -> Allowance;

    /// Waits until nothing but its turn is in the way of `request`. Gives `false` once `is_halted`.
    /// The server may be asked through `connection` how its replicas and its memory stand.
    async fn await_room(
        &self,
        request: &Request,
        connection: &mut dyn Connection,
        is_halted: &(dyn Fn() -> bool + Sync),
    ) -> Result<bool, Fault>;

    /// Waits until `request` may start, and may ask the server likewise. `None` once `is_halted`.
    async fn await_turn<'a>(
        &'a self,
        request: &Request,
        connection: &mut dyn Connection,
        is_halted: &(dyn Fn() -> bool + Sync),
    ) -> Result<Option<Box<dyn Turn + 'a>>, Fault>;

    /// The right to a lane beyond a job's first.
    fn further_lane(&self) -> Option<Seat>;

    /// Whether the server's other clients need some of the lanes' connections.
    fn has_too_many_lanes(&self) -> bool;

    /// Whether a job that makes changes should ask the server now if it is rehashing.
    fn take_rehash_check(&self) -> bool;

    /// A table of `buckets` is being rehashed. Gives the right to help with that, if help is wanted.
    fn help_rehash(&self, buckets: u64) -> Option<Box<dyn RehashHelp + '_>>;

    fn counters(&self) -> &Counters;
}

/// The right to one slice. Dropping it gives it up.
pub trait Turn: Send {
    fn extras(&self) -> Extras;

    fn end(self: Box<Self>, answer: Answer) -> Cost;
}

/// While one of these lives, changes wait, and lone stalls do not hold lookups.
pub trait RehashHelp: Send {
    /// The lookups have not ended the rehash, so that table gets no more of them.
    fn was_in_vain(&mut self);
}
