//! Brings keys back from a backup.

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

use async_trait::async_trait;
use redis::Value;

use super::contract::{Answers, Change, Effect, MetAgain, Operation, Site, absent_key};
use super::grouping::{Grouping, integer};
use super::headroom::{Booking, Eviction};
use crate::backup::Dump;
use crate::control::{Hold, Sizer};
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::paced::{LARGEST_BATCH, PacedConnection, Slice};
use crate::jobs::plan::RestoreRules;
use crate::jobs::round::{Item, Outcome, Round};
use crate::upstream::{Fault, Reply, Slots};

const TOO_OLD: &str = "this server cannot read the backup's values: they come from a newer server, or from another kind";
const BLIND: &str = "INFO does not say how near the server is to maxmemory, so a restore could make \
                     it evict other keys; if you know that it has room, pass --allow-eviction";
/// With the wait that follows each, a full server is asked for its memory five times a second.
const HOLDS_PER_READING: usize = 10;
/// A server reads a value of this size in well under a millisecond.
const LARGEST_TRIAL: usize = 16 << 10;

pub(super) struct Restore {
    rules: RestoreRules,
    site: Site,
    grouping: Grouping,
    sizer: Sizer,
    /// The server's time at some instant. Expiry is by its clock, not ours.
    clock: (Instant, Duration),
    booking: Option<Booking>,
    tried_encodings: BTreeSet<u8>,
}

fn dump_of(item: &Item) -> &Dump {
    item.dump.as_ref().expect("a backup gives a dump with each key")
}

impl Restore {
    pub(super) async fn start(
        rules: RestoreRules,
        site: &Site,
        connection: &mut PacedConnection,
    ) -> Result<Self, Interrupt> {
        let time = match connection.unpaced.call_if_allowed::<(u64, u64)>(&["TIME"]).await? {
            Some((seconds, micros)) => Duration::from_secs(seconds) + Duration::from_micros(micros),
            None => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        };
        let restore = Self {
            rules,
            site: site.clone(),
            grouping: Grouping::new(site.capabilities),
            sizer: Sizer::up_to(LARGEST_BATCH),
            clock: (connection.pace.clock.now(), time),
            booking: None,
            tried_encodings: BTreeSet::new(),
        };
        if !rules.may_evict {
            restore.read_memory(0, connection).await?;
        }
        Ok(restore)
    }

    /// A key that the purge may not have deleted never takes the place of a live one.
    fn replaces(&self, item: &Item) -> bool {
        self.rules.replaces && !item.is_in_doubt
    }

    fn mark_expired(&self, items: &[Item], now: Instant) -> Vec<Outcome> {
        let (read_at, time) = self.clock;
        let now = (time + (now - read_at)).as_millis() as u64;
        let outcome = |item| match dump_of(item).expires_at {
            Some(at) if at <= now => Outcome::Expired,
            _ => Outcome::Taken,
        };
        items.iter().map(outcome).collect()
    }

    async fn mark_existing(
        &mut self,
        items: &[Item],
        outcomes: &mut [Outcome],
        connection: &mut PacedConnection,
    ) -> Result<(), Interrupt> {
        let is_asked =
            |index: &usize| outcomes[*index] == Outcome::Taken && !self.replaces(&items[*index]);
        let asked: Vec<usize> = (0..items.len()).filter(is_asked).collect();
        let ask =
            |slice: &mut Slice, index: &usize| slice.push([b"EXISTS", &items[*index].key[..]]);
        let replies = connection.read_each(&asked, &mut self.sizer, ask).await?;
        for (index, reply) in asked.into_iter().zip(replies) {
            outcomes[index] = match integer(reply) {
                Ok(0) => Outcome::Taken,
                Ok(_) => Outcome::Existing,
                Err(Fault::Moved) if self.site.capabilities.is_cluster => Outcome::Moved,
                Err(Fault::KeyForbidden(why)) => Outcome::Refused(why.into()),
                Err(fault) => return Err(fault.into()),
            };
        }
        Ok(())
    }

    /// Has the server read one small value of each encoding. With an expiry in the past it stores
    /// nothing.
    async fn check_readable(
        &mut self,
        item: &Item,
        connection: &mut PacedConnection,
    ) -> Result<(), Interrupt> {
        let dump = dump_of(item);
        let encoding = dump.payload.first().copied().unwrap_or_default();
        if dump.payload.len() > LARGEST_TRIAL || !self.tried_encodings.insert(encoding) {
            return Ok(());
        }
        let is_here = |name: &String| {
            !self.site.capabilities.is_cluster
                || Slots::of_key(name.as_bytes()) == Slots::of_key(&item.key)
        };
        let absent = std::iter::repeat_with(absent_key).find(is_here).unwrap_or_default();
        let mut slice = Slice::default();
        slice.push([b"RESTORE", absent.as_bytes(), b"1", &dump.payload, b"ABSTTL"]);
        match connection.read(&slice, 1, &mut Sizer::up_to(1)).await?.remove(0) {
            Err(Fault::BadPayload(why)) => {
                Err(Failure::Unsupported(format!("{TOO_OLD} ({why})")).into())
            }
            _ => Ok(()),
        }
    }

