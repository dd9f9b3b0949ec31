//! Calls of `judge.lua`, which checks conditions in the same step as the change.

use std::borrow::Cow;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::batch::Step;
use super::{Copies, IdleTrust, Terrain};
use crate::backup::Copy;
use crate::jobs::Spec;
use crate::keys::Key;
use crate::upstream::pack;

const SOURCE: &str = include_str!("judge.lua");
static HASH: LazyLock<String> = LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned());

/// No element of a collection takes less memory. So a threshold of N bytes is settled by looking
/// at N / 8 elements: with fewer the size is exact, and with more it is over.
const SMALLEST_ELEMENT: u64 = 8;

pub(super) struct Script {
    arguments: [String; 10],
    compares_copies: bool,
    idle: IdleTrust,
    since: Instant,
    /// EVAL loads the script as it runs it, so SCRIPT LOAD is never needed.
    pub is_loaded: bool,
}

fn text(number: Option<u64>) -> String {
    number.map(|number| number.to_string()).unwrap_or_default()
}

impl Script {
    pub(super) fn new(spec: &Spec, step: Step, terrain: Terrain) -> Self {
        let select = &spec.select;
        let millis = |time: Duration| time.as_nanos().div_ceil(1_000_000) as u64;
        let samples = |size: u64| size / SMALLEST_ELEMENT + 1;
        let ttl =
            spec.expire.as_ref().map(|expiry| (millis(expiry.ttl.get()), millis(expiry.spread())));
        let compares_copies = step == Step::Change && spec.backup.is_some();
        let (name, numbers) = match step {
            Step::Look => ("look", None),
            Step::Copy => ("copy", Some((spec.largest_copy(), samples(spec.largest_copy())))),
            Step::Change if compares_copies => ("unlink-if-same", None),
            Step::Change if ttl.is_some() => ("expire", ttl),
            Step::Change => ("unlink", None),
        };
        let ttl_over = match &spec.expire {
            Some(expiry) if expiry.shorten && !select.no_ttl => {
                text(ttl.map(|(ttl, spread)| ttl + spread))
            }
            None if !select.no_ttl => String::new(),
            _ => "-1".into(),
        };
        let idle_over = select.idle_over.filter(|_| !(compares_copies && terrain.copying_touches));
        let size_over = select.larger_than.map(|size| size.0);
        let arguments = [
            name.into(),
            select.key_type.map(|key_type| key_type.name().into()).unwrap_or_default(),
            ttl_over,
            // The server's idle clock ticks in seconds, so it can show up to one too many.
            text(idle_over.map(|idle| millis(idle.get()).div_ceil(1000))),
            u8::from(select.trust_idle).to_string(),
            text(size_over),
            text(size_over.map(samples)),
            text(numbers.map(|numbers| numbers.0)),
            text(numbers.map(|numbers| numbers.1)),
            Copy::LONGEST_PLAIN.to_string(),
        ];
        Self {
            arguments,
            compares_copies,
            idle: terrain.idle,
            since: Instant::now(),
            is_loaded: false,
        }
    }

    pub(super) fn pack(&mut self, out: &mut Vec<u8>, keys: &[Key], copies: &Copies) {
        let call = if self.is_loaded { ["EVALSHA", &HASH] } else { ["EVAL", SOURCE] };
        let count = keys.len().to_string();
        let idle_at_most = text(
            self.idle.most_plausible_seconds.map(|most| most + self.since.elapsed().as_secs()),
        );
        let first_turn = format!("0.{:06}", fastrand::u32(..1_000_000));
        let compared = keys.iter().filter(|_| self.compares_copies).map(|key| &copies[key]);
        let (kinds, compared): (String, Vec<_>) = compared
            .map(|copy| {
                let (kind, bytes) =
                    copy.plain().map_or(('t', &copy.dump[..]), |value| ('p', value));
                let expiry = copy.expires_at.map_or(Cow::from("0"), |at| at.to_string().into());
                (kind, (bytes, expiry))
            })
            .unzip();
        let arguments = self.arguments.iter().chain([&idle_at_most, &first_turn, &kinds]);
        let words = (call.into_iter().chain([&count[..]]).map(str::as_bytes))
            .chain(keys.iter().map(Vec::as_slice))
            .chain(arguments.map(String::as_bytes))
            .chain(compared.iter().flat_map(|(bytes, expiry)| [*bytes, expiry.as_bytes()]));
        pack(out, words);
        self.is_loaded = true;
    }
}
