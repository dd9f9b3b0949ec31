//! Jobs wait, say why, and go on.

use rustix::process::Signal;
use slacktide::demo::Load;
use slacktide::upstream::pack;

use crate::support::{Ask, Home, LAX, Stack, await_in_sync, eventually, replica_of, server};

#[test]
fn slow_clients_hold_the_job_until_they_recover() {
    let stack = Stack::filled(5000);
    stack.run("target 5ms").exits(0).says("target 5ms");
    let load =
        Load::start(&stack.proxy(), 30.0, |out| pack(out, [&b"DEBUG"[..], b"SLEEP", b"0.02"]))
            .unwrap();
    eventually("slow requests", || {
        stack.job("status")["servers"][0]["client_p99_ms"].as_f64() > Some(5.0)
    });
    let purge = stack.spawn("purge --prefix dead: --execute --max-rate 5000");
    stack.await_hold(1, "clients_slow");
    eventually("the reason", || purge.stderr().contains("holding: clients are over the target"));
    assert!(stack.server.size() > 2500);
    load.finish().unwrap();
    stack.run(&format!("target {LAX}")).exits(0);
    purge.finish().exits(0);
}

#[test]
fn a_blocked_client_is_no_slow_client() {
    let stack = Stack::new();
    let mut client = crate::support::Raw::to(&stack.proxy());
    client.send("BLPOP queue 0.5\nECHO behind\n").until("behind\r\n");
    let mut seen = serde_json::Value::Null;
    eventually("a measured request", || {
        client.send("PING\n").until("\r\n");
        seen = stack.job("status")["servers"][0]["client_p99_ms"].clone();
        seen.is_number()
    });
    assert!(seen.as_f64() < Some(500.0), "{seen}");
}

/// Long names, so that the purge's replication stream is far more than the sockets can hold.
fn behind_a_stopped_replica(
    config: &str,
) -> (slacktide::demo::Server, slacktide::demo::Server, Home, slacktide::demo::Sidecar) {
    let primary = server("client-output-buffer-limit replica 8mb 8mb 0\nrepl-timeout 600");
    primary.for_each(30_000, "redis.call('SET', 'dead:' .. i .. string.rep('x', 1000), 1)");
    let (replica, home) = (replica_of(&primary, "repl-timeout 600"), Home::new());
    home.write("config.toml", config);
    let sidecar = home.serve(&format!("--config config.toml --upstream {}", primary.address()));
    replica.process.signal(Signal::STOP).unwrap();
    home.job("purge --prefix dead: --execute --detach");
    home.await_hold(1, "replica_lag");
    (primary, replica, home, sidecar)
}

#[test]
fn a_stopped_replica_holds_the_job_before_its_buffer_overflows() {
    let (primary, replica, home, _sidecar) = behind_a_stopped_replica("");
    assert!(primary.size() > 20_000);
    replica.process.signal(Signal::CONT).unwrap();
    home.job("watch 1");
    await_in_sync(&primary, &replica);
    assert!(
        primary.info("stats").is("sync_full", "1")
            && primary.info("stats").is("sync_partial_ok", "0")
    );
    assert_eq!(replica.size(), 0);
}

#[test]
fn done_waits_until_a_replica_has_the_changes() {
    let stack = Stack::filled(500);
    let replica = replica_of(&stack.server, "");
    replica.process.signal(Signal::STOP).unwrap();
    stack.job("purge --prefix dead: --execute --detach");
    assert_eq!(stack.await_hold(1, "replica_lag")["changed"], 500);
    replica.process.signal(Signal::CONT).unwrap();
    stack.job("watch 1");
    assert_eq!(replica.size(), 100);
}

#[test]
fn a_replica_that_is_gone_for_good_does_not_hold_for_ever() {
    let (primary, _replica, home, _sidecar) = behind_a_stopped_replica("replica_patience = '4s'");
    home.job("watch 1");
    assert_eq!(primary.size(), 0);
}

#[test]
fn a_lazy_free_backlog_holds_the_job() {
    let stack = Stack::new();
    let mut client = stack.server.connect().unwrap();
    stack.job("purge --prefix warm-up");
    // The backlog lasts only while the server frees, so it is renewed until the hold is seen.
    eventually("a hold", || {
        stack.server.fill("dead:", 100_000).unwrap();
        let id = stack.job("purge --prefix dead: --execute --max-rate 500 --detach")["id"]
            .as_u64()
            .unwrap();
        let mut pipeline = redis::pipe();
        pipeline
            .cmd("SELECT")
            .arg(1)
            .cmd("DEBUG")
            .arg("POPULATE")
            .arg(2_000_000)
            .cmd("FLUSHDB")
            .arg("ASYNC");
        pipeline.exec(&mut client).unwrap();
        let mut was_held = false;
        while !was_held && !stack.server.info("memory").is("lazyfree_pending_objects", "0") {
            was_held = stack.report(id as usize)["hold"]["reason"] == "lazy_free";
        }
        stack.job(&format!("cancel {id}"));
        was_held
    });
}
