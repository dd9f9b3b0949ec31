//! The files in one job's folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::disk::Disk;
use crate::jobs::report::Stop;

#[derive(Clone)]
pub struct Folder {
    pub disk: Arc<dyn Disk>,
    pub path: PathBuf,
}

impl Folder {
    /// Job folders are in `jobs` in the state directory.
    pub fn state_dir(&self) -> &Path {
        self.path.ancestors().nth(2).unwrap_or(&self.path)
    }

    pub(super) fn record(&self) -> PathBuf {
        self.path.join("state.json")
    }

    pub(super) fn lock(&self) -> PathBuf {
        self.path.join("lock")
    }

    /// The job's own copy of its key list.
    pub fn list(&self) -> PathBuf {
        self.path.join("keys")
    }

    /// The list's lines that can be read two ways, until the server has been asked about them.
    pub fn list_doubts(&self) -> PathBuf {
        self.path.join("doubts")
    }

    pub fn scratch(&self) -> PathBuf {
        self.path.join("scratch")
    }

    pub fn forget_list(&self) {
        self.disk.remove(&self.list());
        self.disk.remove(&self.list_doubts());
    }

    /// The log of a job whose caller takes it as a stream.
    pub fn callers_log(&self) -> PathBuf {
        self.path.join("log")
    }

    pub(super) fn journals(&self) -> [PathBuf; 2] {
        ["journal-0", "journal-1"].map(|name| self.path.join(name))
    }

    pub(super) fn version_1_journals(&self) -> PathBuf {
        self.path.join("in-flight")
    }

    /// Where another process asks the job to stop.
    pub(super) fn request(&self) -> PathBuf {
        self.path.join("request")
    }

    pub fn requested_stop(&self) -> Option<Stop> {
        serde_json::from_slice(&self.disk.read(&self.request()).ok()?).ok()
    }

    pub fn forget_request(&self) {
        self.disk.remove(&self.request());
    }
}
