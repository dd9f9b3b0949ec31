//! Appends to a backup: a batch's copies before it is deleted, and its outcome after.

use std::io;
use std::ops::Range;
use std::path::Path;

use super::dump::Dump;
use super::error::BackupError;
use super::file::BackupFile;
use super::frame::{self, Fate, Header, Kind, Place};
use super::survey::Survey;
use crate::disk::{Appender, Disk, Opening};

/// Damage costs the records of one frame, and smaller frames compress worse.
const FRAME_BYTES: usize = 4 << 10;
const CLOSING_BYTES: u64 = frame::frame_bytes(0);

pub struct Writer {
    header: Header,
    file: Appender,
    /// Where the file was found damaged, if it was.
    pub damaged_at: Option<u64>,
}

/// A batch of copies in the file. They are in doubt until `Writer::settle` says more.
#[must_use]
pub struct Copies {
    frames: Range<u64>,
    places: Vec<Place>,
}

impl Writer {
    /// Makes an empty backup. An existing file is never replaced.
    pub fn create(disk: &dyn Disk, path: &Path, db: u32) -> io::Result<Header> {
        let header = Header { db, mark: fastrand::u64(..) };
        let file = disk.open(path, Opening::New)?;
        if let Err(error) = file.write_all_at(&header.encode(), 0).and_then(|()| file.sync()) {
            disk.remove(path);
            return Err(error);
        }
        Ok(header)
    }

    /// Goes on after the last whole frame. The job has seen the file synced up to `known_length`.
    pub fn reopen(
        disk: &dyn Disk,
        path: &Path,
        header: Header,
        known_length: u64,
    ) -> Result<Self, BackupError> {
        let file = disk.open(path, Opening::Existing)?;
        let mut backup = BackupFile::open(file.clone())?;
        if backup.header != header {
            return Err(BackupError::NotOurs);
        }
        if backup.length < known_length {
            return Err(BackupError::Shortened);
        }
        let survey = Survey::take(&mut backup)?;
        // What was synced is never cut away, even where it can no longer be read.
        let length = survey.length.max(known_length);
        let lost_end = (survey.length < length).then_some(survey.length);
        let damaged_at = survey.damage.first().map(|damage| damage.start).or(lost_end);
        // A file of version 1 is about to get frames that only version 2 knows.
        file.write_all_at(&header.encode(), 0)?;
        let file = Appender::new(file, length)?;
        file.reserve(CLOSING_BYTES)?;
        Ok(Self { header, file, damaged_at })
    }

    /// Also reserves the room for their outcome. They last only after `sync`.
    pub fn append<'a>(
        &self,
        records: impl IntoIterator<Item = (&'a [u8], &'a Dump)>,
    ) -> io::Result<Copies> {
        let mut frames = Vec::new();
        let mut plain = Vec::new();
        let mut places = Vec::new();
        let mut index = 0;
        let mut records = records.into_iter().peekable();
        while let Some((key, dump)) = records.next() {
            frame::put_record(&mut plain, key, dump);
            places.push(Place { frame: frames.len() as u64, index });
            index += 1;
            if plain.len() >= FRAME_BYTES || records.peek().is_none() {
                let compressed = lz4_flex::block::compress_prepend_size(&plain);
                self.header.put_frame(&mut frames, Kind::Copies, self.file.synced(), &compressed);
                plain.clear();
                index = 0;
            }
        }
        let bytes = frames.len() as u64;
        let outcome_bytes = frame::largest_outcome(places.len());
        self.file.reserve(bytes + outcome_bytes)?;
        let appended = self.file.append(&frames);
        self.file.release(if appended.is_ok() { bytes } else { bytes + outcome_bytes });
        let start = appended?;
        for place in &mut places {
            place.frame += start;
        }
        Ok(Copies { frames: start..start + bytes, places })
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync()
    }

    /// Fails if the file has been moved, removed or changed.
    pub fn check_in_place(&self) -> io::Result<()> {
        self.file.check_in_place()
    }

    pub fn synced(&self) -> u64 {
        self.file.synced()
    }

    /// Records what became of each of `copies`. It lasts with the next sync.
    pub fn settle(&self, copies: Copies, fates: impl Iterator<Item = Fate>) -> io::Result<()> {
        let reserved = frame::largest_outcome(copies.places.len());
        let outcome = frame::encode_outcome(&copies.frames, copies.places.into_iter().zip(fates));
        let appended = self.append_frame(Kind::Outcome, &outcome);
        self.file.release(reserved);
        appended
    }

    pub fn close(&self) -> io::Result<()> {
        self.file.sync()?;
        self.append_frame(Kind::Closed, &[])?;
        self.file.sync()?;
        self.file.trim();
        self.file.check_in_place()
    }

    fn append_frame(&self, kind: Kind, content: &[u8]) -> io::Result<()> {
        let mut bytes = Vec::new();
        self.header.put_frame(&mut bytes, kind, self.file.synced(), content);
        self.file.append(&bytes).map(drop)
    }
}
