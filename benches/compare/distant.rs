//! A round trip of 1 ms, partitions, a scan on a replica, and two sidecars.

use std::time::Duration;

use anyhow::{Context, Result};
use slacktide::demo::{Server, await_condition};
use slacktide::upstream::Info;

use crate::peers::{PEER_TIME, python_trial};
use crate::purge::PURGE;
use crate::rig::{CLIENT_CORE, MILLION, Rig, TARGET, call, cpu_time, for_each, pin, pinned_server};
use crate::stand_ins::{delayed, fill_partitions, partitioned};
use crate::trial::{Trial, best_holding, heading, median, print_ratio, timed};

const ROUND_TRIP: Duration = Duration::from_millis(1);

/// The delaying relay shares a core with the clients, so they send less.
fn behind(server: Server, address: String) -> Result<Rig> {
    let mut rig = Rig::in_front_of(server, &["--upstream", &address], MILLION)?;
    (rig.direct, rig.requests_per_second) = (address, 2000.0);
    (rig.target, rig.noise_limit) = (None, ROUND_TRIP + TARGET);
    Ok(rig)
}

pub fn a_round_trip_away(live_keys: u64) -> Result<Rig> {
    let server = pinned_server("")?;
    let address = delayed(server.address(), ROUND_TRIP)?;
    let rig = Rig { live_keys, ..behind(server, address)? };
    rig.populate("live", live_keys).map(|()| rig)
}

pub fn round_trip() -> Result<()> {
    let rig = a_round_trip_away(MILLION)?;
    heading();
    let (mut own, mut lua, mut loops) = (Vec::new(), Vec::new(), Vec::new());
    for count in [400, 700] {
        rig.populate("dead", MILLION)?;
        own.push(Trial::slacktide(&rig, "slacktide", PURGE)?.rate());
        rig.populate("dead", MILLION)?;
        lua.push(python_trial(&rig, "lua_unlink", count, PEER_TIME)?);
        rig.populate("dead", MILLION)?;
        loops.push(python_trial(&rig, "scan_unlink", count, PEER_TIME)?);
    }
    let rate = median(own);
    print_ratio(rate, best_holding(&lua));
    print_ratio(rate, best_holding(&loops));
    Ok(())
}

pub fn partitions() -> Result<()> {
    heading();
    let mut rates = Vec::new();
    for partitions in [16, 1] {
        let server = pinned_server("")?;
        fill_partitions(&server, partitions, "live:", MILLION)?;
        fill_partitions(&server, partitions, "dead:", MILLION / 2)?;
        let address = delayed(partitioned(server.address(), partitions, false)?, ROUND_TRIP)?;
        rates.push(
            Trial::slacktide(
                &behind(server, address)?,
                &format!("{partitions} partitions"),
                PURGE,
            )?
            .rate(),
        );
    }
    println!("\n{:.2}x a single cursor", rates[0] / rates[1]);
    Ok(())
}

pub fn scan_on_replica() -> Result<()> {
    let rig = Rig::start(4_950_000)?;
    let replica = Server::start(&format!("replicaof {}", rig.direct.replace(':', " ")))?;
    pin(replica.process.0.id(), CLIENT_CORE)?;
    let is_synced = || {
        Ok(Info::from(call::<String>(&replica, "INFO replication")?)
            .is("master_link_status", "up")
            .then_some(()))
    };
    await_condition("the replica", is_synced)?;
    let mut costs = Vec::new();
    for role in ["primary", "replica"] {
        for_each(&rig.server, 50_000, "redis.call('SET', 'dead:' .. i, 'v')")?;
        std::thread::sleep(Duration::from_secs(2));
        let before = cpu_time(rig.server.process.0.id())?;
        let report = rig.job(&format!("{PURGE} --scan-on {role}"))?;
        let cost = cpu_time(rig.server.process.0.id())? - before;
        println!(
            "--scan-on {role}: {} keys in {:.1} s, {cost:.2?} of the primary's CPU",
            report.changed, report.seconds
        );
        costs.push(cost.as_secs_f64());
    }
    println!("\n1/{:.1} of the primary's CPU", costs[0] / costs[1]);
    Ok(())
}

pub fn two_sidecars() -> Result<()> {
    let rig = Rig::start(MILLION)?;
    heading();
    for _ in 0..2 {
        rig.populate("dead", MILLION / 2)?;
        rig.populate("also", MILLION / 2)?;
        let folder = tempfile::tempdir()?;
        let mut serve = crate::rig::slacktide();
        let _second = slacktide::demo::Sidecar::start(
            serve.args(["serve", "--upstream", &rig.direct, "--target", "1ms"]),
            folder.path(),
        )?;
        let both = || {
            std::thread::scope(|scope| {
                let other = scope
                    .spawn(|| crate::rig::job(folder.path(), "purge --prefix also: --execute"));
                let reports = [rig.job(PURGE)?, other.join().ok().context("a panic")??];
                println!("each took {:.1?} s", reports.each_ref().map(|report| report.seconds));
                Ok(reports.iter().map(|report| report.changed).sum())
            })
        };
        Trial::run(&rig, "two sidecars", &rig.proxy(), || timed(both))?;
    }
    Ok(())
}
