//! What is kept of one key.

use bytes::BufMut;
use crc::{CRC_64_REDIS, Crc, Table};

static CHECKSUM: Crc<u64, Table<16>> = Crc::<u64, Table<16>>::new(&CRC_64_REDIS);
/// Every server reads this RDB version, and none that we support writes it.
const PLAIN_VERSION: [u8; 2] = 6u16.to_le_bytes();
const STRING: u8 = 0;
/// A length from this on takes two bytes, the first of which carries this bit.
const TWO_BYTES: u8 = 0x40;

/// All that is needed to bring a key back.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Copy {
    pub dump: Vec<u8>,
    /// In Unix milliseconds.
    pub expires_at: Option<u64>,
}

impl Copy {
    pub const LONGEST_PLAIN: usize = (1 << 14) - 1;

    /// The DUMP payload of a string of at most `LONGEST_PLAIN` bytes. Making it here spares the server.
    pub fn dump_plain(value: &[u8]) -> Vec<u8> {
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

    /// The string, if the dump came from `dump_plain`.
    pub fn plain(&self) -> Option<&[u8]> {
        match self.dump.split_last_chunk::<8>()?.0.strip_suffix(&PLAIN_VERSION)? {
            [STRING, ..TWO_BYTES, value @ ..] | [STRING, TWO_BYTES..0x80, _, value @ ..] => {
                Some(value)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_string_of_any_length_is_read_back() {
        for length in [0, 1, 63, 64, 255, 256, Copy::LONGEST_PLAIN] {
            let value = vec![0x41; length];
            let copy = Copy { dump: Copy::dump_plain(&value), expires_at: None };
            assert_eq!(copy.plain(), Some(&value[..]));
        }
    }
}
