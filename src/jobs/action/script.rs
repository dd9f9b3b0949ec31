//! Calls of `judge.lua`, which checks conditions in the same step as the change.

use std::sync::LazyLock;

use super::IdleTrust;
use crate::jobs::{Spec, Task};
use crate::upstream::pack;

const SOURCE: &str = include_str!("judge.lua");
static HASH: LazyLock<String> = LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned());

/// No element of a collection takes less memory. So a threshold of N bytes is settled by looking
/// at N / 8 elements: with fewer the size is exact, and with more it is over.
const SMALLEST_ELEMENT: u64 = 8;

pub(super) struct Script {
    arguments: Vec<String>,
    /// EVAL loads the script as it runs it, so SCRIPT LOAD is never needed.
    pub is_loaded: bool,
}

impl Script {
    pub(super) fn new(spec: &Spec, idle: IdleTrust) -> Self {
        let select = &spec.select;
        let text =
            |number: Option<u64>| number.map(|number| number.to_string()).unwrap_or_default();
        let millis = |time: std::time::Duration| time.as_nanos().div_ceil(1_000_000) as u64;
        let (ttl, spread) =
            spec.expire.as_ref().map(|it| (millis(it.ttl.get()), millis(it.spread()))).unzip();
        let change = match spec.task {
            _ if !spec.execute => "none",
            Task::Expire => "expire",
            _ => "unlink",
        };
        let ttl_over = match &spec.expire {
            Some(expiry) if expiry.shorten && !select.no_ttl => {
                text(ttl.zip(spread).map(|(a, b)| a + b))
            }
            None if !select.no_ttl => String::new(),
            _ => "-1".into(),
        };
        let size_over = select.larger_than.map(|size| size.0);
        let arguments = vec![
            change.into(),
            select.key_type.map(|key_type| key_type.name().into()).unwrap_or_default(),
            ttl_over,
            // The server's idle clock ticks in seconds, so it can show up to one too many.
            text(select.idle_over.map(|idle| millis(idle.get()).div_ceil(1000))),
            text(idle.most_plausible_seconds),
            u8::from(select.trust_idle).to_string(),
            text(size_over),
            text(size_over.map(|size| size / SMALLEST_ELEMENT + 1)),
            text(ttl),
            text(spread),
        ];
        Self { arguments, is_loaded: false }
    }

    pub(super) fn set_idle_trust(&mut self, idle: IdleTrust) {
        if let Some(seconds) = idle.most_plausible_seconds {
            self.arguments[4] = seconds.to_string();
        }
    }

    pub(super) fn pack<'a>(
        &mut self,
        out: &mut Vec<u8>,
        keys: impl ExactSizeIterator<Item = &'a [u8]> + Clone,
    ) {
        let call = if self.is_loaded { ["EVALSHA", &HASH] } else { ["EVAL", SOURCE] };
        let (count, first_turn) =
            (keys.len().to_string(), format!("0.{:06}", fastrand::u32(..1_000_000)));
        let head = call.into_iter().chain([count.as_str()]).map(str::as_bytes);
        let tail = self.arguments.iter().chain([&first_turn]).map(String::as_bytes);
        // The closure shortens the keys' lifetime to that of the other words.
        pack(out, head.chain(keys.map(|key| -> &[u8] { key })).chain(tail));
        self.is_loaded = true;
    }
}
