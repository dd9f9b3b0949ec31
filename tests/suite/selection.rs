//! Only what was asked for.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use slacktide::keys::{Glob, Key, Matcher, Name, Selection, Verdict};

use crate::support::{Ask, Home, Stack, eventually, server, try_call};

fn scan(connection: &mut redis::Connection, pattern: &[u8]) -> BTreeSet<Key> {
    let scan =
        redis::cmd("SCAN").arg(0).arg("MATCH").arg(pattern).arg("COUNT").arg(100_000).clone();
    scan.query::<(u64, BTreeSet<Key>)>(connection).unwrap().1
}

#[test]
fn matching_agrees_with_the_server_byte_for_byte() {
    let (server, mut random) = (server(""), fastrand::Rng::with_seed(3));
    let mut connection = server.connect().unwrap();
    let mut text = |alphabet: &[u8], longest| -> Vec<u8> {
        (0..random.usize(..=longest)).map(|_| *random.choice(alphabet).unwrap()).collect()
    };
    let keys: BTreeSet<Key> = (0..800).map(|_| text(b"aabc-^]\\*[!\xff\0", 4)).collect();
    redis::cmd("MSET")
        .arg(keys.iter().map(|key| (key, 1)).collect::<Vec<_>>())
        .exec(&mut connection)
        .unwrap();
    let (mut with_classes, mut globs) = (0, Vec::new());
    for _ in 0..6000 {
        let pattern = [
            text(b"ab*?\\\xff", 1),
            text(b"[[[[*", 1),
            text(b"abc--^]\\![", 4),
            text(b"]]]a", 1),
            text(b"**?a\0", 2),
        ]
        .concat();
        let Ok(glob) = Glob::try_from(Name(pattern.clone())) else { continue };
        let ours: BTreeSet<Key> = keys.iter().filter(|key| glob.matches(key)).cloned().collect();
        assert_eq!(ours, scan(&mut connection, &pattern), "{glob}");
        with_classes += usize::from(pattern.contains(&b'[') && !ours.is_empty());
        globs.push(glob);
    }
    assert!(with_classes > 200, "{with_classes}");

    for glob in globs.into_iter().take(600) {
        let prefix =
            (0..3).map(|_| Name([b"a".to_vec(), text(b"ab-^]\\*[\xff", 2)].concat())).collect();
        let patterns = if text(b"a", 1).is_empty() { vec![glob] } else { Vec::new() };
        let matcher = Matcher::new(&Selection { prefix, patterns, ..Selection::default() }, &[]);
        let covered = scan(&mut connection, &matcher.covering_pattern().unwrap_or(b"*".into()));
        assert!(
            keys.iter().all(|key| matcher.judge(key) != Verdict::Selected || covered.contains(key)),
            "{matcher:?}"
        );
    }
}

#[test]
fn prefixes_patterns_exclusions_and_protection_combine() {
    let (server, home) = (server(""), Home::new());
    server.run("MSET a:1 1 a:keep 1 bb:1 1 bb:vip:1 1 x.tmp 1 other 1");
    home.write("config.toml", format!("upstream = '{}'\nprotect = ['*:vip:*']", server.address()));
    let _sidecar = home.serve("--config config.toml");
    let purge = "purge --prefix a: --prefix bb: --match '*.tmp' --exclude '*keep' --execute";
    home.run(purge).exits(0).says("3 of 6 keys deleted").says("1 key left alone under `protect`");
    assert_eq!(server.keys(), ["a:keep", "bb:vip:1", "other"]);
    home.write("list", "bb:vip:1\n");
    home.job("expire --keys-from list --ttl 1ms --execute");
    home.job(&format!("purge --all --execute --upstream {}", server.address()));
    assert_eq!((server.keys(), server.call("TTL bb:vip:1")), (vec!["bb:vip:1".to_owned()], -1));
}

#[test]
fn type_ttl_and_size_select_over_maxmemory() {
    let stack = Stack::new();
    let server = &stack.server;
    server.run("MSET plain 1 timed 1");
    server.run("EXPIRE timed 9999");
    server.run("RPUSH list a");
    server.run("SETRANGE large 300000 x");
    // Five elements, as MEMORY USAGE looks at by default, would most likely miss the large one.
    server.for_each(
        300,
        "redis.call('HSET', 'skewed', i, string.rep('x', i == 150 and 400000 or 70))",
    );
    server.run("CONFIG SET maxmemory 1");
    for (flags, matched) in [
        ("--type list", 1),
        ("--no-ttl", 4),
        ("--larger-than 200kB", 2),
        ("--type string --no-ttl --larger-than 1kB", 1),
    ] {
        assert_eq!(stack.job(&format!("purge --all {flags}"))["matched"], matched, "{flags}");
    }
    stack.job("purge --all --larger-than 200kB --type hash --execute");
    assert_eq!(server.keys(), ["large", "list", "plain", "timed"]);
    assert_eq!(
        stack.job("expire --all --type list --larger-than 1B --ttl 1d --execute")["changed"],
        1
    );
    stack.job("purge --all --no-ttl --execute");
    assert_eq!(server.keys(), ["list", "timed"]);
    assert_eq!(stack.job("purge --all --execute")["changed"], 2);
}

