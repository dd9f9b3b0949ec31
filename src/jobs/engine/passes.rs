//! The passes of one sweep, shared by its threads.

use std::num::NonZeroU64;

use parking_lot::Mutex;

use crate::jobs::action::Round;
use crate::jobs::pass::Pass;
use crate::jobs::source::Part;
use crate::upstream::{Endpoint, Slots};

pub struct Passes(Mutex<Inner>);

struct Inner {
    passes: Vec<Pass>,
    last_number: u64,
    /// A dry run's matches, with those that lanes are about to commit.
    rehearsed: u64,
}

impl Passes {
    pub(super) fn new(passes: Vec<Pass>) -> Self {
        let last_number = passes.iter().map(|pass| pass.number).max().unwrap_or(0);
        let rehearsed = passes.iter().map(|pass| pass.tally.rehearsed).sum();
        Self(Mutex::new(Inner { passes, last_number, rehearsed }))
    }

    pub(in crate::jobs) fn snapshot(&self) -> Vec<Pass> {
        self.0.lock().passes.clone()
    }

    /// Counts up to `keys` matches of a dry run, as far as `limit` allows.
    pub(in crate::jobs) fn rehearse(&self, keys: usize, limit: Option<NonZeroU64>) -> usize {
        let mut inner = self.0.lock();
        let allowed =
            limit.map_or(u64::MAX, u64::from).saturating_sub(inner.rehearsed).min(keys as u64);
        inner.rehearsed += allowed;
        allowed as usize
    }

    pub(super) fn begin(&self, mut pass: Pass) -> Pass {
        let mut inner = self.0.lock();
        inner.last_number += 1;
        pass.number = inner.last_number;
        inner.passes.push(pass.clone());
        pass
    }

    pub(super) fn unfinished_on(&self, primary: &Endpoint) -> Option<Pass> {
        self.0
            .lock()
            .passes
            .iter()
            .find(|pass| !pass.is_finished && pass.primary == *primary)
            .cloned()
    }

    /// The slots that finished passes cover.
    pub(super) fn covered(&self) -> Slots {
        let mut covered = Slots::default();
        self.0
            .lock()
            .passes
            .iter()
            .filter(|pass| pass.is_finished)
            .for_each(|pass| covered.add(&pass.slots));
        covered
    }

    /// `None` if the pass has been discarded.
    pub(super) fn update<T>(&self, number: u64, change: impl FnOnce(&mut Pass) -> T) -> Option<T> {
        self.0.lock().passes.iter_mut().find(|pass| pass.number == number).map(change)
    }

    /// Moves a part's checkpoint. Gives the slots that the pass still stands for.
    pub(super) fn commit(
        &self,
        number: u64,
        index: usize,
        part: &Part,
        round: &Round,
    ) -> Option<Slots> {
        let mut moved = Slots::default();
        round.moved.iter().for_each(|slot| moved.insert(*slot));
        self.update(number, |pass| {
            pass.parts[index] = part.clone();
            pass.tally.add(&round.tally);
            pass.yields.resize(pass.parts.len(), 0);
            pass.yields[index] += round.tally.returned;
            pass.slots = pass.slots.without(&moved);
            pass.slots.clone()
        })
    }

    /// Gives how many passes were discarded, and how many are left.
    pub(super) fn discard(&self, is_void: impl Fn(&Pass) -> bool) -> (usize, usize) {
        let mut inner = self.0.lock();
        let void: Vec<Pass> = inner.passes.extract_if(.., |pass| is_void(pass)).collect();
        inner.rehearsed -= void.iter().map(|pass| pass.tally.rehearsed).sum::<u64>();
        (void.len(), inner.passes.len())
    }
}
