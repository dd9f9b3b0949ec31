//! 120 million keys, which take the server through the shrinking of its table.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use slacktide::units::{count, milliseconds};

use crate::peers::{PEER_TIME, python_trial};
use crate::rig::{Cores, MILLION, Rig, arguments, beside, memory, server_on};
use crate::trial::{Trial, heading, print_ratio};
use crate::witness::Witness;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const PREFIX: &str = "dba_";
/// Just enough to make the table double.
const REHASHED_KEYS: u64 = (1 << 23) + 100;
/// A stretch of the purge ends when this part of the keys is left. The last eighth is in detail.
const STRETCHES: [f64; 9] = [0.75, 0.5, 0.25, 0.125, 0.1, 0.05, 0.01, 0.001, 0.0];

struct Moment {
    at: Instant,
    keys_left: u64,
    sidecar_megabytes: f64,
}

/// Runs `work`, with a look every second and one at the end.
fn traced<T>(
    rig: &Rig,
    witness: &mut Witness,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, Vec<Moment>)> {
    let mut moments = Vec::new();
    let look = || -> Result<Moment> {
        let sidecar_megabytes = memory(rig.sidecar.presence.pid, "VmRSS")?;
        Ok(Moment { at: Instant::now(), keys_left: rig.size()? - rig.live_keys, sidecar_megabytes })
    };
    let every_second = || {
        std::thread::sleep(SECOND);
        witness.look()?;
        look().map(|moment| moments.push(moment))
    };
    let outcome = beside(every_second, work)?;
    moments.push(look()?);
    Ok((outcome, moments))
}

fn print_stretch(trial: &Trial, name: &str, span: &Range<Instant>, sidecar_megabytes: f64) {
    let all = trial.samples.within(span);
    println!(
        "| {name} | {} | {:.2} | {:.0} | {sidecar_megabytes:.1} |",
        trial.seconds_over(span),
        milliseconds(all.quantile(0.99)),
        milliseconds(all.quantile(1.0)),
    );
}

fn print_stretches(trial: &Trial, witness: &Witness, moments: &[Moment], keys: u64) {
    println!(
        "\n| Until this many are left | seconds over target | p99, ms | longest wait, ms | sidecar, MB |"
    );
    println!("|---|--:|--:|--:|--:|");
    let when = |part: f64| {
        let moment = moments.iter().find(|it| it.keys_left as f64 <= part * keys as f64);
        moment.expect("no key is left at the end")
    };
    let mut start = trial.work.span.start;
    for moment in STRETCHES.map(when) {
        let span = std::mem::replace(&mut start, moment.at)..moment.at;
        if !span.is_empty() {
            print_stretch(trial, &count(moment.keys_left), &span, moment.sidecar_megabytes);
        }
    }
    let last_eighth = when(0.125).at..trial.work.span.end;
    print_stretch(trial, "The last eighth", &last_eighth, when(0.0).sidecar_megabytes);
    let before = trial.work.span.start..last_eighth.start;
    witness.print(trial, &[("Before the last eighth", before), ("The last eighth", last_eighth)]);
}

/// What clients get of a rehash that no job has a part in.
fn rehash_with_no_job(rig: &Rig) -> Result<()> {
    rig.populate(PREFIX, REHASHED_KEYS - MILLION)?;
    println!("\nwhile the server rehashes by itself:");
    Trial::no_job(rig, MINUTE / 5).map(drop)
}

/// Takes the number of millions as an argument, and `spare` for a server with spare cores.
pub fn run() -> Result<()> {
    let keys = arguments().find_map(|it| it.parse().ok()).unwrap_or(120) * MILLION;
    let cores = if arguments().any(|it| it == "spare") { Cores::Spare } else { Cores::One };
    let mut rig = Rig::over(server_on(cores, "")?, MILLION)?;
    rig.dead_prefix = PREFIX;
    rig.populate(PREFIX, keys)?;
    rig.finish_rehashing()?;
    heading();
    let usual = python_trial(&rig, "scan_unlink", 500, PEER_TIME)?;
    let keys = keys - usual.work.keys;
    let length = MINUTE.mul_f64((keys as f64 / 120e6).max(0.2));
    Trial::no_job(&rig, length)?;
    let purge = format!("purge --prefix {PREFIX} --execute");
    let mut witness = Witness::of(&rig)?;
    let (ours, moments) =
        traced(&rig, &mut witness, || Trial::slacktide(&rig, "slacktide", &purge))?;
    ensure!(ours.work.keys == keys && rig.size()? == MILLION, "the wrong keys were deleted");
    print_stretches(&ours, &witness, &moments, keys);
    println!("\nlate requests in each second, in 1,000: {:?}", ours.late_by_second());
    print_ratio(ours.rate(), &usual);
    rehash_with_no_job(&rig)
}
