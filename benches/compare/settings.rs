//! The main job under other traffic and targets.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::Result;
use slacktide::admin::Verb;
use slacktide::jobs::State;

use crate::purge::{PURGE, refill};
use crate::rig::{MILLION, Rig, TARGET, beside};
use crate::trial::{Trial, heading, timed};

fn purge(rig: &Rig, name: &str) -> Result<()> {
    refill(rig)?;
    let client = rig.client()?;
    let for_ten_seconds = || {
        let id = rig.job(&format!("{PURGE} --detach"))?.id;
        let report = client.report(id, Duration::from_secs(10))?;
        if report.state == State::Running {
            println!("stopped after 10 s, with the hold {:?}", report.hold);
            client.control(id, Verb::Cancel)?;
        }
        Ok(report.changed)
    };
    Trial::run(rig, name, &rig.proxy(), || timed(for_ten_seconds)).map(drop)
}

pub fn run() -> Result<()> {
    heading();
    let mut rig = Rig::start(MILLION)?;
    rig.noise_limit = TARGET;
    for per_second in [100.0, 40_000.0, 10_000.0] {
        rig.requests_per_second = per_second;
        purge(&rig, &format!("{per_second} GET/s"))?;
    }
    refill(&rig)?;
    let (mut stream, mut replies) = (TcpStream::connect(rig.proxy())?, [0; 500 * 13]);
    let pipeline = || {
        stream.write_all("GET live:1\r\n".repeat(500).as_bytes())?;
        stream.read_exact(&mut replies)?;
        std::thread::sleep(Duration::from_millis(20));
        Ok(())
    };
    beside(pipeline, || Trial::slacktide(&rig, "and 50 pipelines of 500 a second", PURGE))?;
    let client = rig.client()?;
    for (micros, per_second) in
        [(5000, 40_000.0), (5000, 10_000.0), (20_000, 10_000.0), (500, 2000.0)]
    {
        rig.requests_per_second = per_second;
        rig.target = Some(Duration::from_micros(micros));
        client.set_target(format!("{micros}us").parse().map_err(anyhow::Error::msg)?)?;
        purge(&rig, &format!("a target of {micros} µs, {per_second} GET/s"))?;
    }
    Ok(())
}
