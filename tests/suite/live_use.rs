//! Seeing that keys are still in use.

use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::Value;

use crate::cluster_support::Cluster;
use crate::support::{Ask, Home, Outcome, Raw, Stack, eventually, replica_of, server};

const PURGE: &str = "purge --prefix dead: --execute --if-unused --watch-for 1s";
/// For a job that should fail, however long the test takes to give it cause.
const LONG_WATCH: &str = "purge --prefix dead: --execute --if-unused --watch-for 1h";
const SLOW_PURGE: &str =
    "purge --prefix dead: --execute --if-unused --watch-for 1s --max-rate 100 --detach";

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

fn ask(client: &mut Raw, request: &str) {
    client.send(format!("{request}\n")).until("\r\n");
}

/// A client that the server has answered once.
fn connected(address: &str, request: &str) -> Raw {
    let mut client = Raw::to(address);
    ask(&mut client, request);
    client
}

/// Repeats `step` until `command` has ended.
fn during(home: &Home, command: &str, mut step: impl FnMut()) -> Outcome {
    let mut running = home.spawn(command);
    eventually("the job to end", || {
        step();
        running.process.0.try_wait().unwrap().is_some()
    });
    running.finish()
}

/// Sends `request` through the proxy until `purge` has ended.
fn under_traffic(stack: &Stack, request: &str, purge: &str) -> Outcome {
    let mut client = connected(&stack.proxy(), request);
    during(stack, purge, || ask(&mut client, request))
}

/// Starts job 1, and waits until its watch is well under way.
fn begin_long_watch(home: &Home) {
    home.job(&format!("{LONG_WATCH} --detach"));
    home.await_job(1, "the watch", |job| job["live_use"]["seconds"].as_f64() > Some(0.5));
}

/// Starts job 1, and waits for its first changes. Gives a client of the proxy.
fn begin_slow_purge(stack: &Stack) -> Raw {
    let mut client = connected(&stack.proxy(), "PING");
    stack.job(SLOW_PURGE);
    eventually("deletes", || {
        ask(&mut client, "PING");
        stack.report(1)["changed"].as_u64() > Some(0)
    });
    client
}

fn await_blocked(stack: &Stack) {
    eventually("a blocked client", || stack.server.info("clients").is("blocked_clients", "1"));
}

fn address(client: &Raw) -> String {
    client.0.local_addr().unwrap().to_string()
}

fn clients(outcome: &Outcome) -> Value {
    outcome.json()["live_use"]["clients"].clone()
}

#[test]
fn if_unused_changes_nothing_unless_traffic_shows_the_keys_unused() {
    let stack = Stack::filled(500);
    stack
        .run(&format!("{PURGE} --upstream {}", stack.server.address()))
        .exits(2)
        .says("needs a sidecar");
    stack.run(PURGE).exits(1).says("no traffic").says("saw 0 of the server's 0 clients");
    under_traffic(&stack, "EXISTS dead:7", PURGE).exits(1).says("the keys are in use");
    stack.write("list", "dead:7\ndead:8\n");
    let listed = PURGE.replace("--prefix dead:", "--keys-from list");
    under_traffic(&stack, "EXISTS dead:7", &listed).exits(1);
    assert_eq!(stack.server.size(), 600);
    under_traffic(&stack, "EXISTS dead:9", &listed).exits(0);
    under_traffic(&stack, "EXISTS live:7", PURGE)
        .exits(0)
        .says("No client used a matching key")
        .says("saw 1 of the server's 1 client.");
    assert_eq!(stack.server.size(), 100);
}

#[test]
fn use_that_shows_up_later_pauses_the_job() {
    let stack = Stack::filled(50_000);
    let mut client = begin_slow_purge(&stack);
    ask(&mut client, "EXISTS dead:1");
    stack.run("watch 1").exits(1).says("paused").says("clients used matching keys once");
}

#[test]
fn a_foreign_client_that_shows_up_later_pauses_the_job() {
    let stack = Stack::filled(50_000);
    let _client = begin_slow_purge(&stack);
    let _late = connected(&stack.server.address(), "CLIENT SETNAME late");
    stack.run("watch 1").exits(1).says("--if-unused paused the job").says("--accept-unseen");
    assert_eq!(stack.report(1)["state"], "paused");
}

