//! One look at a deployment: what kind it is, and which servers it has now.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::block_on;
use redis::{FromRedisValue, Value};

use super::scouts::Scouts;
use super::sentinels::Sentinels;
use super::{BlockingConnection, Fault, Topology};

/// For telling whether a node's announced name leads anywhere.
const TRIAL_PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Discovery {
    scouts: Arc<Scouts>,
    sentinels: Option<Sentinels>,
}

impl Discovery {
    pub(super) fn new(scouts: Arc<Scouts>) -> Self {
        let service = scouts.dialer.access().address.service.clone();
        Self { sentinels: service.map(|service| Sentinels::new(scouts.clone(), service)), scouts }
    }

    pub(super) fn look(&mut self, known: Option<&Topology>) -> Result<Topology, Fault> {
        let topology = match (&mut self.sentinels, known) {
            (Some(sentinels), _) => sentinels.look(known)?,
            (None, Some(known)) if known.is_cluster => self.ask_cluster(known)?,
            (None, Some(single)) => single.clone(),
            (None, None) => self.first_look()?,
        };
        self.try_new_names(&topology);
        Ok(topology)
    }

    fn first_look(&self) -> Result<Topology, Fault> {
        let dialer = &self.scouts.dialer;
        let seed = &dialer.access().address.endpoints[0];
        let mut connection = dialer.connect(seed, 0, "topology")?;
        if is_cluster(&mut connection)? {
            block_on(Topology::of_cluster(&mut connection, seed))
        } else {
            Ok(Topology::single(seed.clone()))
        }
    }

    /// A node that is cut off has an old epoch, and one that was taken out knows of no slots. Such a
    /// view stands only where no node has a better one, as after the cluster was rebuilt.
    fn ask_cluster(&self, known: &Topology) -> Result<Topology, Fault> {
        let seed = &self.scouts.dialer.access().address.endpoints[0];
        let mut best = Err(Fault::Silent);
        for endpoint in known.members.iter().map(|member| &member.endpoint).chain([seed]) {
            let ask = |connection: &mut BlockingConnection| {
                block_on(Topology::of_cluster(connection, endpoint))
            };
            best = match (self.scouts.ask(endpoint, ask), best) {
                (Ok(seen), _) if seen.epoch() >= known.epoch().or(Some(0)) => return Ok(seen),
                (Ok(seen), Ok(other)) => Ok(std::cmp::max_by_key(seen, other, Topology::epoch)),
                (Err(_), Ok(other)) => Ok(other),
                (answer, Err(_)) => answer,
            };
        }
        best
    }

    /// An announced name may be only metadata. One dial tells whether it or the address works.
    fn try_new_names(&self, topology: &Topology) {
        let dialer = &self.scouts.dialer;
        std::thread::scope(|scope| {
            for member in &topology.members {
                if dialer.add_alias(&member.endpoint, &member.alias) {
                    scope.spawn(|| {
                        dialer
                            .anonymous_within(&member.endpoint, TRIAL_PATIENCE)?
                            .call::<Value>(&["QUIT"])
                    });
                }
            }
        });
    }
}

fn is_cluster(connection: &mut BlockingConnection) -> Result<bool, Fault> {
    let info = connection.info(&["server", "cluster"])?;
    let mode = match info.mode() {
        _ if info.is_cluster_node() => Some("cluster".to_owned()),
        Some(mode) => Some(mode.to_owned()),
        // No ACL can forbid HELLO.
        None => connection
            .call_if_allowed::<HashMap<String, Value>>(&["HELLO", "2"])?
            .and_then(|fields| String::from_redis_value_ref(fields.get("mode")?).ok()),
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
