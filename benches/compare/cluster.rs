//! Three shards. They share one core, so the figures understate a real cluster's.

use std::time::{Duration, Instant};

use anyhow::Result;
use slacktide::demo::{Load, Server, await_condition};
use slacktide::jobs::JobId;
use slacktide::upstream::{Slots, pack};

use crate::peers::shell;
use crate::purge::PURGE;
use crate::rig::{MILLION, Rig, call, make_punctual, pinned_server};
use crate::trial::{Trial, heading, median, print_ratio, timed};

/// Each shard's first and last slot.
const SHARDS: [(u16, u16); 3] = [(0, 5461), (5462, 10_922), (10_923, 16_383)];

fn shard_of(key: &str) -> usize {
    SHARDS.partition_point(|(_, last)| *last < Slots::of_key(key.as_bytes()))
}

/// Keys deleted a second on each node, over `time`.
fn rates(nodes: &[&Server], time: Duration) -> Result<Vec<f64>> {
    let sizes = || nodes.iter().map(|node| call::<f64>(node, "DBSIZE")).collect::<Result<Vec<_>>>();
    let (before, start) = (sizes()?, Instant::now());
    std::thread::sleep(time);
    Ok(sizes()?
        .iter()
        .zip(before)
        .map(|(after, before)| (before - after) / start.elapsed().as_secs_f64())
        .collect())
}

pub struct Cluster {
    /// Its server is the first shard.
    pub rig: Rig,
    others: Vec<Server>,
}

impl Cluster {
    pub fn start(live_keys: u64) -> Result<Self> {
        let mut others =
            (0..3).map(|_| pinned_server("cluster-enabled yes")).collect::<Result<Vec<_>>>()?;
        for (node, (first, last)) in others.iter().zip(SHARDS) {
            call::<()>(node, &format!("CLUSTER ADDSLOTSRANGE {first} {last}"))?;
            call::<()>(node, &format!("CLUSTER MEET 127.0.0.1 {}", others[0].port))?;
        }
        for node in &others {
            await_condition("the cluster", || {
                Ok(call::<String>(node, "CLUSTER INFO")?.contains("cluster_state:ok").then_some(()))
            })?;
        }
        let first = others.remove(0);
        let seed = first.address();
        let mut rig =
            Rig::in_front_of(first, &["--upstream", &seed, "--target", "1ms"], live_keys)?;
        // The measured clients use the first shard, which holds this tag.
        rig.live_prefix = "{b}live:";
        let cluster = Self { rig, others };
        cluster.fill("live", live_keys).map(|()| cluster)
    }

    fn nodes(&self) -> [&Server; 3] {
        [&self.rig.server, &self.others[0], &self.others[1]]
    }

    pub fn fill(&self, prefix: &str, count: u64) -> Result<()> {
        let mut pipelines = [(); 3].map(|()| redis::pipe());
        for key in (0..count).map(|number| format!("{prefix}:{number}")) {
            pipelines[shard_of(&key)].cmd("SET").arg(&key).arg("value").ignore();
        }
        pipelines
            .iter()
            .zip(self.nodes())
            .try_for_each(|(pipeline, node)| Ok(pipeline.exec(&mut node.connect()?)?))
    }
}

pub fn run() -> Result<()> {
    let cluster = Cluster::start(MILLION)?;
    let (rig, nodes) = (&cluster.rig, cluster.nodes());
    let ports: Vec<String> = nodes.iter().map(|node| node.port.to_string()).collect();
    let piped = |count: u32| {
        let scan = format!("redis-cli -p $port --scan --pattern 'dead:*' --count {count}");
        shell(&format!(
            "for port in {}; do {scan} | sed 's/^/UNLINK /' | redis-cli -p $port --pipe; done",
            ports.join(" ")
        ))
    };
    heading();
    let (mut own, mut peers) = (Vec::new(), Vec::new());
    // 10 is redis-cli's default.
    for count in [10, 100] {
        cluster.fill("dead", MILLION)?;
        own.push(Trial::slacktide(rig, "slacktide", PURGE)?.rate());
        cluster.fill("dead", MILLION)?;
        let name = format!("redis-cli --scan --count {count}, --pipe");
        peers
            .push(Trial::run(rig, &name, &rig.direct, || timed(|| piped(count).map(|_| MILLION)))?);
    }
    let rate = median(own);
    peers.iter().for_each(|peer| print_ratio(rate, peer));

    cluster.fill("dead", 3 * MILLION)?;
    let id: JobId = rig.job(&format!("{PURGE} --detach"))?.id;
    std::thread::sleep(Duration::from_secs(1));
    let calm = rates(&nodes, Duration::from_secs(2))?;
    // Sleeping overloads one shard without taking the others' core.
    let overload = Load::start(&nodes[2].address(), 400.0, |out| {
        pack(out, [&b"DEBUG"[..], b"SLEEP", b"0.002"])
    })?;
    make_punctual("load")?;
    std::thread::sleep(Duration::from_secs(1));
    let strained = rates(&nodes, Duration::from_secs(2))?;
    overload.finish()?;
    rig.job(&format!("cancel {id}"))?;
    println!("keys/s by shard: {calm:.0?}, and with the third overloaded: {strained:.0?}");
    Ok(())
}
