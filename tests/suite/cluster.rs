//! Every command on a real cluster.

use rustix::process::Signal;
use slacktide::upstream::Slots;

use crate::cluster_support::{Cluster, id};
use crate::sample::row;
use crate::support::{Ask, Home, Raw, await_in_sync, eventually};

const PACED: &str = "purge --prefix dead: --execute --max-rate 6000 --detach";

#[test]
fn every_kind_of_job_covers_all_shards() {
    let (mut cluster, home) = (Cluster::new(), Home::new());
    cluster.fill_numbered("dead:", 70_000);
    cluster.fill_numbered("{tag}live:", 500);
    let job = |words: &str| home.job(&format!("{words} --upstream {}", cluster.nodes[1].address()));
    let dry = job("purge --prefix dead: --log found");
    assert!(dry["matched"] == 70_000 && dry["shards"].as_array().unwrap().len() == 3, "{dry}");
    assert_eq!(job("expire --prefix dead:1 --ttl 1d --execute")["changed"], 11_111);
    assert_eq!(
        job("purge --prefix dead:1 --prefix dead:2 --no-ttl --execute --backup saved")["changed"],
        11_111
    );
    assert_eq!(job("restore saved --execute")["changed"], 11_111);
    assert_eq!(job("purge --prefix dead: --limit 777 --execute")["changed"], 777);
    assert_eq!(job("purge --keys-from found --exclude dead:6* --execute")["state"], "done");
    home.run(&format!("purge --all --db 1 {}", cluster.upstream()))
        .exits(1)
        .says("cannot select db 1");
    for primary in 0..3 {
        cluster.add_replica(primary);
    }
    home.job(&format!(
        "purge --prefix dead:6 --scan-on replica --execute --upstream {}",
        cluster.nodes[4].address()
    ));
    assert_eq!(cluster.size(), 500);
}

#[test]
fn sample_weighs_uneven_shards_and_slots() {
    let (cluster, home) = (Cluster::new(), Home::new());
    cluster.fill_numbered("even:", 30_000);
    cluster.fill_numbered("{hot}:", 60_000);
    let report = home.job(&format!("sample {}", cluster.upstream()));
    assert_eq!(report["keys"], 90_000);
    for (prefix, truth) in [("even:", 30_000), ("{hot}:", 60_000)] {
        assert!(
            row(&report, prefix)["keys"]["estimate"].as_u64().unwrap().abs_diff(truth) < 2200,
            "{}",
            report["prefixes"]
        );
    }
}

#[test]
fn resharding_to_a_new_node_and_back_loses_nothing() {
    let (mut cluster, home) = (Cluster::new(), Home::new());
    cluster.fill_numbered("dead:", 24_000);
    cluster.fill_numbered("live:", 300);
    let _sidecar = home.serve(&cluster.upstream());
    home.job(PACED);
    let new = cluster.add_empty_node();
    for (from, to) in [(0, new), (new, 2)] {
        for slot in 0..40 {
            cluster.begin_move(slot * 100, from, to);
            cluster.end_move(slot * 100, from, to);
        }
    }
    let gone = cluster.nodes.pop().unwrap();
    cluster.nodes.iter().for_each(|node| node.run(&format!("CLUSTER FORGET {}", id(&gone))));
    drop(gone);
    home.job("watch 1");
    assert_eq!(cluster.size(), 300);
}

#[test]
fn a_job_is_not_done_while_a_slot_is_on_its_way() {
    let (cluster, home) = (Cluster::new(), Home::new());
    cluster.fill_numbered("dead:{b}", 100);
    cluster.fill_numbered("dead:", 100);
    let slot = Slots::of_key(b"b");
    cluster.begin_move(slot, 0, 1);
    let _sidecar = home.serve(&cluster.upstream());
    home.job(PACED);
    home.await_hold(1, "a slot is moving");
    cluster.end_move(slot, 0, 1);
    assert_eq!(home.job("watch 1")["changed"], 200);
}

