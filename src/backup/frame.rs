//! The bytes of a backup: a header, then frames. docs/undo.md describes them.

use std::ops::Range;

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use super::dump::Dump;
use super::error::BackupError;

const MAGIC: &[u8; 10] = b"SLACKTIDE\n";
const VERSION: u16 = 2;
pub(super) const FIRST_FRAME: u64 = 28;
/// Length, kind and their checksum.
pub(super) const HEAD_BYTES: usize = 9;
/// The body's checksum, and the length again.
const TAIL_BYTES: usize = 8;
/// The synced length, with which each body of version 2 starts.
const SYNCED_BYTES: usize = 8;
const EXCEPTION_BYTES: usize = 13;
/// LZ4 cannot shrink anything by more.
const MOST_EXPANSION: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub db: u32,
    /// Ties the file to the job that writes it.
    pub mark: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Kind {
    /// Keys that are about to be deleted.
    Copies = b'C',
    /// What became of one batch of them.
    Outcome = b'O',
    Closed = b'Z',
    /// Version 1: keys that count as deleted, unless a later frame voids them.
    Records = b'R',
    Voids = b'V',
    End = b'E',
}

/// What became of a key after it was copied.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Fate {
    Deleted = b'd',
    Kept = b'k',
    /// Its delete may have been sent, and no reply is known.
    InDoubt = b'?',
}

/// Where a record is. Later records have greater places.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub frame: u64,
    pub index: u32,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Head {
    pub kind: Kind,
    body_bytes: u32,
}

pub(super) struct Frame {
    pub kind: Kind,
    pub range: Range<u64>,
    /// The file was on disk up to here when this frame was written.
    pub synced: u64,
    body: Vec<u8>,
}

/// The frames that it speaks for, and those of their records that were not deleted.
pub(super) struct Outcome {
    pub frames: Range<u64>,
    pub exceptions: Vec<(Place, Fate)>,
}

pub(super) struct Record<'a> {
    pub key: &'a [u8],
    payload: &'a [u8],
    expires_at: u64,
    memory: u32,
}

impl Header {
    pub(super) fn encode(self) -> Vec<u8> {
        self.encode_as(VERSION)
    }

    fn encode_as(self, version: u16) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.put_u16_le(version);
        bytes.put_u32_le(self.db);
        bytes.put_u64_le(self.mark);
        bytes.put_u32_le(crc32fast::hash(&bytes));
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, BackupError> {
        let mut rest = bytes.strip_prefix(MAGIC).ok_or(BackupError::Foreign)?;
        let version = rest.get_u16_le();
        if version > VERSION {
            return Err(BackupError::Version(version));
        }
        let header = Self { db: rest.get_u32_le(), mark: rest.get_u64_le() };
        if header.encode_as(version) == bytes {
            Ok(header)
        } else {
            Err(BackupError::DamagedHeader)
        }
    }

    /// With the mark in it, a frame of another backup that is stored as a value is not taken for
    /// one of this file when damage is skipped.
    fn head_checksum(self, kind: Kind, length_and_kind: &[u8]) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        if !kind.is_version_1() {
            hasher.update(&self.mark.to_le_bytes());
        }
        hasher.update(length_and_kind);
        hasher.finalize()
    }

    pub(super) fn put_frame(self, out: &mut Vec<u8>, kind: Kind, synced: u64, content: &[u8]) {
        let body_bytes = (SYNCED_BYTES + content.len()) as u32;
        let head = out.len();
        out.put_u32_le(body_bytes);
        out.put_u8(kind as u8);
        out.put_u32_le(self.head_checksum(kind, &out[head..]));
        let body = out.len();
        out.put_u64_le(synced);
        out.put_slice(content);
        out.put_u32_le(crc32fast::hash(&out[body..]));
        out.put_u32_le(body_bytes);
    }

    pub(super) fn decode_head(self, head: &[u8]) -> Option<Head> {
        let mut rest = head;
        let body_bytes = rest.get_u32_le();
        let kind = Kind::of(rest.get_u8())?;
        (rest.get_u32_le() == self.head_checksum(kind, &head[..5]))
            .then_some(Head { kind, body_bytes })
    }
}

impl Kind {
    fn of(byte: u8) -> Option<Self> {
        [Self::Copies, Self::Outcome, Self::Closed, Self::Records, Self::Voids, Self::End]
            .into_iter()
            .find(|kind| *kind as u8 == byte)
    }

    pub(super) fn is_version_1(self) -> bool {
        matches!(self, Self::Records | Self::Voids | Self::End)
    }
}

/// The size of a frame of version 2.
pub(super) const fn frame_bytes(content: usize) -> u64 {
    (HEAD_BYTES + SYNCED_BYTES + content + TAIL_BYTES) as u64
}

/// The most that the outcome of so many records can take.
pub(super) fn largest_outcome(records: usize) -> u64 {
    frame_bytes(2 * size_of::<u64>() + records * EXCEPTION_BYTES)
}

impl Head {
    /// The bytes of the frame that starts at `offset`.
    pub(super) fn range(self, offset: u64) -> Range<u64> {
        offset..offset + (HEAD_BYTES + TAIL_BYTES) as u64 + u64::from(self.body_bytes)
    }

