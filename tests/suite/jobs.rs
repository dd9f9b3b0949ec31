//! Pausing, resuming and surviving.

use rustix::process::Signal;

use crate::support::{Ask, Home, Running, Stack, eventually, server, try_call};

const SLOW: &str = "purge --prefix dead: --execute --max-rate 2000";

#[test]
fn ctrl_c_pauses_and_a_paused_job_stays_paused() {
    let mut stack = Stack::filled(6000);
    let purge = stack.spawn(SLOW);
    stack.await_changes(1, 1);
    purge.process.signal(Signal::INT).unwrap();
    purge.finish().exits(1).says("paused").says("slacktide resume 1");
    let left = stack.server.size();
    assert_eq!(stack.report(1)["changed"], 6100 - left);
    stack.restart_sidecar();
    stack.job("purge --prefix nothing");
    assert!(stack.report(1)["state"] == "paused" && stack.server.size() == left);
    assert_eq!(stack.job("resume 1")["changed"], 6000);
    stack.run("resume 1").exits(1).says("is done");
}

#[test]
fn a_dropped_terminal_leaves_the_sidecars_job_running() {
    let stack = Stack::filled(3000);
    let purge = stack.spawn(SLOW);
    stack.await_changes(1, 1);
    purge.process.signal(Signal::HUP).unwrap();
    assert_eq!(stack.job("watch 1")["changed"], 3000);
}

#[test]
fn cancel_is_final() {
    let stack = Stack::filled(50_000);
    assert_eq!(stack.run(&format!("{SLOW} --detach")).exits(0).stdout, "1\n");
    stack.await_changes(1, 1);
    assert_eq!(stack.job("cancel 1")["changed"], 50_100 - stack.server.size());
    stack.run("resume 1").exits(1).says("cancelled");
    stack.run("watch 1").exits(1).says("cancelled");
    stack.run("pause 7").exits(1).says("no job 7");
    stack.run("jobs").exits(0).says("purge --prefix dead:");
}

#[test]
fn after_a_kill_the_sidecar_goes_on_from_its_checkpoint() {
    let mut stack = Stack::filled(30_000);
    stack.job("expire --prefix dead: --ttl 1d --execute --max-rate 8000 --detach");
    stack.await_changes(1, 20_000);
    stack.sidecar.process.kill();
    assert_eq!(stack.report(1)["state"], "interrupted");
    // A walk from the start would give all of these a TTL again.
    stack.server.for_each(30_000, "redis.call('PERSIST', 'dead:' .. i)");
    stack.restart_sidecar();
    stack.job("watch 1");
    let with_ttl: u64 =
        stack.server.info("keyspace").numbered("db").next().unwrap().1.number("expires").unwrap();
    assert!((1..25_000).contains(&with_ttl), "{with_ttl}");
}

#[test]
fn a_killed_upstream_job_resumes_but_only_on_its_own_server() {
    let (server, other, home) = (server("requirepass s3cret"), server(""), Home::new());
    let url = format!("redis://:s3cret@{}/2", server.address());
    let mut connection = crate::support::connect(&url);
    try_call::<()>(
        &mut connection,
        "EVAL \"for i = 1, 5000 do redis.call('SET', 'dead:' .. i, 1) end\" 0",
    )
    .unwrap();
    other.fill("dead:", 10).unwrap();
    let mut purge = home.spawn(&format!("{SLOW} --upstream {url}"));
    home.await_changes(1, 1);
    home.run("resume 1 --upstream localhost:1").exits(1).says("running in another process");
    purge.process.kill();
    assert!(
        !std::fs::read_to_string(home.path("state/jobs/1/state.json")).unwrap().contains("s3cret")
    );
    home.run(&format!("resume 1 --upstream {}", other.address()))
        .exits(1)
        .says("cannot go on against");
    home.run(&format!("resume 1 --upstream {}", url.replace("/2", "/3")))
        .exits(1)
        .says("cannot go on against");
    home.run("resume 1").exits(1).says("needs a password");
    Running::start(home.command("resume 1").env("SLACKTIDE_PASSWORD", "s3cret")).finish().exits(0);
    assert_eq!((try_call(&mut connection, "DBSIZE"), other.size()), (Ok(0), 10));
}

#[test]
fn a_sidecar_on_another_upstream_leaves_the_job_alone() {
    let (mut stack, other) = (Stack::filled(50_000), server(""));
    other.fill("dead:", 10).unwrap();
    stack.job(&format!("{SLOW} --detach"));
    stack.sidecar.process.kill();
    let sidecar = stack.serve(&format!("--upstream {}", other.address()));
    eventually("a warning", || sidecar.log().contains("job 1 is not resumed"));
    assert_eq!(other.size(), 10);
}

