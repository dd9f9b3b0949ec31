//! Opens slacktide's own connections, and logs them in.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::blocking::{self, REPLY_TIMEOUT};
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
    /// The name and the IP address of each node that has both, with the one that worked last first.
    addresses: Mutex<HashMap<Endpoint, [Endpoint; 2]>>,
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
        let dialer = Self {
            tls: uses_tls.then(tls).transpose()?,
            access,
            dials: Arc::default(),
            addresses: Mutex::default(),
        };
        dialer.password()?;
        Ok(dialer)
    }

    pub fn access(&self) -> &Access {
        &self.access
    }

    /// Where `server` is dialled.
    pub fn address_of(&self, server: &Endpoint) -> Endpoint {
        self.addresses.lock().get(server).map_or(server, |[first, _]| first).clone()
    }

    /// Gives whether this is news.
    pub(super) fn add_alias(&self, server: &Endpoint, alias: &Endpoint) -> bool {
        let mut addresses = self.addresses.lock();
        let is_known = addresses.get(server).is_some_and(|both| both.contains(alias));
        if is_known || server == alias {
            return false;
        }
        addresses.insert(server.clone(), [server.clone(), alias.clone()]);
        true
    }

    /// `None` where there is no TLS.
    pub fn tls_for(
        &self,
        server: &Endpoint,
    ) -> io::Result<Option<(Arc<ClientConfig>, ServerName<'static>)>> {
        let (Some(tls), Endpoint::Tcp { host, .. }) = (&self.tls, server) else { return Ok(None) };
        Ok(Some((tls.clone(), host.clone().try_into().map_err(io::Error::other)?)))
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

    fn dial(&self, server: &Endpoint, patience: Duration) -> io::Result<Socket> {
        let _dial = self.dials.begin(server);
        let both = self.addresses.lock().get(server).cloned();
        let Some([first, second]) = both else { return blocking::connect(server, patience) };
        blocking::connect(&first, patience).or_else(|_| {
            let socket = blocking::connect(&second, patience)?;
            self.addresses.lock().insert(server.clone(), [second, first]);
            Ok(socket)
        })
    }

    /// A connection that has not logged in, as any client's is at first. Each step on it may take
    /// `patience`.
    pub fn anonymous_within(
        &self,
        server: &Endpoint,
        patience: Duration,
    ) -> Result<BlockingConnection, Fault> {
        let open = || BlockingConnection::over(self.dial(server, patience)?, self.tls_for(server)?);
        let connection = open().map_err(|error| Fault::from(&error))?;
        connection.set_patience(patience)?;
        Ok(connection)
    }

    /// A connection that is logged in, on `db`, and named `slacktide-PURPOSE` in CLIENT LIST.
    pub fn connect(
        &self,
        endpoint: &Endpoint,
        db: u32,
        purpose: &str,
    ) -> Result<BlockingConnection, Fault> {
        self.connect_within(endpoint, db, purpose, REPLY_TIMEOUT)
    }

    pub(super) fn connect_within(
        &self,
        endpoint: &Endpoint,
        db: u32,
        purpose: &str,
        patience: Duration,
    ) -> Result<BlockingConnection, Fault> {
        let mut connection = self.anonymous_within(endpoint, patience)?;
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
