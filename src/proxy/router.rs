//! Keeps the doors in step with the deployment.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, bail};
use parking_lot::Mutex;

use super::addresses::{Directory, Ports};
use super::blocking::LearnedCommands;
use super::clients::{ClientInfo, Clients, Detached, Traffic};
use super::connection::{self, Passport, Shared};
use super::door::{Door, Route, Way};
use super::guard::{Exposure, PasswordChecks, Verdict};
use super::socket::Listeners;
use super::workers::Workers;
use crate::upstream::{Deployment, Endpoint, Fault, Topology};
use crate::usage::Watchlist;

/// The doors follow at least this often, also while the topology is slow to come.
const FOLLOW_EVERY: Duration = Duration::from_millis(300);
/// A server gets new commands only from an upgrade or a module.
const LEARN_EVERY: Duration = Duration::from_secs(10);
/// Clients wait no longer than this at the start, as for a slow `--password-command`.
const FIRST_LOOK: Duration = Duration::from_secs(5);
const NODE_LABEL: &str = "node ";
/// How far above `--listen` a free port is sought for a cluster node's door.
const PORT_SEARCH: u16 = 2000;

pub struct ProxySettings {
    pub listen: Endpoint,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// Whether strangers may reach a server that asks for no password through this listener.
    pub may_expose: bool,
    /// It would take the place of a sidecar that may be working.
    pub is_successor: bool,
    /// That sidecar has a working login.
    pub must_log_in: bool,
    pub announced_host: Option<String>,
    pub threads: NonZeroUsize,
}

pub struct Proxy {
    deployment: Arc<Deployment>,
    listeners: Arc<Listeners>,
    shared: Arc<Shared>,
    address: Endpoint,
    asks_any_port: bool,
    exposure: Option<Exposure>,
    password_checks: Mutex<PasswordChecks>,
    /// `None` once the proxy drains.
    doors: Mutex<Option<Doors>>,
}

struct Doors {
    entry: Door,
    nodes: BTreeMap<Endpoint, Door>,
}

/// Takes in detached clients. The proxy is not drained while this lives.
pub struct Adoption {
    shared: Arc<Shared>,
    _door: Arc<()>,
}

impl Adoption {
    pub fn adopt(&self, sockets: [OwnedFd; 2], state: &[u8]) -> anyhow::Result<()> {
        let shared = &self.shared;
        let passport: Passport = postcard::from_bytes(state)?;
        let sensor = shared.deployment.node(&passport.server).sensor().clone();
        let seat = shared.clients.seat();
        shared.workers.next().spawn(connection::adopt(
            sockets,
            passport,
            sensor,
            seat,
            shared.clone(),
        ));
        Ok(())
    }
}

