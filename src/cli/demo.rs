//! `slacktide demo`: the usual script and slacktide, on the same keys under the same traffic.

use std::ops::Range;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::backend::Backend;
use super::failure::Outcome;
use super::follow::{Interruption, follow};
use super::output::{aside, result, table};
use crate::admin::Client;
use crate::demo::{Load, Server, Sidecar};
use crate::jobs::{Limits, Spec, Store, Task};
use crate::keys::{Key, Name, Selection};
use crate::units::{self, count, latency, milliseconds, roughly};

const DEAD: &str = "dead:";
const LIVE: &str = "live:";
const REQUESTS_PER_SECOND: f64 = 5000.0;
const BASELINE: Duration = Duration::from_secs(2);
/// How much xargs puts on one command line.
const XARGS_BYTES: usize = 128 << 10;

pub(super) fn run(keys: u64) -> Outcome<()> {
    let interruption = Interruption::by(&[SIGINT, SIGTERM, SIGHUP])?;
    let (server, state_dir) = (Server::start("")?, tempfile::tempdir()?);
    aside(format!(
        "Started a throwaway server on {}. Filling it with 2 x {}.",
        server.address(),
        units::keys(keys)
    ));
    server.fill(LIVE, keys)?;
    server.fill(DEAD, keys)?;
    let mut serve = Command::new(std::env::current_exe()?);
    let sidecar = Sidecar::start(
        serve.env_clear().args(["serve", "--upstream", &server.address()]),
        state_dir.path(),
    )?;
    let proxy = sidecar.presence.listen.to_string();
    aside(format!(
        "Sending {} GET/s through the proxy on {proxy}.",
        count(REQUESTS_PER_SECOND as u64)
    ));
    let load = Load::gets(&proxy, REQUESTS_PER_SECOND, LIVE, keys)?;
    let (quiet, ()) = timed(|| std::thread::sleep(BASELINE));

    aside(format!("Running: slacktide purge --prefix {DEAD} --execute"));
    let client = Client::find(state_dir.path())?.context("the sidecar has stopped")?;
    let select = Selection { prefix: vec![Name(DEAD.into())], ..Selection::default() };
    let (ours, report) = timed(|| {
        let id = client
            .submit(&Spec { execute: true, ..Spec::new(Task::Purge, select, Limits::default()) })?
            .id;
        follow(
            &Backend::Sidecar(Box::new(client), Store::new(state_dir.path())),
            id,
            &interruption,
            || {},
        )
    });
    let report = report?;
    if report.changed != keys {
        return Err(
            anyhow!("the purge is {}: {}", report.state, report.error.unwrap_or_default()).into()
        );
    }

    server.fill(DEAD, keys)?;
    aside(format!(
        "Running the commands of: redis-cli --scan --pattern '{DEAD}*' | xargs redis-cli unlink"
    ));
    let (theirs, deleted) = timed(|| usual_loop(&server, &interruption));
    let (deleted, samples) = (deleted?, load.finish()?);

    let p99 = |span: &Range<Instant>| latency(milliseconds(samples.p99(span)));
    let row = |name: &str, deleted: u64, span: &Range<Instant>| {
        let seconds = (span.end - span.start).as_secs_f64();
        vec![
            name.into(),
            count(deleted),
            roughly(seconds),
            count((deleted as f64 / seconds) as u64),
            p99(span),
        ]
    };
    let rows = [
        vec!["no purge".into(), "-".into(), "-".into(), "-".into(), p99(&quiet)],
        row("slacktide", report.changed, &ours),
        row("redis-cli-style loop", deleted, &theirs),
    ];
    result(format!("\n{}", table(&["", ">deleted", ">time", ">keys/s", ">client p99"], rows)));
    result("\nslacktide's target was the default: p99 with no purge, plus 1 ms.");
    Ok(())
}

fn timed<T>(work: impl FnOnce() -> T) -> (Range<Instant>, T) {
    let start = Instant::now();
    let outcome = work();
    (start..Instant::now(), outcome)
}

fn usual_loop(server: &Server, interruption: &Interruption) -> anyhow::Result<u64> {
    let mut connection = server.connect()?;
    let (mut cursor, mut batch, mut bytes, mut deleted) = (0u64, Vec::new(), 0, 0);
    while !interruption.has_come() {
        let page: Vec<Key>;
        (cursor, page) = redis::cmd("SCAN")
            .arg(cursor)
            .arg("MATCH")
            .arg(format!("{DEAD}*"))
            .query(&mut connection)?;
        bytes += page.iter().map(|key| key.len() + 1).sum::<usize>();
        batch.extend(page);
        if bytes >= XARGS_BYTES || (cursor == 0 && bytes > 0) {
            deleted += redis::cmd("UNLINK")
                .arg(std::mem::take(&mut batch))
                .query::<u64>(&mut connection)?;
            bytes = 0;
        }
        if cursor == 0 {
            return Ok(deleted);
        }
    }
    Err(anyhow!("interrupted"))
}
