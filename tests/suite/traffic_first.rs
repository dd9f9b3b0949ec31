//! No job and no admin connection can take from clients what they need.

use std::net::TcpStream;

use slacktide::demo::Sidecar;

use crate::admin::http;
use crate::support::{Ask, Home, Raw, Stack, eventually, server, try_call};

fn limited(limit: &str) -> Stack {
    let (server, home) = (server(""), Home::new());
    let mut command = home.limited(limit, &format!("serve --upstream {}", server.address()));
    Stack { sidecar: Sidecar::start(&mut command, &home.state_dir()).unwrap(), server, home }
}

/// The most memory that the sidecar has had, in MB.
fn peak_memory(stack: &Stack) -> u64 {
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", stack.sidecar.presence.pid)).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() / 1000
}

#[test]
fn a_file_size_limit_fails_the_job_and_not_the_proxy() {
    let stack = limited("-f 300");
    stack.server.fill("dead:", 60_000).unwrap();
    let mut app = stack.client();
    stack.run("purge --all --execute --backup saved").exits(1).says("cannot write");
    assert_eq!(try_call(&mut app, "INCR n"), Ok(1));
}

#[test]
fn a_sidecar_holds_one_large_value_at_a_time_and_leaves_giants_to_a_command() {
    let stack = Stack::filled(5000);
    let mut connection = stack.server.connect().unwrap();
    let mut value = vec![0; 8_000_000];
    fastrand::Rng::with_seed(1).fill(&mut value);
    for number in 0..40 {
        redis::cmd("SET")
            .arg(format!("dead:large:{number}"))
            .arg(&value)
            .exec(&mut connection)
            .unwrap();
    }
    stack.server.run("SETRANGE dead:giant 40000000 x");
    let purge = "purge --prefix dead: --execute --backup-max-size 100MB --json --backup";
    let report =
        stack.run(&format!("{purge} first")).exits(1).says("run this job with --upstream").json();
    assert!(report["changed"] == 5040 && report["refused"] == 1, "{report}");
    assert_eq!(stack.job("restore first --execute")["changed"], 5040);
    assert!(peak_memory(&stack) < 120, "{} MB", peak_memory(&stack));

    // Its DUMP must be large too.
    redis::cmd("SET").arg("dead:giant").arg(value.repeat(5)).exec(&mut connection).unwrap();
    let upstream = format!("--upstream {}", stack.server.address());
    stack.job(&format!(
        "purge --prefix dead:giant --execute --backup-max-size 100MB --backup second {upstream}"
    ));
    stack.run("restore second --execute").exits(1).says("run this job with --upstream");
    assert_eq!(stack.job(&format!("restore second --execute {upstream}"))["changed"], 1);
}

#[test]
fn a_job_that_was_running_at_two_crashes_waits_for_an_operator() {
    let mut stack = Stack::filled(20_000);
    stack.job("purge --prefix dead: --execute --max-rate 200 --detach");
    let await_run =
        |stack: &Stack| eventually("the job to run", || stack.job("status")["jobs"][0]["id"] == 1);
    stack.restart_sidecar();
    await_run(&stack);
    for _ in 0..2 {
        crate::takeover::take_over(
            &stack.home,
            &mut stack.sidecar,
            &format!("--upstream {}", stack.server.address()),
        );
        await_run(&stack);
    }
    stack.restart_sidecar();
    let report = stack.await_job(1, "a pause", |job| job["state"] == "paused");
    assert!(report["paused_because"].as_str().unwrap().contains("died twice"));
    stack.job("resume 1 --detach");
    stack.restart_sidecar();
    await_run(&stack);
}

#[test]
fn idle_admin_connections_keep_out_neither_clients_nor_operators_and_are_closed() {
    let stack = limited("-n 128");
    let admin = stack.sidecar.presence.admin.to_string();
    let mut idle: Vec<TcpStream> = (0..300).map(|_| TcpStream::connect(&admin).unwrap()).collect();
    assert!(http(&stack, "GET /healthz", "", "").starts_with("HTTP/1.1 200"));
    assert_eq!(try_call(&mut stack.client(), "INCR n"), Ok(1));
    assert!(!Raw(idle.pop().unwrap()).rest().contains("200"));
}

#[test]
fn jobs_leave_clients_half_of_the_free_connections_and_all_finish() {
    let stack = Stack::over(server("maxclients 60"), "");
    let mut apps: Vec<_> = (0..16).map(|_| stack.client()).collect();
    for id in 1..=16 {
        stack.server.fill(&format!("dead{id}:"), 2000).unwrap();
    }
    for id in 1..=16 {
        stack.job(&format!("purge --prefix dead{id}: --execute --max-rate 1500 --detach"));
    }
    stack.await_hold(16, "connections");
    eventually("all jobs to end", || {
        let list: String = try_call(&mut apps[0], "CLIENT LIST").unwrap();
        assert!(list.matches("slacktide-job").count() <= 22, "{list}");
        try_call(&mut apps[0], "DBSIZE") == Ok(0)
    });
    assert!(stack.server.info("stats").is("rejected_connections", "0"));
}

#[test]
fn jobs_give_their_connections_back_as_clients_arrive() {
    let stack = Stack::over(server("maxclients 60"), "");
    let mut admin = stack.server.connect().unwrap();
    for id in 1..=8 {
        stack.server.fill(&format!("dead{id}:"), 3000).unwrap();
    }
    for id in 1..=8 {
        stack.job(&format!("purge --prefix dead{id}: --execute --max-rate 100 --detach"));
    }
    stack.await_changes(1, 1);
    let mut apps = Vec::new();
    while apps.len() < 54 {
        eventually("room for a client", || {
            let mut app = Raw::to(&stack.proxy());
            let is_in = app.send("PING\n").until("\r\n") == "+PONG\r\n";
            apps.extend(is_in.then_some(app));
            is_in
        });
    }
    stack.await_hold(1, "connections");
    drop(apps);
    let left: u64 = try_call(&mut admin, "DBSIZE").unwrap();
    eventually("the jobs to go on", || try_call::<u64>(&mut admin, "DBSIZE").unwrap() < left - 100);
}
