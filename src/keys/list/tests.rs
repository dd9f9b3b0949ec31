use std::io;

use proptest::prelude::*;

use super::*;
use crate::keys::{Key, Name, write_line};
use crate::testing::seeded;

#[derive(Debug, Default)]
struct Found {
    keys: Vec<Key>,
    doubts: Vec<Doubt>,
}

impl ListSink for Found {
    fn key(&mut self, key: &[u8]) -> io::Result<()> {
        self.keys.push(key.into());
        Ok(())
    }

    fn doubt(&mut self, doubt: &Doubt) -> io::Result<()> {
        self.doubts.push(doubt.clone());
        Ok(())
    }
}

fn read(text: &[u8], column: Option<&str>, format: Option<ListFormat>) -> Result<Found, String> {
    let mut found = Found::default();
    import(text, column, format, 0, &mut found).map_err(|error| error.to_string())?;
    Ok(found)
}

fn log_of(keys: &[Key]) -> Vec<u8> {
    let mut log = Vec::new();
    for key in keys {
        write_line(&mut log, key);
    }
    log
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_bytes_give_an_error_or_keys_that_can_be_stored(
        bytes in prop::collection::vec(prop::sample::select(&b"\"\"\\\\xnaf01),;\t \n\n\r\0\xef\xbb\xbf"[..]), 0..24),
        column in prop::sample::select(&[None, None, Some("a"), Some("2")][..]),
    ) {
        if let Ok(found) = read(&bytes, column, None) {
            let log = log_of(&found.keys);
            let mut stored = ListReader::new(&log[..]);
            let keys: Vec<Key> = std::iter::from_fn(|| stored.next_key().unwrap()).collect();
            prop_assert_eq!(keys, found.keys);
        }
    }

    #[test]
    fn reads_back_what_a_log_wrote(binary in any::<Vec<Key>>(), text in any::<Vec<String>>()) {
        let keys: Vec<Key> = text.into_iter().map(Into::into).chain(binary).collect();
        for format in [None, Some(ListFormat::Quoted)] {
            prop_assert_eq!(&read(&log_of(&keys), None, format).unwrap().keys, &keys);
        }
    }

    #[test]
    fn reads_back_what_a_spreadsheet_wrote(
        keys in prop::collection::vec("[a-c]([a-c,;\"\t é]{0,6}|\n)[a-c]", 1..8),
        delimiter in prop::sample::select(&b",;\t"[..]),
    ) {
        let mut sheet = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
        sheet.write_record(["Owner", "Key"]).unwrap();
        for key in &keys {
            sheet.write_record(["a, b; c", key]).unwrap();
        }
        let found = read(&sheet.into_inner().unwrap(), None, None).unwrap();
        prop_assert_eq!(found.keys, keys.into_iter().map(Key::from).collect::<Vec<_>>());
    }
}

#[test]
fn each_form_gives_the_same_keys() {
    let utf16 = "\u{feff}Key\tOwner\r\na:1\tx\r\nb 2\ty\r\n".encode_utf16();
    let utf16: Vec<u8> = utf16.flat_map(u16::to_le_bytes).collect();
    for (text, column) in [
        (&b"a:1\nb 2\n"[..], None),
        (b"\xef\xbb\xbfa:1\r\n\r\n  \r\n\"b 2\" ", None),
        (b" 9) \"a:1\"\n10) \"b 2\"\n", None),
        (b"key\na:1\nb 2\n", None),
        (b"key,owner\r\na:1,\"x, y\"\r\n,\r\n\"b 2\",y\r\n", None),
        (b"key,owner\na:1,x\n\xef\xbb\xbfkey,owner\nb 2,y\n", None),
        (b"key,owner\ra:1,x\rb 2,y\r", None),
        (b"\nOwner;Key\nx,y;a:1\ny;b 2", None),
        (b"database,type,key\n0,string,a:1\n0,hash,b 2\n", None),
        (&utf16, None),
        (b"sep=;\nStale keys\nOwner;Redis name\nx;a:1\ny;b 2\n", Some("redis name")),
        (b"x\ta:1\ny\tb 2\n", Some("2")),
        (b"\"a:1\"\n\"b 2\"\n", Some("1")),
    ] {
        let keys = read(text, column, None).map(|found| found.keys);
        assert_eq!(keys, Ok(vec![b"a:1".into(), b"b 2".into()]), "{}", text.escape_ascii());
    }
}

