//! Conditions, expire, several prefixes and the log. Half of the matching keys hold a TTL.

use std::time::Duration;

use anyhow::Result;

use crate::peers::python_trial;
use crate::purge::PURGE;
use crate::rig::{MILLION, Rig, for_each};
use crate::trial::{Trial, heading, median, print_ratio, timed};

const NO_TTL: &str = "purge --prefix dead: --no-ttl --execute";

pub fn half_with_ttl(rig: &Rig) -> Result<()> {
    for_each(
        &rig.server,
        MILLION,
        "if i % 2 == 0 then redis.call('SET', 'dead:' .. i, 'v') else redis.call('SETEX', 'dead:' .. i, 9999, 'v') end",
    )
}

pub fn run() -> Result<()> {
    let rig = Rig::start(MILLION)?;
    heading();
    half_with_ttl(&rig)?;
    let peer = python_trial(&rig, "ttl_then_del", 1000, Duration::from_secs(8))?;
    let runs = [
        ("purge --no-ttl", NO_TTL.to_owned()),
        ("purge --no-ttl --log", format!("{NO_TTL} --log LOG")),
        ("expire", "expire --prefix dead: --ttl 7d --execute".to_owned()),
        ("purge", PURGE.to_owned()),
        ("purge --log", format!("{PURGE} --log LOG")),
    ];
    let mut rates = [const { Vec::new() }; 5];
    for (round, index) in (0..5).cycle().take(10).enumerate() {
        half_with_ttl(&rig)?;
        let log = rig.state_dir.path().join(format!("{round}.log"));
        let words = runs[index].1.replace("LOG", &log.to_string_lossy());
        rates[index].push(Trial::slacktide(&rig, runs[index].0, &words)?.rate());
    }
    let [no_ttl, no_ttl_logged, expire, plain, plain_logged] = rates.map(median);

    println!("\npurge --no-ttl, then expire:");
    print_ratio(no_ttl, &peer);
    print_ratio(expire, &peer);
    let cost = |with: f64, without: f64| 100.0 * (1.0 - with / without);
    println!(
        "--log costs {:.1}% with --no-ttl, {:.1}% without",
        cost(no_ttl_logged, no_ttl),
        cost(plain_logged, plain)
    );
    Ok(())
}

pub fn eight_prefixes() -> Result<()> {
    let rig = Rig::start(MILLION)?;
    heading();
    let prefixes: Vec<String> =
        ('a'..='h').map(|letter| format!("{letter}{letter}-cache")).collect();
    let fill = || prefixes.iter().try_for_each(|prefix| rig.populate(prefix, MILLION / 8));
    fill()?;
    let flags: String = prefixes.iter().map(|prefix| format!(" --prefix {prefix}")).collect();
    let together =
        Trial::slacktide(&rig, "eight prefixes in one pass", &format!("purge --execute{flags}"))?;
    fill()?;
    let one_by_one = || {
        prefixes
            .iter()
            .map(|prefix| Ok(rig.job(&format!("purge --execute --prefix {prefix}"))?.changed))
            .sum()
    };
    let apart = Trial::run(&rig, "eight passes", &rig.proxy(), || timed(one_by_one))?;
    println!("\none pass takes {:.2} of the time of eight", together.seconds() / apart.seconds());
    Ok(())
}
