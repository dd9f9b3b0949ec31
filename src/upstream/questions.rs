//! Puts a budget's questions to the server.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Connection, Fault, Info, ReplicaWatch};
use crate::control::{Finding, Heap, MemoryFigures, Question, ReplicaLag};

/// The server's default soft limit on a replica's buffer, for where CONFIG is forbidden.
const DEFAULT_BUFFER: u64 = 64 << 20;

/// `patience` is how long a replica that makes no progress is waited for.
pub(super) async fn ask(
    connection: &mut dyn Connection,
    question: Question,
    replicas: &Mutex<ReplicaWatch>,
    patience: Duration,
) -> Result<Finding, Fault> {
    Ok(match question {
        Question::Memory => Finding::Memory(connection.info(&["memory"]).await?.memory_figures()),
        Question::Heap => {
            let stats = connection.call_if_allowed::<String>(&["MEMORY", "MALLOC-STATS"]).await?;
            Finding::Heap(stats.as_deref().and_then(parse_heap))
        }
        Question::Replicas => {
            let info = connection.info(&["replication"]).await?;
            let mut limits: Option<(String, String)> = None;
            if info.replicas().next().is_some() {
                let words = ["CONFIG", "GET", "client-output-buffer-limit"];
                limits = connection.call_if_allowed(&words).await?;
            }
            let (_, limits) = limits.unwrap_or_default();
            let awaited = awaited(&info, &mut replicas.lock(), patience, Instant::now());
            Finding::Replicas { buffer_bytes: replica_buffer(&limits), awaited }
        }
    })
}

fn awaited(
    info: &Info,
    replicas: &mut ReplicaWatch,
    patience: Duration,
    now: Instant,
) -> Vec<ReplicaLag> {
    let head: u64 = info.number("master_repl_offset").unwrap_or(0);
    let links = replicas.observe(info, patience, now).awaited.into_iter();
    links
        .map(|link| ReplicaLag {
            bytes: link.is_online.then(|| head.saturating_sub(link.offset)),
            hold: link.hold(head),
        })
        .collect()
}

/// The lower of the hard and soft limits for replicas, and never more than the default.
fn replica_buffer(limits: &str) -> u64 {
    let words = limits.split_whitespace().skip_while(|word| !matches!(*word, "slave" | "replica"));
    let set = words.skip(1).take(2).filter_map(|word| word.parse().ok()).filter(|limit| *limit > 0);
    set.fold(DEFAULT_BUFFER, u64::min)
}

/// From the text of MEMORY MALLOC-STATS.
fn parse_heap(stats: &str) -> Option<Heap> {
    let totals = stats.lines().find(|line| line.starts_with("Allocated: "))?;
    let size = |name: &str| {
        let (_, rest) = totals.split_once(&format!(" {name}: "))?;
        rest.split([' ', ',']).next()?.parse().ok()
    };
    Some(Heap {
        active: size("active")?,
        resident: size("resident")?,
        metadata: size("metadata")?,
        // jemalloc makes four arenas for each core that it may use, but only one for a single core.
        has_one_core: stats.lines().any(|line| line.trim() == "opt.narenas: 1"),
    })
}

impl Info {
    /// By `INFO memory`, on a server that tells how many objects wait to be freed.
    pub fn memory_figures(&self) -> Option<MemoryFigures> {
        Some(MemoryFigures {
            lazy_pending: self.number("lazyfree_pending_objects")?,
            lazy_freed: self.number("lazyfreed_objects")?,
            active: self.number("allocator_active").unwrap_or(0),
            resident: self.number("allocator_resident").unwrap_or(0),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    #[test]
    fn a_replicas_buffer_is_its_lower_limit() {
        assert_eq!(replica_buffer("normal 0 0 0 slave 4000 2000 60 pubsub 10 10 60"), 2000);
        assert_eq!(replica_buffer("normal 0 0 0 slave 0 0 0"), DEFAULT_BUFFER);
    }

    #[test]
    fn a_replica_that_never_moves_is_waited_for_only_so_long() {
        for (state, patience) in [("online", PATIENCE), ("send_bulk", PATIENCE * 12)] {
            let info =
                format!("master_repl_offset:5000\nslave0:ip=h,port=1,state={state},offset=0");
            let (mut replicas, start) = (ReplicaWatch::default(), Instant::now());
            for (waited, count) in [(Duration::ZERO, 1), (patience / 2, 1), (patience, 0)] {
                let awaited =
                    awaited(&info.clone().into(), &mut replicas, PATIENCE, start + waited);
                assert_eq!(awaited.len(), count, "{state} after {waited:?}");
            }
        }
    }

    #[test]
    fn reads_the_totals_of_jemalloc_and_nothing_else() {
        let totals = "Allocated: 1, active: 20, metadata: 3 (n_thp 0), resident: 50, x: 6";
        for (arenas, has_one_core) in [(1, true), (16, false)] {
            let heap = parse_heap(&format!("  opt.narenas: {arenas}\nArenas: 2\n{totals}"));
            assert_eq!(heap, Some(Heap { active: 20, resident: 50, metadata: 3, has_one_core }));
        }
        assert_eq!(parse_heap("Stats not supported for the current allocator"), None);
    }
}
