//! The selections that are being watched, and what has been seen of each.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use aho_corasick::AhoCorasick;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::KeyTable;
use crate::keys::{Matcher, Name, Verdict};
use crate::units::{count, roughly};
use crate::upstream::Endpoint;

const EXAMPLES: usize = 5;
/// Examples are taken from this many uses, after which a use costs one addition.
const EXAMPLE_USES: u64 = 1000;

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct LiveUse {
    /// Commands that named a selected key.
    pub uses: u64,
    /// All commands that were looked at, and for how long.
    pub requests: u64,
    pub seconds: f64,
    pub examples: Vec<Use>,
    /// Open connections whose commands are not looked at.
    pub unmeasured_connections: u64,
}

impl fmt::Display for LiveUse {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let times =
            if self.uses == 1 { "once".into() } else { format!("{} times", count(self.uses)) };
        write!(out, "clients used matching keys {times} in {}", roughly(self.seconds))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Use {
    pub key: Name,
    pub command: String,
    pub client: Endpoint,
}

#[derive(Debug)]
pub struct Watch {
    pub(super) table: Arc<KeyTable>,
    pub(super) db: u32,
    matcher: Matcher,
    /// Every selected key holds one of these.
    traces: Option<AhoCorasick>,
    /// Set on the first use, from the relay's thread, so that the job's next batch does not go.
    alarm: Option<Arc<AtomicBool>>,
    pub(super) requests: AtomicU64,
    uses: AtomicU64,
    examples: Mutex<Vec<Use>>,
    since: Instant,
}

impl Watch {
    pub fn new(
        table: Arc<KeyTable>,
        db: u32,
        matcher: Matcher,
        alarm: Option<Arc<AtomicBool>>,
    ) -> Self {
        let (requests, uses, examples) = Default::default();
        let traces = matcher.traces().and_then(|traces| AhoCorasick::new(traces).ok());
        Self { table, db, matcher, traces, alarm, requests, uses, examples, since: Instant::now() }
    }

    /// Whether a selected key could stand anywhere in `bytes`.
    pub(super) fn may_be_in(&self, bytes: &[u8]) -> bool {
        self.traces.as_ref().is_none_or(|traces| traces.is_match(bytes))
    }

    pub(super) fn selects(&self, key: &[u8]) -> bool {
        self.matcher.judge(key) == Verdict::Selected
    }

    pub(super) fn record(&self, key: &[u8], command: &str, client: &Endpoint) {
        if self.uses.fetch_add(1, Relaxed) >= EXAMPLE_USES {
            return;
        }
        let mut examples = self.examples.lock();
        let is_new = |other: &Use| other.command != command || other.client != *client;
        if examples.len() < EXAMPLES && examples.iter().all(is_new) {
            let key = Name::example(key);
            examples.push(Use { key, command: command.into(), client: client.clone() });
        }
        self.alarm.iter().for_each(|alarm| alarm.store(true, Relaxed));
    }
}

#[derive(Debug, Default)]
pub struct Watchlist {
    watches: Mutex<Vec<Arc<Watch>>>,
    /// Changes with `watches`, so that the relay need only read one number.
    generation: AtomicU64,
    pub unmeasured_connections: AtomicU64,
    /// With the number of commands that it was made from.
    table: Mutex<Option<(u64, Arc<KeyTable>)>>,
}

/// A watch that is on the list until this is dropped.
pub struct Posted {
    list: Arc<Watchlist>,
    watch: Arc<Watch>,
}

impl Watchlist {
    /// COMMAND stalls a server for milliseconds, so it is asked again only when `commands` differs.
    pub fn table<E>(
        &self,
        commands: u64,
        fetch: impl FnOnce() -> Result<KeyTable, E>,
    ) -> Result<Arc<KeyTable>, E> {
        let mut kept = self.table.lock();
        match &*kept {
            Some((known, table)) if *known == commands => Ok(table.clone()),
            _ => Ok(kept.insert((commands, Arc::new(fetch()?))).1.clone()),
        }
    }

    pub fn post(self: &Arc<Self>, watch: Watch) -> Posted {
        let watch = Arc::new(watch);
        self.watches.lock().push(watch.clone());
        self.generation.fetch_add(1, Relaxed);
        Posted { list: self.clone(), watch }
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    pub(super) fn watches(&self) -> Vec<Arc<Watch>> {
        self.watches.lock().clone()
    }
}

impl Posted {
    pub fn seen(&self) -> LiveUse {
        LiveUse {
            uses: self.watch.uses.load(Relaxed),
            requests: self.watch.requests.load(Relaxed),
            seconds: self.watch.since.elapsed().as_secs_f64(),
            examples: self.watch.examples.lock().clone(),
            unmeasured_connections: self.list.unmeasured_connections.load(Relaxed),
        }
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        self.list.watches.lock().retain(|watch| !Arc::ptr_eq(watch, &self.watch));
        self.list.generation.fetch_add(1, Relaxed);
    }
}
