//! How a server's SCAN cursors map to positions that only rise during a scan.

use serde::{Deserialize, Serialize};

use crate::jobs::host::PartSizes;
use crate::upstream::{Connection, Fault, Info};

const SLOT_BITS: u32 = 14;
const SLOT_MASK: u64 = (1 << SLOT_BITS) - 1;

/// No table has 2^40 buckets, so a cursor with higher bits holds something else, such as a shard.
const BUCKET_BITS: u32 = 40;
/// A server with fewer keys than this many parts' worth has too few to tell its layout by.
const FEWEST_PARTS: u64 = 4;

/// What is known of a server's SCAN.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CursorKind {
    Placed(Layout),
    /// It gives every key that is there throughout, but is not cut into ranges.
    Reliable,
    /// It may skip keys, as Kvrocks does when the last key of a page is deleted.
    Unknown,
}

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

    /// A SCAN that gives no keys, and ends at the next bucket that has some. The pattern needs a
    /// wildcard: without one, a cluster node looks only in the pattern's own slot.
    pub(super) fn probe(cursor: &str) -> [&str; 6] {
        ["SCAN", cursor, "MATCH", "?slacktide-probe", "COUNT", "1"]
    }

    /// The position of `cursor`, which came of a scan from position `from`, or 0 at the end. `None`
    /// if no server with this layout could have given it.
    pub(super) fn follow(self, from: u64, cursor: &str) -> Option<u64> {
        let cursor: u64 = cursor.parse().ok()?;
        let bits = if self == Self::Hashed { BUCKET_BITS } else { BUCKET_BITS + SLOT_BITS };
        let position = self.position(cursor);
        (cursor == 0 || (position > from && cursor >> bits == 0)).then_some(position)
    }

    fn claimed(server: &Info) -> Option<Self> {
        let is_impostor = ["dragonfly_version", "kvrocks_version", "garnet_version"]
            .iter()
            .any(|field| server.text(field).is_some());
        if is_impostor || server.text("multiplexing_api").is_none() {
            return None;
        }
        if !server.is_cluster_node() {
            return Some(Self::Hashed);
        }
        let by_slot = server.version("valkey_version") >= Some((8, 0))
            || server.version("redis_version")? >= (7, 4);
        Some(if by_slot { Self::BySlot } else { Self::Hashed })
    }
}

impl CursorKind {
    /// The layout is no contract, and a wrong guess would skip keys in silence. So the server must
    /// both be one that is known to have it, and behave accordingly. It holds `size` keys.
    pub async fn detect(
        connection: &mut dyn Connection,
        size: u64,
        sizes: PartSizes,
    ) -> Result<Self, Fault> {
        let server = connection.info(&["server", "cluster"]).await?;
        let Some(layout) = Layout::claimed(&server) else { return Ok(Self::Unknown) };
        if size < FEWEST_PARTS * sizes.keys {
            return Ok(Self::Reliable);
        }
        let mut continued = 0;
        let last_bucket = u64::from(u32::MAX) << 32;
        for start in (0..8).map(|eighth| eighth << 61).chain([last_bucket]) {
            let cursor = layout.cursor(start).to_string();
            let page: Option<(String, redis::Value)> =
                connection.call_if_allowed(&Layout::probe(&cursor)).await?;
            match page.and_then(|(cursor, _)| layout.follow(start, &cursor)) {
                Some(0) => {}
                Some(_) => continued += 1,
                None => return Ok(Self::Unknown),
            }
        }
        // A cluster node has no keys past its last slot.
        let expected = if layout == Layout::Hashed { 8 } else { 1 };
        Ok(if continued >= expected { Self::Placed(layout) } else { Self::Unknown })
    }

    pub fn layout(self) -> Option<Layout> {
        if let Self::Placed(layout) = self { Some(layout) } else { None }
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
    fn a_cursor_that_goes_backwards_or_names_a_shard_is_not_followed() {
        let from = Layout::Hashed.position(6);
        assert_eq!(Layout::Hashed.follow(from, "1"), Some(1 << 63));
        assert_eq!(Layout::Hashed.follow(from, "0"), Some(0));
        for cursor in ["6", "2", "281474976710657", "text"] {
            assert_eq!(Layout::Hashed.follow(from, cursor), None, "{cursor}");
        }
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
