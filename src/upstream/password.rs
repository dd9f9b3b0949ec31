//! Passwords from a file, and tokens from a command.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use wait_timeout::ChildExt;

use super::Secret;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// The shortest tokens last 15 minutes, and a tool may hand out one that is nearly over.
const TOKEN_KEPT_FOR: Duration = Duration::from_secs(60);
/// However many connections are refused meanwhile.
const RUN_AT_MOST_EVERY: Duration = Duration::from_secs(2);
/// A shell's status for a program that is not there.
const NOT_FOUND: i32 = 127;

/// The file is read at each login, so a password can be rotated under a running sidecar.
pub(super) fn read_file(path: &Path) -> Result<Secret> {
    let text = std::fs::read_to_string(path).with_context(|| unreadable(path))?;
    let line = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    ensure!(!line.is_empty(), "the password file {} is empty", path.display());
    Ok(line.to_owned().into())
}

/// A name that is no file's may be the password itself, given to the wrong flag.
fn unreadable(path: &Path) -> String {
    match path.parent().filter(|_| !path.exists()) {
        Some(folder) => format!("cannot find the password file in {}", folder.display()),
        None => format!("cannot read the password file {}", path.display()),
    }
}

/// Neither the command nor anything that it prints is ever shown, since either may hold a secret.
pub(super) struct PasswordCommand {
    command: Secret,
    /// Held while the command runs, so that connections share one run.
    last: Mutex<Option<(Instant, Result<Secret, String>)>>,
}

impl PasswordCommand {
    pub(super) fn new(command: Secret) -> Self {
        Self { command, last: Mutex::default() }
    }

    /// `refused` is a token that the server has just turned down.
    pub(super) fn token(&self, refused: Option<&Secret>) -> Result<Secret, String> {
        let mut last = self.last.lock();
        if let Some((ran, outcome)) = &*last {
            let is_good = outcome.as_ref().is_ok_and(|token| Some(token) != refused);
            let kept_for = if is_good {
                TOKEN_KEPT_FOR
            } else if outcome.is_err() {
                RUN_AT_MOST_EVERY
            } else {
                Duration::ZERO
            };
            if ran.elapsed() < kept_for {
                return outcome.clone();
            }
            // A job must not fail on a token that ran out just after it was fetched.
            std::thread::sleep(RUN_AT_MOST_EVERY.saturating_sub(ran.elapsed()));
        }
        let outcome = self.run().map_err(|error| format!("--password-command {error:#}"));
        *last = Some((Instant::now(), outcome.clone()));
        outcome
    }

    fn run(&self) -> Result<Secret> {
        let mut child = Command::new("/bin/sh")
            .args(["-c", self.command.reveal()])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot be started")?;
        let Some(status) = child.wait_timeout(COMMAND_TIMEOUT)? else {
            kill_process_group(Pid::from_child(&child), Signal::KILL).ok();
            child.wait()?;
            bail!("did not end within {} s", COMMAND_TIMEOUT.as_secs());
        };
        ensure!(status.code() != Some(NOT_FOUND), "names a program that is not on PATH");
        ensure!(status.success(), "failed with {status}; run it in a shell to see why");

        let mut stdout = child.stdout.take().context("has no output")?;
        // A process that it has left behind may keep the pipe open.
        rustix::io::ioctl_fionbio(&stdout, true)?;
        let mut output = Vec::new();
        if let Err(error) = stdout.read_to_end(&mut output) {
            ensure!(error.kind() == io::ErrorKind::WouldBlock, "cannot be read: {error}");
        }
        let text = String::from_utf8(output).ok().context("printed something that is not text")?;
        let token = text.trim_matches(['\r', '\n']);
        ensure!(!token.is_empty(), "printed nothing");
        ensure!(!token.contains('\n'), "printed several lines, and must print only the password");
        Ok(token.to_owned().into())
    }
}
