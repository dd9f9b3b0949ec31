//! Clients that come in crowds or behave badly, and what the others notice.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Resource, getrlimit};
use slacktide::demo::await_condition;
use slacktide::units::milliseconds;

use crate::proxy::{WORKLOADS, measure};
use crate::purge::{PURGE, refill};
use crate::rig::{
    CLIENT_CORE, MILLION, Rig, SERVER_CORE, beside, call, memory, pin, pinned_server, threads,
};
use crate::trial::timed;

const IDLE_CONNECTIONS: u64 = 10_000;
const OTHER_DESCRIPTORS: u64 = 100;

/// The server gives memory back to the system over ten seconds, on its one core.
const SETTLING: Duration = Duration::from_secs(15);

fn ping(address: &str) -> Result<TcpStream> {
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(b"PING\r\n")?;
    stream.read_exact(&mut [0; 7])?;
    Ok(stream)
}

/// Prints the other clients' p99 over some seconds, and the sidecar's own view of it.
fn watch(rig: &Rig, name: &str) -> Result<()> {
    let (load, client, mut signals) = (rig.load(&rig.proxy())?, rig.client()?, Vec::new());
    let work = timed(|| {
        for _ in 0..10 {
            std::thread::sleep(Duration::from_secs(1));
            signals.extend(client.status()?.servers[0].client_p99_ms);
        }
        Ok(0)
    })?;
    let p99 = milliseconds(load.finish()?.p99(&work.span));
    let megabytes = memory(rig.sidecar.presence.pid, "VmRSS")?;
    println!("| {name} | {p99:.2} | {:.2} | {megabytes:.1} |", crate::trial::median(signals));
    Ok(())
}

pub fn run() -> Result<()> {
    let rig = Rig::start(MILLION)?;
    call::<()>(&rig.server, "CONFIG SET maxclients 11000")?;
    call::<()>(&rig.server, "SETRANGE large 999999 x")?;
    refill(&rig)?;
    rig.job(&format!("{PURGE} --max-rate 5000 --detach"))?;
    println!(
        "| Beside a purge | client p99, ms | as the sidecar sees it | sidecar, MB |\n|---|--:|--:|--:|"
    );
    watch(&rig, "nothing")?;
    let churn = || ping(&rig.proxy()).map(|_| std::thread::sleep(Duration::from_millis(2)));
    beside(churn, || watch(&rig, "a new connection every 2 ms"))?;
    let mut stream = ping(&rig.proxy())?;
    stream.write_all(b"*2147483647\r\n")?;
    watch(&rig, "a header of 2^31 - 1 elements")?;
    stream = ping(&rig.proxy())?;
    stream.write_all(("GET large\r\n".repeat(10_000) + "SET asked 1\r\n").as_bytes())?;
    // The server stalls while it makes these replies, as it does with no proxy.
    await_condition("the replies", || call::<Option<u8>>(&rig.server, "GET asked"))?;
    watch(&rig, "a client that has asked for 10 GB and never reads")?;
    drop(stream);
    std::thread::sleep(SETTLING);
    watch(&rig, "nothing")?;

    let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let connections = IDLE_CONNECTIONS.min((limit - OTHER_DESCRIPTORS) / 2);
    for (place, address) in [("the proxy", rig.proxy()), ("the server", rig.direct.clone())] {
        let before = memory(rig.sidecar.presence.pid, "VmRSS")?;
        let open = (0..connections).map(|_| ping(&address)).collect::<Result<Vec<_>>>()?;
        let each =
            (memory(rig.sidecar.presence.pid, "VmRSS")? - before) * 1000.0 / connections as f64;
        // It shrinks the buffers of idle clients.
        std::thread::sleep(SETTLING);
        watch(&rig, &format!("{connections} idle connections to {place}, {each:.1} kB each"))?;
        drop(open);
        std::thread::sleep(SETTLING);
    }
    Ok(())
}

/// With both cores allowed, how the relay's work is spread over its threads.
pub fn cores() -> Result<()> {
    pin(std::process::id(), &format!("{SERVER_CORE},{CLIENT_CORE}"))?;
    let server = pinned_server("")?;
    let upstream = server.address();
    let rig = Rig::in_front_of(server, &["--upstream", &upstream], 0)?;
    let (_, requests, flags) = WORKLOADS[1];
    measure(rig.sidecar.presence.pid, rig.proxy_port()?, requests, flags)?;
    for (name, time) in threads(rig.sidecar.presence.pid)? {
        if name == "relay" {
            println!("a relay thread ran for {time:.2?}");
        }
    }
    Ok(())
}