#[test]
fn a_line_that_is_unreadable_or_can_be_read_two_ways_is_named() {
    for (line, cause) in [
        (&b"\"open"[..], "never closed"),
        (b"\"a\",\"b\"", "--column"),
        (b"\"\\xZ1\"", "hex"),
        (b"a\0b\0", "NUL"),
        (b"a\rb", "carriage return"),
        (b"a ", "a space"),
        ("a\u{a0}".as_bytes(), "no-break space"),
        ("\u{200b}a".as_bytes(), "U+200B"),
        (b"\"user:1\"", "--list-format raw"),
        ("\"用户\"".as_bytes(), "--list-format raw"),
        (b"2) 1) \"a\"", "redis-cli --scan"),
        (b"2) (empty array)", "redis-cli --scan"),
        (b"owner,key", "--column key"),
    ] {
        let error = read(&[b"fine\n\n", line].concat(), None, None).unwrap_err();
        assert!(error.starts_with("line 3: ") && error.contains(cause), "{error}");
    }
    assert!(read(&vec![b'a'; 5 << 20], None, None).unwrap_err().contains("4 MiB"));
}

#[test]
fn a_row_whose_key_cannot_be_told_is_named() {
    for (row, cause) in [
        ("0,a,b", "this one has 3"),
        ("0", "this one has 1"),
        ("0,", "empty"),
        ("3,a", "db 3"),
        ("0, a", "space"),
    ] {
        for (end, last) in [("\n", "\n"), ("\r\n", "\r\n"), ("\r\n", ""), ("\n", "")] {
            let text = ["db,key", "0,\"x", "y\"", "", row].join(end) + last;
            let error = read(text.as_bytes(), None, None).unwrap_err();
            assert!(error.starts_with("line 5: ") && error.contains(cause), "{text:?}: {error}");
        }
    }
    let error = read(b"a,b\n1,2\n", Some("key"), None).unwrap_err();
    assert!(error.contains("the first row has a, b"), "{error}");
    let unclosed = [&b"key\n\""[..], &b"a\n".repeat(3 << 20)].concat();
    assert!(read(&unclosed, None, None).unwrap_err().contains("never closed"));
}

#[test]
fn a_format_settles_what_quotes_and_spaces_mean() {
    let keys = |text, format| read(text, None, Some(format)).unwrap().keys;
    assert_eq!(keys(b"key\n\"a\"\nb \n", ListFormat::Raw), [&b"key"[..], b"\"a\"", b"b "]);
    assert_eq!(keys(b"key\n\"a\"\n", ListFormat::Quoted), [&b"key"[..], b"a"]);
}

#[test]
fn a_line_that_may_hold_another_name_has_that_as_a_rival() {
    for (line, rival) in [
        (&b"billing;mail:1;stale"[..], "mail:1"),
        (b"x,two words", "two words"),
        (b"DEL mail:1", "mail:1"),
        (b"1) mail:1", "mail:1"),
        (b"[\"mail:1\", \"mail:2\"]", "mail:2"),
        ("“mail:1”".as_bytes(), "mail:1"),
        ("a\u{a0}b".as_bytes(), "a b"),
        ("ma\u{ad}il".as_bytes(), "mail"),
        (b"caf\xe9", "café"),
        (b"tenant|user:1,5", "tenant|user:1"),
        (b"5,\"user:a,b\"", "user:a,b"),
        (br"\x00user:1", "\0user:1"),
        (b"\"a b\"", "\"a b\""),
    ] {
        let doubts = read(line, None, None).unwrap().doubts;
        assert!(doubts[0].rivals.contains(&Name(rival.into())), "{doubts:?}");
    }
    assert_eq!(read("mail:1\n用户:{2}\n".as_bytes(), None, None).unwrap().doubts, []);
}
