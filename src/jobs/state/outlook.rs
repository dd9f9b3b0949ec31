//! How many matching keys a pass has still before it, going by what this run has met.

use crate::jobs::round::Round;

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Outlook {
    walked: f64,
    /// Keys whose names matched.
    named: u64,
    matched: u64,
    /// Of those named: keys that were gone, protected or failed a condition.
    passed_over: u64,
    /// Matches of rounds that were cut short, whose part of the walk still counts as ahead.
    matched_ahead: u64,
}

impl Outlook {
    /// `walked` is how many keys `round` has come past.
    pub(super) fn add(&mut self, round: &Round, walked: f64, is_cut_short: bool) {
        let matched = round.tally.changed + round.tally.previewed + round.tally.refused;
        self.walked += walked;
        self.named += round.named;
        self.matched += matched;
        self.passed_over += round.passed_over;
        if is_cut_short {
            self.matched_ahead += matched;
        }
    }

    /// `ahead` keys of `size` are still to be walked. `None` before the first round.
    pub(super) fn remaining(&self, ahead: f64, size: f64) -> Option<f64> {
        let walked = Some(self.walked.min(size)).filter(|walked| *walked > 0.0)?;
        let named_share = (self.named as f64 / walked).min(1.0);
        let matched_share = match self.matched + self.passed_over {
            0 => 1.0,
            judged => self.matched as f64 / judged as f64,
        };
        Some((ahead * named_share * matched_share - self.matched_ahead as f64).max(0.0))
    }
}