#[test]
fn an_unreachable_shard_is_waited_for_and_its_successor_is_walked_afresh() {
    let (mut cluster, home) = (Cluster::new(), Home::new());
    cluster.fill_numbered("dead:", 24_000);
    cluster.fill_numbered("live:", 300);
    let replica = cluster.add_replica(1);
    await_in_sync(&cluster.nodes[1], &cluster.nodes[replica]);
    let _sidecar = home.serve(&cluster.upstream());
    home.job(PACED);
    home.await_changes(1, 6000);
    cluster.nodes[replica].process.signal(Signal::STOP).unwrap();
    cluster.nodes[1].process.kill();
    let dead = cluster.nodes[1].address();
    let is_named = |shard: &serde_json::Value| {
        shard["server"] == dead && shard["hold"]["reason"] == "unreachable"
    };
    home.await_job(1, "the hold", |job| job["shards"].as_array().unwrap().iter().any(is_named));
    cluster.nodes[replica].process.signal(Signal::CONT).unwrap();
    home.job("watch 1");
    cluster.nodes.remove(1);
    assert_eq!(cluster.size(), 300);
}

#[test]
fn replies_lead_to_the_proxy_and_stored_values_stay_as_they_are() {
    let (mut cluster, home) = (Cluster::new(), Home::new());
    let sidecar = home.serve(&format!("{} --announce-host localhost", cluster.upstream()));
    let entry = sidecar.presence.listen.to_string();
    cluster.add_replica(0);
    let door = |node: usize| {
        let status = home.job("status");
        let pair = status["node_listeners"]
            .as_array()
            .unwrap()
            .iter()
            .find(|pair| pair[0] == cluster.nodes[node].address())
            .cloned();
        pair.unwrap()[1].as_str().unwrap().replace("127.0.0.1", "localhost")
    };
    for protocol in [2, 3] {
        let mut client = Raw::to(&entry);
        client.send(format!("HELLO {protocol}\nECHO begin\n")).until("begin\r\n");
        for listing in ["SLOTS", "NODES", "SHARDS", &format!("REPLICAS {}", id(&cluster.nodes[0]))]
        {
            let reply =
                client.send(format!("CLUSTER {listing}\nECHO end\n")).until("$3\r\nend\r\n");
            let names = |port: u16| {
                reply.contains(&format!(":{port}\r")) || reply.contains(&format!(":{port}@"))
            };
            assert!(
                !cluster.nodes.iter().any(|node| names(node.port)) && !reply.contains("127.0.0.1"),
                "{reply}"
            );
            assert!(
                reply.contains("localhost") || (listing == "SHARDS" && reply.starts_with("-ERR")),
                "{reply}"
            );
        }
    }
    let slot = Slots::of_key(b"b");
    assert_eq!(
        Raw::to(&door(1)).send("GET b\n").until("\r\n"),
        format!("-MOVED {slot} {}\r\n", door(0))
    );
    let lookalike = format!("-MOVED {slot} {}\r\n", cluster.nodes[1].address());
    let mut owner = crate::support::connect(&format!("redis://{}", door(0)));
    redis::cmd("SET").arg("b").arg(&lookalike).exec(&mut owner).unwrap();
    assert_eq!(redis::cmd("GET").arg("b").query(&mut owner), Ok(lookalike));
    cluster.begin_move(slot, 0, 2);
    assert_eq!(
        Raw::to(&door(0)).send("GET b\n").until("\r\n"),
        format!("-ASK {slot} {}\r\n", door(2))
    );
}

#[test]
fn redis_rs_stays_on_the_proxy() {
    let (cluster, home) = (Cluster::new(), Home::new());
    let sidecar = home.serve(&cluster.upstream());
    let client =
        redis::cluster::ClusterClient::new([format!("redis://{}", sidecar.presence.listen)])
            .unwrap();
    let mut connection = client.get_connection().unwrap();
    (0..100).for_each(|key| redis::cmd("SET").arg(key).arg(1).exec(&mut connection).unwrap());
    assert_eq!(cluster.size(), 100);
    eventually("a proxied connection to each node", || {
        let clients = home.job("clients");
        cluster.nodes.iter().all(|node| {
            clients.as_array().unwrap().iter().any(|client| client["server"] == node.address())
        })
    });
}
