//! Every kind of job, one after another, on the same keys.

use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::Signal;
use serde_json::{Value, json};
use slacktide::demo::await_condition;
use slacktide::jobs::{JobId, Spec, State};

use crate::rig::Rig;
use crate::trial::{Trial, Work, timed};

/// How a job is started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Cli,
    Api,
    Policy,
}

fn await_matches(rig: &Rig, id: JobId) -> Result<u64> {
    loop {
        let report = rig.client()?.report(id, Duration::from_secs(10))?;
        if report.state != State::Running {
            ensure!(report.state == State::Done, "job {id} is {}", report.state);
            return Ok(report.matched);
        }
    }
}

fn start(rig: &Rig, way: Way, job: &Value) -> Result<Work> {
    let spec: Spec = serde_json::from_value(job.clone())?;
    let client = rig.client()?;
    match way {
        Way::Cli => timed(|| Ok(rig.job(&spec.command().to_string())?.matched)),
        Way::Api => timed(|| await_matches(rig, client.submit(&spec)?.id)),
        Way::Policy => {
            let next = client.reports()?.last().map_or(1, |last| last.id + 1);
            let every = |time: &str| {
                let policies = json!({"policy": {next.to_string(): {"every": time, "job": job}}});
                reload(rig, &toml::to_string(&policies)?)
            };
            every("1s")?;
            let report = await_condition("the policy's job", || {
                Ok(client.report(next, Duration::ZERO).ok())
            })?;
            every("1d")?;
            let mut work = timed(|| await_matches(rig, next))?;
            // It began a moment before it was seen.
            work.span.start -= Duration::from_secs_f64(report.seconds);
            Ok(work)
        }
    }
}

fn reload(rig: &Rig, config: &str) -> Result<()> {
    std::fs::write(rig.config(), config)?;
    rig.sidecar.process.signal(Signal::HUP)
}

/// `fill` makes the keys under `dead:`. The other ways read the files of an earlier run by the CLI.
pub fn time_each(rig: &Rig, label: &str, way: Way, fill: impl Fn() -> Result<()>) -> Result<()> {
    let file = |name: &str, way: Way| rig.state_dir.path().join(format!("{name}-{way:?}"));
    let time = |name: &str, job: Value| {
        Trial::run(rig, &format!("{label}: {name}"), &rig.proxy(), || start(rig, way, &job))
            .map(drop)
    };
    let purge = |select: Value| json!({"task": "purge", "select": select, "execute": true});
    let dead = json!({"prefix": ["dead:"]});
    fill()?;
    time("sample", json!({"task": "sample"}))?;
    time("dry run with a log", json!({"task": "purge", "select": dead, "log": file("list", way)}))?;
    time(
        "expire",
        json!({"task": "expire", "select": dead, "expire": {"ttl": "1d"}, "execute": true}),
    )?;
    let mut with_backup = purge(dead.clone());
    with_backup["backup"] = json!(file("backup", way));
    time("purge with a backup", with_backup)?;
    if way == Way::Policy {
        fill()?;
    } else {
        let restore = json!({"file": file("backup", Way::Cli)});
        time("restore", json!({"task": "restore", "restore": restore, "execute": true}))?;
    }
    time("purge of a list", purge(json!({"keys_from": file("list", Way::Cli)})))?;
    fill()?;
    let conditions = json!({"prefix": ["dead:"], "no_ttl": true, "larger_than": "10B"});
    time("purge with conditions", purge(conditions))?;
    fill()?;
    time("purge", purge(dead))
}
