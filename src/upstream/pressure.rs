//! Load that latency does not show: replicas that fall behind, and the lazy-free queue.

use std::time::{Duration, Instant};

use super::{Info, ReplicaWatch};
use crate::control::Hold;

/// The server's default soft limit on a replica's buffer, for where CONFIG is forbidden.
const DEFAULT_BUFFER: u64 = 64 << 20;
/// Each of these objects has at least 64 allocations: some tenths of a second of freeing.
const MOST_LAZY_FREE: u64 = 10_000;
const FRESH_FOR: Duration = Duration::from_millis(100);

/// Grants bytes of writes from one look at INFO to the next, so no burst can outrun the looks.
#[derive(Debug, Default)]
pub(super) struct Pressure {
    replicas: ReplicaWatch,
    looked: Option<Instant>,
    room: u64,
    hold: Option<Hold>,
}

impl Pressure {
    pub(super) fn needs_a_look(&self, now: Instant) -> bool {
        let is_spent = self.room == 0 && self.hold.is_none();
        is_spent || self.looked.is_none_or(|looked| now - looked >= FRESH_FOR)
    }

    /// `buffer_limits` is the value of `client-output-buffer-limit`.
    pub(super) fn observe(
        &mut self,
        info: &Info,
        buffer_limits: &str,
        patience: Duration,
        now: Instant,
    ) {
        // The other half is for the application's own writes.
        let most_lag = replica_buffer(buffer_limits) / 2;
        let head: u64 = info.number("master_repl_offset").unwrap_or(0);
        self.looked = Some(now);
        self.room = most_lag;
        self.hold = None;
        for link in self.replicas.observe(info, patience, now).awaited {
            let bytes = head.saturating_sub(link.offset);
            if link.is_online {
                self.room = self.room.min(most_lag.saturating_sub(bytes));
            }
            if !link.is_online || bytes >= most_lag {
                self.hold = Some(link.hold(head));
            }
        }
        let objects = info.number("lazyfree_pending_objects").unwrap_or(0);
        if objects > MOST_LAZY_FREE {
            self.hold = Some(Hold::LazyFree { objects });
        }
    }

    pub(super) fn spend(&mut self, bytes: u64) -> Option<Hold> {
        if self.hold.is_none() {
            self.room = self.room.saturating_sub(bytes);
        }
        self.hold.clone()
    }
}

/// The lower of the hard and soft limits for replicas, and never more than the default.
fn replica_buffer(limits: &str) -> u64 {
    let words = limits.split_whitespace().skip_while(|word| !matches!(*word, "slave" | "replica"));
    let set = words.skip(1).take(2).filter_map(|word| word.parse().ok()).filter(|limit| *limit > 0);
    set.fold(DEFAULT_BUFFER, u64::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: &str = "normal 0 0 0 slave 4000 2000 60 pubsub 10 10 60";
    const PATIENCE: Duration = Duration::from_secs(60);

    fn replica(state: &str, offset: u64) -> Info {
        format!("master_repl_offset:5000\nslave0:ip=h,port=1,state={state},offset={offset},lag=0")
            .into()
    }

    #[test]
    fn writes_stop_at_half_of_the_buffer() {
        let (mut pressure, now) = (Pressure::default(), Instant::now());
        pressure.observe(&replica("online", 4600), LIMITS, PATIENCE, now);
        assert_eq!(pressure.spend(599), None);
        assert!(!pressure.needs_a_look(now));
        assert_eq!(pressure.spend(1), None);
        assert!(pressure.needs_a_look(now));
        pressure.observe(&replica("online", 4000), LIMITS, PATIENCE, now);
        assert_eq!(
            pressure.spend(1),
            Some(Hold::ReplicaLag { replica: "h:1".into(), bytes: 1000 })
        );
    }

    #[test]
    fn a_replica_that_never_moves_is_waited_for_only_so_long() {
        for (state, patience) in [("online", PATIENCE), ("send_bulk", PATIENCE * 12)] {
            let (mut pressure, start) = (Pressure::default(), Instant::now());
            for (waited, holds) in [(Duration::ZERO, true), (patience / 2, true), (patience, false)]
            {
                pressure.observe(&replica(state, 0), LIMITS, PATIENCE, start + waited);
                assert_eq!(pressure.spend(1).is_some(), holds, "{state} after {waited:?}");
            }
        }
    }
}
