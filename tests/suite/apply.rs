//! `apply` does what a dry run has shown, and nothing else.

use crate::admin::{http, token};
use crate::support::{Ask, Home, Outcome, Running, Stack, connect, server, try_call};

/// The command under "To do it", less the program's name.
fn suggestion(dry_run: &Outcome) -> &str {
    dry_run.stdout.split_once("To do it:\n  slacktide ").unwrap().1.trim()
}

#[test]
fn it_keeps_db_0_where_the_url_names_another() {
    let (server, home) = (server(""), Home::new());
    let url = format!("redis://{}/3", server.address());
    server.fill("dead:", 5).unwrap();
    let mut db_3 = connect(&url);
    try_call::<()>(&mut db_3, "SET dead:1 v").unwrap();
    let dry_run = home.run(&format!("purge --prefix dead: --db 0 --upstream {url}")).exits(0);
    let report = home.job(suggestion(&dry_run));
    assert!(report["changed"] == 5 && report["applies"] == 1 && report["db"] == 0, "{report}");
    assert_eq!((server.size(), try_call::<u64>(&mut db_3, "DBSIZE").unwrap()), (0, 1));
}

#[test]
fn it_keeps_to_staging_beside_a_sidecar_and_a_variable_for_production() {
    let (production, staging) = (Stack::filled(5), server(""));
    staging.fill("dead:", 7).unwrap();
    let mut dry_run = production.command("purge --prefix dead:");
    let dry_run = Running::start(dry_run.env("SLACKTIDE_UPSTREAM", staging.address())).finish();
    production
        .run(&format!("apply 1 --upstream {}", production.server.address()))
        .exits(1)
        .says("cannot be applied to");
    let mut apply = production.command(suggestion(&dry_run));
    Running::start(apply.env("SLACKTIDE_UPSTREAM", production.server.address())).finish().exits(0);
    assert_eq!((production.server.size(), staging.size()), (105, 0));
}

#[test]
fn it_refuses_another_server_at_the_same_address() {
    let (mut server, home) = (server(""), Home::new());
    server.fill("dead:", 5).unwrap();
    home.job(&format!("purge --prefix dead: --upstream {}", server.address()));
    server.restart().unwrap();
    server.fill("dead:", 9).unwrap();
    home.run("apply 1").exits(1).says("is not the one that dry run 1 saw");
    assert_eq!(server.size(), 9);
}

#[test]
fn it_keeps_the_protection_of_a_config_that_is_no_longer_given() {
    let (server, home) = (server(""), Home::new());
    server.fill("dead:", 5).unwrap();
    home.write("guards.toml", "protect = ['dead:3']");
    home.job(&format!("purge --prefix dead: --config guards.toml --upstream {}", server.address()));
    home.job("apply 1");
    assert_eq!(server.keys(), ["dead:3"]);
}

#[test]
fn it_takes_the_list_as_it_was_and_writes_the_same_files() {
    let stack = Stack::filled(5);
    stack.write("list", "dead:0\ndead:1\n");
    stack.job("purge --keys-from list --log log --backup backup");
    assert!(!stack.path("backup").exists());
    stack.write("list", "live:0\n");
    assert_eq!(stack.job("apply 1")["changed"], 2);
    assert_eq!(stack.sorted_lines("log.applied"), ["dead:0", "dead:1"]);
    assert_eq!(stack.sorted_lines("log"), ["dead:0", "dead:1"]);
    stack.job("restore backup");
    assert_eq!((stack.job("apply 3")["changed"].as_u64(), stack.server.size()), (Some(2), 105));
}

#[test]
fn only_a_sound_dry_run_is_applied_and_only_once() {
    let stack = Stack::filled(5);
    stack.job("expire --prefix dead: --ttl 1d --limit 2");
    assert_eq!(stack.job("apply 1")["changed"], 2);
    stack.run("apply 1").exits(1).says("already been applied, as job 2");
    stack.run("apply 2").exits(1).says("no dry run");
    stack.job("sample");
    stack.run("apply 3").exits(1).says("no dry run");
    stack.run("purge --prefix dead: --idle-over 30d").exits(1);
    stack.run("apply 4").exits(1).says("has failed");
    stack.run("apply 99").exits(1).says("99");
    assert_eq!(stack.job("expire --prefix dead: --ttl 1d")["matched"], 3);
}

#[test]
fn the_api_applies_with_the_token_and_not_with_the_pages_key() {
    let stack = Stack::filled(5);
    stack.job("purge --prefix dead:");
    let status = stack.run("status").stdout;
    let page_key = status.split_once("key=").unwrap().1.split_whitespace().next().unwrap();
    assert!(http(&stack, "POST /v1/jobs/1/apply", page_key, "").starts_with("HTTP/1.1 40"));
    assert_eq!(stack.server.size(), 105);
    let reply = http(&stack, "POST /v1/jobs/1/apply", &token(&stack), "{}");
    assert!(reply.contains(r#""applies":1"#), "{reply}");
    assert_eq!(stack.job("watch 2")["changed"], 5);
}

#[test]
fn a_cancelled_dry_run_is_not_applied() {
    let stack = Stack::filled(1000);
    stack.run("purge --prefix dead: --max-rate 10 --detach").exits(0);
    assert!(!stack.run("cancel 1").exits(0).stdout.contains("To do it"));
    stack.run("apply 1").exits(1).says("was cancelled");
    assert_eq!(stack.server.size(), 1100);
}

#[test]
fn the_suggestion_means_the_same_in_any_folder() {
    let (server, home) = (server(""), Home::new());
    server.fill("dead:", 5).unwrap();
    let dry_run =
        home.run(&format!("purge --prefix dead: --upstream {} --state-dir st", server.address()));
    assert!(suggestion(&dry_run).starts_with("apply 1 --state-dir /"), "{}", dry_run.stdout);
}

#[test]
fn the_dry_run_tells_of_files_that_it_could_not_make() {
    let stack = Stack::filled(3);
    stack.run("purge --prefix dead: --backup new/").exits(1).says("not a folder");
    stack.write("log.applied", "dead:0\n");
    stack.run("purge --prefix dead: --log log").exits(0).says("`apply` will need a --log");
}
