//! The `--log` file. It never ends in half a line, which would read as another key.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use parking_lot::Mutex;

use crate::files;
use crate::keys::{Key, write_line};

#[derive(Debug)]
pub struct KeyLog {
    file: File,
    /// A pipe or a device can be neither cut nor synced.
    is_regular: bool,
    /// The length up to the last whole line, and a buffer.
    written: Mutex<(u64, Vec<u8>)>,
}

impl KeyLog {
    /// An earlier log may be the only record of what was deleted, so it is never overwritten.
    pub fn create(path: &Path) -> io::Result<Self> {
        if path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
            return Err(io::Error::other(
                "it exists and is not empty; remove it or choose another name",
            ));
        }
        Self::reopen(path)
    }

    pub fn reopen(path: &Path) -> io::Result<Self> {
        let file = files::private().create(true).append(true).open(path)?;
        let metadata = file.metadata()?;
        let (is_regular, mut length) = (metadata.is_file(), metadata.len());
        if is_regular {
            file.try_lock().map_err(|_| io::Error::other("another job is writing it"))?;
            let mut byte = [0];
            while length > 0
                && file.read_exact_at(&mut byte, length - 1).map(|()| byte != *b"\n")?
            {
                length -= 1;
            }
            file.set_len(length)?;
        }
        Ok(Self { file, is_regular, written: Mutex::new((length, Vec::new())) })
    }

    pub fn append<'a>(&self, keys: impl IntoIterator<Item = &'a Key>) -> io::Result<()> {
        let (length, lines) = &mut *self.written.lock();
        lines.clear();
        keys.into_iter().for_each(|key| write_line(lines, key));
        (&self.file).write_all(lines).inspect_err(|_| drop(self.file.set_len(*length)))?;
        *length += lines.len() as u64;
        Ok(())
    }

    pub fn clear(&self) -> io::Result<()> {
        let (length, _) = &mut *self.written.lock();
        *length = 0;
        if self.is_regular { self.file.set_len(0) } else { Ok(()) }
    }

    pub fn sync(&self) -> io::Result<()> {
        if self.is_regular { self.file.sync_data() } else { Ok(()) }
    }

    /// Lets a later run open it, although this value may live on for a moment.
    pub fn release(&self) {
        self.file.unlock().ok();
    }
}
