//! Sends one batch of keys as one slice, and says what became of each key.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use redis::Value;

use super::Terrain;
use super::script::Script;
use crate::control::Sizer;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::wire::{Unanswered, Wire};
use crate::jobs::{Spec, Task};
use crate::keys::Key;
use crate::upstream::{Fault, Slots, pack};

/// Under the 3,999 arguments of ElastiCache Serverless, and the 8,000 of Lua's `unpack`.
const LARGEST_BATCH: usize = 3900;
/// Bounds what one batch adds to a replica's buffer.
const LARGEST_BATCH_BYTES: usize = 256 << 10;
const SHARED_CLOCK: &str = "its value is a small integer, which shares one idle clock with others; --trust-idle goes on regardless";

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Outcome {
    /// Changed, or in a dry run: would be.
    Taken,
    Missing,
    /// It fails a condition.
    Unfit,
    Refused(Box<str>),
    Moved,
    /// Nothing happened to it, and it should be sent again.
    Again,
}

pub(super) struct Answered {
    pub outcomes: Vec<Outcome>,
    /// How many of the `Taken` were in fact missing. One UNLINK of many does not say which.
    pub vanished: u64,
    /// What kept some of the keys from being dealt with.
    pub interrupt: Option<Interrupt>,
}

/// Which keys may share a command.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Grouping {
    Together,
    BySlot,
    OneByOne,
}

pub(super) struct Batcher<'a> {
    spec: &'a Spec,
    terrain: Terrain,
    since: Instant,
    /// Only where a key's name is not enough. Otherwise UNLINK does it, or EXISTS in a dry run.
    script: Option<Script>,
    pub grouping: Grouping,
    sizer: Sizer,
    packed: Vec<u8>,
}

impl<'a> Batcher<'a> {
    pub(super) fn new(spec: &'a Spec, terrain: Terrain) -> Self {
        let needs_script = spec.select.has_conditions() || spec.task == Task::Expire;
        Self {
            spec,
            terrain,
            since: Instant::now(),
            script: needs_script.then(|| Script::new(spec, terrain.idle)),
            grouping: if terrain.is_cluster { Grouping::BySlot } else { Grouping::Together },
            sizer: Sizer::up_to(LARGEST_BATCH),
            packed: Vec::new(),
        }
    }

    pub(super) fn uses_script(&self) -> bool {
        self.script.is_some()
    }

    /// From now on, tells exactly which keys were missing.
    pub(super) fn be_exact(&mut self) {
        if !self.uses_script() {
            self.grouping = Grouping::OneByOne;
        }
    }

    pub(super) fn appetite(&self, wire: &Wire) -> usize {
        wire.fit(&self.sizer)
    }

    /// How many of the last of `keys` to send next. What does not fit at once is split evenly.
    pub(super) fn next_size(&self, keys: &[Key], wire: &Wire) -> usize {
        let even = keys.len().div_ceil(keys.len().div_ceil(self.appetite(wire)));
        let mut bytes = 0;
        let fits = |key: &&Key| {
            bytes += key.len();
            bytes <= LARGEST_BATCH_BYTES
        };
        keys.iter().rev().take(even).take_while(fits).count().max(1)
    }

    /// May reorder `keys`. The outcomes are in the new order.
    pub(super) fn send(
        &mut self,
        keys: &mut [Key],
        wire: &mut Wire,
    ) -> Result<Answered, Unanswered> {
        wire.gauges.batch.store(keys.len(), Relaxed);
        let groups = self.group(keys);
        self.pack(keys, &groups);
        let replies = wire.slice(&self.packed, groups.len(), keys.len(), &mut self.sizer)?;
        let mut answered =
            Answered { outcomes: Vec::with_capacity(keys.len()), vanished: 0, interrupt: None };
        for (group, reply) in groups.into_iter().zip(replies) {
            let outcome = match reply {
                Ok(Value::BulkString(letters)) if letters.len() == group.len() => {
                    answered.outcomes.extend(letters.into_iter().map(outcome_of_letter));
                    continue;
                }
                Ok(Value::Int(0)) => Outcome::Missing,
                Ok(Value::Int(found)) => {
                    answered.vanished += (group.len() as u64).saturating_sub(found as u64);
                    Outcome::Taken
                }
                Ok(_) => self.recover(Fault::unexpected("a batch"), group.len(), &mut answered),
                Err(fault) => self.recover(fault, group.len(), &mut answered),
            };
            answered.outcomes.resize(group.end, outcome);
        }
        Ok(answered)
    }

    fn group(&self, keys: &mut [Key]) -> Vec<Range<usize>> {
        let lengths: Vec<usize> = match self.grouping {
            Grouping::Together => vec![keys.len()],
            Grouping::OneByOne => vec![1; keys.len()],
            Grouping::BySlot => {
                keys.sort_by_cached_key(|key| Slots::of_key(key));
                let slots: Vec<u16> = keys.iter().map(|key| Slots::of_key(key)).collect();
                slots.chunk_by(PartialEq::eq).map(<[u16]>::len).collect()
            }
        };
        let range = |end: &mut usize, length| Some(std::mem::replace(end, *end + length)..*end);
        lengths.into_iter().scan(0, range).collect()
    }

    fn pack(&mut self, keys: &[Key], groups: &[Range<usize>]) {
        self.packed.clear();
        if let Some(script) = &mut self.script {
            script.set_idle_trust(self.terrain.idle.after(self.since.elapsed()));
        }
        let plain: &[u8] = if self.spec.execute { b"UNLINK" } else { b"EXISTS" };
        for group in groups {
            let names = keys[group.clone()].iter().map(Vec::as_slice);
            match &mut self.script {
                Some(script) => script.pack(&mut self.packed, names),
                None => pack(&mut self.packed, [plain].into_iter().chain(names)),
            }
        }
    }

    /// The outcome for all keys of a command that failed.
    fn recover(&mut self, fault: Fault, keys: usize, answered: &mut Answered) -> Outcome {
        match (fault, &mut self.script) {
            (Fault::KeyForbidden(why), _) if keys == 1 => return Outcome::Refused(why.into()),
            (Fault::Moved, _) if self.terrain.is_cluster => return Outcome::Moved,
            (Fault::KeyForbidden(_), _) => self.grouping = Grouping::OneByOne,
            // A service may look standalone and still shard, and not always by the usual slots.
            (Fault::CrossSlot, _) if keys > 1 && self.grouping == Grouping::Together => {
                self.grouping = Grouping::BySlot;
            }
            (Fault::CrossSlot, _) if keys > 1 => self.grouping = Grouping::OneByOne,
            (Fault::NoScript, Some(script)) => script.is_loaded = false,
            (Fault::Forbidden(why), Some(_)) if !why.contains("this job needs") => {
                let why = format!(
                    "this job needs Lua (EVAL and EVALSHA), which the server forbids: {why}"
                );
                answered.interrupt = Some(Interrupt::Fatal(why));
            }
            (fault, _) => answered.interrupt = Some(fault.into()),
        }
        Outcome::Again
    }
}

fn outcome_of_letter(letter: u8) -> Outcome {
    match letter {
        b't' => Outcome::Taken,
        b'm' => Outcome::Missing,
        b's' => Outcome::Refused(SHARED_CLOCK.into()),
        _ => Outcome::Unfit,
    }
}
