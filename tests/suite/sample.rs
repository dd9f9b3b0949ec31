//! What is in this keyspace.

use serde_json::Value;

use crate::support::{Ask, Home, Stack, eventually, server};

pub fn row<'a>(report: &'a Value, prefix: &str) -> &'a Value {
    let rows = report["prefixes"].as_array().unwrap();
    rows.iter()
        .find(|row| row["prefix"] == prefix)
        .unwrap_or_else(|| panic!("no {prefix} in {}", report["prefixes"]))
}

pub fn holds(interval: &Value, truth: u64) -> bool {
    (interval["low"].as_u64().unwrap()..=interval["high"].as_u64().unwrap()).contains(&truth)
}

#[test]
fn a_small_keyspace_gives_exact_figures_and_rows_that_select() {
    let stack = Stack::new();
    stack.server.for_each(300, "redis.call('SETEX', 'user:' .. i, 7200, 'v')");
    stack.server.for_each(200, "redis.call('HSET', 'user:' .. i .. ':cart', 'f', 'v')");
    stack.server.fill("dba_", 100).unwrap();
    stack.server.run("SETRANGE giant 99999 x");
    let report = stack.job("sample");
    assert!(report["keys"] == 601 && report["sampled"] == 601 && report["exact"] == true);
    for (prefix, keys, no_ttl) in
        [("user:", 300, 0.0), ("user:*:cart", 200, 1.0), ("dba_", 100, 1.0)]
    {
        let row = row(&report, prefix);
        assert!(
            row["keys"]["low"] == keys
                && row["keys"]["high"] == keys
                && row["no_ttl_share"] == no_ttl,
            "{row}"
        );
        assert_eq!(
            stack.job(&format!("purge {}", row["selection"].as_str().unwrap()))["matched"],
            keys
        );
    }
    assert_eq!(report["largest"][0]["bytes"], stack.server.call::<u64>("MEMORY USAGE giant"));
    assert!(report["by_ttl"][1]["label"] == "1 h to 1 d" && report["by_ttl"][1]["keys"] == 300);
    assert_eq!(stack.job("sample --prefix user: --no-ttl")["selected_keys"]["estimate"], 200);
    let stepped = stack.job("sample --size-step 50 --size-max 1300");
    assert_eq!(stepped["by_size"].as_array().unwrap().last().unwrap()["label"], "1,300 B or more");
}

#[test]
fn intervals_hold_the_truth_also_after_a_half_finished_purge() {
    let stack = Stack::new();
    stack.server.fill("dead:", 100_000).unwrap();
    stack.server.for_each(
        10_000,
        "redis.call('SET', 'live:' .. i, string.rep('x', 20 + 20000 / (i % 500 + 1)))",
    );
    for deleted in [0, 60_000, 33_000] {
        if deleted > 0 {
            stack.job(&format!("purge --prefix dead: --limit {deleted} --execute"));
        }
        let truth = stack.job("sample --full");
        let (keys, bytes) = (
            stack.server.size() - 10_000,
            row(&truth, "live:")["bytes"]["estimate"].as_u64().unwrap(),
        );
        assert_eq!(row(&truth, "dead:")["keys"]["estimate"], keys);
        let reports: Vec<Value> = (0..70).map(|_| stack.job("sample --samples 1500")).collect();
        let covered = |prefix, field: &str, truth| {
            reports.iter().filter(|report| holds(&row(report, prefix)[field], truth)).count()
        };
        // The server's hash seed cannot be set. At 95%, fewer than 57 of 70 come once in 100,000 runs.
        assert!(
            covered("dead:", "keys", keys) >= 57 && covered("live:", "bytes", bytes) >= 57,
            "after {deleted}"
        );
        let mean = reports
            .iter()
            .map(|report| row(report, "dead:")["keys"]["estimate"].as_f64().unwrap())
            .sum::<f64>()
            / 70.0;
        assert!((mean / keys as f64 - 1.0).abs() < 0.025, "{mean} for {keys}");
        assert!(
            reports
                .iter()
                .all(|report| (1100..1900).contains(&report["sampled"].as_u64().unwrap()))
        );
    }
}

