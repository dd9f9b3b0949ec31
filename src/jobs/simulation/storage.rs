//! The model's files, on a disk that can fill, and that loses what is not synced in a power cut.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use fastrand::Rng;

#[derive(Debug, Default)]
pub struct Inode {
    pub bytes: Vec<u8>,
    pub synced: Vec<u8>,
    /// It may grow to this size however full the disk is.
    allocated: usize,
}

#[derive(Debug, Default)]
pub struct Storage {
    pub names: BTreeMap<PathBuf, usize>,
    pub inodes: Vec<Inode>,
    /// The folder whose disk is nearly full, and how many bytes it has left.
    pub shortage: Option<(PathBuf, usize)>,
}

impl Storage {
    pub fn create(&mut self, path: &Path, bytes: &[u8]) -> usize {
        self.inodes.push(Inode {
            bytes: bytes.into(),
            synced: bytes.into(),
            allocated: bytes.len(),
        });
        self.names.insert(path.into(), self.inodes.len() - 1);
        self.inodes.len() - 1
    }

    pub fn content(&self, path: impl AsRef<Path>) -> &[u8] {
        &self.inodes[self.names[path.as_ref()]].bytes
    }

    /// How much a new or growing file at `path` can take.
    pub fn free(&self, path: &Path) -> usize {
        let shortage = self.shortage.as_ref().filter(|(folder, _)| path.starts_with(folder));
        shortage.map_or(usize::MAX, |(_, free)| *free)
    }

    pub fn allocate(&mut self, inode: usize, path: &Path, size: usize) -> io::Result<()> {
        let more = size.saturating_sub(self.inodes[inode].allocated);
        if more > self.free(path) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        if let Some((_, free)) =
            self.shortage.as_mut().filter(|(folder, _)| path.starts_with(folder))
        {
            *free -= more;
        }

        self.inodes[inode].allocated += more;
        Ok(())
    }

    /// As on a real disk, what fits is written even if the rest does not.
    pub fn write(
        &mut self,
        inode: usize,
        path: &Path,
        bytes: &[u8],
        offset: usize,
    ) -> io::Result<()> {
        let room = self.inodes[inode].allocated.saturating_add(self.free(path));
        let fitting = &bytes[..bytes.len().min(room.saturating_sub(offset))];
        self.allocate(inode, path, offset + fitting.len())?;
        let content = &mut self.inodes[inode].bytes;
        content.resize(content.len().max(offset + fitting.len()), 0);
        content[offset..offset + fitting.len()].copy_from_slice(fitting);
        if fitting.len() < bytes.len() { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    pub fn set_length(&mut self, inode: usize, length: usize) {
        let inode = &mut self.inodes[inode];
        inode.bytes.resize(length, 0);
        inode.allocated = length;
    }

    /// Each file keeps some start of its unsynced tail. The rest is gone, or is zeros, or has a hole.
    pub fn cut_power(&mut self, random: &mut Rng) {
        for Inode { bytes, synced, .. } in &mut self.inodes {
            if bytes.starts_with(synced) {
                let kept = random.usize(synced.len()..=bytes.len());
                let hole = kept..random.usize(kept..=bytes.len());
                match random.u8(..3) {
                    0 => bytes.truncate(kept),
                    1 => bytes[kept..].fill(0),
                    _ => bytes[hole].fill(0),
                }
            } else if random.bool() {
                bytes.clone_from(synced);
            }
            synced.clone_from(bytes);
        }
    }
}
