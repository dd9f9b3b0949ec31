//! `--log -`. The job writes a file in its folder, and the command copies from that. So the log
//! gets out of a sidecar, and a reader that is slow or gone costs the job nothing.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// More than the longest line.
const LARGEST_CHUNK: u64 = 32 << 20;
const CHUNK: u64 = 256 << 10;

pub(super) enum Sink {
    Stdout,
    Stderr,
    File(File),
}

impl Sink {
    /// `descriptor` came from `own_descriptor`.
    pub(super) fn open(descriptor: &Path) -> io::Result<Self> {
        Ok(match descriptor.file_name().and_then(|name| name.to_str()) {
            Some("stdout" | "1") => Self::Stdout,
            Some("stderr" | "2") => Self::Stderr,
            _ => Self::File(File::options().append(true).open(descriptor)?),
        })
    }

    fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        match self {
            Self::Stdout => io::stdout().write_all(lines),
            Self::Stderr => io::stderr().write_all(lines),
            Self::File(file) => file.write_all(lines),
        }
    }
}

pub(super) struct LogStream {
    log: PathBuf,
    sink: Sink,
    /// Kept beside the log, so that `resume` repeats no line.
    copied: u64,
    has_failed: bool,
}

impl LogStream {
    pub(super) fn new(log: PathBuf, sink: Sink) -> Self {
        let copied = fs::read_to_string(log.with_extension("copied"));
        let copied = copied.ok().and_then(|text| text.parse().ok()).unwrap_or(0);
        Self { log, sink, copied, has_failed: false }
    }

    pub(super) fn takes_stdout(&self) -> bool {
        matches!(self.sink, Sink::Stdout)
    }

    /// Passes on the whole lines that the job has written so far.
    pub(super) fn copy(&mut self) {
        if !self.has_failed {
            self.has_failed = self.try_copy().is_err();
        }
    }

    fn try_copy(&mut self) -> io::Result<()> {
        let log = File::open(&self.log)?;
        let length = log.metadata()?.len();
        let mut most = CHUNK;
        while self.copied < length && most <= LARGEST_CHUNK {
            let mut chunk = vec![0; most.min(length - self.copied) as usize];
            let read = log.read_at(&mut chunk, self.copied)?;
            match memchr::memrchr(b'\n', &chunk[..read]) {
                Some(end) => {
                    self.sink.write(&chunk[..=end])?;
                    self.copied += end as u64 + 1;
                    fs::write(self.log.with_extension("copied"), self.copied.to_string()).ok();
                }
                None => most *= 2,
            }
        }
        Ok(())
    }

    /// The job has ended. Its log is removed if all of it has been passed on.
    pub(super) fn remove_if_copied(&self) {
        if self.log.metadata().is_ok_and(|log| log.len() == self.copied) {
            fs::remove_file(&self.log).ok();
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.has_failed
    }
}
