//! A delay in which the server is not busy, as when a durable log holds back the reply to a write.
//!
//! A slow reply alone could as well be a costly key. The evidence is a probe that is answered
//! while the server would have been working on that key.

use std::collections::VecDeque;
use std::time::Duration;

use super::sizer::FIRST_SIZE;

/// The quickest of this many is within a few percent of the spread from the quickest possible.
const KEPT: usize = 32;
const FEWEST_WRITES: usize = KEPT / 2;
/// One or two could be packets that were sent again.
const FEWEST_WITNESSES: usize = 3;

#[derive(Debug, Clone)]
pub(super) struct TimedWrite {
    pub keys: usize,
    /// Its round trip, less the transit.
    pub excess: Duration,
    /// How long before its reply each probe was answered while it was in flight, earliest first.
    pub overtaken_by: Vec<Duration>,
}

impl TimedWrite {
    /// The longest that it can have occupied the server, which answers no probe meanwhile.
    pub(super) fn most_work(&self) -> Duration {
        // The server may serve others between the commands of a long pipeline.
        if self.keys > FIRST_SIZE {
            return self.excess;
        }
        let leads = self.overtaken_by.iter().copied();
        let moments: Vec<Duration> =
            [self.excess].into_iter().chain(leads).chain([Duration::ZERO]).collect();
        let gaps = moments.array_windows().map(|[earlier, later]| earlier.saturating_sub(*later));
        gaps.fold(Duration::ZERO, Duration::max)
    }

    /// Work of that length would have come just before the reply. An earlier probe may have been
    /// served while the write was on its way or in a queue, and a later one while its reply was.
    fn cannot_have_worked_for(&self, time: Duration) -> bool {
        self.overtaken_by.iter().any(|lead| (time / 4..time * 3 / 4).contains(lead))
    }
}

#[derive(Debug, Default)]
pub(super) struct WriteDelay {
    /// Those whose own work was next to nothing, oldest first.
    small_writes: VecDeque<TimedWrite>,
    quickest: Duration,
    margin: Duration,
    witnesses: usize,
    /// How many small writes must be timed before batches may be large again.
    rechecks: usize,
}

impl WriteDelay {
    pub(super) fn observe(&mut self, write: TimedWrite) {
        if write.keys <= FIRST_SIZE {
            self.rechecks = self.rechecks.saturating_sub(1);
        } else if write.excess < self.quickest {
            self.recheck();
        } else {
            return;
        }
        if self.small_writes.len() == KEPT {
            self.small_writes.pop_front();
        }
        self.small_writes.push_back(write);
        let mut sorted: Vec<Duration> = self.small_writes.iter().map(|it| it.excess).collect();
        sorted.sort_unstable();
        self.quickest = sorted[0];
        // The quickest possible is about as far below the quickest seen as the next ones are apart.
        self.margin = sorted.get(3).map_or(Duration::ZERO, |fourth| (*fourth - sorted[0]) / 3);
        let is_witness = |write: &&TimedWrite| write.cannot_have_worked_for(self.quickest);
        self.witnesses = self.small_writes.iter().filter(is_witness).count();
    }

    fn is_witnessed(&self) -> bool {
        self.small_writes.len() >= FEWEST_WRITES && self.witnesses >= FEWEST_WITNESSES
    }

    /// The least that every write is held back, if that is proved and matters to `slice`.
    pub(super) fn known(&self, slice: Duration) -> Option<Duration> {
        (self.is_witnessed() && self.halves(slice))
            .then(|| self.quickest.saturating_sub(self.margin))
    }

    /// If the delay has become shorter, batches have grown into the difference. Only small writes
    /// can show that.
    pub(super) fn recheck(&mut self) {
        if self.is_witnessed() {
            self.rechecks = FEWEST_WITNESSES;
        }
    }

    pub(super) fn most_keys(&self) -> usize {
        if self.rechecks > 0 { FIRST_SIZE } else { usize::MAX }
    }

    /// Whether more probes would settle the matter.
    pub(super) fn wants_witnesses(&self, slice: Duration) -> bool {
        // Sparse probes meet few writes, so the evidence is renewed before it runs out.
        let is_settled = self.is_witnessed() && self.witnesses >= 2 * FEWEST_WITNESSES;
        (!is_settled || self.rechecks > 0) && self.halves(slice)
    }

    fn halves(&self, slice: Duration) -> bool {
        self.quickest >= slice / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is known after 32 writes of one key, with times in milliseconds.
    fn known_after(writes: &[(u64, &[u64])]) -> Option<Duration> {
        let mut delay = WriteDelay::default();
        for (excess, leads) in writes.iter().cycle().take(KEPT) {
            let overtaken_by = leads.iter().copied().map(Duration::from_millis).collect();
            let excess = Duration::from_millis(*excess);
            delay.observe(TimedWrite { keys: 1, excess, overtaken_by });
        }
        delay.known(Duration::from_millis(10))
    }

    #[test]
    fn only_a_probe_in_the_midst_of_the_work_proves_a_delay() {
        assert_eq!(known_after(&[(100, &[90, 50, 10])]), Some(Duration::from_millis(100)));
        let overtaken_on_the_way = (104, &[101][..]);
        let queued_behind_another = (200, &[100][..]);
        let overtaken_on_the_way_back = (104, &[3][..]);
        for write in [overtaken_on_the_way, queued_behind_another, overtaken_on_the_way_back] {
            assert_eq!(known_after(&[(100, &[]), write]), None, "{write:?}");
        }
    }
}
