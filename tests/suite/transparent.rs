//! A client gets the bytes that the server would have sent it.

use std::io::{Read, Write};
use std::net::Shutdown;

use slacktide::upstream::pack;

use crate::support::{Ask, Raw, Stack, eventually, try_call, words};

/// Sends `stream` in random pieces, directly and then through the proxy, on an empty server.
fn assert_same_replies(stack: &Stack, stream: &[u8], seed: u64) {
    let [direct, proxied] = [stack.server.address(), stack.proxy()].map(|address| {
        stack.server.run("FLUSHALL");
        let (mut client, mut random, mut rest) =
            (Raw::to(&address), fastrand::Rng::with_seed(seed), stream);
        while !rest.is_empty() {
            client.send(rest.split_off(..random.usize(1..=rest.len().min(200))).unwrap());
        }
        // HELLO tells each connection its own id.
        let replies = client.rest();
        let lines: Vec<&str> = replies.split("\r\n").collect();
        lines
            .windows(2)
            .map(|pair| if pair[0] == "id" { "" } else { pair[1] })
            .chain([lines[0]])
            .collect::<Vec<_>>()
            .join("\n")
    });
    assert!(direct.len() > 4, "the server said nothing");
    assert_eq!(direct, proxied, "seed {seed}");
}

#[test]
fn each_protocol_feature_gives_the_same_bytes() {
    let stack = Stack::new();
    for stream in [
        "PING\n\r\n*0\r\n*-1\r\nSET \"a b\" 'c'\r\nGET \"a b\"\nQUIT\n",
        "HELLO 3\nHSET h a 1\nHGETALL h\nZADD z 1.5 m\nZSCORE z m\nGET none\nDEBUG PROTOCOL attrib\nQUIT\n",
        "SELECT 3\nMULTI\nINCR n\nBLPOP q 0\nEXEC\nSELECT 99\nEVAL \"return {1,{2,'x'}}\" 0\nQUIT\n",
        "CLIENT REPLY OFF\nINCR n\nCLIENT REPLY ON\nCLIENT REPLY SKIP\nINCR n\nGET n\nQUIT\n",
        "SUBSCRIBE a b\nPING\nGET x\nUNSUBSCRIBE a\nRESET\nGET x\nQUIT\n",
        "HELLO 3\nCLIENT TRACKING ON\nGET k\nSET k 1\nGET k\nQUIT\n",
        "AUTH nobody\nNOSUCH command\nJSON.NOSUCH a $\nQUIT\n",
        // Not a bad bulk length, which Redis 8 never answers if it comes in a later read.
        "PING\n*x\r\n",
        "*2147483648\r\n",
    ] {
        assert_same_replies(&stack, stream.as_bytes(), 1);
    }
}

#[test]
fn random_command_streams_give_the_same_bytes() {
    const COMMANDS: [&str; 22] = [
        "GET K",
        "SET K V",
        "APPEND K V",
        "INCR K",
        "DEL K K",
        "RPUSH K V V",
        "LRANGE K 0 -1",
        "MGET K K",
        "HSET K f V",
        "HGETALL K",
        "ZADD K 1.5 V",
        "ZRANGE K 0 -1 WITHSCORES",
        "MULTI",
        "EXEC",
        "DISCARD",
        "HELLO 3",
        "HELLO 2",
        "SELECT 1",
        "ECHO V",
        "NOSUCH K",
        "CLIENT REPLY SKIP",
        "EVAL return(ARGV) 0 V V",
    ];
    let stack = Stack::new();
    for seed in 0..40 {
        let (mut random, mut stream) = (fastrand::Rng::with_seed(seed), Vec::new());
        for _ in 0..150 {
            let command = random.choice(COMMANDS).unwrap();
            let fill = |word: String| match &word[..] {
                "K" => format!("k{}", random.u8(..6)).into_bytes(),
                "V" => (0..random.usize(..40))
                    .map(|_| random.choice(*b"\r\n*$-:1a\0\xff").unwrap())
                    .collect(),
                _ => word.into_bytes(),
            };
            let words: Vec<Vec<u8>> = words(command).into_iter().map(fill).collect();
            pack(&mut stream, words.iter().map(Vec::as_slice));
        }
        // A server that skips QUIT's reply never closes.
        stream.extend(b"PING\r\nQUIT\r\n");
        assert_same_replies(&stack, &stream, seed);
    }
}

#[test]
fn messages_blocked_replies_and_the_monitor_feed_arrive() {
    let stack = Stack::new();
    let [mut subscriber, mut blocked, mut monitor] = [(); 3].map(|()| Raw::to(&stack.proxy()));
    monitor.send("MONITOR\n").until("+OK\r\n");
    subscriber.send("SUBSCRIBE news\n").until(":1\r\n");
    blocked.send("BLPOP queue 0\nECHO behind\n");
    stack.server.run("PUBLISH news hello");
    stack.server.run("RPUSH queue item");
    subscriber.until("hello\r\n");
    assert!(blocked.until("behind\r\n").contains("item"));
    monitor.until("\"RPUSH\" \"queue\" \"item\"\r\n");
}

#[test]
fn a_half_closed_client_gets_its_replies_and_frees_the_server() {
    let stack = Stack::new();
    let mut client = Raw::to(&stack.proxy());
    client.send("ECHO last\nBLPOP queue 0\n");
    eventually("the client to block", || stack.server.info("clients").is("blocked_clients", "1"));
    client.0.shutdown(Shutdown::Write).unwrap();
    assert_eq!(client.rest(), "$4\r\nlast\r\n");
    assert!(stack.server.info("clients").is("blocked_clients", "0"));
}

#[test]
fn a_huge_pipeline_sent_before_any_read_does_not_deadlock() {
    let (stack, requests) = (Stack::new(), 400_000);
    let mut client = Raw::to(&stack.proxy());
    client.send(format!("ECHO {}\r\n", "x".repeat(100)).repeat(requests)).send("QUIT\r\n");
    assert_eq!(client.rest().len(), requests * 108 + 5);
}

#[test]
fn a_512_mb_value_passes_both_ways_in_flat_memory() {
    const MEGABYTE: usize = 1 << 20;
    let stack = Stack::new();
    let (mut client, block) =
        (Raw::to(&stack.proxy()), (0..MEGABYTE).map(|at| at as u8).collect::<Vec<_>>());
    client.send(format!("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n${}\r\n", 512 * MEGABYTE));
    (0..512).for_each(|_| client.0.write_all(&block).unwrap());
    client.send("\r\nGET k\r\n").until("+OK\r\n$536870912\r\n");
    let mut read = vec![0; MEGABYTE];
    for _ in 0..512 {
        client.0.read_exact(&mut read).unwrap();
        assert!(read == block);
    }
    assert!(crate::support::memory(stack.sidecar.presence.pid) < 60_000);
}

#[test]
fn a_replica_syncs_through_the_proxy() {
    let stack = Stack::filled(1000);
    stack.server.run("CONFIG SET repl-diskless-sync-delay 0");
    let replica = crate::support::server(&format!("replicaof {}", stack.proxy().replace(':', " ")));
    eventually("the full sync", || replica.info("replication").is("master_link_status", "up"));
    try_call::<()>(&mut stack.client(), "SET after sync").unwrap();
    eventually("the stream", || replica.size() == 1101);
}
