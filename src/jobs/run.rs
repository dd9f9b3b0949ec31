//! One run of a job, from being taken up to its last checkpoint.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::engine::{Ending, Purpose, Surveying, Sweep};
use super::interrupt::Interrupt;
use super::job::Job;
use super::live;
use super::pass::{Pass, Tally};
use super::{Forecast, ShardReport, State, Stop, Task};
use crate::backup::Writer;
use crate::keys::Selection;
use crate::sample::{SampleOptions, SampleReport};
use crate::upstream::{Endpoint, Fault};
use crate::usage::{Lookout, Watchlist};

const PUBLISH_EVERY: Duration = Duration::from_millis(100);
const SAVE_EVERY: Duration = Duration::from_millis(500);
/// Rate and ETA are taken over this many of the latest reports.
const TREND: usize = 30;

struct Run<'a> {
    job: &'a Job,
    began: Instant,
    watch: Option<Arc<Lookout>>,
    /// When sampling was over, if this job does more than sample.
    walk_began: Option<Instant>,
    seconds_before: f64,
    /// Seconds, matches and progress.
    trend: VecDeque<(f64, u64, f64)>,
}

/// Gives whether the final state is on disk.
pub(super) fn run(job: &Job, watchlist: Option<&Arc<Watchlist>>) -> bool {
    let seconds_before = job.report().seconds;
    let mut run = Run {
        job,
        began: Instant::now(),
        watch: None,
        walk_began: None,
        seconds_before,
        trend: VecDeque::new(),
    };
    let outcome = live::begin(job, watchlist).and_then(|watch| {
        run.watch = watch;
        run.sweep()
    });
    let closed = job.files.backup.iter().try_for_each(Writer::close);
    let outcome = outcome.and_then(|ending| {
        closed.map(|()| ending).map_err(|error| format!("cannot write the backup: {error}"))
    });
    run.conclude(outcome);
    let saved = job.save();
    if let Err(Interrupt::Fatal(error)) = &saved {
        let mut record = job.record.lock();
        record.report.error.get_or_insert_with(|| error.clone());
        record.end(State::Failed);
    }
    saved.is_ok()
}

