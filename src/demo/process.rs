//! Child processes that end with their owner.

use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};

use crate::admin::Presence;

const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `check` gives something, for up to a minute.
pub fn await_condition<T>(what: &str, mut check: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        if let Some(found) = check()? {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    bail!("timed out waiting for {what}")
}

#[derive(Debug)]
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        Ok(Self(
            command
                .spawn()
                .with_context(|| format!("cannot run {}", command.get_program().display()))?,
        ))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }

    pub fn await_exit(&mut self) -> Result<ExitStatus> {
        await_condition("a process to exit", || Ok(self.0.try_wait()?))
    }

    pub fn kill(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A `slacktide serve` process.
#[derive(Debug)]
pub struct Sidecar {
    pub process: Process,
    pub presence: Presence,
    log: tempfile::NamedTempFile,
}

impl Sidecar {
    /// `serve` is the whole command but for its state directory. Ports default to free ones.
    pub fn start(serve: &mut Command, state_dir: &Path) -> Result<Self> {
        let log = tempfile::NamedTempFile::new()?;
        serve
            .arg("--state-dir")
            .arg(state_dir)
            .envs([("SLACKTIDE_LISTEN", "127.0.0.1:0"), ("SLACKTIDE_ADMIN", "127.0.0.1:0")]);
        let mut process = Process::spawn(serve.stdin(Stdio::null()).stderr(log.reopen()?))?;
        let presence = await_condition("the sidecar to start", || {
            if process.0.try_wait()?.is_some() {
                bail!("the sidecar did not start: {}", std::fs::read_to_string(log.path())?);
            }
            Ok(Presence::find(state_dir).filter(|presence| presence.pid == process.0.id()))
        })?;
        Ok(Self { process, presence, log })
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap_or_default()
    }
}
