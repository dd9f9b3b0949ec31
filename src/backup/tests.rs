//! Backups that are written, harmed and read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::*;
use crate::disk::SystemDisk;

fn entry(number: usize) -> Entry {
    let dump = Dump {
        payload: (0..number % 90).map(|byte| (byte * number) as u8).collect(),
        expires_at: number.is_multiple_of(3).then_some(number as u64 + 1),
        memory: number.is_multiple_of(2).then_some(number as u64 + 1),
    };
    Entry { key: format!("key:{number}").into(), dump, is_in_doubt: false }
}

fn entries(numbers: Range<usize>) -> Vec<Entry> {
    numbers.map(entry).collect()
}

fn in_doubt(entry: Entry) -> Entry {
    Entry { is_in_doubt: true, ..entry }
}

struct Scratch {
    path: PathBuf,
    header: Header,
    writer: Writer,
    _folder: tempfile::TempDir,
}

impl Scratch {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("backup");
        let header = Writer::create(&SystemDisk, &path, 3).unwrap();
        let writer = Writer::reopen(&SystemDisk, &path, header, 0).unwrap();
        Self { path, header, writer, _folder: folder }
    }

    /// Three batches of 100 keys, all deleted.
    fn closed() -> Self {
        let scratch = Self::new();
        for first in [0, 100, 200] {
            scratch.delete(&entries(first..first + 100), Fate::Deleted);
        }
        scratch.writer.close().unwrap();
        scratch
    }

    fn copy(&self, entries: &[Entry]) -> Copies {
        self.writer.append(entries.iter().map(|entry| (&entry.key[..], &entry.dump))).unwrap()
    }

    fn delete(&self, entries: &[Entry], fate: Fate) {
        let copies = self.copy(entries);
        self.writer.sync().unwrap();
        self.writer.settle(copies, std::iter::repeat(fate)).unwrap();
    }

    fn change(&self, change: impl FnOnce(&mut Vec<u8>)) -> PathBuf {
        let mut bytes = std::fs::read(&self.path).unwrap();
        change(&mut bytes);
        let changed = self.path.with_extension("changed");
        std::fs::write(&changed, bytes).unwrap();
        changed
    }

    fn length(&self) -> usize {
        self.path.metadata().unwrap().len() as usize
    }
}

fn read(path: &Path, on_damage: OnDamage) -> Result<Vec<Entry>, BackupError> {
    let reader = Reader::open(&SystemDisk, path, on_damage)?;
    let mut entries = Vec::new();
    for mut stretch in reader.cut(3) {
        while stretch.start < stretch.end {
            entries.extend(reader.read(&mut stretch.start)?);
        }
    }
    assert_eq!(reader.keys(), entries.len() as u64);
    Ok(entries)
}

#[test]
fn gives_what_was_deleted_and_marks_what_may_have_been() {
    let scratch = Scratch::new();
    scratch.delete(&entries(0..200), Fate::Deleted);
    scratch.delete(&entries(200..300), Fate::Kept);
    scratch.delete(&entries(300..301), Fate::InDoubt);
    let _unsettled = scratch.copy(&entries(301..303));
    let expected = [entries(0..200), (300..303).map(entry).map(in_doubt).collect()].concat();
    assert_eq!(read(&scratch.path, OnDamage::Refuse).unwrap(), expected);
}

#[test]
fn the_latest_record_that_may_have_been_deleted_decides() {
    let scratch = Scratch::new();
    let version = |number| [Entry { key: b"k".into(), ..entry(number) }];
    scratch.delete(&version(1), Fate::Deleted);
    scratch.delete(&version(2), Fate::Deleted);
    scratch.delete(&version(3), Fate::Kept);
    assert_eq!(read(&scratch.path, OnDamage::Refuse).unwrap(), version(2));
    scratch.delete(&version(4), Fate::InDoubt);
    assert_eq!(read(&scratch.path, OnDamage::Refuse).unwrap(), version(4).map(in_doubt));
}

#[test]
fn a_cut_or_zeroed_tail_costs_only_the_frames_in_it() {
    let scratch = Scratch::closed();
    let mut most = 0;
    for at in (28..scratch.length()).step_by(23) {
        let cut = read(&scratch.change(|bytes| bytes.truncate(at)), OnDamage::Refuse).unwrap();
        assert!(cut.len() >= most);
        most = cut.len();
        assert!(cut.iter().map(|it| &it.dump).eq(entries(0..most).iter().map(|it| &it.dump)));
        assert!(cut.iter().filter(|entry| entry.is_in_doubt).count() <= 100);
        let zeroed = scratch.change(|bytes| bytes[at..].fill(0));
        assert!(read(&zeroed, OnDamage::Refuse).unwrap().len() >= most, "zeros from {at}");
    }
    assert_eq!(most, 300);
}

#[test]
fn damage_in_the_middle_is_refused_or_costs_one_frame() {
    let scratch = Scratch::closed();
    let written: BTreeMap<_, _> = entries(0..300).into_iter().map(|it| (it.key, it.dump)).collect();
    let closing_frame = 25;
    for at in (28..scratch.length() - closing_frame).step_by(23) {
        let flipped = scratch.change(|bytes| bytes[at] ^= 0x10);
        let refusal = read(&flipped, OnDamage::Refuse);
        assert!(matches!(refusal, Err(BackupError::Damaged(_))), "flipped at {at}");
        let rest = read(&flipped, OnDamage::Skip).unwrap();
        assert!(rest.len() > 200, "flipped at {at}");
        assert!(rest.iter().all(|it| written.get(&it.key) == Some(&it.dump)));
    }
}

#[test]
fn a_hole_in_what_was_never_synced_is_part_of_the_tail() {
    let scratch = Scratch::new();
    scratch.delete(&entries(0..100), Fate::Deleted);
    let hole = scratch.length();
    let _unsynced = scratch.copy(&entries(100..400));
    let holed = scratch.change(|bytes| bytes[hole..hole + 512].fill(0));
    assert_eq!(read(&holed, OnDamage::Refuse).unwrap(), entries(0..100));
}

#[test]
fn a_backup_that_is_stored_as_a_value_is_not_taken_for_frames() {
    let inner = Scratch::closed();
    let scratch = Scratch::new();
    let mut stored = entry(1);
    stored.dump.payload = std::fs::read(&inner.path).unwrap();
    scratch.delete(&[stored], Fate::Deleted);
    scratch.writer.close().unwrap();
    assert_eq!(read(&scratch.change(|bytes| bytes[28] ^= 1), OnDamage::Skip).unwrap(), []);
}

#[test]
fn a_torn_file_is_mended_and_a_strangers_or_a_shortened_one_is_left_alone() {
    let scratch = Scratch::closed();
    let reopen = |path: &Path, known| Writer::reopen(&SystemDisk, path, scratch.header, known);
    assert!(matches!(reopen(&Scratch::closed().path, 0), Err(BackupError::NotOurs)));
    assert!(Writer::create(&SystemDisk, &scratch.path, 0).is_err());
    let length = scratch.length();
    let torn = scratch.change(|bytes| bytes.truncate(length - 3));
    assert!(matches!(reopen(&torn, length as u64), Err(BackupError::Shortened)));
    let last = entry(300);
    let _copies = reopen(&torn, 0).unwrap().append([(&last.key[..], &last.dump)]).unwrap();
    assert_eq!(read(&torn, OnDamage::Refuse).unwrap().len(), 301);
}
