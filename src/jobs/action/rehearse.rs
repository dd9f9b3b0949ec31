//! A dry run: finds which keys a change would take, and changes none.

use std::sync::atomic::Ordering::Relaxed;

use super::batch::{Batcher, Step};
use super::{Action, Round, Terrain};
use crate::jobs::engine::Passes;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::job::Job;
use crate::jobs::wire::Wire;
use crate::keys::Key;

pub struct Rehearse<'a> {
    job: &'a Job,
    passes: &'a Passes,
    /// A key from SCAN with no condition to meet needs no second look.
    batcher: Option<Batcher<'a>>,
}

impl<'a> Rehearse<'a> {
    pub(in crate::jobs) fn new(job: &'a Job, passes: &'a Passes, terrain: Terrain) -> Self {
        Self {
            job,
            passes,
            batcher: Some(Batcher::new(&job.spec, Step::Look, terrain))
                .filter(Batcher::is_informative),
        }
    }
}

impl Action for Rehearse<'_> {
    fn appetite(&self, wire: &Wire) -> usize {
        self.batcher.as_ref().map_or(1, |batcher| batcher.appetite(wire))
    }

    fn handle(
        &mut self,
        mut keys: Vec<Key>,
        wire: &mut Wire,
        round: &mut Round,
    ) -> Result<(), Interrupt> {
        let mut taken = Vec::new();
        match &mut self.batcher {
            None => taken = keys,
            Some(batcher) => {
                while !keys.is_empty() {
                    let mut batch =
                        keys.split_off(keys.len() - batcher.next_size(&keys, &round.copies, wire));
                    let answered = batcher.send(&mut batch, &round.copies, wire)?;
                    taken.extend(round.sort_out(self.job, batch, answered.outcomes, &mut keys));
                    answered.interrupt.map_or(Ok(()), Err)?;
                }
            }
        }
        round.tally.rehearsed +=
            self.passes.rehearse(taken.len(), self.job.spec.limits.limit) as u64;
        self.job.list_taken(taken[..round.tally.rehearsed as usize].iter())?;
        wire.gauges.changed.fetch_add(round.tally.rehearsed, Relaxed);
        if (round.tally.rehearsed as usize) < taken.len() {
            Err(Interrupt::LimitReached)
        } else {
            Ok(())
        }
    }
}
