//! How a server's SCAN cursors map to positions that only rise during a scan.

use serde::{Deserialize, Serialize};

use crate::upstream::{BlockingConnection, Fault, Info};

const SLOT_BITS: u32 = 14;
const SLOT_MASK: u64 = (1 << SLOT_BITS) - 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    /// One hash table, walked in the order of its reversed bucket numbers.
    Hashed,
    /// One such table for each cluster slot, with the slot in the cursor's low bits.
    BySlot,
}

impl Layout {
    pub(super) fn position(self, cursor: u64) -> u64 {
        match self {
            Self::Hashed => cursor.reverse_bits(),
            Self::BySlot => cursor << (64 - SLOT_BITS) | (cursor & !SLOT_MASK).reverse_bits(),
        }
    }

    pub(super) fn cursor(self, position: u64) -> u64 {
        match self {
            Self::Hashed => position.reverse_bits(),
            Self::BySlot => position >> (64 - SLOT_BITS) | position.reverse_bits() & !SLOT_MASK,
        }
    }

    /// The layout is no contract, and a wrong guess would skip keys in silence. So the server must
    /// both be one that is known to have it, and behave accordingly.
    pub fn detect(
        connection: &mut BlockingConnection,
        server: &Info,
        size: u64,
    ) -> Result<Option<Self>, Fault> {
        let Some(layout) = Self::claimed(server) else { return Ok(None) };
        // Too few keys to tell by, and too few to gain from ranges.
        if size < 1000 {
            return Ok(None);
        }
        let mut continued = 0;
        for eighth in 0..8u64 {
            let start = eighth << 61;
            let words = ["SCAN", &layout.cursor(start).to_string(), "MATCH", "", "COUNT", "1"];
            let page: Option<(String, redis::Value)> = connection.call_if_allowed(&words)?;
            match page.and_then(|(cursor, _)| cursor.parse::<u64>().ok()) {
                Some(0) => {}
                Some(cursor) if layout.position(cursor) > start => continued += 1,
                _ => return Ok(None),
            }
        }
        // A cluster node has no keys past its last slot.
        let expected = if layout == Self::Hashed { 8 } else { 1 };
        Ok((continued >= expected).then_some(layout))
    }

    fn claimed(server: &Info) -> Option<Self> {
        let is_impostor = ["dragonfly_version", "kvrocks_version", "garnet_version"]
            .iter()
            .any(|field| server.text(field).is_some());
        if is_impostor || server.text("multiplexing_api").is_none() {
            return None;
        }
        if server.mode() != Some("cluster") {
            return Some(Self::Hashed);
        }
        let version = |field| {
            let mut numbers =
                server.text(field)?.split('.').map(|number| number.parse::<u32>().ok());
            Some((numbers.next()??, numbers.next()??))
        };
        let by_slot =
            version("valkey_version") >= Some((8, 0)) || version("redis_version")? >= (7, 4);
        Some(if by_slot { Self::BySlot } else { Self::Hashed })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn cursors_and_positions_map_one_to_one(cursor in any::<u64>()) {
            for layout in [Layout::Hashed, Layout::BySlot] {
                prop_assert_eq!(layout.cursor(layout.position(cursor)), cursor);
            }
        }
    }

    #[test]
    fn slots_ascend_and_buckets_go_in_reversed_order_within_one() {
        let cursors = [5, 2 << 14 | 5, 1 << 14 | 5, 3 << 14 | 5, 6];
        assert!(cursors.map(|cursor| Layout::BySlot.position(cursor)).is_sorted());
    }

    #[test]
    fn only_known_servers_claim_a_layout() {
        let claimed =
            |text: &str| Layout::claimed(&format!("multiplexing_api:epoll\n{text}").into());
        assert_eq!(claimed("redis_mode:cluster\nredis_version:7.0.15"), Some(Layout::Hashed));
        assert_eq!(claimed("server_mode:cluster\nvalkey_version:9.1.0"), Some(Layout::BySlot));
        assert_eq!(claimed("redis_version:7.2.0\ndragonfly_version:df-v1"), None);
    }
}
