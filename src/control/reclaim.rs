//! Paces the freeing of memory, whose cost comes seconds after the delete.
//!
//! The server's allocator gives empty pages back to the system over the next ten seconds, on a
//! thread of its own. Where that thread shares the server's core, clients wait for it, and by then
//! a rest no longer helps.

use std::time::{Duration, Instant};

use super::window::Lateness;

/// How long the allocator takes to give pages back.
const DECAY: Duration = Duration::from_secs(10);
/// Bytes a second for each millisecond of slice. The allocator works in ten runs a second, at 0.3 to
/// 0.7 ms a megabyte, so that at this rate a run is about as long as the target allows.
const FIRST_RATE: f64 = 50e6;
/// This long's worth of the rate may be freed at once. The share falls from half of it on.
const BURST: Duration = Duration::from_secs(5);
const STEER_EVERY: Duration = Duration::from_secs(1);
/// A second is troubled above this late rate, if that is also this much more than is usual.
const TROUBLED: f64 = 0.007;
const ADDED: f64 = 0.002;
/// Fewer troubled seconds in a row are taken for noise.
const TROUBLED_IN_A_ROW: u32 = 3;
/// How long the rate rises only slowly after a cut.
const WARY_FOR: Duration = Duration::from_secs(30);
/// The server's figures, and our looks at them, are each up to a tenth of a second old.
const FIGURES_LAG: Duration = Duration::from_millis(400);
const GAINS: (f64, f64) = (0.4, 1000.0);

#[derive(Debug, Default)]
pub(super) struct Reclaim {
    /// The latest size of the pages in use, and its time.
    pages: Option<(u64, Instant)>,
    /// Freed ahead of the rate.
    ahead: Duration,
    /// How long pages from the last paced freeing will still be going back.
    aftermath: Duration,
    /// The logarithm of what the first rate is multiplied by.
    gain: f64,
    troubled_seconds: u32,
    wary: Duration,
    overlooking: Duration,
    lately: Lateness,
    /// Over the last half minute or so that had no aftermath.
    anyway: Lateness,
    since_steering: Duration,
}

impl Reclaim {
    pub(super) fn note_pages(&mut self, bytes: u64, longest_slice: Duration, now: Instant) {
        let Some((before, then)) = self.pages.replace((bytes, now)) else { return };
        if now - then < DECAY && self.overlooking.is_zero() {
            let rate = FIRST_RATE * longest_slice.as_secs_f64() * 1e3 * self.gain.exp();
            let ahead = self.ahead.as_secs_f64() + (before as f64 - bytes as f64) / rate;
            self.ahead = Duration::from_secs_f64(ahead.clamp(0.0, DECAY.as_secs_f64()));
        }
    }

    /// What is freed just now does not count.
    pub(super) fn overlook(&mut self) {
        self.overlooking = FIGURES_LAG;
    }

    pub(super) fn observe(&mut self, window: Lateness, length: Duration) {
        self.ahead = self.ahead.saturating_sub(length);
        self.aftermath =
            if self.share() < 1.0 { DECAY } else { self.aftermath.saturating_sub(length) };
        self.wary = self.wary.saturating_sub(length);
        self.overlooking = self.overlooking.saturating_sub(length);
        self.lately.fade_into(1.0, window);
        self.since_steering += length;
        if self.since_steering >= STEER_EVERY {
            self.since_steering = Duration::ZERO;
            let lately = std::mem::take(&mut self.lately);
            if self.aftermath.is_zero() {
                self.anyway.fade_into(0.97, lately);
            } else {
                self.steer(lately.rate() > TROUBLED.max(self.anyway.rate() + ADDED));
            }
        }
    }

    /// What is left of the allowance. At 0, work holds.
    pub(super) fn share(&self) -> f64 {
        (2.0 - 2.0 * self.ahead.div_duration_f64(BURST)).clamp(0.0, 1.0)
    }

    fn steer(&mut self, is_troubled: bool) {
        self.troubled_seconds = if is_troubled { self.troubled_seconds + 1 } else { 0 };
        if self.troubled_seconds >= TROUBLED_IN_A_ROW {
            self.gain -= 0.15;
            self.wary = WARY_FOR;
        } else if !is_troubled && self.share() < 1.0 {
            // The effect of a rise shows only seconds later, so a known edge is neared slowly.
            self.gain += if self.wary.is_zero() { 0.2 } else { 0.01 };
        }
        self.gain = self.gain.clamp(GAINS.0.ln(), GAINS.1.ln());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(100);
    const SLICE: Duration = Duration::from_micros(400);

    /// Bytes freed in each tick, by a job that could free 1 GB a second. Of 1,000 requests `noise` are
    /// late anyway, and 20 more while the last ten seconds have freed over `bearable` a second.
    fn freed(bearable: f64, noise: f64, seconds: usize) -> Vec<f64> {
        let (mut reclaim, mut now) = (Reclaim::default(), Instant::now());
        reclaim.observe(Lateness { requests: 1000.0, late: noise }, STEER_EVERY);
        let (mut pages, mut freed) = (1e15, Vec::new());
        for _ in 0..10 * seconds {
            reclaim.note_pages(pages as u64, SLICE, now);
            freed.push(1e8 * reclaim.share());
            pages -= freed[freed.len() - 1];
            let is_late = rate(&freed[freed.len().saturating_sub(100)..]) > bearable;
            let late = noise + if is_late { 20.0 } else { 0.0 };
            reclaim.observe(Lateness { requests: 1000.0, late }, TICK);
            now += TICK;
        }
        freed
    }

    fn rate(ticks: &[f64]) -> f64 {
        ticks.iter().sum::<f64>() / ticks.len().max(100) as f64 * 10.0
    }

    #[test]
    fn the_rate_settles_under_what_clients_can_bear() {
        let settled = rate(&freed(60e6, 1.0, 300)[600..]);
        assert!((20e6..60e6).contains(&settled), "{settled}");
    }

    #[test]
    fn where_clients_do_not_notice_the_rate_soon_stops_mattering() {
        for noise in [0.0, 15.0] {
            assert!(rate(&freed(f64::INFINITY, noise, 60)[500..]) > 0.95e9);
        }
    }

    #[test]
    fn lateness_that_never_ends_does_not_starve_the_job() {
        assert!(rate(&freed(0.0, 0.0, 120)[600..]) > 7e6);
    }

    #[test]
    fn what_was_freed_long_ago_or_used_again_does_not_count() {
        let (mut reclaim, start) = (Reclaim::default(), Instant::now());
        for (pages, seconds) in [(9 << 30, 0), (1 << 30, 60), (0, 61), (1 << 30, 62)] {
            reclaim.note_pages(pages, SLICE, start + Duration::from_secs(seconds));
            assert_eq!(reclaim.share(), if pages == 0 { 0.0 } else { 1.0 });
        }
    }
}
