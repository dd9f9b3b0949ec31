//! Where a run has got to, and the report that follows from that.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::control::Hold;
use crate::jobs::engine::Sweep;
use crate::jobs::job::Job;
use crate::usage::Lookout;

/// Rate and ETA are taken over this many of the latest reports.
const TREND: usize = 30;

#[derive(Default)]
pub(super) struct Stage {
    pub lookout: Mutex<Option<Arc<Lookout>>>,
    pub sweep: Mutex<Option<Arc<Sweep>>>,
    /// A reason to wait outside any sweep.
    pub hold: Mutex<Option<Hold>>,
    /// When the job's own sweep began, which for a dry run is after its sample.
    pub sweep_began: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy)]
struct Point {
    seconds: f64,
    matched: u64,
    progress: f64,
}

pub(super) struct Publisher {
    began: Instant,
    seconds_before: f64,
    /// Newest first.
    trend: VecDeque<Point>,
}

impl Publisher {
    pub(super) fn new(job: &Job) -> Self {
        let seconds_before = job.recorder.record().report.seconds;
        Self { began: job.host.clock.now(), seconds_before, trend: VecDeque::new() }
    }

    pub(super) fn publish(&mut self, job: &Job, stage: &Stage) {
        let now = job.host.clock.now();
        let sweep = stage.sweep.lock().clone();
        let shards = sweep.as_ref().map(|sweep| sweep.shard_reports());
        let live_use = stage.lookout.lock().as_deref().map(Lookout::seen);
        let hold = stage.hold.lock().clone().or(sweep.and_then(|sweep| sweep.hold.lock().clone()));
        let sweep_began = *stage.sweep_began.lock();

        let mut record = job.recorder.record();
        record.count();
        let report = &mut record.report;
        report.seconds = self.seconds_before + (now - self.began).as_secs_f64();
        if let Some(shards) = shards {
            report.shards = shards;
        }
        report.explain_pace(hold);
        report.live_use = live_use.or(report.live_use.take());
        let Some(sweep_began) = sweep_began else { return };

        let latest = Point {
            seconds: report.seconds,
            matched: report.matched,
            progress: report.progress.unwrap_or(0.0),
        };
        self.trend.truncate(TREND);
        self.trend.push_front(latest);
        let earliest = self.trend[self.trend.len() - 1];
        let seconds = (latest.seconds - earliest.seconds).max(1e-3);
        let gained = latest.progress - earliest.progress;
        report.rate = latest.matched.saturating_sub(earliest.matched) as f64 / seconds;
        report.eta_seconds = (gained > 0.0).then(|| (1.0 - latest.progress) * seconds / gained);
        if let Some(mut forecast) = report.forecast.take() {
            let walked_for = self.seconds_before + (now - sweep_began).as_secs_f64();
            forecast.time(report, walked_for, &job.plan);
            report.forecast = Some(forecast);
        }
    }
}
