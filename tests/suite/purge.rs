//! The main job.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use crate::support::{Ask, Home, Running, Stack, connect, server, try_call};

#[test]
fn a_dry_run_counts_exactly_and_its_command_does_the_job() {
    let stack = Stack::filled(60_000);
    let report = stack.job("purge --prefix dead:");
    for (field, value) in [
        ("dry_run", json!(true)),
        ("matched", json!(60_000)),
        ("scanned", json!(60_100)),
        ("changed", json!(0)),
    ] {
        assert_eq!(report[field], value, "{field}");
    }
    let text = stack
        .run("purge --prefix dead:")
        .exits(0)
        .says("60,000 of 60,100 keys match")
        .says("  dead:")
        .stdout;
    assert_eq!(stack.server.size(), 60_100);
    let suggested = text.lines().last().unwrap().trim().strip_prefix("slacktide ").unwrap();
    assert_eq!(stack.job(suggested)["changed"], 60_000);
    assert_eq!(stack.server.size(), 100);
}

#[test]
fn with_upstream_no_sidecar_is_needed() {
    let (server, home) = (server(""), Home::new());
    server.fill("dead:", 5000).unwrap();
    home.run("purge --all").exits(1).says("no sidecar is running");
    let report = home.job(&format!("purge --all --execute --upstream {}", server.address()));
    assert_eq!(
        (&report["state"], &report["changed"], server.size()),
        (&json!("done"), &json!(5000), 0)
    );
}

#[test]
fn a_prefix_is_literal_and_keys_are_bytes() {
    let stack = Stack::new();
    let prefix = b"a*[b]?\\ \xff'\"\n";
    let doomed = [&b""[..], b" ", b"\0\r\n", b"\x1b[2J\xfe"].map(|tail| [prefix, tail].concat());
    for key in doomed.iter().map(Vec::as_slice).chain([&b"axb?\\ \xff'\"\n"[..], b"a*", b""]) {
        redis::cmd("SET").arg(key).arg(1).exec(&mut stack.client()).unwrap();
    }
    let run = |flags| {
        Running::start(stack.command(flags).arg("--prefix").arg(OsStr::from_bytes(prefix)))
            .finish()
            .exits(0)
    };
    assert!(run("purge").stdout.bytes().all(|byte| byte == b'\n' || (b' '..=b'~').contains(&byte)));
    assert_eq!(run("purge --execute --json").json()["changed"], 4);
    assert_eq!(stack.server.size(), 3);
    assert_eq!(stack.job("purge --all --execute")["changed"], 3);
}

#[test]
fn slips_are_usage_errors() {
    let stack = Stack::filled(10);
    for (flags, cause) in [
        ("", "say which keys"),
        ("--prefix ''", "--all"),
        ("--prefix dead: --prefix ''", "--all"),
        ("--match '*'", "--all"),
        ("--match '?**'", "--all"),
        ("--match '[!l]*'", "no negation"),
        ("--match 'dead:[1'", "never closed"),
        ("--all --prefix dead:", "cannot go with"),
        ("--all --type strung", "looks like a slip"),
        ("--all --idle-over 30", "unit"),
        ("--all --limit 0", "--limit"),
        ("--all --max-share 50", "percentage"),
        ("--all --target 1ms", "slacktide target"),
    ] {
        stack.run(&format!("purge {flags} --execute")).exits(2).says(cause);
    }
    stack.run("expire --all --ttl 0 --execute").exits(2).says("more than zero");
    assert_eq!(stack.server.size(), 110);
}

#[test]
fn no_match_names_the_other_dbs() {
    let stack = Stack::filled(0);
    let mut third = connect(&format!("redis://{}/3", stack.server.address()));
    try_call::<()>(&mut third, "MSET dead:1 x dead:2 y").unwrap();
    stack
        .run("purge --prefix dead: --execute")
        .exits(0)
        .says("0 of 100 keys")
        .says("db 3 holds 2 keys");
    assert_eq!(stack.job("purge --all --db 3 --execute")["changed"], 2);
    assert_eq!(stack.server.size(), 100);
    stack.run("purge --all --db 99").exits(1).says("cannot select db 99");
}

#[test]
fn scan_and_unlink_are_all_that_a_plain_purge_needs() {
    let (server, home) = (server(""), Home::new());
    server.fill("dead:", 3000).unwrap();
    server.fill("live:", 5).unwrap();
    server.run("ACL SETUSER least on >pw ~* +scan +unlink");
    let report = home.job(&format!(
        "purge --prefix dead: --execute --upstream redis://least:pw@{}",
        server.address()
    ));
    assert_eq!((&report["changed"], server.size()), (&json!(3000), 5));
}

#[test]
fn max_rate_and_max_share_are_ceilings() {
    let stack = Stack::filled(3000);
    let report = stack.job("purge --prefix dead: --execute --max-rate 2000 --max-share 50%");
    assert_eq!(report["changed"], 3000);
    // The first twentieth of a second's keys may go at once.
    assert!(report["seconds"].as_f64().unwrap() >= 1.45);
}

#[test]
fn the_demo_runs_and_cleans_up() {
    let home = Home::new();
    std::fs::create_dir(home.path("tmp")).unwrap();
    let demo = Running::start(home.command("demo --keys 5000").env("TMPDIR", home.path("tmp")));
    demo.finish().exits(0).says("client p99").says("redis-cli-style loop");
    assert_eq!(std::fs::read_dir(home.path("tmp")).unwrap().count(), 0);
}
