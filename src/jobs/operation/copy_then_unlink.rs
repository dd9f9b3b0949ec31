//! A purge with a backup: copies each key, and then deletes it only if it still equals its copy.
//! The gate writes the copies to disk in between.

use std::borrow::Cow;
use std::time::Instant;

use async_trait::async_trait;
use redis::{FromRedisValue, Value};

use super::contract::{Answers, Change, Effect, Operation, Site, absent_key, leave_untouched};
use super::script::{Extras, Script, no_values};
use super::unlink;
use crate::backup::Dump;
use crate::control::Sizer;
use crate::jobs::condition::{Conditions, Inspector, exact_samples};
use crate::jobs::host::LARGE_VALUE;
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::paced::{PacedConnection, Slice};
use crate::jobs::plan::Plan;
use crate::jobs::round::{Item, Outcome, Round};
use crate::upstream::{Fault, Reply};

const EXPIRY: &str = include_str!("expiry.lua");
/// With two more arguments for each key, under the 3,999 of ElastiCache Serverless.
const LARGEST_BATCH: usize = 1300;
const MOST_COPIES: u8 = 3;
const GIANT: &str = "it is too large to copy without a stall; --backup-max-size raises the limit";
const TOO_LARGE_HERE: &str =
    "it is too large for a sidecar to hold beside its clients; run this job with --upstream";
const UNWEIGHED: &str = "the server has no MEMORY USAGE, so only the real run can tell which keys are too large to copy";
/// Bounds the replies to one batch. On a cluster each key has a call of its own, which knows of no other.
const BYTES_PER_BATCH: u64 = 4 << 20;
const UNDUMPABLE: &str = "the server cannot DUMP its type";
const RESTLESS: &str = "it changes faster than it can be backed up";

pub(super) struct CopyThenUnlink {
    largest_copy: u64,
    /// Why a larger key is refused.
    too_large: &'static str,
    can_weigh: bool,
    /// The login may restore only some keys.
    has_key_patterns: bool,
    /// Takes the keys that are too large.
    giants: Inspector,
    copy: Script,
    compare: Script,
    sizer: Sizer,
    /// The script takes only so many large keys at once, and sending more is waste.
    most_useful: usize,
    slice: Slice,
}

impl CopyThenUnlink {
    pub(super) async fn start(
        largest_copy: u64,
        plan: &Plan,
        site: &Site,
        connection: &mut PacedConnection,
    ) -> Result<Self, Interrupt> {
        let has_key_patterns = check_restorable(connection).await?;
        let mut at_delete = site.conditions.clone();
        if !leave_untouched(connection).await? && plan.select.idle_over.is_some() {
            if !plan.select.trust_idle {
                let why = "--idle-over with --backup needs CLIENT NO-TOUCH (Redis 7.2 or Valkey), \
                           because a copy resets the idle time that the delete must check";
                return Err(Failure::Unsafe(why.into()).into());
            }
            at_delete = at_delete.without_idle_time();
        }
        let copy = [EXPIRY, include_str!("copy.lua")].concat();
        let compare = [EXPIRY, include_str!("compare.lua"), unlink::SCRIPT].concat();
        let largest_here = connection.pace.large_values.largest;
        let too_large = if largest_copy >= largest_here { TOO_LARGE_HERE } else { GIANT };
        let largest_copy = largest_copy.min(largest_here);
        Ok(Self {
            largest_copy,
            too_large,
            can_weigh: can_weigh(connection).await?,
            has_key_patterns,
            giants: Inspector::new(Conditions::larger_than(largest_copy, plan)),
            copy: Script::new(&copy, site, site.conditions.clone()),
            compare: Script::new(&compare, site, at_delete),
            sizer: Sizer::up_to(LARGEST_BATCH),
            most_useful: usize::MAX,
            slice: Slice::default(),
        })
    }

