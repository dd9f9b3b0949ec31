//! The real disk.

use std::fs::{self, File};
use std::io::ErrorKind::{BrokenPipe, WouldBlock};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::contract::{Disk, DiskFile, Opening};
use super::files;

/// So that no pipe can hold a job, when it is opened or when it is full.
const NONBLOCK: i32 = OFlags::NONBLOCK.bits() as i32;

#[derive(Debug, Clone, Copy)]
pub struct SystemDisk;

struct SystemFile {
    file: File,
    path: PathBuf,
    /// The device and the inode.
    identity: (u64, u64),
    is_stream: bool,
}

impl Disk for SystemDisk {
    fn open(&self, path: &Path, opening: Opening) -> io::Result<Arc<dyn DiskFile>> {
        let mut file = files::private()
            .write(opening != Opening::Read)
            .create(opening == Opening::ExistingOrNew)
            .create_new(opening == Opening::New)
            .custom_flags(NONBLOCK)
            .open(path)?;
        let metadata = file.metadata()?;
        // While we could read a pipe ourselves, it would take lines that nobody else reads.
        if metadata.file_type().is_fifo() && opening != Opening::Read {
            file = File::options().write(true).custom_flags(NONBLOCK).open(path)?;
        }
        let may_be_new = matches!(opening, Opening::New | Opening::ExistingOrNew);
        if may_be_new && metadata.is_file() && metadata.len() == 0 {
            files::sync_folder_of(&path.canonicalize()?)?;
        }
        Ok(Arc::new(SystemFile {
            file,
            path: path.into(),
            identity: (metadata.dev(), metadata.ino()),
            is_stream: !metadata.is_file(),
        }))
    }

    fn replace(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        files::replace(path, content)
    }

    fn remove(&self, path: &Path) {
        fs::remove_file(path).or_else(|_| fs::remove_dir_all(path)).ok();
    }

    fn list(&self, folder: &Path) -> Vec<PathBuf> {
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
    }
}

impl DiskFile for SystemFile {
    fn length(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    fn set_length(&self, length: u64) -> io::Result<()> {
        self.file.set_len(length)
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        if getrlimit(Resource::Fsize).current.is_some_and(|most| range.end > most) {
            return Err(Errno::FBIG.into());
        }
        #[cfg(target_os = "linux")]
        {
            let flags = rustix::fs::FallocateFlags::KEEP_SIZE;
            match rustix::fs::fallocate(&self.file, flags, range.start, range.end - range.start) {
                // On such a file system it is the write that finds the disk full.
                Ok(()) | Err(Errno::OPNOTSUPP) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn is_in_place(&self) -> bool {
        self.path.metadata().is_ok_and(|found| (found.dev(), found.ino()) == self.identity)
    }

    fn is_stream(&self) -> bool {
        self.is_stream
    }

    fn write_to_stream(&self, bytes: &[u8]) -> io::Result<usize> {
        match (&self.file).write(bytes) {
            Err(error) if matches!(error.kind(), WouldBlock | BrokenPipe) => Ok(0),
            outcome => outcome,
        }
    }

    fn try_lock(&self) -> bool {
        self.file.try_lock().is_ok()
    }

    fn unlock(&self) {
        self.file.unlock().ok();
    }
}
