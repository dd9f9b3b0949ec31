//! Gives keys a TTL.

use std::time::Instant;

use super::contract::{Answers, Change, Effect, MetAgain, Operation, Site};
use super::script::{Script, no_values, only_taken};
use crate::jobs::paced::Slice;
use crate::jobs::plan::NewTtl;
use crate::jobs::round::Item;
use crate::upstream::Reply;

pub(super) struct Expire {
    ttl: NewTtl,
    script: Script,
}

impl Expire {
    pub(super) fn new(ttl: NewTtl, site: &Site) -> Self {
        Self { ttl, script: Script::new(include_str!("expire.lua"), site, site.conditions.clone()) }
    }
}

impl Operation for Expire {}

impl Change for Expire {
    fn effect(&self) -> Effect {
        Effect {
            deletes: false,
            met_again: MetAgain::Uncounted,
            needs_only_names: true,
            is_perishable: false,
        }
    }

    fn pack(&mut self, items: &[Item], _: bool, slice: &mut Slice, now: Instant) {
        let NewTtl { least, spread } = self.ttl;
        let named = || {
            let turn = format!("0.{:06}", fastrand::u32(..1_000_000));
            vec![("least", least.to_string()), ("spread", spread.to_string()), ("turn", turn)]
        };
        self.script.pack(items, named, no_values, slice, now);
    }

    fn read(&mut self, _: &mut [Item], replies: Vec<Reply>) -> Answers {
        self.script.read(replies, only_taken)
    }
}
