//! The scripts that slacktide is compared with. Their clients go straight to the server.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use slacktide::demo::Process;

use crate::rig::{Rig, port_of, run};
use crate::trial::{Trial, Work, timed};

/// A peer's rate is steady, so a sweep of its settings stops each run after this long.
pub const PEER_TIME: Duration = Duration::from_secs(4);

/// Runs a script of peers.py, for no longer than `patience`.
pub fn python(
    rig: &Rig,
    script: &str,
    count: u64,
    patience: Duration,
) -> Result<std::ops::Range<Instant>> {
    let mut command = Command::new("python3");
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers.py"));
    let (port, pattern) = (port_of(&rig.direct)?, format!("{}*", rig.dead_prefix));
    command.args([&port.to_string(), script, &pattern, &count.to_string()]);
    let mut process = Process::spawn(command.stdout(Stdio::piped()))?;
    BufReader::new(process.0.stdout.take().context("no pipe")?).read_line(&mut String::new())?;
    let start = Instant::now();
    while start.elapsed() < patience {
        if let Some(status) = process.0.try_wait()? {
            ensure!(status.success(), "{script} failed");
            break;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(start..Instant::now())
}

/// A trial whose keys are counted by the change in the server's size.
pub fn python_trial(rig: &Rig, script: &str, count: u64, patience: Duration) -> Result<Trial> {
    Trial::run(rig, &format!("redis-py {script}, count {count}"), &rig.direct, || {
        let before = rig.size()?;
        let span = python(rig, script, count, patience)?;
        Ok(Work { span, keys: before.abs_diff(rig.size()?) })
    })
}

pub fn shell(script: &str) -> Result<String> {
    run(Command::new("bash").args(["-o", "pipefail", "-c", script]))
}

pub fn xargs_trial(rig: &Rig, count: u64, batch: u64) -> Result<Trial> {
    let cli = format!("redis-cli -p {}", rig.server.port);
    let script = format!(
        "{cli} --scan --pattern 'dead:*' --count {count} | timeout {} xargs -n {batch} {cli} unlink || true",
        PEER_TIME.as_secs()
    );
    Trial::run(
        rig,
        &format!("redis-cli --scan --count {count}, xargs -n {batch}"),
        &rig.direct,
        || {
            let before = rig.size()?;
            timed(|| shell(&script).and_then(|_| Ok(before - rig.size()?)))
        },
    )
}
