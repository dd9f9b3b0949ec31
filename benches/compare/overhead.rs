//! What watching costs: a job's look at live use, and a scraper with the live page.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::Result;
use slacktide::admin::Presence;

use crate::proxy::{WORKLOADS, measure};
use crate::purge::PURGE;
use crate::rig::{MILLION, Rig, beside};
use crate::trial::{Trial, heading, median};

const ROUNDS: usize = 5;

/// Runs `work` while the metrics and the page's data are each fetched once a second.
fn observed<T>(rig: &Rig, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let token = Presence::token(rig.state_dir.path())?;
    let fetch = |route: &str| -> Result<()> {
        let mut stream = TcpStream::connect(rig.sidecar.presence.admin.to_string())?;
        let request = format!("GET {route} HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n");
        stream.write_all(request.as_bytes())?;
        stream.read_to_end(&mut Vec::new())?;
        std::thread::sleep(Duration::from_millis(500));
        Ok(())
    };
    beside(|| ["/metrics", "/v1/view"].into_iter().try_for_each(fetch), work)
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
