//! When each policy last ran, and so whether it is due. Time is an argument.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::definition::Trigger;

const SHORTEST_BACKOFF: Duration = Duration::from_secs(5);
const LONGEST_BACKOFF: Duration = Duration::from_secs(3600);
/// A run that lowers fullness by less has freed nothing to speak of.
const NOTICEABLE: f64 = 0.01;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    /// The start of the last run, or when the policy was first seen.
    #[serde(with = "humantime_serde")]
    pub last: SystemTime,
    /// Since memory went over the mark: how many runs there were, and how full it was at the last.
    pub futile: Option<(u32, f64)>,
}

impl Entry {
    /// `fullness` is that of the fullest primary. Times that were missed make one run, not many.
    pub(super) fn is_due(
        &mut self,
        trigger: &Trigger,
        fullness: Option<f64>,
        now: SystemTime,
    ) -> bool {
        let Trigger::MemoryOver(mark) = trigger else {
            return trigger.due_after(self.last).is_some_and(|due| due <= now);
        };
        let Some(fullness) = fullness else { return false };
        if fullness < mark.fraction() {
            self.futile = None;
            return false;
        }
        let Some((runs, before)) = &mut self.futile else { return true };
        if fullness < *before - NOTICEABLE {
            *runs = 0;
        }
        now >= self.last
            + SHORTEST_BACKOFF.saturating_mul(1 << (*runs).min(16)).min(LONGEST_BACKOFF)
    }

    pub(super) fn ran(&mut self, fullness: Option<f64>, now: SystemTime) {
        self.last = now;
        self.futile =
            fullness.map(|fullness| (self.futile.map_or(0, |(runs, _)| runs) + 1, fullness));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which it runs, given how full the server is at each.
    fn runs(
        trigger: &Trigger,
        seconds: impl Iterator<Item = u64>,
        fullness: impl Fn(u64) -> f64,
    ) -> Vec<u64> {
        let mut entry = Entry { last: SystemTime::UNIX_EPOCH, futile: None };
        let runs_at = |second: &u64| {
            let (now, fullness) =
                (SystemTime::UNIX_EPOCH + Duration::from_secs(*second), Some(fullness(*second)));
            entry.is_due(trigger, fullness, now).then(|| entry.ran(fullness, now)).is_some()
        };
        seconds.filter(runs_at).collect()
    }

    #[test]
    fn times_missed_while_down_make_one_run() {
        let awake = || (0..700).chain(2000..2500);
        assert_eq!(
            runs(&Trigger::Every("5m".parse().unwrap()), awake(), |_| 0.0),
            [300, 600, 2000, 2300]
        );
        assert_eq!(
            runs(&Trigger::Cron(Box::new("*/5 * * * *".parse().unwrap())), awake(), |_| 0.0),
            [300, 600, 2000, 2100, 2400]
        );
    }

    #[test]
    fn a_memory_trigger_that_frees_nothing_backs_off_until_memory_falls() {
        let trigger = Trigger::MemoryOver("90%".parse().unwrap());
        assert_eq!(
            runs(&trigger, 0..210, |second| if second == 200 { 0.5 } else { 0.95 }),
            [0, 10, 30, 70, 150, 201]
        );
        assert_eq!(runs(&trigger, 0..16, |second| 1.0 - second as f64 * 0.004), [0, 5, 10, 15]);
    }
}
