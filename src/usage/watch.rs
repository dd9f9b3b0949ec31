//! One selection that is being watched, and what the relays have seen of it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::time::{Duration, Instant};

use aho_corasick::AhoCorasick;
use parking_lot::Mutex;

use super::report::{LiveUse, MOST_NAMED, UnseenClient, UnseenReason, Use, label};
use super::table::KeyTable;
use crate::keys::{Matcher, Name, Verdict};
use crate::upstream::Endpoint;

const EXAMPLES: usize = 5;
/// Examples are taken from this many uses, after which a use costs one addition.
const EXAMPLE_USES: u64 = 1000;
/// Bounds memory where unseen clients are accepted, and keep coming for days.
const MOST_UNSEEN_NUMBERS: usize = 10_000;

/// One client of the proxy.
#[derive(Debug, Clone)]
pub struct ObservedClient {
    pub number: u64,
    pub peer: Endpoint,
    pub server: Endpoint,
}

/// Set from the relay's thread, so that the job's next batch does not go.
#[derive(Debug, Default)]
pub(super) struct Alarms {
    pub on_use: Option<Arc<AtomicBool>>,
    pub on_unseen: Option<Arc<AtomicBool>>,
}

/// The proxy's own clients that sent something whose keys are not known.
#[derive(Debug, Default, Clone)]
pub(super) struct UnseenByProxy {
    pub count: u64,
    pub named: Vec<UnseenClient>,
    /// Of the latest ones.
    pub numbers: BTreeSet<u64>,
}

#[derive(Debug)]
pub(super) struct Watch {
    pub table: Arc<KeyTable>,
    pub db: u32,
    pub requests: AtomicU64,
    pub unseen: Mutex<UnseenByProxy>,
    matcher: Matcher,
    /// Every selected key holds one of these.
    traces: Option<AhoCorasick>,
    alarms: Alarms,
    uses: AtomicU64,
    examples: Mutex<Vec<Use>>,
    since: Instant,
}

impl Watch {
    pub(super) fn new(table: Arc<KeyTable>, db: u32, matcher: Matcher, alarms: Alarms) -> Self {
        Self {
            table,
            db,
            requests: AtomicU64::new(0),
            unseen: Mutex::default(),
            traces: matcher.traces().and_then(|traces| AhoCorasick::new(traces).ok()),
            matcher,
            alarms,
            uses: AtomicU64::new(0),
            examples: Mutex::default(),
            since: Instant::now(),
        }
    }

    pub(super) fn age(&self) -> Duration {
        self.since.elapsed()
    }

    /// Whether a selected key could stand anywhere in `bytes`.
    pub(super) fn may_be_in(&self, bytes: &[u8]) -> bool {
        self.traces.as_ref().is_none_or(|traces| traces.is_match(bytes))
    }

    pub(super) fn selects(&self, key: &[u8]) -> bool {
        self.matcher.judge(key) == Verdict::Selected
    }

    pub(super) fn record_use(&self, key: &[u8], command: &str, client: &Endpoint) {
        let uses_before = self.uses.fetch_add(1, Relaxed);
        if uses_before >= EXAMPLE_USES {
            return;
        }
        let mut examples = self.examples.lock();
        let is_new = |other: &Use| other.command != command || other.client != *client;
        if examples.len() < EXAMPLES && examples.iter().all(is_new) {
            let key = Name::example(key);
            examples.push(Use { key, command: command.into(), client: client.clone() });
        }
        if let Some(alarm) = &self.alarms.on_use {
            alarm.store(true, SeqCst);
        }
    }

    /// Call it once for each client. `command` is empty where it is not known.
    pub(super) fn record_unseen(
        &self,
        client: &ObservedClient,
        command: &[u8],
        reason: UnseenReason,
    ) {
        let mut unseen = self.unseen.lock();
        unseen.count += 1;
        unseen.numbers.insert(client.number);
        if unseen.numbers.len() > MOST_UNSEEN_NUMBERS {
            unseen.numbers.pop_first();
        }
        if unseen.named.len() < MOST_NAMED {
            unseen.named.push(UnseenClient {
                addr: label(&client.peer.to_string()).unwrap_or_default(),
                name: None,
                last_command: label(&String::from_utf8_lossy(command).to_lowercase()),
                server: client.server.clone(),
                reason,
            });
        }
        if let Some(alarm) = &self.alarms.on_unseen {
            alarm.store(true, SeqCst);
        }
    }

    pub(super) fn seen(&self) -> LiveUse {
        // The lock comes first, so that a use that has raised the alarm is in the count.
        let examples = self.examples.lock().clone();
        LiveUse {
            uses: self.uses.load(Relaxed),
            requests: self.requests.load(Relaxed),
            seconds: self.age().as_secs_f64(),
            examples,
            ..LiveUse::default()
        }
    }
}
