//! Keeps writes from outrunning replicas, whose lag a primary's latency does not show.

use std::time::{Duration, Instant};

use super::{Hold, ReplicaLag};

/// A tenth of the time between a replica's acknowledgements.
const FRESH_FOR: Duration = Duration::from_millis(100);

/// Grants bytes of writes from one look to the next, so no burst can outrun the looks.
#[derive(Debug, Default)]
pub(super) struct ReplicaRoom {
    looked: Option<Instant>,
    bytes: u64,
    hold: Option<Hold>,
}

impl ReplicaRoom {
    pub(super) fn needs_a_look(&self, now: Instant) -> bool {
        let is_spent = self.bytes == 0 && self.hold.is_none();
        is_spent || self.looked.is_none_or(|looked| now - looked >= FRESH_FOR)
    }

    pub(super) fn observe(&mut self, buffer_bytes: u64, awaited: Vec<ReplicaLag>, now: Instant) {
        // The other half is for the application's own writes.
        let most_lag = buffer_bytes.div_ceil(2);
        *self = Self { looked: Some(now), bytes: most_lag, hold: None };
        for replica in awaited {
            match replica.bytes {
                Some(lag) if lag < most_lag => self.bytes = self.bytes.min(most_lag - lag),
                _ => self.hold = Some(replica.hold),
            }
        }
    }

    pub(super) fn hold(&self) -> Option<Hold> {
        self.hold.clone()
    }

    pub(super) fn spend(&mut self, bytes: u64) {
        self.bytes = self.bytes.saturating_sub(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_stop_at_half_of_the_buffer() {
        let (mut room, now) = (ReplicaRoom::default(), Instant::now());
        let hold = |bytes| Hold::ReplicaLag { replica: "h:1".into(), bytes };
        let behind = |bytes| vec![ReplicaLag { bytes: Some(bytes), hold: hold(bytes) }];
        room.observe(2000, behind(400), now);
        room.spend(599);
        assert!(!room.needs_a_look(now) && room.hold().is_none());
        room.spend(1);
        assert!(room.needs_a_look(now));
        room.observe(2000, behind(1000), now);
        assert_eq!(room.hold(), Some(hold(1000)));
    }
}