#[test]
fn a_key_that_gets_its_ttl_during_the_job_is_never_deleted() {
    let (stack, is_over) = (Stack::filled(40_000), AtomicBool::new(false));
    let mut writer = stack.client();
    let saved = std::thread::scope(|scope| {
        let saved = scope.spawn(|| {
            let names = (0..40_000)
                .map(|number| format!("dead:{number}"))
                .take_while(|_| !is_over.load(Relaxed));
            names
                .filter(|name| try_call(&mut writer, &format!("EXPIRE {name} 9999")).unwrap())
                .count() as u64
        });
        // The rate limit makes each page wait between its SCAN and its change.
        stack.job("purge --prefix dead: --no-ttl --execute --max-rate 20000");
        is_over.store(true, Relaxed);
        saved.join().unwrap()
    });
    assert!(saved > 0);
    assert_eq!(stack.server.size(), saved + 100);
}

#[test]
fn what_a_condition_needs_is_named_before_any_change() {
    let (server, home) = (server(""), Home::new());
    server.fill("dead:", 50).unwrap();
    for (denied, flags, named) in [
        ("-@scripting", "--no-ttl", "Lua"),
        ("-object", "--idle-over 1s --trust-idle", "OBJECT"),
        ("-memory", "--larger-than 1B", "MEMORY"),
        ("-unlink", "", "unlink"),
    ] {
        server.run(&format!("ACL SETUSER ops reset on >pw ~* +@all {denied}"));
        let upstream = format!("--upstream redis://ops:pw@{}", server.address());
        home.run(&format!("purge --all {flags} --execute {upstream}")).exits(1).says(named);
    }
    assert_eq!(server.size(), 50);
}

#[test]
fn a_login_that_may_only_read_can_dry_run_every_condition() {
    let (server, home) = (server("maxmemory-policy allkeys-lru\nmaxmemory 1gb"), Home::new());
    server.fill("dead:", 50).unwrap();
    server.run("EXPIRE dead:7 999");
    server.run("ACL SETUSER reader on >pw ~* +@read");
    eventually("keys to age", || server.call::<u64>("OBJECT IDLETIME dead:7") > 2);
    let flags = "--all --no-ttl --type string --larger-than 1B --idle-over 1s --trust-idle";
    let upstream = format!("--upstream redis://reader:pw@{}", server.address());
    for task in ["purge", "expire --ttl 1d"] {
        assert_eq!(home.job(&format!("{task} {flags} {upstream}"))["matched"], 49);
    }
}

#[test]
fn a_hash_whose_fields_all_expire_counts_as_having_a_ttl() {
    let stack = Stack::new();
    let server = &stack.server;
    for (key, fields) in [("plain", 3), ("some", 30), ("all", 30), ("huge", 1200)] {
        server.for_each(fields, &format!("redis.call('HSET', '{key}', i, 'v')"));
    }
    // Servers before Redis 7.4 and Valkey 9 have no such TTLs, and there every hash is taken.
    let has_field_ttls =
        try_call::<redis::Value>(&mut stack.client(), "HPTTL all FIELDS 1 0").is_ok();
    for (key, fields) in
        [("some", 29), ("all", 30), ("huge", 1200)].iter().filter(|_| has_field_ttls)
    {
        server.for_each(*fields, &format!("redis.call('HEXPIRE', '{key}', 9999, 'FIELDS', 1, i)"));
    }
    let (matched, left) = if has_field_ttls { (2, vec!["all", "huge"]) } else { (4, vec![]) };
    for job in ["purge --all --no-ttl", "expire --all --ttl 1d", "sample --no-ttl"] {
        assert_eq!(stack.job(&format!("{job} --exclude huge"))["matched"], matched.min(3), "{job}");
    }
    let report = stack.run("purge --all --no-ttl --execute --json").json();
    assert!(
        report["changed"] == matched && report["refused"] == u8::from(has_field_ttls),
        "{report}"
    );
    assert_eq!(server.keys(), left);
}

#[test]
fn limit_is_exact() {
    let stack = Stack::filled(5000);
    assert_eq!(stack.job("purge --prefix dead: --limit 123")["matched"], 123);
    for (conditions, left) in [("", 3866), ("--no-ttl", 2632)] {
        let report =
            stack.job(&format!("purge --prefix dead: {conditions} --limit 1234 --execute"));
        assert!(report["changed"] == 1234 && report["limit_reached"] == true);
        assert_eq!(stack.server.size(), left);
    }
}

#[test]
fn forbidden_keys_are_counted_and_do_not_stop_their_batch_mates() {
    let (server, home) = (server(""), Home::new());
    server.run("ACL SETUSER ops on >pw ~dead:a* +@all");
    for conditions in ["", "--no-ttl"] {
        server.fill("dead:a", 900).unwrap();
        server.fill("dead:b", 30).unwrap();
        let purge = format!(
            "purge --prefix dead: {conditions} --execute --json --upstream redis://ops:pw@{}",
            server.address()
        );
        let report = home.run(&purge).exits(1).says("NOPERM").json();
        assert!(
            report["state"] == "incomplete" && report["changed"] == 900 && report["refused"] == 30,
            "{report}"
        );
        assert_eq!(server.size(), 30);
    }
}