#[test]
fn an_active_client_of_another_sidecar_or_of_none_is_named() {
    let stack = Stack::filled(500);
    let other_home = Home::new();
    let other = other_home.serve(&format!("--upstream {}", stack.server.address()));
    for way in [other.presence.listen.to_string(), stack.server.address()] {
        let mut reader = connected(&way, "CLIENT SETNAME reader");
        ask(&mut reader, "EXISTS dead:7");
        let mut ours = connected(&stack.proxy(), "PING");
        let refused = during(&stack, PURGE, || {
            ask(&mut reader, "EXISTS dead:7");
            ask(&mut ours, "PING");
        });
        let server = stack.server.address();
        refused
            .exits(1)
            .says("saw 1 of the server's 2 clients")
            .says(&format!("(name reader, last command EXISTS, on {server}) is active"));
    }
    assert_eq!(stack.server.size(), 600);
}

#[test]
fn a_silent_client_a_replica_and_an_idle_sidecar_are_no_obstacle() {
    let stack = Stack::filled(500);
    let _replica = replica_of(&stack.server, "");
    let other_home = Home::new();
    let _other = other_home.serve(&format!("--upstream {}", stack.server.address()));
    eventually("its probe", || {
        stack.server.call::<String>("CLIENT LIST").matches("slacktide-probe").count() == 2
    });
    let _silent = connected(&stack.server.address(), "EXISTS dead:7");
    under_traffic(&stack, "PING", PURGE)
        .exits(0)
        .says("saw 2 of the server's 2 clients (1 through this proxy, 1 silent)");
    assert_eq!(stack.server.size(), 100);
}

#[test]
fn a_direct_client_that_is_blocked_or_caches_is_unseen_though_silent() {
    let stack = Stack::filled(500);
    let mut consumer = Raw::to(&stack.server.address());
    consumer.send("BLPOP dead:queue 0\n");
    await_blocked(&stack);
    let caching = connected(&stack.server.address(), "CLIENT TRACKING ON");
    under_traffic(&stack, "PING", PURGE)
        .exits(1)
        .says(&address(&consumer))
        .says("is blocked")
        .says(&address(&caching))
        .says("client-side caching");
}

#[test]
fn one_short_lived_direct_connection_is_noticed() {
    let stack = Stack::filled(500);
    begin_long_watch(&stack);
    stack.server.run("GET dead:7");
    stack.run("watch 1").exits(1).says("1 connection that came and went");
    assert_eq!(stack.server.size(), 600);
}

#[test]
fn a_reader_on_a_replica_is_named_and_so_is_a_replica_that_cannot_be_asked() {
    let stack = Stack::filled(500);
    let replica = replica_of(&stack.server, "");
    let mut reader = connected(&replica.address(), "EXISTS dead:7");
    during(&stack, LONG_WATCH, || ask(&mut reader, "EXISTS dead:7")).exits(1).says(&format!(
        "{} (last command EXISTS, on {})",
        address(&reader),
        replica.address()
    ));
    drop(reader);
    replica.run("CONFIG SET requirepass other");
    under_traffic(&stack, "PING", PURGE)
        .exits(1)
        .says(&format!("the clients of {}, which cannot be asked", replica.address()));
    assert_eq!(stack.server.size(), 600);
}

#[test]
fn every_node_of_a_cluster_is_asked() {
    let mut cluster = Cluster::new();
    let replica = cluster.add_replica(0);
    cluster.fill_numbered("dead:", 300);
    let home = Home::new();
    let sidecar = home.serve(&cluster.upstream());
    let mut ours = connected(&sidecar.presence.listen.to_string(), "PING");
    for node in [&cluster.nodes[2], &cluster.nodes[replica]] {
        let mut direct = connected(&node.address(), "PING");
        during(&home, LONG_WATCH, || ask(&mut direct, "PING")).exits(1).says(&format!(
            "{} (last command PING, on {})",
            address(&direct),
            node.address()
        ));
    }
    assert_eq!(cluster.size(), 300);
    during(&home, PURGE, || ask(&mut ours, "PING")).exits(0).says("saw 1 of the server's 1 client");
    assert_eq!(cluster.size(), 0);
}

