//! What a job needs of a disk.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Opening {
    Read,
    /// To write a file that exists.
    Existing,
    /// To write a file that must not exist yet.
    New,
    ExistingOrNew,
}

pub trait Disk: Send + Sync {
    /// A new file is private, and its name lasts through a power cut.
    fn open(&self, path: &Path, opening: Opening) -> io::Result<Arc<dyn DiskFile>>;

    /// After a crash the file has its old content or its new.
    fn replace(&self, path: &Path, content: &[u8]) -> io::Result<()>;

    /// Removes a file, or a folder with all that is in it, if that can be done.
    fn remove(&self, path: &Path);

    /// Empty if there is no such folder.
    fn list(&self, folder: &Path) -> Vec<PathBuf>;

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let file = self.open(path, Opening::Read)?;
        file.read_range(0..file.length()?)
    }
}

pub trait DiskFile: Send + Sync {
    fn length(&self) -> io::Result<u64>;

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// Also gives back room that was allocated beyond `length`.
    fn set_length(&self, length: u64) -> io::Result<()>;

    /// Sets room aside, so that writes within `range` do not find the disk full.
    fn allocate(&self, range: Range<u64>) -> io::Result<()>;

    fn sync(&self) -> io::Result<()>;

    /// Whether the path that it was opened by still leads to it.
    fn is_in_place(&self) -> bool;

    /// A pipe or a device has no offsets, and can be neither cut nor synced.
    fn is_stream(&self) -> bool;

    /// Writes as much to a stream as it takes now, without waiting.
    fn write_to_stream(&self, bytes: &[u8]) -> io::Result<usize>;

    /// False if another job has the lock.
    fn try_lock(&self) -> bool;

    fn unlock(&self);

    fn read_range(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes)
    }
}

/// Reads one range of a file from its start.
pub struct FileReader {
    pub file: Arc<dyn DiskFile>,
    pub range: Range<u64>,
}

impl FileReader {
    pub fn whole(file: Arc<dyn DiskFile>) -> io::Result<Self> {
        Ok(Self { range: 0..file.length()?, file })
    }
}

impl Read for FileReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = (self.range.end - self.range.start).min(buffer.len() as u64);
        self.file.read_exact_at(&mut buffer[..length as usize], self.range.start)?;
        self.range.start += length;
        Ok(length as usize)
    }
}

/// Writes a file from `offset` on.
pub struct FileWriter {
    pub file: Arc<dyn DiskFile>,
    pub offset: u64,
}

impl Write for FileWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all_at(bytes, self.offset)?;
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
