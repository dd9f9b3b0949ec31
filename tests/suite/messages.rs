//! What commands say, and where it goes.

use std::process::Stdio;

use slacktide::demo::Process;

use crate::support::{Ask, Home, Stack, eventually, try_call};

#[test]
fn no_match_shows_stored_names_and_the_likely_cause() {
    let stack = Stack::new();
    stack.server.fill("MySite:T:", 50).unwrap();
    for (selection, cause) in [
        ("--prefix 'MySite:*'", "its * is no wildcard, and --prefix MySite: would match"),
        ("--match '^MySite:.*'", "not a regular expression, and --match 'MySite:*' would match"),
        ("--match 'T:*'", "put MySite: before the names, and --match 'MySite:T:*' would match"),
    ] {
        let said = stack.run(&format!("purge {selection}")).exits(0).says(cause);
        assert!(!said.says("does hold:\n  MySite:T:").stdout.contains("To do it"));
    }
}

#[test]
fn another_db_is_named_only_if_the_selection_matches_there() {
    let stack = Stack::filled(0);
    let mut client = stack.client();
    for command in ["SELECT 2", "SET other:1 v", "SELECT 3", "SET dead:1 v"] {
        try_call::<()>(&mut client, command).unwrap();
    }
    let said = stack.run("purge --prefix dead:").exits(0).says("add --db 3");
    assert!(!said.stdout.contains("db 2"), "{}", said.stdout);
    assert!(!stack.run("purge --prefix absent:").exits(0).stdout.contains("--db"));
}

#[test]
fn expire_counts_the_keys_that_it_left_for_their_ttl() {
    let stack = Stack::filled(10);
    stack.server.for_each(4, "redis.call('EXPIRE', 'dead:' .. i, 9999)");
    for mode in ["", "--execute"] {
        let expire = stack.run(&format!("expire --prefix dead: --ttl 1d {mode}"));
        expire.exits(0).says("4 keys left alone because they have a TTL");
    }
}

#[test]
fn a_cancelled_job_says_about_how_much_remains() {
    let stack = Stack::filled(100_000);
    stack.job("purge --prefix dead: --execute --max-rate 2000 --detach");
    stack.await_changes(1, 1000);
    let said = stack.run("cancel 1").says("that match remain").stdout;
    assert!(!said.lines().next().unwrap().contains(" of "), "{said}");
    let share = stack.report(1)["remaining"].as_f64().unwrap() / (stack.server.size() - 100) as f64;
    assert!((0.7..1.4).contains(&share), "{said}");
}

#[test]
fn a_log_on_stdout_reaches_the_caller_and_has_only_keys() {
    let stack = Stack::filled(0);
    let direct = format!("--upstream {}", stack.server.address());
    for (log, server) in [("-", ""), ("/dev/stdout", ""), ("-", &direct), ("/dev/stdout", &direct)]
    {
        stack.server.fill("dead:", 3).unwrap();
        let said = stack.run(&format!("purge --prefix dead: --execute --log {log} {server}"));
        let mut lines: Vec<&str> = said.stdout.lines().collect();
        lines.sort_unstable();
        assert_eq!((said.status, lines), (0, vec!["dead:0", "dead:1", "dead:2"]));
        assert!(said.stderr.contains("3 of 103 keys deleted"), "{}", said.stderr);
    }
    assert!(!stack.path("-").exists());
    stack.run("purge --prefix dead: --log - --detach").exits(2).says("give --log a file");
}

#[test]
fn a_pipe_that_nobody_reads_holds_no_job() {
    let stack = Stack::filled(0);
    for (id, server) in [(1, String::new()), (2, format!("--upstream {}", stack.server.address()))]
    {
        stack.server.fill("dead:", 50_000).unwrap();
        let (_unread, pipe) = std::io::pipe().unwrap();
        let mut purge = stack.command(&format!("purge --prefix dead: --execute --log - {server}"));
        let _caller = Process::spawn(purge.stdout(pipe).stderr(Stdio::null())).unwrap();
        eventually("the job to end", || stack.report(id)["state"] == "done");
        assert_eq!(stack.server.size(), 100);
    }
}

#[test]
fn each_failure_is_said_once_and_as_json_on_request() {
    let stack = Stack::filled(0);
    stack.write("bad.toml", "target = 5");
    stack.write("no-backup", "text");
    for (command, status) in [
        ("purge --prefix a --frobnicate", 2),
        ("purge", 2),
        ("purge --keys-from absent", 1),
        ("purge --prefix a --config bad.toml", 2),
        ("purge --prefix a --log absent/log", 1),
        ("purge --prefix a --upstream unix:///nonexistent/socket", 1),
        ("purge --prefix a --db 99", 1),
        ("restore no-backup", 1),
        ("watch 99", 1),
        ("status --state-dir elsewhere", 1),
    ] {
        let reply = stack.run(&format!("{command} --json")).exits(status).json();
        let error = reply["error"].as_str().unwrap_or_else(|| panic!("{command}: {reply}"));
        let mut parts: Vec<&str> = error.split(": ").collect();
        let count = parts.len();
        parts.sort_unstable();
        parts.dedup();
        assert_eq!(parts.len(), count, "{error}");
    }
}

#[test]
fn help_shows_only_the_flags_that_apply() {
    let home = Home::new();
    for (command, shown, hidden) in [
        ("purge", "--if-unused", "--ttl "),
        ("sample", "--prefix", "--if-unused"),
        ("sample", "--samples", "--limit"),
        ("restore", "--replace", "--idle-over"),
        ("apply", "--log", "--prefix"),
        ("check", "FILE", "--state-dir"),
        ("demo", "--keys", "--config"),
    ] {
        let help = home.run(&format!("{command} --help")).exits(0).says(shown).stdout;
        assert!(!help.contains(hidden), "{help}");
    }
}

#[test]
fn a_password_in_the_wrong_place_is_not_echoed() {
    let home = Home::new();
    for command in [
        "purge --prefix a redis://:hunter2@h",
        "purge --prefix a hunter2",
        "purge --prefix a -a hunter2",
        "purge --prefix a --password=hunter2",
        "purge --prefix a --db redis://ops:hunter2@h",
        "purge --prefix a --upstream unix:///nonexistent/socket --password-file hunter2",
        "redis://:hunter2@h purge",
        "watch hunter2",
        "restore redis://:hunter2@h --upstream unix:///nonexistent/socket",
    ] {
        for format in ["", "--json"] {
            let said = home.run(&format!("{command} {format}"));
            let text = format!("{}{}", said.stdout, said.stderr);
            assert!(said.status != 0 && !text.contains("hunter2"), "{command}: {text}");
        }
    }
}

#[test]
fn a_restore_that_matches_nothing_shows_what_the_backup_holds() {
    let stack = Stack::filled(3);
    stack.job("purge --prefix dead: --backup saved --execute");
    stack
        .run("restore saved --prefix 'dead:*'")
        .says("Some names that the backup does hold:\n  dead:")
        .says("--prefix dead: would match");
}

#[test]
fn a_password_behind_the_user_is_not_echoed() {
    let stack = Stack::new();
    let said = stack.run(&format!("sample --user u:S3CRET --upstream {}", stack.server.address()));
    assert!(!said.exits(2).says("has a colon").stderr.contains("S3CRET"));
}
