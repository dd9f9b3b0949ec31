//! Opens slacktide's own connections, and logs them in.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::ensure;
use parking_lot::Mutex;
use socket2::Socket;

use super::blocking::{self, REPLY_TIMEOUT};
use super::login::Login;
use super::tls::{Handshake, TlsClient};
use super::{Access, BlockingConnection, Dials, Endpoint, Fault, TlsOptions};

/// Opens connections with one set of credentials.
pub struct Dialer {
    /// The proxy counts its connections here too.
    pub dials: Arc<Dials>,
    pub(super) login: Login,
    access: Access,
    tls: Option<TlsClient>,
    /// The name and the IP address of each node that has both, with the one that worked last first.
    addresses: Mutex<HashMap<Endpoint, [Endpoint; 2]>>,
    /// Some server has answered, so the URL's scheme is right.
    has_connected: AtomicBool,
}

impl Dialer {
    pub fn new(access: Access) -> anyhow::Result<Self> {
        let uses_tls = access.address.tls;
        ensure!(
            uses_tls || access.tls == TlsOptions::default(),
            "TLS options are given, but the upstream URL is not rediss://"
        );
        let tls = uses_tls.then(|| TlsClient::new(&access.tls, &access.address.endpoints));
        Ok(Self {
            tls: tls.transpose()?,
            login: Login::new(&access)?,
            access,
            dials: Arc::default(),
            addresses: Mutex::default(),
            has_connected: AtomicBool::new(false),
        })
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
    pub fn tls_for(&self, server: &Endpoint) -> io::Result<Option<Handshake>> {
        self.tls.as_ref().map(|tls| tls.handshake(server)).transpose()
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
        let mut connection = self.anonymous_within(endpoint, REPLY_TIMEOUT)?;
        self.introduce(&mut connection, purpose).map_err(|fault| self.doubt_the_scheme(fault))?;
        self.has_connected.store(true, Relaxed);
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

    fn introduce(&self, connection: &mut BlockingConnection, purpose: &str) -> Result<(), Fault> {
        self.login.log_in(connection)?;
        match connection.call::<()>(&["CLIENT", "SETNAME", &format!("slacktide-{purpose}")]) {
            Err(Fault::Forbidden(_) | Fault::UnknownCommand(_) | Fault::Other(_)) => Ok(()),
            outcome => outcome,
        }
    }

    /// A port with TLS closes on plain text, and one without takes a handshake for half a command.
    fn doubt_the_scheme(&self, fault: Fault) -> Fault {
        match (&fault, self.tls.is_some()) {
            _ if self.has_connected.load(Relaxed) => fault,
            (Fault::Silent, true) => {
                Fault::Lost(format!("{fault}; if this port has no TLS, write redis://"))
            }
            (Fault::Lost(why), false) => {
                Fault::Lost(format!("{why}; if this port has TLS, write rediss://"))
            }
            _ => fault,
        }
    }
}
