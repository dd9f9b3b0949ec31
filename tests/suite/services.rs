//! Every job on Kvrocks, and on stand-ins that each forbid what one managed service forbids. A stand-in
//! is a real server with commands taken away, behind a relay that edits its INFO.

use std::process::{Command, Stdio};

use slacktide::demo::{Process, Server, free_port};

use crate::stand_ins::answering;
use crate::support::{Ask, Home, connect, eventually, server, try_call};

const KEYS: u64 = 6000;
const ADMIN_COMMANDS: &str =
    "BGSAVE SAVE DEBUG MIGRATE REPLICAOF SLAVEOF SHUTDOWN SYNC PSYNC CONFIG";

/// Where a service differs from plain Redis.
#[derive(Default)]
struct Service {
    lacks: &'static str,
    hidden_in_info: &'static [&'static str],
    most_arguments: Option<usize>,
    is_cluster: bool,
}

impl Service {
    /// Gives the real server, on which a command that the service lacks is named `x-COMMAND`.
    fn start(self) -> (Server, String) {
        let lacking = ADMIN_COMMANDS.split(' ').chain(self.lacks.split_whitespace());
        let mut config: String =
            lacking.map(|name| format!("rename-command {name} x-{name}\n")).collect();
        config += if self.is_cluster { "cluster-enabled yes" } else { "" };
        let real = server(&format!("maxmemory 1gb\nmaxmemory-policy volatile-lru\n{config}"));
        let behind = real.address();
        let address = answering(
            move || behind.clone(),
            move |words, behind| match &words[0][..] {
                _ if self.most_arguments.is_some_and(|most| words.len() > most) => {
                    Ok(b"-ERR too many arguments\r\n".into())
                }
                b"INFO" => behind.ask_without(words, self.hidden_in_info),
                _ => behind.ask(words),
            },
        )
        .unwrap();
        if self.is_cluster {
            real.run(&format!(
                "x-CONFIG SET cluster-announce-port {}",
                address.rsplit(':').next().unwrap()
            ));
            real.serve_all_slots();
        }
        (real, address)
    }
}

/// Leaves a sidecar's state directory, and the server with `live:` keys only.
fn run_every_job(address: &str, restore_flags: &str) -> Home {
    let home = Home::new();
    let sidecar = home.serve(&format!("--upstream {address}"));
    let mut app = connect(&format!("redis://{}", sidecar.presence.listen));
    let mut writes = redis::pipe();
    for number in 0..KEYS {
        writes.set(format!("dead:{number}"), number).ignore();
    }
    for number in 0..100 {
        writes.set(format!("live:{number}"), "v").hset(format!("hash:{number}"), "field", number);
    }
    writes.set("hash:giant", vec![1u8; 1_100_000]).exec(&mut app).unwrap();
    let mut count = |pattern: &str| {
        try_call::<Vec<String>>(&mut app, &format!("KEYS {pattern}")).unwrap().len() as u64
    };

    home.run("sample --samples 1000").exits(0).says("dead:");
    let dry_run = home.job("purge --prefix dead: --backup dead");
    assert_eq!(dry_run["matched"], KEYS);
    assert_eq!(home.job(&format!("apply {}", dry_run["id"]))["changed"], KEYS);
    assert_eq!(count("dead:*"), 0);
    assert_eq!(home.job(&format!("restore dead --execute {restore_flags}"))["changed"], KEYS);

    let hashes = home.run("purge --prefix hash: --backup hashes --execute --json").exits(1).json();
    assert!(hashes["changed"] == 100 && hashes["refused"] == 1, "{hashes}");
    assert_eq!(home.job(&format!("restore hashes --execute {restore_flags}"))["changed"], 100);
    assert_eq!(home.job("purge --prefix hash: --type hash --execute")["changed"], 100);

    assert_eq!(home.job("expire --prefix dead:1 --ttl 1h --execute")["changed"], 1111);
    assert_eq!(home.job("purge --prefix dead: --no-ttl --execute")["changed"], KEYS - 1111);
    home.write("list", "dead:1\nhash:giant\nabsent\n");
    assert_eq!(home.job("purge --keys-from list --execute --log listed")["missing"], 1);
    assert_eq!(home.sorted_lines("listed"), ["dead:1", "hash:giant"]);
    assert_eq!(
        home.job(&format!("purge --prefix dead: --execute --upstream {address}"))["changed"],
        1110
    );
    assert_eq!((count("*"), count("live:*")), (100, 100));
    assert_eq!(home.job("status")["servers"][0]["error"], serde_json::Value::Null);
    home
}

