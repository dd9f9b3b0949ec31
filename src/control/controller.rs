//! The control law: from windows of latency to the length of a slice, a share, and rests.
//!
//! Two loops run on each window. One steers the slice, so that p99 settles between the baseline and
//! the target. The other keeps each source's account, and rests while any is in debt.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::baseline::Baseline;
use super::gains::Gains;
use super::source::{Circumstances, Source, Watch};
use super::target::{ALLOWED_LATE_RATE, AUTO_MARGIN};
use super::{Hold, Latencies, Target};
use crate::units::milliseconds;

/// A round trip costs a server some tens of microseconds whatever it carries, so a shorter slice
/// would be mostly that. Past this, only the share is cut.
const SHORTEST_SLICE: Duration = Duration::from_micros(100);
/// That cost is under 1% of this, so longer slices gain nothing and only take memory.
pub(super) const SLICE_CEILING: Duration = Duration::from_millis(10);
/// Enough for a median to within a few percent. On a slow link, whatever comes in this long.
const BASELINE_SAMPLES: u64 = 50;
const BASELINE_TIME: Duration = Duration::from_millis(500);
/// At this rate clients show any stall of a millisecond, and the probe has nothing to add.
const DENSE_REQUESTS_PER_SECOND: f64 = 1000.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Measuring { until: Instant },
    Working,
    Resting { since: Instant },
}

/// What jobs and the probe did during a window.
#[derive(Debug, Clone, Copy)]
pub(super) struct Activity {
    pub has_worked: bool,
    /// Lone stalls are the server's own, and work is what ends them.
    pub excuses_stalls: bool,
    /// Of the latest probes, one of which has surely met no slice.
    pub quickest_probe: Option<Duration>,
}

/// What a window has shown of the work in it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Feedback {
    Nothing,
    /// It may grow by this factor, or must shrink by it.
    Steer(f64),
    /// It has made too many requests late.
    Rest,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Pace {
    pub slice: Duration,
    pub longest_slice: Duration,
    pub share: f64,
    /// The part of a round trip that is not the server's work.
    pub transit: Duration,
    /// That of the proxy's clients, or of the probe while there are none.
    pub target: Duration,
    pub baseline_p99: Option<Duration>,
    /// The longest stall that makes no request late. It stays in proportion to the target while
    /// clients are slow by themselves.
    pub room: Duration,
    /// The parts of requests and of windows that were late lately, for the worst source.
    pub late_rate: f64,
    pub late_windows: f64,
    pub has_dense_clients: bool,
    pub hold: Option<Hold>,
}

#[derive(Debug)]
pub(super) struct Controller {
    gains: Gains,
    target: Target,
    /// The probe is always among them.
    sources: BTreeMap<Source, Watch>,
    phase: Phase,
    /// The slice as a part of the longest one.
    slice_fraction: f64,
    started: Instant,
    last_window: Instant,
    last_quiet: Instant,
    quickest_probe: Option<Duration>,
}

impl Controller {
    pub(super) fn new(target: Target, gains: Gains, now: Instant) -> Self {
        let mut controller = Self {
            gains,
            target,
            sources: [(Source::Probe, Watch::new(&gains, now))].into(),
            phase: Phase::Measuring { until: now },
            slice_fraction: gains.first_fraction,
            started: now,
            last_window: now,
            last_quiet: now,
            quickest_probe: None,
        };
        controller.set_target(target);
        controller
    }

    pub(super) fn set_target(&mut self, target: Target) {
        self.target = target;
        self.slice_fraction = self.slice_fraction.min(self.gains.first_fraction);
        let probe_p99 = self.probe_p99();
        for watch in self.sources.values_mut() {
            watch.aim_at(target, probe_p99);
            watch.account.forgive(&self.gains);
        }
    }

