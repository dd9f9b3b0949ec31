//! A real cluster on loopback.

use slacktide::demo::Server;
use slacktide::upstream::Slots;

use crate::support::{Ask, await_in_sync, eventually, server};

pub struct Cluster {
    pub nodes: Vec<Server>,
    /// More lines of each node's config.
    pub config: &'static str,
}

pub fn id(node: &Server) -> String {
    node.call("CLUSTER MYID")
}

pub fn is_primary(node: &Server) -> bool {
    node.info("replication").is("role", "master")
}

impl Cluster {
    /// Three primaries with a third of the slots each.
    pub fn new() -> Self {
        Self::with("")
    }

    pub fn with(config: &'static str) -> Self {
        let mut cluster = Self { nodes: Vec::new(), config };
        for third in 0..3 {
            let node = cluster.lone_node();
            let slots: Vec<String> = (0..Slots::TOTAL)
                .filter(|slot| Self::first_owner(*slot) == third)
                .map(|slot| slot.to_string())
                .collect();
            node.run(&format!("CLUSTER SET-CONFIG-EPOCH {}", third + 1));
            node.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
            cluster.join(node);
        }
        cluster.await_ok();
        cluster
    }

    fn first_owner(slot: u16) -> usize {
        usize::from(slot) * 3 / usize::from(Slots::TOTAL)
    }

    fn lone_node(&self) -> Server {
        server(&format!(
            "cluster-enabled yes\ncluster-node-timeout 3000\ncluster-replica-validity-factor 0\n\
                cluster-allow-replica-migration no\nrepl-diskless-sync-delay 0\n{}",
            self.config
        ))
    }

    fn join(&mut self, node: Server) {
        self.nodes
            .iter()
            .for_each(|other| other.run(&format!("CLUSTER MEET 127.0.0.1 {}", node.port)));
        self.nodes.push(node);
        let ids: Vec<String> = self.nodes.iter().map(id).collect();
        self.await_all("nodes to meet", |view| {
            ids.iter().all(|id| view.contains(id)) && !view.contains("handshake")
        });
    }

    fn await_all(&self, what: &str, is_so: impl Fn(&str) -> bool) {
        eventually(what, || {
            self.nodes.iter().all(|node| is_so(&node.call::<String>("CLUSTER NODES")))
        });
    }

    pub fn await_ok(&self) {
        eventually("the cluster", || {
            self.nodes
                .iter()
                .all(|node| node.call::<String>("CLUSTER INFO").contains("cluster_state:ok"))
        });
    }

    /// Gives its index.
    pub fn add_empty_node(&mut self) -> usize {
        self.join(self.lone_node());
        self.await_ok();
        self.nodes.len() - 1
    }

    pub fn add_replica(&mut self, primary: usize) -> usize {
        let replica = self.add_empty_node();
        let primary_id = id(&self.nodes[primary]);
        self.nodes[replica].run(&format!("CLUSTER REPLICATE {primary_id}"));
        await_in_sync(&self.nodes[primary], &self.nodes[replica]);
        self.await_all("the replica to be known", |view| {
            view.contains(&format!("slave {primary_id}"))
        });
        replica
    }

    /// Before any slot has moved.
    pub fn fill(&self, names: impl Iterator<Item = String>) {
        let mut pipelines = [(); 3].map(|()| redis::pipe());
        for name in names {
            pipelines[Self::first_owner(Slots::of_key(name.as_bytes()))]
                .cmd("SET")
                .arg(name)
                .arg("v")
                .ignore();
        }
        for (pipeline, node) in pipelines.iter_mut().zip(&self.nodes) {
            pipeline.cmd("PING").ignore().exec(&mut node.connect().unwrap()).unwrap();
        }
    }

    pub fn fill_numbered(&self, prefix: &str, count: u64) {
        self.fill((0..count).map(|number| format!("{prefix}{number}")));
    }

    pub fn size(&self) -> u64 {
        self.nodes.iter().filter(|node| is_primary(node)).map(Ask::size).sum()
    }

    pub fn begin_move(&self, slot: u16, from: usize, to: usize) {
        let (from, to) = (&self.nodes[from], &self.nodes[to]);
        to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
        from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
        let keys: Vec<String> = from.call(&format!("CLUSTER GETKEYSINSLOT {slot} 100000"));
        if !keys.is_empty() {
            from.run(&format!("MIGRATE 127.0.0.1 {} '' 0 60000 KEYS {}", to.port, keys.join(" ")));
        }
    }

    pub fn end_move(&self, slot: u16, from: usize, to: usize) {
        let command = format!("CLUSTER SETSLOT {slot} NODE {}", id(&self.nodes[to]));
        [to, from].iter().for_each(|node| self.nodes[*node].run(&command));
    }

    pub fn upstream(&self) -> String {
        format!("--upstream {}", self.nodes[1].address())
    }
}