fn assert_matches_all(home: &Home, address: &str, flags: &str) {
    let dry_run = format!("purge --prefix live: --upstream {address} {flags}");
    eventually("every key to match", || home.job(&dry_run)["matched"] == 100);
}

/// A job that needs what the service lacks names it, and changes nothing.
fn assert_refused(home: &Home, address: &str, flags: &str, cause: &str) {
    let job =
        home.run(&format!("purge --prefix live: --execute --json --upstream {address} {flags}"));
    assert_eq!(job.exits(1).says(cause).json()["changed"], 0);
}

#[test]
fn every_job_works_on_a_stand_in_for_elasticache() {
    let (_server, address) = Service::default().start();
    let home = run_every_job(&address, "");
    assert_matches_all(&home, &address, "--larger-than 1 --idle-over 1s");
}

#[test]
fn every_job_works_on_a_stand_in_for_elasticache_serverless() {
    let service = Service {
        lacks: "OBJECT MEMORY",
        hidden_in_info: &[
            "used_",
            "maxmemory",
            "allocator",
            "run_id",
            "maxclients",
            "master_repl",
            "multiplexing",
        ],
        most_arguments: Some(3999),
        is_cluster: true,
    };
    let (_server, address) = service.start();
    let home = run_every_job(&address, "--allow-eviction");
    assert_refused(&home, &address, "--larger-than 1", "needs MEMORY USAGE");
    assert_refused(&home, &address, "--idle-over 1s --trust-idle", "needs OBJECT IDLETIME");
}

#[test]
fn every_job_works_on_a_stand_in_for_memorystore() {
    let (_server, address) = Service { lacks: "OBJECT COMMAND", ..Service::default() }.start();
    let home = run_every_job(&address, "");
    assert_refused(&home, &address, "--idle-over 1s --trust-idle", "needs OBJECT IDLETIME");
    assert_matches_all(&home, &address, "--larger-than 1");
    let _sidecar = home.serve(&format!("--upstream {address}"));
    home.run("purge --prefix live: --if-unused --execute").exits(1).says("COMMAND");
}

#[test]
fn every_job_works_on_a_stand_in_for_redis_cloud() {
    let service =
        Service { hidden_in_info: &["maxmemory:", "maxmemory_human"], ..Service::default() };
    let (_server, address) = service.start();
    let home = run_every_job(&address, "--allow-eviction");
    home.run(&format!("restore dead --execute --upstream {address}"))
        .exits(1)
        .says("--allow-eviction");
    assert_matches_all(&home, &address, "--larger-than 1 --idle-over 1s");
    home.write("config", "[policy.room]\nmemory_over = '90%'\njob.task = 'sample'");
    let sidecar = home.serve(&format!("--upstream {address} --config config"));
    eventually("a warning", || sidecar.log().contains("the policy room will never run"));
    home.run("status").says("INFO does not tell the server's maxmemory");
}

#[test]
#[ignore = "needs Kvrocks: run scripts/test-clients"]
fn every_job_works_on_kvrocks() {
    let data = Home::new();
    let port = free_port().to_string();
    let mut kvrocks = Command::new("kvrocks");
    kvrocks.args(["--bind", "127.0.0.1", "--port", &port, "--dir"]).arg(data.path("data"));
    let _kvrocks = Process::spawn(kvrocks.stdout(Stdio::null())).unwrap();
    let address = format!("127.0.0.1:{port}");
    eventually("Kvrocks to start", || std::net::TcpStream::connect(&address).is_ok());
    let home = run_every_job(&address, "");
    assert_refused(&home, &address, "--larger-than 1", "needs MEMORY USAGE");
    assert_refused(&home, &address, "--idle-over 1s", "--idle-over cannot tell");
    home.run(&format!("purge --all --larger-than 1 --upstream {address}"))
        .exits(1)
        .says("needs MEMORY USAGE");
    try_call::<String>(&mut connect(&format!("redis://{address}")), "XADD live:stream * a 1")
        .unwrap();
    let purge = format!("purge --all --execute --backup all --json --upstream {address}");
    assert_eq!(home.run(&purge).exits(1).says("cannot DUMP").json()["changed"], 100);
}

