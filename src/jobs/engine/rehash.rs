//! Finds a table that is being rehashed, and moves its buckets with lookups.

use std::collections::HashMap;
use std::time::Duration;

use redis::Value;

use crate::control::Sizer;
use crate::jobs::host::RehashHelp;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::paced::{LARGEST_BATCH, LARGEST_BATCH_BYTES, PacedConnection, Slice};
use crate::keys::Key;
use crate::upstream::{Connection, Fault, Info, pack};

/// As often as the server's own stalls come.
const ASK_EVERY: Duration = Duration::from_millis(100);
/// A smaller table is done within a few stalls.
const FEWEST_BUCKETS: u64 = 1 << 17;
/// A table's name in MEMORY STATS and in INFO, and the bytes that each entry adds to its overhead.
const TABLES: [(&str, &str, u64); 2] =
    [("overhead.hashtable.main", "keys", 40), ("overhead.hashtable.expires", "expires", 24)];

/// The buckets of a table of `db` that is being rehashed now.
pub(super) async fn under_way(
    connection: &mut dyn Connection,
    db: u32,
) -> Result<Option<u64>, Fault> {
    let mut packed = Vec::new();
    for words in [["INFO", "keyspace"], ["MEMORY", "STATS"]] {
        pack(&mut packed, words.map(str::as_bytes));
    }
    let replies = connection.exchange(&packed, 2).await?;
    let [Ok(keyspace), Ok(stats)] = &replies[..] else { return Ok(None) };
    let Some(buckets) = buckets_in_rehash(keyspace, stats, db) else { return Ok(None) };
    // While a child process saves, no bucket moves.
    Ok((!connection.info(&["persistence"]).await?.is_forked()).then_some(buckets))
}

/// A table has a power of two of buckets, and in a rehash there are two tables. Servers that count
/// their overhead in another way give no such sum, and need no help.
fn buckets_in_rehash(keyspace: &Value, stats: &Value, db: u32) -> Option<u64> {
    let keyspace = Info::from(redis::from_redis_value_ref::<String>(keyspace).ok()?);
    let sizes = keyspace.db(db)?;
    let stats: HashMap<String, Value> = redis::from_redis_value_ref(stats).ok()?;
    let overheads: HashMap<String, u64> =
        redis::from_redis_value_ref(stats.get(&format!("db.{db}"))?).ok()?;
    TABLES.into_iter().find_map(|(overhead, size, entry_bytes)| {
        let entries = sizes.number::<u64>(size)? * entry_bytes;
        let bytes = overheads.get(overhead)?.checked_sub(entries)?;
        Some(bytes / 8).filter(|buckets| bytes.count_ones() == 2 && *buckets > FEWEST_BUCKETS)
    })
}

/// Looks up one key again and again, until the rehash of `buckets` is over.
pub(super) async fn push_through(
    mut connection: PacedConnection,
    db: u32,
    buckets: u64,
    help: &mut dyn RehashHelp,
) -> Result<(), Interrupt> {
    // A key that exists is in a slot of this node, and does not count as a miss.
    let key = connection.unpaced.call_if_allowed::<Option<Key>>(&["RANDOMKEY"]).await?;
    if let Some(key) = key.flatten() {
        look_up(&mut connection, &key, db, buckets).await?;
    }
    if under_way(&mut *connection.unpaced, db).await?.is_some() {
        help.was_in_vain();
    }
    Ok(())
}

async fn look_up(
    connection: &mut PacedConnection,
    key: &[u8],
    db: u32,
    mut left: u64,
) -> Result<(), Interrupt> {
    let mut sizer = Sizer::up_to((LARGEST_BATCH_BYTES / key.len().max(1)).clamp(1, LARGEST_BATCH));
    let mut slice = Slice::default();
    let mut asked = connection.pace.clock.now();
    while left > 0 {
        let lookups = connection.fit(&sizer);
        slice.clear();
        slice.push([&b"EXISTS"[..]].into_iter().chain(std::iter::repeat_n(key, lookups)));
        if connection.read(&slice, lookups, &mut sizer).await?[0].is_err() {
            break;
        }
        left = left.saturating_sub(lookups as u64);
        if connection.pace.clock.now() - asked >= ASK_EVERY {
            if under_way(&mut *connection.unpaced, db).await?.is_none() {
                break;
            }
            asked = connection.pace.clock.now();
        }
    }
    Ok(())
}
