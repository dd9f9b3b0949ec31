//! Opens slacktide's own connections, and logs them in.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::{Address, BlockingConnection, Dials, Endpoint, Fault, Secret, TlsFiles};
use crate::keys::CommandLine;

/// All that is needed to reach a deployment. It is stored without the password.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub address: Address,
    pub password_file: Option<PathBuf>,
    pub tls: TlsFiles,
}

impl Access {
    /// The flags that give it, less the password.
    pub fn flags(&self) -> CommandLine {
        let Self { address, password_file, tls: TlsFiles { ca, cert, key } } = self;
        CommandLine::default()
            .option("upstream", Some(address))
            .path("password-file", password_file.as_deref())
            .path("tls-ca", ca.as_deref())
            .path("tls-cert", cert.as_deref())
            .path("tls-key", key.as_deref())
    }
}

/// Opens connections with one set of credentials.
pub struct Dialer {
    /// The proxy counts its connections here too.
    pub dials: Arc<Dials>,
    access: Access,
    tls: Option<Arc<rustls::ClientConfig>>,
}

/// A name that is no file's may be the password itself, given to the wrong flag.
fn unreadable(password_file: &Path) -> String {
    match password_file.parent().filter(|_| !password_file.exists()) {
        Some(folder) => format!("cannot find the password file in {}", folder.display()),
        None => format!("cannot read the password file {}", password_file.display()),
    }
}

impl Dialer {
    pub fn new(access: Access) -> anyhow::Result<Self> {
        let uses_tls = access.address.tls;
        ensure!(
            uses_tls || access.tls == TlsFiles::default(),
            "TLS files are given, but the upstream URL is not rediss://"
        );
        let tls = || access.tls.client_config().map(Arc::new);
        let dialer = Self { tls: uses_tls.then(tls).transpose()?, access, dials: Arc::default() };
        dialer.password()?;
        Ok(dialer)
    }

    pub fn access(&self) -> &Access {
        &self.access
    }

    /// For connections that carry clients' bytes.
    pub fn tls(&self) -> Option<Arc<rustls::ClientConfig>> {
        self.tls.clone()
    }

    /// The file is read each time, so a password can be rotated under a running sidecar.
    pub fn password(&self) -> anyhow::Result<Option<Secret>> {
        match (&self.access.address.password, &self.access.password_file) {
            (None, Some(path)) => {
                let text = std::fs::read_to_string(path).with_context(|| unreadable(path))?;
                let line = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
                ensure!(!line.is_empty(), "the password file {} is empty", path.display());
                Ok(Some(line.to_owned().into()))
            }
            (password, _) => Ok(password.clone()),
        }
    }

    /// A connection that has not logged in, as any client's is at first.
    pub fn anonymous(&self, endpoint: &Endpoint) -> Result<BlockingConnection, Fault> {
        let _dial = self.dials.begin(endpoint);
        BlockingConnection::open(endpoint, self.tls()).map_err(|error| Fault::from(&error))
    }

    /// A connection that is logged in, on `db`, and named `slacktide-PURPOSE` in CLIENT LIST.
    pub fn connect(
        &self,
        endpoint: &Endpoint,
        db: u32,
        purpose: &str,
    ) -> Result<BlockingConnection, Fault> {
        let mut connection = self.anonymous(endpoint)?;
        self.log_in(&mut connection)?;
        match connection.call::<()>(&["CLIENT", "SETNAME", &format!("slacktide-{purpose}")]) {
            Ok(()) | Err(Fault::Forbidden(_) | Fault::UnknownCommand(_) | Fault::Other(_)) => {}
            Err(fault) => return Err(fault),
        }
        if db != 0 {
            connection.call::<()>(&["SELECT", &db.to_string()]).map_err(|fault| match fault {
                Fault::Forbidden(why) | Fault::UnknownCommand(why) | Fault::Other(why) => {
                    Fault::Rejected(format!("cannot select db {db}: {why}"))
                }
                other => other,
            })?;
        }
        Ok(connection)
    }

    pub(super) fn log_in(&self, connection: &mut BlockingConnection) -> Result<(), Fault> {
        let password = self.password().map_err(|error| Fault::Rejected(format!("{error:#}")))?;
        let user = self.access.address.user.as_deref();
        if user.is_none() && password.is_none() {
            return Ok(());
        }
        let password = password.as_ref().map_or("", Secret::reveal);
        let words: Vec<&str> = ["AUTH"].into_iter().chain(user).chain([password]).collect();
        connection.call(&words).map_err(|fault| match fault {
            Fault::Other(_) | Fault::Forbidden(_) | Fault::UnknownCommand(_)
                if password.is_empty() =>
            {
                Fault::NeedsPassword
            }
            Fault::Other(_) | Fault::Forbidden(_) | Fault::UnknownCommand(_) => {
                Fault::Rejected(format!(
                    "wrong password for user {}, or no such user (WRONGPASS)",
                    user.unwrap_or("default")
                ))
            }
            other => other,
        })
    }
}
