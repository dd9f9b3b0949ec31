//! The control law: from latency windows to an allowance.
//!
//! Two loops run on each window. One steers the slice length, so that p99 settles between the
//! baseline and the target. The other keeps accounts: each request earns a fraction of a late one,
//! each late request is charged, and in debt maintenance rests. That holds p99 where slice length
//! cannot, as when a single key takes longer to free than the target allows.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::baseline::Baseline;
use super::window::Lateness;
use super::{Hold, Latencies, Window};
use crate::units::{Span, milliseconds, serde_as_text};

/// What an automatic target adds to the baseline.
const AUTO_MARGIN: Duration = Duration::from_millis(1);
/// Where between baseline and target p99 is steered. The rest covers the hop that we cannot see.
const AIM: f64 = 0.62;
/// The longest slice, as a part of the room under the target. Slices vary, and the clients that
/// waited for one also queue behind each other.
const LONGEST_SLICE: f64 = 0.45;
/// Past this, longer slices gain no throughput on any network and only cost memory.
const SLICE_CEILING: Duration = Duration::from_millis(10);
/// `level` is the slice as a part of the longest one. Below `FULL_SHARE`, the share falls with it.
const LOWEST_LEVEL: f64 = 0.12;
const FIRST_LEVEL: f64 = 0.4;
const FULL_SHARE: f64 = 0.4;
/// A slice turns a lesser stall into a late request. So as the late rate nears `CROWDED`, the highest
/// level falls to `CROWDED_LEVEL`.
const CROWDED: f64 = 0.004;
const CROWDED_LEVEL: f64 = 0.68;
/// Late requests earned per request: part of the 1% that a p99 allows, plus those that come anyway.
const OWN_LATE_RATE: f64 = 0.006;
const ALLOWED_LATE_RATE: f64 = 0.01;
/// Savings of this long absorb the odd stall that is not ours...
const SAVINGS: Duration = Duration::from_secs(3);
/// ...but are void once this many windows in a row are over the target.
const SUSTAINED: u32 = 4;
/// How long a debt may take to repay. It doubles while lateness comes only with our work.
const SHORTEST_REST: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(20);
/// A first baseline takes this many samples, or this long on a slow link.
const BASELINE_SAMPLES: u64 = 50;
const BASELINE_TIME: Duration = Duration::from_millis(500);
/// Work stops this briefly and this often, to keep the baseline current.
const REMEASURE_FOR: Duration = Duration::from_millis(60);
const REMEASURE_EVERY: Duration = Duration::from_secs(10);

/// The p99 that clients may see.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Target {
    /// The measured baseline plus 1 ms.
    #[default]
    Auto,
    Fixed(Span),
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "auto" { Ok(Self::Auto) } else { text.parse().map(Self::Fixed) }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => out.write_str("auto"),
            Self::Fixed(span) => span.fmt(out),
        }
    }
}

serde_as_text!(Target);

/// What maintenance may do until the next window.
#[derive(Debug, Clone, PartialEq)]
pub struct Allowance {
    /// The longest that one batch should occupy the server.
    pub slice: Duration,
    /// The part of the server's time that batches may take together.
    pub share: f64,
    /// The part of a round trip that is not the server's work.
    pub transit: Duration,
    /// A request that has waited this long is late.
    pub target: Duration,
    /// How many slices may be in flight.
    pub depth: usize,
    pub hold: Option<Hold>,
}

/// What jobs did during a window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Demand {
    /// No slice ran.
    Quiet,
    Worked,
}

#[derive(Debug)]
enum Phase {
    Measuring { until: Instant },
    Working,
    Resting { seen: Box<Latencies>, since: Instant },
}

