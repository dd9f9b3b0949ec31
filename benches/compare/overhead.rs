//! What watching costs: a job's look at live use, and a scraper with the live page.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use slacktide::admin::Presence;

use crate::proxy::{WORKLOADS, measure};
use crate::purge::PURGE;
use crate::rig::{MILLION, Rig, memory};
use crate::trial::{Trial, heading, median};

const ROUNDS: usize = 5;

/// Runs `work` while the metrics and the page's data are each fetched once a second.
fn observed<T>(rig: &Rig, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (is_over, token) = (AtomicBool::new(false), Presence::token(rig.state_dir.path())?);
    std::thread::scope(|scope| {
        scope.spawn(|| -> Result<()> {
            for route in
                ["/metrics", "/v1/view"].iter().cycle().take_while(|_| !is_over.load(Relaxed))
            {
                let mut stream = TcpStream::connect(rig.sidecar.presence.admin.to_string())?;
                stream.write_all(
                    format!("GET {route} HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n")
                        .as_bytes(),
                )?;
                stream.read_to_end(&mut Vec::new())?;
                std::thread::sleep(Duration::from_millis(500));
            }
            Ok(())
        });
        let outcome = work();
        is_over.store(true, Relaxed);
        outcome
    })
}

pub fn run() -> Result<()> {
    let rig = Rig::start(MILLION)?;
    rig.populate("dead", MILLION)?;
    let (pid, port) = (rig.sidecar.presence.pid, rig.proxy_port()?);
    println!(
        "| Workload | CPU per request, µs | with a job watching | with scraper and page |\n|---|--:|--:|--:|"
    );
    for (name, requests, flags) in &WORKLOADS[1..3] {
        let cpu = || Ok(measure(pid, port, *requests, flags)?.0);
        let mut runs = [const { Vec::new() }; 3];
        for _ in 0..ROUNDS {
            runs[0].push(cpu()?);
            let id = rig.job(&format!("{PURGE} --max-rate 1 --detach"))?.id;
            runs[1].push(cpu()?);
            rig.job(&format!("cancel {id}"))?;
            runs[2].push(observed(&rig, cpu)?);
        }
        let [plain, watched, scraped] = runs.map(median);
        println!("| {name} | {plain:.2} | {watched:.2} | {scraped:.2} |");
    }
    heading();
    let mut rates = [const { Vec::new() }; 2];
    for _ in 0..3 {
        rig.populate("dead", MILLION)?;
        rates[0].push(Trial::slacktide(&rig, "purge", PURGE)?.rate());
        rig.populate("dead", MILLION)?;
        rates[1].push(
            observed(&rig, || Trial::slacktide(&rig, "with scraper and page", PURGE))?.rate(),
        );
    }
    let [plain, scraped] = rates.map(median);
    println!("\nthe purge rate with them is {:.2} of that without", scraped / plain);
    Ok(())
}

pub fn idle_connections() -> Result<()> {
    const CONNECTIONS: usize = 9000;
    let rig = Rig::start(MILLION)?;
    rig.populate("dead", MILLION)?;
    rig.job(&format!("{PURGE} --max-rate 10000 --detach"))?;
    std::thread::sleep(Duration::from_secs(1));
    let before = memory(rig.sidecar.presence.pid, "VmRSS")?;
    let ping = |_| {
        let mut stream = TcpStream::connect(rig.proxy())?;
        stream.write_all(b"PING\r\n")?;
        stream.read_exact(&mut [0; 7])?;
        Ok(stream)
    };
    let _open = (0..CONNECTIONS).map(ping).collect::<Result<Vec<_>>>()?;
    let grown = memory(rig.sidecar.presence.pid, "VmRSS")? - before;
    println!(
        "{:.2} kB for each of {CONNECTIONS} idle connections",
        grown * 1000.0 / CONNECTIONS as f64
    );
    Ok(())
}