impl Run<'_> {
    fn sweep(&mut self) -> Result<Ending, String> {
        let (job, spec) = (self.job, &self.job.spec);
        if spec.task == Task::Sample {
            let (ending, sample) =
                self.survey(spec.select.clone(), spec.sample.clone().unwrap_or_default())?;
            job.record.lock().report.sample = sample;
            return Ok(ending);
        }
        if !spec.execute
            && spec.select.keys_from.is_none()
            && spec.restore.is_none()
            && job.report().forecast.is_none()
        {
            let (select, options) = Forecast::sample_for(spec);
            // A dry run needs less than a sample does, and goes on without one.
            let sample = self.survey(select, options).ok().and_then(|(_, sample)| sample);
            let mut record = job.record.lock();
            record.report.forecast = sample.map(|sample| Forecast::from_sample(&sample, spec));
            record.report.first_refusal = None;
        }
        self.walk_began = Some(Instant::now());
        let passes = job.record.lock().passes.clone();
        self.watch(&Sweep::new(
            job,
            if spec.execute { Purpose::Change } else { Purpose::Rehearse },
            passes,
        ))
    }

    /// A sample has no checkpoint: taken up again, it starts over.
    fn survey(
        &mut self,
        select: Selection,
        options: SampleOptions,
    ) -> Result<(Ending, Option<SampleReport>), String> {
        let sweep = Sweep::new(
            self.job,
            Purpose::Survey(Box::new(Surveying::new(select, options))),
            Vec::new(),
        );
        Ok(match (self.watch(&sweep)?, &sweep.purpose) {
            (Ending::Complete, Purpose::Survey(surveying)) => {
                (Ending::Complete, Some(surveying.report(&sweep.passes.snapshot())))
            }
            (ending, _) => (ending, None),
        })
    }

    /// Runs the sweep on a thread of its own, so that a stuck server delays no checkpoint.
    fn watch(&mut self, sweep: &Sweep) -> Result<Ending, String> {
        let (report, ending) = mpsc::channel();
        let (mut saved, mut failure) = (Instant::now(), None);
        std::thread::scope(|scope| {
            scope.spawn(move || report.send(sweep.run()));
            loop {
                let outcome = match ending.recv_timeout(PUBLISH_EVERY) {
                    Ok(outcome) => Some(outcome),
                    Err(mpsc::RecvTimeoutError::Timeout) => None,
                    Err(mpsc::RecvTimeoutError::Disconnected) => {
                        Some(Err("internal error: see the log".into()))
                    }
                };
                self.publish(sweep);
                if let Some(outcome) = outcome {
                    return failure.map_or(outcome, Err);
                }
                if let Some(stop) = self.job.folder.requested_stop() {
                    self.job.ask_to_stop(stop);
                }
                if saved.elapsed() >= SAVE_EVERY {
                    if let Err(Interrupt::Fatal(error)) = self.job.save() {
                        self.job.stopping.store(true, Relaxed);
                        failure = Some(error);
                    }
                    saved = Instant::now();
                }
            }
        })
    }

    fn publish(&mut self, sweep: &Sweep) {
        let passes = sweep.passes.snapshot();
        let shards = self.shard_reports(sweep, &passes);
        let mut tally = Tally::default();
        passes.iter().for_each(|pass| tally.add(&pass.tally));
        let record = &mut *self.job.record.lock();
        let (report, ledger) = (&mut record.report, &record.ledger);
        report.seconds = self.seconds_before + self.began.elapsed().as_secs_f64();
        report.hold = sweep
            .hold
            .lock()
            .clone()
            .or_else(|| shards.iter().find_map(|shard| shard.hold.clone()));
        report.shards = shards;
        report.live_use = self.watch.as_deref().map(Lookout::seen);
        // The sample before a dry run is not its progress.
        if self.walk_began.is_none() && self.job.spec.task != Task::Sample {
            return;
        }

        report.changed = ledger.changed;
        report.unconfirmed = ledger.unconfirmed;
        report.matched = tally.rehearsed + ledger.changed + ledger.unconfirmed + tally.refused;
        report.progress = progress(passes.iter());
        let walked =
            record.listed.zip(report.progress).map(|(listed, part)| (listed as f64 * part) as u64);
        report.scanned =
            walked.unwrap_or_else(|| passes.iter().map(Pass::scanned).sum()).max(report.matched);
        (report.refused, report.missing, report.protected) =
            (tally.refused, tally.missing, tally.protected);
        if report.is_from_list {
            // A batch that was cut short is read again, and then finds its own work gone.
            report.missing = report.missing.min(report.scanned - report.matched);
        }
        (report.existing, report.expired) = (tally.existing, tally.expired);

        let now = (report.seconds, report.matched, report.progress.unwrap_or(0.0));
        self.trend.truncate(TREND);
        self.trend.push_front(now);
        let then = self.trend[self.trend.len() - 1];
        let seconds = (now.0 - then.0).max(1e-3);
        report.rate = now.1.saturating_sub(then.1) as f64 / seconds;
        report.eta_seconds = (now.2 > then.2).then(|| (1.0 - now.2) * seconds / (now.2 - then.2));
        if let Some(began) = self.walk_began {
            if let Some(mut forecast) = report.forecast.take() {
                forecast.time(
                    report,
                    self.seconds_before + began.elapsed().as_secs_f64(),
                    &self.job.spec,
                );
                report.forecast = Some(forecast);
            }
            record.passes = passes;
        }
    }

    fn shard_reports(&self, sweep: &Sweep, passes: &[Pass]) -> Vec<ShardReport> {
        let reading = |endpoint: &Endpoint| self.job.deployment.node(endpoint).reading();
        let shards = sweep.shards.lock().clone();
        let reports = shards.into_iter().map(|(server, gauges)| {
            let passes = passes.iter().filter(|pass| pass.primary == server);
            let current = passes.clone().find(|pass| !pass.is_finished);
            let replica =
                current.and_then(|pass| pass.replica.as_ref()).map(|(replica, _)| reading(replica));
            let primary = reading(&server);
            let paced = current.and(primary.hold.or(replica.and_then(|replica| replica.hold)));
            ShardReport {
                progress: progress(passes.clone()),
                scanned: passes.map(Pass::scanned).sum(),
                matched: gauges.changed.load(Relaxed),
                hold: gauges.current_hold().or(paced),
                p99_ms: primary.client_p99_ms.or(primary.probe_p99_ms),
                has_clients: primary.client_p99_ms.is_some(),
                target_ms: primary.target_ms,
                count: gauges.count.load(Relaxed),
                batch: gauges.batch.load(Relaxed),
                server,
            }
        });
        reports.collect()
    }

    fn conclude(&self, outcome: Result<Ending, String>) {
        let job = self.job;
        let found_nothing = outcome == Ok(Ending::Complete)
            && job.report().matched == 0
            && job.spec.restore.is_none();
        let other_dbs =
            if found_nothing { self.other_dbs().unwrap_or_default() } else { Vec::new() };
        let mut record = job.record.lock();
        record.report.other_dbs = other_dbs;
        record.report.limit_reached = outcome == Ok(Ending::LimitReached);
        record.ledger.close();
        let objection = self.watch.as_deref().and_then(Lookout::objection);
        if let Some(objection) = objection.filter(|_| outcome == Ok(Ending::Stopped)) {
            record.note(format!("--if-unused paused the job: {objection}"));
        }
        let state = match outcome {
            Ok(Ending::Stopped) => Ok(job.asked_stop().unwrap_or(Stop::Pause).state()),
            Ok(_) if record.report.refused > 0 => Ok(State::Incomplete),
            Ok(_) => Ok(State::Done),
            Err(error) => Err(error),
        };
        let state = state.and_then(|state| {
            if state.has_ended() {
                record
                    .write_off_doubts(job.files.log.as_ref())
                    .map_err(|error| format!("cannot write the log: {error}"))?;
            }
            Ok(state)
        });
        record.end(*state.as_ref().unwrap_or(&State::Failed));
        record.report.error = state.err();
    }

    fn other_dbs(&self) -> Result<Vec<(u32, u64)>, Fault> {
        let keyspace = self.job.connect_to_any()?.info(&["keyspace"])?;
        let others = keyspace.numbered("db").filter(|(db, _)| *db != self.job.spec.db());
        Ok(others.filter_map(|(db, fields)| Some((db, fields.number("keys")?))).collect())
    }
}

/// The mean of the passes' progress, weighed by their sizes.
fn progress<'a>(passes: impl Iterator<Item = &'a Pass> + Clone) -> Option<f64> {
    let weight = |pass: &Pass| pass.size.unwrap_or(0).max(1) as f64;
    let done: Option<f64> = passes.clone().map(|pass| Some(pass.progress()? * weight(pass))).sum();
    let total: f64 = passes.map(weight).sum();
    done.filter(|_| total > 0.0).map(|done| done / total)
}
