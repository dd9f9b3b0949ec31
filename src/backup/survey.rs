//! One walk over a backup: where it ends, where it is damaged, and what became of each record.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::ops::Range;

use super::file::BackupFile;
use super::frame::{FIRST_FRAME, Fate, Frame, Kind, Outcome, Place};

/// Version 1 marked no deletes. When it was killed, each of up to 32 lanes could have copied 4,000
/// keys and not yet deleted them.
const IN_DOUBT_AFTER_VERSION_1: usize = 32 * 4000;
/// The file can be cut into parts at a frame about this often.
const BYTES_PER_BOUNDARY: u64 = 1 << 10;
const MOST_BOUNDARIES: u64 = 1024;
const NOTED_SIZE: u64 = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Survey {
    /// The end of the last frame that counts. The rest was torn by a crash or a cut.
    pub length: u64,
    /// Its writer stopped in good order.
    pub is_closed: bool,
    /// Stretches before `length` that hold no sound frame.
    pub damage: Vec<Range<u64>>,
    /// Whatever became of them.
    pub records: u64,
    /// Offsets of frames, spread over the file.
    pub boundaries: Vec<u64>,
    /// The sizes of the frames that hold more than `NOTED_SIZE`, by offset.
    pub large_frames: BTreeMap<u64, u64>,
    /// Frames of copies that no outcome speaks for.
    unsettled: BTreeSet<u64>,
    /// Records that were not deleted, or not for certain.
    exceptions: BTreeMap<Place, Fate>,
    /// The last frames of version 1 since it was closed, with their numbers of records.
    unclosed: VecDeque<(u64, usize)>,
    unclosed_records: usize,
    has_version_2: bool,
    synced: u64,
}

impl Survey {
    /// Also shortens `file` to the frames that count.
    pub(super) fn take(file: &mut BackupFile) -> io::Result<Self> {
        let mut survey = Self::walk(file)?;
        // A power cut can lose one unsynced page and keep the next. No key was deleted on the
        // strength of what follows such a hole, so it is part of the torn tail.
        if let Some(hole) = survey.damage.iter().find(|damage| damage.start >= survey.synced) {
            file.length = hole.start;
            survey = Self::walk(file)?;
        }
        survey.is_closed &= survey.length == file.length;
        file.length = survey.length;
        Ok(survey)
    }

    fn walk(file: &BackupFile) -> io::Result<Self> {
        let mut survey = Self { length: FIRST_FRAME, ..Self::default() };
        let spacing = BYTES_PER_BOUNDARY.max(file.length / MOST_BOUNDARIES);
        while let Some(frame) = survey.next_frame(file)? {
            if frame.range.start >= survey.boundaries.last().unwrap_or(&FIRST_FRAME) + spacing {
                survey.boundaries.push(frame.range.start);
            }
            if survey.add(&frame).is_none() {
                survey.damage.push(frame.range.clone());
            }
            survey.length = frame.range.end;
        }
        survey.unsettled.extend(survey.unclosed.iter().map(|(frame, _)| frame));
        Ok(survey)
    }

    fn next_frame(&mut self, file: &BackupFile) -> io::Result<Option<Frame>> {
        if let Some(frame) = file.frame_at(self.length)? {
            return Ok(Some(frame));
        }
        let is_plausible = |frame: &Frame| !(self.has_version_2 && frame.kind.is_version_1());
        let frame = file.frame_after(self.length, is_plausible)?;
        if let Some(frame) = &frame {
            self.damage.push(self.length..frame.range.start);
        }
        Ok(frame)
    }

    /// `None` if the frame makes no sense.
    fn add(&mut self, frame: &Frame) -> Option<()> {
        self.synced = self.synced.max(frame.synced);
        self.has_version_2 |= !frame.kind.is_version_1();
        self.is_closed = matches!(frame.kind, Kind::Closed | Kind::End);
        let records = frame.records(&mut Vec::new())?.len();
        self.records += records as u64;
        if frame.plain_bytes() > NOTED_SIZE {
            self.large_frames.insert(frame.range.start, frame.plain_bytes());
        }
        match frame.kind {
            Kind::Copies => {
                self.unsettled.insert(frame.range.start);
            }
            Kind::Outcome => {
                let Outcome { frames, exceptions } = frame.outcome()?;
                self.unsettled.extract_if(frames, |_| true).for_each(drop);
                self.exceptions.extend(exceptions);
            }
            Kind::Closed => {}
            Kind::Records => self.add_unclosed(frame.range.start, records),
            Kind::Voids => self.exceptions.extend(frame.voids().map(|place| (place, Fate::Kept))),
            Kind::End => {
                self.unclosed.clear();
                self.unclosed_records = 0;
            }
        }
        Some(())
    }

    fn add_unclosed(&mut self, frame: u64, records: usize) {
        self.unclosed.push_back((frame, records));
        self.unclosed_records += records;
        while let Some(&(_, oldest)) = self.unclosed.front()
            && self.unclosed_records - oldest >= IN_DOUBT_AFTER_VERSION_1
        {
            self.unclosed.pop_front();
            self.unclosed_records -= oldest;
        }
    }

    pub(super) fn fate(&self, place: Place) -> Fate {
        match self.exceptions.get(&place) {
            Some(fate) => *fate,
            None if self.unsettled.contains(&place.frame) => Fate::InDoubt,
            None => Fate::Deleted,
        }
    }
}