    /// Renews the headroom for a key that needs `wanted` bytes. Gives `maxmemory`.
    async fn read_memory(
        &self,
        wanted: u64,
        connection: &mut PacedConnection,
    ) -> Result<u64, Interrupt> {
        let finished = self.site.headroom.finished();
        let (free, maxmemory) = match Eviction::of(&connection.unpaced.info(&["memory"]).await?) {
            Eviction::Never => (u64::MAX, 0),
            Eviction::After { free, maxmemory } => (free, maxmemory),
            Eviction::Unknown => return Err(Failure::Unsafe(BLIND.into()).into()),
        };
        self.site.headroom.observe(finished, free, wanted, connection.pace.clock.now());
        Ok(maxmemory)
    }

    /// Books memory for the items that are taken. Those that do not fit must come again.
    fn book(&mut self, items: &[Item], outcomes: &mut [Outcome], now: Instant) -> bool {
        let taken = items.iter().zip(&*outcomes).filter(|(_, outcome)| **outcome == Outcome::Taken);
        let sizes = taken.map(|(item, _)| dump_of(item).most_memory(&item.key));
        let Some((count, booking)) = self.site.headroom.book(sizes, now) else { return false };
        self.booking = Some(booking);
        for outcome in outcomes.iter_mut().filter(|outcome| **outcome == Outcome::Taken).skip(count)
        {
            *outcome = Outcome::Again;
        }
        true
    }

    async fn await_memory(
        &mut self,
        items: &[Item],
        outcomes: &mut [Outcome],
        connection: &mut PacedConnection,
    ) -> Result<(), Interrupt> {
        let mut has_asked_which_exist = false;
        while let Some(first) = outcomes.iter().position(|outcome| *outcome == Outcome::Taken) {
            if self.book(items, outcomes, connection.pace.clock.now()) {
                break;
            }
            let wanted = dump_of(&items[first]).most_memory(&items[first].key);
            let maxmemory = self.read_memory(wanted, connection).await?;
            if self.book(items, outcomes, connection.pace.clock.now()) {
                break;
            }
            if has_asked_which_exist {
                for _ in 0..HOLDS_PER_READING {
                    connection.pace.hold(Hold::MemoryFull { maxmemory }).await?;
                }
            } else {
                // A key that is left alone needs no memory.
                self.mark_existing(items, outcomes, connection).await?;
                has_asked_which_exist = true;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Operation for Restore {
    async fn preview(
        &mut self,
        items: &[Item],
        connection: &mut PacedConnection,
        _: &mut Round,
    ) -> Result<Vec<Outcome>, Interrupt> {
        let mut outcomes = self.mark_expired(items, connection.pace.clock.now());
        self.mark_existing(items, &mut outcomes, connection).await?;
        let taken = items.iter().zip(&outcomes).filter(|(_, outcome)| **outcome == Outcome::Taken);
        for (item, _) in taken {
            self.check_readable(item, connection).await?;
        }
        Ok(outcomes)
    }
}

#[async_trait]
impl Change for Restore {
    fn effect(&self) -> Effect {
        Effect {
            deletes: false,
            met_again: if self.rules.replaces { MetAgain::Uncounted } else { MetAgain::Existing },
            needs_only_names: false,
            is_perishable: !self.rules.may_evict,
        }
    }

    async fn prepare(
        &mut self,
        items: &mut [Item],
        connection: &mut PacedConnection,
    ) -> Result<Vec<Outcome>, Interrupt> {
        self.booking = None;
        let mut outcomes = self.mark_expired(items, connection.pace.clock.now());
        if !self.rules.may_evict {
            self.await_memory(items, &mut outcomes, connection).await?;
        }
        Ok(outcomes)
    }

    fn pack(&mut self, items: &[Item], _: bool, slice: &mut Slice, _: Instant) {
        self.grouping.separate(items);
        let mut digits = itoa::Buffer::new();
        for item in items {
            let dump = dump_of(item);
            let expiry = digits.format(dump.expires_at.unwrap_or(0));
            let words = [b"RESTORE", &item.key[..], expiry.as_bytes(), &dump.payload];
            let is_absolute = dump.expires_at.map(|_| &b"ABSTTL"[..]);
            let replaces = self.replaces(item).then_some(&b"REPLACE"[..]);
            slice.push(words.into_iter().chain(is_absolute).chain(replaces));
        }
    }

    fn read(&mut self, _: &mut [Item], replies: Vec<Reply>) -> Answers {
        self.booking = None;
        self.grouping.read(replies, |group, reply, answers| {
            match reply {
                Ok(Value::Okay) => answers.set(group, &Outcome::Taken),
                Ok(_) => return Err(Fault::unexpected("RESTORE")),
                Err(Fault::KeyExists) => answers.set(group, &Outcome::Existing),
                Err(Fault::BadPayload(why)) => {
                    answers.stop(Failure::Unsupported(format!("{TOO_OLD} ({why})")));
                }
                Err(fault) => return Err(fault),
            }
            Ok(())
        })
    }
}
