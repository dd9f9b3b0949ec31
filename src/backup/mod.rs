//! The backup file. docs/undo.md has the format.

mod copy;
mod frame;
mod reader;
mod writer;

pub use copy::Copy;
pub use frame::{Header, Place};
pub use reader::{Contents, Direction, Reader};
pub use writer::Writer;

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("it is not a slacktide backup")]
    Foreign,
    #[error("it has format version {0}, and this slacktide reads {known}", known = frame::VERSION)]
    Version(u16),
    #[error("it is damaged at byte {0}: a checksum or length is wrong")]
    Damaged(u64),
    #[error("it belongs to another job")]
    NotOurs,
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::keys::Key;

    fn record(number: usize) -> (Key, Copy) {
        (
            format!("key:{number}").into(),
            Copy {
                dump: vec![number as u8; number % 90],
                expires_at: number.is_multiple_of(3).then_some(number as u64 + 1),
            },
        )
    }

    /// Holds records 0 to 299, of which 7 is void.
    fn write(path: &Path) -> Header {
        let header = Writer::create(path, 3).unwrap();
        let (writer, records) =
            (Writer::reopen(path, header).unwrap(), (0..300).map(record).collect::<Vec<_>>());
        let places = writer.append(records.iter().map(|(key, copy)| (key, copy))).unwrap();
        writer.void(&[places[7]]).unwrap();
        writer.close().unwrap();
        header
    }

    fn read(path: &Path, direction: Direction) -> Result<(Vec<(Key, Copy)>, bool), BackupError> {
        let contents = Contents::check(path)?;
        let (mut reader, mut records, mut offset) =
            (Reader::open(path)?, Vec::new(), contents.start(direction));
        while let Some(frame) = reader.step(&contents, &mut offset, direction)? {
            records.extend(frame);
        }
        assert_eq!(contents.records, records.len() as u64);
        Ok((records, contents.is_cut_off))
    }

    #[test]
    fn gives_back_all_but_void_records_in_either_direction() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("backup");
        write(&path);
        let mut expected: Vec<_> = (0..300).filter(|number| *number != 7).map(record).collect();
        assert_eq!(read(&path, Direction::OldestFirst).unwrap(), (expected.clone(), false));
        expected.reverse();
        assert_eq!(read(&path, Direction::NewestFirst).unwrap().0, expected);
    }

    #[test]
    fn every_cut_is_noticed_and_every_flipped_byte_refused() {
        let folder = tempfile::tempdir().unwrap();
        let (path, changed) = (folder.path().join("backup"), folder.path().join("changed"));
        write(&path);
        let whole = std::fs::read(&path).unwrap();
        for at in (0..whole.len()).step_by(7) {
            std::fs::write(&changed, &whole[..at]).unwrap();
            match read(&changed, Direction::OldestFirst) {
                Ok((records, is_cut_off)) => assert!(
                    is_cut_off
                        && records
                            .iter()
                            .take(7)
                            .cloned()
                            .eq((0..7).map(record).take(records.len()))
                ),
                Err(_) => assert!(at < frame::HEADER_BYTES, "cut at {at}"),
            }
            let mut flipped = whole.clone();
            flipped[at] ^= 0x10;
            std::fs::write(&changed, flipped).unwrap();
            assert!(read(&changed, Direction::NewestFirst).is_err(), "flipped at {at}");
        }
    }

    #[test]
    fn a_torn_file_is_mended_and_a_strangers_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let (path, other) = (folder.path().join("backup"), folder.path().join("other"));
        let header = write(&path);
        write(&other);
        assert!(matches!(Writer::reopen(&other, header), Err(BackupError::NotOurs)));
        assert!(Writer::create(&path, 0).is_err());
        let file = std::fs::File::options().write(true).open(&path).unwrap();
        file.set_len(file.metadata().unwrap().len() - 3).unwrap();
        let (key, copy) = record(300);
        Writer::reopen(&path, header).unwrap().append([(&key, &copy)]).unwrap();
        assert_eq!(read(&path, Direction::OldestFirst).unwrap().0.len(), 300);
    }

    #[test]
    fn well_framed_nonsense_is_an_error_and_no_panic() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..20_000 {
            let body: Vec<u8> = (0..random.usize(..60))
                .map(|_| *random.choice(&[0, 0, 0, 1, 2, 255]).unwrap())
                .collect();
            let records = frame::decode_records(&lz4_flex::block::compress_prepend_size(&body));
            assert!(records.is_none_or(|records| records.len() <= body.len() / 16));
            assert!(frame::decode_records(&body).is_none_or(|records| records.len() < 1000));
        }
    }
}
