//! A pass: one walk over one server process's keys, cut into parts that each have a cursor.
//!
//! A job is done when finished passes cover every slot, and each still stands.

use serde::{Deserialize, Serialize};

use super::outlook::Outlook;
use crate::jobs::round::{Round, Tally};
use crate::jobs::source::Part;
use crate::upstream::{Endpoint, Slots};

/// What a SCAN skips shrinks with each walk. What does not shrink is being written.
const MOST_FUTILE_WALKS: u8 = 3;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    pub number: u64,
    pub primary: Endpoint,
    /// Names the process and its term as primary. Unknown where INFO is forbidden.
    pub process: Option<String>,
    /// Rises when a cluster node takes over slots, which may be ones that it had lost meanwhile.
    pub epoch: u64,
    /// The replica that is walked in the primary's place, and its process.
    pub replica: Option<(Endpoint, String)>,
    /// The slots that have stayed on the primary throughout.
    pub slots: Slots,
    /// How many keys there were to walk at the start.
    pub size: Option<u64>,
    pub parts: Vec<Part>,
    pub tally: Tally,
    /// How many keys each part has given in this run.
    #[serde(skip)]
    pub yields: Vec<u64>,
    #[serde(skip)]
    pub outlook: Outlook,
    /// Where a walk may skip keys, it is repeated until it changes none.
    pub rewalks: Option<Rewalks>,
    /// Every part has ended, and the server was seen unchanged after that.
    pub is_finished: bool,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rewalks {
    /// The fewest keys that a walk has changed.
    fewest: Option<u64>,
    /// Walks that changed no fewer.
    futile: u8,
}

impl Pass {
    pub fn progress(&self) -> Option<f64> {
        if self.is_finished {
            return Some(1.0);
        }
        let by_position: Option<f64> = self.parts.iter().map(Part::progress).sum();
        let by_count = || Some((self.tally.examined as f64 / self.size?.max(1) as f64).min(0.99));
        let this_walk = by_position.map(|sum| sum / self.parts.len() as f64).or_else(by_count);
        let is_rewalk = self.rewalks.is_some_and(|rewalks| rewalks.fewest.is_some());
        if is_rewalk { Some(0.99) } else { this_walk }
    }

    pub fn scanned(&self) -> u64 {
        let walked =
            self.size.zip(self.progress()).map(|(size, progress)| (size as f64 * progress) as u64);
        walked.unwrap_or(self.tally.examined).max(self.tally.previewed)
    }

    /// `listed` is the number of keys in the list or backup that is walked.
    pub fn note_round(
        &mut self,
        (start, end): (&Part, &Part),
        round: &Round,
        listed: Option<u64>,
        is_cut_short: bool,
    ) {
        let by_position = || {
            let share = (end.progress()? - start.progress()?) / self.parts.len() as f64;
            Some(share * self.size.filter(|_| listed.is_none())? as f64)
        };
        let walked = by_position().unwrap_or(round.tally.examined as f64);
        self.outlook.add(round, walked, is_cut_short);
    }

    /// About how many matching keys are still to come.
    pub fn remaining(&self, listed: Option<u64>) -> Option<f64> {
        if self.is_finished {
            return Some(0.0);
        }
        let size = listed.or(self.size)? as f64;
        self.outlook.remaining(size * (1.0 - self.progress()?), size)
    }

    /// Moves a part's checkpoint.
    pub fn commit(&mut self, index: usize, part: &Part, round: &Round) {
        self.parts[index] = part.clone();
        self.tally.add(&round.tally);
        self.yields.resize(self.parts.len(), 0);
        self.yields[index] += round.tally.returned;
        for slot in &round.moved {
            self.slots.remove(*slot);
        }
    }

    /// Every part has ended. The pass is then finished, or must be given new parts.
    pub fn end_walk(&mut self) {
        let changed = self.tally.changed;
        self.is_finished = match &mut self.rewalks {
            Some(rewalks) if changed > 0 => {
                if rewalks.fewest.is_some_and(|fewest| changed >= fewest) {
                    rewalks.futile += 1;
                } else {
                    rewalks.fewest = Some(changed);
                }
                rewalks.futile >= MOST_FUTILE_WALKS
            }
            _ => true,
        };
    }

    pub fn walk_again(&mut self, parts: Vec<Part>) {
        self.parts = parts;
        self.tally = Tally::default();
    }

    /// It ended with no walk that found nothing, so keys may be left.
    pub fn is_unproven(&self) -> bool {
        self.rewalks.is_some_and(|rewalks| rewalks.futile >= MOST_FUTILE_WALKS)
    }
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Passes {
    list: Vec<Pass>,
    last_number: u64,
}

impl Passes {
    pub fn iter(&self) -> std::slice::Iter<'_, Pass> {
        self.list.iter()
    }

    /// Numbers `pass`, and keeps a copy.
    pub fn begin(&mut self, pass: Pass) -> Pass {
        self.last_number += 1;
        let pass = Pass { number: self.last_number, ..pass };
        self.list.push(pass.clone());
        pass
    }

    /// `None` if the pass has been discarded.
    pub fn get_mut(&mut self, number: u64) -> Option<&mut Pass> {
        self.list.iter_mut().find(|pass| pass.number == number)
    }

    pub fn unfinished_on(&self, primary: &Endpoint) -> Option<Pass> {
        self.iter().find(|pass| !pass.is_finished && pass.primary == *primary).cloned()
    }

    /// The slots that finished passes cover.
    pub fn covered(&self) -> Slots {
        let mut covered = Slots::default();
        for pass in self.iter().filter(|pass| pass.is_finished) {
            covered.add(&pass.slots);
        }
        covered
    }

    pub fn tally(&self) -> Tally {
        let mut tally = Tally::default();
        for pass in self.iter() {
            tally.add(&pass.tally);
        }
        tally
    }

    pub fn discard(&mut self, is_void: impl Fn(&Pass) -> bool) -> Vec<Pass> {
        self.list.extract_if(.., |pass| is_void(pass)).collect()
    }

    /// The mean progress of those that `counts` picks, weighed by their sizes.
    pub fn progress(&self, counts: impl Fn(&Pass) -> bool) -> Option<f64> {
        let mut done = 0.0;
        let mut total = 0.0;
        for pass in self.iter().filter(|pass| counts(pass)) {
            let weight = pass.size.unwrap_or(0).max(1) as f64;
            done += pass.progress()? * weight;
            total += weight;
        }
        (total > 0.0).then(|| done / total)
    }
}
