//! Key lists as people have them.

use serde_json::json;

use crate::support::{Ask, Stack};

fn utf_16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn each_form_deletes_the_keys_that_it_names() {
    let stack = Stack::filled(0);
    let forms: [(Vec<u8>, &str); 9] = [
        (" 1) \"u:1\"\n 2) \"u,2\"\n10) \"\\xc3\\xa9\"\n".into(), ""),
        ("key,size\nu:1,5\n\"u,2\",6\né,7\n".into(), ""),
        ("\u{feff}\"Size\";\"Key\"\r\n5;\"u:1\"\r\n6;\"u,2\"\r\n7;é".into(), ""),
        (utf_16("\u{feff}id\tname\r\n1\tu:1\r\n2\tu,2\r\n3\té\r\n"), "--column name"),
        ("Report\n\nsep=;\nid;name\n1;u:1\n2;u,2\n3;é\n".into(), "--column name"),
        ("5,u:1\n6,\"u,2\"\n7,é\n".into(), "--column 2"),
        ("database,type,key\n0,string,u:1\n0,string,\"u,2\"\n0,string,é\n".into(), ""),
        ("\"u:1\"\n\"u,2\"\n\"é\"\n".into(), "--list-format quoted"),
        ("u:1\nu,2\nu:1\né\né\n".into(), ""),
    ];
    for (list, flags) in forms {
        stack.server.run("MSET u:1 v u,2 v é v");
        stack.write("list", &list);
        let form = list.escape_ascii();
        assert_eq!(stack.job(&format!("purge --keys-from list {flags}"))["matched"], 3, "{form}");
        let report = stack.job(&format!("purge --keys-from list {flags} --execute"));
        let counts = ["scanned", "changed", "missing"].map(|field| report[field].as_u64().unwrap());
        assert_eq!((counts, stack.server.size()), ([3, 3, 0], 100), "{form}");
    }
}

#[test]
fn a_list_that_may_be_misread_stops_before_any_change() {
    let stack = Stack::filled(3);
    stack.server.run(r#"MSET '"a b"' v 'a b' v owner v b,owner v"#);
    for (list, flags, cause) in [
        ("dead:0\ndead:1\u{a0}\n", "", "line 2: a no-break space"),
        ("dead:0\nde\u{200b}ad:1\n", "", "line 2: there is no key"),
        ("name,size\ndead:0,5\n", "", "Give --column"),
        ("dead:0\ndead:1;dead:2\n", "", "one name on each line"),
        ("dead:0\n'dead:1',\n", "", "there is dead:1"),
        ("dead:0\n\"dead:1\"\n", "", "--list-format raw if the quotes belong"),
        ("dead:0\n\"a b\"\n", "", "line 2: its quotes may be part of the name"),
        ("1) \"0\"\n2) 1) \"dead:0\"\n", "", "redis-cli --scan"),
        ("key,size\ndead:0,5\ndead:1\n", "", "line 3: the first row has 2 cells"),
        ("db,key\n0,dead:0\n2,dead:1\n", "", "line 3: this key is in db 2"),
        ("key,note\ndead:0,\"5 inch\ndead:1,x\n", "", "line 2: a quote here takes in"),
        ("key\tnote\ndead:0\t\"a\ndead:1\tb\"\n", "", "line 2: a quote here takes in"),
        ("key\n\"dead:0\ndead:1\n", "", "line 2: a quote here takes in"),
        ("dead:0,5\nkey,size\ndead:1,5\n", "--column key", "line 1: it stands above the header"),
        ("id,owner\n1,dead:0\n", "--column 2", "line 1: owner may be a heading"),
        ("\"dead:0\",\"dead:1\"\n", "--column 1", "the key dead:1 exists too"),
        ("a,key\nb,owner\n", "", "line 2: it may be part of a table"),
        ("name,size\ndead:0,5\n", "--column key", "the first row has name, size"),
    ] {
        stack.write("list", list);
        for mode in ["", "--execute"] {
            stack.run(&format!("purge --keys-from list {flags} {mode}")).exits(1).says(cause);
        }
        assert_eq!(stack.server.size(), 107, "{list}");
    }
}

#[test]
fn the_format_settles_whether_quotes_belong_to_a_name() {
    let stack = Stack::new();
    stack.write("list", "\"u:1\"\n");
    for (format, left) in [("raw", "u:1"), ("quoted", "\"u:1\"")] {
        stack.server.run(r#"MSET '"u:1"' v u:1 v"#);
        stack.job(&format!("purge --keys-from list --list-format {format} --execute"));
        assert_eq!(stack.server.keys(), [left]);
    }
}

#[test]
fn a_list_with_no_keys_is_pointed_out() {
    let stack = Stack::new();
    for list in ["", "\n", "key,size\n"] {
        stack.write("list", list);
        stack.run("purge --keys-from list --execute").exits(0).says("the list names no key");
    }
}

#[test]
fn keys_that_are_not_there_are_named_as_not_found() {
    let stack = Stack::filled(2);
    stack.write("list", "dead:0\nabsent:1\ndead:1\nabsent:1\n");
    let dry_run = stack.job("purge --keys-from list");
    assert_eq!(
        (&dry_run["missing"], &dry_run["missing_examples"]),
        (&json!(1), &json!(["absent:1"]))
    );
    let said =
        stack.run("apply 1").exits(0).says("1 key of the list not found, such as:\n  absent:1");
    assert!(!said.stdout.contains("gone"));
}
