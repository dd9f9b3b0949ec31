//! Scans in parts. No GeminiDB can run here, so a stand-in routes to a real server.

use std::time::Duration;

use crate::stand_ins::{delayed, fill_partitions, partitioned};
use crate::support::{Ask, Home, server};

#[test]
fn a_long_round_trip_is_filled_with_ranges_and_counts_stay_exact() {
    let (server, home) = (server(""), Home::new());
    server.fill("dead:", 150_000).unwrap();
    server.fill("live:", 100).unwrap();
    let far = delayed(server.address(), Duration::from_millis(40)).unwrap();
    let _sidecar = home.serve(&format!("--upstream {far}"));
    assert_eq!(home.job("purge --prefix dead: --log found")["matched"], 150_000);
    let mut found = home.sorted_lines("found");
    found.dedup();
    assert!(found.len() == 150_000 && home.job("status")["servers"][0]["depth"].as_u64() > Some(2));
    assert_eq!(home.job("purge --prefix dead: --limit 50001 --execute")["changed"], 50_001);
    assert_eq!(home.job("purge --prefix dead: --execute")["changed"], 99_999);
    assert_eq!(server.size(), 100);
}

#[test]
fn partitions_are_found_walked_and_checkpointed_one_by_one() {
    for partitions in [4, 240] {
        let (server, home) = (server("databases 240"), Home::new());
        fill_partitions(&server, partitions, "dead:", 6000).unwrap();
        fill_partitions(&server, partitions, "live:", 500).unwrap();
        let upstream =
            format!("--upstream {}", partitioned(server.address(), partitions, true).unwrap());
        let mut sidecar = home.serve(&upstream);
        assert_eq!(home.job("purge --prefix dead:")["matched"], 6000);
        let sample = home.job("sample --samples 1500");
        assert!(
            crate::sample::row(&sample, "dead:")["keys"]["estimate"]
                .as_u64()
                .unwrap()
                .abs_diff(6000)
                < 300,
            "{sample}"
        );
        assert_eq!(home.job("expire --prefix dead:1 --ttl 1d --execute")["changed"], 1111);
        home.job("purge --prefix dead: --execute --max-rate 3000 --detach");
        home.await_changes(4, 2500);
        assert!(server.info("clients").number::<usize>("connected_clients") < Some(45));
        sidecar.process.kill();
        let _sidecar = home.serve(&upstream);
        home.job("watch 4");
        assert_eq!(
            server
                .info("keyspace")
                .numbered("db")
                .filter_map(|(_, db)| db.number::<u64>("keys"))
                .sum::<u64>(),
            500
        );
    }
}
