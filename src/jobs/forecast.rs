//! What a dry run expects of the real run.

use super::plan::{Plan, TtlRule};
use super::report::{Forecast, Report};
use crate::sample::{Interval, SampleReport};

/// Changing a key costs about as much as walking past this many.
const WALKS_PER_CHANGE: f64 = 1.5;
const BYTES_FREED_PER_SECOND: f64 = 7e8;

impl Forecast {
    pub(super) fn from_sample(sample: &SampleReport, plan: &Plan) -> Self {
        let limit = plan.limit.map_or(u64::MAX, u64::from);
        let Interval { estimate, low, high } = sample.selected_keys;
        let scale = (limit as f64 / estimate.max(1) as f64).min(1.0);
        let scaled = |bytes: u64| (bytes as f64 * scale) as u64;
        let bytes = sample.selected_bytes.filter(|_| estimate > 0);
        Self {
            keys: Interval {
                estimate: estimate.min(limit),
                low: low.min(limit),
                high: high.min(limit),
            },
            bytes: bytes.map(|it| Interval {
                estimate: scaled(it.estimate),
                low: scaled(it.low),
                high: scaled(it.high),
            }),
            seconds: None,
        }
    }

    /// `seconds` is how long the dry run has walked.
    pub(super) fn time(&mut self, report: &Report, seconds: f64, plan: &Plan) {
        let Some(progress) = report.progress.filter(|progress| *progress > 0.0) else { return };
        let limit = plan.limit.map_or(f64::INFINITY, |limit| limit.get() as f64);
        let all_matches = (report.matched as f64 / progress).max(1.0);
        let matches = all_matches.min(limit);
        let walk = seconds / progress * matches / all_matches;
        // With conditions, the dry run has already paid for most of each change.
        let walks_per_change = if plan.select.has_conditions() || plan.ttl != TtlRule::Any {
            0.5
        } else {
            WALKS_PER_CHANGE
        };
        let changes = matches * walks_per_change * seconds / report.scanned.max(1) as f64;
        let freeing = self
            .bytes
            .filter(|_| plan.frees_memory())
            .map_or(0.0, |bytes| bytes.estimate as f64 / BYTES_FREED_PER_SECOND);
        let at_max_rate = plan.max_rate.map_or(0.0, |rate| matches / f64::from(rate.get()));
        self.seconds = Some((walk + changes + freeing).max(at_max_rate));
    }
}