    /// Refuses the keys that the login could not restore. Each question counts as an error on the
    /// server, so the first key speaks for the others unless it is refused.
    async fn refuse_unrestorable(
        &self,
        items: &[Item],
        outcomes: &mut [Outcome],
        connection: &mut PacedConnection,
    ) -> Result<(), Interrupt> {
        if !self.has_key_patterns {
            return Ok(());
        }
        // A syntax error comes after the ACL's verdict, and before the key is touched.
        let ask = |slice: &mut Slice, item: &Item| {
            slice.push([b"RESTORE", &item.key[..], b"0", b"-", b"NO-SUCH-OPTION"]);
        };
        let refusal = |reply: &Reply| match reply {
            Err(Fault::KeyForbidden(why) | Fault::Forbidden(why)) => {
                Some(Outcome::Refused(format!("it could not be restored: {why}").into()))
            }
            _ => None,
        };
        let mut sizer = Sizer::up_to(LARGEST_BATCH);
        let first = connection.read_each(&items[..items.len().min(1)], &mut sizer, ask).await?;
        if first.iter().any(|reply| refusal(reply).is_some()) {
            let replies = connection.read_each(items, &mut sizer, ask).await?;
            for (outcome, reply) in outcomes.iter_mut().zip(&replies) {
                if let Some(refused) = refusal(reply).filter(|_| *outcome == Outcome::Taken) {
                    *outcome = refused;
                }
            }
        }
        Ok(())
    }

    /// What copy.lua would refuse, told with no script.
    async fn refuse_giants(
        &mut self,
        items: &[Item],
        outcomes: &mut [Outcome],
        connection: &mut PacedConnection,
    ) -> Result<(), Interrupt> {
        let sizes = self.giants.judge(items, connection).await?;
        for (outcome, size) in outcomes.iter_mut().zip(sizes) {
            *outcome = match size {
                Outcome::Taken => Outcome::Refused(self.too_large.into()),
                Outcome::Unfit => Outcome::Taken,
                other => other,
            };
        }
        Ok(())
    }

    async fn copy(
        &mut self,
        items: &mut [Item],
        connection: &mut PacedConnection,
    ) -> Result<Vec<Outcome>, Interrupt> {
        // A key that turns out larger comes again, in a batch that has room for it.
        let known = items.iter().filter_map(|item| item.size).max();
        let ceiling = known.map_or(LARGE_VALUE.min(BYTES_PER_BATCH / items.len() as u64), |size| {
            2 * u64::from(size)
        });
        let ceiling = ceiling.min(self.largest_copy);
        if ceiling > LARGE_VALUE {
            items[0].permit = Some(connection.pace.await_large_value().await?);
        }
        let samples = self.can_weigh.then(|| exact_samples(self.largest_copy));
        // Kvrocks gives a bitmap's length, but not its value.
        let is_second_try = items.iter().any(|item| item.stale_copies > 0);
        let longest_plain = if is_second_try { 0 } else { Dump::LONGEST_PLAIN as u64 };
        let named = || {
            let sizes = [("largest_copy", ceiling), ("longest_plain", longest_plain)];
            let all = sizes.into_iter().chain(samples.map(|samples| ("samples", samples)));
            all.map(|(name, number)| (name, number.to_string())).collect()
        };
        self.slice.clear();
        self.copy.pack(items, named, no_values, &mut self.slice, connection.pace.clock.now());
        let replies = connection.read(&self.slice, items.len(), &mut self.sizer).await?;
        let mut left = 0;
        let answers =
            self.copy.read(replies, |letter, index, extras| match letter {
                b'g' => {
                    let size = u64::from_redis_value(extras.next()?).ok()?;
                    items[index].size = size.try_into().ok().filter(|_| size <= self.largest_copy);
                    Some(items[index].size.map_or_else(
                        || Outcome::Refused(self.too_large.into()),
                        |_| Outcome::Again,
                    ))
                }
                b'u' => Some(Outcome::Refused(UNDUMPABLE.into())),
                b'a' => {
                    left += 1;
                    Some(Outcome::Again)
                }
                _ => {
                    items[index].dump = Some(read_dump(letter, extras)?.into());
                    Some(Outcome::Taken)
                }
            });
        if items[0].dump.is_none() {
            items[0].permit = None;
        }
        self.most_useful = match left {
            0 => self.most_useful.saturating_add(self.most_useful / 8 + 1),
            _ => items.len() - left + 1,
        };
        answers.interrupt.map_or(Ok(answers.outcomes), Err)
    }
}