#[test]
fn a_type_or_a_blocking_command_that_only_the_server_knows_works() {
    let real = server("rename-command BLPOP BNEWPOP");
    real.run("SET a 1");
    real.run("SADD b 1");
    let behind = real.address();
    let address = answering(
        move || behind.clone(),
        |words, behind| match (&words[0][..], words.len()) {
            (b"COMMAND", 1) => {
                Ok(b"*1\r\n*3\r\n$7\r\nbnewpop\r\n:-3\r\n*1\r\n+blocking\r\n".into())
            }
            (b"TYPE", _) if words[1] == b"a" => Ok(b"+ReJSON-RL\r\n".into()),
            _ => behind.ask(words),
        },
    )
    .unwrap();
    let home = Home::new();
    let sidecar = home.serve(&format!("--upstream {address}"));
    assert_eq!(home.job("purge --all --type ReJSON-RL")["examples"], serde_json::json!(["a"]));
    home.run("purge --all --type jsno").says("no type jsno").says("ReJSON-RL, set");
    assert_eq!(home.job("purge --all --type vectorset --execute")["changed"], 0);

    let mut app = connect(&format!("redis://{}", sidecar.presence.listen));
    let timed = || home.job("status")["servers"][0]["client_samples"].clone();
    eventually("a request to be timed", || {
        try_call::<()>(&mut app, "PING").is_ok() && timed() != 0
    });
    eventually("a second of waits that are not timed", || {
        try_call::<()>(&mut app, "BNEWPOP queue 0.01").is_ok() && timed() == 0
    });
}

#[test]
fn the_probe_follows_an_address_to_its_new_primary_and_tells_of_a_replica() {
    let (old, new, home) = (server(""), server(""), Home::new());
    let target = std::sync::Arc::new(parking_lot::Mutex::new(old.address()));
    let its_target = target.clone();
    let address =
        answering(move || its_target.lock().clone(), |words, behind| behind.ask(words)).unwrap();
    let _sidecar = home.serve(&format!("--upstream {address}"));
    old.run(&format!("REPLICAOF 127.0.0.1 {}", new.port));
    eventually("a replica", || {
        home.run("status").stdout.contains("a replica, which takes no writes")
    });
    *target.lock() = new.address();
    eventually("the new primary", || home.job("status")["servers"][0]["is_replica"] == false);
    assert!(new.call::<String>("CLIENT LIST").contains("slacktide-probe"));
}

#[test]
fn a_server_that_is_loading_is_shown_as_such() {
    let stack = crate::support::Stack::over(server("key-load-delay 20000\nrdbcompression no"), "");
    // A server that loads answers only after every 2 MB.
    stack.server.for_each(1500, "redis.call('SETRANGE', i, 50000, 'x')");
    let mut admin = crate::support::Raw::to(&stack.server.address());
    admin.send("DEBUG RELOAD\n");
    eventually("loading", || stack.run("status").stdout.contains("loading its data"));
    let metrics = crate::admin::http(&stack, "GET /metrics", "", "");
    assert!(
        metrics.contains(&format!("server_loading{{server=\"{}\"}} 1", stack.server.address())),
        "{metrics}"
    );
}

#[test]
fn an_announced_name_that_leads_nowhere_does_not_hide_the_address() {
    let (node, home) = (server("cluster-enabled yes\ncluster-announce-ip 127.0.0.1"), Home::new());
    node.serve_all_slots();
    // Before 7.0 a node has no name, and then this only shows that a cluster works.
    try_call::<()>(&mut node.connect().unwrap(), "CONFIG SET cluster-announce-hostname 127.0.0.2")
        .ok();
    let _taken = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None)
        .and_then(|it| {
            it.bind(&std::net::SocketAddr::from(([127, 0, 0, 2], node.port)).into()).map(|()| it)
        })
        .unwrap();
    let sidecar = home.serve(&format!("--upstream {}", node.address()));
    assert_eq!(
        try_call(&mut connect(&format!("redis://{}", sidecar.presence.listen)), "INCR a"),
        Ok(1)
    );
    assert_eq!(home.job("purge --all --execute")["changed"], 1);
}

/// Where COUNT counts matches, as on Dragonfly, a SCAN that matches nothing walks the whole keyspace.
#[test]
fn a_look_alike_gets_no_scan_that_matches_nothing() {
    let (real, home) = (server(""), Home::new());
    real.fill("dead:", 20_000).unwrap();
    let behind = real.address();
    let (tell, told) = std::sync::mpsc::channel();
    let address = answering(
        move || behind.clone(),
        move |words, behind| {
            if words[0] == b"SCAN" {
                tell.send(words.get(3).cloned()).ok();
            }
            match &words[0][..] {
                b"PING" => Ok(b"-NOPERM no permissions to run the 'ping' command\r\n".into()),
                _ => behind.ask_without(words, &["multiplexing_api"]),
            }
        },
    );
    let purge = format!("purge --prefix dead: --execute --upstream {}", address.unwrap());
    assert_eq!(home.job(&purge)["changed"], 20_000);
    let fourth_words: std::collections::BTreeSet<_> = told.try_iter().flatten().collect();
    assert_eq!(fourth_words, [b"1".to_vec(), b"dead:*".to_vec()].into());
}
