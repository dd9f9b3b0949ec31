//! Files that only their owner may read, and that are never seen half written.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub fn private() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

pub fn create_private_dirs(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// After a crash the file has its old content or its new. The caller must be its only writer.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = private().create(true).truncate(true).open(&draft)?;
    file.write_all(content)?;
    file.sync_data()?;
    std::fs::rename(draft, path)?;
    sync_folder_of(path)
}

/// Makes a file's name last through a power cut.
pub fn sync_folder_of(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}

/// Takes a lock that ends when the file is closed or the process dies. `None` if it is taken.
pub fn lock(path: &Path) -> io::Result<Option<File>> {
    let file = private().create(true).truncate(false).open(path)?;
    // `is_locked` holds the lock for an instant, which must not count as taken.
    for _ in 0..5 {
        match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::WouldBlock) => {
                std::thread::sleep(std::time::Duration::from_millis(10))
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
    Ok(None)
}

pub fn is_locked(path: &Path) -> bool {
    File::open(path)
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Where the absolute `path` leads, if that is one of the process's own streams, as `/dev/stdout`
/// is. Such a path means something else to each process.
pub fn own_descriptor(path: &Path) -> Option<PathBuf> {
    const MOST_LINKS: usize = 40;
    const OWN: [&str; 6] =
        ["/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/tty", "/dev/fd", "/proc/self"];
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let mut links = std::iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS);
    links.find(|link| OWN.iter().any(|own| link.starts_with(own)))
}
