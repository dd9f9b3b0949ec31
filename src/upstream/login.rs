//! Logs slacktide's own connections in, to servers and to sentinels.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::ensure;

use super::password::{PasswordCommand, read_file};
use super::{Access, BlockingConnection, Endpoint, Fault, Secret};

/// The waits before AUTH is sent again, while the service behind it is overloaded.
const RETRY_AFTER: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(400), Duration::from_millis(1000)];

enum Source {
    Given(Option<Secret>),
    File(PathBuf),
    Command(PasswordCommand),
}

pub(super) struct Login {
    user: Option<String>,
    source: Source,
    sentinel_password_file: Option<PathBuf>,
    has_had_a_good_token: AtomicBool,
}

fn from_file(path: &std::path::Path) -> Result<Secret, Fault> {
    read_file(path).map_err(|error| Fault::Rejected(format!("{error:#}")))
}

impl Login {
    /// Files are checked now. A command is not, since an outage behind it must not keep a proxy down.
    pub(super) fn new(access: &Access) -> anyhow::Result<Self> {
        let Access { address, password_file, password_command, sentinel_password_file, .. } =
            access.clone();
        let source = match (address.password, password_command, password_file) {
            (None, Some(command), _) => Source::Command(PasswordCommand::new(command)),
            (None, None, Some(path)) => read_file(&path).map(|_| Source::File(path))?,
            (given, ..) => Source::Given(given),
        };
        if let Some(path) = &sentinel_password_file {
            ensure!(
                address.service.is_some(),
                "--sentinel-password-file needs a redis+sentinel:// upstream"
            );
            read_file(path)?;
        }
        Ok(Self {
            user: address.user,
            source,
            sentinel_password_file,
            has_had_a_good_token: false.into(),
        })
    }

    pub(super) fn log_in(&self, connection: &mut BlockingConnection) -> Result<(), Fault> {
        let user = self.user.as_deref();
        match &self.source {
            Source::Given(None) if user.is_none() => Ok(()),
            Source::Given(password) => auth(connection, user, password.as_ref()),
            Source::File(path) => auth(connection, user, Some(&from_file(path)?)),
            Source::Command(command) => self.log_in_by_token(command, connection),
        }
    }

    fn log_in_by_token(
        &self,
        command: &PasswordCommand,
        connection: &mut BlockingConnection,
    ) -> Result<(), Fault> {
        let user = self.user.as_deref();
        let token = command.token(None).map_err(Fault::NoToken)?;
        let mut outcome = auth(connection, user, Some(&token));
        if matches!(outcome, Err(Fault::Rejected(_))) {
            let fresh = command.token(Some(&token)).map_err(Fault::NoToken)?;
            outcome = auth(connection, user, Some(&fresh));
        }
        let is_set_up_rightly = self.has_had_a_good_token.fetch_or(outcome.is_ok(), Relaxed);
        outcome.map_err(|fault| match fault {
            // A tool may hand out its old token for a while.
            Fault::Rejected(why) if is_set_up_rightly => {
                Fault::NoToken(format!("the token from --password-command is refused: {why}"))
            }
            other => other,
        })
    }

    /// With the sentinels' own password, or else with the server's login.
    pub(super) fn log_in_to_sentinel(
        &self,
        sentinel: &Endpoint,
        connection: &mut BlockingConnection,
    ) -> Result<(), Fault> {
        let (outcome, why) = match (&self.sentinel_password_file, &self.source) {
            (Some(path), _) => {
                (auth(connection, None, Some(&from_file(path)?)), "refuses the password in")
            }
            (None, Source::Given(None)) => {
                (Err(Fault::NeedsPassword), "needs a password: give it with")
            }
            (None, _) => {
                (self.log_in(connection), "refuses the server's login: give its own password with")
            }
        };
        outcome.map_err(|fault| match fault {
            Fault::NeedsPassword | Fault::Rejected(_) => {
                Fault::Rejected(format!("the sentinel {sentinel} {why} --sentinel-password-file"))
            }
            other => other,
        })
    }
}

fn auth(
    connection: &mut BlockingConnection,
    user: Option<&str>,
    password: Option<&Secret>,
) -> Result<(), Fault> {
    let password = password.map_or("", Secret::reveal);
    let words: Vec<&str> = ["AUTH"].into_iter().chain(user).chain([password]).collect();
    let mut outcome = connection.call::<()>(&words);
    for wait in RETRY_AFTER {
        if matches!(outcome, Err(Fault::Transient(_))) {
            std::thread::sleep(wait);
            outcome = connection.call(&words);
        }
    }
    match outcome {
        Ok(()) => {
            connection.is_logged_in = true;
            Ok(())
        }
        Err(Fault::Other(_) | Fault::Forbidden(_) | Fault::UnknownCommand(_))
            if password.is_empty() =>
        {
            Err(Fault::NeedsPassword)
        }
        Err(Fault::Other(_) | Fault::Forbidden(_) | Fault::UnknownCommand(_)) => {
            Err(Fault::Rejected(format!(
                "wrong password for user {}, or no such user (WRONGPASS)",
                user.unwrap_or("default")
            )))
        }
        Err(fault) => Err(fault),
    }
}
