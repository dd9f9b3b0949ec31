//! `purge --backup` and `restore`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use slacktide::backup::{Dump, Fate, OnDamage, Reader, Writer};
use slacktide::disk::SystemDisk;

use crate::support::{Ask, Home, Running, Stack, eventually, mode, server, try_call};

const PURGE: &str = "purge --prefix dead: --execute --backup saved";

fn digest(server: &slacktide::demo::Server) -> String {
    server.call("DEBUG DIGEST")
}

/// Each record is a batch of its own, and was deleted.
fn write_backup(path: &std::path::Path, records: &[(&str, Dump)]) {
    let header = Writer::create(&SystemDisk, path, 0).unwrap();
    let writer = Writer::reopen(&SystemDisk, path, header, 0).unwrap();
    for (key, dump) in records {
        let copies = writer.append([(key.as_bytes(), dump)]).unwrap();
        writer.settle(copies, [Fate::Deleted].into_iter()).unwrap();
    }
    writer.close().unwrap();
}

#[test]
fn every_type_comes_back_with_its_name_and_expiry_over_maxmemory() {
    let stack = Stack::filled(2000);
    let server = &stack.server;
    for (name, size) in [("small", 3), ("large", 900)] {
        let adds = [
            "'RPUSH', KEY .. 'l', i",
            "'SADD', KEY .. 's', 'm' .. i",
            "'SADD', KEY .. 'i', i",
            "'ZADD', KEY .. 'z', i, i",
            "'HSET', KEY .. 'h', i, i",
            "'XADD', KEY .. 'x', '*', 'f', i",
        ];
        adds.iter().for_each(|add| {
            server.for_each(
                size,
                &format!("redis.call({})", add.replace("KEY", &format!("'dead:{name}'"))),
            )
        });
    }
    server.run("XGROUP CREATE dead:smallx group 0");
    redis::cmd("SET")
        .arg(b"dead:\0\xff\n")
        .arg(b"\0\r\n")
        .arg("PXAT")
        .arg(4_000_000_000_000u64)
        .exec(&mut stack.client())
        .unwrap();
    server.run("PEXPIREAT dead:largeh 4000000000000");
    let before = digest(server);
    server.run("CONFIG SET maxmemory 1");
    assert_eq!(stack.job(PURGE)["changed"], 2013);
    assert_eq!((server.size(), mode(&stack.path("saved"))), (100, 0o600));
    server.run("CONFIG SET maxmemory 0");
    stack.run(PURGE).exits(1).says("cannot make the backup");
    assert_eq!((&stack.job("restore saved")["matched"], server.size()), (&2013.into(), 100));
    assert_eq!(stack.job("restore saved --type hash --no-ttl --execute")["changed"], 1);
    assert_eq!(stack.job("restore saved --match dead:large? --exclude *x --execute")["changed"], 5);
    let rest = stack.job("restore saved --execute");
    assert!(rest["changed"] == 2007 && rest["existing"] == 6, "{rest}");
    assert_eq!(digest(server), before);
    let at: u64 = server.call("EVAL \"local t = redis.call('TIME') return t[1] * 1000 + t[2] / 1000 + redis.call('PTTL', 'dead:largeh')\" 0");
    assert!(at.abs_diff(4_000_000_000_000) < 100);
}

#[test]
fn strings_of_every_length_come_back_whichever_commands_may_read_them() {
    for forbidden in ["", "-mget", "-strlen"] {
        let stack = Stack::new();
        let server = &stack.server;
        server.run("EVAL \"for i, length in ipairs({0, 1, 63, 64, 300, 16383, 16384}) do for n = 1, 40 do redis.call('SET', 'dead:' .. i .. ':' .. n, string.rep(string.char(n * 6), length)) end end\" 0");
        server.for_each(300, "redis.call('SET', 'dead:' .. i, i * 1000 - 5000, 'EX', 9000)");
        server.for_each(20, "redis.call('SADD', 'dead:set' .. i, i)");
        server.run(&format!("ACL SETUSER default {forbidden}"));
        let before = digest(server);
        assert_eq!((&stack.job(PURGE)["changed"], server.size()), (&600.into(), 0));
        stack.job("restore saved --execute");
        assert_eq!(digest(server), before);
    }
}

