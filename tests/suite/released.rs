//! What an earlier release has stored opens whole. tests/released/README.md describes the files.

use std::process::Command;

use serde_json::Value;
use slacktide::demo::Server;

use crate::support::{Ask, Home, server};

/// A copy of the files, and a server that holds what theirs held.
fn released() -> (Home, Server) {
    let home = Home::new();
    let server = server("");
    let files = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/0.1/.");
    assert!(Command::new("cp").args(["-r", files]).arg(home.path("")).status().unwrap().success());
    for id in 1..=6 {
        let file = format!("state/jobs/{id}/state.json");
        let text = std::fs::read_to_string(home.path(&file)).unwrap();
        let (_, job) = text.split_once("\"job\":").unwrap();
        let job = job[..job.len() - 1]
            .replace("/tmp/released/", &home.path("").to_string_lossy())
            .replace("127.0.0.1:16399", &server.address());
        let checksum = crc32fast::hash(job.as_bytes());
        home.write(&file, format!(r#"{{"version":1,"crc32":{checksum},"job":{job}}}"#));
    }
    let mut connection = server.connect().unwrap();
    for key in home.sorted_lines("keys-on-server") {
        let value = format!("value:{}", key.split_once(':').unwrap().1);
        redis::cmd("SET").arg(key).arg(value).exec(&mut connection).unwrap();
    }
    (home, server)
}

fn count(server: &Server, prefix: &str) -> usize {
    server.call::<Vec<Vec<u8>>>(&format!("KEYS {prefix}*")).len()
}

fn restore(home: &Home, server: &Server, words: &str) -> Value {
    home.job(&format!("restore {words} --execute --upstream {}", server.address()))
}

#[test]
fn every_job_is_listed_as_it_was_left() {
    let (home, _server) = released();
    let jobs = home.job("jobs");
    let states: Vec<&Value> = jobs.as_array().unwrap().iter().map(|job| &job["state"]).collect();
    assert_eq!(states, ["done", "paused", "interrupted", "paused", "done", "interrupted"]);
    assert!(jobs[0]["changed"] == 603 && jobs[4]["prefixes"].is_array(), "{jobs}");
}

#[test]
fn a_whole_backup_gives_back_every_key() {
    let (home, server) = released();
    server.run("FLUSHALL");
    let report = restore(&home, &server, "whole.backup");
    assert!(report["changed"] == 603 && report["in_doubt"] == 0, "{report}");
    assert_eq!(server.call::<String>("GET whole:599"), "value:599");
    assert_eq!(server.call::<Vec<String>>("LRANGE whole:list 0 -1"), ["a", "b"]);
    assert!(server.info("keyspace").db(0).unwrap().is("expires", "1"));
}

#[test]
fn a_paused_or_killed_purge_goes_on_in_the_same_files() {
    let (home, server) = released();
    assert_eq!(home.job("resume 2")["changed"], 200);
    assert_eq!(home.sorted_lines("paused.log").len(), 200);
    home.job("resume 6");
    for prefix in ["paused", "crashed"] {
        assert_eq!(count(&server, prefix), 0);
        assert_eq!(restore(&home, &server, &format!("{prefix}.backup"))["changed"], 200);
    }
}

#[test]
fn a_killed_list_keeps_its_limit_and_its_log() {
    let (home, server) = released();
    assert_eq!(home.job("resume 3")["limit_reached"], true);
    assert!((50..100).contains(&count(&server, "killed:")));
    let logged = home.sorted_lines("killed.log");
    for key in (0..200).map(|number| format!("killed:{number}")) {
        assert!(logged.contains(&key) || server.call(&format!("EXISTS {key}")), "{key}");
    }
}

#[test]
fn a_paused_restore_goes_on() {
    let (home, server) = released();
    home.job("resume 4");
    assert_eq!(count(&server, "whole:[0-9]"), 600);
}

#[test]
fn what_a_killed_purge_may_not_have_deleted_replaces_no_live_key() {
    let (home, server) = released();
    let live: Vec<String> = server.call("KEYS crashed:*");
    live.iter().for_each(|key| server.run(&format!("SET {key} new")));
    let report = restore(&home, &server, "crashed.backup --replace");
    assert!(report["in_doubt"].as_u64() > Some(0), "{report}");
    assert_eq!(count(&server, "crashed:"), 200);
    assert!(live.iter().all(|key| server.call::<String>(&format!("GET {key}")) == "new"));
}
