//! All that was asked for, whatever the server does meanwhile.

use crate::support::{Ask, Home, Stack, connect, eventually, server, try_call};

const PACED: &str = "purge --prefix dead: --execute --max-rate 10000 --detach";

#[test]
fn cut_connections_are_made_again_with_the_same_login_and_db() {
    let (server, home) = (server("requirepass pw"), Home::new());
    let url = |db| format!("redis://:pw@{}/{db}", server.address());
    let mut connections = [0, 5].map(|db| connect(&url(db)));
    for connection in &mut connections {
        try_call::<()>(
            connection,
            "EVAL \"for i = 1, 20000 do redis.call('SET', 'dead:' .. i, 1) end\" 0",
        )
        .unwrap();
    }
    let [_, mut fifth] = connections;
    let purge = home.spawn(&format!(
        "purge --prefix dead: --execute --max-rate 10000 --json --upstream {}",
        url(5)
    ));
    for left in [18_000, 14_000, 10_000] {
        eventually("deletes", || try_call::<u64>(&mut fifth, "DBSIZE").unwrap() < left);
        try_call::<u64>(&mut fifth, "CLIENT KILL TYPE normal").unwrap();
    }
    let report = purge.finish().exits(0).json();
    assert_eq!(
        report["changed"].as_u64().unwrap() + report["unconfirmed"].as_u64().unwrap(),
        20_000
    );
    assert_eq!(
        (try_call(&mut fifth, "DBSIZE"), try_call(&mut connect(&url(0)), "DBSIZE")),
        (Ok(0), Ok(20_000))
    );
}

#[test]
fn a_restarted_server_is_waited_for_and_walked_again() {
    let mut stack = Stack::over(server("key-load-delay 100\nrdbcompression no"), "");
    // A loading server answers once for each 2 MB that it reads.
    stack.server.for_each(20_000, "redis.call('SET', 'dead:' .. i, string.rep('x', 2000))");
    stack.server.fill("live:", 100).unwrap();
    stack.server.run("SAVE");
    stack.job(PACED);
    stack.await_changes(1, 5000);
    stack.server.process.kill();
    stack.await_hold(1, "unreachable");
    std::thread::scope(|scope| {
        scope.spawn(|| stack.server.restart().unwrap());
        stack.home.await_hold(1, "LOADING");
    });
    stack.job("watch 1");
    assert_eq!(stack.server.size(), 100);
}

/// Puts the server into a state, sees the job name it, and sees the job finish once it has passed.
fn waits_out(reason: &str, variants: &[&str], begin: &[&str], end: &[&str]) {
    for conditions in variants {
        let stack = Stack::filled(12_000);
        stack.job(&format!("{PACED} {conditions}"));
        stack.await_changes(1, 1);
        begin.iter().for_each(|command| stack.server.run(command));
        stack.await_hold(1, reason);
        end.iter().for_each(|command| stack.server.run(command));
        assert_eq!(stack.job("watch 1")["changed"], 12_000);
        assert_eq!(stack.server.size(), 100);
    }
}

#[test]
fn noreplicas_is_waited_out() {
    // Redis 6.2 does not refuse a script's writes for this.
    waits_out(
        "NOREPLICAS",
        &[""],
        &["CONFIG SET min-replicas-to-write 1"],
        &["CONFIG SET min-replicas-to-write 0"],
    );
}

#[test]
fn readonly_is_waited_out() {
    // A primary that never completes a sync, so the data stays.
    let primary = server("requirepass never-given");
    waits_out(
        "READONLY",
        &["", "--no-ttl"],
        &[&format!("REPLICAOF 127.0.0.1 {}", primary.port)],
        &["REPLICAOF NO ONE"],
    );
}

#[test]
fn client_pause_is_waited_out() {
    waits_out("no_answer", &["", "--no-ttl"], &["CLIENT PAUSE 60000 WRITE"], &["CLIENT UNPAUSE"]);
}

#[test]
fn a_pause_longer_than_the_reply_timeout_costs_none_of_the_limit() {
    let stack = Stack::filled(1000);
    stack.server.run("CLIENT PAUSE 7000 WRITE");
    let report = stack.job("purge --prefix dead: --execute --limit 5 --log log");
    assert!(report["changed"] == 5 && report["unconfirmed"] == 0, "{report}");
    assert_eq!((stack.server.size(), stack.sorted_lines("log").len()), (1095, 5));
}

#[test]
fn misconf_is_waited_out() {
    let stack = Stack::filled(500);
    std::fs::create_dir(stack.server.folder().join("dump.rdb")).unwrap();
    stack.server.run("CONFIG SET save '9999 1'");
    stack.server.run("BGSAVE");
    eventually("the save to fail", || {
        stack.server.info("persistence").is("rdb_last_bgsave_status", "err")
    });
    stack.job(&format!("{PACED} --no-ttl"));
    stack.await_hold(1, "MISCONF");
    stack.server.run("CONFIG SET save ''");
    assert_eq!(stack.job("watch 1")["changed"], 500);
}

#[test]
fn a_busy_script_is_waited_out() {
    let stack = Stack::over(server("lua-time-limit 10"), "");
    stack.server.fill("dead:", 15_000).unwrap();
    let mut killer = stack.server.connect().unwrap();
    stack.job(PACED);
    stack.await_changes(1, 1);
    let mut stuck = crate::support::Raw::to(&stack.server.address());
    stuck.send("EVAL \"while true do end\" 0\n");
    stack.await_hold(1, "BUSY");
    try_call::<()>(&mut killer, "SCRIPT KILL").unwrap();
    assert_eq!(stack.job("watch 1")["changed"], 15_000);
}

#[test]
fn a_flushed_script_is_loaded_again() {
    let stack = Stack::filled(8000);
    stack.job(&format!("{PACED} --no-ttl"));
    eventually("the purge", || {
        stack.server.run("SCRIPT FLUSH");
        stack.server.size() == 100
    });
    assert_eq!(stack.job("watch 1")["changed"], 8000);
}

#[test]
fn each_spell_as_a_replica_of_the_same_server_starts_the_walk_again() {
    let (stack, other) = (Stack::new(), server(""));
    other.fill("dead:", 2000).unwrap();
    let copy_other = || {
        stack.server.run(&format!("REPLICAOF 127.0.0.1 {}", other.port));
        eventually("the sync", || stack.server.info("replication").is("master_link_status", "up"));
        stack.server.run("REPLICAOF NO ONE");
    };
    copy_other();
    stack.job("purge --prefix dead: --execute --max-rate 1000 --detach");
    stack.await_changes(1, 700);
    stack.job("pause 1");
    copy_other();
    stack.job("resume 1");
    assert_eq!(stack.server.size(), 0);
}
