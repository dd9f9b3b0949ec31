//! Keeps the doors in step with the deployment.

use std::collections::BTreeMap;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use parking_lot::Mutex;

use super::addresses::{Directory, Ports};
use super::clients::{ClientInfo, Clients, Traffic};
use super::connection::Shared;
use super::door::{Door, Route, Way};
use super::socket::Listeners;
use super::workers::Workers;
use crate::upstream::{Deployment, Endpoint, Fault, Topology};
use crate::usage::Watchlist;

const LOOK_EVERY: Duration = Duration::from_millis(250);
const NODE_LABEL: &str = "node ";
/// How far above `--listen` a free port is sought for a cluster node's door.
const PORT_SEARCH: u16 = 2000;

pub struct ProxySettings {
    pub listen: Endpoint,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// Whether strangers may reach a server that asks for no password through this listener.
    pub may_expose: bool,
    pub announced_host: Option<String>,
    pub threads: NonZeroUsize,
}

pub struct Proxy {
    deployment: Arc<Deployment>,
    listeners: Arc<Listeners>,
    shared: Arc<Shared>,
    address: Endpoint,
    asks_any_port: bool,
    must_guard: bool,
    /// `None` once the proxy drains.
    doors: Mutex<Option<Doors>>,
}

struct Doors {
    entry: Door,
    nodes: BTreeMap<Endpoint, Door>,
}

impl Proxy {
    pub fn start(
        settings: ProxySettings,
        deployment: Arc<Deployment>,
        listeners: Arc<Listeners>,
    ) -> anyhow::Result<Arc<Self>> {
        let ProxySettings { listen, tls, may_expose, announced_host, threads } = settings;
        let opened = listeners.open(&format!("proxy {listen}"), &listen);
        let (listener, address) = opened.with_context(|| format!("cannot listen on {listen}"))?;
        let clients = Arc::new(Clients::default());
        let shared = Arc::new(Shared {
            workers: Workers::start(threads)?,
            clients: clients.clone(),
            directory: Arc::new(Directory {
                announced_host,
                is_tls: tls.is_some(),
                ..Directory::default()
            }),
            watchlist: Arc::new(Watchlist::new(clients)),
            dials: deployment.dialer().dials.clone(),
            acceptor: tls.map(Into::into),
            connector: deployment.dialer().tls().map(Into::into),
            doors: Arc::default(),
        });

        let proxy = Arc::new(Self {
            deployment,
            listeners,
            shared,
            address: address.clone(),
            asks_any_port: matches!(listen, Endpoint::Tcp { port: 0, .. }),
            must_guard: address.is_public() && !may_expose,
            doors: Mutex::default(),
        });
        let topology = proxy.first_look()?;
        let way = topology
            .as_ref()
            .map_or_else(|| proxy.blind_way(), |topology| proxy.entry_way(topology));
        let entry = Door::open(listener, address, way, &proxy.shared)?;
        *proxy.doors.lock() = Some(Doors { entry, nodes: BTreeMap::new() });
        topology.iter().for_each(|topology| proxy.follow(topology));
        let router = proxy.clone();
        std::thread::spawn(move || router.route());
        Ok(proxy)
    }

    pub fn address(&self) -> &Endpoint {
        &self.address
    }

    /// Each cluster node with its door.
    pub fn node_doors(&self) -> Vec<(Endpoint, Endpoint)> {
        let doors = self.doors.lock();
        doors
            .iter()
            .flat_map(|doors| &doors.nodes)
            .map(|(node, door)| (node.clone(), door.address.clone()))
            .collect()
    }

    pub fn watchlist(&self) -> Arc<Watchlist> {
        self.shared.watchlist.clone()
    }

    pub fn clients(&self) -> Vec<ClientInfo> {
        self.shared.clients.list()
    }

    pub fn traffic(&self) -> Traffic {
        self.shared.clients.traffic()
    }

    /// Stops accepting, and closes each client once nothing of its would be lost.
    pub fn drain(&self) {
        self.doors.lock().take();
        self.listeners
            .retain(|label| !label.starts_with("proxy ") && !label.starts_with(NODE_LABEL));
        self.shared.clients.drain();
    }

    pub fn is_draining(&self) -> bool {
        self.doors.lock().is_none()
    }

    pub fn is_drained(&self) -> bool {
        Arc::strong_count(&self.shared.doors) == 1 && self.shared.clients.count() == 0
    }

    /// Refuses to start on a mistake, but not on an outage.
    fn first_look(&self) -> anyhow::Result<Option<Topology>> {
        let upstream = &self.deployment.dialer().access().address;
        let topology = match self.deployment.discover() {
            Ok(topology) => Some(topology),
            Err(fault @ Fault::Rejected(_)) => bail!("cannot use {upstream}: {fault}"),
            Err(fault) => {
                tracing::warn!("{upstream} cannot be used for jobs yet: {fault}");
                None
            }
        };
        let members = topology.iter().flat_map(|topology| &topology.members);
        if self.must_guard
            && members.clone().any(|member| self.is_guarded(&member.endpoint) == Ok(false))
        {
            bail!(
                "{} is a public address, and the server needs no password: anyone could use it. \
                 Set a password, listen on loopback, or pass --allow-public",
                self.address
            );
        }
        if matches!(self.address, Endpoint::Unix(_))
            && topology.as_ref().is_some_and(|it| it.is_cluster)
        {
            bail!("a cluster needs a TCP listener, because its replies name hosts and ports");
        }
        Ok(topology)
    }

