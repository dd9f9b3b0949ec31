//! `--idle-over` takes no key that is in use, on whichever server it is used.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use slacktide::demo::Server;

use crate::cluster_support::Cluster;
use crate::support::{Ask, Home, Outcome, Stack, await_in_sync, eventually, replica_of, server};

const OVER_2S: &str = "purge --all --idle-over 2s --execute";

fn make_idle(server: &Server, key: &str) {
    let restore = "redis.call('SET', KEYS[1], 'v'); return redis.call('RESTORE', KEYS[1], 0, redis.call('DUMP', KEYS[1]), 'REPLACE', 'IDLETIME', 9000)";
    server.run(&format!("EVAL \"{restore}\" 1 {key}"));
}

/// Until `key` shows over two seconds, whichever way the server's clock ticks.
fn await_idle(server: &Server, key: &str) {
    eventually("a key to age", || server.call::<u64>(&format!("OBJECT IDLETIME {key}")) > 3);
}

/// The fork of a sync shows as a second long if it crosses one, which is too much for two seconds.
fn forget_fork(server: &Server) {
    eventually("a short fork", || {
        let info = server.info("persistence");
        let is_long = info.number::<i64>("rdb_last_bgsave_time_sec") > Some(0);
        if is_long && !info.is_forked() {
            server.run("BGSAVE");
        }
        !is_long && !info.is_forked()
    });
}

fn purge(home: &Home, server: &Server, words: &str) -> Outcome {
    forget_fork(server);
    let outcome = home.run(&format!("{words} --upstream {}", server.address()));
    assert!(!outcome.stderr.contains("trust-idle"), "{}", outcome.stderr);
    outcome
}

fn while_reading<T>(replica: &Server, key: &str, work: impl FnOnce() -> T) -> T {
    let is_over = AtomicBool::new(false);
    let mut connection = replica.connect().unwrap();
    redis::cmd("READONLY").exec(&mut connection).ok();
    let mut read = || redis::cmd("GET").arg(key).exec(&mut connection).unwrap();
    read();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("the job", || {
                read();
                is_over.load(Relaxed)
            })
        });
        let outcome = work();
        is_over.store(true, Relaxed);
        outcome
    })
}

#[test]
fn idle_keys_are_selected_and_looking_resets_nothing() {
    let stack = Stack::new();
    make_idle(&stack.server, "cold");
    make_idle(&stack.server, "cold-too");
    stack.server.run("SET hot v");
    stack.server.run("CONFIG SET maxmemory 1");
    let all_conditions =
        "--all --idle-over 1h --type string --no-ttl --larger-than 1B --trust-idle";
    assert_eq!(stack.job(&format!("purge {all_conditions}"))["matched"], 2);
    assert!(stack.server.call::<u64>("OBJECT IDLETIME cold") >= 8999);
    assert_eq!(
        stack.job(&format!("expire {all_conditions} --exclude cold --ttl 1d --execute"))["changed"],
        1
    );
    stack.job(&format!("purge {all_conditions} --execute"));
    assert_eq!(stack.server.keys(), ["cold-too", "hot"]);
}

#[test]
fn no_more_idle_time_is_believed_than_the_server_has_been_up() {
    let (server, home) = (server(""), Home::new());
    make_idle(&server, "loaded");
    purge(&home, &server, "purge --all --idle-over 1h --execute").exits(1).says("been up for only");
    assert_eq!(server.size(), 1);
}

#[test]
fn a_fresh_small_integer_is_not_taken_for_idle() {
    let (server, home) = (server(""), Home::new());
    server.run("SET clock v");
    await_idle(&server, "clock");
    server.run("SET counter 7");
    purge(&home, &server, OVER_2S);
    assert_eq!(server.keys(), ["counter"]);
}

#[test]
fn what_an_lfu_policy_has_left_is_not_taken_for_idle_time() {
    let (server, home) = (server(""), Home::new());
    server.run("SET clock v");
    await_idle(&server, "clock");
    server.run("DEL clock");
    server.run("CONFIG SET maxmemory-policy allkeys-lfu");
    home.run(&format!("{OVER_2S} --trust-idle --upstream {}", server.address()))
        .exits(1)
        .says("LFU");
    server.fill("hot:", 100).unwrap();
    server.run("CONFIG SET maxmemory-policy allkeys-lru");
    server.run("CONFIG RESETSTAT");
    purge(&home, &server, OVER_2S).exits(1).says("away from an LFU");
    assert_eq!(server.size(), 100);
}

#[test]
fn a_key_that_is_read_on_a_replica_stays_and_the_others_go() {
    let (primary, home) = (server(""), Home::new());
    let replica = replica_of(&primary, "");
    primary.run("MSET cold v hot v");
    await_idle(&primary, "cold");
    while_reading(&replica, "hot", || {
        purge(&home, &primary, "purge --all --idle-over 2s").exits(0).says("1 of 2 keys match");
        purge(&home, &primary, OVER_2S).exits(0);
        purge(&home, &primary, &format!("{OVER_2S} --trust-idle")).exits(0);
    });
    assert_eq!(primary.keys(), ["hot"]);
}

#[test]
fn the_replicas_of_a_cluster_are_asked_too() {
    let (mut cluster, home) = (Cluster::new(), Home::new());
    cluster.add_replica(0);
    let [primary, .., replica] = &cluster.nodes[..] else { unreachable!() };
    primary.run("MSET {b}cold v {b}hot v");
    await_idle(primary, "{b}cold");
    while_reading(replica, "{b}hot", || purge(&home, primary, OVER_2S).exits(0));
    assert_eq!(primary.keys(), ["{b}hot"]);
}

#[test]
fn a_replica_that_is_away_is_missed() {
    let (primary, home) = (server(""), Home::new());
    let _staying = replica_of(&primary, "");
    let mut leaving = replica_of(&primary, "");
    primary.run("SET hot v");
    await_idle(&primary, "hot");
    leaving.run("GET hot");
    leaving.process.kill();
    eventually("it to be missed", || primary.info("replication").is("connected_slaves", "1"));
    purge(&home, &primary, OVER_2S).exits(1).says("has left").says("can run from this state");
    assert_eq!(primary.size(), 1);
    primary.run("SET clock v");
    await_idle(&primary, "clock");
    purge(&home, &primary, OVER_2S).exits(1).says("has left");
    assert_eq!(primary.size(), 2);
}

#[test]
fn a_failover_that_info_has_forgotten_is_still_seen() {
    let (old, home) = (server(""), Home::new());
    let new = replica_of(&old, "repl-backlog-ttl 1");
    old.run("SET hot v");
    await_in_sync(&old, &new);
    await_idle(&new, "hot");
    new.run("REPLICAOF NO ONE");
    eventually("INFO to forget", || new.info("replication").is("second_repl_offset", "-1"));
    new.run("CONFIG RESETSTAT");
    // Where there is LRM, the reset statistics may hide a switch from that too, which is named first.
    let refusal = purge(&home, &new, OVER_2S).exits(1).stderr;
    assert!(refusal.contains("failover") || refusal.contains("LRM"), "{refusal}");
    assert_eq!(new.size(), 1);
}

#[test]
fn a_failover_is_outlived() {
    let (old, home) = (server(""), Home::new());
    let new = replica_of(&old, "");
    old.run("SET cold v");
    await_in_sync(&old, &new);
    await_idle(&new, "cold");
    new.run("REPLICAOF NO ONE");
    let _follower = replica_of(&new, "");
    purge(&home, &new, OVER_2S).exits(1);
    eventually("the key to go", || purge(&home, &new, OVER_2S).status == 0 && new.size() == 0);
}
