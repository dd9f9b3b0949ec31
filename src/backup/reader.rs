//! Checks a backup from end to end, and then reads it a frame at a time.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::frame::{self, END, HEAD_BYTES, HEADER_BYTES, RECORDS, TAIL_BYTES, VOIDS};
use super::{BackupError, Copy, Header, Place};
use crate::keys::Key;

const FIRST_FRAME: u64 = HEADER_BYTES as u64;
const FRAMING: u64 = (HEAD_BYTES + TAIL_BYTES) as u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    OldestFirst,
    NewestFirst,
}

/// What a whole pass over a file has shown.
#[derive(Debug)]
pub struct Contents {
    pub header: Header,
    /// Up to the end of the last whole frame.
    pub length: u64,
    pub records: u64,
    /// Its writer did not close it, or its end is lost.
    pub is_cut_off: bool,
    voids: BTreeSet<Place>,
}

pub struct Reader {
    file: File,
    length: u64,
    buffer: Vec<u8>,
}

impl Contents {
    pub fn check(path: &Path) -> Result<Self, BackupError> {
        let mut reader = Reader::open(path)?;
        let header = reader.header()?;
        let mut contents = Self {
            header,
            length: FIRST_FRAME,
            records: 0,
            is_cut_off: true,
            voids: BTreeSet::new(),
        };
        while let Some((kind, body)) = reader.frame(contents.length)? {
            let damaged = BackupError::Damaged(contents.length);
            match kind {
                RECORDS => {
                    contents.records += frame::decode_records(body).ok_or(damaged)?.len() as u64
                }
                VOIDS => contents.voids.extend(frame::decode_voids(body)),
                END => {}
                _ => return Err(damaged),
            }
            contents.length += body.len() as u64 + FRAMING;
            contents.is_cut_off = kind != END;
        }
        contents.is_cut_off |= contents.length < reader.length;
        contents.records = contents.records.saturating_sub(contents.voids.len() as u64);
        Ok(contents)
    }

    pub fn start(&self, direction: Direction) -> u64 {
        if direction == Direction::OldestFirst { FIRST_FRAME } else { self.length }
    }
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self, BackupError> {
        let file = File::open(path)?;
        Ok(Self { length: file.metadata()?.len(), file, buffer: Vec::new() })
    }

    fn header(&self) -> Result<Header, BackupError> {
        let mut bytes = [0; HEADER_BYTES];
        if self.length < FIRST_FRAME {
            return Err(BackupError::Foreign);
        }
        self.file.read_exact_at(&mut bytes, 0)?;
        Header::decode(&bytes)
    }

    /// `None` where the file ends before the frame does.
    fn frame(&mut self, offset: u64) -> Result<Option<(u8, &[u8])>, BackupError> {
        let mut head = [0; HEAD_BYTES];
        if offset + HEAD_BYTES as u64 > self.length {
            return Ok(None);
        }
        self.file.read_exact_at(&mut head, offset)?;
        let (length, kind) = frame::decode_head(&head).ok_or(BackupError::Damaged(offset))?;
        if offset + FRAMING + u64::from(length) > self.length {
            return Ok(None);
        }
        self.buffer.resize(length as usize + TAIL_BYTES, 0);
        self.file.read_exact_at(&mut self.buffer, offset + HEAD_BYTES as u64)?;
        Ok(Some((kind, frame::checked_body(&self.buffer).ok_or(BackupError::Damaged(offset))?)))
    }

    /// Moves `offset` over one frame, and gives its records that stand. `None` at the end.
    pub fn step(
        &mut self,
        contents: &Contents,
        offset: &mut u64,
        direction: Direction,
    ) -> Result<Option<Vec<(Key, Copy)>>, BackupError> {
        let start = match direction {
            Direction::OldestFirst if *offset < contents.length => *offset,
            Direction::NewestFirst if *offset > FIRST_FRAME => {
                let mut length = [0; 4];
                self.file.read_exact_at(&mut length, *offset - 4)?;
                offset.saturating_sub(FRAMING + u64::from(u32::from_le_bytes(length)))
            }
            _ => return Ok(None),
        };
        let (kind, body) = self.frame(start)?.ok_or(BackupError::Damaged(start))?;
        *offset = if direction == Direction::OldestFirst {
            start + FRAMING + body.len() as u64
        } else {
            start
        };
        let records = if kind == RECORDS {
            frame::decode_records(body).ok_or(BackupError::Damaged(start))?
        } else {
            Vec::new()
        };
        let standing =
            (0..).zip(records).filter(|(index, _)| !contents.voids.contains(&(start, *index)));
        let mut records: Vec<_> = standing.map(|(_, record)| record).collect();
        if direction == Direction::NewestFirst {
            records.reverse();
        }
        Ok(Some(records))
    }
}
