//! Sends one batch of keys as one slice, and says what became of each key.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use redis::Value;

use super::freeing::Freeing;
use super::script::Script;
use super::{Copies, Terrain};
use crate::backup::Copy;
use crate::control::Sizer;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::wire::{Unanswered, Wire};
use crate::jobs::{Spec, Task};
use crate::keys::Key;
use crate::upstream::{Fault, Slots, pack};

/// With a copy's two arguments, under the 3,999 of ElastiCache Serverless. Alone, they can be more.
const LARGEST_COMPARING_BATCH: usize = 1300;
pub(in crate::jobs) const LARGEST_BATCH: usize = 3900;
/// Bounds what one batch adds to a replica's buffer, and the stall when values suddenly grow.
pub(in crate::jobs) const LARGEST_BATCH_BYTES: usize = 128 << 10;
const SHARED_CLOCK: &str = "its value is a small integer, which shares one idle clock with others; --trust-idle goes on regardless";
const GIANT: &str = "it is too large to copy without a stall; --backup-max-size raises the limit";
const TOO_OLD: &str = "this server cannot read the backup's values: they come from a newer server, or from another kind";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// Finds what `Change` would do.
    Look,
    Copy,
    Change,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Outcome {
    /// Changed or copied, or in a dry run: would be.
    Taken,
    Missing,
    /// It fails a condition.
    Unfit,
    /// It is not restored, because it exists.
    Existing,
    /// It no longer equals its copy.
    Stale,
    Refused(Box<str>),
    Moved,
    /// Nothing happened to it, and it should be sent again.
    Again,
}

#[derive(Default)]
pub(super) struct Answered {
    pub outcomes: Vec<Outcome>,
    /// How many of the `Taken` were in fact missing. One UNLINK of many does not say which.
    pub vanished: u64,
    /// Of the `Taken`, in order, after `Step::Copy`.
    pub copies: Vec<Copy>,
    /// What kept some of the keys from being dealt with.
    pub interrupt: Option<Interrupt>,
}

/// Which keys may share a command.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Grouping {
    Together,
    BySlot,
    OneByOne,
}

enum Command {
    Unlink,
    Exists,
    Script(Box<Script>),
    Restore {
        replace: bool,
    },
    /// EXISTS, to find what `Restore` would do.
    Absent,
}

pub(super) struct Batcher<'a> {
    spec: &'a Spec,
    is_cluster: bool,
    command: Command,
    grouping: Grouping,
    /// Tell exactly which keys were missing, at the cost of one UNLINK for each.
    pub is_exact: bool,
    sizer: Sizer,
    /// Where keys are deleted.
    freeing: Option<Freeing>,
    /// The script takes only so many large keys at once, and sending more is waste.
    most_useful: usize,
    packed: Vec<u8>,
}

impl<'a> Batcher<'a> {
    pub(super) fn new(spec: &'a Spec, step: Step, terrain: Terrain) -> Self {
        let copies = spec.backup.is_some() && step != Step::Look;
        let command = match (&spec.restore, step) {
            (Some(_), Step::Look) => Command::Absent,
            (Some(restore), _) => Command::Restore { replace: restore.replace },
            _ if copies || spec.select.has_conditions() || spec.expire.is_some() => {
                Command::Script(Script::new(spec, step, terrain).into())
            }
            (None, Step::Look) => Command::Exists,
            (None, _) => Command::Unlink,
        };
        let grouping = match command {
            Command::Exists | Command::Absent | Command::Restore { .. } => Grouping::OneByOne,
            _ if terrain.is_cluster => Grouping::BySlot,
            _ => Grouping::Together,
        };
        let sizer = Sizer::up_to(if copies { LARGEST_COMPARING_BATCH } else { LARGEST_BATCH });
        Self {
            spec,
            is_cluster: terrain.is_cluster,
            command,
            grouping,
            is_exact: false,
            sizer,
            freeing: (spec.task == Task::Purge && step == Step::Change).then(Freeing::default),
            most_useful: usize::MAX,
            packed: Vec::new(),
        }
    }

    /// Whether a look can tell anything that the source has not.
    pub(super) fn is_informative(&self) -> bool {
        match self.command {
            Command::Exists => self.spec.select.keys_from.is_some(),
            Command::Absent => self.spec.restore.as_ref().is_some_and(|restore| !restore.replace),
            _ => true,
        }
    }

    pub(super) fn appetite(&self, wire: &Wire) -> usize {
        wire.fit(&self.sizer).min(self.most_useful)
    }

    /// How many of the last of `keys` to send next. What does not fit at once is split evenly.
    pub(super) fn next_size(&self, keys: &[Key], copies: &Copies, wire: &Wire) -> usize {
        let even = keys.len().div_ceil(keys.len().div_ceil(self.appetite(wire)));
        let mut bytes = 0;
        let fits = |key: &&Key| {
            bytes += weight(key, copies);
            bytes <= LARGEST_BATCH_BYTES
        };
        keys.iter().rev().take(even).take_while(fits).count().max(1)
    }

