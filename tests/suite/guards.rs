//! A guard that would guard nothing is refused, and a dry run foresees what would stop the real one.

use crate::admin::{http, token};
use crate::support::{Ask, Home, Stack, server};

#[test]
fn flags_the_api_and_policies_refuse_the_same_requests() {
    let stack = Stack::filled(5);
    for (flags, json, toml, cause) in [
        (
            "--exclude live:",
            r#""select": {"all": true, "exclude": ["live:"]}"#,
            "job.select.exclude = ['live:']",
            "write live:*",
        ),
        (
            "--exclude '^live:.*'",
            r#""select": {"all": true, "exclude": ["^live:.*"]}"#,
            "job.select.exclude = ['^live:.*']",
            "regular expression",
        ),
        (
            "--watch-for 1m",
            r#""select": {"all": true}, "limits": {"watch_for": "1m"}"#,
            "job.limits.watch_for = '1m'",
            "goes with --if-unused",
        ),
        (
            "--backup-max-size 5MB",
            r#""select": {"all": true}, "backup_max_size": "5MB""#,
            "job.backup_max_size = '5MB'",
            "goes with --backup",
        ),
    ] {
        stack.run(&format!("purge --all --execute {flags}")).exits(2).says(cause);
        let body = format!(r#"{{"task": "purge", "execute": true, {json}}}"#);
        let reply = http(&stack, "POST /v1/jobs", &token(&stack), &body);
        assert!(reply.starts_with("HTTP/1.1 4") && reply.contains(cause), "{reply}");
        let policy = "[policy.p]\nevery = '1h'\njob.task = 'purge'\njob.select.all = true";
        stack.write("policy.toml", format!("{policy}\n{toml}"));
        stack.run("check policy.toml").exits(2).says(cause);
    }
    assert_eq!(stack.server.size(), 105);
}

#[test]
fn protect_that_looks_like_a_prefix_is_refused_unless_it_is_escaped() {
    let (server, home) = (server(""), Home::new());
    server.run("MSET billing: v billing:1 v");
    let purge = format!("purge --all --execute --config c.toml --upstream {}", server.address());
    home.write("c.toml", "protect = ['billing:']");
    for command in ["check c.toml", "serve --config c.toml --upstream 127.0.0.1:1", &purge] {
        let refusal = home.run(command).says("write billing:*");
        assert_ne!(refusal.status, 0);
    }
    assert_eq!(server.size(), 2);
    home.write("c.toml", r"protect = ['billing\:']");
    home.job(&purge);
    assert_eq!(server.keys(), ["billing:"]);
}

#[test]
fn a_dry_run_warns_of_an_exclusion_that_is_one_name_but_was_meant_as_a_prefix() {
    let stack = Stack::filled(5);
    stack.run("purge --all --exclude live").exits(0).says("Warning:").says("live:");
    assert_eq!(stack.job("purge --all --exclude live:1")["warnings"], serde_json::json!([]));
}

#[test]
fn a_dry_run_warns_of_each_command_that_the_login_lacks() {
    let (server, home) = (server(""), Home::new());
    server.fill("dead:", 5).unwrap();
    for (job, command) in [
        ("purge", "unlink"),
        ("purge --no-ttl", "evalsha"),
        ("expire --ttl 1d", "pexpire"),
        ("purge --backup backup", "dump"),
    ] {
        server.run(&format!("ACL SETUSER ops reset on >pw ~* +@all -{command}"));
        let job = format!("{job} --prefix dead: --upstream redis://ops:pw@{}", server.address());
        let dry_run = home.run(&job);
        let said = format!("{}{}", dry_run.stdout, dry_run.stderr).to_lowercase();
        assert!(
            said.contains(command) && (said.contains("warning:") || dry_run.status == 1),
            "{said}"
        );
        home.run(&format!("{job} --execute")).exits(1);
    }
    assert_eq!((server.size(), server.call::<i64>("TTL dead:0")), (5, -1));
}

#[test]
fn a_dry_run_meets_the_backups_troubles() {
    let stack = Stack::filled(5);
    stack.run("purge --prefix dead: --backup absent/b").exits(1).says("there is no folder");
    stack.write("taken", "x");
    stack.run("purge --prefix dead: --backup taken").exits(1).says("it exists");
    stack.server.run("SETRANGE dead:giant 3000000 x");
    let dry_run = stack.run("purge --prefix dead: --backup b --json").exits(1).json();
    let real = stack.run(&format!("apply {} --json", dry_run["id"])).exits(1).json();
    for report in [dry_run, real] {
        assert!(report["state"] == "incomplete" && report["refused"] == 1, "{report}");
        assert!(report["first_refusal"].as_str().unwrap().contains("dead:giant"));
    }
    let policy = "[policy.p]\nevery = '1h'\njob.task = 'purge'\njob.select.all = true";
    stack.write("policy.toml", format!("{policy}\njob.backup = 'absent/b'"));
    stack.run("check policy.toml").exits(1).says("there is no folder");
}

#[test]
fn a_guard_that_lacks_the_librarys_prefix_is_pointed_out_in_both_runs() {
    let stack = Stack::new();
    stack.server.run("MSET MySite:T:1 v MySite:T:keep:1 v");
    stack
        .run("purge --match 'T:*' --exclude 'T:keep:*'")
        .says("--match 'MySite:T:*' --exclude 'MySite:T:keep:*' would match MySite:T:1");
    for mode in ["", "--execute"] {
        stack
            .run(&format!("purge --prefix MySite: --exclude 'T:keep:*' {mode}"))
            .says("and *T:keep:* would");
    }
}