    fn route(&self) {
        while !self.is_draining() {
            std::thread::sleep(LOOK_EVERY);
            match self.deployment.discover() {
                Ok(topology) => self.follow(&topology),
                // The last known routes stand, but not the last known guard.
                Err(_) => match self.deployment.last_known() {
                    Some(topology) => self.follow(&topology),
                    None => {
                        let way = self.blind_way();
                        self.doors.lock().iter().for_each(|doors| doors.entry.lead_to(way.clone()));
                    }
                },
            }
        }
    }

    fn is_guarded(&self, server: &Endpoint) -> Result<bool, Fault> {
        match self.deployment.dialer().anonymous(server)?.call::<()>(&["PING"]) {
            Err(Fault::NeedsPassword) => Ok(true),
            Err(fault @ (Fault::Lost(_) | Fault::Silent | Fault::Rejected(_))) => Err(fault),
            Err(fault @ Fault::TooManyClients(_)) => Err(fault),
            _ => Ok(false),
        }
    }

    fn way_to(&self, server: &Endpoint, is_cluster: bool) -> Way {
        match self.must_guard.then(|| self.is_guarded(server)) {
            Some(Ok(false)) => {
                Err("this listener is public, and the server needs no password".into())
            }
            Some(Err(fault)) => Err(format!("cannot reach the server: {fault}")),
            _ => Ok(Route {
                server: server.clone(),
                sensor: self.deployment.node(server).sensor().clone(),
                is_cluster,
            }),
        }
    }

    /// The way while the deployment has never answered slacktide itself.
    fn blind_way(&self) -> Way {
        let upstream = &self.deployment.dialer().access().address;
        match upstream.service {
            Some(_) => Err("no sentinel answers".into()),
            None => self.way_to(&upstream.endpoints[0], false),
        }
    }

    /// The first member is the node that answered last.
    fn entry_way(&self, topology: &Topology) -> Way {
        self.way_to(&topology.members[0].endpoint, topology.is_cluster)
    }

    fn follow(&self, topology: &Topology) {
        let entry_way = self.entry_way(topology);
        let mut nodes: Vec<_> = topology.members.iter().filter(|_| topology.is_cluster).collect();
        nodes.sort_by_key(|member| &member.endpoint);
        let ways: Vec<Way> =
            nodes.iter().map(|member| self.way_to(&member.endpoint, true)).collect();
        let Some(doors) = &mut *self.doors.lock() else { return };
        doors.entry.lead_to(entry_way);
        let members: Vec<Endpoint> =
            topology.members.iter().map(|member| member.endpoint.clone()).collect();
        // After a Sentinel failover, the old primary may go on taking writes that will be lost.
        if self.deployment.dialer().access().address.service.is_some() {
            self.shared.clients.cut(|server| !members.contains(server));
        }
        doors.nodes.retain(|node, _| members.contains(node));
        self.listeners.retain(|label| {
            label
                .strip_prefix(NODE_LABEL)
                .is_none_or(|node| members.iter().any(|member| member.to_string() == node))
        });

        let mut ports = Ports::default();
        for (member, way) in nodes.into_iter().zip(ways) {
            match doors.nodes.get(&member.endpoint) {
                Some(door) => door.lead_to(way),
                None => match self.open_node_door(&member.endpoint, way) {
                    Ok(door) => drop(doors.nodes.insert(member.endpoint.clone(), door)),
                    Err(error) => {
                        tracing::warn!("cannot listen for node {}: {error}", member.endpoint)
                    }
                },
            }
            if let Some(&Endpoint::Tcp { port, .. }) =
                doors.nodes.get(&member.endpoint).map(|door| &door.address)
            {
                ports.by_id.insert(member.id.clone(), port);
                ports
                    .by_endpoint
                    .extend([(member.endpoint.clone(), port), (member.alias.clone(), port)]);
            }
        }
        *self.shared.directory.ports.write() = ports;
        self.shared.directory.updated.notify_waiters();
    }

    /// Takes the first free port above the entry's.
    fn open_node_door(&self, node: &Endpoint, way: Way) -> std::io::Result<Door> {
        let Endpoint::Tcp { host, port } = &self.address else {
            return Err(std::io::ErrorKind::Unsupported.into());
        };
        let ports = if self.asks_any_port {
            0..=0
        } else {
            port.saturating_add(1)..=port.saturating_add(PORT_SEARCH)
        };
        let mut attempts = ports.map(|port| {
            self.listeners.open(&format!("{NODE_LABEL}{node}"), &Endpoint::tcp(host, port))
        });
        let is_taken = |error: &std::io::Error| error.kind() == std::io::ErrorKind::AddrInUse;
        let opened = attempts.find(|attempt| !attempt.as_ref().is_err_and(is_taken));
        let (listener, address) =
            opened.unwrap_or_else(|| Err(std::io::ErrorKind::AddrInUse.into()))?;
        Door::open(listener, address, way, &self.shared)
    }
}
