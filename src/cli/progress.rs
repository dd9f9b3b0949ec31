//! Progress on stderr: a bar on a terminal, a line now and then elsewhere.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::mem::{Discriminant, discriminant};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::output;
use crate::control::Hold;
use crate::jobs::{Forecast, Report, ShardReport};
use crate::units::{bytes, count, latency, roughly};

const FIRST_LINE_AFTER: Duration = Duration::from_millis(400);
const LINE_EVERY: Duration = Duration::from_secs(5);
/// A change of hold gets a line of its own, but no more often than this.
const HOLD_LINE_EVERY: Duration = Duration::from_millis(500);
const BAR_STEPS: u64 = 1000;
const MOST_SHARD_LINES: usize = 16;

pub(super) enum Progress {
    Bar(ProgressBar),
    Lines {
        last: Instant,
        due: Duration,
        hold: Option<Discriminant<Hold>>,
        /// Each piece of advice is given once.
        advised: BTreeSet<String>,
    },
}

impl Progress {
    pub(super) fn new() -> Self {
        if !std::io::stderr().is_terminal() {
            return Self::Lines {
                last: Instant::now(),
                due: FIRST_LINE_AFTER,
                hold: None,
                advised: BTreeSet::new(),
            };
        }
        let style = ProgressStyle::with_template("{bar:20.cyan/dim} {msg}")
            .expect("the template is a constant");
        Self::Bar(
            ProgressBar::new(BAR_STEPS).with_style(style).with_finish(ProgressFinish::AndClear),
        )
    }

    pub(super) fn show(&mut self, report: &Report) {
        match self {
            Self::Bar(bar) => {
                bar.set_position((report.progress.unwrap_or(0.0) * BAR_STEPS as f64) as u64);
                let mut lines = lines(report);
                lines.extend(report.notable_advice().map(Into::into));
                bar.set_message(lines.join("\n"));
            }
            Self::Lines { last, due, hold, advised } => {
                let now = report.lasting_hold().map(discriminant);
                if last.elapsed() >= if now == *hold { *due } else { HOLD_LINE_EVERY.min(*due) } {
                    output::aside(format!("job {}: {}", report.id, lines(report).join("; ")));
                    (*last, *due, *hold) = (Instant::now(), LINE_EVERY, now);
                    if let Some(advice) = report.notable_advice()
                        && advised.insert(advice.into())
                    {
                        output::aside(format!("job {}: {advice}", report.id));
                    }
                }
            }
        }
    }
}

pub(super) fn percent(progress: Option<f64>) -> String {
    progress.map_or("?%".into(), |progress| format!("{:.0}%", (progress * 100.0).floor()))
}

fn lines(report: &Report) -> Vec<String> {
    let mut facts = vec![percent(report.progress)];
    facts.push(match report.task {
        Some(task) if !report.dry_run => format!("{} {}", count(report.changed), task.past_tense()),
        _ => format!("{} matched", count(report.matched)),
    });
    facts.extend(report.expected_matches().map(|total| format!("about {} in all", count(total))));
    facts.push(format!("{}/s", count(report.rate as u64)));
    facts.extend(report.eta_seconds.map(|eta| format!("ETA {}", roughly(eta))));
    let mut lines = vec![facts.join(", ")];
    if let Some(Forecast { bytes: size, seconds, .. }) = &report.forecast {
        let size = size.map(|size| format!("about {} in memory", bytes(size.estimate)));
        let time = seconds.map(|seconds| format!("real run roughly {}", roughly(seconds)));
        lines.extend(size.into_iter().chain(time).reduce(|size, time| format!("{size}, {time}")));
    }
    lines.extend(report.live_use.iter().filter(|seen| seen.uses > 0).map(ToString::to_string));
    match &report.shards[..] {
        [] | [_] => lines.extend(report.shards.iter().filter_map(latency_against_target)),
        shards => lines.extend(shards.iter().take(MOST_SHARD_LINES).map(shard_line)),
    }
    let is_shown = report.shards.len() > 1
        && report.shards.iter().take(MOST_SHARD_LINES).any(|it| it.hold == report.hold);
    lines.extend(report.hold.iter().filter(|_| !is_shown).map(|hold| format!("holding: {hold}")));
    lines.extend(report.notable_limit().map(|limit| format!("limited by {limit}")));
    lines
}

fn latency_against_target(shard: &ShardReport) -> Option<String> {
    let whose = if shard.has_clients { "client" } else { "probe" };
    Some(format!("{whose} p99 {}, target {}", latency(shard.p99_ms?), latency(shard.target_ms)))
}

fn shard_line(shard: &ShardReport) -> String {
    let state = shard
        .hold
        .as_ref()
        .map(|hold| format!("holding: {hold}"))
        .or_else(|| latency_against_target(shard));
    format!("{} {} {}", shard.server, percent(shard.progress), state.unwrap_or_default())
}
