//! CPU per request beside HAProxy and twemproxy, each with one thread.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use slacktide::demo::{Process, await_condition, free_port};

use crate::rig::{Rig, call, cpu_time, for_each, run};
use crate::trial::median;

const ROUNDS: usize = 3;
/// A name, the number of requests, and redis-benchmark's flags.
pub const WORKLOADS: [(&str, u32, &str); 6] = [
    ("GET, 1 client", 20_000, "-c 1 GET live:1"),
    ("GET, 50 clients", 60_000, "-c 50 GET live:1"),
    ("GET, 50 clients, pipeline 16", 800_000, "-c 50 -P 16 GET live:1"),
    ("LRANGE of 100", 30_000, "-c 50 LRANGE list 0 99"),
    ("SET of 100 kB", 12_000, "-c 50 -t set -d 100000"),
    ("GET of 100 kB", 12_000, "-c 50 GET large"),
];

fn start(
    command: &mut Command,
    config: &std::path::Path,
    text: &str,
    port: u16,
) -> Result<Process> {
    std::fs::write(config, text)?;
    let process = Process::spawn(command.arg(config).stdout(Stdio::null()).stderr(Stdio::null()))?;
    await_condition("a proxy to listen", || Ok(TcpStream::connect(("127.0.0.1", port)).ok()))?;
    Ok(process)
}

/// The process's CPU per request, and the time that the requests took per request, in µs.
pub fn measure(pid: u32, port: u16, requests: u32, flags: &str) -> Result<(f64, f64)> {
    let before = cpu_time(pid)?;
    let fixed = ["--csv", "-p", &port.to_string(), "-n", &requests.to_string()];
    let csv = run(Command::new("redis-benchmark").args(fixed).args(flags.split(' ')))?;
    let per_second: f64 =
        csv.lines().last().and_then(|line| line.split('"').nth(3)).context("no result")?.parse()?;
    Ok(((cpu_time(pid)? - before).as_secs_f64() * 1e6 / f64::from(requests), 1e6 / per_second))
}

pub fn cpu_per_request() -> Result<()> {
    let rig = Rig::start(1000)?;
    for_each(&rig.server, 100, "redis.call('RPUSH', 'list', 'item' .. i)")?;
    call::<()>(&rig.server, "SETRANGE large 99999 x")?;
    let (server, folder) = (rig.server.address(), rig.state_dir.path());
    let ports = [rig.proxy_port()?, free_port(), free_port()];
    let text = format!(
        "global\n nbthread 1\n maxconn 1000\nlisten redis\n mode tcp\n timeout connect 1s\n timeout client 1h\n \
         timeout server 1h\n bind 127.0.0.1:{}\n server one {server}\n",
        ports[1]
    );
    let haproxy = start(
        Command::new("haproxy").args(["-db", "-f"]),
        &folder.join("haproxy.cfg"),
        &text,
        ports[1],
    )?;
    let text = format!(
        "pool:\n  listen: 127.0.0.1:{}\n  redis: true\n  servers:\n   - {server}:1\n",
        ports[2]
    );
    let mut command = Command::new("nutcracker");
    command.args(["-a", "127.0.0.1", "-s", &free_port().to_string(), "-c"]);
    let twemproxy = start(&mut command, &folder.join("nutcracker.yml"), &text, ports[2])?;
    let pids = [rig.sidecar.presence.pid, haproxy.0.id(), twemproxy.0.id()];

    println!(
        "| Workload | slacktide, µs | HAProxy | twemproxy | to the better |\n|---|--:|--:|--:|--:|"
    );
    let mut added = Vec::new();
    for (name, requests, flags) in WORKLOADS {
        let mut runs = [const { Vec::new() }; 3];
        for proxy in (0..3).cycle().take(3 * ROUNDS) {
            runs[proxy].push(measure(pids[proxy], ports[proxy], requests, flags)?);
        }
        let [ours, ha, twem] = runs.each_ref().map(|runs| median(runs.iter().map(|run| run.0)));
        println!("| {name} | {ours:.2} | {ha:.2} | {twem:.2} | {:.2} |", ours / ha.min(twem));
        if added.is_empty() {
            let direct =
                (0..ROUNDS).map(|_| Ok(measure(pids[0], rig.server.port, requests, flags)?.1));
            let direct = median(direct.collect::<Result<Vec<_>>>()?);
            added.extend(runs.iter().map(|runs| median(runs.iter().map(|run| run.1)) - direct));
        }
    }
    println!("\nadded to one client's round trip, µs, in the same order: {added:.1?}");
    Ok(())
}