#[test]
fn restore_spares_newer_values_skips_expired_keys_and_keeps_the_db() {
    let stack = Stack::new();
    let mut third = crate::support::connect(&format!("redis://{}/3", stack.server.address()));
    let mut call = |command: &str| {
        try_call::<redis::Value>(&mut third, command).map(|value| format!("{value:?}")).unwrap()
    };
    call("MSET dead:a old dead:b old");
    call("PSETEX dead:brief 2500 old");
    call("PSETEX clock 2500 x");
    assert_eq!(stack.job(&format!("{PURGE} --db 3"))["changed"], 3);
    call("SET dead:a new");
    eventually("the expiry", || call("EXISTS clock") == "int(0)");
    stack
        .run("restore saved --execute")
        .exits(0)
        .says("1 key already there")
        .says("1 key expired since");
    assert!(call("GET dead:a").contains("new") && call("DBSIZE") == "int(2)");
    stack.write("list", "dead:a\n");
    assert_eq!(stack.job("restore saved --execute --replace --keys-from list")["changed"], 1);
    assert!(call("GET dead:a").contains("old"));
}

#[test]
fn a_key_that_changes_after_its_copy_is_never_deleted_with_the_stale_one() {
    let (stack, is_over) = (Stack::new(), AtomicBool::new(false));
    stack.server.for_each(400, "redis.call('SET', 'dead:' .. i, 'v')");
    let (mut writer, mut lengths) = (stack.client(), [1; 400]);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for number in (0..100).cycle().take_while(|_| !is_over.load(Relaxed)) {
                let append = format!("EVAL \"return redis.call('EXISTS', KEYS[1]) == 1 and redis.call('APPEND', KEYS[1], 'x') or 0\" 1 dead:{number}");
                lengths[number] = lengths[number].max(try_call(&mut writer, &append).unwrap());
            }
        });
        stack.run(&format!("{PURGE} --max-rate 400"));
        is_over.store(true, Relaxed);
    });
    assert!(stack.server.size() <= 100);
    stack.job("restore saved --execute --replace");
    assert!((0..400).all(
        |number| stack.server.call::<u64>(&format!("STRLEN dead:{number}")) == lengths[number]
    ));
}

#[test]
fn after_kills_the_same_file_gives_back_every_deleted_key() {
    let mut stack = Stack::filled(30_000);
    let before = digest(&stack.server);
    stack.job(&format!("{PURGE} --max-rate 12000 --detach"));
    for left in [28_000, 20_000, 12_000] {
        eventually("deletes", || stack.server.size() < left);
        stack.restart_sidecar();
        stack.keep_going(1);
    }
    stack.job("watch 1");
    assert_eq!(stack.server.size(), 100);
    stack.job("restore saved --execute");
    assert_eq!(digest(&stack.server), before);
}

#[test]
fn with_a_full_disk_no_key_goes_that_is_not_in_the_file() {
    let (server, home) = (server(""), Home::new());
    server.fill("dead:", 60_000).unwrap();
    let (before, upstream) = (digest(&server), format!("--upstream {}", server.address()));
    // A limit on file size stands in for a full disk.
    Running::start(&mut home.limited("-f 500", &format!("{PURGE} {upstream}")))
        .finish()
        .exits(1)
        .says("cannot write the backup");
    assert!((1..60_000).contains(&server.size()));
    let deleted = 60_000 - server.size();
    let restored = home.job(&format!("restore saved --execute --replace {upstream}"));
    assert!(restored["changed"] == deleted && restored["in_doubt"] == 0, "{restored}");
    assert_eq!(digest(&server), before);
}