    /// Takes in the window that ends at `now`.
    pub(super) fn observe(
        &mut self,
        window: &[(Source, &Latencies)],
        activity: Activity,
        now: Instant,
    ) -> Feedback {
        self.quickest_probe = activity.quickest_probe;
        if self.phase == Phase::Working && self.has_round_trip_grown() {
            self.measure_anew(now);
        }
        self.update_sources(window, activity, now);
        if !activity.has_worked {
            self.last_quiet = now;
        }
        let gains = self.gains;
        let is_in_debt = self.judges().any(|(_, watch)| watch.account.is_in_debt());
        let has_measured = !activity.has_worked && self.has_baseline();
        match self.phase {
            Phase::Measuring { until } if now < until || !has_measured => {}
            Phase::Resting { .. } if is_in_debt => {}
            _ if is_in_debt => return self.begin_rest(activity, now),
            Phase::Measuring { .. } | Phase::Resting { .. } => self.phase = Phase::Working,
            _ if (now - self.last_quiet).as_secs_f64() >= gains.remeasure_every_seconds => {
                let until = now + Duration::from_secs_f64(gains.remeasure_for_seconds);
                self.phase = Phase::Measuring { until };
            }
            Phase::Working if activity.has_worked => return self.steer(window),
            // An allowance that nobody uses proves nothing, so the next job starts small.
            Phase::Working if self.slice_fraction > gains.first_fraction => {
                self.scale_slice(1.0 - gains.tail_cut);
            }
            Phase::Working => {}
        }
        Feedback::Nothing
    }

    pub(super) fn pace(&self) -> Pace {
        let highest = |figure: &dyn Fn(&Watch) -> f64| {
            self.judges().map(|(_, watch)| figure(watch)).fold(0.0, f64::max)
        };
        let longest_slice = self.longest_slice();
        // A slice turns a lesser stall into a late request. So slices give way as those use up the
        // second half of what a p99 allows.
        let unspent = 2.0 * (1.0 - highest(&Watch::avoidable_late_rate) / ALLOWED_LATE_RATE);
        let slice = longest_slice.mul_f64(self.slice_fraction.min(unspent).max(0.0));

        let probe = &self.sources[&Source::Probe];
        let most_jitter = longest_slice / 2;
        let shortened =
            self.quickest_probe.map_or(Duration::MAX, |quickest| quickest + most_jitter);
        let transit = probe.baseline.transit(most_jitter).min(shortened);
        // What a slice waits behind clients looks like its own cost, and must not be most of it.
        let queue = probe.baseline.usual(0.5).saturating_sub(transit);
        let clients = self.judges().find(|(source, _)| *source == Source::Clients);
        let shown = clients.map_or(probe, |(_, watch)| watch);
        let quiet = [shown, probe].map(|watch| watch.baseline.latencies().p99());
        Pace {
            slice: slice.max(SHORTEST_SLICE + 2 * queue).min(longest_slice),
            longest_slice,
            share: (self.slice_fraction / self.gains.full_share_fraction).min(1.0),
            transit,
            target: shown.target,
            baseline_p99: quiet.into_iter().flatten().next(),
            room: self.room().max(shown.target / 2),
            late_rate: highest(&Watch::late_rate),
            late_windows: highest(&|watch| watch.late_windows(&self.gains)),
            has_dense_clients: self.has_dense_clients(),
            hold: self.hold(),
        }
    }

    /// When the latest window ended.
    pub(super) fn last_window(&self) -> Instant {
        self.last_window
    }

    fn room(&self) -> Duration {
        self.judges().map(|(_, watch)| watch.room()).min().unwrap_or(AUTO_MARGIN)
    }

    fn longest_slice(&self) -> Duration {
        Watch::longest_slice(self.room()).clamp(SHORTEST_SLICE, SLICE_CEILING)
    }

    /// The difference would be taken for the cost of keys. A long job leaves too little quiet for
    /// the baseline to follow by itself.
    fn has_round_trip_grown(&self) -> bool {
        let (baseline, slice) = (&self.sources[&Source::Probe].baseline, self.longest_slice());
        let grown_past = baseline.transit(slice / 2) + slice;
        let has_grown = self.quickest_probe.is_some_and(|quickest| quickest > grown_past);
        has_grown && baseline.latencies().count() > 0
    }

    fn measure_anew(&mut self, now: Instant) {
        for watch in self.sources.values_mut() {
            watch.baseline = Baseline::new(now);
        }
        self.phase = Phase::Measuring { until: now };
        self.started = now;
    }

