//! The batch that one lane has in flight, so that `--log` misses no key when the process is killed.
//!
//! The file is a CRC-32 of the rest, a length, and that many bytes of keys, each after its length.
//! All numbers are 32 bits, little-endian.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Buf;

use crate::keys::Key;

#[derive(Debug)]
pub struct Journal {
    file: File,
    path: PathBuf,
    bytes: Vec<u8>,
}

impl Journal {
    pub(super) fn create(folder: &Path) -> io::Result<Self> {
        let (file, path) = tempfile::NamedTempFile::new_in(folder)?.keep()?;
        Ok(Self { file, path, bytes: Vec::new() })
    }

    pub fn write(&mut self, keys: &[Key]) -> io::Result<()> {
        self.bytes.clear();
        self.bytes.extend([0; 8]);
        for key in keys {
            self.bytes.extend((key.len() as u32).to_le_bytes());
            self.bytes.extend(key);
        }
        let length = (self.bytes.len() - 8) as u32;
        self.bytes[4..8].copy_from_slice(&length.to_le_bytes());
        let checksum = crc32fast::hash(&self.bytes[4..]);
        self.bytes[..4].copy_from_slice(&checksum.to_le_bytes());
        self.file.write_all_at(&self.bytes, 0)
    }

    /// The last batch is logged, so there is nothing to recover.
    pub fn remove(&self) {
        std::fs::remove_file(&self.path).ok();
    }

    /// A batch that was not written whole was never sent, and gives no keys.
    pub(super) fn read(path: &Path) -> Vec<Key> {
        let parse = |file: &[u8]| {
            let mut rest = file;
            let (checksum, length) =
                (rest.try_get_u32_le().ok()?, rest.try_get_u32_le().ok()? as usize);
            let mut rest =
                rest.get(..length).filter(|_| crc32fast::hash(&file[4..8 + length]) == checksum)?;
            let key = || {
                let length = rest.try_get_u32_le().ok()? as usize;
                rest.split_off(..length).map(<[u8]>::to_vec)
            };
            Some(std::iter::from_fn(key).collect())
        };
        parse(&std::fs::read(path).unwrap_or_default()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_last_whole_batch_or_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = Journal::create(folder.path()).unwrap();
        journal.write(&[b"a long first batch".to_vec()]).unwrap();
        journal.write(&[b"a".to_vec(), Vec::new()]).unwrap();
        assert_eq!(Journal::read(&journal.path), [&b"a"[..], b""]);
        journal.file.write_all_at(b"b", 12).unwrap();
        assert!(Journal::read(&journal.path).is_empty());
    }
}
