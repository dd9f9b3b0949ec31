//! Gives, for each key in a backup, the one record that decides: its latest that may have been
//! deleted. So the records can be restored in any order.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::path::Path;

use fastbloom::BloomFilter;

use super::dump::Dump;
use super::error::BackupError;
use super::file::BackupFile;
use super::frame::{FIRST_FRAME, Fate, Header, Place, Record};
use super::survey::Survey;
use crate::disk::{Disk, Opening};
use crate::keys::Key;

/// The filter then takes 12 bits a key, and the keys that it mistakes about 2 more.
const MISTAKEN_SHARE: f64 = 0.003;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnDamage {
    Refuse,
    Skip,
}

/// A key as a backup gives it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub key: Key,
    pub dump: Dump,
    /// The purge may not have deleted it.
    pub is_in_doubt: bool,
}

pub struct Reader {
    file: BackupFile,
    survey: Survey,
    /// The latest place of each key that may stand in the file twice.
    latest: foldhash::HashMap<Digest, Place>,
    digests: [RandomState; 2],
    /// Rules out most keys before their digest is taken.
    repeated: BloomFilter,
    keys: u64,
}

/// Stands for a key of any length. Two keys share one less than once in 10^38 times.
type Digest = [u64; 2];

impl Reader {
    /// Checks the whole file.
    pub fn open(disk: &dyn Disk, path: &Path, on_damage: OnDamage) -> Result<Self, BackupError> {
        Self::open_up_to(disk, path, on_damage, u64::MAX)
    }

    /// Refuses a file with a value of much more than `largest_value` bytes.
    pub fn open_up_to(
        disk: &dyn Disk,
        path: &Path,
        on_damage: OnDamage,
        largest_value: u64,
    ) -> Result<Self, BackupError> {
        let mut file = BackupFile::open(disk.open(path, Opening::Read)?)?;
        // A frame also has the key's name, and perhaps a few small keys.
        file.largest_frame = largest_value.saturating_add(largest_value / 8);
        let survey = Survey::take(&mut file)?;
        if let Some(damage) = survey.damage.first().filter(|_| on_damage == OnDamage::Refuse) {
            return Err(BackupError::Damaged(damage.start));
        }
        let mut reader = Self {
            file,
            survey,
            latest: foldhash::HashMap::default(),
            digests: [RandomState::new(), RandomState::new()],
            repeated: filter_for(0),
            keys: 0,
        };
        reader.find_latest()?;
        Ok(reader)
    }

    /// Two more walks, so that memory is taken only for the keys that repeat.
    fn find_latest(&mut self) -> Result<(), BackupError> {
        let mut seen = filter_for(self.survey.records);
        let mut repeated = filter_for(self.survey.records / 8);
        let mut has_repeats = false;
        self.walk(|_, record| {
            if seen.insert(record.key) {
                repeated.insert(record.key);
                has_repeats = true;
            }
        })?;
        drop(seen);
        let mut latest = foldhash::HashMap::default();
        let mut keys = 0;
        self.walk(|place, record| {
            let may_repeat = has_repeats && repeated.contains(record.key);
            if !may_repeat || latest.insert(self.digest(record.key), place).is_none() {
                keys += 1;
            }
        })?;
        self.latest = latest;
        self.repeated = repeated;
        self.keys = keys;
        Ok(())
    }

    fn digest(&self, key: &[u8]) -> Digest {
        self.digests.each_ref().map(|hasher| hasher.hash_one(key))
    }

    fn walk(&self, mut visit: impl FnMut(Place, &Record)) -> Result<(), BackupError> {
        let mut offset = FIRST_FRAME;
        while offset < self.length() {
            offset = self.visit_frame(offset, &mut visit)?;
        }
        Ok(())
    }

    /// Shows those records of one frame that may have been deleted. Gives the next frame's offset.
    fn visit_frame(
        &self,
        offset: u64,
        mut visit: impl FnMut(Place, &Record),
    ) -> Result<u64, BackupError> {
        if let Ok(found) = self.survey.damage.binary_search_by_key(&offset, |damage| damage.start) {
            return Ok(self.survey.damage[found].end);
        }
        let frame = self.file.frame_at(offset)?.ok_or(BackupError::Changed(offset))?;
        let mut plain = Vec::new();
        let records = frame.records(&mut plain).ok_or(BackupError::Changed(offset))?;
        for (index, record) in (0..).zip(&records) {
            let place = Place { frame: offset, index };
            if self.survey.fate(place) != Fate::Kept {
                visit(place, record);
            }
        }
        Ok(frame.range.end)
    }

    /// Moves `offset` over one frame, and gives the keys that it decides on.
    pub fn read(&self, offset: &mut u64) -> Result<Vec<Entry>, BackupError> {
        let mut entries = Vec::new();
        *offset = self.visit_frame(*offset, |place, record| {
            let is_superseded = self.repeated.contains(record.key)
                && self.latest.get(&self.digest(record.key)).is_some_and(|last| *last > place);
            if !is_superseded {
                let is_in_doubt = self.survey.fate(place) == Fate::InDoubt;
                entries.push(Entry { key: record.key.to_vec(), dump: record.dump(), is_in_doubt });
            }
        })?;
        Ok(entries)
    }

    /// The memory that `read` takes at `offset`, or 0 if that is under a megabyte.
    pub fn size_at(&self, offset: u64) -> u64 {
        self.survey.large_frames.get(&offset).copied().unwrap_or(0)
    }

    /// Cuts the file into at most `parts` stretches of whole frames.
    pub fn cut(&self, parts: usize) -> Vec<Range<u64>> {
        let boundaries = &self.survey.boundaries;
        let every = (boundaries.len() + 1).div_ceil(parts);
        let mut stretches = Vec::new();
        let mut start = FIRST_FRAME;
        for &end in boundaries.iter().skip(every - 1).step_by(every) {
            stretches.push(start..end);
            start = end;
        }
        stretches.push(start..self.length());
        stretches
    }

    pub fn header(&self) -> Header {
        self.file.header
    }

    /// Up to the end of the last frame that counts.
    pub fn length(&self) -> u64 {
        self.survey.length
    }

    pub fn keys(&self) -> u64 {
        self.keys
    }

    /// Its writer did not close it, or its end is lost.
    pub fn is_cut_off(&self) -> bool {
        !self.survey.is_closed
    }

    pub fn damage(&self) -> &[Range<u64>] {
        &self.survey.damage
    }
}

fn filter_for(keys: u64) -> BloomFilter {
    BloomFilter::with_false_pos(MISTAKEN_SHARE).expected_items(keys.max(1) as usize)
}
