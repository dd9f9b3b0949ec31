//! Takes one job to its end through a scenario's mishaps, as a sidecar and an operator would.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::process::Process;
use super::promises;
use super::scenario::{BACKUP, Events, Mishap, Scenario, any_value};
use super::world::SharedWorld;
use crate::control::Target;
use crate::jobs::intake::{self, Origin};
use crate::jobs::job::Job;
use crate::jobs::plan::Plan;
use crate::jobs::report::{Report, State, Stop};
use crate::jobs::run::{Start, run};
use crate::jobs::spec::Spec;
use crate::jobs::state::{Folder, Record, Runner, cancel, recover};
use crate::keys::Name;
use crate::upstream::{Access, Address};

const LONGEST_HISTORY: Duration = Duration::from_secs(600);
const STOP_PROMISE: Duration = Duration::from_secs(2);

pub struct History<'a> {
    pub world: SharedWorld,
    pub scenario: &'a Scenario,
    pub events: Events,
    mishaps_left: usize,
    /// What a crash at `World::crash_at` is.
    pub crash: Mishap,
    is_swollen: bool,
    is_cancelled: bool,
    began: Instant,
    secured: Instant,
}

impl<'a> History<'a> {
    pub fn new(world: SharedWorld, scenario: &'a Scenario) -> Self {
        Self {
            world,
            scenario,
            events: Events::default(),
            mishaps_left: scenario.mishap_count,
            crash: Mishap::Kill,
            is_swollen: false,
            is_cancelled: false,
            began: Instant::now(),
            secured: Instant::now(),
        }
    }

    /// Gives the job's last report.
    pub async fn play(&mut self, id: u64, mut spec: Spec) -> Report {
        let path = format!("/state/jobs/{id}");
        let folder_of =
            |process: &Process| Folder { disk: process.host().disk, path: (&path).into() };
        let crash_at = self.world.lock().crash_at.take();
        intake::check(&mut spec, Runner::Sidecar).unwrap();
        let access = Access::from("model:1".parse::<Address>().unwrap());
        let origin =
            Origin { id, runner: Runner::Sidecar, access, target: Target::Auto, dry_run: None };
        let folder = folder_of(&Process::start(&self.world));
        intake::make(spec, origin, &folder).unwrap().record.save(&folder).unwrap();
        self.world.lock().crash_at = crash_at;
        loop {
            let process = Process::start(&self.world);
            let folder = folder_of(&process);
            let mut record = Record::load(&folder).unwrap().unwrap();
            if record.report.state.has_ended() {
                self.await_quiet().await;
                return record.report;
            }
            if self.is_cancelled {
                cancel(&mut record, &folder).ok();
            } else if recover(&mut record, &folder, |it| it.report.error = None).is_ok() {
                let plan = Plan::new(&record.spec).unwrap();
                self.attend(Arc::new(Job::new(record, plan, folder, process.host())), &process)
                    .await;
            }
            self.after_run(&process).await;
        }
    }

    /// Stays with a run until it ends or its process dies.
    async fn attend(&mut self, job: Arc<Job>, process: &Process) {
        job.protect(&self.world.lock().protect);
        let mut running = tokio::spawn(run(job.clone(), Start::default()));
        let mut asked: Option<Instant> = None;
        while process.is_alive() {
            let gap = self.world.lock().delay() * 12 + Duration::from_millis(1);
            if let Ok(ended) = timeout(gap, &mut running).await {
                let is_saved = ended.unwrap();
                if process.is_alive() {
                    let report = job.recorder.record().report.clone();
                    assert!(is_saved || report.state == State::Failed);
                    let has_crashed = self.events.has(&[Mishap::Kill, Mishap::PowerCut]);
                    let may_lag = has_crashed || !job.plan.makes_changes;
                    assert!(may_lag || report.unlogged == 0, "a full disk cost the log lines");
                    promises::check_run(&self.world.lock(), &job.plan, &report);
                }
                return;
            }
            assert!(asked.is_none_or(|asked| asked.elapsed() < STOP_PROMISE), "it does not stop");
            if process.is_alive() {
                self.pass_time();
                self.maybe_mishap(&job, process);
            }
            asked = asked.or(job.asked_stop().map(|_| Instant::now()));
        }
        running.abort();
    }

