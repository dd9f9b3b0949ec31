//! One timed run under load, with the p99 of no maintenance measured just before it.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use slacktide::demo::Samples;
use slacktide::units::{count, milliseconds};

use crate::rig::{Rig, TARGET};

const BASELINE: Duration = Duration::from_secs(2);
const SECOND: Duration = Duration::from_secs(1);
const MOST_REPEATS: usize = 2;

/// When the work ran, and how many keys it dealt with.
pub struct Work {
    pub span: Range<Instant>,
    pub keys: u64,
}

pub struct Trial {
    pub name: String,
    pub work: Work,
    pub samples: Samples,
    pub quiet: Range<Instant>,
    /// How often the run was put off because the machine was noisy.
    pub repeats: usize,
    pub target: Duration,
    /// The server's CPU time while the work ran.
    pub busy: Duration,
}

pub fn timed(work: impl FnOnce() -> Result<u64>) -> Result<Work> {
    let start = Instant::now();
    let keys = work()?;
    Ok(Work { span: start..Instant::now(), keys })
}

pub fn heading() {
    println!(
        "| Run | keys/s | seconds | client p99, ms | with no job | seconds over target | with no job | server busy | repeats |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|");
}

impl Trial {
    /// Clients send to `address`.
    pub fn run(
        rig: &Rig,
        name: &str,
        address: &str,
        work: impl FnOnce() -> Result<Work>,
    ) -> Result<Self> {
        let mut repeats = 0;
        loop {
            let load = rig.load(address)?;
            let quiet = Instant::now()..Instant::now() + BASELINE;
            std::thread::sleep(BASELINE);
            let mut samples = load.finish()?;
            if samples.p99(&quiet) > rig.noise_limit && repeats < MOST_REPEATS {
                repeats += 1;
                continue;
            }
            let load = rig.load(address)?;
            let before = rig.server_cpu()?;
            let work = work()?;
            let busy = rig.server_cpu()? - before;
            samples.extend(load.finish()?);
            let target = rig.target.unwrap_or_else(|| samples.p99(&quiet) + TARGET);
            let trial = Self { name: name.into(), work, samples, quiet, repeats, target, busy };
            trial.print();
            return Ok(trial);
        }
    }

    /// What p99 is like through the proxy with no job, over a longer time.
    pub fn no_job(rig: &Rig, length: Duration) -> Result<Self> {
        let wait = || {
            std::thread::sleep(length);
            Ok(0)
        };
        Self::run(rig, "no job", &rig.proxy(), || timed(wait))
    }

    pub fn slacktide(rig: &Rig, name: &str, words: &str) -> Result<Self> {
        Self::run(rig, name, &rig.proxy(), || timed(|| Ok(rig.job(words)?.changed)))
    }

    pub fn seconds(&self) -> f64 {
        (self.work.span.end - self.work.span.start).as_secs_f64()
    }

    pub fn rate(&self) -> f64 {
        self.work.keys as f64 / self.seconds()
    }

    pub fn p99(&self) -> Duration {
        self.samples.p99(&self.work.span)
    }

    /// As "3 of 10".
    pub fn seconds_over(&self, span: &Range<Instant>) -> String {
        let seconds = self.samples.p99_by(SECOND, span);
        format!("{} of {}", seconds.iter().filter(|p99| **p99 > self.target).count(), seconds.len())
    }

    /// In thousandths.
    pub fn late_by_second(&self) -> Vec<u64> {
        let seconds = self.samples.by(SECOND, &self.work.span);
        seconds.iter().map(|it| 1000 * it.count_over(self.target) / it.count().max(1)).collect()
    }

    fn print(&self) {
        println!(
            "| {} | {} | {:.2} | {:.2} | {:.2} | {} | {} | {:.0}% | {} |",
            self.name,
            count(self.rate() as u64),
            self.seconds(),
            milliseconds(self.p99()),
            milliseconds(self.samples.p99(&self.quiet)),
            self.seconds_over(&self.work.span),
            self.seconds_over(&self.quiet),
            100.0 * self.busy.as_secs_f64() / self.seconds(),
            self.repeats,
        );
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[values.len() / 2] + values[(values.len() - 1) / 2]) / 2.0
}

/// The fastest trial that held its target, or else the one that came nearest.
pub fn best_holding(trials: &[Trial]) -> &Trial {
    let holding = trials
        .iter()
        .filter(|trial| trial.p99() <= trial.target)
        .max_by(|a, b| a.rate().total_cmp(&b.rate()));
    holding.or_else(|| trials.iter().min_by_key(|trial| trial.p99())).expect("there are trials")
}

pub fn print_ratio(ours: f64, peer: &Trial) {
    println!("{:.2}x {} (p99 {:.2} ms)", ours / peer.rate(), peer.name, milliseconds(peer.p99()));
}
