//! Finds the whole frames in a backup's bytes.

use std::io;
use std::sync::Arc;

use super::error::BackupError;
use super::frame::{FIRST_FRAME, Frame, HEAD_BYTES, Header};
use crate::disk::DiskFile;

const SEARCH_BYTES: u64 = 64 << 10;

pub(super) struct BackupFile {
    file: Arc<dyn DiskFile>,
    pub header: Header,
    /// Nothing past this is read.
    pub length: u64,
    /// A frame that would take more memory is an error.
    pub largest_frame: u64,
}

impl BackupFile {
    pub(super) fn open(file: Arc<dyn DiskFile>) -> Result<Self, BackupError> {
        let length = file.length()?;
        if file.is_stream() || length < FIRST_FRAME {
            return Err(BackupError::Foreign);
        }
        let header = Header::decode(&file.read_range(0..FIRST_FRAME)?)?;
        Ok(Self { file, header, length, largest_frame: u64::MAX })
    }

    /// `None` if no whole and sound frame starts at `offset`.
    pub(super) fn frame_at(&self, offset: u64) -> io::Result<Option<Frame>> {
        let body = offset + HEAD_BYTES as u64;
        if body > self.length {
            return Ok(None);
        }
        match self.header.decode_head(&self.file.read_range(offset..body)?) {
            Some(head) if head.range(offset).end <= self.length => {
                let end = head.range(offset).end;
                self.check_size(end - body)?;
                let frame = head.frame(offset, self.file.read_range(body..end)?);
                self.check_size(frame.as_ref().map_or(0, Frame::plain_bytes))?;
                Ok(frame)
            }
            _ => Ok(None),
        }
    }

    fn check_size(&self, bytes: u64) -> io::Result<()> {
        if bytes <= self.largest_frame {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "it has a value of {}, which is too large for a sidecar to hold beside its clients; run \
             this job with --upstream",
            crate::units::bytes(bytes)
        )))
    }

    /// The first sound frame after `damaged` that `is_plausible`.
    pub(super) fn frame_after(
        &self,
        damaged: u64,
        is_plausible: impl Fn(&Frame) -> bool,
    ) -> io::Result<Option<Frame>> {
        for start in (damaged + 1..self.length).step_by(SEARCH_BYTES as usize) {
            let end = self.length.min(start + SEARCH_BYTES + HEAD_BYTES as u64 - 1);
            let bytes = self.file.read_range(start..end)?;
            for (offset, head) in (start..).zip(bytes.windows(HEAD_BYTES)) {
                if self.header.decode_head(head).is_some()
                    && let Some(frame) = self.frame_at(offset)?.filter(&is_plausible)
                {
                    return Ok(Some(frame));
                }
            }
        }
        Ok(None)
    }
}