    /// Whatever has ended the run is put right.
    async fn after_run(&mut self, process: &Process) {
        let is_alive = process.is_alive();
        process.kill();
        let has_crashed = {
            let world = &mut *self.world.lock();
            world.crash_at.take_if(|step| !is_alive && *step <= world.steps).is_some()
        };
        if has_crashed {
            self.events.mishaps.push(self.crash);
            if self.crash == Mishap::PowerCut {
                self.cut_power();
            }
        }
        sleep(Duration::from_millis(100)).await;
        self.pass_time();
        let storage = &mut self.world.lock().storage;
        storage.shortage = None;
        if let Some(inode) = storage.names.remove(std::path::Path::new("/elsewhere")) {
            storage.names.insert(BACKUP.into(), inode);
        }
    }

    /// What a dead process has sent may still be on its way.
    async fn await_quiet(&mut self) {
        while !self.world.lock().is_quiet() {
            sleep(Duration::from_millis(100)).await;
            self.pass_time();
        }
    }

    fn pass_time(&mut self) {
        assert!(self.began.elapsed() < LONGEST_HISTORY, "it does not end");
        let world = &mut *self.world.lock();
        world.deliver();
        if self.secured.elapsed() > Duration::from_millis(700) {
            world.deployment.secure_writes();
            self.secured = Instant::now();
            // The operator makes room for a restore that holds.
            if let Some(maxmemory) = &mut world.deployment.maxmemory {
                *maxmemory += 3000;
            }
        }
        if self.mishaps_left == 0 && world.deployment.migration.is_some() {
            world.deployment.migrate(&mut world.random);
        }
    }

    fn maybe_mishap(&mut self, job: &Job, process: &Process) {
        if self.mishaps_left == 0 {
            return;
        }
        self.mishaps_left -= 1;
        let mishap = *self.world.lock().random.choice(&self.scenario.mishaps).unwrap();
        self.events.mishaps.push(mishap);
        match mishap {
            Mishap::Kill => process.kill(),
            Mishap::PowerCut => {
                process.kill();
                self.cut_power();
            }
            Mishap::Pause => job.ask_to_stop(Stop::Pause),
            Mishap::Cancel => {
                self.is_cancelled = true;
                job.ask_to_stop(Stop::Cancel);
            }
            Mishap::Protect => {
                let mut world = self.world.lock();
                let pattern = format!("*{}", world.random.u8(..10));
                world.protect.push(Name(pattern.into()).try_into().unwrap());
                job.protect(&world.protect);
            }
            Mishap::FillDisk => {
                let mut world = self.world.lock();
                let folder = *world.random.choice(&["/state", "/output", "/"]).unwrap();
                world.storage.shortage = Some((folder.into(), world.random.usize(..600)));
            }
            Mishap::MoveBackup if job.plan.backup.is_some() => {
                let names = &mut self.world.lock().storage.names;
                if let Some(inode) = names.remove(std::path::Path::new(BACKUP)) {
                    names.insert("/elsewhere".into(), inode);
                }
            }
            other => self.disturb_servers(other),
        }
    }

    fn cut_power(&self) {
        let world = &mut *self.world.lock();
        world.storage.cut_power(&mut world.random);
    }

    fn disturb_servers(&mut self, mishap: Mishap) {
        let world = &mut *self.world.lock();
        let (deployment, random) = (&mut world.deployment, &mut world.random);
        let shard = random.usize(..deployment.shards.len());
        match mishap {
            Mishap::CutConnections => world.cut(shard, false),
            Mishap::Freeze => {
                world.frozen_until = Instant::now() + Duration::from_millis(random.u64(..8000));
            }
            Mishap::Restart => {
                self.events.has_lost_writes |= deployment.restart(shard, random);
                world.cut(shard, true);
            }
            Mishap::FailOver if deployment.has_replicas => {
                self.events.has_lost_writes |= deployment.fail_over(shard, random);
                // A demoted primary may keep its clients.
                if random.bool() {
                    world.cut(shard, false);
                }
            }
            Mishap::MoveSlots if deployment.is_cluster => deployment.migrate(random),
            Mishap::FlushScripts => deployment.shards[shard].scripts.clear(),
            Mishap::Write if deployment.maxmemory.is_none() => {
                for key in random.choose_multiple(self.scenario.keys.keys(), 12) {
                    let stored = (random.u8(..4) > 0).then(|| any_value(random));
                    deployment.set(key, stored);
                    self.events.touched.insert(key.clone());
                }
            }
            Mishap::Swell if deployment.maxmemory.is_none() => {
                self.is_swollen ^= true;
                for number in 0..300 {
                    let stored = self.is_swollen.then(|| any_value(random));
                    deployment.set(format!("other:{number}").as_bytes(), stored);
                }
            }
            _ => {}
        }
    }
}
