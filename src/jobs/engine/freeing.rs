//! Estimates the work that a delete leaves to the server's background thread.
//!
//! UNLINK of a large collection returns at once, so a reply says nothing of that work. One key of each
//! batch is weighed just before it goes.

use std::time::Duration;

use redis::Value;

use crate::jobs::paced::Slice;
use crate::upstream::{Fault, Reply};

/// Only a collection of over 64 elements is freed in the background, and it takes at least this much.
const SMALLEST_DEFERRED: u64 = 3000;
/// Those with an allocation for each element. The others are freed in a moment.
const SLOW_ENCODINGS: [&[u8]; 2] = [b"hashtable", b"skiplist"];
const SECONDS_PER_BYTE: f64 = 1.2e-9;
/// So that one giant does not slow the thousands of keys after it.
const LONGEST_SECONDS: f64 = 0.05;
/// The estimate is the mean of about this many of the latest keys.
const MEMORY: f64 = 32.0;

/// What is asked about a key.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum Questions {
    #[default]
    Size,
    /// Once a large key has been met. Unlike the size, the encoding counts in `keyspace_hits`.
    SizeAndEncoding,
    /// The server forbids it.
    None,
}

#[derive(Debug, Default)]
pub(super) struct Freeing {
    questions: Questions,
    weighed: f64,
    seconds_per_key: f64,
}

impl Freeing {
    /// Appends the commands that weigh `key`.
    pub(super) fn ask(&self, slice: &mut Slice, key: &[u8]) {
        let commands: &[[&str; 2]] = match self.questions {
            Questions::Size => &[["MEMORY", "USAGE"]],
            Questions::SizeAndEncoding => &[["MEMORY", "USAGE"], ["OBJECT", "ENCODING"]],
            Questions::None => &[],
        };
        for [command, subcommand] in commands {
            slice.push([command.as_bytes(), subcommand.as_bytes(), key]);
        }
    }

    /// Takes in the replies to those commands.
    pub(super) fn learn(&mut self, replies: &[Reply], was_deleted: bool) {
        if replies.iter().any(|reply| {
            matches!(reply, Err(Fault::Forbidden(_) | Fault::UnknownCommand(_) | Fault::Other(_)))
        }) {
            *self = Self { questions: Questions::None, ..Self::default() };
            return;
        }
        let Some(&Ok(Value::Int(bytes))) = replies.first() else { return };
        let is_large = bytes as u64 >= SMALLEST_DEFERRED;
        let is_slow = match replies.get(1) {
            Some(Ok(Value::BulkString(encoding))) => SLOW_ENCODINGS.contains(&&encoding[..]),
            _ => true,
        };
        if is_large {
            self.questions = Questions::SizeAndEncoding;
        }
        let bytes = if was_deleted && is_large && is_slow { bytes as f64 } else { 0.0 };
        self.weighed = (self.weighed + 1.0).min(MEMORY);
        self.seconds_per_key +=
            ((bytes * SECONDS_PER_BYTE).min(LONGEST_SECONDS) - self.seconds_per_key) / self.weighed;
    }

    pub(super) fn per_key(&self) -> Duration {
        Duration::from_secs_f64(self.seconds_per_key.max(0.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn questions(freeing: &Freeing) -> usize {
        let mut slice = Slice::default();
        freeing.ask(&mut slice, b"key");
        slice.commands()
    }

    /// Microseconds a key, after `times` keys like this one.
    fn after(freeing: &mut Freeing, times: usize, key: (i64, &str), was_deleted: bool) -> u128 {
        let replies = [Ok(Value::Int(key.0)), Ok(Value::BulkString(key.1.into()))];
        for _ in 0..times {
            let asked = questions(freeing);
            freeing.learn(&replies[..asked], was_deleted);
        }
        freeing.per_key().as_micros()
    }

    #[test]
    fn the_first_large_collection_counts_in_full() {
        assert!((1199..=1200).contains(&after(
            &mut Freeing::default(),
            1,
            (1_000_000, "skiplist"),
            true
        )));
    }

    #[test]
    fn small_keys_strings_and_keys_that_stay_cost_nothing() {
        for (key, was_deleted) in [
            ((2000, "hashtable"), true),
            ((1_000_000, "raw"), true),
            ((1_000_000, "skiplist"), false),
        ] {
            assert_eq!(after(&mut Freeing::default(), 200, key, was_deleted), 0, "{key:?}");
        }
    }

    #[test]
    fn a_giant_is_soon_forgotten() {
        let mut freeing = Freeing::default();
        after(&mut freeing, 100, (50, "embstr"), true);
        assert!(after(&mut freeing, 1, (1 << 34, "hashtable"), true) < 2000);
        assert_eq!(after(&mut freeing, 250, (50, "embstr"), true), 0);
    }

    #[test]
    fn a_server_that_refuses_is_not_asked_again() {
        let mut freeing = Freeing::default();
        freeing.learn(&[Err(Fault::Forbidden("NOPERM".into()))], true);
        assert_eq!(questions(&freeing), 0);
    }
}