#[test]
fn sampling_changes_nothing_and_resets_no_idle_time() {
    let stack = Stack::filled(50);
    eventually("keys to age", || stack.server.call::<u64>("OBJECT IDLETIME live:99") >= 2);
    let writes = || stack.server.info("persistence").number::<u64>("rdb_changes_since_last_save");
    let before = writes();
    stack.job("sample");
    let lengths = stack.run("sample --size length");
    match crate::support::try_call::<()>(&mut stack.client(), "CLIENT NO-TOUCH ON") {
        Ok(()) => lengths.exits(0).says("String value length").says("8 to 15 B"),
        Err(_) => lengths.exits(1).says("NO-TOUCH"),
    };
    assert!(
        stack
            .server
            .keys()
            .iter()
            .all(|key| stack.server.call::<u64>(&format!("OBJECT IDLETIME {key}")) >= 2)
    );
    assert_eq!(writes(), before);
}

#[test]
fn keys_that_vanish_midway_are_not_counted_as_having_no_ttl() {
    let stack = Stack::new();
    stack.server.for_each(3000, "redis.call('PSETEX', 'brief:' .. i, 600 + i % 1500, 'v')");
    stack.server.run("SETEX lasting 9999 v");
    let report = stack.job("sample --max-rate 1000");
    assert!(report["missing"].as_u64() > Some(0));
    assert!(
        report["by_ttl"].as_array().unwrap().iter().all(|band| band["label"] != "no TTL"),
        "{}",
        report["by_ttl"]
    );
}

#[test]
fn columns_follow_what_the_server_allows() {
    let (server, home) = (server("maxmemory-policy allkeys-lfu"), Home::new());
    let upstream = format!("--upstream {}", server.address());
    home.run(&format!("sample {upstream}")).exits(0).says("The db is empty");
    server.fill("a:", 50).unwrap();
    home.run(&format!("sample {upstream}")).exits(0).says("LFU frequency");
    server.run("ACL SETUSER ops on >pw ~* +@all -object -memory");
    let limited =
        home.run(&format!("sample --upstream redis://ops:pw@{}", server.address())).exits(0);
    let text = limited.says("sizes are left out").says("idle times are left out").stdout;
    assert!(
        text.contains("a:") && !text.contains("avg idle") && !text.contains("Size in memory"),
        "{text}"
    );
}

#[test]
fn hostile_names_stay_text_within_100_columns() {
    let stack = Stack::new();
    for number in 0..50 {
        for start in
            [&b"\x1b[2J\xff\0\n:"[..], &[b"long:".as_slice(), &b"name_".repeat(7)].concat()]
        {
            redis::cmd("SET")
                .arg([start, number.to_string().as_bytes()].concat())
                .arg(1)
                .exec(&mut stack.client())
                .unwrap();
        }
    }
    assert_eq!(row(&stack.job("sample"), r#""\x1b[2J\xff\x00\n:""#)["keys"]["estimate"], 50);
    let text = stack.run("sample --samples 60").exits(0).stdout;
    assert!(
        text.lines().all(|line| line.chars().count() <= 100 && !line.contains(char::is_control)),
        "{text}"
    );
}

#[test]
fn findings_name_the_cause_and_the_next_command() {
    let stack = Stack::new();
    stack.server.for_each(20_000, "redis.call('SET', 'system_url_id' .. i, string.rep('x', 500))");
    stack.server.for_each(5000, "redis.call('SETEX', 'session:' .. i, 9999, 'v')");
    let used: u64 = stack.server.info("memory").number("used_memory").unwrap();
    stack.server.run(&format!("CONFIG SET maxmemory {}", used * 104 / 100));
    let found = stack
        .run("sample")
        .exits(0)
        .says("noeviction, 9")
        .says("mostly under system_url_id")
        .says("volatile-lru");
    found.says("slacktide expire --prefix system_url_id --ttl 7d");
    stack.server.run("CONFIG SET maxmemory 0");
    stack.server.run("SETRANGE giant 200000000 x");
    eventually("a sample that misses the giant", || {
        stack
            .run("sample --samples 200 --json")
            .stdout
            .contains("giant keys that the sample missed")
    });
}

#[test]
fn a_dry_run_says_what_the_real_run_would_free() {
    let stack = Stack::filled(30_000);
    let forecast = &stack.job("purge --prefix dead: --max-rate 1000")["forecast"];
    let truth =
        stack.job("sample --prefix dead: --full")["selected_bytes"]["estimate"].as_f64().unwrap();
    assert!(
        (forecast["bytes"]["estimate"].as_f64().unwrap() / truth - 1.0).abs() < 0.1,
        "{forecast}"
    );
    assert!(
        forecast["keys"]["estimate"].as_u64() > Some(29_000)
            && forecast["seconds"].as_f64() >= Some(30.0)
    );
}
