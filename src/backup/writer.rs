//! Appends to a backup. What `append` has returned from is on disk.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use parking_lot::Mutex;

use super::frame::{self, END, RECORDS, VOIDS};
use super::{BackupError, Contents, Copy, Header, Place};
use crate::files;
use crate::keys::Key;

/// A cut costs the records of one frame, and smaller frames compress worse.
const FRAME_BYTES: usize = 4 << 10;

#[derive(Debug)]
pub struct Writer {
    file: File,
    /// `None` after a failed write or sync, when nothing later could be relied on.
    length: Mutex<Option<u64>>,
}

impl Writer {
    /// Makes an empty backup. An existing file is never replaced.
    pub fn create(path: &Path, db: u32) -> io::Result<Header> {
        let header = Header { db, mark: fastrand::u64(..) };
        let mut file = files::private().create_new(true).open(path)?;
        let written = file.write_all(&header.encode()).and_then(|()| file.sync_all());
        written
            .and_then(|()| files::sync_folder_of(path))
            .inspect_err(|_| drop(std::fs::remove_file(path)))?;
        Ok(header)
    }

    /// Drops a frame that a crash has torn: its keys were never deleted.
    pub fn reopen(path: &Path, header: Header) -> Result<Self, BackupError> {
        let contents = Contents::check(path)?;
        if contents.header != header {
            return Err(BackupError::NotOurs);
        }
        let file = files::private().open(path)?;
        file.set_len(contents.length)?;
        Ok(Self { file, length: Mutex::new(Some(contents.length)) })
    }

    pub fn append<'a>(
        &self,
        records: impl IntoIterator<Item = (&'a Key, &'a Copy)>,
    ) -> io::Result<Vec<Place>> {
        let (mut frames, mut plain, mut places, mut index) =
            (Vec::new(), Vec::new(), Vec::new(), 0);
        let mut records = records.into_iter().peekable();
        while let Some((key, copy)) = records.next() {
            frame::put_record(&mut plain, key, copy);
            places.push((frames.len() as u64, index));
            index += 1;
            if plain.len() >= FRAME_BYTES || records.peek().is_none() {
                frame::put_frame(
                    &mut frames,
                    RECORDS,
                    &lz4_flex::block::compress_prepend_size(&plain),
                );
                plain.clear();
                index = 0;
            }
        }
        let start = self.write(&frames)?;
        Ok(places.into_iter().map(|(offset, index)| (start + offset, index)).collect())
    }

    /// Takes back records whose keys were not deleted after all.
    pub fn void(&self, places: &[Place]) -> io::Result<()> {
        self.write_frame(VOIDS, &frame::encode_voids(places))
    }

    pub fn close(&self) -> io::Result<()> {
        self.write_frame(END, &[])
    }

    fn write_frame(&self, kind: u8, body: &[u8]) -> io::Result<()> {
        let mut bytes = Vec::new();
        frame::put_frame(&mut bytes, kind, body);
        self.write(&bytes).map(drop)
    }

    /// Gives the offset at which `bytes` begin.
    fn write(&self, bytes: &[u8]) -> io::Result<u64> {
        let mut length = self.length.lock();
        let start = length.take().ok_or_else(|| io::Error::other("an earlier write failed"))?;
        self.file.write_all_at(bytes, start)?;
        self.file.sync_data()?;
        *length = Some(start + bytes.len() as u64);
        Ok(start)
    }
}