    fn update_sources(
        &mut self,
        window: &[(Source, &Latencies)],
        activity: Activity,
        now: Instant,
    ) {
        let around = Circumstances {
            gains: &self.gains,
            target: self.target,
            probe_p99: self.probe_p99(),
            has_worked: activity.has_worked,
            excuses_stalls: activity.excuses_stalls,
            length: now - self.last_window,
            now,
        };
        self.last_window = now;
        for (source, _) in window.iter().filter(|(_, samples)| samples.count() > 0) {
            self.sources.entry(*source).or_insert_with(|| Watch::new(&self.gains, now));
        }
        let nothing = Latencies::default();
        for (source, watch) in &mut self.sources {
            watch.observe(samples_of(window, *source).unwrap_or(&nothing), around);
        }
        // By then its baseline would be out of date.
        let forgotten_after = Duration::from_secs_f64(2.0 * self.gains.generation_age_seconds);
        self.sources.retain(|source, watch| {
            *source == Source::Probe || watch.silent_for(now) < forgotten_after
        });
    }

    /// The sources whose latency counts now.
    fn judges(&self) -> impl Iterator<Item = (Source, &Watch)> {
        let has_a_say = |(source, watch): &(Source, &Watch)| match source {
            Source::Probe => !self.has_dense_clients(),
            _ => watch.account.is_in_debt() || self.is_heard(watch),
        };
        self.sources.iter().map(|(source, watch)| (*source, watch)).filter(has_a_say)
    }

    fn is_heard(&self, watch: &Watch) -> bool {
        watch.silent_for(self.last_window).as_secs_f64() < self.gains.silence_seconds
    }

    fn has_dense_clients(&self) -> bool {
        self.sources.get(&Source::Clients).is_some_and(|clients| {
            self.is_heard(clients) && clients.requests_per_second() >= DENSE_REQUESTS_PER_SECOND
        })
    }

    fn probe_p99(&self) -> Duration {
        self.sources[&Source::Probe].baseline.latencies().quantile(0.99)
    }

    fn has_baseline(&self) -> bool {
        let samples: u64 = self.sources.values().map(|it| it.baseline.latencies().count()).sum();
        let knows_transit = self.sources[&Source::Probe].baseline.latencies().count() > 1;
        (samples >= BASELINE_SAMPLES && knows_transit)
            || (samples > 0 && self.last_window - self.started >= BASELINE_TIME)
    }

    fn hold(&self) -> Option<Hold> {
        let since = match self.phase {
            Phase::Working => return None,
            Phase::Measuring { .. } => return Some(Hold::Baseline),
            Phase::Resting { since } => since,
        };
        let has_lasted =
            (self.last_window - since).as_secs_f64() >= self.gains.shortest_rest_seconds;
        let slow = self.judges().find_map(|(_, watch)| {
            let p99 = watch.while_resting.p99().filter(|p99| has_lasted && *p99 > watch.target)?;
            Some(Hold::ClientsSlow {
                p99_ms: milliseconds(p99),
                target_ms: milliseconds(watch.target),
            })
        });
        slow.or(Some(Hold::BackingOff))
    }

    fn begin_rest(&mut self, activity: Activity, now: Instant) -> Feedback {
        self.phase = Phase::Resting { since: now };
        for watch in self.sources.values_mut() {
            watch.while_resting.clear();
            if watch.account.is_in_debt() {
                let is_ours = activity.has_worked && watch.is_late_by_our_work();
                watch.account.begin_rest(is_ours, &self.gains);
            }
        }
        if !activity.has_worked {
            return Feedback::Nothing;
        }
        self.scale_slice(1.0 - self.gains.deep_cut);
        Feedback::Rest
    }

    fn steer(&mut self, window: &[(Source, &Latencies)]) -> Feedback {
        let factors = self.judges().filter_map(|(source, watch)| {
            watch.steering_factor(samples_of(window, source)?, &self.gains)
        });
        let Some(factor) = factors.reduce(f64::min) else { return Feedback::Nothing };
        self.scale_slice(factor);
        Feedback::Steer(factor)
    }

    fn scale_slice(&mut self, factor: f64) {
        self.slice_fraction = (self.slice_fraction * factor).clamp(self.gains.lowest_fraction, 1.0);
    }
}

fn samples_of<'a>(window: &[(Source, &'a Latencies)], source: Source) -> Option<&'a Latencies> {
    window.iter().find(|(it, _)| *it == source).map(|(_, samples)| *samples)
}