#[derive(Debug)]
pub struct Controller {
    target: Target,
    baseline: Baseline,
    /// While above 0, lone stalls are the server's own, and work is what ends them.
    pub excuses: usize,
    phase: Phase,
    level: f64,
    max_share: f64,
    /// In late requests.
    credit: f64,
    late_windows: u32,
    /// Over about the last `SAVINGS`.
    lately: Lateness,
    samples_per_second: f64,
    rest: Duration,
    started: Instant,
    last_window: Instant,
    last_quiet: Instant,
}

impl Controller {
    pub fn new(target: Target, now: Instant) -> Self {
        Self {
            target,
            baseline: Baseline::new(now),
            excuses: 0,
            phase: Phase::Measuring { until: now },
            level: FIRST_LEVEL,
            max_share: 1.0,
            credit: f64::INFINITY,
            late_windows: 0,
            lately: Lateness::default(),
            samples_per_second: 0.0,
            rest: SHORTEST_REST,
            started: now,
            last_window: now,
            last_quiet: now,
        }
    }

    pub fn set_max_share(&mut self, max_share: f64) {
        self.max_share = max_share;
    }

    pub fn set_target(&mut self, target: Target) {
        self.target = target;
        self.level = self.level.min(FIRST_LEVEL);
        self.credit = self.credit.max(0.0);
        self.rest = SHORTEST_REST;
    }

    pub fn baseline_p99(&self) -> Option<Duration> {
        self.baseline.latencies().p99()
    }

    /// Takes in the window that ends at `now`. Windows should be about 20 ms long.
    pub fn observe(&mut self, window: &Window, demand: Demand, now: Instant) {
        let length = now - std::mem::replace(&mut self.last_window, now);
        if demand == Demand::Quiet {
            self.baseline.add(window, length, now);
            self.last_quiet = now;
        }
        let samples = window.all();
        self.settle_accounts(&samples, length);
        let has_baseline = self.has_baseline(now);
        match &mut self.phase {
            Phase::Measuring { until } if now >= *until && has_baseline => {
                self.phase = Phase::Working;
            }
            Phase::Measuring { .. } => {}
            Phase::Resting { .. } if self.credit >= 0.0 => self.phase = Phase::Working,
            Phase::Resting { seen, .. } if demand == Demand::Quiet => seen.add(&samples),
            Phase::Resting { .. } => {}
            Phase::Working if self.credit < 0.0 => self.begin_rest(demand, now),
            Phase::Working if now - self.last_quiet >= REMEASURE_EVERY => {
                self.phase = Phase::Measuring { until: now + REMEASURE_FOR };
            }
            Phase::Working if demand == Demand::Worked => self.steer(&samples),
            // An allowance that nobody uses proves nothing, so the next job starts small.
            Phase::Working => self.level = self.level.min((self.level * 0.98).max(FIRST_LEVEL)),
        }
    }

    pub fn allowance(&self) -> Allowance {
        let (longest, target) = (self.longest_slice(), self.target_latency());
        let hold = match &self.phase {
            Phase::Working => None,
            Phase::Measuring { .. } => Some(Hold::Baseline),
            Phase::Resting { seen, since } => Some(match seen.p99() {
                Some(p99) if p99 > target && self.last_window - *since >= SHORTEST_REST => {
                    Hold::ClientsSlow { p99_ms: milliseconds(p99), target_ms: milliseconds(target) }
                }
                _ => Hold::BackingOff,
            }),
        };
        let share = (self.level / FULL_SHARE).min(self.max_share);
        let transit = self.baseline.transit(longest / 2);
        // By the longest slice, so that a cut is not undone by sending more of the shorter ones.
        let to_fill = share * (transit + longest).div_duration_f64(longest);
        // A short gap between slices is not worth filling: the waiting clients are served in it.
        let depth = ((to_fill - 0.4).ceil() as usize).max(1);
        Allowance { slice: longest.mul_f64(self.level), share, transit, target, depth, hold }
    }

    fn has_baseline(&self, now: Instant) -> bool {
        let samples = self.baseline.latencies().count();
        samples >= BASELINE_SAMPLES || (samples > 0 && now - self.started >= BASELINE_TIME)
    }

