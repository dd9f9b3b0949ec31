//! A server on one core, and a sidecar with everything else on the other.

use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use slacktide::admin::Client;
use slacktide::demo::{Load, Server, Sidecar};
use slacktide::jobs::Report;
use slacktide::upstream::{Info, pack};
use tempfile::TempDir;

pub const SERVER_CORE: &str = "0";
pub const CLIENT_CORE: &str = "1";
pub const TARGET: Duration = Duration::from_millis(1);
pub const MILLION: u64 = 1_000_000;
const CONFIG: &str = "config.toml";

pub struct Rig {
    pub server: Server,
    pub sidecar: Sidecar,
    pub state_dir: TempDir,
    /// Where the peers and their clients connect.
    pub direct: String,
    pub live_keys: u64,
    /// `LOAD` sets another than 10,000, for a machine on which that many fill the clients' core.
    pub requests_per_second: f64,
    /// The load sets keys, in place of getting them.
    pub is_writing: bool,
    /// `None` is 1 ms over the baseline.
    pub target: Option<Duration>,
    pub live_prefix: &'static str,
    /// Of the keys that the peers delete.
    pub dead_prefix: &'static str,
    /// A run is put off while p99 with no job is over this.
    pub noise_limit: Duration,
}

/// What follows the benchmark's name on the command line.
pub fn arguments() -> impl Iterator<Item = String> {
    std::env::args().skip(2).filter(|argument| argument != "--bench")
}

pub fn run(command: &mut Command) -> Result<String> {
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

pub fn pin(pid: u32, core: &str) -> Result<()> {
    run(Command::new("taskset").args(["-a", "-c", "-p", core, &pid.to_string()])).map(drop)
}

pub fn port_of(address: &str) -> Result<u16> {
    Ok(address.parse::<std::net::SocketAddr>()?.port())
}

/// This build, or the one that `SLACKTIDE_BIN` names.
pub fn slacktide() -> Command {
    let named = std::env::var_os("SLACKTIDE_BIN");
    Command::new(named.unwrap_or(env!("CARGO_BIN_EXE_slacktide").into()))
}

pub fn pinned_server(config: &str) -> Result<Server> {
    let server = Server::start(&format!("enable-debug-command yes\n{config}"))?;
    pin(server.process.0.id(), SERVER_CORE)?;
    Ok(server)
}

/// Where the server's threads other than its main one run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cores {
    One,
    /// On either core whenever it is idle, which stands in for cores of their own.
    Spare,
}

pub fn server_on(cores: Cores, config: &str) -> Result<Server> {
    if cores == Cores::One {
        return pinned_server(config);
    }
    // The server counts its cores as it starts.
    pin(std::process::id(), &format!("{SERVER_CORE},{CLIENT_CORE}"))?;
    let server = Server::start(&format!("enable-debug-command yes\n{config}"))?;
    pin(std::process::id(), CLIENT_CORE)?;
    // The allocator starts a thread when a background thread first frees something.
    call::<()>(&server, "DEBUG POPULATE 1000")?;
    call::<()>(&server, "FLUSHALL ASYNC")?;
    std::thread::sleep(Duration::from_millis(100));
    let pid = server.process.0.id().to_string();
    run(Command::new("chrt").args(["-a", "-i", "-p", "0", &pid]))?;
    // A core of its own is not shared with the machine's threads either.
    run(Command::new("chrt").args(["-f", "-p", "1", &pid]))?;
    run(Command::new("taskset").args(["-c", "-p", SERVER_CORE, &pid]))?;
    Ok(server)
}

/// Sends `words`, split at spaces.
pub fn call<T: redis::FromRedisValue>(server: &Server, words: &str) -> Result<T> {
    Ok(redis::Cmd::new().arg(words.split(' ').collect::<Vec<_>>()).query(&mut server.connect()?)?)
}

/// Runs the Lua `body` for each `i` below `count`.
pub fn for_each(server: &Server, count: u64, body: &str) -> Result<()> {
    let script = format!("for i = 0, {count} - 1 do {body} end");
    Ok(redis::cmd("EVAL").arg(script).arg(0).exec(&mut server.connect()?)?)
}

/// Repeats `step` on another thread for as long as `work` runs.
pub fn beside<T>(
    mut step: impl FnMut() -> Result<()> + Send,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let steps = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                step()?;
            }
            anyhow::Ok(())
        });
        let outcome = work();
        is_over.store(true, Relaxed);
        steps.join().expect("a step does not panic").and(outcome)
    })
}

/// Each thread's name and CPU time.
pub fn threads(pid: u32) -> Result<Vec<(String, Duration)>> {
    let describe = |thread: std::fs::DirEntry| {
        let read = |file| std::fs::read_to_string(thread.path().join(file)).ok();
        let nanos = read("schedstat")?.split(' ').next()?.parse().ok()?;
        Some((read("comm")?.trim().to_owned(), Duration::from_nanos(nanos)))
    };
    Ok(std::fs::read_dir(format!("/proc/{pid}/task"))?.flatten().filter_map(describe).collect())
}