/// With 500 keys under `dead:`, and the path of the server's socket.
fn stack_on_a_unix_socket() -> (Stack, std::path::PathBuf) {
    let server = server("unixsocket server.sock");
    server.fill("dead:", 500).unwrap();
    let socket = server.folder().join("server.sock");
    let home = Home::new();
    let sidecar = home.serve(&format!("--upstream unix://{} --allow-public", socket.display()));
    (Stack { sidecar, server, home }, socket)
}

#[test]
fn on_a_unix_socket_the_proxys_clients_are_told_by_their_count() {
    let (stack, socket) = stack_on_a_unix_socket();
    let stranger = UnixStream::connect(socket).unwrap();
    under_traffic(&stack, "PING", PURGE).exits(1).says("more connections than the proxy made");
    drop(stranger);
    let _silent = connected(&stack.server.address(), "PING");
    under_traffic(&stack, "PING", PURGE).exits(0).says("saw 2 of the server's 2 clients");
}

#[test]
fn churn_through_the_proxy_is_not_taken_for_foreign_clients() {
    for stack in [Stack::filled(500), stack_on_a_unix_socket().0] {
        let has_ended = AtomicBool::new(false);
        let churn = |request: &str| {
            while !has_ended.load(Relaxed) {
                connected(&stack.proxy(), request);
            }
        };
        let purge = std::thread::scope(|scope| {
            for request in ["EXISTS live:1", "EXISTS live:2", "QUIT", "SUBSCRIBE news"] {
                scope.spawn(move || churn(request));
            }
            let purge = stack.run(&PURGE.replace("1s", "3s"));
            has_ended.store(true, Relaxed);
            purge
        });
        purge.exits(0);
    }
}

#[test]
fn a_consumer_that_is_already_blocked_uses_its_keys() {
    for (request, complaint) in [
        ("BLPOP live:q dead:q 0", Some("BLPOP dead:q from")),
        ("XREAD BLOCK 0 STREAMS dead:s $", Some("XREAD dead:s from")),
        ("BLPOP live:q 0\nGET dead:1", Some("pipelined requests behind a blocking command")),
        ("HELLO 3\nSUBSCRIBE news\nBLPOP dead:q 0", Some("blocked on unknown keys")),
        ("BLPOP live:q 0", None),
    ] {
        let stack = Stack::filled(10);
        let mut consumer = Raw::to(&stack.proxy());
        consumer.send(format!("{request}\n"));
        await_blocked(&stack);
        let purge = under_traffic(&stack, "PING", PURGE);
        match complaint {
            Some(complaint) => purge.exits(1).says(complaint),
            None => purge.exits(0).says("saw 2 of the server's 2 clients"),
        };
    }
}

#[test]
fn a_client_whose_replies_cannot_be_paired_is_still_seen() {
    let stack = Stack::filled(500);
    for preamble in [
        "HELLO 3\nSUBSCRIBE news",
        "CLIENT REPLY ON",
        "CLIENT REPLY OFF\nSELECT 99\nCLIENT REPLY ON",
    ] {
        let mut client = Raw::to(&stack.proxy());
        client.send(format!("{preamble}\nECHO ready\n")).until("ready\r\n");
        during(&stack, PURGE, || ask(&mut client, "EXISTS dead:7"))
            .exits(1)
            .says(&format!("EXISTS dead:7 from {}", address(&client)));
    }
    let mut subscriber = Raw::to(&stack.proxy());
    subscriber.send("HELLO 3\nSUBSCRIBE news\nECHO ready\n").until("ready\r\n");
    during(&stack, PURGE, || ask(&mut subscriber, "EXISTS live:7")).exits(0);
}

