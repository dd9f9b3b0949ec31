//! Giving keys a TTL.

use crate::support::{Ask, Stack};

const DAY: i64 = 86_400;

#[test]
fn ttls_are_spread_and_never_shorter_than_asked() {
    let stack = Stack::filled(2000);
    stack.server.run("CONFIG SET maxmemory 1");
    assert_eq!(stack.job("expire --prefix dead: --ttl 10d")["matched"], 2000);
    assert_eq!(stack.server.call::<i64>("TTL dead:0"), -1);
    assert_eq!(stack.job("expire --prefix dead: --ttl 10d --execute")["changed"], 2000);
    let mut pipeline = redis::pipe();
    for number in 0..2000 {
        pipeline.cmd("TTL").arg(format!("dead:{number}"));
    }
    let mut tenths = [0; 10];
    for ttl in pipeline.query::<Vec<i64>>(&mut stack.client()).unwrap() {
        assert!((10 * DAY - 120..=11 * DAY).contains(&ttl), "{ttl}");
        tenths[((ttl - 10 * DAY) * 10 / DAY).clamp(0, 9) as usize] += 1;
    }
    assert!(tenths.iter().all(|count| (120..280).contains(count)), "{tenths:?}");
    assert_eq!(stack.server.call::<i64>("TTL live:0"), -1);
}

#[test]
fn a_ttl_is_shortened_only_on_request_and_never_lengthened() {
    let stack = Stack::new();
    let days = |key: &str| (stack.server.call::<i64>(&format!("TTL {key}")) + DAY / 2) / DAY;
    stack.server.run("SET none 1");
    stack.server.run(&format!("SETEX short {DAY} 1"));
    stack.server.run(&format!("SETEX long {} 1", 90 * DAY));
    assert_eq!(stack.job("expire --all --ttl 60d --jitter 0% --execute --log log")["changed"], 1);
    assert_eq!(
        (["none", "short", "long"].map(days), stack.sorted_lines("log")),
        ([60, 1, 90], vec!["none".to_owned()])
    );
    assert_eq!(stack.job("expire --all --ttl 3d --shorten --execute")["changed"], 2);
    assert_eq!(["none", "short", "long"].map(days), [3, 1, 3]);
}
