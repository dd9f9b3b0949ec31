//! Purges, one after another, under seeded faults. `SOAK_FAULTS` and `SOAK_SEED` make other runs.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use slacktide::demo::{Sidecar, free_port};

use crate::soak_servers::Servers;
use crate::stand_ins::delayed;
use crate::support::{Home, descriptors, eventually, memory};

const DEAD: usize = 9000;
const KEPT: usize = 500;
/// Long enough for a fault to meet it in the middle.
const PURGE: &str = "purge --prefix dead: --execute --max-rate 3500 --detach";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fault {
    KillSidecar,
    FillDisk,
    CutConnections,
    RestartPrimary,
    KillPrimaryUntilReplaced,
    FailOver,
    Reshard,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Each key's value is its name. The kept ones come as near to the selection as they can.
fn kept() -> Vec<String> {
    let stems = ["dead", "dea:", "Dead:", "xdead:", "live:"].iter().cycle();
    let mut names: Vec<String> =
        (0..KEPT).zip(stems).map(|(n, stem)| format!("{stem}{n}")).collect();
    names.sort();
    names
}

fn dead() -> Vec<String> {
    (0..DEAD).map(|number| format!("dead:{number}")).collect()
}

/// Sends pipelines until the connection ends. Each reply must be the right one or an error.
fn converse(address: &str, is_over: &AtomicBool, right: &mut u64) -> io::Result<()> {
    let (mut stream, kept) = (TcpStream::connect(address)?, kept());
    let mut lines = BufReader::new(stream.try_clone()?);
    let mut line = || {
        let mut line = String::new();
        lines.read_line(&mut line)?;
        line.strip_suffix("\r\n").map(String::from).ok_or(io::Error::other("closed"))
    };
    for (round, keys) in kept.chunks(10).cycle().enumerate() {
        if is_over.load(Relaxed) {
            break;
        }
        let asked =
            keys.iter().flat_map(|key| [("GET", key.clone()), ("ECHO", format!("{round}{key}"))]);
        let requests: String =
            asked.clone().map(|(verb, word)| format!("{verb} {word}\r\n")).collect();
        stream.write_all(requests.as_bytes())?;
        for (_, expected) in asked {
            let header = line()?;
            if !header.starts_with('-') {
                assert_eq!((header, line()?), (format!("${}", expected.len()), expected));
                *right += 1;
            }
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

struct Soak {
    sidecar: Sidecar,
    servers: Servers,
    home: Home,
    serve: String,
    random: Rng,
    /// The most that one shard has been seen to have.
    ranges: usize,
    lanes: usize,
}

fn start_sidecar(home: &Home, serve: &str) -> Sidecar {
    Sidecar::start(&mut home.limited("-f unlimited", serve), &home.state_dir()).unwrap()
}

impl Soak {
    fn inject(&mut self, fault: Fault, job: usize) {
        match fault {
            Fault::KillSidecar => {
                self.sidecar.process.kill();
                self.sidecar = start_sidecar(&self.home, &self.serve);
                self.home.keep_going(job);
            }
            Fault::FillDisk => {
                self.limit_files(&self.random.clone().u32(..300).to_string());
                self.home.await_job(job, "the job to stop", |job| job["state"] != "running");
                self.limit_files("unlimited");
                if self.home.report(job)["state"] != "done" {
                    self.home.job(&format!("resume {job} --detach"));
                }
            }
            Fault::CutConnections => self.servers.cut_connections(),
            Fault::RestartPrimary => self.servers.restart_primary(&mut self.random),
            Fault::KillPrimaryUntilReplaced => self.servers.replace_primary(&mut self.random),
            Fault::FailOver => self.servers.fail_over(&mut self.random),
            Fault::Reshard => self.servers.reshard(&mut self.random),
        }
    }

    /// A limit on the size of files stands in for a full disk.
    fn limit_files(&self, bytes: &str) {
        let flags = [format!("--pid={}", self.sidecar.presence.pid), format!("--fsize={bytes}:")];
        assert!(Command::new("prlimit").args(flags).status().unwrap().success());
    }

    /// Runs one purge to its end, with faults from `plan` for as long as it runs.
    fn round(&mut self, job: usize, plan: &mut Vec<Fault>) {
        let flags = ["", "--backup savedN", "--no-ttl --log logN"][job % 3];
        let flags = flags.replace('N', &job.to_string());
        self.servers.fill(&dead());
        assert_eq!(self.home.job(&format!("{PURGE} {flags}"))["id"], job);
        loop {
            let before = self.home.report(job)["changed"].clone();
            let has_moved =
                |now: &serde_json::Value| now["state"] != "running" || now["changed"] != before;
            let report = self.home.await_job(job, "progress", has_moved);
            if report["state"] == "done" {
                break;
            }
            assert_eq!(report["state"], "running", "{report}");
            self.note_parallelism(job);
            if let Some(fault) = plan.pop() {
                println!("job {job} {flags}: {fault:?}");
                self.inject(fault, job);
            }
        }
        assert_eq!(self.servers.keys(), kept());
        if flags.contains("--log") {
            let mut logged = self.home.sorted_lines(&format!("log{job}"));
            logged.dedup();
            assert_eq!(logged.len(), DEAD);
        } else if flags.contains("--backup") {
            let upstream = format!("--state-dir restores --upstream {}", self.servers.address());
            self.home.job(&format!("restore saved{job} --execute {upstream}"));
            assert_eq!(self.servers.keys().len(), DEAD + KEPT);
        }
    }

    fn note_parallelism(&mut self, job: usize) {
        let state = std::fs::read(self.home.path(&format!("state/jobs/{job}/state.json"))).unwrap();
        let state: serde_json::Value = serde_json::from_slice(&state).unwrap();
        let parts = state["job"]["passes"]["list"][0]["parts"].as_array();
        self.ranges = self.ranges.max(parts.map_or(0, Vec::len));
        // One more connection keeps watch.
        self.lanes = self.lanes.max(self.servers.most_job_connections().saturating_sub(1));
    }

    /// Resident kB and open descriptors.
    fn footprint(&self) -> (u64, usize) {
        (memory(self.sidecar.presence.pid), descriptors(self.sidecar.presence.pid))
    }

    fn run(&mut self, kinds: &[Fault]) {
        let faults = setting("SOAK_FAULTS", kinds.len() as u64 + 3) as usize;
        let mut plan: Vec<Fault> = kinds.iter().copied().cycle().take(faults).collect();
        self.random.shuffle(&mut plan);
        // The last sidecar lives through half of the other faults, so that a leak would show.
        let (mut first, others): (Vec<_>, Vec<_>) =
            plan.iter().partition(|it| **it == Fault::KillSidecar);
        let mut last = others[..others.len() / 2].to_vec();
        first.extend(&others[last.len()..]);
        self.random.shuffle(&mut first);
        let mut jobs = 1..;
        while !first.is_empty() {
            self.round(jobs.next().unwrap(), &mut first);
        }
        let before = self.footprint();
        while !last.is_empty() {
            self.round(jobs.next().unwrap(), &mut last);
        }
        // A connection or two may be between a close and a reopening.
        eventually("descriptors to be closed", || self.footprint().1 <= before.1 + 4);
        let after = self.footprint();
        println!("{faults} faults; kB and descriptors went from {before:?} to {after:?}");
        println!("up to {} ranges and {} lanes on a shard", self.ranges, self.lanes);
        assert!(self.ranges >= 8 && self.lanes >= 4);
        assert!(after.0 < before.0 + 12_000);
    }
}

fn soak(servers: Servers, kinds: &[Fault]) {
    let (home, listen) = (Home::new(), format!("127.0.0.1:{}", free_port()));
    servers.fill(&kept());
    // A round trip of several slices makes for many lanes. A cluster would name its nodes' own ports.
    let round_trip = Duration::from_millis(40);
    let upstream = match servers.is_cluster() {
        true => servers.address(),
        false => delayed(servers.address(), round_trip).unwrap(),
    };
    let serve = format!("serve --upstream {upstream} --listen {listen}");
    let (sidecar, random) = (start_sidecar(&home, &serve), Rng::with_seed(setting("SOAK_SEED", 1)));
    let is_over = std::sync::Arc::new(AtomicBool::new(false));
    let stop = is_over.clone();
    let client = std::thread::spawn(move || {
        let mut right = 0;
        while converse(&listen, &stop, &mut right).is_err() && !stop.load(Relaxed) {
            std::thread::sleep(Duration::from_millis(10));
        }
        right
    });
    let mut soak = Soak { sidecar, servers, home, serve, random, ranges: 0, lanes: 0 };
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| soak.run(kinds)));
    is_over.store(true, Relaxed);
    assert!(outcome.is_ok(), "the sidecar said: {}", soak.sidecar.log());
    let right = client.join().unwrap();
    println!("{right} right replies");
    assert!(right > 0);
}

#[test]
fn a_server_loses_exactly_the_selection_whatever_fails() {
    use Fault::*;
    soak(Servers::standalone(), &[KillSidecar, FillDisk, CutConnections, RestartPrimary]);
}

#[test]
fn a_cluster_loses_exactly_the_selection_whatever_fails() {
    use Fault::*;
    let kinds = [
        Reshard,
        FailOver,
        KillSidecar,
        FillDisk,
        CutConnections,
        RestartPrimary,
        KillPrimaryUntilReplaced,
    ];
    soak(Servers::cluster(), &kinds);
}
