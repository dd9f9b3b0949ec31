//! Credentials, replicas and two sidecars.

use rustix::process::Signal;
use slacktide::demo::{Server, Sidecar};

use crate::support::{Ask, Home, Running, Stack, await_in_sync, replica_of, server};

#[test]
fn a_login_comes_from_the_url_a_variable_or_a_file_and_is_never_shown() {
    let (server, home) = (server(""), Home::new());
    server.run("ACL SETUSER ops on >s3cret ~* +@all");
    server.run("SET a 1");
    server.run("ACL SETUSER default off");
    home.write("password", "\u{feff}s3cret\r\n");
    let address = server.address();
    let from_variable = Running::start(
        home.command(&format!("purge --all --user ops --upstream {address}"))
            .env("SLACKTIDE_PASSWORD", "s3cret"),
    );
    let outcomes = [
        from_variable.finish().exits(0),
        home.run(&format!("purge --all --upstream redis://ops:s3cret@{address}"))
            .exits(0)
            .says("To do it"),
        home.run(&format!("purge --all --upstream {address} --user ops --password-file password"))
            .exits(0),
        home.run(&format!("purge --all --upstream redis://ops:s3cret2@{address}"))
            .exits(1)
            .says("wrong password for user ops"),
        home.run(&format!(
            "serve --listen 127.0.0.1:0 --admin 127.0.0.1:0 --upstream redis://x:s3cret@{address}"
        ))
        .exits(1)
        .says("wrong password"),
        home.run(&format!("purge --all --upstream {address}")).exits(1).says("needs a password"),
        home.run("purge --all --upstream http://ops:s3cret@host").exits(2).says("scheme"),
        home.run("jobs --json").exits(0),
    ];
    assert!(
        outcomes
            .iter()
            .all(|outcome| !format!("{}{}", outcome.stdout, outcome.stderr).contains("s3cret"))
    );
}

fn scans(server: &Server) -> u64 {
    let stats = server.info("commandstats");
    stats
        .text("cmdstat_scan")
        .and_then(|text| text.split(['=', ',']).nth(1)?.parse().ok())
        .unwrap_or(0)
}

#[test]
fn scan_on_replica_walks_the_replica_and_checks_on_the_primary() {
    let stack = Stack::filled(30_000);
    stack.server.run("EXPIRE dead:1 9999");
    stack.job("purge --prefix dead: --no-ttl --scan-on replica --execute --detach");
    stack.await_hold(1, "no replica to scan");
    let replica = replica_of(&stack.server, "");
    assert_eq!(stack.job("watch 1")["changed"], 29_999);
    assert!(scans(&stack.server) == 0 && scans(&replica) > 0);
}

#[test]
fn a_stale_or_resyncing_replica_never_gives_a_false_done() {
    let stack = Stack::filled(0);
    let replica = replica_of(&stack.server, "");
    // A paused replica answers, but applies nothing.
    replica.run("CLIENT PAUSE 60000 WRITE");
    stack.server.fill("dead:", 12_000).unwrap();
    stack.job("purge --prefix dead: --scan-on replica --execute --max-rate 6000 --detach");
    stack.await_hold(1, "replica_lag");
    replica.run("CLIENT UNPAUSE");
    stack.await_changes(1, 1);
    replica.run("REPLICAOF NO ONE");
    replica.run("FLUSHALL");
    stack.await_hold(1, "replica");
    replica.run(&format!("REPLICAOF 127.0.0.1 {}", stack.server.port));
    stack.job("watch 1");
    await_in_sync(&stack.server, &replica);
    assert_eq!(stack.server.size(), 100);
}

#[test]
fn two_sidecars_on_one_server_both_finish() {
    let (stack, other) = (Stack::filled(60_000), Home::new());
    stack.server.fill("also:", 60_000).unwrap();
    let _second: Sidecar = other.serve(&format!("--upstream {}", stack.server.address()));
    let purges = [
        stack.spawn("purge --prefix dead: --execute"),
        other.spawn("purge --prefix also: --execute"),
    ];
    purges.into_iter().for_each(|purge| drop(purge.finish().exits(0).says("60,000 of")));
    stack.sidecar.process.signal(Signal::TERM).unwrap();
    assert_eq!(stack.server.size(), 100);
}
