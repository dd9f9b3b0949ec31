//! The `--log` file. It never ends in half a line, which would read as another key.

use std::io;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::disk::{Appender, Disk, DiskFile, Opening};
use crate::keys::write_line;

/// More than a job writes between two checkpoints.
const LONGEST_TAIL: u64 = 256 << 20;
/// Enough to find the last line end in a log whose checkpoint does not say where it ends.
const LONGEST_UNKNOWN_TAIL: u64 = 8 << 20;

/// What a checkpoint knows of the log.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct LogMark {
    /// This much was on disk. Unknown after version 1.
    pub length: Option<u64>,
    /// The lines that must follow.
    pub pending: String,
}

pub struct KeyLog {
    file: Arc<dyn DiskFile>,
    /// None for a pipe or a device.
    pub(super) appender: Option<Arc<Appender>>,
    /// Lines that the file has not taken yet.
    pending: Vec<u8>,
    /// It was shorter than the checkpoint says.
    pub(super) was_shortened: bool,
}

impl LogMark {
    pub(super) fn add(&mut self, key: &[u8]) {
        let mut line = Vec::new();
        write_line(&mut line, key);
        self.pending += &String::from_utf8_lossy(&line);
    }
}

/// The most that `key` takes as a line: each byte escaped, in quotes.
pub(super) fn longest_line(key: &[u8]) -> u64 {
    4 * key.len() as u64 + 3
}

impl KeyLog {
    /// An earlier log may be the only record of what was deleted, so it is never overwritten.
    pub fn create(disk: &dyn Disk, path: &Path) -> io::Result<()> {
        // A pipe's reader would take a writer that comes and goes for the end.
        if disk.open(path, Opening::Read).is_ok_and(|file| file.is_stream()) && !path.is_dir() {
            return Ok(());
        }
        let file = Self::lock(disk, path)?;
        if !file.is_stream() && file.length()? > 0 {
            return Err(io::Error::other(
                "it exists and is not empty; remove it or choose another name",
            ));
        }
        Ok(())
    }

    fn lock(disk: &dyn Disk, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        let file = disk.open(path, Opening::ExistingOrNew)?;
        if !file.is_stream() && !file.try_lock() {
            return Err(io::Error::other("another job is writing it"));
        }
        Ok(file)
    }

    /// Cuts off what a crash has torn, and leaves out of `mark`'s lines those that got in whole.
    pub(super) fn reopen(disk: &dyn Disk, path: &Path, mark: &LogMark) -> io::Result<Self> {
        let file = Self::lock(disk, path)?;
        let mut pending = mark.pending.as_bytes();
        if file.is_stream() {
            return Ok(Self {
                file,
                appender: None,
                pending: pending.into(),
                was_shortened: false,
            });
        }
        let length = file.length()?;
        let known = mark.length.filter(|known| (*known..=known + LONGEST_TAIL).contains(&length));
        let start = known.unwrap_or(length.saturating_sub(LONGEST_UNKNOWN_TAIL));
        let tail = file.read_range(start..length)?;
        // A power cut can leave zeros in place of what was not synced.
        let tail = whole_lines(&tail[..memchr::memchr(0, &tail).unwrap_or(tail.len())]);
        if known.is_some() {
            let common = tail.iter().zip(pending).take_while(|(one, other)| one == other).count();
            pending = &pending[whole_lines(&tail[..common]).len()..];
        }
        Ok(Self {
            appender: Some(Appender::new(file.clone(), start + tail.len() as u64)?.into()),
            file,
            pending: pending.into(),
            was_shortened: mark.length > Some(length),
        })
    }

    pub(super) fn mark(&self) -> LogMark {
        LogMark {
            length: self.appender.as_ref().map(|appender| appender.length()),
            pending: String::from_utf8_lossy(&self.pending).into(),
        }
    }

    pub(super) fn reserve(&self, bytes: u64) -> io::Result<()> {
        self.appender.as_ref().map_or(Ok(()), |appender| appender.reserve(bytes))
    }

    pub(super) fn release(&self, bytes: u64) {
        if let Some(appender) = &self.appender {
            appender.release(bytes);
        }
    }

    pub(super) fn add(&mut self, key: &[u8]) {
        write_line(&mut self.pending, key);
    }

    /// Whether all lines are written. A pipe that nobody reads takes only so many.
    pub(super) fn flush(&mut self) -> io::Result<bool> {
        if !self.pending.is_empty() {
            let written = match &self.appender {
                Some(appender) => appender.append(&self.pending).map(|_| self.pending.len())?,
                None => self.file.write_to_stream(&self.pending)?,
            };
            self.pending.drain(..written);
        }
        Ok(self.pending.is_empty())
    }

    pub(super) fn clear(&mut self) -> io::Result<()> {
        if self.appender.is_some() {
            self.pending.clear();
            self.appender = Some(Appender::new(self.file.clone(), 0)?.into());
        }
        Ok(())
    }

    /// Lets a later run open it, although a lane that is stuck may keep this value alive.
    pub(super) fn close(&self) {
        if let Some(appender) = &self.appender {
            appender.trim();
        }
        self.file.unlock();
    }
}

fn whole_lines(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memrchr(b'\n', bytes).map_or(0, |end| end + 1)]
}
