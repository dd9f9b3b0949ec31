//! A sidecar's `protect`, kept in its state directory. It binds the jobs that commands run there,
//! whether or not the sidecar is up.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::disk::Disk;
use crate::jobs::interrupt::Failure;
use crate::keys::Glob;

const VERSION: u32 = 1;
const FILE: &str = "protect.json";
/// Where a sidecar of 0.1 keeps it.
const NOTICE: &str = "sidecar.json";

#[derive(Serialize, Deserialize)]
struct Protection {
    #[serde(default)]
    version: u32,
    /// A later sidecar's notice has none.
    #[serde(default)]
    protect: Vec<Glob>,
}

pub fn publish_protection(disk: &dyn Disk, state_dir: &Path, protect: &[Glob]) -> io::Result<()> {
    let protection = Protection { version: VERSION, protect: protect.to_vec() };
    disk.replace(&state_dir.join(FILE), &serde_json::to_vec(&protection)?)
}

/// A file that is there and cannot be read is an error, since it may protect anything.
pub fn read_protection(disk: &dyn Disk, state_dir: &Path) -> Result<Vec<Glob>, Failure> {
    let mut protect = Vec::new();
    for path in [FILE, NOTICE].map(|name| state_dir.join(name)) {
        let unreadable = |cause: &dyn std::fmt::Display| {
            Failure::disk(format!("read the sidecar's `protect` from {}", path.display()), cause)
        };
        let bytes = match disk.read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            bytes => bytes.map_err(|error| unreadable(&error))?,
        };
        let stored: Protection =
            serde_json::from_slice(&bytes).map_err(|error| unreadable(&error))?;
        if stored.version > VERSION {
            return Err(unreadable(&format!("it has format version {}", stored.version)));
        }
        protect.extend(stored.protect);
    }
    Ok(protect)
}
