//! The whole engine against a model of the servers and the disk, on one thread and a simulated
//! clock. A seed decides everything, so a history that breaks a promise can be played again.
//!
//! `HISTORIES=100000` plays more of them, and `FIRST_SEED` others.

mod commands;
mod deployment;
mod history;
mod process;
mod promises;
mod scenario;
mod storage;
mod table;
mod world;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::json;

use crate::backup::{Entry, OnDamage, Reader};
use crate::keys::write_line;
use history::History;
use process::Process;
use scenario::{BACKUP, LIST, Mishap, Scenario};
use world::{APP_MARGIN, SharedWorld, World};

/// Names the history in which a check has failed.
struct Culprit(String);

impl Drop for Culprit {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in the history of {}", self.0);
        }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Plays the scenario of `seed`, with one more `crash` at that step. Gives its number of steps.
fn play(seed: u64, crash: Option<(Mishap, u64)>) -> u64 {
    let mut random = Rng::with_seed(seed);
    fastrand::seed(seed);
    let scenario = Scenario::new(&mut random);
    let Scenario { scan, shards, has_replicas, mishaps, spec, .. } = &scenario;
    let _culprit = Culprit(format!(
        "seed {seed}, crash {crash:?}: `{}` on {shards} of {scan:?}, replicas {has_replicas}, {mishaps:?}",
        spec.command()
    ));
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let mut world = World::new(scenario.deployment(&mut random), random);
        let mut list = Vec::new();
        for key in &scenario.listed {
            write_line(&mut list, key);
        }
        world.storage.create(Path::new(LIST), &list);
        world.crash_at = crash.map(|(_, step)| step);
        let world = Arc::new(Mutex::new(world));
        let mut history = History::new(world.clone(), &scenario);
        history.crash = crash.map_or(Mishap::Kill, |(kind, _)| kind);
        let report = history.play(1, spec.clone()).await;
        promises::check_job(&world.lock(), &scenario, &report, &history.events);
        if spec.backup.is_some() && spec.execute {
            let entries = read_backup(&world);
            promises::check_backup(
                &promises::deleted_values(&world.lock()),
                &entries,
                &history.events,
            );
            restore(&world, &scenario, &entries, history.crash).await;
        }
        world.lock().steps
    })
}

fn read_backup(world: &SharedWorld) -> Vec<Entry> {
    let disk = Process::start(world);
    let reader = Reader::open(&disk, Path::new(BACKUP), OnDamage::Refuse).unwrap();
    let mut stretch = reader.cut(1).remove(0);
    let mut entries = Vec::new();
    while !stretch.is_empty() {
        entries.extend(reader.read(&mut stretch.start).unwrap());
    }
    entries
}

async fn restore(shared: &SharedWorld, scenario: &Scenario, entries: &[Entry], crash: Mishap) {
    let (before, replaces) = {
        let world = &mut *shared.lock();
        world.changes.clear();
        let deployment = &mut world.deployment;
        deployment.secure_writes();
        if world.random.u8(..4) == 0 && !deployment.is_cluster {
            deployment.maxmemory = Some(deployment.shards[0].used_memory() + APP_MARGIN + 2000);
        }
        let keys = deployment.shards.iter().flat_map(|shard| shard.table.iter());
        let before: BTreeMap<_, _> =
            keys.map(|(key, stored)| (key.clone(), stored.clone())).collect();
        (before, world.random.bool())
    };
    let spec = json!({"task": "restore", "execute": true, "restore": {"file": BACKUP, "replace": replaces}});
    let mut history = History::new(shared.clone(), scenario);
    history.crash = crash;
    let report = history.play(2, serde_json::from_value(spec).unwrap()).await;
    promises::check_restore(&shared.lock(), entries, &before, replaces, &report, &history.events);
}

#[test]
fn every_promise_holds_through_any_mishaps() {
    let first = setting("FIRST_SEED", 0);
    for seed in first..first + setting("HISTORIES", 2000) {
        play(seed, None);
    }
}

#[test]
fn every_promise_holds_through_a_crash_at_every_step() {
    let mut histories = 0;
    for seed in setting("FIRST_SEED", 0).. {
        for step in 1..=play(seed, None) {
            let kind = if (seed + step) % 2 == 0 { Mishap::Kill } else { Mishap::PowerCut };
            play(seed, Some((kind, step)));
            histories += 1;
        }
        if histories >= setting("HISTORIES", 2000) {
            break;
        }
    }
}

#[test]
fn a_seed_gives_the_same_history_each_time() {
    for seed in 0..20 {
        assert_eq!(play(seed, None), play(seed, None));
    }
}
