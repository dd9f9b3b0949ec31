//! Lets a service manager keep track of a sidecar that replaces itself.

use std::process::Command;

use sd_notify::NotifyState;
use tracing::{info, warn};

const TAKEOVER: &str = "--takeover";

/// Runs this process's own command line again, and so the program that is now at its path.
pub(super) fn start_successor() {
    if std::process::id() == 1 {
        return warn!("SIGUSR2 is ignored, because a container would end with its first process");
    }
    let mut words = std::env::args_os().filter(|word| word != TAKEOVER);
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).arg(TAKEOVER);
    info!("starting a successor");
    std::thread::spawn(move || match command.status() {
        Ok(status) => warn!("the successor has ended with {status}"),
        Err(error) => warn!("cannot start {}: {error}", command.get_program().display()),
    });
}

/// Must come before the old sidecar ends, or systemd takes that for the end of the service.
pub(super) fn tell_systemd_we_serve() {
    let states = [NotifyState::MainPid(std::process::id()), NotifyState::Ready];
    if let Err(error) = sd_notify::notify(&states) {
        warn!("cannot notify systemd: {error}");
    }
}
