//! Seeing that keys are still in use.

use crate::support::{Ask, Raw, Stack, eventually};

#[test]
fn keys_are_told_from_values_in_every_command_shape_and_db() {
    let stack = Stack::filled(5000);
    let (mut client, mut subscriber) = (Raw::to(&stack.proxy()), Raw::to(&stack.proxy()));
    subscriber.send("SUBSCRIBE news\n").until(":1\r\n");
    stack.job("purge --prefix dead: --execute --max-rate 1 --detach");
    stack.await_job(1, "the watch", |job| job["live_use"].is_object());
    let uses = [
        "get dead:1",
        "MGET a dead:1",
        "MSET a b dead:x c",
        "EVAL return(1) 2 a dead:1",
        "XREAD COUNT 1 STREAMS a dead:s 0 0",
        "OBJECT ENCODING dead:1",
        "MEMORY USAGE dead:1",
        "ZUNIONSTORE z 2 y dead:z",
        "SORT a STORE dead:t",
        "RENAME a dead:r",
    ];
    let others = [
        "SET a dead:1",
        "MSET a dead:1 b dead:2",
        "EVAL return(1) 1 a dead:1",
        "XREAD STREAMS a dead:s",
        "ECHO dead:1",
        "PUBLISH dead:1 x",
        "EVAL return(1) 99999999999999999999 dead:1",
        "NOSUCH dead:1",
        "GET",
        "SELECT 1",
        "GET dead:1",
        "SELECT 0",
    ];
    for request in others.iter().chain(&uses) {
        client.send(format!("{request}\n"));
    }
    client.send("ECHO end\n").until("end\r\n");
    let seen =
        stack.await_job(1, "the requests", |job| job["live_use"]["requests"] == 23)["live_use"]
            .clone();
    assert!(seen["uses"] == uses.len() && seen["unmeasured_connections"] == 1, "{seen}");
    let from = format!("GET dead:1 from {}", client.0.local_addr().unwrap());
    stack
        .run("cancel 1")
        .says("clients used matching keys 10 times in")
        .says(&from)
        .says("go round the proxy");
}

/// Sends `request` through the proxy until `purge` has ended.
fn under_traffic(stack: &Stack, request: &str, purge: &str) -> crate::support::Outcome {
    let (mut client, mut purge) = (Raw::to(&stack.proxy()), stack.spawn(purge));
    eventually("the job to end", || {
        client.send(format!("{request}\n")).until("\r\n");
        purge.process.0.try_wait().unwrap().is_some()
    });
    purge.finish()
}

#[test]
fn if_unused_changes_nothing_unless_traffic_shows_the_keys_unused() {
    let stack = Stack::filled(500);
    let purge = "purge --prefix dead: --execute --if-unused --watch-for 1s";
    stack
        .run(&format!("{purge} --upstream {}", stack.server.address()))
        .exits(2)
        .says("needs a sidecar");
    stack.run(purge).exits(1).says("no traffic");
    under_traffic(&stack, "EXISTS dead:7", purge).exits(1).says("the keys are in use");
    stack.write("list", "dead:7\ndead:8\n");
    let listed = purge.replace("--prefix dead:", "--keys-from list");
    under_traffic(&stack, "EXISTS dead:7", &listed).exits(1);
    assert_eq!(stack.server.size(), 600);
    under_traffic(&stack, "EXISTS dead:9", &listed).exits(0);
    under_traffic(&stack, "EXISTS live:7", purge).exits(0).says("No client used a matching key");
    assert_eq!(stack.server.size(), 100);
}

#[test]
fn use_that_shows_up_later_pauses_the_job() {
    let stack = Stack::filled(50_000);
    let mut client = Raw::to(&stack.proxy());
    stack.job("purge --prefix dead: --execute --if-unused --watch-for 1s --max-rate 100 --detach");
    eventually("deletes", || {
        client.send("PING\n").until("\r\n");
        stack.server.size() < 50_100
    });
    client.send("EXISTS dead:1\n").until("\r\n");
    stack.run("watch 1").exits(1).says("paused").says("clients used matching keys once");
}
