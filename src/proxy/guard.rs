//! Keeps a listener from opening a server that needs no password to people who could not use it.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::clients::Clients;
use super::socket::endpoint_of;
use crate::upstream::{Access, BlockingConnection, Dialer, Endpoint, Fault, SMALLEST_SCAN};

/// Short, because the checks of other servers and a failover wait meanwhile.
const PATIENCE: Duration = Duration::from_millis(500);
/// For the first check, after which nothing is known if it fails.
const FIRST_PATIENCE: Duration = Duration::from_secs(3);
/// A check that failed or found no password needs a new connection, so it is repeated less often.
const RECONNECT_EVERY: Duration = Duration::from_secs(2);

/// Why a listener reaches more people than the server does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exposure {
    PublicListener,
    PrivateSocket,
    ClientCertificate,
}

impl Exposure {
    pub(super) fn of(listener: &Endpoint, access: &Access) -> Option<Self> {
        match (listener, &access.address.endpoints[0]) {
            (Endpoint::Unix(path), _) if !is_open_to_all(path) => None,
            _ if listener.is_public() => Some(Self::PublicListener),
            (_, Endpoint::Unix(path)) => (!is_open_to_all(path)).then_some(Self::PrivateSocket),
            _ => access.tls.files.cert.is_some().then_some(Self::ClientCertificate),
        }
    }

    pub(super) fn remedy(self) -> &'static str {
        match self {
            Self::PublicListener => "Set a password, listen on loopback, or pass --allow-public",
            Self::PrivateSocket | Self::ClientCertificate => {
                "Set a password, listen on a private Unix socket or with --listen-ca, or pass --allow-public"
            }
        }
    }
}

impl fmt::Display for Exposure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::PublicListener => "this listener is public, and the server needs no password",
            Self::PrivateSocket => {
                "any local user can reach this listener, and the server needs no password behind \
                 its private socket"
            }
            Self::ClientCertificate => {
                "any local user can reach this listener, and the server needs no password beside \
                 the sidecar's client certificate"
            }
        })
    }
}

fn is_open_to_all(socket: &Path) -> bool {
    const OTHERS_WRITE: u32 = 0o002;
    const OTHERS_SEARCH: u32 = 0o001;
    let allows =
        |path: &Path, bit| path.metadata().is_ok_and(|it| it.permissions().mode() & bit != 0);
    socket.canonicalize().is_ok_and(|socket| {
        allows(&socket, OTHERS_WRITE)
            && socket.ancestors().skip(1).all(|folder| allows(folder, OTHERS_SEARCH))
    })
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Verdict {
    NeedsPassword,
    Open,
    /// The server has not answered since it started.
    Unknown(Fault),
}

#[derive(Default)]
pub(super) struct PasswordChecks(BTreeMap<Endpoint, Check>);

struct Check {
    /// It never logs in, so it is let in as soon as the password is gone.
    connection: Option<BlockingConnection>,
    dialled: Option<Instant>,
    verdict: Verdict,
    /// The server still asked for a password after this time.
    guarded_at: Option<Instant>,
}

impl PasswordChecks {
    /// Asks `server`, and closes its clients that only a missing password lets in. Where it gives
    /// no answer, its last one stands.
    pub(super) fn check(
        &mut self,
        server: &Endpoint,
        dialer: &Dialer,
        clients: &Clients,
    ) -> Verdict {
        let check = self.0.entry(server.clone()).or_insert_with(|| Check {
            connection: None,
            dialled: None,
            verdict: Verdict::Unknown(Fault::Silent),
            guarded_at: None,
        });
        check.repeat(server, dialer);
        let mut listed = clients.password_checks.lock();
        listed.remove(server);
        if let Some(connection) = &check.connection {
            let local = connection.local_address().ok().filter(|address| !address.is_unix());
            listed.insert(server.clone(), local.as_ref().map(endpoint_of));
        }
        drop(listed);
        if check.verdict == Verdict::Open {
            // With no password set, any login succeeds.
            let had_password = |at: Instant| check.guarded_at.is_some_and(|guarded| at <= guarded);
            clients.cut(|client| {
                client.server == *server && !client.logged_in_at.lock().is_some_and(had_password)
            });
        }
        check.verdict.clone()
    }

    pub(super) fn retain(&mut self, servers: &[Endpoint], clients: &Clients) {
        self.0.retain(|server, _| servers.contains(server));
        clients.password_checks.lock().retain(|server, _| servers.contains(server));
    }
}

impl Check {
    fn repeat(&mut self, server: &Endpoint, dialer: &Dialer) {
        if let Some(kept) = self.connection.take() {
            // A server that has closed it may have restarted with other settings.
            if !matches!(self.ask(kept), Err(Fault::Lost(_))) {
                return;
            }
        } else if self.dialled.is_some_and(|at| at.elapsed() < RECONNECT_EVERY) {
            return;
        }
        let is_first = matches!(self.verdict, Verdict::Unknown(_));
        let patience = if is_first { FIRST_PATIENCE } else { PATIENCE };
        let dialled = dialer.anonymous_within(server, patience);
        // A refused connection costs the server nothing, and it may be back at any moment.
        self.dialled = (!matches!(dialled, Err(Fault::Lost(_)))).then(Instant::now);
        match dialled.and_then(|connection| self.ask(connection)) {
            // A server that is down may come back with no password.
            Err(fault @ Fault::Lost(_)) => self.verdict = Verdict::Unknown(fault),
            Err(fault) if is_first => self.verdict = Verdict::Unknown(fault),
            _ => {}
        }
    }

    fn ask(&mut self, mut connection: BlockingConnection) -> Result<(), Fault> {
        let sent = Instant::now();
        let answer = match connection.call::<()>(&["PING"]) {
            // That comes before the password is asked for.
            Err(Fault::UnknownCommand(_)) => connection.call(SMALLEST_SCAN),
            answer => answer,
        };
        match answer {
            Err(Fault::NeedsPassword) => {
                connection.set_patience(PATIENCE)?;
                self.verdict = Verdict::NeedsPassword;
                self.guarded_at = Some(sent);
                self.connection = Some(connection);
            }
            Err(
                fault @ (Fault::Lost(_)
                | Fault::Silent
                | Fault::Rejected(_)
                | Fault::TooManyClients(_)),
            ) => return Err(fault),
            // This connection may stay let in after a password is set, so it is not kept.
            _ => self.verdict = Verdict::Open,
        }
        Ok(())
    }
}
