//! Everything behind one upstream URL: its topology, and a controller for each of its servers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::discovery::Discovery;
use super::scouts::Scouts;
use super::spawner::Spawner;
use super::watcher::Watcher;
use super::{BlockingConnection, Dialer, Endpoint, Fault, Node, Reading, Seat, Seats, Topology};
use crate::control::Settings;

pub struct Deployment {
    scouts: Arc<Scouts>,
    nodes: Mutex<Nodes>,
    watcher: Watcher,
    jobs: Seats,
    spawner: Spawner,
}

struct Nodes {
    by_endpoint: BTreeMap<Endpoint, Arc<Node>>,
    tuning: Tuning,
}

/// The settings that can change while a sidecar runs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tuning {
    pub budget: Settings,
    /// How long a replica that makes no progress may hold jobs.
    pub replica_patience: Duration,
}

impl Deployment {
    /// `known` is what an earlier process has learned of the same deployment.
    pub fn new(dialer: Dialer, tuning: Tuning, known: Option<Topology>) -> Self {
        let scouts = Arc::new(Scouts::new(Arc::new(dialer)));
        Self {
            watcher: Watcher::start(Discovery::new(scouts.clone()), known),
            nodes: Mutex::new(Nodes { by_endpoint: BTreeMap::new(), tuning }),
            scouts,
            jobs: Seats::default(),
            spawner: Spawner::new(),
        }
    }

    pub fn dialer(&self) -> &Dialer {
        &self.scouts.dialer
    }

    pub fn tuning(&self) -> Tuning {
        self.nodes.lock().tuning
    }

    pub fn tune(&self, tuning: Tuning) {
        let mut nodes = self.nodes.lock();
        nodes.tuning = tuning;
        nodes.by_endpoint.values().for_each(|node| node.tune(tuning));
    }

    /// The one controller of the server at `endpoint`, started on first use.
    pub fn node(&self, endpoint: &Endpoint) -> Arc<Node> {
        let mut nodes = self.nodes.lock();
        let tuning = nodes.tuning;
        let start = || Node::start(self.scouts.clone(), endpoint.clone(), tuning, &self.spawner);
        nodes.by_endpoint.entry(endpoint.clone()).or_insert_with(start).clone()
    }

    pub fn nodes(&self) -> Vec<Arc<Node>> {
        self.nodes.lock().by_endpoint.values().cloned().collect()
    }

    fn primary_nodes(&self) -> Vec<Arc<Node>> {
        let topology = self.last_known();
        topology
            .iter()
            .flat_map(Topology::primaries)
            .map(|member| self.node(&member.endpoint))
            .collect()
    }

    /// The right to run a job, if every primary has connections to spare for one more.
    pub fn admit_job(&self) -> Option<Seat> {
        self.jobs.take(self.primary_nodes().iter().map(|node| node.most_jobs()).min().unwrap_or(1))
    }

    /// Whether other clients have grown so much that a job should give its connections back.
    pub fn has_too_many_jobs(&self) -> bool {
        self.primary_nodes().iter().any(|node| node.has_too_many_jobs(self.jobs.taken()))
    }

    pub fn connect_for_job(&self, server: &Endpoint, db: u32) -> Result<BlockingConnection, Fault> {
        let mut connection = self.dialer().connect(server, db, "job")?;
        let node = self.nodes.lock().by_endpoint.get(server).cloned();
        connection.seat = node.and_then(|node| node.job_connections.take(usize::MAX));
        Ok(connection)
    }

    pub fn readings(&self) -> Vec<Reading> {
        self.nodes().iter().map(|node| node.reading()).collect()
    }

    pub fn last_known(&self) -> Option<Topology> {
        self.watcher.last_known()
    }

    /// The topology as it is now.
    pub fn discover(&self) -> Result<Topology, Fault> {
        self.discover_within(Duration::MAX)
    }

    pub fn discover_within(&self, patience: Duration) -> Result<Topology, Fault> {
        self.watcher.look_now(patience).inspect(|topology| self.retire_nodes(topology))
    }

    /// The last known topology, as soon as it differs from `seen` or has been looked at again.
    pub fn await_topology(&self, seen: Option<&Topology>, patience: Duration) -> Option<Topology> {
        self.watcher.await_news(seen, patience).inspect(|topology| self.retire_nodes(topology))
    }

    /// Why the last known topology may be out of date.
    pub fn trouble(&self) -> Option<String> {
        self.watcher.trouble()
    }

    fn retire_nodes(&self, topology: &Topology) {
        self.nodes.lock().by_endpoint.retain(|endpoint, node| {
            let is_member = topology.members.iter().any(|member| member.endpoint == *endpoint);
            if !is_member {
                self.scouts.forget(endpoint);
            }
            is_member || node.is_in_use()
        });
    }

    /// Asks a server something on a connection that is kept for the purpose.
    pub fn ask<T>(
        &self,
        endpoint: &Endpoint,
        ask: impl Fn(&mut BlockingConnection) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.scouts.ask(endpoint, ask)
    }
}
