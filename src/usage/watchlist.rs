//! Where jobs and relays meet. Neither knows of the other.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::connections::ProxyConnections;
use super::table::KeyTable;
use super::watch::Watch;

pub struct Watchlist {
    pub unmeasured_connections: AtomicU64,
    pub(super) proxy: Arc<dyn ProxyConnections>,
    watches: Mutex<Vec<Arc<Watch>>>,
    /// Changes with `watches`, so that the relay need only read one number.
    generation: AtomicU64,
    table: Mutex<Option<KeptTable>>,
}

#[derive(Clone)]
struct KeptTable {
    /// The server's COMMAND COUNT when the table was made.
    commands: u64,
    table: Arc<KeyTable>,
}

/// A watch that is on the list until this is dropped.
pub(super) struct Posted {
    pub list: Arc<Watchlist>,
    pub watch: Arc<Watch>,
}

impl Watchlist {
    pub fn new(proxy: Arc<dyn ProxyConnections>) -> Self {
        Self {
            unmeasured_connections: AtomicU64::new(0),
            proxy,
            watches: Mutex::default(),
            generation: AtomicU64::new(0),
            table: Mutex::default(),
        }
    }

    /// COMMAND stalls a server for milliseconds, so it is asked again only when `commands` differs.
    pub(super) fn table<E>(
        &self,
        commands: u64,
        fetch: impl FnOnce() -> Result<KeyTable, E>,
    ) -> Result<Arc<KeyTable>, E> {
        let kept = self.table.lock().clone();
        if let Some(kept) = kept.filter(|kept| kept.commands == commands) {
            return Ok(kept.table);
        }
        let table = Arc::new(fetch()?);
        *self.table.lock() = Some(KeptTable { commands, table: table.clone() });
        Ok(table)
    }

    pub(super) fn post(self: &Arc<Self>, watch: Watch) -> Posted {
        let watch = Arc::new(watch);
        self.watches.lock().push(watch.clone());
        self.generation.fetch_add(1, SeqCst);
        self.proxy.wake_blocked();
        Posted { list: self.clone(), watch }
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    pub(super) fn watches(&self) -> Vec<Arc<Watch>> {
        self.watches.lock().clone()
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        self.list.watches.lock().retain(|watch| !Arc::ptr_eq(watch, &self.watch));
        self.list.generation.fetch_add(1, SeqCst);
    }
}