    /// May reorder `keys`. The outcomes are in the new order.
    pub(super) fn send(
        &mut self,
        keys: &mut [Key],
        copies: &Copies,
        wire: &mut Wire,
    ) -> Result<Answered, Unanswered> {
        wire.gauges.batch.store(keys.len(), Relaxed);
        let groups = self.group(keys);
        self.packed.clear();
        let weighed = fastrand::usize(..keys.len());
        let questions =
            self.freeing.as_ref().map_or(0, |it| it.ask(&mut self.packed, &keys[weighed]));
        groups.iter().for_each(|group| self.pack(&keys[group.clone()], copies));
        let commands = questions + groups.len();
        let mut replies =
            wire.slice(&self.packed, commands, keys.len(), &mut self.sizer)?.into_iter();
        let answers: Vec<_> = replies.by_ref().take(questions).collect();
        let mut answered =
            Answered { outcomes: Vec::with_capacity(keys.len()), ..Answered::default() };
        for (group, reply) in groups.into_iter().zip(replies) {
            if let Err(fault) = reply.and_then(|reply| self.read(reply, group.len(), &mut answered))
            {
                let outcome = self.recover(fault, group.len(), &mut answered);
                answered.outcomes.resize(group.end, outcome);
            }
        }
        if let Some(freeing) = &mut self.freeing {
            freeing.learn(&answers, answered.outcomes[weighed] == Outcome::Taken);
            self.sizer.deferred_per_key = freeing.per_key();
        }
        let left = answered.outcomes.iter().filter(|outcome| **outcome == Outcome::Again).count();
        self.most_useful = if left > 0 {
            keys.len() - left + 1
        } else {
            self.most_useful.saturating_add(self.most_useful / 8 + 1)
        };
        Ok(answered)
    }

    fn group(&self, keys: &mut [Key]) -> Vec<Range<usize>> {
        let lengths: Vec<usize> = match self.grouping {
            _ if self.is_exact && matches!(self.command, Command::Unlink) => vec![1; keys.len()],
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

    fn pack(&mut self, keys: &[Key], copies: &Copies) {
        let (out, names) = (&mut self.packed, keys.iter().map(Vec::as_slice));
        match &mut self.command {
            Command::Unlink => pack(out, [&b"UNLINK"[..]].into_iter().chain(names)),
            Command::Exists | Command::Absent => pack(out, [b"EXISTS", &keys[0][..]]),
            Command::Script(script) => script.pack(out, keys, copies),
            Command::Restore { replace } => {
                let (copy, mut digits) = (&copies[&keys[0]], itoa::Buffer::new());
                let words = [
                    b"RESTORE",
                    &keys[0][..],
                    digits.format(copy.expires_at.unwrap_or(0)).as_bytes(),
                    &copy.dump,
                ];
                let options =
                    [copy.expires_at.map(|_| &b"ABSTTL"[..]), replace.then_some(b"REPLACE")];
                pack(out, words.into_iter().chain(options.into_iter().flatten()));
            }
        }
    }

    /// Adds the outcomes of one command's `keys`.
    fn read(&self, reply: Value, keys: usize, answered: &mut Answered) -> Result<(), Fault> {
        let outcome = match (reply, &self.command) {
            (Value::BulkString(letters), _) if letters.len() == keys => {
                answered.outcomes.extend(letters.into_iter().map(outcome_of_letter));
                return Ok(());
            }
            (Value::Array(items), Command::Script(_)) => {
                let mut items = items.into_iter();
                let Some(Value::BulkString(letters)) = items.next() else {
                    return Err(Fault::unexpected("a batch"));
                };
                for letter in letters.iter().filter(|letter| b"tp".contains(letter)) {
                    let (Some(Value::BulkString(bytes)), Some(Value::Int(at))) =
                        (items.next(), items.next())
                    else {
                        return Err(Fault::unexpected("a batch"));
                    };
                    let dump = if *letter == b'p' { Copy::dump_plain(&bytes) } else { bytes };
                    answered.copies.push(Copy { dump, expires_at: (at > 0).then_some(at as u64) });
                }
                return self.read(Value::BulkString(letters), keys, answered);
            }
            (Value::Int(0), Command::Absent) | (Value::Okay, Command::Restore { .. }) => {
                Outcome::Taken
            }
            (Value::Int(_), Command::Absent) => Outcome::Existing,
            (Value::Int(0), _) => Outcome::Missing,
            (Value::Int(found), _) => {
                answered.vanished += (keys as u64).saturating_sub(found as u64);
                Outcome::Taken
            }
            _ => return Err(Fault::unexpected("a batch")),
        };
        answered.outcomes.extend(std::iter::repeat_n(outcome, keys));
        Ok(())
    }

    /// The outcome for all keys of a command that failed.
    fn recover(&mut self, fault: Fault, keys: usize, answered: &mut Answered) -> Outcome {
        match (fault, &mut self.command) {
            (Fault::KeyForbidden(why), _) if keys == 1 => return Outcome::Refused(why.into()),
            (Fault::Moved, _) if self.is_cluster => return Outcome::Moved,
            (Fault::KeyExists, _) => {
                return Outcome::Existing;
            }
            (Fault::BadPayload(why), _) => {
                answered.interrupt = Some(Interrupt::Fatal(format!("{TOO_OLD} ({why})")));
            }
            (Fault::KeyForbidden(_), _) => self.grouping = Grouping::OneByOne,
            // A service may look standalone and still shard, and not always by the usual slots.
            (Fault::CrossSlot, _) if keys > 1 && self.grouping == Grouping::Together => {
                self.grouping = Grouping::BySlot
            }
            (Fault::CrossSlot, _) if keys > 1 => self.grouping = Grouping::OneByOne,
            (Fault::NoScript, Command::Script(script)) => script.is_loaded = false,
            (Fault::Forbidden(why), Command::Script(_)) => {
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

/// The bytes that a key adds to a batch.
pub(super) fn weight(key: &Key, copies: &Copies) -> usize {
    key.len() + copies.get(key).map_or(0, |copy| copy.dump.len())
}

fn outcome_of_letter(letter: u8) -> Outcome {
    match letter {
        b't' | b'p' => Outcome::Taken,
        b'm' => Outcome::Missing,
        b'a' => Outcome::Again,
        b'c' => Outcome::Stale,
        b'g' => Outcome::Refused(GIANT.into()),
        b's' => Outcome::Refused(SHARED_CLOCK.into()),
        _ => Outcome::Unfit,
    }
}
