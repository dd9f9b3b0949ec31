//! `--log` and `--keys-from`.

use crate::support::{Ask, Running, Stack};

#[test]
fn a_dry_runs_log_can_be_reviewed_and_then_run() {
    let stack = Stack::filled(0);
    for key in [&b"dead:plain"[..], b"dead:two words", b"dead:\"\n\0\xff", b"dead:spared"] {
        redis::cmd("SET").arg(key).arg(1).exec(&mut stack.client()).unwrap();
    }
    stack.job("purge --prefix dead: --log found");
    let found = stack.sorted_lines("found");
    assert_eq!(
        found,
        [r#""dead:\"\n\x00\xff""#, r#""dead:two words""#, "dead:plain", "dead:spared"]
    );
    stack.write(
        "reviewed",
        format!("\u{feff}{}\r\n\r\ndead:never-was\r\n", found[..3].join("\r\n")),
    );
    assert_eq!(stack.job("purge --keys-from reviewed")["matched"], 3);
    let report = stack.job("purge --keys-from reviewed --execute --log deleted");
    assert!(report["changed"] == 3 && report["missing"] == 1 && report["scanned"] == 4, "{report}");
    assert_eq!(stack.sorted_lines("deleted"), found[..3]);
    assert_eq!(stack.server.size(), 101);
}

#[test]
fn a_list_can_come_from_stdin_and_meets_conditions() {
    let stack = Stack::filled(3000);
    stack.server.run("EXPIRE dead:7 999");
    stack.write("list", stack.server.call::<Vec<String>>("KEYS dead:*").join("\n"));
    let mut purge =
        stack.command("purge --keys-from - --no-ttl --exclude dead:8 --execute --log deleted");
    Running::start(purge.stdin(std::fs::File::open(stack.path("list")).unwrap())).finish().exits(0);
    assert_eq!((stack.server.size(), stack.sorted_lines("deleted").len()), (102, 2998));
}

#[test]
fn an_unreadable_line_stops_the_job_before_any_change() {
    let stack = Stack::filled(5);
    stack.write("list", "dead:0\n\ndead:1\n\"dead:2\n");
    stack.run("purge --keys-from list --execute").exits(1).says("line 4");
    stack.run("purge --keys-from absent --execute").exits(1).says("absent");
    assert_eq!(stack.server.size(), 105);
}

#[test]
fn an_earlier_log_is_never_overwritten() {
    let stack = Stack::filled(5);
    stack.write("log", "dead:0\n");
    stack.run("purge --keys-from log --log log --execute").exits(1).says("not empty");
    assert_eq!((stack.sorted_lines("log"), stack.server.size()), (vec!["dead:0".to_owned()], 105));
}

#[test]
fn the_log_misses_no_deleted_key_through_kills() {
    let mut stack = Stack::filled(60_000);
    stack.job("purge --prefix dead: --execute --log log --max-rate 30000 --detach");
    for left in [55_000, 40_000, 25_000] {
        crate::support::eventually("deletes", || stack.server.size() < left);
        stack.restart_sidecar();
        stack.keep_going(1);
    }
    stack.job("watch 1");
    let mut logged = stack.sorted_lines("log");
    logged.dedup();
    assert!(logged.len() == 60_000 && logged.iter().all(|line| line.starts_with("dead:")));
}

#[test]
fn a_resumed_list_does_not_count_its_own_work_as_gone() {
    let stack = Stack::filled(100_000);
    stack.write("list", (0..100_000).map(|n| format!("dead:{n}\n")).collect::<String>());
    stack.job("purge --keys-from list --execute --max-rate 20000 --detach");
    stack.await_changes(1, 10_000);
    stack.job("pause 1");
    let report = stack.job("resume 1");
    assert!(report["changed"] == 100_000 && report["missing"] == 0, "{report}");
    assert_eq!(stack.server.size(), 100);
}

#[test]
fn a_killed_list_counts_each_line_for_what_it_was() {
    let mut stack = Stack::filled(60_000);
    stack.write("list", (0..60_500).map(|n| format!("dead:{n}\n")).collect::<String>());
    stack.job("purge --keys-from list --exclude dead:1???? --execute --max-rate 20000 --detach");
    crate::support::eventually("deletes", || stack.server.size() < 50_000);
    stack.restart_sidecar();
    let report = stack.job("watch 1");
    let count = |field: &str| report[field].as_u64().unwrap();
    assert!(count("changed") <= 50_000 && count("missing") <= 500, "{report}");
    assert_eq!(count("changed") + count("unconfirmed") + count("missing"), 50_500, "{report}");
}
