//! A real server on a free loopback port, with its files in a temporary directory.

use std::ffi::OsString;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use super::{Process, await_condition};

/// Names the server's program, where it is not `redis-server` or `valkey-server` on PATH.
const PROGRAM_VARIABLE: &str = "REDIS_SERVER";
const KEYS_PER_MSET: u64 = 1000;

/// A port that is free now. It is below the range of outgoing connections, so it stays free while
/// its server restarts, and so is the cluster bus port 10,000 above it.
pub fn free_port() -> u16 {
    let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
    std::iter::repeat_with(|| fastrand::u16(12_000..22_000))
        .find(|port| is_free(*port) && is_free(port + 10_000))
        .expect("the sequence is endless")
}

#[derive(Debug)]
pub struct Server {
    pub process: Process,
    pub port: u16,
    folder: TempDir,
}

impl Server {
    /// `config` is lines of redis.conf, in which `PORT` stands for the server's port.
    pub fn start(config: &str) -> Result<Self> {
        Self::start_with(config, &[])
    }

    pub fn start_with(config: &str, arguments: &[&str]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        loop {
            let port = free_port();
            let config = format!("port PORT\nbind 127.0.0.1\nsave \"\"\n{config}\n")
                .replace("PORT", &port.to_string());
            std::fs::write(folder.path().join("server.conf"), config)?;
            match launch(folder.path(), arguments) {
                Ok(process) => return Ok(Self { process, port, folder }),
                Err(error) if error.is::<PortTaken>() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Kills the server if it runs, and starts it again on the same port and files.
    pub fn restart(&mut self) -> Result<()> {
        self.process.kill();
        self.process = launch(self.folder.path(), &[])?;
        Ok(())
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn connect(&self) -> Result<redis::Connection> {
        Ok(redis::Client::open(format!("redis://{}", self.address()))?.get_connection()?)
    }

    /// Sets `PREFIX0` to `PREFIX<count - 1>` to short strings.
    pub fn fill(&self, prefix: &str, count: u64) -> Result<()> {
        let mut connection = self.connect()?;
        for first in (0..count).step_by(KEYS_PER_MSET as usize) {
            let mut command = redis::cmd("MSET");
            for number in first..count.min(first + KEYS_PER_MSET) {
                command.arg(format!("{prefix}{number}")).arg(format!("value:{number}"));
            }
            command.exec(&mut connection)?;
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the server did not start, because its port is in use")]
struct PortTaken;

fn program() -> Result<OsString> {
    let runs = |name: &&str| Command::new(name).arg("--version").output().is_ok();
    let found = || ["redis-server", "valkey-server"].into_iter().find(runs).map(OsString::from);
    std::env::var_os(PROGRAM_VARIABLE)
        .or_else(found)
        .context("neither redis-server nor valkey-server is on PATH: install one, or name it in REDIS_SERVER")
}

fn launch(folder: &Path, arguments: &[&str]) -> Result<Process> {
    let log = folder.join("server.log");
    let output = std::fs::File::create(&log)?;
    let mut command = Command::new(program()?);
    command.arg(folder.join("server.conf")).args(arguments).current_dir(folder);
    let mut process =
        Process::spawn(command.stdin(Stdio::null()).stderr(output.try_clone()?).stdout(output))?;
    await_condition("the server to start", || {
        let has_exited = process.0.try_wait()?.is_some();
        let said = std::fs::read_to_string(&log)?;
        if has_exited && said.contains("already in use") {
            bail!(PortTaken);
        }
        if has_exited {
            bail!("the server did not start: {said}");
        }
        Ok(["eady to accept connections", "Sentinel ID"]
            .iter()
            .any(|sign| said.contains(sign))
            .then_some(()))
    })?;
    Ok(process)
}
