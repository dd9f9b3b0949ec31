//! Everything behind one upstream URL: its topology, and a controller for each of its servers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::block_on;
use parking_lot::Mutex;
use redis::{FromRedisValue, Value};

use super::{BlockingConnection, Dialer, Endpoint, Fault, Node, Reading, Topology};
use crate::control::Target;

type Fields = HashMap<String, Value>;

pub struct Deployment {
    dialer: Arc<Dialer>,
    nodes: Mutex<Nodes>,
    known: Mutex<Option<Topology>>,
    /// Kept between looks, which come twice a second.
    scouts: Mutex<HashMap<Endpoint, BlockingConnection>>,
}

struct Nodes {
    by_endpoint: BTreeMap<Endpoint, Arc<Node>>,
    tuning: Tuning,
}

/// The settings that can change while a sidecar runs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tuning {
    pub target: Target,
    /// Of each server's time, for all jobs together.
    pub max_share: f64,
    /// How long a replica that makes no progress may hold jobs.
    pub replica_patience: Duration,
}

impl Deployment {
    pub fn new(dialer: Dialer, tuning: Tuning) -> Self {
        Self {
            dialer: Arc::new(dialer),
            nodes: Mutex::new(Nodes { by_endpoint: BTreeMap::new(), tuning }),
            known: Mutex::default(),
            scouts: Mutex::default(),
        }
    }

    pub fn dialer(&self) -> &Dialer {
        &self.dialer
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
        let start = || Node::start(self.dialer.clone(), endpoint.clone(), tuning);
        nodes.by_endpoint.entry(endpoint.clone()).or_insert_with(start).clone()
    }

    pub fn nodes(&self) -> Vec<Arc<Node>> {
        self.nodes.lock().by_endpoint.values().cloned().collect()
    }

    pub fn readings(&self) -> Vec<Reading> {
        self.nodes().iter().map(|node| node.reading()).collect()
    }

    pub fn last_known(&self) -> Option<Topology> {
        self.known.lock().clone()
    }

    /// Asks for the topology as it is now.
    pub fn discover(&self) -> Result<Topology, Fault> {
        let address = &self.dialer.access().address;
        let seed = &address.endpoints[0];
        let topology = match (&address.service, self.last_known()) {
            (Some(service), _) => self.ask_sentinels(service)?,
            (None, Some(known)) if known.is_cluster => self.ask_cluster(&known)?,
            (None, Some(single)) => single,
            (None, None) => {
                let mut connection = self.dialer.connect(seed, 0, "topology")?;
                if is_cluster(&mut connection)? {
                    block_on(Topology::of_cluster(&mut connection, seed))?
                } else {
                    Topology::single(seed.clone())
                }
            }
        };
        let is_member =
            |endpoint: &Endpoint| topology.members.iter().any(|m| m.endpoint == *endpoint);
        let is_wanted =
            |endpoint: &Endpoint, node: &mut Arc<Node>| is_member(endpoint) || node.is_in_use();
        self.nodes.lock().by_endpoint.retain(is_wanted);
        *self.known.lock() = Some(topology.clone());
        Ok(topology)
    }

    fn ask_cluster(&self, known: &Topology) -> Result<Topology, Fault> {
        let seed = &self.dialer.access().address.endpoints[0];
        let mut last = Err(Fault::Silent);
        for endpoint in known.members.iter().map(|member| &member.endpoint).chain([seed]) {
            last = self
                .ask(endpoint, |connection| block_on(Topology::of_cluster(connection, endpoint)));
            // A node that was taken out of the cluster knows of no slots.
            if last.as_ref().is_ok_and(|seen| seen.primaries().any(|node| !node.slots.is_empty())) {
                break;
            }
        }
        last
    }

    /// Asks all of them and believes the latest epoch, since any one may be cut off.
    fn ask_sentinels(&self, service: &str) -> Result<Topology, Fault> {
        let ask = |connection: &mut BlockingConnection| match connection
            .call::<Fields>(&["SENTINEL", "MASTER", service])
        {
            Err(Fault::NeedsPassword) => {
                self.dialer.log_in(connection)?;
                connection.call(&["SENTINEL", "MASTER", service])
            }
            answer => answer,
        };
        let (mut views, mut failure) = (Vec::new(), Fault::unexpected("SENTINEL MASTER"));
        for sentinel in &self.dialer.access().address.endpoints {
            match self.scout(sentinel, || self.dialer.anonymous(sentinel), ask) {
                Ok(fields) => views.extend(sentinel_view(&fields)),
                Err(Fault::Other(why) | Fault::Forbidden(why) | Fault::UnknownCommand(why)) => {
                    failure =
                        Fault::Rejected(format!("{sentinel} knows no primary {service}: {why}"));
                }
                Err(fault) => failure = fault,
            }
        }
        let is_failing_over = views.iter().any(|(_, view)| view.is_failing_over);
        let (_, latest) = views.into_iter().max_by_key(|(epoch, _)| *epoch).ok_or(failure)?;
        Ok(Topology { is_failing_over, ..latest })
    }

    /// Asks a server something on a connection that is kept for the purpose.
    pub fn ask<T>(
        &self,
        endpoint: &Endpoint,
        ask: impl FnOnce(&mut BlockingConnection) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.scout(endpoint, || self.dialer.connect(endpoint, 0, "topology"), ask)
    }

    fn scout<T>(
        &self,
        endpoint: &Endpoint,
        connect: impl FnOnce() -> Result<BlockingConnection, Fault>,
        ask: impl FnOnce(&mut BlockingConnection) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let kept = self.scouts.lock().remove(endpoint);
        let mut connection = kept.map_or_else(connect, Ok)?;
        let answer = ask(&mut connection)?;
        self.scouts.lock().insert(endpoint.clone(), connection);
        Ok(answer)
    }
}

fn field<T: FromRedisValue>(fields: &Fields, name: &str) -> Option<T> {
    T::from_redis_value_ref(fields.get(name)?).ok()
}

fn sentinel_view(fields: &Fields) -> Option<(u64, Topology)> {
    let primary = Endpoint::tcp(&field::<String>(fields, "ip")?, field(fields, "port")?);
    let is_failing_over = field::<String>(fields, "flags")?.contains("failover_in_progress");
    Some((
        field(fields, "config-epoch")?,
        Topology { is_failing_over, ..Topology::single(primary) },
    ))
}

fn is_cluster(connection: &mut BlockingConnection) -> Result<bool, Fault> {
    let info = connection.info(&["server", "cluster"])?;
    let mode = match info.mode() {
        _ if info.is_cluster_node() => Some("cluster".to_owned()),
        Some(mode) => Some(mode.to_owned()),
        // No ACL can forbid HELLO.
        None => {
            connection.call_if_allowed(&["HELLO", "2"])?.and_then(|fields| field(&fields, "mode"))
        }
    };
    match mode.as_deref() {
        Some("sentinel") => {
            Err(Fault::Rejected("this is a sentinel: write redis+sentinel://HOST:PORT/NAME".into()))
        }
        // GeminiDB routes keys by itself, whatever mode it reports.
        Some("cluster") => Ok(connection.info(&["route"])?.partitions() == 0),
        _ => Ok(false),
    }
}
