//! What the config forbids binds every job, however it came to run.

use rustix::process::Signal;
use slacktide::demo::{Server, Sidecar};

use crate::support::{Ask, Home, eventually, server};

const PROTECTED: &str = "protect = ['dead:*']";

fn serve(home: &Home, server: &Server, config: &str) -> Sidecar {
    home.write("config.toml", config);
    home.serve(&format!("--config config.toml --log-format json --upstream {}", server.address()))
}

fn reload(home: &Home, sidecar: &Sidecar, config: &str) {
    let before = sidecar.log().matches("reloaded").count();
    home.write("config.toml", config);
    sidecar.process.signal(Signal::HUP).unwrap();
    eventually("the reload", || sidecar.log().matches("reloaded").count() > before);
}

fn filled() -> (Server, Home) {
    let server = server("");
    server.fill("dead:", 30_000).unwrap();
    (server, Home::new())
}

#[test]
fn a_batch_that_was_in_flight_at_a_kill_does_not_pass_a_new_pattern() {
    let (server, home) = filled();
    let mut sidecar = serve(&home, &server, "");
    server.run("CLIENT PAUSE 60000 WRITE");
    home.job("purge --prefix dead: --execute --log log --detach");
    home.await_hold(1, "no_answer");
    sidecar.process.kill();
    eventually("its connections to go", || server.info("clients").is("connected_clients", "1"));
    server.run("CLIENT UNPAUSE");
    let _sidecar = serve(&home, &server, PROTECTED);
    let report = home.job("watch 1");
    assert!(report["changed"] == 0 && report["unconfirmed"].as_u64() > Some(0), "{report}");
    assert_eq!(server.size(), 30_000);
}

#[test]
fn a_job_with_no_sidecar_is_bound_while_the_sidecar_is_down() {
    let (server, home) = filled();
    drop(serve(&home, &server, PROTECTED));
    let purge = format!("purge --all --execute --upstream {}", server.address());
    assert_eq!(home.job(&purge)["protected"], 30_000);
    home.write("state/protect.json", "{");
    home.run(&purge).exits(1).says("protect.json");
    assert_eq!(server.size(), 30_000);
}

#[test]
fn a_reload_binds_running_jobs_in_the_sidecar_and_outside_it() {
    let (server, home) = filled();
    let sidecar = serve(&home, &server, "");
    let purge = "purge --prefix dead: --execute --max-rate 20 --detach";
    home.job(purge);
    home.job(&format!("{purge} --upstream {}", server.address()));
    home.await_changes(1, 1);
    home.await_changes(2, 1);
    reload(&home, &sidecar, PROTECTED);
    for id in [1, 2] {
        assert!(home.job(&format!("watch {id}"))["protected"].as_u64() > Some(25_000));
    }
}

#[test]
fn a_policys_job_pauses_when_the_policy_no_longer_asks_for_it() {
    let policy = |execute: bool, prefix: &str, rate: u32| {
        format!(
            "[policy.p]\nevery = '1s'\njob.task = 'purge'\njob.select.prefix = ['{prefix}']\n\
             job.limits.max_rate = {rate}\njob.execute = {execute}"
        )
    };
    let (server, home) = filled();
    let mut sidecar = serve(&home, &server, &policy(true, "dead:", 20));
    home.await_changes(1, 1);
    reload(&home, &sidecar, &policy(true, "dead:", 30));
    home.await_changes(1, home.report(1)["changed"].as_u64().unwrap() + 5);
    for (config, why) in [
        (policy(false, "dead:", 20), "is now a dry run"),
        (policy(true, "dead:1", 20), "has been changed"),
    ] {
        reload(&home, &sidecar, &config);
        home.run("watch 1").exits(1).says("paused").says(&format!("the policy p {why}"));
        home.job("resume 1 --detach");
    }
    sidecar.process.kill();
    eventually("its connections to go", || server.info("clients").is("connected_clients", "1"));
    let left = server.size();
    let _sidecar = serve(&home, &server, "");
    home.run("watch 1").exits(1).says("the policy p has been removed");
    assert!(home.job("cancel 1")["paused_because"].is_null());
    assert_eq!(server.size(), left);
}

#[test]
fn each_change_of_a_jobs_state_is_a_log_event() {
    let (server, home) = filled();
    let mut sidecar = serve(&home, &server, "");
    let purge = "purge --prefix dead: --execute --max-rate 20 --detach";
    for words in
        [purge, "pause 1", "resume 1 --detach", "pause 1", "cancel 1", "purge --prefix x", purge]
    {
        home.job(words);
    }
    sidecar.process.signal(Signal::TERM).unwrap();
    sidecar.process.await_exit().unwrap();
    let event = |line: &str| {
        let event: serde_json::Value = serde_json::from_str(line).unwrap();
        Some(format!("{} {}", event["job"], event["state"].as_str()?))
    };
    let events: Vec<String> = sidecar.log().lines().filter_map(event).collect();
    assert_eq!(
        events.join(", "),
        "1 running, 1 paused, 1 running, 1 paused, 1 cancelled, 2 running, 2 done, 3 running, 3 suspended"
    );
}

#[test]
fn protect_that_could_not_be_stored_is_stored_as_soon_as_it_can_be() {
    let (server, home) = filled();
    let stored = home.state_dir().join("protect.json");
    std::fs::create_dir_all(&stored).unwrap();
    let sidecar = serve(&home, &server, "protect = ['dead:*']");
    eventually("a warning", || sidecar.log().contains("can be written"));
    std::fs::remove_dir(&stored).unwrap();
    eventually("the file", || stored.is_file());
    let purge = format!("purge --prefix dead: --execute --upstream {}", server.address());
    assert_eq!(home.job(&purge)["changed"], 0);
}
