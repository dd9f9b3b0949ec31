//! Asks every primary and every replica who its clients are.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::client_list;
use super::connections::ProxyConnections;
use super::evidence::{Evidence, Listing, Stats};
use super::report::{Coverage, ServerGap, UnseenServer};
use crate::upstream::{BlockingConnection, Deployment, Endpoint, Fault, Info};

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
/// CLIENT LIST stalls a server that has many clients. It gets at most 1/200 of the server's time.
const INTERVAL_PER_COST: u32 = 200;
/// Long enough for a new connection of this process to be named, or a closed one to be noticed.
const SECOND_LIST_AFTER: Duration = Duration::from_millis(100);

pub(super) struct Census {
    asker: Asker,
    /// A server stays once it is known: a replica that has lost its link still serves reads.
    servers: BTreeMap<Endpoint, Server>,
    is_first_round: bool,
    last_cost: Duration,
    due: Instant,
}

/// What all censuses so far add up to.
#[derive(Debug, Default)]
pub(super) struct Findings {
    pub coverage: Coverage,
    /// The proxy's connections that `coverage` counts.
    pub proxy_numbers: HashSet<u64>,
}

struct Asker {
    deployment: Arc<Deployment>,
    proxy: Arc<dyn ProxyConnections>,
    /// Part of the connection's name, by which it finds itself in a list.
    purpose: String,
}

#[derive(Default)]
struct Server {
    connection: Option<CensusConnection>,
    evidence: Option<Evidence>,
    /// The first. Later lists cannot make up for it.
    gap: Option<ServerGap>,
    /// The time that it took over CLIENT LIST in this census.
    cost: Duration,
}

struct CensusConnection {
    connection: BlockingConnection,
    dials_settled: u64,
}

struct Answer {
    listing: Listing,
    replicas: Vec<Endpoint>,
    cost: Duration,
}

impl Census {
    pub(super) fn new(deployment: Arc<Deployment>, proxy: Arc<dyn ProxyConnections>) -> Self {
        let purpose = format!("census-{:08x}", fastrand::u32(..));
        Self {
            asker: Asker { deployment, proxy, purpose },
            servers: BTreeMap::new(),
            is_first_round: true,
            last_cost: Duration::ZERO,
            due: Instant::now(),
        }
    }

    pub(super) fn is_due(&self) -> bool {
        Instant::now() >= self.due
    }

    pub(super) fn is_blind_this_second(&self) -> bool {
        self.evidence().any(Evidence::is_blind_this_second)
    }

    pub(super) fn take(&mut self) -> Findings {
        self.ask_all();
        if self.evidence().any(Evidence::has_undecided) {
            std::thread::sleep(SECOND_LIST_AFTER);
            for (endpoint, server) in &mut self.servers {
                if server.evidence.as_ref().is_some_and(Evidence::has_undecided) {
                    server.ask(endpoint, &self.asker);
                }
            }
        }
        self.schedule_next();
        self.findings()
    }

    fn evidence(&self) -> impl Iterator<Item = &Evidence> {
        self.servers.values().filter_map(|server| server.evidence.as_ref())
    }

    fn ask_all(&mut self) {
        let deployment = &self.asker.deployment;
        // If no server answers, each is found to be unreachable below.
        let topology = deployment.discover().ok().or_else(|| deployment.last_known());
        let is_cluster = topology.as_ref().is_some_and(|topology| topology.is_cluster);
        let members = topology.into_iter().flat_map(|topology| topology.members);
        let mut waiting: Vec<Endpoint> = members.map(|member| member.endpoint).collect();
        waiting.extend(self.servers.keys().cloned());
        let mut asked = BTreeSet::new();
        while let Some(endpoint) = waiting.pop() {
            if asked.contains(&endpoint) {
                continue;
            }
            let server = self.servers.entry(endpoint.clone()).or_insert_with(|| Server {
                gap: (!self.is_first_round).then_some(ServerGap::Joined),
                ..Server::default()
            });
            server.cost = Duration::ZERO;
            let replicas = server.ask(&endpoint, &self.asker);
            // A cluster's replicas are members, under addresses that may differ from these.
            if !is_cluster {
                waiting.extend(replicas);
            }
            asked.insert(endpoint);
        }
        self.is_first_round = false;
    }

    fn schedule_next(&mut self) {
        let cost = self.servers.values().map(|server| server.cost).max().unwrap_or_default();
        // One hiccup must not put off the next census by minutes.
        let usual_cost = cost.min(self.last_cost);
        self.last_cost = cost;
        self.due = Instant::now() + SHORTEST_INTERVAL.max(usual_cost * INTERVAL_PER_COST);
    }