    fn target_latency(&self) -> Duration {
        match self.target {
            Target::Auto => self.baseline_p99().unwrap_or_default() + AUTO_MARGIN,
            Target::Fixed(span) => span.get(),
        }
    }

    /// Rests on the median, so that a spike in the baseline cannot make slices longer or shorter.
    fn longest_slice(&self) -> Duration {
        let room = match self.target {
            Target::Auto => AUTO_MARGIN,
            Target::Fixed(span) => span.get().saturating_sub(self.baseline.usual(0.5)),
        };
        room.mul_f64(LONGEST_SLICE).clamp(Duration::from_micros(100), SLICE_CEILING)
    }

    fn foreign_late_rate(&self) -> f64 {
        let quiet = self.baseline.latencies();
        quiet.count_over(self.target_latency()) as f64 / quiet.count().max(1) as f64
    }

    fn settle_accounts(&mut self, samples: &Latencies, length: Duration) {
        let count = samples.count() as f64;
        let rate = count / length.as_secs_f64().max(1e-3);
        self.samples_per_second += (rate - self.samples_per_second) * 0.2;
        // An automatic target is itself an estimate of the p99, which chance alone often passes.
        let most =
            if self.target == Target::Auto { 2.0 * ALLOWED_LATE_RATE } else { ALLOWED_LATE_RATE };
        let earning = (OWN_LATE_RATE + 2.0 * self.foreign_late_rate()).min(most);
        let per_second = self.samples_per_second * earning;
        // With few samples, a second's earnings would not cover one chance outlier.
        let most_credit = (per_second * SAVINGS.as_secs_f64()).max(3.0);
        let most_debt = (per_second * self.rest.as_secs_f64()).max(20.0 * earning);
        let late = samples.count_over(self.target_latency()) as f64;
        if count > 0.0 {
            self.late_windows =
                if late > count * ALLOWED_LATE_RATE { self.late_windows + 1 } else { 0 };
        }
        let savings =
            self.credit.min(if self.late_windows >= SUSTAINED { 0.0 } else { most_credit });
        self.credit = (savings + count * earning - late).max(-most_debt);
        if self.excuses > 0 && self.late_windows < SUSTAINED {
            self.credit = self.credit.max(0.0);
        }
        self.lately.fade_into(
            (-length.div_duration_f64(SAVINGS)).exp(),
            Lateness { requests: count, late },
        );
        if self.credit >= most_credit / 2.0 {
            self.rest = SHORTEST_REST;
        }
    }

    fn begin_rest(&mut self, demand: Demand, now: Instant) {
        self.phase = Phase::Resting { seen: Box::default(), since: now };
        if demand == Demand::Worked {
            self.level = (self.level * 0.5).max(LOWEST_LEVEL);
        }
        let ours = demand == Demand::Worked && self.foreign_late_rate() < OWN_LATE_RATE;
        self.rest = if ours { (self.rest * 2).min(LONGEST_REST) } else { SHORTEST_REST };
    }

    fn steer(&mut self, samples: &Latencies) {
        let Some(p99) = samples.p99() else { return };
        let target = self.target_latency();
        // A spike in the baseline must not eat the margin.
        let typical = self.baseline.usual(0.5).min(target);
        let floor = self.baseline.usual(0.95).min((typical + target) / 2);
        let aim = floor + (target - floor).mul_f64(AIM);
        let factor = if samples.quantile(0.8) > target {
            0.6
        } else {
            // A tail alone may be someone else's spike, so its size does not deepen the cut.
            let spare = 1.0 - p99.div_duration_f64(aim);
            1.0 + (spare * 0.4).clamp(-0.05, 0.3)
        };
        let highest = 1.0 - (1.0 - CROWDED_LEVEL) * (self.lately.rate() / CROWDED).min(1.0);
        self.level = (self.level * factor).clamp(LOWEST_LEVEL, highest);
    }
}
