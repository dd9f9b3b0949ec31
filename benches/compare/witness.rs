//! The server's side of a run: what held up its main thread in the seconds that were over the target.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use redis::Value;
use slacktide::units::milliseconds;

use crate::rig::{Rig, TARGET, call, cpu_time};
use crate::trial::{Trial, median};

/// What has added up by one moment.
#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    /// By how much commands have outlasted the target, as SLOWLOG has them.
    overrun: Duration,
    /// The main thread was ready, and another thread had its core.
    main_waited: Duration,
    other_threads: Duration,
}

pub struct Witness<'a> {
    rig: &'a Rig,
    connection: redis::Connection,
    readings: Vec<Reading>,
}

/// From one reading to the next, in milliseconds.
struct Second {
    is_over: bool,
    overrun: f64,
    main_waited: f64,
    other_threads: f64,
}

impl<'a> Witness<'a> {
    pub fn of(rig: &'a Rig) -> Result<Self> {
        let threshold = TARGET.as_micros();
        call::<()>(&rig.server, &format!("CONFIG SET slowlog-log-slower-than {threshold}"))?;
        call::<()>(&rig.server, "SLOWLOG RESET")?;
        Ok(Self { rig, connection: rig.server.connect()?, readings: Vec::new() })
    }

    /// To be called every second.
    pub fn look(&mut self) -> Result<()> {
        let (entries,): (Vec<Vec<Value>>,) = redis::pipe()
            .cmd("SLOWLOG")
            .arg(&["GET", "-1"])
            .cmd("SLOWLOG")
            .arg("RESET")
            .ignore()
            .query(&mut self.connection)?;
        let mut overrun = self.readings.last().map_or(Duration::ZERO, |last| last.overrun);
        for entry in entries {
            let micros = redis::from_redis_value_ref(&entry[2])?;
            overrun += Duration::from_micros(micros).saturating_sub(TARGET);
        }
        let pid = self.rig.server.process.0.id();
        let schedstat = std::fs::read_to_string(format!("/proc/{pid}/schedstat"))?;
        let mut nanos = schedstat.split(' ').map_while(|field| field.parse().ok());
        let (ran, waited) = nanos.next().zip(nanos.next()).context("schedstat is short")?;
        self.readings.push(Reading {
            at: Instant::now(),
            overrun,
            main_waited: Duration::from_nanos(waited),
            other_threads: cpu_time(pid)?.saturating_sub(Duration::from_nanos(ran)),
        });
        Ok(())
    }

    fn seconds(&self, trial: &Trial, span: &Range<Instant>) -> Vec<Second> {
        let second = |[before, after]: &[Reading; 2]| Second {
            is_over: trial.samples.p99(&(before.at..after.at)) > trial.target,
            overrun: milliseconds(after.overrun - before.overrun),
            main_waited: milliseconds(after.main_waited - before.main_waited),
            other_threads: milliseconds(after.other_threads.saturating_sub(before.other_threads)),
        };
        let is_within = |[before, _]: &&[Reading; 2]| span.contains(&before.at);
        self.readings.array_windows().filter(is_within).map(second).collect()
    }

    /// A second is over the target once the server has stalled beyond it for 10 ms.
    pub fn print(&self, trial: &Trial, stretches: &[(&str, Range<Instant>)]) {
        println!(
            "\n| The median second | seconds | commands past the target, ms | main thread waited for its core, ms | other threads ran, ms |"
        );
        println!("|---|--:|--:|--:|--:|");
        for (name, span) in stretches {
            let (over, under): (Vec<_>, Vec<_>) =
                self.seconds(trial, span).into_iter().partition(|second| second.is_over);
            for (side, seconds) in [("under", under), ("over", over)] {
                if !seconds.is_empty() {
                    println!(
                        "| {name}, {side} the target | {} | {:.1} | {:.1} | {:.1} |",
                        seconds.len(),
                        median(seconds.iter().map(|second| second.overrun)),
                        median(seconds.iter().map(|second| second.main_waited)),
                        median(seconds.iter().map(|second| second.other_threads)),
                    );
                }
            }
        }
    }
}
