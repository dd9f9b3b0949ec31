//! A pass: one walk over one server process's keys, cut into parts that each have a cursor.
//!
//! A job is done when finished passes cover every slot, and each still stands.

use serde::{Deserialize, Serialize};

use super::source::Part;
use crate::upstream::{Endpoint, Slots};

/// Counts that belong to a position, and go when it goes.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Tally {
    /// Keys that the source gave, and roughly how many it looked at for them.
    pub returned: u64,
    pub examined: u64,
    /// In a dry run or a sample: keys that meet the whole selection.
    pub rehearsed: u64,
    pub refused: u64,
    pub missing: u64,
    pub protected: u64,
    pub existing: u64,
    pub expired: u64,
}

impl Tally {
    pub(super) fn add(&mut self, other: &Self) {
        self.returned += other.returned;
        self.examined += other.examined;
        self.rehearsed += other.rehearsed;
        self.refused += other.refused;
        self.missing += other.missing;
        self.protected += other.protected;
        self.existing += other.existing;
        self.expired += other.expired;
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Pass {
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
    /// Every part has ended, and the server was seen unchanged after that.
    pub is_finished: bool,
}

impl Pass {
    pub(super) fn progress(&self) -> Option<f64> {
        if self.is_finished {
            return Some(1.0);
        }
        let by_position: Option<f64> = self.parts.iter().map(Part::progress).sum();
        let by_count = || Some((self.tally.examined as f64 / self.size?.max(1) as f64).min(0.99));
        by_position.map(|sum| sum / self.parts.len() as f64).or_else(by_count)
    }

    pub(super) fn scanned(&self) -> u64 {
        let walked =
            self.size.zip(self.progress()).map(|(size, progress)| (size as f64 * progress) as u64);
        walked.unwrap_or(self.tally.examined).max(self.tally.rehearsed)
    }
}
