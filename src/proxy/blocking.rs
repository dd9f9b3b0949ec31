//! Learns from the server which commands block, so that a wait for an event is not taken for latency.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use redis::{FromRedisValue, Value};

use crate::resp::{BlockingCommands, is_known_to_block};
use crate::upstream::{BlockingConnection, Fault};

#[derive(Debug, Default)]
pub(super) struct LearnedCommands {
    /// The server's COMMAND COUNT for `blocking`, so that a relay need only read one number.
    count: AtomicU64,
    blocking: Mutex<BlockingCommands>,
}

impl LearnedCommands {
    #[inline]
    pub(super) fn version(&self) -> u64 {
        self.count.load(SeqCst)
    }

    pub(super) fn blocking(&self) -> BlockingCommands {
        self.blocking.lock().clone()
    }

    /// COMMAND stalls a server for milliseconds, so it is sent only when the count has changed.
    /// Gives whether the server tells its commands.
    pub(super) fn refresh(&self, connection: &mut BlockingConnection) -> Result<bool, Fault> {
        let Some(count) = connection.call_if_allowed(&["COMMAND", "COUNT"])? else {
            return Ok(false);
        };
        if count != self.version() {
            let entries = connection.call_if_allowed::<Vec<Value>>(&["COMMAND"])?;
            let Some(entries) = entries else { return Ok(false) };
            *self.blocking.lock() = entries.iter().filter_map(new_blocking_name).collect();
            self.count.store(count, SeqCst);
        }
        Ok(true)
    }
}

/// An entry is [name, arity, flags, more].
fn new_blocking_name(entry: &Value) -> Option<Box<[u8]>> {
    let [name, _, flags, ..] = entry.as_sequence()? else { return None };
    let name = String::from_redis_value_ref(name).ok()?.to_ascii_lowercase().into_bytes();
    let flags = Vec::<String>::from_redis_value_ref(flags).ok()?;
    (flags.iter().any(|flag| flag == "blocking") && !is_known_to_block(&name)).then(|| name.into())
}
