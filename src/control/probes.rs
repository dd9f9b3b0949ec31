//! Turns the probe's round trips into what clients would have seen.
//!
//! The probe waits for each reply, so a stall meets one probe however long it lasts. Clients keep
//! coming meanwhile. So each wait also stands for the probes that would have been sent during it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{Latencies, Timing};

/// The mean gap is that of about this many of the latest probes, whose own gaps are random.
const AVERAGED: u32 = 16;
/// Far more than any account can be charged, and little work after a stall of seconds.
const MOST_ADDED: u32 = 1000;

#[derive(Debug, Default)]
pub(super) struct Probes {
    window: Latencies,
    /// Newest first. The quickest of them has not waited.
    latest: VecDeque<Duration>,
    last_answered: Option<Instant>,
    /// From one probe to the next while neither waits.
    cycle: Option<Duration>,
    /// Waiting time that has not yet amounted to a whole probe.
    uncounted: Duration,
}

impl Probes {
    pub(super) fn record(&mut self, Timing { sent, answered }: Timing) {
        let latency = answered - sent;
        self.latest.truncate(AVERAGED as usize - 1);
        self.latest.push_front(latency);
        let transit = self.latest.iter().copied().fold(latency, Duration::min);
        self.window.record(latency);
        let Some(previous) = self.last_answered.replace(answered) else { return };
        let latest = sent - previous + transit;
        let mean = self.cycle.unwrap_or(latest);
        // When a job begins, the gaps become a hundred times shorter at once.
        let cycle = ((mean * (AVERAGED - 1) + latest) / AVERAGED).min(latest * AVERAGED);
        self.cycle = Some(cycle);

        let wait = latency.saturating_sub(transit);
        let mut offset = cycle.saturating_sub(self.uncounted);
        for _ in 0..MOST_ADDED {
            if offset >= wait {
                break;
            }
            self.window.record(latency - offset);
            offset += cycle;
        }
        self.uncounted = cycle.saturating_sub(offset.saturating_sub(wait));
    }

    /// `None` until there are enough for one of them to have met no slice.
    pub(super) fn quickest(&self) -> Option<Duration> {
        self.latest.iter().copied().min().filter(|_| self.latest.len() == AVERAGED as usize)
    }

    pub(super) fn take_window(&mut self) -> Latencies {
        std::mem::take(&mut self.window)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_counts_by_its_length() {
        let (transit, second) = (Duration::from_micros(50), Duration::from_secs(1));
        let (mut probes, mut random) = (Probes::default(), fastrand::Rng::with_seed(1));
        let start = Instant::now();
        let mut now = start;
        // The server stalls for the first 50 ms of each second.
        while now - start < 20 * second {
            let sent = now + Duration::from_micros(random.u64(..4000));
            let into_second = (sent - start).subsec_micros().into();
            now = sent + transit + Duration::from_micros(50_000_u64.saturating_sub(into_second));
            probes.record(Timing { sent, answered: now });
        }
        let seen = probes.take_window();
        let late_rate = seen.count_over(Duration::from_millis(1)) as f64 / seen.count() as f64;
        assert!((0.04..0.06).contains(&late_rate), "{late_rate}");
    }
}
