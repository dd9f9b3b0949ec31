//! What is kept of one key.

use bytes::BufMut;
use crc::{CRC_64_REDIS, Crc, Table};

use crate::keys::KeyType;

static CHECKSUM: Crc<u64, Table<16>> = Crc::<u64, Table<16>>::new(&CRC_64_REDIS);
/// Every server reads this RDB version, and none that we support writes it.
const PLAIN_VERSION: [u8; 2] = 6u16.to_le_bytes();
const STRING: u8 = 0;
/// A length from this on takes two bytes, the first of which carries this bit.
const TWO_BYTES: u8 = 0x40;

/// What a key takes in the server beside its name and value: its entries in two tables, and headers.
const KEY_OVERHEAD: u64 = 100;
/// LZF shrinks a value by at most 88 times, and a small element takes less than that many times
/// its bytes in a hash table.
const MOST_EXPANSION: u64 = 100;

/// A server with other settings may unpack a listpack or an intset. An element of two bytes then takes
/// up to about a hundred.
const MOST_UNPACKING: u64 = 50;

/// All that is needed to bring a key back.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dump {
    /// As DUMP gives it and RESTORE takes it.
    pub payload: Vec<u8>,
    /// In Unix milliseconds.
    pub expires_at: Option<u64>,
    /// By MEMORY USAGE, where that was asked.
    pub memory: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Of(KeyType),
    HashWithFieldTtls,
    Module,
    /// From a server that is newer than this table.
    Unknown,
}

impl Dump {
    pub const LONGEST_PLAIN: usize = (1 << 14) - 1;

    /// The DUMP payload of a string of at most `LONGEST_PLAIN` bytes. Making it here spares the server.
    pub fn plain_payload(value: &[u8]) -> Vec<u8> {
        assert!(value.len() <= Self::LONGEST_PLAIN);
        let mut dump = Vec::with_capacity(value.len() + 13);
        dump.put_u8(STRING);
        if value.len() >= usize::from(TWO_BYTES) {
            dump.put_u8(TWO_BYTES | (value.len() >> 8) as u8);
        }
        dump.put_u8(value.len() as u8);
        dump.put_slice(value);
        dump.put_slice(&PLAIN_VERSION);
        dump.put_u64_le(CHECKSUM.checksum(&dump));
        dump
    }

    /// The string, if the dump came from `plain_payload`.
    pub fn plain(&self) -> Option<&[u8]> {
        match self.payload.split_last_chunk::<8>()?.0.strip_suffix(&PLAIN_VERSION)? {
            [STRING, ..TWO_BYTES, value @ ..] | [STRING, TWO_BYTES..0x80, _, value @ ..] => {
                Some(value)
            }
            _ => None,
        }
    }

    /// No less than the memory that a server takes for it under `key`.
    pub fn most_memory(&self, key: &[u8]) -> u64 {
        // The allocator rounds sizes up by a quarter at most.
        let value = match (self.memory, self.plain()) {
            (Some(memory), _) if self.is_packed() => memory * MOST_UNPACKING,
            (Some(memory), _) => memory * 5 / 4,
            (None, Some(value)) => value.len() as u64 * 5 / 4,
            (None, None) => self.payload.len() as u64 * MOST_EXPANSION,
        };
        KEY_OVERHEAD + key.len() as u64 * 5 / 4 + value
    }

    /// A hash, set or sorted set that was one packed block of memory.
    fn is_packed(&self) -> bool {
        matches!(self.payload.first(), Some(9 | 11..=13 | 16 | 17 | 20 | 23 | 25))
    }

    /// By the RDB number of its type and encoding, with which a payload starts.
    pub fn encoding(&self) -> Encoding {
        Encoding::Of(match self.payload.first() {
            Some(0) => KeyType::String,
            Some(1 | 10 | 14 | 18) => KeyType::List,
            Some(2 | 11 | 20) => KeyType::Set,
            Some(3 | 5 | 12 | 17) => KeyType::Zset,
            Some(4 | 9 | 13 | 16) => KeyType::Hash,
            Some(15 | 19 | 21 | 26 | 27) => KeyType::Stream,
            Some(22..=25) => return Encoding::HashWithFieldTtls,
            Some(6 | 7) => return Encoding::Module,
            _ => return Encoding::Unknown,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_string_of_any_length_is_read_back() {
        for length in [0, 1, 63, 64, 255, 256, Dump::LONGEST_PLAIN] {
            let value = vec![0x41; length];
            let copy =
                Dump { payload: Dump::plain_payload(&value), expires_at: None, memory: None };
            assert_eq!(copy.plain(), Some(&value[..]));
        }
    }
}
