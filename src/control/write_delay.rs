//! A delay in which the server is not busy, as when a durable log holds back the reply to a write.
//!
//! A slow reply alone could as well be a costly key. The evidence is a probe that is sent after the
//! write, and answered long before it.

use std::collections::VecDeque;
use std::time::Duration;

use super::sizer::FIRST_SIZE;

/// The quickest of this many is within a few percent of the spread from the quickest possible.
const KEPT: usize = 32;
const FEWEST_WRITES: usize = KEPT / 2;
/// One or two could be packets that were sent again.
const FEWEST_WITNESSES: usize = 3;

#[derive(Debug, Clone, Copy)]
pub(super) struct TimedWrite {
    pub keys: usize,
    /// Its round trip, less the transit.
    pub excess: Duration,
    /// How long before its reply a later probe was answered.
    pub overtaken_by: Duration,
}

#[derive(Debug, Default)]
pub(super) struct WriteDelay {
    /// Those whose own work was next to nothing, oldest first.
    small_writes: VecDeque<TimedWrite>,
    quickest: Duration,
    margin: Duration,
    is_witnessed: bool,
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
        let witnesses = self.small_writes.iter().filter(|it| it.overtaken_by >= self.quickest / 2);
        self.is_witnessed =
            self.small_writes.len() >= FEWEST_WRITES && witnesses.count() >= FEWEST_WITNESSES;
    }

    /// The least that every write is held back, if that is proved and matters to `slice`.
    pub(super) fn known(&self, slice: Duration) -> Option<Duration> {
        (self.is_witnessed && self.halves(slice)).then(|| self.quickest.saturating_sub(self.margin))
    }

    /// If the delay has become shorter, batches have grown into the difference. Only small writes
    /// can show that.
    pub(super) fn recheck(&mut self) {
        if self.is_witnessed {
            self.rechecks = FEWEST_WITNESSES;
        }
    }

    pub(super) fn most_keys(&self) -> usize {
        if self.rechecks > 0 { FIRST_SIZE } else { usize::MAX }
    }

    /// Whether more probes would settle the matter.
    pub(super) fn wants_witnesses(&self, slice: Duration) -> bool {
        (!self.is_witnessed || self.rechecks > 0) && self.halves(slice)
    }

    fn halves(&self, slice: Duration) -> bool {
        self.quickest >= slice / 2
    }
}
