//! A printed command, read by a real shell and by the real parser, asks for the job that it shows.

use std::ffi::OsString;
use std::io::Write;
use std::num::{NonZeroU32, NonZeroU64};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::{Command as Process, Stdio};

use clap::{FromArgMatches, ValueEnum};
use proptest::collection::vec;
use proptest::option::of as maybe;
use proptest::prelude::*;
use proptest::sample::select;

use super::arguments::{Arguments, Command};
use super::help;
use crate::jobs::{Expiry, Limits, Restore, Spec, Task};
use crate::keys::{CommandLine, Glob, KeyType, Name, Selection};
use crate::sample::SampleOptions;
use crate::testing::seeded;
use crate::units::{Percent, Size, Span};
use crate::upstream::{Access, Address, Endpoint, TlsFiles, TlsOptions};

/// What shells, clap, globs and the quoted spelling each give a meaning to.
const AWKWARD: [&str; 36] = [
    "\0", "\n", "\r", "\t", " ", "'", "\"", "\\", "\\x41", "`", "$", "$(a)", "!", "!!", "^", "#",
    "~", "*", "?", "[a]", "{a,b}", ";", "&", "|", "<", ">", "-", "--all", "=", "%", "@", "用户",
    "é", "\u{a0}", "\u{202e}", "a:",
];

fn bytes() -> impl Strategy<Value = Vec<u8>> {
    let piece = prop_oneof![
        4 => select(&AWKWARD[..]).prop_map(Vec::from),
        1 => any::<u8>().prop_map(|byte| vec![byte]),
    ];
    vec(piece, 1..5).prop_map(|pieces| pieces.concat())
}

fn text() -> impl Strategy<Value = String> {
    bytes().prop_map(|bytes| String::from_utf8_lossy(&bytes).replace('\0', "0"))
}

fn path() -> impl Strategy<Value = PathBuf> {
    bytes().prop_map(|mut name| {
        name.retain(|byte| ![0, b'/'].contains(byte));
        OsString::from_vec([b"/a", &name[..]].concat()).into()
    })
}

fn globs() -> impl Strategy<Value = Vec<Glob>> {
    let valid = |texts: Vec<Vec<u8>>| {
        texts.into_iter().filter_map(|text| Glob::try_from(Name(text)).ok()).collect()
    };
    vec(bytes(), 0..3).prop_map(valid)
}

fn choice<T: ValueEnum + std::fmt::Debug + 'static>() -> impl Strategy<Value = T> {
    select(T::value_variants())
}

fn key_type() -> impl Strategy<Value = KeyType> {
    select(&["string", "zset", "ReJSON-RL", "MBbloom--"][..]).prop_map(|name| name.parse().unwrap())
}

fn span() -> impl Strategy<Value = Span> {
    let unit = select(&["ns", "us", "ms", "s", "m", "h"][..]);
    (1..100_000u32, unit).prop_map(|(number, unit)| format!("{number}{unit}").parse().unwrap())
}

fn size() -> impl Strategy<Value = Size> {
    (0..5000u64, select(&[1, 1000, 1024, 1_000_000, 1 << 30][..]))
        .prop_map(|(number, unit)| Size(number * unit))
}

fn percent() -> impl Strategy<Value = Percent> {
    (0.0..100.0f64).prop_map(|percent| format!("{percent}%").parse().unwrap())
}

prop_compose! {
    fn selection()(
        (prefix, patterns, exclude) in (vec(bytes().prop_map(Name), 0..3), globs(), globs()),
        (keys_from, column, list_format) in (maybe(path()), maybe(text()), maybe(choice())),
        (key_type, idle_over, larger_than) in (maybe(key_type()), maybe(span()), maybe(size())),
        [all, no_ttl, trust_idle] in any::<[bool; 3]>(),
        db in maybe(0..3u32),
    ) -> Selection {
        Selection {
            prefix, patterns, keys_from, column, list_format, all, exclude, key_type, no_ttl,
            idle_over, trust_idle, larger_than, db,
        }
    }
}

prop_compose! {
    fn limits()(
        (limit, max_rate) in any::<(Option<NonZeroU64>, Option<NonZeroU32>)>(),
        (max_share, scan_on, watch_for) in (maybe(percent()), choice(), maybe(span())),
        [if_unused, accept_unseen] in any::<[bool; 2]>(),
    ) -> Limits {
        Limits { limit, max_rate, max_share, scan_on, if_unused, watch_for, accept_unseen }
    }
}

