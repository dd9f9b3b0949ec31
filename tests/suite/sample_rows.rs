//! What a sample prints can be run, and is true.

use std::collections::BTreeSet;

use serde_json::Value;
use slacktide::demo::Server;

use crate::cluster_support::Cluster;
use crate::sample::row;
use crate::support::{Ask, Home, Stack, eventually, try_call};

fn set(stack: &Stack, start: &[u8], count: usize) {
    let mut pipeline = redis::pipe();
    for number in 0..count {
        pipeline.cmd("SET").arg([start, number.to_string().as_bytes()].concat()).arg(1);
    }
    pipeline.exec(&mut stack.client()).unwrap();
}

fn rows(report: &Value) -> &[Value] {
    report["prefixes"].as_array().unwrap()
}

#[test]
fn each_rows_selection_takes_its_own_keys_and_no_others() {
    let stack = Stack::new();
    let starts = [&b"\xac\xed\0\x05t\0\x0asession:"[..], b"\xac\xed\0\x05t\0\x07cart:", b"user:"];
    for start in
        starts.into_iter().chain(["用户:", "a*b:", "a[1]:", "-x:", "user:1:"].map(str::as_bytes))
    {
        set(&stack, start, 200);
    }
    stack.server.for_each(200, "redis.call('SET', 'job:' .. i .. '_time', 1)");
    stack.server.run("SETRANGE events:by_time 30000 x");
    let report = stack.job("sample");
    assert_eq!(row(&report, "events:by_time")["selection"], "--match events:by_time");
    assert_eq!(row(&report, "用户:")["keys"]["estimate"], 200);
    let mut taken = BTreeSet::new();
    for row in rows(&report) {
        let selection = row["selection"].as_str().unwrap();
        let listed = stack.run(&format!("purge {selection} --log -")).exits(0).stdout;
        assert_eq!(row["keys"]["estimate"], listed.lines().count(), "{selection}");
        assert!(listed.lines().all(|key| taken.insert(key.to_owned())), "{selection}");
    }
    assert_eq!(taken.len(), 1801);
}

#[test]
fn a_giant_counts_once_or_is_said_to_be_unexplained() {
    let stack = Stack::filled(6000);
    stack.server.run("SETRANGE giant 30000000 x");
    let mut met = BTreeSet::new();
    eventually("a sample with the giant and one without", || {
        let report = stack.job("sample --samples 2000");
        let used = report["memory"]["used"].as_u64().unwrap();
        assert!(report["selected_bytes"]["high"].as_u64().unwrap() <= used, "{report}");
        let giant = rows(&report).iter().find(|row| row["is_giant"] == true);
        match giant {
            Some(row) => assert!(row["selection"] == "--match giant" && row["keys"]["high"] == 1),
            None => {
                assert!(report["memory"]["unexplained"].as_u64() > Some(25_000_000), "{report}");
                assert_eq!(report["findings"][0]["command"], "slacktide sample --full");
            }
        }
        met.insert(giant.is_some());
        met.len() == 2
    });
    let full = stack.run("sample --full").exits(0).says("giant").stdout;
    assert!(!full.contains("slacktide sample --full\n"), "{full}");
}

#[test]
fn memory_in_another_db_is_named() {
    let stack = Stack::filled(100);
    let mut client = stack.client();
    for command in ["SELECT 2", "SET small v", "SELECT 5", "SETRANGE giant 30000000 x"] {
        try_call::<()>(&mut client, command).unwrap();
    }
    stack.run("sample").exits(0).says("db 5 holds 1").says("slacktide sample --db 5");
}

#[test]
fn memory_on_one_shard_is_named() {
    let (cluster, home) = (Cluster::new(), Home::new());
    cluster.fill_numbered("small:", 3000);
    let takes_it = |node: &&Server| {
        try_call::<()>(&mut node.connect().unwrap(), "SETRANGE giant 30000000 x").is_ok()
    };
    let heavy = cluster.nodes.iter().find(takes_it).unwrap();
    let sample = home.run(&format!("sample {}", cluster.upstream()));
    sample.exits(0).says(&format!("The shard {} holds", heavy.address()));
}
