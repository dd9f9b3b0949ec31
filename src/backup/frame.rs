//! The bytes of a backup: a header, then frames that can be walked from either end.

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use super::{BackupError, Copy};
use crate::keys::Key;

const MAGIC: &[u8; 10] = b"SLACKTIDE\n";
pub(super) const VERSION: u16 = 1;
pub(super) const HEADER_BYTES: usize = 28;
/// Length, kind and their checksum.
pub(super) const HEAD_BYTES: usize = 9;
/// The body's checksum, and the length again.
pub(super) const TAIL_BYTES: usize = 8;
/// LZ4 cannot shrink anything by more.
const MOST_EXPANSION: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub db: u32,
    /// Ties the file to the job that writes it.
    pub mark: u64,
}

/// A record's frame, by its offset, and its index in that frame.
pub type Place = (u64, u32);

pub(super) const RECORDS: u8 = b'R';
pub(super) const VOIDS: u8 = b'V';
pub(super) const END: u8 = b'E';

impl Header {
    pub(super) fn encode(self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.put_u16_le(VERSION);
        bytes.put_u32_le(self.db);
        bytes.put_u64_le(self.mark);
        bytes.put_u32_le(crc32fast::hash(&bytes));
        bytes
    }

    pub(super) fn decode(bytes: &[u8; HEADER_BYTES]) -> Result<Self, BackupError> {
        let mut rest = bytes.strip_prefix(MAGIC).ok_or(BackupError::Foreign)?;
        let version = rest.get_u16_le();
        if version != VERSION {
            return Err(BackupError::Version(version));
        }
        let header = Self { db: rest.get_u32_le(), mark: rest.get_u64_le() };
        if header.encode() == bytes { Ok(header) } else { Err(BackupError::Damaged(0)) }
    }
}

pub(super) fn put_frame(out: &mut Vec<u8>, kind: u8, body: &[u8]) {
    let start = out.len();
    out.put_u32_le(body.len() as u32);
    out.put_u8(kind);
    out.put_u32_le(crc32fast::hash(&out[start..]));
    out.put_slice(body);
    out.put_u32_le(crc32fast::hash(body));
    out.put_u32_le(body.len() as u32);
}

/// The body's length and the kind. With a checksum of its own, a damaged length is not taken for a cut.
pub(super) fn decode_head(head: &[u8; HEAD_BYTES]) -> Option<(u32, u8)> {
    let mut rest = &head[..];
    let (length, kind) = (rest.get_u32_le(), rest.get_u8());
    (rest.get_u32_le() == crc32fast::hash(&head[..5])).then_some((length, kind))
}

pub(super) fn checked_body(body_and_tail: &[u8]) -> Option<&[u8]> {
    let (body, mut tail) = body_and_tail.split_at(body_and_tail.len() - TAIL_BYTES);
    (tail.get_u32_le() == crc32fast::hash(body) && tail.get_u32_le() as usize == body.len())
        .then_some(body)
}

pub(super) fn put_record(out: &mut Vec<u8>, key: &[u8], copy: &Copy) {
    out.put_u64_le(copy.expires_at.unwrap_or(0));
    for bytes in [key, &copy.dump] {
        out.put_u32_le(bytes.len() as u32);
        out.put_slice(bytes);
    }
}

pub(super) fn decode_records(body: &[u8]) -> Option<Vec<(Key, Copy)>> {
    let (size, compressed) = lz4_flex::block::uncompressed_size(body).ok()?;
    let plain = lz4_flex::block::decompress(
        compressed,
        Some(size).filter(|size| *size <= body.len() * MOST_EXPANSION)?,
    )
    .ok()?;
    let (mut rest, mut records) = (&plain[..], Vec::new());
    while !rest.is_empty() {
        let expires_at = Some(rest.try_get_u64_le().ok()?).filter(|at| *at != 0);
        let mut bytes = || {
            let length = rest.try_get_u32_le().ok()? as usize;
            rest.split_off(..length).map(<[u8]>::to_vec)
        };
        records.push((bytes()?, Copy { dump: bytes()?, expires_at }));
    }
    Some(records)
}

pub(super) fn encode_voids(places: &[Place]) -> Vec<u8> {
    places
        .iter()
        .flat_map(|(offset, index)| offset.to_le_bytes().into_iter().chain(index.to_le_bytes()))
        .collect()
}

pub(super) fn decode_voids(body: &[u8]) -> impl Iterator<Item = Place> {
    body.chunks_exact(12).map(|mut place| (place.get_u64_le(), place.get_u32_le()))
}
