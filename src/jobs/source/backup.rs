//! Pages from a backup. Each key's copy goes into the round, for the action to send.

use std::collections::hash_map::Entry;
use std::time::{Duration, Instant, SystemTime};

use super::Page;
use crate::backup::{Contents, Copy, Direction, Reader};
use crate::jobs::action::Round;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::job::Job;
use crate::jobs::wire::Wire;
use crate::keys::{KeyType, Selection};

pub(super) struct BackupSource<'a> {
    select: &'a Selection,
    contents: &'a Contents,
    reader: Reader,
    /// The server's time at some instant. Expiry is by its clock, not ours.
    clock: (Instant, Duration),
}

impl<'a> BackupSource<'a> {
    /// `None` if the job restores nothing.
    pub(super) fn open(job: &'a Job, wire: &mut Wire) -> Result<Option<Self>, Interrupt> {
        let (Some(restore), Some(contents)) = (&job.spec.restore, &job.files.restored) else {
            return Ok(None);
        };
        let reader = Reader::open(&restore.file)
            .map_err(|error| Interrupt::disk("read the backup", error))?;
        let time = wire
            .connection
            .call_if_allowed::<(u64, u32)>(&["TIME"])?
            .map(|(seconds, micros)| Duration::new(seconds, micros * 1000));
        let clock = (
            Instant::now(),
            time.unwrap_or_else(|| SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
        );
        Ok(Some(Self { select: &job.spec.select, contents, reader, clock }))
    }

    pub(super) fn read(
        &mut self,
        offset: &mut u64,
        direction: Direction,
        round: &mut Round,
    ) -> Result<Page, Interrupt> {
        let records = self.reader.step(self.contents, offset, direction);
        let Some(records) = records.map_err(|error| Interrupt::disk("read the backup", error))?
        else {
            return Ok((Vec::new(), 0, true));
        };
        let (now, read, mut keys) =
            ((self.clock.1 + self.clock.0.elapsed()).as_millis() as u64, records.len(), Vec::new());
        for (key, copy) in records.into_iter().filter(|(_, copy)| self.meets_conditions(copy)) {
            if copy.expires_at.is_some_and(|at| at <= now) {
                round.tally.expired += 1;
                continue;
            }
            round.copied_bytes += copy.dump.len();
            match round.copies.entry(key) {
                Entry::Vacant(entry) => keys.push(entry.insert_entry(copy).key().clone()),
                Entry::Occupied(mut entry) if direction == Direction::OldestFirst => {
                    drop(entry.insert(copy))
                }
                Entry::Occupied(_) => {}
            }
        }
        Ok((keys, read, false))
    }

    fn meets_conditions(&self, copy: &Copy) -> bool {
        (!self.select.no_ttl || copy.expires_at.is_none())
            && self.select.key_type.is_none_or(|wanted| {
                copy.dump.first().copied().and_then(dumped_type) == Some(wanted)
            })
    }
}

/// A dump starts with the RDB number of its type and encoding.
fn dumped_type(number: u8) -> Option<KeyType> {
    Some(match number {
        0 => KeyType::String,
        1 | 10 | 14 | 18 => KeyType::List,
        2 | 11 | 20 => KeyType::Set,
        3 | 5 | 12 | 17 => KeyType::Zset,
        4 | 9 | 13 | 16 | 22..=25 => KeyType::Hash,
        15 | 19 | 21 | 26 | 27 => KeyType::Stream,
        _ => return None,
    })
}