impl Proxy {
    pub fn start(
        settings: ProxySettings,
        deployment: Arc<Deployment>,
        listeners: Arc<Listeners>,
    ) -> anyhow::Result<Arc<Self>> {
        let ProxySettings {
            listen,
            tls,
            may_expose,
            is_successor,
            must_log_in,
            announced_host,
            threads,
        } = settings;
        let opened = listeners.open(&format!("proxy {listen}"), &listen);
        let (listener, address) = opened.with_context(|| format!("cannot listen on {listen}"))?;
        if deployment.dialer().access().address.endpoints.iter().any(|it| it.leads_to(&address)) {
            bail!("the upstream is this sidecar's own listener, {address}: name the server itself");
        }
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
            commands: LearnedCommands::default(),
            deployment: deployment.clone(),
            acceptor: tls.map(Into::into),
            doors: Arc::default(),
        });

        let exposure = Exposure::of(&address, deployment.dialer().access()).filter(|_| !may_expose);
        let proxy = Arc::new(Self {
            deployment,
            listeners,
            shared,
            address: address.clone(),
            asks_any_port: matches!(listen, Endpoint::Tcp { port: 0, .. }),
            exposure,
            password_checks: Mutex::default(),
            doors: Mutex::default(),
        });
        let found =
            proxy.deployment.discover_within(if is_successor { Duration::MAX } else { FIRST_LOOK });
        if is_successor {
            proxy.check_succession(&found, must_log_in)?;
        }
        let topology = proxy.check_first_look(found)?;
        let way = topology
            .as_ref()
            .map_or_else(|| proxy.blind_way(), |topology| proxy.entry_way(topology));
        let entry = Door::open(listener, address, way, &proxy.shared)?;
        *proxy.doors.lock() = Some(Doors { entry, nodes: BTreeMap::new() });
        topology.iter().for_each(|topology| proxy.follow(topology));
        let router = proxy.clone();
        std::thread::spawn(move || router.route());
        let learner = proxy.clone();
        std::thread::spawn(move || learner.learn_commands());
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

    /// Why new clients are turned away, if they are.
    pub fn refusal(&self) -> Option<String> {
        self.doors.lock().as_ref()?.entry.refusal()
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

    pub fn stop_accepting(&self) {
        self.doors.lock().take();
        self.listeners
            .retain(|label| !label.starts_with("proxy ") && !label.starts_with(NODE_LABEL));
    }

    /// Closes each client once nothing of its would be lost.
    pub fn drain(&self) {
        self.shared.clients.drain();
    }

    /// Whether its clients can go to another process.
    pub fn can_detach(&self) -> bool {
        self.shared.acceptor.is_none() && !self.deployment.dialer().access().address.tls
    }

    /// Stops relaying, and gives each client that is not being drained.
    pub fn detach_all(&self) -> mpsc::Receiver<Detached> {
        self.shared.clients.detach_all()
    }

    pub fn begin_adoption(&self) -> Adoption {
        Adoption { shared: self.shared.clone(), _door: self.shared.doors.clone() }
    }

    pub fn is_draining(&self) -> bool {
        self.doors.lock().is_none()
    }

    pub fn is_drained(&self) -> bool {
        Arc::strong_count(&self.shared.doors) == 1 && self.shared.clients.count() == 0
    }

    /// Refuses to start on a mistake, but not on an outage.
    fn check_first_look(&self, found: Result<Topology, Fault>) -> anyhow::Result<Option<Topology>> {
        let upstream = &self.deployment.dialer().access().address;
        if let Err(fault @ Fault::Rejected(_)) = &found {
            bail!("cannot use {upstream}: {fault}");
        }
        if let Err(fault) = &found {
            tracing::warn!("{upstream} cannot be used for jobs yet: {fault}");
        }
        let topology = found.ok();
        let mut members = topology.iter().flat_map(|topology| &topology.members);
        if let Some(exposure) = self.exposure
            && members.any(|member| self.check_password(&member.endpoint) == Verdict::Open)
        {
            bail!("cannot listen on {}: {exposure}. {}", self.address, exposure.remedy());
        }
        if matches!(self.address, Endpoint::Unix(_))
            && topology.as_ref().is_some_and(|it| it.is_cluster)
        {
            bail!("a cluster needs a TCP listener, because its replies name hosts and ports");
        }
        Ok(topology)
    }

    fn check_succession(
        &self,
        found: &Result<Topology, Fault>,
        must_log_in: bool,
    ) -> anyhow::Result<()> {
        let dialer = self.deployment.dialer();
        // A server that asks for a password is there for clients who have one.
        let matters = |fault: &Fault| must_log_in || *fault != Fault::NeedsPassword;
        let why = match found {
            Ok(topology) => unconfirmed_primary(topology).or_else(|| {
                let server = &topology.members[0].endpoint;
                let fault = dialer.connect(server, 0, "topology").err();
                fault.filter(matters).map(|fault| format!("{server}: {fault}"))
            }),
            Err(fault) => matters(fault).then(|| fault.to_string()),
        };
        match why {
            Some(why) => {
                bail!("cannot use {}, so the running sidecar stays: {why}", dialer.access().address)
            }
            None => Ok(()),
        }
    }

    fn route(&self) {
        let mut followed = None;
        while !self.is_draining() {
            followed = self.deployment.await_topology(followed.as_ref(), FOLLOW_EVERY);
            match &followed {
                Some(topology) => self.follow(topology),
                None => {
                    let way = self.blind_way();
                    if let Some(doors) = &*self.doors.lock() {
                        doors.entry.lead_to(way);
                    }
                }
            }
        }
    }

    fn learn_commands(&self) {
        while !self.is_draining() {
            if let Some(topology) = self.deployment.last_known() {
                let server = &topology.members[0].endpoint;
                let refresh = |connection: &mut _| self.shared.commands.refresh(connection);
                if self.deployment.ask(server, refresh) == Ok(false) {
                    return;
                }
            }
            std::thread::sleep(LEARN_EVERY);
        }
    }

    fn check_password(&self, server: &Endpoint) -> Verdict {
        self.password_checks.lock().check(server, self.deployment.dialer(), &self.shared.clients)
    }

    fn way_to(&self, server: &Endpoint, is_cluster: bool) -> Way {
        if let Some(exposure) = self.exposure {
            match self.check_password(server) {
                Verdict::NeedsPassword => {}
                Verdict::Open => return Err(exposure.to_string()),
                Verdict::Unknown(fault) => return Err(format!("cannot reach the server: {fault}")),
            }
        }
        let sensor = self.deployment.node(server).sensor().clone();
        Ok(Route { server: server.clone(), sensor, is_cluster })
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
        match unconfirmed_primary(topology) {
            Some(why) => Err(why),
            None => self.way_to(&topology.members[0].endpoint, topology.is_cluster),
        }
    }

    fn follow(&self, topology: &Topology) {
        let members: Vec<Endpoint> =
            topology.members.iter().map(|member| member.endpoint.clone()).collect();
        let entry_way = self.entry_way(topology);
        let mut nodes: Vec<_> = topology.members.iter().filter(|_| topology.is_cluster).collect();
        nodes.sort_by_key(|member| &member.endpoint);
        let ways: Vec<Way> =
            nodes.iter().map(|member| self.way_to(&member.endpoint, true)).collect();
        let Some(doors) = &mut *self.doors.lock() else { return };
        let switch = || {
            doors.entry.lead_to(entry_way);
            doors.entry.set_held(topology.is_promoting);
        };
        // After a Sentinel failover, the old primary may go on taking writes that will be lost.
        match self.deployment.dialer().access().address.service {
            Some(_) if topology.is_promoting => self.shared.clients.confine_to(&[], switch),
            Some(_) => self.shared.clients.confine_to(&members, switch),
            None => switch(),
        }
        self.password_checks.lock().retain(&members, &self.shared.clients);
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

fn unconfirmed_primary(topology: &Topology) -> Option<String> {
    let named = &topology.members[0];
    let why =
        || format!("the sentinels name {}, which does not answer as a primary", named.endpoint);
    (named.is_failing && !topology.is_cluster).then(why)
}
