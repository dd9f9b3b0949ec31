//! Traffic that takes the server to 80% busy for some seconds, in the middle of a purge.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use slacktide::demo::Load;
use slacktide::jobs::JobId;
use slacktide::units::milliseconds;
use slacktide::upstream::pack;

use crate::purge::PURGE;
use crate::rig::{MILLION, Rig, cpu_time, make_punctual};

const BUSY: f64 = 0.8;
const LENGTH: Duration = Duration::from_secs(4);
const SECOND: Duration = Duration::from_secs(1);

/// Runs scripts of `turns` empty loop turns. Gives when, and how busy the server was.
fn surge(
    rig: &Rig,
    turns: u32,
    per_second: f64,
    length: Duration,
) -> Result<(Range<Instant>, f64)> {
    let (pid, script) = (rig.server.process.0.id(), format!("for i = 1, {turns} do end"));
    let (start, before) = (Instant::now(), cpu_time(pid)?);
    let load = Load::start(&rig.proxy(), per_second, move |out| {
        pack(out, [b"EVAL", script.as_bytes(), b"0"])
    })?;
    make_punctual("load")?;
    std::thread::sleep(length);
    load.finish()?;
    Ok((start..Instant::now(), (cpu_time(pid)? - before).div_duration_f64(start.elapsed())))
}

fn purge_rate(rig: &Rig) -> Result<f64> {
    let (before, start) = (rig.size()?, Instant::now());
    std::thread::sleep(SECOND);
    Ok((before - rig.size()?) as f64 / start.elapsed().as_secs_f64())
}

pub fn run() -> Result<()> {
    let rig = Rig::start(MILLION)?;
    println!(
        "| Surge | server busy | p99 with no purge, ms | with a purge | keys/s before | during | 1 to 2 s after |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for turns in [10_000, 50_000] {
        rig.populate("dead", 5 * MILLION)?;
        let load = rig.load(&rig.proxy())?;
        let mut per_second = 2e7 / f64::from(turns);
        for _ in 0..6 {
            per_second *= BUSY / surge(&rig, turns, per_second, SECOND / 2)?.1;
        }
        let (alone, busy) = surge(&rig, turns, per_second, LENGTH)?;
        std::thread::sleep(3 * SECOND);
        let id: JobId = rig.job(&format!("{PURGE} --detach"))?.id;
        std::thread::sleep(SECOND);
        let (before, size) = (purge_rate(&rig)?, rig.size()?);
        let (together, _) = surge(&rig, turns, per_second, LENGTH)?;
        let during = (size - rig.size()?) as f64 / LENGTH.as_secs_f64();
        std::thread::sleep(SECOND);
        let after = purge_rate(&rig)?;
        rig.job(&format!("cancel {id}"))?;
        let samples = load.finish()?;
        let (alone, together) =
            (milliseconds(samples.p99(&alone)), milliseconds(samples.p99(&together)));
        let busy = busy * 100.0;
        println!(
            "| {per_second:.0} scripts/s | {busy:.0}% | {alone:.2} | {together:.2} | {before:.0} | {during:.0} | {after:.0} |"
        );
    }
    Ok(())
}