prop_compose! {
    fn spec()(
        task in select(&[Task::Purge, Task::Expire, Task::Sample, Task::Restore][..]),
        (select, limits) in (selection(), limits()),
        (log, backup, file) in (maybe(prop_oneof![path(), Just("-".into())]), maybe(path()), path()),
        (ttl, jitter, size) in (span(), maybe(percent()), choice()),
        samples in any::<Option<NonZeroU64>>(),
        (backup_max_size, size_step, size_max) in (maybe(size()), maybe(size()), maybe(size())),
        [execute, shorten, full, replace, skip_damaged, allow_eviction] in any::<[bool; 6]>(),
    ) -> Spec {
        let plain = Spec::new(task, select, limits);
        let change = Spec { execute, log, ..plain.clone() };
        let sample = SampleOptions { samples, full, size, size_step, size_max };
        let restore = Restore { file, replace, skip_damaged, allow_eviction };
        match task {
            Task::Purge => Spec { backup, backup_max_size, ..change },
            Task::Expire => Spec { expire: Some(Expiry { ttl, jitter, shorten }), ..change },
            Task::Sample => Spec { sample: Some(sample), ..plain },
            Task::Restore => Spec { restore: Some(restore), ..change },
        }
    }
}

prop_compose! {
    fn access()(
        url in select(&["h:1", "rediss://[::1]:2", "redis+sentinel://a,b:1/main", "unix:///s"][..]),
        (user, db, socket) in (maybe(text()), 0..3u32, path()),
        (password_file, ca, cert, key) in (maybe(path()), maybe(path()), maybe(path()), maybe(path())),
        (sentinel_password_file, server_name) in (maybe(path()), maybe(text())),
        (pins, is_insecure) in (vec(any::<[u8; 32]>(), 0..3), any::<bool>()),
    ) -> Access {
        let mut address = Address { user, db, ..url.parse().unwrap() };
        if let [Endpoint::Unix(path)] = &mut address.endpoints[..] {
            *path = socket;
        }
        let pins = pins.iter().map(|pin| hex::encode(pin).parse().unwrap()).collect();
        let tls = TlsOptions { files: TlsFiles { ca, cert, key }, server_name, pins, is_insecure };
        Access { password_file, sentinel_password_file, tls, ..address.into() }
    }
}

/// The arguments that a program gets when `line` is typed at the prompt of `shell`.
fn through(shell: &str, line: &str) -> Vec<OsString> {
    // Bash expands history only where it is told to, or is interactive.
    let setup =
        if shell == "bash" { "set -o history -o histexpand; shopt -s failglob" } else { "" };
    let script = format!("{setup}\nslacktide() {{ printf '%s\\0' slacktide \"$@\"; }}\n{line}\n");
    let folder = tempfile::tempdir().unwrap();
    let mut process = Process::new(shell);
    process.env_clear().current_dir(&folder).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = process.spawn().unwrap();
    child.stdin.take().unwrap().write_all(script.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let words = output.stdout.strip_suffix(b"\0").unwrap_or_else(|| panic!("{shell}: {line}"));
    words.split(|byte| *byte == 0).map(|word| OsString::from_vec(word.into())).collect()
}

fn parse(words: Vec<OsString>) -> (Spec, Access) {
    let matches = help::command().try_get_matches_from(words).unwrap();
    let Command::Job(job) = Arguments::from_arg_matches(&matches).unwrap().command else {
        panic!("it starts no job");
    };
    let (spec, attach) = job.into_spec();
    let flags = attach.upstream;
    let tls = TlsOptions {
        files: TlsFiles { ca: flags.tls_ca, cert: flags.tls_cert, key: flags.tls_key },
        server_name: flags.tls_server_name,
        pins: flags.tls_pin,
        is_insecure: flags.tls_insecure == Some(true),
    };
    let access = Access {
        address: flags.upstream.unwrap().reveal().parse().unwrap(),
        password_file: flags.password_file,
        password_command: flags.password_command,
        sentinel_password_file: flags.sentinel_password_file,
        tls,
    };
    (spec, access)
}

/// The order of a selection's names has no meaning, and quoted ones come last.
fn in_order(mut spec: Spec) -> Spec {
    spec.select.prefix.sort_by_key(|name| name.0.clone());
    spec.select.patterns.sort_by_key(|glob| glob.text().0.clone());
    spec.select.exclude.sort_by_key(|glob| glob.text().0.clone());
    spec
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_job_survives_bash(spec in spec(), access in access()) {
        let line = CommandLine::slacktide().then(&spec.command()).then(&access.flags()).to_string();
        prop_assert!(!line.contains(char::is_control) && !line.contains('\u{202e}'), "{line:?}");
        let (read, read_access) = parse(through("bash", &line));
        prop_assert_eq!((in_order(read), read_access), (in_order(spec), access), "{}", line);
    }

    #[test]
    fn any_name_survives_a_posix_shell(select in selection()) {
        let select = Selection { keys_from: None, column: None, ..select };
        let spec = Spec::new(Task::Purge, select, Limits::default());
        let line = CommandLine::slacktide().then(&spec.command()).option("upstream", Some("h:1"));
        let (read, _) = parse(through("/bin/sh", &line.to_string()));
        prop_assert_eq!(in_order(read), in_order(spec), "{}", line);
    }
}
