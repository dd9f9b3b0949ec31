//! One source of latency. Each is judged by itself, so that many requests on time cannot hide
//! another source's late ones.

use std::time::{Duration, Instant};

use super::Latencies;
use super::account::{Account, Entry, explained_late_rate};
use super::baseline::Baseline;
use super::gains::Gains;
use super::sizer::OVERLONG;
use super::target::{AUTO_MARGIN, Target};

/// Where between baseline and target p99 is steered. A window's p99 scatters round that by about a
/// quarter, and the rest covers the hop from the client, which is not measured.
const AIM: f64 = 0.62;
/// A client waits for one slice. One that takes half as long again as planned is not yet taken for
/// a rise in cost, and must still fit in the room under the target, with a tenth to spare.
const LONGEST_SLICE: f64 = 0.9 / OVERLONG;
const RESOLUTION: Duration = Duration::from_micros(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// Those of this process's proxy.
    Clients,
    Probe,
    /// The clients of another sidecar.
    Peer(u64),
}

/// Over about the last `memory_seconds`.
#[derive(Debug, Default, Clone, Copy)]
struct Recent {
    seconds: f64,
    requests: f64,
    late: f64,
    /// Late, or so nearly that the hop from the client, which is not measured, may make them so.
    at_risk: f64,
    /// Those of them that were within the room of the target, so that shorter slices would have
    /// saved many.
    barely_late: f64,
    /// The length of the windows that were over the target.
    late_seconds: f64,
}

/// What all sources share in one window.
#[derive(Clone, Copy)]
pub(super) struct Circumstances<'a> {
    pub gains: &'a Gains,
    pub target: Target,
    /// Stands in for a baseline that has too few samples for a p99.
    pub probe_p99: Duration,
    pub has_worked: bool,
    pub excuses_stalls: bool,
    pub length: Duration,
    pub now: Instant,
}

#[derive(Debug)]
pub(super) struct Watch {
    pub baseline: Baseline,
    pub account: Account,
    /// A request that has waited longer is late.
    pub target: Duration,
    /// What a slice may add to a request.
    room: Duration,
    /// The samples of the rest that is going on.
    pub while_resting: Latencies,
    recent: Recent,
    /// Requests, and those that were late, in about the last `memory_seconds` of work.
    during_work: (f64, f64),
    heard: Instant,
}

impl Watch {
    pub(super) fn new(gains: &Gains, now: Instant) -> Self {
        Self {
            baseline: Baseline::new(now),
            account: Account::new(gains),
            target: AUTO_MARGIN,
            room: AUTO_MARGIN,
            while_resting: Latencies::default(),
            recent: Recent::default(),
            during_work: (0.0, 0.0),
            heard: now,
        }
    }

    pub(super) fn observe(&mut self, samples: &Latencies, around: Circumstances) {
        let Circumstances { gains, length, now, .. } = around;
        if !around.has_worked {
            self.baseline.add(samples, length, gains, now);
            self.while_resting.add(samples);
        }
        self.aim_at(around.target, around.probe_p99);
        let requests = samples.count() as f64;
        let late = samples.count_over(self.target) as f64;
        let margin = self.room.mul_f64(gains.hop_margin);
        let at_risk = samples.count_over(self.target.saturating_sub(margin)) as f64;
        let far_too_late = samples.count_over(self.target + self.room) as f64;
        let kept = (-length.as_secs_f64() / gains.memory_seconds).exp();
        self.recent = Recent {
            seconds: self.recent.seconds * kept + length.as_secs_f64(),
            requests: self.recent.requests * kept + requests,
            late: self.recent.late * kept + late,
            at_risk: self.recent.at_risk * kept + at_risk,
            barely_late: self.recent.barely_late * kept + at_risk - far_too_late,
            late_seconds: self.recent.late_seconds * kept,
        };
        if around.has_worked {
            let (earlier, earlier_late) = self.during_work;
            self.during_work = (earlier * kept + requests, earlier_late * kept + late);
        }
        if requests > 0.0 {
            self.heard = now;
        }
        let entry = Entry {
            requests,
            late,
            requests_per_second: self.requests_per_second(),
            foreign_late_rate: self.foreign_late_rate(),
            excuses_stalls: around.excuses_stalls,
        };
        if entry.is_over() {
            self.recent.late_seconds += length.as_secs_f64();
        }
        self.account.settle(entry, length, gains);
    }

    pub(super) fn aim_at(&mut self, target: Target, probe_p99: Duration) {
        match target {
            Target::Auto => {
                let own = self.baseline.latencies().quantile(0.99);
                let p99 = if self.baseline.has_a_tail() { own } else { own.max(probe_p99) };
                self.target = p99 + AUTO_MARGIN;
                self.room = AUTO_MARGIN;
            }
            Target::Fixed(span) => {
                self.target = span.get();
                // By the median, so that a spike in the baseline cannot make slices shorter.
                self.room = self.target.saturating_sub(self.baseline.usual(0.5));
            }
        }
    }

    pub(super) fn room(&self) -> Duration {
        self.room
    }

    pub(super) fn longest_slice(room: Duration) -> Duration {
        room.mul_f64(LONGEST_SLICE)
    }

    pub(super) fn silent_for(&self, now: Instant) -> Duration {
        now - self.heard
    }

    pub(super) fn requests_per_second(&self) -> f64 {
        self.recent.requests / self.recent.seconds.max(f64::MIN_POSITIVE)
    }

    pub(super) fn late_rate(&self) -> f64 {
        self.recent.late / self.recent.requests.max(1.0)
    }

    /// The late rate, as far as shorter slices could lower it. About as many requests again are late
    /// by more, in the same stalls.
    pub(super) fn avoidable_late_rate(&self) -> f64 {
        self.recent.at_risk.min(2.0 * self.recent.barely_late) / self.recent.requests.max(1.0)
    }

    /// The part of the latest windows that were over the target, by however much.
    pub(super) fn late_windows(&self, gains: &Gains) -> f64 {
        self.recent.late_seconds / gains.memory_seconds
    }

    /// Whether more requests are late during work than a quiet server with our allowance explains.
    /// Where they are not, long rests would starve the job and hardly help the clients.
    pub(super) fn is_late_by_our_work(&self) -> bool {
        let (requests, late) = self.during_work;
        late > requests * explained_late_rate(self.foreign_late_rate())
    }

    fn foreign_late_rate(&self) -> f64 {
        let quiet = self.baseline.latencies();
        quiet.count_over(self.target) as f64 / quiet.count().max(1) as f64
    }

    /// By how much this window asks slices to grow. `None` if it has no samples.
    pub(super) fn steering_factor(&self, samples: &Latencies, gains: &Gains) -> Option<f64> {
        let p99 = samples.p99()?;
        if samples.quantile(1.0 - gains.many_late) > self.target {
            return Some(1.0 - gains.deep_cut);
        }
        // A spike in the baseline must not eat the margin.
        let typical = self.baseline.usual(0.5).min(self.target);
        let floor = self.baseline.usual(0.95).min((typical + self.target) / 2);
        let aim = floor + (self.target - floor).mul_f64(AIM);
        // By what a slice can change, which leaves out the network.
        let spare =
            1.0 - p99.saturating_sub(typical).div_duration_f64((aim - typical).max(RESOLUTION));
        Some(1.0 + (spare * gains.steering).clamp(-gains.tail_cut, gains.growth))
    }
}