#[test]
fn a_giant_is_left_in_place_unless_the_limit_is_raised() {
    let stack = Stack::filled(10);
    stack
        .server
        .for_each(30, "redis.call('SETRANGE', 'dead:big' .. i, i == 0 and 3000000 or 200000, 'x')");
    stack.run(PURGE).exits(1).says("dead:big0: it is too large").says("39 of");
    assert_eq!(stack.job(&format!("{PURGE}2 --backup-max-size 10MB"))["changed"], 1);
}

#[test]
fn idle_time_survives_the_copy_or_the_job_is_refused() {
    let stack = Stack::filled(20);
    eventually("keys to age", || stack.server.call::<u64>("OBJECT IDLETIME dead:19") >= 3);
    let purge = stack.run(&format!("{PURGE} --idle-over 1s"));
    if try_call::<()>(&mut stack.client(), "CLIENT NO-TOUCH ON").is_err() {
        purge.exits(1).says("NO-TOUCH");
        stack.job(&format!("{PURGE}2 --idle-over 1s --trust-idle"));
    }
    assert_eq!(stack.server.size(), 100);
}

#[test]
fn damaged_foreign_and_too_new_files_are_named_as_such() {
    let stack = Stack::filled(3000);
    stack.job(PURGE);
    let mut bytes = std::fs::read(stack.path("saved")).unwrap();
    bytes[9000] ^= 1;
    stack.write("damaged", &bytes);
    stack.run("restore damaged --execute").exits(1).says("damaged at byte");
    stack.write("foreign", "x".repeat(100));
    stack.run("restore foreign --execute").exits(1).says("not a slacktide backup");
    let path = stack.path("newer");
    let payload = [&[0, 1, b'v', 0xff, 0x7f][..], &[0; 8]].concat();
    write_backup(&path, &[("k", Dump { payload, expires_at: None, memory: None })]);
    stack.run("restore newer --execute").exits(1).says("a newer server");
    assert_eq!(stack.server.size(), 100);
}

#[test]
fn damage_in_the_middle_is_skipped_on_request_and_a_zeroed_tail_always() {
    let stack = Stack::filled(3000);
    stack.job(PURGE);
    let mut bytes = std::fs::read(stack.path("saved")).unwrap();
    bytes.extend([0; 4096]);
    stack.write("zeroed", &bytes);
    stack.run("restore zeroed").exits(0).says("3,000 of").says("cut off");
    bytes[40] ^= 1;
    stack.write("damaged", &bytes);
    stack.run("restore damaged --execute --skip-damaged").exits(0).says("from byte 28 on");
    let whole = Reader::open(&SystemDisk, &stack.path("saved"), OnDamage::Refuse).unwrap();
    let lost = whole.read(&mut 28).unwrap().len() as u64;
    assert_eq!(stack.server.size(), 3100 - lost);
}

#[test]
fn a_job_stops_when_its_backup_or_its_log_is_moved_and_goes_on_when_it_is_back() {
    for file in ["saved", "log"] {
        let stack = Stack::filled(6000);
        let before = digest(&stack.server);
        stack.job(&format!("{PURGE} --log log --max-rate 2000 --detach"));
        stack.await_changes(1, 1);
        std::fs::rename(stack.path(file), stack.path("moved")).unwrap();
        stack.run("watch 1").exits(1).says("moved or removed");
        std::fs::rename(stack.path("moved"), stack.path(file)).unwrap();
        stack.job("resume 1");
        assert_eq!(stack.sorted_lines("log").len(), 6000);
        stack.job("restore saved --execute");
        assert_eq!(digest(&stack.server), before);
    }
}

#[test]
fn nothing_is_deleted_that_the_server_could_not_restore() {
    for (config, acl) in [("rename-command RESTORE \"\"", ""), ("", "-restore")] {
        let stack = Stack::over(server(config), "");
        stack.server.fill("dead:", 10).unwrap();
        stack.server.run(&format!("ACL SETUSER default {acl}"));
        for purge in [&PURGE.replace("--execute", ""), PURGE] {
            stack.run(purge).exits(1).says("refuses RESTORE");
        }
        assert_eq!(stack.server.size(), 10);
    }
}

