//! MEMORY PURGE and the help with a rehash are sent only where they can help, and are allowed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use slacktide::demo::{Load, Server};
use slacktide::upstream::{Info, pack};

use crate::stand_ins::answering;
use crate::support::{Ask, Home, Stack, eventually, server};

/// A server with 100 MB under `dead:`, behind a stand-in that sets how many cores it tells of.
struct LargeValues {
    server: Server,
    home: Home,
    flags: String,
    page_purges: Arc<AtomicU64>,
}

impl LargeValues {
    fn on(cores: u32, config: &str) -> Self {
        let (server, home, page_purges) = (server(""), Home::new(), Arc::new(AtomicU64::new(0)));
        server.for_each(1000, "redis.call('SETRANGE', 'dead:' .. i, 100000, 'x')");
        let (behind, count) = (server.address(), page_purges.clone());
        let arenas = if cores == 1 { 1 } else { 4 * cores };
        let address = answering(
            move || behind.clone(),
            move |words, server| match words.last().map(Vec::as_slice) {
                Some(b"MALLOC-STATS") => server.ask_edited(words, |text| {
                    text.replace("opt.narenas: ", &format!("opt.narenas: {arenas}\n"))
                }),
                last => {
                    count.fetch_add(u64::from(last == Some(b"PURGE")), SeqCst);
                    server.ask(words)
                }
            },
        );
        home.write("config.toml", config);
        let flags = format!("--prefix dead: --config config.toml --upstream {}", address.unwrap());
        Self { server, home, flags, page_purges }
    }

    /// Gives how many MEMORY PURGE calls there have been by its end.
    fn run(&self, job: &str) -> u64 {
        self.home.job(&format!("{job} {}", self.flags));
        self.page_purges.load(SeqCst)
    }
}

#[test]
fn on_one_core_only_deletes_give_empty_pages_back() {
    let values = LargeValues::on(1, "");
    for job in ["purge", "sample", "expire --ttl 1d --execute"] {
        assert_eq!(values.run(job), 0, "{job}");
    }
    assert!(values.run("purge --execute") > 1);
    assert_eq!(values.server.size(), 0);
}

#[test]
fn pages_are_left_alone_where_no_client_waits_for_them_or_the_config_says_so() {
    for (cores, config) in [(4, ""), (1, "memory_purge = false")] {
        let values = LargeValues::on(cores, config);
        assert_eq!((values.run("purge --execute"), values.server.size()), (0, 0));
    }
}

#[test]
fn a_purge_goes_on_where_it_may_not_give_pages_back() {
    let values = LargeValues::on(1, "");
    values.server.run("ACL SETUSER default -memory +memory|malloc-stats");
    let refused = values.run("purge --execute --max-rate 2000");
    assert!((1..=3).contains(&refused) && values.server.size() == 0, "{refused}");
}

#[test]
fn pages_that_someone_else_has_emptied_hold_the_job_and_are_not_purged() {
    let values = LargeValues::on(1, "");
    values.server.for_each(600, "redis.call('SETRANGE', 'other:' .. i, 1000000, 'x')");
    // Every second one, since some allocators give a large unbroken range back at once.
    values.server.for_each(300, "redis.call('DEL', 'other:' .. 2 * i)");
    let _purge = values.home.spawn(&format!("purge --execute --max-rate 100 {}", values.flags));
    values.home.await_hold(1, "reclaiming");
    assert_eq!(values.page_purges.load(SeqCst), 0);
}

/// All 300 would fit in nine batches, whose replies come at once.
#[test]
fn large_collections_are_deleted_no_faster_than_the_server_frees_them() {
    let (server, home) = (server(""), Home::new());
    server.for_each(10_000, "redis.call('ZADD', 'model', i, 'member:' .. i)");
    server.for_each(300, "redis.call('COPY', 'model', 'dead:' .. i)");
    let most_waiting = Arc::new(AtomicU64::new(0));
    let (behind, seen) = (server.address(), most_waiting.clone());
    let address = answering(
        move || behind.clone(),
        move |words, server| match &words[0][..] {
            b"INFO" => server.ask_edited(words, |text| {
                let waiting = Info::from(text.to_owned()).number("lazyfree_pending_objects");
                seen.fetch_max(waiting.unwrap_or(0), SeqCst);
                text.to_owned()
            }),
            _ => server.ask(words),
        },
    );
    home.job(&format!("purge --prefix dead: --execute --upstream {}", address.unwrap()));
    assert_eq!(server.size(), 1);
    assert!((1..100).contains(&most_waiting.load(SeqCst)), "{most_waiting:?}");
}

/// A server whose table has just begun to double, and lone stalls like those of its rehashing.
fn rehashing(config: &str) -> (Stack, Load) {
    let (server, home) = (server("activerehashing no"), Home::new());
    server.fill("live:", (1 << 18) + 10).unwrap();
    server.fill("dead:", 1000).unwrap();
    home.write("config.toml", config);
    let sidecar = home.serve(&format!("--config config.toml --upstream {}", server.address()));
    let stall = |out: &mut Vec<u8>| pack(out, [&b"DEBUG"[..], b"SLEEP", b"0.01"]);
    let load = Load::start(&server.address(), 4.0, stall).unwrap();
    let stack = Stack { sidecar, server, home };
    stack.run("target 3900us").exits(0);
    (stack, load)
}

fn was_sent(stack: &Stack, command: &str) -> bool {
    stack.server.info("commandstats").text(&format!("cmdstat_{command}")).is_some()
}

#[test]
fn a_rehash_is_helped_to_its_end_where_clients_are_late() {
    let (stack, load) = rehashing("");
    let is_rehashing =
        || stack.server.call::<String>("DEBUG HTSTATS 0").contains("rehashing target");
    let version = stack.server.info("server");
    let needs_help =
        version.text("valkey_version").is_none() && version.text("redis_version") < Some("7.4");
    assert!(!needs_help || is_rehashing());
    stack.job("purge --prefix dead: --execute --max-rate 100 --detach");
    if needs_help {
        eventually("help", || was_sent(&stack, "exists"));
    } else {
        eventually("a look", || was_sent(&stack, "memory|stats"));
    }
    load.finish().unwrap();
    stack.run("target 2s").exits(0);
    stack.job("watch 1");
    assert!(!needs_help || !is_rehashing());
    assert_eq!(was_sent(&stack, "exists"), needs_help);
    assert_eq!(stack.server.info("stats").number("keyspace_misses"), Some(0));
}

#[test]
fn a_rehash_gets_no_help_from_a_sample_or_where_the_config_says_so() {
    for (config, job) in
        [("", "sample --full"), ("rehash_help = false", "purge --prefix dead: --execute")]
    {
        let (stack, load) = rehashing(config);
        stack.job(&format!("{job} --max-rate 10 --detach"));
        let seconds = |job: &serde_json::Value| job["seconds"].as_f64().unwrap();
        let held = stack.await_job(1, "lateness", |job| {
            matches!(job["hold"]["reason"].as_str(), Some("backing_off" | "clients_slow"))
        });
        stack.await_job(1, "a second more", |job| seconds(job) > seconds(&held) + 1.0);
        load.finish().unwrap();
        assert!(!was_sent(&stack, "exists") && !was_sent(&stack, "memory|stats"));
    }
}