    /// `None` if the frame's bytes after its head are not as they were written.
    pub(super) fn frame(self, offset: u64, mut body: Vec<u8>) -> Option<Frame> {
        let tail = body.split_off(self.body_bytes as usize);
        let mut tail = &tail[..];
        if tail.get_u32_le() != crc32fast::hash(&body) || tail.get_u32_le() != self.body_bytes {
            return None;
        }
        // Version 1 synced each write before the next.
        let synced =
            if self.kind.is_version_1() { offset } else { (&body[..]).try_get_u64_le().ok()? };
        Some(Frame { kind: self.kind, range: self.range(offset), synced, body })
    }
}

impl Frame {
    fn content(&self) -> &[u8] {
        if self.kind.is_version_1() { &self.body } else { &self.body[SYNCED_BYTES..] }
    }

    /// What its records take in memory.
    pub(super) fn plain_bytes(&self) -> u64 {
        let has_records = matches!(self.kind, Kind::Copies | Kind::Records);
        let size = lz4_flex::block::uncompressed_size(self.content()).ok().filter(|_| has_records);
        size.map_or(0, |(size, _)| size as u64)
    }

    /// The frame's records, which borrow from `plain`. `None` if they cannot be read.
    pub(super) fn records<'a>(&self, plain: &'a mut Vec<u8>) -> Option<Vec<Record<'a>>> {
        if !matches!(self.kind, Kind::Copies | Kind::Records) {
            return Some(Vec::new());
        }
        let (size, compressed) = lz4_flex::block::uncompressed_size(self.content()).ok()?;
        if size > self.body.len() * MOST_EXPANSION {
            return None;
        }
        *plain = lz4_flex::block::decompress(compressed, size).ok()?;
        let mut rest = &plain[..];
        let mut records = Vec::new();
        while !rest.is_empty() {
            let expires_at = rest.try_get_u64_le().ok()?;
            let memory = if self.kind == Kind::Copies { rest.try_get_u32_le().ok()? } else { 0 };
            let key = take_bytes(&mut rest)?;
            let payload = take_bytes(&mut rest)?;
            records.push(Record { key, payload, expires_at, memory });
        }
        Some(records)
    }

    pub(super) fn outcome(&self) -> Option<Outcome> {
        let mut rest = self.content();
        let start = rest.try_get_u64_le().ok()?;
        let end = rest.try_get_u64_le().ok()?;
        let exception = |bytes: &[u8; EXCEPTION_BYTES]| {
            let mut bytes = &bytes[..];
            let place = Place { frame: bytes.get_u64_le(), index: bytes.get_u32_le() };
            (place, if bytes.get_u8() == Fate::Kept as u8 { Fate::Kept } else { Fate::InDoubt })
        };
        let exceptions = rest.as_chunks().0.iter().map(exception).collect();
        (start <= end).then_some(Outcome { frames: start..end, exceptions })
    }

    pub(super) fn voids(&self) -> impl Iterator<Item = Place> {
        let place =
            |mut bytes: &[u8]| Place { frame: bytes.get_u64_le(), index: bytes.get_u32_le() };
        self.body.as_chunks::<12>().0.iter().map(move |bytes| place(bytes))
    }
}

fn take_bytes<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = rest.try_get_u32_le().ok()? as usize;
    rest.split_off(..length)
}

impl Record<'_> {
    pub(super) fn dump(&self) -> Dump {
        Dump {
            payload: self.payload.to_vec(),
            expires_at: Some(self.expires_at).filter(|at| *at != 0),
            memory: Some(u64::from(self.memory)).filter(|memory| *memory != 0),
        }
    }
}

pub(super) fn put_record(out: &mut Vec<u8>, key: &[u8], dump: &Dump) {
    out.put_u64_le(dump.expires_at.unwrap_or(0));
    out.put_u32_le(dump.memory.and_then(|memory| memory.try_into().ok()).unwrap_or(0));
    for bytes in [key, &dump.payload] {
        out.put_u32_le(bytes.len() as u32);
        out.put_slice(bytes);
    }
}

pub(super) fn encode_outcome(
    frames: &Range<u64>,
    fates: impl Iterator<Item = (Place, Fate)>,
) -> Vec<u8> {
    let mut content = Vec::new();
    content.put_u64_le(frames.start);
    content.put_u64_le(frames.end);
    for (place, fate) in fates.filter(|(_, fate)| *fate != Fate::Deleted) {
        content.put_u64_le(place.frame);
        content.put_u32_le(place.index);
        content.put_u8(fate as u8);
    }
    content
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn well_framed_nonsense_is_an_error_and_no_panic() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..20_000 {
            let noise: Vec<u8> = (0..random.usize(..60))
                .map(|_| *random.choice(&[0, 0, 0, 1, 2, 255]).unwrap())
                .collect();
            for body in [lz4_flex::block::compress_prepend_size(&noise), noise] {
                let frame = Frame { kind: Kind::Records, range: 0..0, synced: 0, body };
                assert!(frame.records(&mut Vec::new()).is_none_or(|records| records.len() < 1000));
                assert!(frame.outcome().is_none_or(|outcome| outcome.exceptions.len() < 6));
            }
        }
    }
}
