//! Purges that are hard to pace, each beside the redis-py loop, on one core and with spare ones.

use std::time::Duration;

use anyhow::Result;
use slacktide::demo::{Load, Server, await_condition};
use slacktide::upstream::{Info, pack};

use crate::peers::{PEER_TIME, python, python_trial, shell};
use crate::purge::PURGE;
use crate::rig::{
    CLIENT_CORE, Cores, MILLION, Rig, TARGET, arguments, beside, call, for_each, pin, server_on,
    slacktide,
};
use crate::stand_ins::delayed_after;
use crate::trial::{Trial, Work, best_holding, heading, median, print_ratio, timed};

const ROUNDS: usize = 3;
/// The allocator gives pages back for ten seconds.
const AFTERMATH: Duration = Duration::from_secs(10);

type Case = fn(Cores) -> Result<()>;

const CASES: [(&str, Case); 9] = [
    ("plain", plain),
    ("crowded", crowded),
    ("sorted-sets", sorted_sets),
    ("hashes", hashes),
    ("slow-writes", slow_writes),
    ("replica", replica_with_aof),
    ("writes", writing_clients),
    ("bursts", bursts),
    ("mixed", mixed_sizes),
];

/// The arguments pick cases by their names, and `one` or `spare` the server's cores.
pub fn run() -> Result<()> {
    let picked: Vec<String> = arguments().collect();
    let is_picked = |name: &str| picked.iter().any(|it| it == name);
    let picks_cases = CASES.iter().any(|(name, _)| is_picked(name));
    for (name, case) in CASES.into_iter().filter(|(name, _)| !picks_cases || is_picked(name)) {
        for (cores, other) in [(Cores::One, "spare"), (Cores::Spare, "one")] {
            if !is_picked(other) {
                println!("\n## {name}, {cores:?}\n");
                heading();
                case(cores)?;
            }
        }
    }
    Ok(())
}

fn await_freed(rig: &Rig) -> Result<()> {
    let mut connection = rig.server.connect()?;
    await_condition("the server to free all", || {
        let info: String = redis::cmd("INFO").arg("memory").query(&mut connection)?;
        Ok(Info::from(info).is("lazyfree_pending_objects", "0").then_some(()))
    })
}

fn in_sidecar(rig: &Rig) -> Result<Trial> {
    let purge = || {
        let changed = rig.job(PURGE)?.changed;
        await_freed(rig).map(|()| changed)
    };
    Trial::run(rig, "slacktide", &rig.proxy(), || timed(purge))
}

/// It is stopped after ten seconds.
fn with_no_sidecar(rig: &Rig, upstream: &str, name: &str, target: &str) -> Result<Trial> {
    let (program, state_dir) = (slacktide().get_program().to_owned(), rig.state_dir.path());
    let flags = format!("--upstream {upstream} --target {target} --state-dir {state_dir:?}");
    let purge = || {
        let before = rig.size()?;
        shell(&format!("timeout 10 {program:?} {PURGE} {flags} || [ $? = 124 ]"))?;
        Ok(before - rig.size()?)
    };
    Trial::run(rig, name, &rig.direct, || timed(purge))
}

/// The loop's time runs until the server has freed what it deleted.
fn in_loop(rig: &Rig, count: u64) -> Result<Trial> {
    Trial::run(rig, &format!("redis-py loop, count {count}"), &rig.direct, || {
        let before = rig.size()?;
        let start = python(rig, "scan_unlink", count, PEER_TIME)?.start;
        let freed = timed(|| await_freed(rig).map(|()| 0))?;
        Ok(Work { span: start..freed.span.end, keys: before - rig.size()? })
    })
}

/// slacktide and the loop take turns, so that a drift in the machine's speed meets both.
fn compare(
    rig: &Rig,
    fill: impl Fn() -> Result<()>,
    ours: impl Fn(&Rig) -> Result<Trial>,
    counts: [u64; ROUNDS],
) -> Result<()> {
    let (mut own, mut loops) = (Vec::new(), Vec::new());
    let refill = || {
        fill()?;
        call::<()>(&rig.server, "MEMORY PURGE")?;
        rig.finish_rehashing()
    };
    for count in counts {
        refill()?;
        loops.push(in_loop(rig, count)?);
        refill()?;
        own.push(ours(rig)?.rate());
    }
    println!();
    print_ratio(median(own), best_holding(&loops));
    Ok(())
}

fn strings(rig: &Rig, counts: [u64; ROUNDS]) -> Result<()> {
    compare(rig, || rig.populate("dead", rig.live_keys), in_sidecar, counts)
}

fn plain(cores: Cores) -> Result<()> {
    strings(&Rig::over(server_on(cores, "")?, 2 * MILLION)?, [600, 1200, 2400])
}

/// The clients' own load generator takes most of the core that slacktide runs on. A number among
/// the arguments is their requests a second, for a machine that cannot serve 70,000.
fn crowded(cores: Cores) -> Result<()> {
    let mut rig = Rig::over(server_on(cores, "")?, MILLION / 2)?;
    rig.requests_per_second = arguments().find_map(|it| it.parse().ok()).unwrap_or(70_000.0);
    rig.noise_limit = TARGET;
    let ours = |rig: &Rig| with_no_sidecar(rig, &rig.direct, "slacktide --upstream", "1ms");
    compare(&rig, || rig.populate("dead", MILLION / 2), ours, [300, 600, 1200])
}

