//! What has happened to the ledger since the last checkpoint.
//!
//! Two files take turns, one for each generation. An entry is its length, a CRC-32 of the
//! generation and of its body, and the body. Numbers are little-endian.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use super::folder::Folder;
use super::ledger::{BatchId, Names, Settlement};
use crate::disk::{Appender, Opening};

const HEAD_BYTES: usize = 8;

/// The first entry that a checkpoint does not include.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct JournalMark {
    pub generation: u64,
    pub offset: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Entry {
    /// These keys are about to be changed.
    Begun(BatchId, Names),
    Settled {
        batch: BatchId,
        vanished: u64,
        settlements: Vec<Settlement>,
    },
    WrittenOff(Names),
}

pub(super) struct Journal {
    generation: u64,
    pub file: Arc<Appender>,
    buffer: Vec<u8>,
}

fn path(folder: &Folder, generation: u64) -> PathBuf {
    folder.journals()[(generation % 2) as usize].clone()
}

fn checksum(generation: u64, body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&generation.to_le_bytes());
    hasher.update(body);
    hasher.finalize()
}

impl Journal {
    /// Overwrites the generation before the last, whose entries fail this one's checksums.
    pub(super) fn begin(folder: &Folder, generation: u64) -> io::Result<Self> {
        let file = folder.disk.open(&path(folder, generation), Opening::ExistingOrNew)?;
        Ok(Self { generation, file: Appender::overwriting(file).into(), buffer: Vec::new() })
    }

    pub(super) fn mark(&self) -> JournalMark {
        JournalMark { generation: self.generation, offset: self.file.length() }
    }

    pub(super) fn append(&mut self, entry: &Entry) -> io::Result<()> {
        self.buffer.clear();
        self.buffer.resize(HEAD_BYTES, 0);
        entry.encode(&mut self.buffer);
        let (mut head, body) = self.buffer.split_at_mut(HEAD_BYTES);
        head.put_u32_le(body.len() as u32);
        head.put_u32_le(checksum(self.generation, body));
        self.file.append(&self.buffer).map(drop)
    }

    /// All entries from `mark` on. One that was not written whole ends its file.
    pub(super) fn read(folder: &Folder, mark: JournalMark) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for (generation, offset) in [(mark.generation, mark.offset), (mark.generation + 1, 0)] {
            let bytes = match folder.disk.read(&path(folder, generation)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                bytes => bytes?,
            };
            let mut rest = bytes.get(offset as usize..).unwrap_or_default();
            entries.extend(std::iter::from_fn(|| {
                let length = rest.try_get_u32_le().ok()?;
                let expected = rest.try_get_u32_le().ok()?;
                let body = rest.split_off(..length as usize)?;
                Entry::decode(body).filter(|_| checksum(generation, body) == expected)
            }));
        }
        Ok(entries)
    }
}

impl Entry {
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Begun(batch, names) => {
                out.put_u8(b'B');
                out.put_u64_le(*batch);
                out.put_slice(&names.packed);
            }
            Self::Settled { batch, vanished, settlements } => {
                out.put_u8(b'S');
                out.put_u64_le(*batch);
                out.put_u64_le(*vanished);
                out.extend(settlements.iter().map(|settlement| *settlement as u8));
            }
            Self::WrittenOff(names) => {
                out.put_u8(b'W');
                out.put_slice(&names.packed);
            }
        }
    }

    fn decode(mut body: &[u8]) -> Option<Self> {
        let settlement = |byte: &u8| {
            [Settlement::Changed, Settlement::Unchanged, Settlement::InDoubt]
                .into_iter()
                .find(|settlement| *settlement as u8 == *byte)
        };
        Some(match body.try_get_u8().ok()? {
            b'B' => Self::Begun(body.try_get_u64_le().ok()?, Names::unpack(body)),
            b'S' => Self::Settled {
                batch: body.try_get_u64_le().ok()?,
                vanished: body.try_get_u64_le().ok()?,
                settlements: body.iter().map(settlement).collect::<Option<_>>()?,
            },
            b'W' => Self::WrittenOff(Names::unpack(body)),
            _ => return None,
        })
    }
}