/// Sends a RESTORE that no server can carry out, and sees how far it gets. Gives whether the login
/// is limited to some keys.
async fn check_restorable(connection: &mut PacedConnection) -> Result<bool, Interrupt> {
    let key = absent_key();
    match connection.unpaced.call::<Value>(&["RESTORE", &key, "0", "-"]).await {
        Err(Fault::Forbidden(why) | Fault::UnknownCommand(why) | Fault::Other(why)) => {
            Err(Failure::Unsupported(format!(
                "a backup could not be restored here, because the server refuses RESTORE: {why}"
            ))
            .into())
        }
        Err(fault @ (Fault::Lost(_) | Fault::Silent)) => Err(fault.into()),
        Err(Fault::KeyForbidden(_)) => Ok(true),
        // The server says all else only of a command that it has, and that this login may use.
        _ => Ok(false),
    }
}

async fn can_weigh(connection: &mut PacedConnection) -> Result<bool, Fault> {
    match connection
        .unpaced
        .call::<Value>(&["MEMORY", "USAGE", &absent_key(), "SAMPLES", "1"])
        .await
    {
        Err(Fault::Forbidden(_) | Fault::UnknownCommand(_) | Fault::Other(_)) => Ok(false),
        Err(fault @ (Fault::Lost(_) | Fault::Silent)) => Err(fault),
        _ => Ok(true),
    }
}

fn read_dump(letter: u8, extras: &mut Extras) -> Option<Dump> {
    let mut number = || match extras.next()? {
        Value::Int(number) => u64::try_from(number).ok(),
        _ => None,
    };
    let expires_at = Some(number()?).filter(|at| *at > 0);
    let memory = if letter == b't' { Some(number()?) } else { None };
    let Value::BulkString(bytes) = extras.next()? else { return None };
    let payload = match letter {
        b't' => bytes,
        b'p' if bytes.len() <= Dump::LONGEST_PLAIN => Dump::plain_payload(&bytes),
        _ => return None,
    };
    Some(Dump { payload, expires_at, memory })
}

/// What compare.lua takes for each key.
fn copy_values<'a>(item: &'a Item, values: &mut Vec<Cow<'a, [u8]>>) {
    let dump = item.dump.as_ref().expect("only items that were copied are packed");
    let (kind, bytes) = dump.plain().map_or(("t", &dump.payload[..]), |value| ("p", value));
    values.push(match dump.expires_at {
        Some(at) => format!("{kind}{at}").into_bytes().into(),
        None => kind.as_bytes().into(),
    });
    values.push(bytes.into());
}

#[async_trait]
impl Operation for CopyThenUnlink {
    async fn preview(
        &mut self,
        items: &[Item],
        connection: &mut PacedConnection,
        round: &mut Round,
    ) -> Result<Vec<Outcome>, Interrupt> {
        let mut outcomes = vec![Outcome::Taken; items.len()];
        if self.can_weigh {
            self.refuse_giants(items, &mut outcomes, connection).await?;
        } else {
            round.notes.push(UNWEIGHED.into());
        }
        self.refuse_unrestorable(items, &mut outcomes, connection).await?;
        Ok(outcomes)
    }

    fn preferred_batch(&self, connection: &PacedConnection) -> Option<usize> {
        let copied = connection.fit(&self.sizer).min(self.most_useful);
        // Only a dry run weighs keys, and only a real one copies them.
        Some(copied.max(self.giants.preferred_batch(connection)))
    }
}

#[async_trait]
impl Change for CopyThenUnlink {
    fn effect(&self) -> Effect {
        unlink::EFFECT
    }

    async fn prepare(
        &mut self,
        items: &mut [Item],
        connection: &mut PacedConnection,
    ) -> Result<Vec<Outcome>, Interrupt> {
        // A key is not copied twice, since the first copy may have reset its idle time.
        if items[0].dump.is_some() {
            return Ok(vec![Outcome::Taken; items.len()]);
        }
        let mut outcomes = self.copy(items, connection).await?;
        self.refuse_unrestorable(items, &mut outcomes, connection).await?;
        Ok(outcomes)
    }

    fn pack(&mut self, items: &[Item], _: bool, slice: &mut Slice, now: Instant) {
        self.compare.pack(items, Vec::new, copy_values, slice, now);
    }

    fn read(&mut self, items: &mut [Item], replies: Vec<Reply>) -> Answers {
        self.compare.read(replies, |letter, index, _| match letter {
            b't' => Some(Outcome::Taken),
            b'c' => {
                let item = &mut items[index];
                item.dump = None;
                item.permit = None;
                item.stale_copies += 1;
                let may_try = item.stale_copies < MOST_COPIES;
                Some(if may_try { Outcome::Again } else { Outcome::Refused(RESTLESS.into()) })
            }
            _ => None,
        })
    }
}
