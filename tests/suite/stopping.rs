//! A job stops whatever its server or its files do. The simulation checks how soon.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rustix::process::Signal;
use slacktide::demo::Process;

use crate::support::{Ask, Home, Stack, eventually, server};

const SLOW: &str = "purge --prefix dead: --execute --max-rate 500";

#[test]
fn jobs_on_a_frozen_server_pause_cancel_and_are_suspended() {
    let mut stack = Stack::filled(50_000);
    for id in 1..=3 {
        stack.job(&format!("{SLOW} --detach --log log{id}"));
        stack.await_changes(id, 1);
    }
    stack.server.process.signal(Signal::STOP).unwrap();
    stack.await_hold(1, "no_answer");
    assert_eq!(stack.job("pause 1")["state"], "paused");
    assert_eq!(stack.job("cancel 2")["state"], "cancelled");
    stack.sidecar.process.signal(Signal::TERM).unwrap();
    assert!(stack.sidecar.process.await_exit().unwrap().success());
    assert!(stack.sidecar.log().contains("job 3 is suspended"));
    stack.server.process.signal(Signal::CONT).unwrap();
    eventually("its connections to go", || {
        stack.server.info("clients").is("connected_clients", "1")
    });
    let mut named = stack.server.keys();
    named.extend((1..=3).flat_map(|id| stack.sorted_lines(&format!("log{id}"))));
    named.sort();
    named.dedup();
    assert_eq!(named.len(), 50_100);
}

#[test]
fn a_batch_that_the_server_holds_back_does_not_run_after_the_pause() {
    let stack = Stack::filled(1000);
    stack.server.run("CLIENT PAUSE 60000 WRITE");
    stack.job(&format!("{SLOW} --detach"));
    stack.await_hold(1, "no_answer");
    stack.job("pause 1");
    eventually("its connections to go", || {
        !stack.server.call::<String>("CLIENT LIST").contains("slacktide-job")
    });
    stack.server.run("CLIENT UNPAUSE");
    assert_eq!(stack.server.size(), 1100);
    let report = stack.job("resume 1");
    assert!(report["changed"] == 1000 && report["unconfirmed"] == 0, "{report}");
}

#[test]
fn a_command_that_waits_for_a_frozen_server_ends_on_a_signal() {
    let home = Home::new();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let purge = home.spawn(&format!("{SLOW} --upstream {}", silent.local_addr().unwrap()));
    let _connection = silent.accept().unwrap();
    purge.process.signal(Signal::TERM).unwrap();
    purge.finish().exits(1).says("stopped before the job had started");
}

#[test]
fn a_log_that_nobody_reads_holds_the_job_and_lets_it_pause() {
    let stack = Stack::filled(50_000);
    assert!(Command::new("mkfifo").arg(stack.path("pipe")).status().unwrap().success());
    stack.job("purge --prefix dead: --execute --log pipe --detach");
    stack.await_hold(1, "log_behind");
    let report = stack.job("pause 1");
    assert!(report["state"] == "paused" && report["unlogged"].as_u64() > Some(0), "{report}");
    assert_eq!(report["changed"], 50_100 - stack.server.size());
}

#[test]
fn a_pipe_gets_every_line_although_its_reader_comes_late() {
    let stack = Stack::filled(1000);
    assert!(Command::new("mkfifo").arg(stack.path("pipe")).status().unwrap().success());
    stack.job("purge --prefix dead: --execute --log pipe --detach");
    stack.await_hold(1, "log_behind");
    assert_eq!(stack.sorted_lines("pipe").len(), 1000);
    stack.job("watch 1");
}

#[test]
fn a_config_file_that_hangs_keeps_no_signal_waiting() {
    let (server, home) = (server(""), Home::new());
    home.write("config.toml", "");
    let mut sidecar = home.serve(&format!("--upstream {} --config config.toml", server.address()));
    let config = home.path("config.toml");
    std::fs::remove_file(&config).unwrap();
    assert!(Command::new("mkfifo").arg(&config).status().unwrap().success());
    sidecar.process.signal(Signal::HUP).unwrap();
    // This returns once the sidecar has begun to read.
    let _writer = File::options().write(true).open(config).unwrap();
    sidecar.process.signal(Signal::TERM).unwrap();
    assert!(sidecar.process.await_exit().unwrap().success());
}

/// Starts a command whose stdout and stderr take nothing, for as long as the socket is kept.
fn with_stalled_output(home: &Home, words: &str) -> (Process, UnixStream) {
    let (mut output, unread) = UnixStream::pair().unwrap();
    output.set_nonblocking(true).unwrap();
    while output.write(&[0; 64]).is_ok() {}
    output.set_nonblocking(false).unwrap();
    let output = OwnedFd::from(output);
    let mut command = home.command(words);
    command.stdout(output.try_clone().unwrap()).stderr(output);
    (Process::spawn(&mut command).unwrap(), unread)
}

#[test]
fn output_that_nobody_reads_keeps_no_job_from_stopping() {
    let (server, home) = (server(""), Home::new());
    server.fill("dead:", 100_000).unwrap();
    let upstream = format!("--upstream {}", server.address());
    let (mut purge, _unread) = with_stalled_output(&home, &format!("{SLOW} {upstream}"));
    eventually("a change", || server.size() < 100_000);
    purge.signal(Signal::TERM).unwrap();
    assert_eq!(purge.await_exit().unwrap().code(), Some(1));
    assert_eq!(home.report(1)["state"], "paused");

    let serve = format!("serve {upstream} --listen 127.0.0.1:0 --admin 127.0.0.1:0");
    let (mut sidecar, _unread) = with_stalled_output(&home, &serve);
    eventually("the sidecar", || home.run("status").status == 0);
    home.job(&format!("{SLOW} --detach"));
    assert_eq!(home.job("pause 2")["state"], "paused");
    sidecar.signal(Signal::TERM).unwrap();
    assert!(sidecar.await_exit().unwrap().success());
}