    fn findings(&self) -> Findings {
        let mut findings = Findings::default();
        for (endpoint, server) in &self.servers {
            if let Some(evidence) = &server.evidence {
                findings.coverage.add(evidence.coverage());
                findings.proxy_numbers.extend(evidence.proxy_numbers());
            } else {
                // The server has never given a list, but these are its clients all the same.
                let proxied = self.asker.proxy.to(endpoint);
                findings.coverage.seen += proxied.len() as u64;
                findings.coverage.total += proxied.len() as u64;
                findings.proxy_numbers.extend(proxied.iter().map(|connection| connection.number));
            }
            if let Some(gap) = server.gap.clone() {
                let unseen = UnseenServer { server: endpoint.clone(), gap };
                findings.coverage.unseen_servers.push(unseen);
            }
        }
        findings
    }
}

impl Server {
    /// Adds a list to the evidence. Gives the server's replicas.
    fn ask(&mut self, endpoint: &Endpoint, asker: &Asker) -> Vec<Endpoint> {
        let answer = match self.fetch(endpoint, asker) {
            Ok(answer) => answer,
            Err(gap) => {
                self.gap.get_or_insert(gap);
                return Vec::new();
            }
        };
        self.cost += answer.cost;
        match &mut self.evidence {
            Some(evidence) => {
                let gap = evidence.add(answer.listing).err();
                self.gap = self.gap.take().or(gap);
            }
            None => self.evidence = Some(Evidence::new(endpoint.clone(), answer.listing)),
        }
        answer.replicas
    }

    fn fetch(&mut self, endpoint: &Endpoint, asker: &Asker) -> Result<Answer, ServerGap> {
        if let Some(kept) = &mut self.connection {
            match asker.ask(kept, endpoint) {
                // The server's `timeout` may have closed it.
                Err(ServerGap::Unreachable { .. }) => self.connection = None,
                answer => return answer,
            }
        }
        let mut fresh = asker.connect(endpoint)?;
        let answer = asker.ask(&mut fresh, endpoint);
        if !matches!(answer, Err(ServerGap::Unreachable { .. })) {
            self.connection = Some(fresh);
        }
        answer
    }
}

impl Asker {
    fn connect(&self, server: &Endpoint) -> Result<CensusConnection, ServerGap> {
        let dialer = self.deployment.dialer();
        // A server accepts in order. Once it answers on this connection, it has counted this one
        // and all that were made before it.
        let dials_settled = dialer.dials.to(server).ended + 1;
        let connection = dialer.connect(server, 0, &self.purpose).map_err(unreachable)?;
        Ok(CensusConnection { connection, dials_settled })
    }

    fn ask(&self, census: &mut CensusConnection, server: &Endpoint) -> Result<Answer, ServerGap> {
        // Before INFO, whose round trip lets the server notice connections that closed before this.
        let proxy_before = self.proxy.to(server);
        let sections = ["server", "replication", "stats"];
        let info = census.connection.info(&sections).map_err(unreachable)?;
        let dials_begun = self.deployment.dialer().dials.to(server).begun;
        let sent = Instant::now();
        let reply = census.connection.call_if_allowed::<Vec<u8>>(&["CLIENT", "LIST"]);
        let cost = sent.elapsed();
        let proxy_after = self.proxy.to(server);

        let text = reply.map_err(unreachable)?.ok_or_else(|| forbidden("CLIENT LIST"))?;
        let entries = client_list::parse(&String::from_utf8_lossy(&text));
        let entries = entries.ok_or_else(|| incomplete("CLIENT LIST"))?;
        let own_entry = entries.iter().find(|entry| entry.name.ends_with(&self.purpose));
        let own_host = own_entry.ok_or_else(|| forbidden("CLIENT SETNAME"))?.host().into();
        if info.is_empty() {
            return Err(forbidden("INFO"));
        }
        let received = info.number("total_connections_received");
        let stats = Stats {
            run_id: info.text("run_id").map(Into::into),
            role: info.text("role").ok_or_else(|| incomplete("INFO replication"))?.into(),
            connections_received: received.ok_or_else(|| incomplete("INFO stats"))?,
            dials_settled: census.dials_settled,
            dials_begun,
        };
        Ok(Answer {
            listing: Listing { stats, entries, own_host, proxy_before, proxy_after },
            replicas: replicas(&info).ok_or_else(|| incomplete("INFO replication"))?,
            cost,
        })
    }
}

/// `None` if the server has replicas whose addresses it does not give.
fn replicas(info: &Info) -> Option<Vec<Endpoint>> {
    let endpoint = |(_, replica): (u32, Info)| {
        Some(Endpoint::tcp(replica.text("ip")?, replica.number("port")?))
    };
    let replicas: Vec<Endpoint> = info.numbered("slave").filter_map(endpoint).collect();
    (replicas.len() >= info.number("connected_slaves").unwrap_or(0)).then_some(replicas)
}

fn unreachable(fault: Fault) -> ServerGap {
    ServerGap::Unreachable { error: fault.to_string() }
}

fn forbidden(command: &str) -> ServerGap {
    ServerGap::Forbidden { command: command.into() }
}

fn incomplete(command: &str) -> ServerGap {
    ServerGap::Incomplete { command: command.into() }
}
