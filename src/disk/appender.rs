//! A file that several lanes append to. Room is reserved before a change is sent, so that a full
//! disk stops the change and not the record of it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::contract::DiskFile;

/// Room is allocated this far ahead where there is that much, to spare a system call a batch.
const ALLOCATION: u64 = 1 << 20;

pub struct Appender {
    file: Arc<dyn DiskFile>,
    end: Mutex<End>,
    /// Held during a sync. False after one has failed, since a later one may then lie.
    can_sync: Mutex<bool>,
    synced: AtomicU64,
}

struct End {
    length: u64,
    /// Bytes past `length` that lanes count on.
    reserved: u64,
    allocated_to: u64,
}

impl Appender {
    /// Cuts `file` to `length`, syncs it, and goes on from there.
    pub fn new(file: Arc<dyn DiskFile>, length: u64) -> io::Result<Self> {
        file.set_length(length)?;
        file.sync()?;
        Ok(Self::at(file, length))
    }

    /// Writes over `file` from its start, which is cheaper than to make it grow again. Its reader
    /// must tell where the new content ends.
    pub fn overwriting(file: Arc<dyn DiskFile>) -> Self {
        Self::at(file, 0)
    }

    fn at(file: Arc<dyn DiskFile>, length: u64) -> Self {
        Self {
            file,
            end: Mutex::new(End { length, reserved: 0, allocated_to: length }),
            can_sync: Mutex::new(true),
            synced: AtomicU64::new(length),
        }
    }

    pub fn length(&self) -> u64 {
        self.end.lock().length
    }

    /// How much of the file a power cut would leave for certain.
    pub fn synced(&self) -> u64 {
        self.synced.load(Relaxed)
    }

    pub fn reserve(&self, bytes: u64) -> io::Result<()> {
        let mut end = self.end.lock();
        let needed = end.length + end.reserved + bytes;
        if needed > end.allocated_to {
            let allocate = |to| self.file.allocate(end.length..to).map(|()| to);
            end.allocated_to = allocate(needed + ALLOCATION).or_else(|_| allocate(needed))?;
        }
        end.reserved += bytes;
        Ok(())
    }

    /// Gives up room that `reserve` has set aside, whether it was used or not.
    pub fn release(&self, bytes: u64) {
        self.end.lock().reserved -= bytes;
    }

    /// Writes all of `bytes` or none. Gives the offset at which they begin.
    pub fn append(&self, bytes: &[u8]) -> io::Result<u64> {
        let mut end = self.end.lock();
        let start = end.length;
        if let Err(error) = self.file.write_all_at(bytes, start) {
            self.file.set_length(start).ok();
            end.allocated_to = start;
            return Err(error);
        }
        end.length += bytes.len() as u64;
        Ok(start)
    }

    /// Makes all that was appended so far last. Lanes that wait together share one sync.
    pub fn sync(&self) -> io::Result<()> {
        let wanted = self.length();
        let mut can_sync = self.can_sync.lock();
        if !*can_sync {
            return Err(io::Error::other("an earlier sync failed"));
        }
        if self.synced() < wanted {
            let length = self.length();
            if let Err(error) = self.file.sync() {
                *can_sync = false;
                return Err(error);
            }
            self.synced.store(length, Relaxed);
        }
        Ok(())
    }

    /// Fails if what is appended would no longer be found under the file's name.
    pub fn check_in_place(&self) -> io::Result<()> {
        if !self.file.is_in_place() {
            return Err(io::Error::other("it has been moved or removed"));
        }
        let end = self.end.lock();
        if self.file.length()? != end.length {
            return Err(io::Error::other("another program has changed it"));
        }
        Ok(())
    }

    /// Gives back the room that was allocated and not used.
    pub fn trim(&self) {
        if self.check_in_place().is_ok() {
            let mut end = self.end.lock();
            self.file.set_length(end.length).ok();
            end.allocated_to = end.length;
        }
    }
}
