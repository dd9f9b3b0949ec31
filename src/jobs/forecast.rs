//! What a dry run expects of the real run.

use serde::{Deserialize, Serialize};

use super::{Report, Spec};
use crate::keys::Selection;
use crate::sample::{Interval, SampleOptions, SampleReport};

const SAMPLES: u64 = 4000;
/// Changing a key costs about as much as walking past this many.
const WALKS_PER_CHANGE: f64 = 1.5;
const BYTES_FREED_PER_SECOND: f64 = 7e8;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Forecast {
    pub keys: Interval,
    /// Unknown where MEMORY is forbidden, or where the sample met no match.
    pub bytes: Option<Interval>,
    /// A rough figure, from the dry run's own pace.
    pub seconds: Option<f64>,
}

impl Forecast {
    /// The sample that a dry run of `spec` takes first.
    pub(super) fn sample_for(spec: &Spec) -> (Selection, SampleOptions) {
        let no_ttl =
            spec.select.no_ttl || spec.expire.as_ref().is_some_and(|expiry| !expiry.shorten);
        let options =
            SampleOptions { samples: SAMPLES.try_into().ok(), ..SampleOptions::default() };
        (Selection { no_ttl, ..spec.select.clone() }, options)
    }

    pub(super) fn from_sample(sample: &SampleReport, spec: &Spec) -> Self {
        let limit = spec.limits.limit.map_or(u64::MAX, u64::from);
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
    pub(super) fn time(&mut self, report: &Report, seconds: f64, spec: &Spec) {
        let Some(progress) = report.progress.filter(|progress| *progress > 0.0) else { return };
        let limit = spec.limits.limit.map_or(f64::INFINITY, |limit| limit.get() as f64);
        let all_matches = (report.matched as f64 / progress).max(1.0);
        let matches = all_matches.min(limit);
        let walk = seconds / progress * matches / all_matches;
        // With conditions, the dry run has already paid for most of each change.
        let walks_per_change = if spec.select.has_conditions() || spec.expire.is_some() {
            0.5
        } else {
            WALKS_PER_CHANGE
        };
        let changes = matches * walks_per_change * seconds / report.scanned.max(1) as f64;
        let freeing = self
            .bytes
            .filter(|_| spec.expire.is_none())
            .map_or(0.0, |bytes| bytes.estimate as f64 / BYTES_FREED_PER_SECOND);
        let at_max_rate = spec.limits.max_rate.map_or(0.0, |rate| matches / f64::from(rate.get()));
        self.seconds = Some((walk + changes + freeing).max(at_max_rate));
    }
}