#[test]
fn a_detached_upstream_job_can_be_paused_from_elsewhere() {
    let (server, home) = (server(""), Home::new());
    server.fill("dead:", 5000).unwrap();
    home.job(&format!("{SLOW} --detach --upstream {}", server.address()));
    home.await_changes(1, 1);
    assert_eq!(home.job("pause 1")["changed"], 5000 - server.size());
    assert_eq!(home.job("resume 1")["changed"], 5000);
}

#[test]
fn limit_holds_through_kills() {
    let mut stack = Stack::filled(30_000);
    stack.job("purge --prefix dead: --execute --limit 12000 --max-rate 6000 --detach");
    for left in [29_000, 27_000, 25_000] {
        eventually("deletes", || stack.server.size() < left);
        stack.restart_sidecar();
        stack.keep_going(1);
    }
    stack.job("watch 1");
    assert!((9000..=12_000).contains(&(30_100 - stack.server.size())), "{}", stack.server.size());
}

#[test]
fn damaged_or_newer_state_stops_that_job_and_not_the_proxy() {
    let mut stack = Stack::filled(50_000);
    (0..3).for_each(|_| drop(stack.job("purge --prefix dead: --execute --max-rate 10 --detach")));
    stack.sidecar.process.kill();
    for (id, from, to) in
        [(1, "dead:", "live:"), (2, "\"version\":2", "\"version\":99"), (3, "}", "")]
    {
        let file = format!("state/jobs/{id}/state.json");
        stack.write(&file, std::fs::read_to_string(stack.path(&file)).unwrap().replace(from, to));
    }
    stack.restart_sidecar();
    stack
        .run("jobs")
        .exits(0)
        .says("checksum is wrong")
        .says("format version 99")
        .says("it is damaged");
    stack.run("resume 1").exits(1).says("damaged");
    assert_eq!(try_call(&mut stack.client(), "EXISTS live:1"), Ok(1));
}

#[test]
fn a_full_disk_fails_the_job_and_not_the_proxy() {
    let (server, home) = (server(""), Home::new());
    server.fill("dead:", 30_000).unwrap();
    // A limit on file size stands in for a full disk.
    let mut serve = home.limited("-f 100", &format!("serve --upstream {}", server.address()));
    let sidecar = slacktide::demo::Sidecar::start(&mut serve, &home.state_dir()).unwrap();
    home.run("purge --prefix dead: --execute --log log").exits(1).says("cannot write the log");
    assert!(server.size() > 0);
    assert_eq!(home.sorted_lines("log").len() as u64, 30_000 - server.size());
    crate::support::Raw::to(&sidecar.presence.listen.to_string()).send("PING\n").until("+PONG\r\n");
    drop(sidecar);
    let report = home.job("resume 1");
    assert!(report["changed"] == 30_000 && report["unconfirmed"] == 0, "{report}");
    assert_eq!((server.size(), home.sorted_lines("log").len()), (0, 30_000));
}

#[test]
fn state_that_cannot_be_saved_fails_the_job() {
    let stack = Stack::filled(50_000);
    stack.job(&format!("{SLOW} --detach"));
    eventually("the draft's name to be free", || {
        std::fs::create_dir(stack.path("state/jobs/1/state.new")).is_ok()
    });
    stack.run("watch 1").exits(1).says("cannot save the job's state");
    std::fs::remove_dir(stack.path("state/jobs/1/state.new")).unwrap();
    assert_eq!(stack.job("resume 1 --detach")["state"], "running");
}

#[test]
fn history_is_bounded_and_keeps_unfinished_work() {
    let stack = Stack::filled(500);
    stack.job("purge --prefix dead: --execute --max-rate 1 --detach");
    stack.job("pause 1");
    stack.job("purge --prefix dead: --execute --max-rate 1 --detach");
    stack.await_changes(2, 1);
    stack.server.run("ACL SETUSER default -unlink");
    stack.run("watch 2").exits(1);
    stack.server.run("ACL SETUSER default +unlink");
    (0..110).for_each(|_| drop(stack.job("purge --prefix nothing --execute")));
    assert!(stack.job("jobs").as_array().unwrap().len() <= 103);
    assert_eq!(stack.report(2)["state"], "failed");
    assert_eq!(stack.report(1)["state"], "paused");
}

#[test]
fn a_second_sidecar_cannot_share_the_state() {
    let stack = Stack::new();
    stack
        .run(&format!("serve --upstream {}", stack.server.address()))
        .exits(1)
        .says("another sidecar");
}
