//! `sample` on 10M keys under load, beside `redis-cli --memkeys` and the RANDOMKEY script.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::peers::{python, shell};
use crate::rig::{MILLION, Rig};
use crate::trial::{Trial, Work, heading, median, print_ratio, timed};

fn ours(rig: &Rig, name: &str, words: &str, runs: usize) -> Result<(f64, f64)> {
    let sample = || Ok(rig.job(words)?.sample.context("no sample")?.sampled);
    let trials = (0..runs)
        .map(|_| Trial::run(rig, name, &rig.proxy(), || timed(sample)))
        .collect::<Result<Vec<_>>>()?;
    Ok((median(trials.iter().map(Trial::seconds)), median(trials.iter().map(Trial::rate))))
}

pub fn run() -> Result<()> {
    let rig = Rig::start(100_000)?;
    heading();
    let (small, _) = ours(&rig, "sample, 100k keys", "sample", 3)?;
    rig.populate("dead", 9_900_000)?;
    let (large, rate) = ours(&rig, "sample, 10M keys", "sample", 3)?;
    let (_, sustained) = ours(&rig, "sample --samples 200000", "sample --samples 200000", 1)?;
    let draw = || Ok(Work { span: python(&rig, "random_keys", 5000, Duration::MAX)?, keys: 5000 });
    let script = Trial::run(&rig, "the RANDOMKEY script", &rig.direct, draw)?;
    let memkeys = || {
        shell(&format!("timeout 120 redis-cli -p {} --memkeys >/dev/null || true", rig.server.port))
            .map(|_| 10 * MILLION)
    };
    let memkeys =
        Trial::run(&rig, "redis-cli --memkeys, stopped after 120 s", &rig.direct, || {
            timed(memkeys)
        })?;
    println!(
        "\nat most 1/{:.0} of the time of --memkeys; 10M keys take {:.2}x the time of 100k",
        memkeys.seconds() / large,
        large / small
    );
    print_ratio(rate, &script);
    print_ratio(sustained, &script);
    Ok(())
}
