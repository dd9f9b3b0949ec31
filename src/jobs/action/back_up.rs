//! A purge with a backup: copy, sync, then delete each key only if it still equals its copy.

use super::batch::{Batcher, Step};
use super::{Action, Change, Round, Terrain};
use crate::backup::{Place, Writer};
use crate::jobs::interrupt::Interrupt;
use crate::jobs::job::Job;
use crate::jobs::wire::Wire;
use crate::keys::Key;

/// This many keys, or this many bytes of them, share one sync.
const KEYS_PER_SYNC: usize = 4000;
const BYTES_PER_SYNC: usize = 1 << 20;
const TRIES: usize = 3;

pub struct BackUp<'a> {
    job: &'a Job,
    file: &'a Writer,
    copier: Batcher<'a>,
    change: Change<'a>,
}

impl<'a> BackUp<'a> {
    pub(in crate::jobs) fn new(
        job: &'a Job,
        file: &'a Writer,
        change: Change<'a>,
        terrain: Terrain,
    ) -> Self {
        Self { job, file, copier: Batcher::new(&job.spec, Step::Copy, terrain), change }
    }

    /// Copies keys from the end of `keys`, as many as share a sync.
    fn copy(
        &mut self,
        keys: &mut Vec<Key>,
        wire: &mut Wire,
        round: &mut Round,
    ) -> Result<(), Interrupt> {
        round.copied_bytes = 0;
        while !keys.is_empty() && round.copied_bytes < BYTES_PER_SYNC {
            let mut batch =
                keys.split_off(keys.len() - self.copier.next_size(keys, &round.copies, wire));
            let answered = self.copier.send(&mut batch, &round.copies, wire)?;
            let copied = round.sort_out(self.job, batch, answered.outcomes, keys);
            round.copied_bytes += answered.copies.iter().map(|copy| copy.dump.len()).sum::<usize>();
            round.copies.extend(copied.into_iter().zip(answered.copies));
            answered.interrupt.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    fn save_and_delete(&mut self, wire: &mut Wire, round: &mut Round) -> Result<(), Interrupt> {
        let unwritable = |error| Interrupt::disk("write the backup", error);
        let places = self.file.append(&round.copies).map_err(unwritable)?;
        let keys: Vec<Key> = round.copies.keys().cloned().collect();
        let outcome = self.change.handle(keys.clone(), wire, round);
        // `change` has taken out the copies of keys that are, or may be, deleted.
        let placed = keys.iter().zip(places);
        let kept = placed.filter(|(key, _)| round.copies.contains_key(*key));
        let void: Vec<Place> = kept.map(|(_, place)| place).collect();
        round.copies.clear();
        if !void.is_empty() {
            self.file.void(&void).map_err(unwritable)?;
        }
        outcome
    }
}

impl Action for BackUp<'_> {
    fn appetite(&self, _: &Wire) -> usize {
        KEYS_PER_SYNC
    }

    fn handle(
        &mut self,
        mut keys: Vec<Key>,
        wire: &mut Wire,
        round: &mut Round,
    ) -> Result<(), Interrupt> {
        for _ in 0..TRIES {
            while !keys.is_empty() {
                self.copy(&mut keys, wire, round)?;
                if !round.copies.is_empty() {
                    self.save_and_delete(wire, round)?;
                }
            }
            keys = std::mem::take(&mut round.stale);
        }
        keys.into_iter().for_each(|key| {
            round.refuse(self.job, key, "it changes faster than it can be backed up")
        });
        Ok(())
    }
}
