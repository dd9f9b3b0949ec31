//! The main job: 1M matching and 1M other keys, under 10,000 GET/s.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::peers::{PEER_TIME, python_trial, xargs_trial};
use crate::rig::{MILLION, Rig, for_each, memory};
use crate::trial::{Trial, best_holding, heading, median, print_ratio, timed};

pub const PURGE: &str = "purge --prefix dead: --execute";

pub fn refill(rig: &Rig) -> Result<()> {
    rig.populate("dead", MILLION)?;
    rig.finish_rehashing()
}

fn ours(rig: &Rig) -> Result<Trial> {
    refill(rig)?;
    let trial = Trial::slacktide(rig, "slacktide", PURGE)?;
    ensure!(
        trial.work.keys == MILLION && rig.size()? == rig.live_keys,
        "the wrong keys were deleted"
    );
    Ok(trial)
}

/// Its clients go straight to the server, as the peers' do.
fn with_no_sidecar(rig: &Rig) -> Result<Trial> {
    refill(rig)?;
    let words = format!("{PURGE} --upstream {} --target 1ms", rig.direct);
    Trial::run(rig, "slacktide --upstream", &rig.direct, || timed(|| Ok(rig.job(&words)?.changed)))
}

pub fn alone() -> Result<()> {
    let rig = Rig::start(MILLION)?;
    heading();
    let trials = (0..5).map(|_| ours(&rig)).collect::<Result<Vec<_>>>()?;
    println!("\nmedian {:.0} keys/s", median(trials.iter().map(Trial::rate)));
    Ok(())
}

pub fn against_peers() -> Result<()> {
    let rig = Rig::start(MILLION)?;
    heading();
    let (mut own, mut xargs, mut loops) = (vec![ours(&rig)?], Vec::new(), Vec::new());
    let mut direct = vec![with_no_sidecar(&rig)?];
    // slacktide runs between the peers, so that a drift in the machine's speed meets both.
    for ((count, batch), loop_count) in
        [(400, 400), (700, 800), (1000, 1000), (1400, 1400)].into_iter().zip([500, 800, 1100, 1500])
    {
        rig.populate("dead", MILLION)?;
        xargs.push(xargs_trial(&rig, count, batch)?);
        rig.populate("dead", MILLION)?;
        loops.push(python_trial(&rig, "scan_unlink", loop_count, PEER_TIME)?);
        own.push(ours(&rig)?);
        direct.push(with_no_sidecar(&rig)?);
    }
    rig.populate("dead", MILLION)?;
    let usual = python_trial(&rig, "pipeline_del", 5000, Duration::MAX)?;
    let rate = median(own.iter().map(Trial::rate));
    println!(
        "\nslacktide: median {rate:.0} keys/s, peak memory {:.1} MB",
        memory(rig.sidecar.presence.pid, "VmHWM")?
    );
    for peer in [best_holding(&xargs), &usual, best_holding(&loops)] {
        print_ratio(rate, peer);
    }
    let rate = median(direct.iter().map(Trial::rate));
    println!("\nwith --upstream: median {rate:.0} keys/s");
    print_ratio(rate, best_holding(&loops));
    own.sort_by(|a, b| a.rate().total_cmp(&b.rate()));
    crate::plot::over_time(&usual, &own[own.len() / 2])
}

/// The redis-py loop at each fixed COUNT, from start to end.
pub fn fixed_counts() -> Result<()> {
    let rig = Rig::start(MILLION)?;
    heading();
    let (mut own, mut loops) = (Vec::new(), Vec::new());
    for counts in [[10, 30, 100], [300, 600, 1000], [2000, 5000, 10_000]] {
        for count in counts {
            refill(&rig)?;
            loops.push((count, python_trial(&rig, "scan_unlink", count, Duration::MAX)?));
        }
        own.push(ours(&rig)?);
    }
    own.sort_by(|a, b| a.rate().total_cmp(&b.rate()));
    crate::plot::by_count(&loops, &own[1])
}

pub fn awkward_inputs() -> Result<()> {
    let rig = Rig::start(MILLION)?;
    heading();
    for_each(&rig.server, 60, "redis.call('HSET', 'model', i, string.rep('x', 1000))")?;
    for_each(&rig.server, 20_000, "redis.call('COPY', 'model', 'dead:' .. i)")?;
    rig.finish_rehashing()?;
    Trial::no_job(&rig, Duration::from_secs(20))?;
    Trial::slacktide(&rig, "20,000 hashes of 60 x 1 kB", PURGE)?;
    rig.populate("dead", 4 * MILLION)?;
    rig.finish_rehashing()?;
    for _ in 0..2 {
        Trial::slacktide(&rig, "nothing matches among 5M", "purge --match *nothing* --execute")?;
    }
    Trial::slacktide(&rig, "4M of 5M", PURGE)?;
    println!("\npeak memory {:.1} MB", memory(rig.sidecar.presence.pid, "VmHWM")?);
    Ok(())
}
