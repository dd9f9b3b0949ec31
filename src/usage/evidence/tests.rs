use super::*;
use crate::usage::client_list;

const OWN_HOST: &str = "10.0.0.1";
const OTHER_HOST: &str = "10.0.0.2";

/// A line of CLIENT LIST whose port is its id. `fields` override those of a long idle client.
fn line(id: u64, host: &str, fields: &str) -> String {
    format!("id={id} addr={host}:{id} {fields} name= age=100 idle=50 flags=N cmd=get")
}

fn connection(number: u64, seen_as: Option<Endpoint>) -> ProxyConnection {
    ProxyConnection { number, seen_as, may_block_unseen: false }
}

/// The proxy's connection that `line(id, OWN_HOST, ..)` shows.
fn direct(id: u64) -> ProxyConnection {
    connection(id, Some(Endpoint::tcp(OWN_HOST, id as u16)))
}

fn behind_nat(number: u64) -> ProxyConnection {
    connection(number, Some(Endpoint::tcp("172.17.0.2", number as u16)))
}

fn listing(lines: &[String], proxy: &[ProxyConnection]) -> Listing {
    Listing {
        stats: Stats {
            run_id: Some("a".into()),
            role: "master".into(),
            connections_received: 1000,
            dials_settled: 10,
            dials_begun: 10,
        },
        entries: client_list::parse(&lines.join("\n")).unwrap(),
        own_host: OWN_HOST.into(),
        proxy_before: proxy.to_vec(),
        proxy_after: proxy.to_vec(),
    }
}

fn begin(first: &Listing) -> Evidence {
    Evidence::new(Endpoint::tcp("db", 6379), first.clone())
}

fn judged(listings: &[&Listing]) -> Coverage {
    let mut evidence = begin(listings[0]);
    for listing in &listings[1..] {
        evidence.add((*listing).clone()).unwrap();
    }
    evidence.coverage()
}

fn reasons(coverage: &Coverage) -> Vec<UnseenReason> {
    coverage.unseen.iter().map(|client| client.reason).collect()
}

#[test]
fn a_name_that_only_resembles_a_sentinels_or_slacktides_hides_no_client() {
    let lines = [
        line(1, OTHER_HOST, "name=slacktide-app flags=b"),
        line(2, OTHER_HOST, "name=sentinel-app-cmd flags=b"),
    ];
    let list = listing(&lines, &[]);
    assert_eq!(judged(&[&list, &list]).unseen.len(), 2);
}

#[test]
fn links_sentinels_and_slacktide_are_not_clients() {
    let lines = [
        line(1, OWN_HOST, "name=slacktide-probe"),
        line(2, OTHER_HOST, "flags=S"),
        line(3, OTHER_HOST, "flags=M"),
        line(4, OTHER_HOST, "name=sentinel-0a1b2c3d-pubsub"),
        line(5, OWN_HOST, "name=slacktide-app"),
    ];
    let list = listing(&lines, &[direct(5)]);
    assert_eq!(judged(&[&list, &list]), Coverage { seen: 1, total: 1, ..Coverage::default() });
}

#[test]
fn a_foreign_client_is_seen_only_if_it_was_silent_throughout() {
    use UnseenReason::{Active, Blocked, Tracking};
    for (earlier, later, reason) in [
        ("", "age=110 idle=60", None),
        ("", "age=110 idle=3", Some(Active)),
        ("", "cmd=set", Some(Active)),
        ("tot-net-in=9 tot-cmds=1", "tot-net-in=30 tot-cmds=2", Some(Active)),
        ("tot-net-in=9 tot-cmds=1 flags=P", "tot-net-in=9 tot-cmds=1 flags=P idle=0", None),
        ("flags=b", "flags=b", Some(Blocked)),
        ("flags=b", "", Some(Blocked)),
        ("flags=t", "flags=t", Some(Tracking)),
    ] {
        for host in [OWN_HOST, OTHER_HOST] {
            let list =
                |fields| listing(&[line(1, host, fields), line(2, OWN_HOST, "")], &[direct(2)]);
            let coverage = judged(&[&list(earlier), &list(later), &list(later)]);
            assert_eq!(reasons(&coverage), reason.as_slice(), "{earlier} then {later}");
            assert_eq!(coverage.total, 2);
            assert_eq!(coverage.is_complete(), reason.is_none());
        }
    }
}

#[test]
fn a_foreign_client_that_arrives_or_leaves_is_unseen_and_counted_once() {
    let empty = listing(&[], &[]);
    let mut occupied = listing(&[line(1, OTHER_HOST, "")], &[]);
    assert_eq!(reasons(&judged(&[&occupied, &occupied, &empty])), [UnseenReason::Left]);

    occupied.stats.connections_received += 1;
    assert_eq!(judged(&[&empty, &occupied]).short_lived, 1);
    let coverage = judged(&[&empty, &occupied, &occupied]);
    assert_eq!(reasons(&coverage), [UnseenReason::Arrived]);
    assert_eq!(coverage.total, 1);
}