pub fn cpu_time(pid: u32) -> Result<Duration> {
    Ok(threads(pid)?.into_iter().map(|(_, time)| time).sum())
}

/// A field of the process's status, such as VmHWM, in MB.
pub fn memory(pid: u32, field: &str) -> Result<f64> {
    let status = Info::from(std::fs::read_to_string(format!("/proc/{pid}/status"))?);
    let kilobytes: f64 =
        status.text(field).context("no such field")?.trim_end_matches("kB").trim().parse()?;
    Ok(kilobytes * 1024.0 / 1e6)
}

/// Gives this process's threads called `name` real-time priority, so that they keep their times.
pub fn make_punctual(name: &str) -> Result<()> {
    std::thread::sleep(Duration::from_millis(50));
    for thread in std::fs::read_dir("/proc/self/task")? {
        let thread = thread?;
        if std::fs::read_to_string(thread.path().join("comm")).is_ok_and(|comm| comm.trim() == name)
        {
            run(Command::new("chrt").args(["-f", "-p", "10"]).arg(thread.file_name()))?;
        }
    }
    Ok(())
}

impl Rig {
    pub fn start(live_keys: u64) -> Result<Self> {
        Self::over(pinned_server("")?, live_keys)
    }

    pub fn over(server: Server, live_keys: u64) -> Result<Self> {
        call::<()>(&server, &format!("DEBUG POPULATE {live_keys} live"))?;
        let upstream = server.address();
        Self::in_front_of(server, &["--upstream", &upstream, "--target", "1ms"], live_keys)
    }

    pub fn in_front_of(server: Server, flags: &[&str], live_keys: u64) -> Result<Self> {
        let state_dir = tempfile::tempdir()?;
        let config = state_dir.path().join(CONFIG);
        std::fs::write(&config, "")?;
        let mut serve = slacktide();
        serve.arg("serve").args(flags).arg("--config").arg(config);
        let sidecar = Sidecar::start(&mut serve, state_dir.path())?;
        Ok(Self {
            direct: server.address(),
            server,
            sidecar,
            state_dir,
            live_keys,
            requests_per_second: std::env::var("LOAD").map_or(Ok(10_000.0), |it| it.parse())?,
            is_writing: false,
            target: Some(TARGET),
            live_prefix: "live:",
            dead_prefix: "dead:",
            noise_limit: TARGET / 2,
        })
    }

    pub fn config(&self) -> std::path::PathBuf {
        self.state_dir.path().join(CONFIG)
    }

    pub fn proxy(&self) -> String {
        self.sidecar.presence.listen.to_string()
    }

    pub fn proxy_port(&self) -> Result<u16> {
        port_of(&self.proxy())
    }

    /// Makes `PREFIX:0` and onwards.
    pub fn populate(&self, prefix: &str, count: u64) -> Result<()> {
        call(&self.server, &format!("DEBUG POPULATE {count} {prefix}"))
    }

    /// A table that has just grown is rehashed for minutes, in stalls of 1 to 2 ms. Each lookup
    /// moves a bucket, so this ends it.
    pub fn finish_rehashing(&self) -> Result<()> {
        for_each(&self.server, self.size()?, "redis.call('EXISTS', '')")
    }

    pub fn server_cpu(&self) -> Result<Duration> {
        cpu_time(self.server.process.0.id())
    }

    pub fn size(&self) -> Result<u64> {
        call(&self.server, "DBSIZE")
    }

    pub fn load(&self, address: &str) -> Result<Load> {
        let Self { requests_per_second, live_prefix, live_keys, .. } = *self;
        let set = move |out: &mut Vec<u8>| {
            let key = format!("{live_prefix}{}", fastrand::u64(..live_keys));
            pack(out, [b"SET", key.as_bytes(), &[b'x'; 200]]);
        };
        let load = if self.is_writing {
            Load::start(address, requests_per_second, set)?
        } else {
            Load::gets(address, requests_per_second, live_prefix, live_keys)?
        };
        make_punctual("load")?;
        Ok(load)
    }

    pub fn client(&self) -> Result<Client> {
        Client::find(self.state_dir.path())?.context("the sidecar is gone")
    }

    pub fn job(&self, words: &str) -> Result<Report> {
        job(self.state_dir.path(), words)
    }
}

pub fn job(state_dir: &std::path::Path, words: &str) -> Result<Report> {
    Ok(serde_json::from_str(&run(slacktide()
        .args(words.split(' '))
        .arg("--json")
        .arg("--state-dir")
        .arg(state_dir))?)?)
}
