//! Deletes keys. With no condition that takes no script.

use std::time::Instant;

use super::contract::{Answers, Change, Effect, MetAgain, Operation, Site};
use super::grouping::{Grouping, integer};
use super::script::{Script, no_values, only_taken};
use crate::jobs::paced::Slice;
use crate::jobs::round::{Item, Outcome};
use crate::upstream::Reply;

pub(super) const SCRIPT: &str = include_str!("unlink.lua");
pub(super) const EFFECT: Effect = Effect {
    deletes: true,
    met_again: MetAgain::Missing,
    needs_only_names: true,
    is_perishable: false,
};

pub(super) enum Unlink {
    Plain(Grouping),
    Conditional(Box<Script>),
}

impl Unlink {
    pub(super) fn new(site: &Site) -> Self {
        if site.conditions.is_empty() {
            Self::Plain(Grouping::new(site.capabilities))
        } else {
            Self::Conditional(Script::new(SCRIPT, site, site.conditions.clone()).into())
        }
    }
}

impl Operation for Unlink {}

impl Change for Unlink {
    fn effect(&self) -> Effect {
        EFFECT
    }

    fn pack(&mut self, items: &[Item], is_exact: bool, slice: &mut Slice, now: Instant) {
        let grouping = match self {
            Self::Plain(grouping) => grouping,
            Self::Conditional(script) => {
                return script.pack(items, Vec::new, no_values, slice, now);
            }
        };
        if is_exact {
            grouping.separate(items);
        } else {
            grouping.share(items);
        }
        for group in grouping.groups() {
            let keys = group.iter().map(|index| &items[*index].key[..]);
            slice.push([&b"UNLINK"[..]].into_iter().chain(keys));
        }
    }

    fn read(&mut self, _: &mut [Item], replies: Vec<Reply>) -> Answers {
        match self {
            Self::Conditional(script) => script.read(replies, only_taken),
            Self::Plain(grouping) => grouping.read(replies, |group, reply, answers| {
                let deleted = integer(reply)? as u64;
                if deleted == 0 {
                    answers.set(group, &Outcome::Missing);
                } else {
                    answers.set(group, &Outcome::Taken);
                    answers.vanished += (group.len() as u64).saturating_sub(deleted);
                }
                Ok(())
            }),
        }
    }
}