fn copies_of_model(rig: &Rig, keys: u64, counts: [u64; ROUNDS]) -> Result<()> {
    let fill = || for_each(&rig.server, keys, "redis.call('COPY', 'model', 'dead:' .. i)");
    compare(rig, fill, in_sidecar, counts)?;
    println!("then, while the allocator gives pages back:");
    Trial::no_job(rig, AFTERMATH).map(drop)
}

fn sorted_sets(cores: Cores) -> Result<()> {
    let rig = Rig::over(server_on(cores, "")?, 5000)?;
    for_each(&rig.server, 2000, "redis.call('ZADD', 'model', i, 'member:' .. i)")?;
    copies_of_model(&rig, 5000, [10, 100, 800])
}

fn hashes(cores: Cores) -> Result<()> {
    let rig = Rig::over(server_on(cores, "")?, 20_000)?;
    for_each(&rig.server, 60, "redis.call('HSET', 'model', i, string.rep('x', 1000))")?;
    copies_of_model(&rig, 20_000, [10, 25, 60])
}

/// The clients go round the stand-in, and judge the server's own time.
fn slow_writes(cores: Cores) -> Result<()> {
    let mut rig = Rig::over(server_on(cores, "")?, MILLION / 2)?;
    rig.requests_per_second = 2000.0;
    let mut rates = [const { Vec::new() }; 2];
    let delays = [("3 ms added to writes", "UNLINK"), ("3 ms added to everything", "")];
    for _ in 0..ROUNDS {
        for (rates, (name, word)) in rates.iter_mut().zip(delays) {
            let address = delayed_after(rig.server.address(), word, Duration::from_millis(3))?;
            rig.populate("dead", MILLION / 2)?;
            rig.finish_rehashing()?;
            rates.push(with_no_sidecar(&rig, &address, name, "auto")?.rate());
        }
    }
    let [writes, everything] = rates.map(median);
    println!("\n{:.2} of the rate with 3 ms added to everything", writes / everything);
    rig.direct = delayed_after(rig.server.address(), "UNLINK", Duration::from_millis(3))?;
    rig.populate("dead", MILLION / 2)?;
    print_ratio(writes, &python_trial(&rig, "scan_unlink", 800, PEER_TIME)?);
    Ok(())
}

/// The replica shares the clients' core.
fn replica_with_aof(cores: Cores) -> Result<()> {
    let aof = "appendonly yes\nauto-aof-rewrite-percentage 0\nrepl-diskless-sync-delay 0";
    let rig = Rig::over(server_on(cores, aof)?, MILLION)?;
    let replica = Server::start(&format!("replicaof {}", rig.direct.replace(':', " ")))?;
    let pid = replica.process.0.id();
    pin(pid, CLIENT_CORE)?;
    rustix::process::setpriority_process(rustix::process::Pid::from_raw(pid as i32), 0)?;
    let fill = || {
        rig.server.fill("dead:", MILLION)?;
        let is_in_step =
            || Ok((call::<u64>(&replica, "DBSIZE").ok() == Some(rig.size()?)).then_some(()));
        await_condition("the replica", is_in_step)
    };
    compare(&rig, fill, in_sidecar, [300, 600, 1200])
}

fn writing_clients(cores: Cores) -> Result<()> {
    let rig = Rig { is_writing: true, ..Rig::over(server_on(cores, "")?, MILLION)? };
    strings(&rig, [300, 600, 1200])
}

/// For a fifth of each half second, scripts take about a third of the server's time.
fn bursts(cores: Cores) -> Result<()> {
    let rig = Rig::over(server_on(cores, "")?, MILLION)?;
    let burst = || {
        std::thread::sleep(Duration::from_millis(400));
        let script =
            |out: &mut Vec<u8>| pack(out, [&b"EVAL"[..], b"for i = 1, 10000 do end", b"0"]);
        let load = Load::start(&rig.direct, 5000.0, script)?;
        std::thread::sleep(Duration::from_millis(100));
        load.finish().map(drop)
    };
    beside(burst, || strings(&rig, [300, 600, 1200]))
}

/// Among small strings, one key in 100 is a 20 kB hash, and one in 2,000 a sorted set of 2,000.
fn mixed_sizes(cores: Cores) -> Result<()> {
    let rig = Rig::over(server_on(cores, "")?, MILLION)?;
    for_each(&rig.server, 2000, "redis.call('ZADD', 'sorted', i, 'member:' .. i)")?;
    for_each(&rig.server, 20, "redis.call('HSET', 'hash', i, string.rep('x', 1000))")?;
    let fill = || {
        for_each(&rig.server, 10_000, "redis.call('COPY', 'hash', 'dead:hash:' .. i)")?;
        for_each(&rig.server, 500, "redis.call('COPY', 'sorted', 'dead:sorted:' .. i)")?;
        rig.populate("dead", MILLION)
    };
    compare(&rig, fill, in_sidecar, [150, 400, 900])
}
