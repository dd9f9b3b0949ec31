//! This build beside another one of slacktide, in turns, on one server.

use std::process::Command;

use anyhow::{Context, Result};
use slacktide::demo::Sidecar;

use crate::conditions::half_with_ttl;
use crate::purge::{PURGE, refill};
use crate::rig::{MILLION, Rig, arguments};
use crate::trial::{Trial, heading, median, timed};

const ROUNDS: usize = 6;

type Fill = fn(&Rig) -> Result<()>;

/// `FILE` stands for a new file.
const CASES: [(&str, &str, Fill); 7] = [
    ("purge", PURGE, refill),
    ("list", "purge --keys-from LIST --execute", refill),
    ("--no-ttl", "purge --prefix dead: --no-ttl --execute", half_with_ttl),
    ("expire", "expire --prefix dead: --ttl 7d --execute", half_with_ttl),
    ("dry run, --no-ttl", "purge --prefix dead: --no-ttl", half_with_ttl),
    ("--log", "purge --prefix dead: --execute --log FILE", refill),
    ("--backup", "purge --prefix dead: --execute --backup FILE", refill),
];

/// The first argument names the other program. Any more pick cases by their names.
pub fn run() -> Result<()> {
    let mut arguments = arguments();
    let other = arguments.next().context("name the other build's program")?;
    let picked: Vec<String> = arguments.collect();
    let mut rig = Rig::start(MILLION)?;
    let mut state_dir = tempfile::tempdir()?;
    let mut serve = Command::new(other);
    serve.args(["serve", "--upstream", &rig.direct, "--target", "1ms"]);
    let mut sidecar = Sidecar::start(&mut serve, state_dir.path())?;
    let files = tempfile::tempdir()?;
    let list = files.path().join("list");
    let file = files.path().join("file");
    std::fs::write(
        &list,
        (0..MILLION).map(|number| format!("dead:{number}\n")).collect::<String>(),
    )?;

    heading();
    let mut results = Vec::new();
    for (name, words, fill) in CASES {
        if !picked.is_empty() && !picked.iter().any(|case| case == name) {
            continue;
        }
        let words =
            words.replace("LIST", &list.to_string_lossy()).replace("FILE", &file.to_string_lossy());
        let mut rates = [Vec::new(), Vec::new()];
        for turn in 0..2 * ROUNDS {
            fill(&rig)?;
            std::fs::remove_file(&file).ok();
            let label = format!("{name}, {}", ["this build", "the other"][turn % 2]);
            let job = || timed(|| Ok(rig.job(&words)?.matched));
            rates[turn % 2].push(Trial::run(&rig, &label, &rig.proxy(), job)?.rate());
            std::mem::swap(&mut rig.sidecar, &mut sidecar);
            std::mem::swap(&mut rig.state_dir, &mut state_dir);
        }
        results.push((name, rates.map(median)));
    }
    println!("\n| Job | This build, keys/s | The other | Ratio |\n|---|--:|--:|--:|");
    for (name, [ours, theirs]) in results {
        println!("| {name} | {ours:.0} | {theirs:.0} | {:.2} |", ours / theirs);
    }
    Ok(())
}
