//! The servers of a soak, and what can be done to them. Each fault ends in a stable deployment.

use fastrand::Rng;
use redis::cluster::{ClusterClient, cluster_pipe};
use slacktide::demo::Server;
use slacktide::upstream::Slots;

use crate::cluster_support::{Cluster, id, is_primary};
use crate::support::{Ask, await_in_sync, eventually, server, try_call};

/// A killed process loses nothing that it has answered.
const DURABLE: &str = "appendonly yes\nappendfsync no";
const SLOTS_PER_RESHARD: usize = 20;

pub struct Servers(Cluster);

impl Servers {
    pub fn standalone() -> Self {
        Self(Cluster { nodes: vec![server(DURABLE)], config: DURABLE })
    }

    /// Three primaries with a replica each.
    pub fn cluster() -> Self {
        let mut cluster = Cluster::with(DURABLE);
        (0..3).for_each(|primary| _ = cluster.add_replica(primary));
        Self(cluster)
    }

    pub fn address(&self) -> String {
        self.0.nodes[0].address()
    }

    pub fn is_cluster(&self) -> bool {
        self.0.nodes.len() > 1
    }

    fn primaries(&self) -> Vec<usize> {
        (0..self.0.nodes.len()).filter(|index| is_primary(&self.0.nodes[*index])).collect()
    }

    fn replica_of(&self, primary: usize) -> Option<&Server> {
        let port = self.0.nodes[primary].port.to_string();
        self.0.nodes.iter().find(|node| node.info("replication").is("master_port", &port))
    }

    /// Each key's value is its name.
    pub fn fill(&self, names: &[String]) {
        if self.is_cluster() {
            let client = ClusterClient::new([format!("redis://{}", self.address())]).unwrap();
            let mut pipeline = cluster_pipe();
            names.iter().for_each(|name| _ = pipeline.set(name, name).ignore());
            pipeline.exec(&mut client.get_connection().unwrap()).unwrap();
        } else {
            let pairs: Vec<_> = names.iter().map(|name| (name, name)).collect();
            redis::cmd("MSET").arg(pairs).exec(&mut self.0.nodes[0].connect().unwrap()).unwrap();
        }
        self.await_stable();
    }

    /// All keys, sorted. Each must still have its value, and no TTL.
    pub fn keys(&self) -> Vec<String> {
        let mut all = Vec::new();
        for node in self.primaries().into_iter().map(|index| &self.0.nodes[index]) {
            let (keys, mut pipeline) = (node.keys(), redis::pipe());
            keys.iter().for_each(|key| _ = pipeline.get(key));
            assert_eq!(pipeline.query(&mut node.connect().unwrap()), Ok(keys.clone()));
            assert!(node.info("keyspace").numbered("db").all(|(_, db)| db.is("expires", "0")));
            all.extend(keys);
        }
        all.sort();
        all
    }

    pub fn most_job_connections(&self) -> usize {
        let count =
            |node: &Server| node.call::<String>("CLIENT LIST").matches("slacktide-job").count();
        self.0.nodes.iter().map(count).max().unwrap()
    }

    pub fn cut_connections(&self) {
        self.0.nodes.iter().for_each(|node| node.run("CLIENT KILL TYPE normal"));
    }

    pub fn restart_primary(&mut self, random: &mut Rng) {
        let primary = random.choice(self.primaries()).unwrap();
        self.0.nodes[primary].restart().unwrap();
        self.await_stable();
    }

    pub fn replace_primary(&mut self, random: &mut Rng) {
        let primary = random.choice(self.primaries()).unwrap();
        let heir = self.replica_of(primary).unwrap().port;
        self.0.nodes[primary].process.kill();
        let heir = self.0.nodes.iter().find(|node| node.port == heir).unwrap();
        eventually("a replica to take over", || is_primary(heir));
        self.0.nodes[primary].restart().unwrap();
        self.await_stable();
    }

    pub fn fail_over(&self, random: &mut Rng) {
        let heir = self.replica_of(random.choice(self.primaries()).unwrap()).unwrap();
        // A failover that finds no majority in time is given up, and must be asked for again.
        let mut polls = 0..;
        eventually("a failover", || {
            if polls.next().unwrap() % 600 == 0 {
                try_call::<()>(&mut heir.connect().unwrap(), "CLUSTER FAILOVER").ok();
            }
            is_primary(heir)
        });
        self.await_stable();
    }

    pub fn reshard(&self, random: &mut Rng) {
        let mut primaries = self.primaries();
        random.shuffle(&mut primaries);
        let (from, to) = (primaries[0], primaries[1]);
        let keys = random.choose_multiple(self.0.nodes[from].keys(), SLOTS_PER_RESHARD);
        let slots: std::collections::BTreeSet<u16> =
            keys.iter().map(|key| Slots::of_key(key.as_bytes())).collect();
        slots.iter().for_each(|slot| self.0.begin_move(*slot, from, to));
        slots.iter().for_each(|slot| self.0.end_move(*slot, from, to));
        self.await_stable();
    }

    /// Until all nodes have one view, with no failed node in it, and each replica has caught up.
    fn await_stable(&self) {
        if !self.is_cluster() {
            return;
        }
        let view = |node: &Server| {
            let mut lines: Vec<String> = node
                .call::<String>("CLUSTER NODES")
                .lines()
                .map(|line| {
                    let words: Vec<&str> = line.split(' ').collect();
                    let flags = words[2].trim_start_matches("myself,");
                    format!("{} {flags} {} {}", words[0], words[3], words[8..].join(" "))
                })
                .collect();
            lines.sort();
            lines.join("\n")
        };
        eventually("the nodes to agree", || {
            let first = view(&self.0.nodes[0]);
            let has_replica =
                |primary| first.contains(&format!("slave {}", id(&self.0.nodes[primary])));
            !first.contains("fail")
                && self.0.nodes.iter().all(|node| view(node) == first)
                && self.primaries().into_iter().all(has_replica)
        });
        self.0.await_ok();
        for primary in self.primaries() {
            await_in_sync(&self.0.nodes[primary], self.replica_of(primary).unwrap());
        }
    }
}