#[test]
fn a_restore_holds_where_the_server_would_evict() {
    let stack = Stack::over(server("maxmemory 20mb\nmaxmemory-policy allkeys-lru"), "");
    let fill = |prefix| {
        let set = format!("redis.call('SETRANGE', '{prefix}' .. i, 9000, 'x')");
        stack.server.for_each(1200, &set);
    };
    fill("dead:");
    stack.job(PURGE);
    fill("live:");
    stack.job("restore saved --execute --detach");
    stack.await_hold(2, "memory_full");
    assert!(stack.server.size() > 1200);
    stack.server.run("CONFIG SET maxmemory 60mb");
    stack.job("watch 2");
    assert!(stack.server.size() == 2400 && stack.server.info("stats").is("evicted_keys", "0"));
    stack.server.run("ACL SETUSER default -info");
    stack.run("restore saved --execute").exits(1).says("--allow-eviction");
    stack.job("restore saved --execute --allow-eviction");
}

#[test]
fn a_keys_latest_record_decides_and_an_unknown_type_is_not_passed_over() {
    let stack = Stack::new();
    let string = |expires_at| Dump { payload: Dump::plain_payload(b"v"), expires_at, memory: None };
    let records = [
        ("expired", string(None)),
        ("expired", string(Some(1))),
        ("timed", string(None)),
        ("timed", string(Some(4_000_000_000_000))),
        ("strange", Dump { payload: vec![99; 20], ..string(None) }),
    ];
    write_backup(&stack.path("saved"), &records);
    let report = stack.job("restore saved --execute --replace --no-ttl --exclude strange");
    assert_eq!((&report["changed"], stack.server.size()), (&0.into(), 0));
    stack
        .run("restore saved --execute --type string")
        .exits(1)
        .says("strange: its type cannot be told");
    assert_eq!(stack.server.keys(), ["timed"]);
}

#[test]
fn keys_that_the_login_could_delete_but_not_restore_are_left() {
    let stack = Stack::filled(10);
    let selector = redis::cmd("ACL")
        .arg(&["SETUSER", "default", "-restore", "(+restore ~other:*)"])
        .exec(&mut stack.server.connect().unwrap());
    if selector.is_err() {
        // Redis 6.2 has no selectors, and there a login's keys are the same for every command.
        stack.server.run("ACL SETUSER default resetkeys ~dead:*");
        assert_eq!(stack.job(PURGE)["changed"], 10);
        return;
    }
    for purge in [&PURGE.replace("--execute", ""), PURGE] {
        stack.run(purge).exits(1).says("could not be restored");
    }
    assert_eq!(stack.server.size(), 110);
    stack.server.run("ACL SETUSER default clearselectors +restore resetkeys ~dead:*");
    assert_eq!(stack.job(&format!("{PURGE}2"))["changed"], 10);
}

#[test]
fn restores_together_of_sets_that_now_take_more_memory_make_nothing_evict() {
    let stack = Stack::over(server("maxmemory-policy allkeys-lru"), "");
    for prefix in ["a", "b", "c", "d"] {
        let add = format!("for n = 1, 500 do redis.call('SADD', '{prefix}:' .. i, n) end");
        stack.server.for_each(200, &add);
        stack.job(&format!("purge --prefix {prefix}: --execute --backup {prefix}"));
    }
    let used: u64 = stack.server.info("memory").number("used_memory").unwrap();
    stack.server.run("CONFIG SET set-max-intset-entries 16");
    stack.server.run(&format!("CONFIG SET maxmemory {}", used + 3_000_000));
    for file in ["a", "b", "c", "d"] {
        stack.job(&format!("restore {file} --execute --detach"));
    }
    for id in 5..=8 {
        stack.await_hold(id, "memory_full");
    }
    assert!(stack.server.size() > 0 && stack.server.info("stats").is("evicted_keys", "0"));
}