#[test]
fn a_request_that_the_proxy_cannot_read_in_full_makes_its_client_unseen() {
    let long_key = format!("*2\r\n$3\r\nGET\r\n$40000\r\n{}\r\n", "k".repeat(40_000));
    for (before, after, complaint) in [
        ("", "GET \"dead:1\"\n", "cannot parse"),
        ("GET dead", ":1\n", "began a request or a transaction before the watch"),
        ("MULTI\nGET dead:1\n", "EXEC\n", "began a request or a transaction before the watch"),
        ("", &long_key, "too large"),
        ("", "SELECT 99\nGET dead:1\n", "a SELECT that failed"),
    ] {
        let stack = Stack::filled(10);
        let mut client = Raw::to(&stack.proxy());
        client.send(format!("PING\n{before}")).until("\r\n");
        begin_long_watch(&stack);
        client.send(after);
        let refused = stack.run("watch 1").exits(1).says("saw 0 of the server's 1 client");
        refused.says(&address(&client)).says(complaint);
    }
}

#[test]
fn a_server_that_hides_its_clients_is_refused_unless_that_is_accepted() {
    for (config, complaint) in [
        ("rename-command CLIENT \"\"", "does not allow CLIENT LIST"),
        ("user default on nopass ~* &* +@all -client", "does not allow CLIENT LIST"),
        ("rename-command INFO \"\"", "does not allow INFO"),
    ] {
        let stack = Stack::over(server(config), "");
        stack.server.fill("dead:", 10).unwrap();
        under_traffic(&stack, "PING", PURGE).exits(1).says(complaint);
        assert_eq!(stack.server.size(), 10);
        under_traffic(&stack, "PING", &format!("{PURGE} --accept-unseen"))
            .exits(0)
            .says("saw 1 of the server's 1 client, and there may be more")
            .says(complaint);
    }
}

#[test]
fn a_restart_during_the_watch_voids_it() {
    let mut stack = Stack::filled(10);
    begin_long_watch(&stack);
    stack.server.restart().unwrap();
    let server = stack.server.address();
    stack.run("watch 1").exits(1).says(&format!("the clients of {server}, which"));
}

#[test]
fn accept_unseen_accepts_unseen_clients_but_no_use() {
    let stack = Stack::filled(500);
    stack.run("purge --prefix dead: --accept-unseen").exits(2).says("--if-unused");
    let policy = "[policy.p]\nevery = '1h'\n[policy.p.job]\ntask = 'purge'\n\
                  select = { prefix = ['dead:'] }\nlimits = { accept_unseen = true }\n";
    stack.write("policy.toml", policy);
    stack
        .run(&format!("serve --config policy.toml --upstream {}", stack.server.address()))
        .says("--accept-unseen goes with --if-unused");

    let purge = format!("{PURGE} --accept-unseen --json");
    let mut direct = connected(&stack.server.address(), "PING");
    let mut ours = connected(&stack.proxy(), "PING");
    let mut with = |request: &str| {
        during(&stack, &purge, || {
            ask(&mut direct, "PING");
            ask(&mut ours, request);
        })
    };
    with("EXISTS dead:7").exits(1).says("the keys are in use");
    let seen = clients(&with("EXISTS live:7").exits(0));
    assert!(seen["seen"] == 1 && seen["total"] == 2 && seen["accept_unseen"] == true, "{seen}");
    assert_eq!(seen["unseen"][0]["addr"], address(&direct));
    assert_eq!(seen["unseen"][0]["reason"], "active");
    assert_eq!(stack.server.size(), 100);
}

#[test]
fn a_key_that_comes_from_another_db_is_a_use() {
    let stack = Stack::filled(10);
    let mut client = connected(&stack.proxy(), "SELECT 3");
    stack.job("purge --prefix dead: --execute --max-rate 1 --detach");
    stack.await_job(1, "the watch", |job| job["live_use"].is_object());
    client.send("GET dead:1\nMOVE dead:1 0\nCOPY a dead:2 DB 0\nECHO end\n").until("end\r\n");
    let job = stack.await_job(1, "the requests", |job| job["live_use"]["requests"] == 4);
    assert_eq!(job["live_use"]["uses"], 2);
}
