//! Calls of a Lua script, which checks conditions in the same step as it acts.

use std::borrow::Cow;
use std::time::Instant;

use redis::Value;

use super::contract::{Answers, Site};
use super::grouping::Grouping;
use crate::jobs::condition::{Condition, Conditions, SCRIPT_START};
use crate::jobs::interrupt::Failure;
use crate::jobs::paced::Slice;
use crate::jobs::round::{Item, Outcome};
use crate::upstream::{Fault, Reply};

/// What follows the letters in a reply.
pub(super) type Extras = std::vec::IntoIter<Value>;

pub(super) struct Script {
    source: String,
    hash: String,
    /// EVAL loads the script as it runs it, so SCRIPT LOAD is never needed. EVALSHA is tried first,
    /// so that a login without it fails before any change.
    may_be_loaded: bool,
    grouping: Grouping,
    conditions: Conditions,
    /// Those that the latest call was given.
    sent: Vec<Condition>,
}

impl Script {
    /// `body` follows conditions.lua.
    pub(super) fn new(body: &str, site: &Site, conditions: Conditions) -> Self {
        let source = [SCRIPT_START, body].concat();
        Self {
            hash: redis::Script::new(&source).get_hash().into(),
            source,
            may_be_loaded: true,
            grouping: Grouping::new(site.capabilities),
            conditions,
            sent: Vec::new(),
        }
    }

    /// Adds a call for each group of `items`, each with its own `named` arguments and those `per_key`.
    pub(super) fn pack<'a>(
        &mut self,
        items: &'a [Item],
        named: impl Fn() -> Vec<(&'static str, String)>,
        per_key: impl Fn(&'a Item, &mut Vec<Cow<'a, [u8]>>),
        slice: &mut Slice,
        now: Instant,
    ) {
        self.sent = self.conditions.at(now);
        let conditions = self.conditions.arguments(&self.sent);
        let mut values = Vec::new();
        let mut digits = itoa::Buffer::new();
        self.grouping.share(items);
        for group in self.grouping.groups() {
            let call =
                if self.may_be_loaded { ["EVALSHA", &self.hash] } else { ["EVAL", &self.source] };
            self.may_be_loaded = true;
            values.clear();
            for index in group {
                per_key(&items[*index], &mut values);
            }
            let start = call.into_iter().chain([digits.format(group.len())]).map(str::as_bytes);
            let keys = group.iter().map(|index| &items[*index].key[..]);
            let named = named();
            let named = conditions.iter().chain(&named);
            let named = named.flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
            let marker = (!values.is_empty()).then_some(&b"per_key"[..]);
            let values = values.iter().map(|value| &value[..]);
            slice.push(start.chain(keys).chain(named).chain(marker).chain(values));
        }
    }

    /// `own_letter` reads a letter that is no condition's, for the item with that index.
    pub(super) fn read(
        &mut self,
        replies: Vec<Reply>,
        mut own_letter: impl FnMut(u8, usize, &mut Extras) -> Option<Outcome>,
    ) -> Answers {
        let unexpected = || Fault::unexpected("a script");
        self.grouping.read(replies, |group, reply, answers| {
            let (letters, mut extras) = match reply {
                Ok(Value::Array(values)) => {
                    let mut values = values.into_iter();
                    (values.next().ok_or_else(unexpected)?, values)
                }
                Ok(letters) => (letters, Extras::default()),
                Err(Fault::NoScript) => {
                    self.may_be_loaded = false;
                    return Ok(());
                }
                Err(Fault::Forbidden(why) | Fault::UnknownCommand(why)) => {
                    answers.stop(Failure::Unsupported(format!(
                        "this job needs Lua (EVAL and EVALSHA), which the server forbids: {why}"
                    )));
                    return Ok(());
                }
                Err(fault) => return Err(fault),
            };
            let letters = match letters {
                Value::BulkString(letters) if letters.len() == group.len() => letters,
                _ => return Err(unexpected()),
            };
            for (index, letter) in group.iter().zip(letters) {
                let outcome = match letter {
                    b'm' => Some(Outcome::Missing),
                    b'A'..=b'Z' => {
                        self.sent.get(usize::from(letter - b'A')).map(Condition::rejection)
                    }
                    _ => own_letter(letter, *index, &mut extras),
                };
                answers.outcomes[*index] = outcome.ok_or_else(unexpected)?;
            }
            Ok(())
        })
    }
}

/// For a script with no values for each key.
pub(super) fn no_values<'a>(_: &'a Item, _: &mut Vec<Cow<'a, [u8]>>) {}

/// For a script with no letters of its own.
pub(super) fn only_taken(letter: u8, _: usize, _: &mut Extras) -> Option<Outcome> {
    (letter == b't').then_some(Outcome::Taken)
}