#[test]
fn short_lived_connections_count_beyond_those_that_can_be_our_own() {
    let mut first = listing(&[], &[]);
    first.stats.dials_begun = 13;
    let after = |received: u64, lines: &[String]| {
        let mut later = listing(lines, &[]);
        later.stats.connections_received += received;
        later.stats.dials_settled = 100;
        later.stats.dials_begun = 110;
        judged(&[&first, &later]).short_lived
    };
    assert_eq!(after(90, &[]), 0);
    assert_eq!(after(100, &[]), 0);
    assert_eq!(after(102, &[]), 2);
    assert_eq!(after(101, &[line(1, OTHER_HOST, "flags=S")]), 0);
}

#[test]
fn the_proxys_own_churn_is_not_foreign() {
    let steady = line(1, OWN_HOST, "");
    // 2 opens and closes within the first call. 3 has yet to learn its address at the second.
    let lines = [steady.clone(), line(2, OWN_HOST, ""), line(3, OWN_HOST, "")];
    let connecting = [direct(1), connection(3, None)];
    let first = listing(&lines, &connecting);
    let second = listing(&[steady.clone(), line(3, OWN_HOST, "cmd=set")], &connecting);
    let third = listing(&[steady, line(4, OWN_HOST, "")], &[direct(1)]);
    assert!(judged(&[&first, &second, &third]).is_complete());
}

#[test]
fn a_closing_connection_does_not_stand_in_for_a_foreign_one() {
    let list = |fields| {
        listing(&[line(1, OWN_HOST, ""), line(9, OWN_HOST, fields)], &[direct(1), direct(2)])
    };
    assert_eq!(reasons(&judged(&[&list(""), &list("idle=0")])), [UnseenReason::Active]);
}

#[test]
fn behind_nat_connections_are_matched_by_count_and_host() {
    let proxy = [behind_nat(1), behind_nat(2)];
    let with = |extra: &[String]| {
        let list = |fields| {
            let own = [line(11, OWN_HOST, fields), line(12, OWN_HOST, "")];
            listing(&[&own, extra].concat(), &proxy)
        };
        judged(&[&list(""), &list("idle=0")])
    };
    assert_eq!(with(&[]), Coverage { seen: 2, total: 2, ..Coverage::default() });
    assert!(with(&[line(13, OTHER_HOST, "")]).is_complete());
    assert_eq!(reasons(&with(&[line(13, OWN_HOST, "")])), [UnseenReason::Indistinguishable]);
}

#[test]
fn behind_nat_a_newer_connection_does_not_stand_in_for_a_foreign_one() {
    let first = listing(&[line(9, OWN_HOST, "")], &[behind_nat(1)]);
    let second = listing(&[line(9, OWN_HOST, "idle=0")], &[behind_nat(2)]);
    assert_eq!(reasons(&judged(&[&first, &second])), [UnseenReason::Active]);
}

#[test]
fn a_client_of_the_proxy_is_unseen_where_its_relay_cannot_know_its_keys() {
    use UnseenReason::{BlockedBeforeWatch, Tracking};
    for (fields, may_block_unseen, reason) in [
        ("flags=b cmd=blpop", false, None),
        ("flags=b cmd=blpop", true, Some(BlockedBeforeWatch)),
        ("flags=b cmd=module.wait", false, Some(BlockedBeforeWatch)),
        ("flags=b cmd=ft.search idle=0", false, None),
        ("flags=t", false, Some(Tracking)),
    ] {
        let proxy = [ProxyConnection { may_block_unseen, ..direct(1) }];
        let list = listing(&[line(1, OWN_HOST, fields)], &proxy);
        assert_eq!(reasons(&judged(&[&list, &list])), reason.as_slice(), "{fields}");
    }
}

#[test]
fn a_restart_a_failover_or_a_reset_voids_the_evidence() {
    let first = listing(&[], &[]);
    let after = |stats| begin(&first).add(Listing { stats, ..first.clone() });
    let same = || first.stats.clone();
    assert_eq!(after(Stats { run_id: Some("b".into()), ..same() }), Err(ServerGap::Restarted));
    assert_eq!(after(Stats { role: "slave".into(), ..same() }), Err(ServerGap::RoleChanged));
    assert_eq!(after(Stats { connections_received: 1, ..same() }), Err(ServerGap::StatsReset));
}

#[test]
fn only_a_few_unseen_clients_are_named() {
    let lines: Vec<String> = (1..=500).map(|id| line(id, OTHER_HOST, "flags=b")).collect();
    let list = listing(&lines, &[]);
    let coverage = judged(&[&list, &list]);
    assert_eq!(coverage.unseen.len(), MOST_NAMED);
    assert_eq!(coverage.unseen_lines(3).last().unwrap(), "497 more clients");
}
