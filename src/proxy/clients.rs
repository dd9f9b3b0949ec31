//! The open client connections: who they are, and how to tell one to end.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, mpsc};
use std::task::Waker;
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::upstream::Endpoint;
use crate::usage::{ProxyConnection, ProxyConnections};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ClientInfo {
    pub client: Endpoint,
    pub server: Endpoint,
    /// What the server's CLIENT LIST shows as `addr`.
    pub seen_as: Option<Endpoint>,
    pub seconds: u64,
    /// Whether its requests are timed. Subscribers and the like are only relayed.
    pub measured: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Traffic {
    pub open: u64,
    pub accepted: u64,
    pub turned_away: u64,
}

#[derive(Debug)]
pub(super) struct Client {
    pub number: u64,
    pub peer: Endpoint,
    pub server: Endpoint,
    pub seen_as: OnceLock<Endpoint>,
    pub is_measured: AtomicBool,
    /// It waits on a blocking command whose words its relay has.
    pub is_blocked: AtomicBool,
    /// It may wait on one, and its relay cannot tell.
    pub may_block_unseen: AtomicBool,
    pub logged_in_at: Mutex<Option<Instant>>,
    /// Stop, and go to the successor.
    pub must_detach: AtomicBool,
    /// Close once nothing would be lost.
    pub must_drain: AtomicBool,
    /// Close at once.
    pub is_cut: AtomicBool,
    waker: Waker,
    pub since: Instant,
}

/// A client between two processes.
pub struct Detached {
    /// Towards the client, and towards the server.
    pub sockets: [OwnedFd; 2],
    pub state: Vec<u8>,
    /// This process does not end while it has the client.
    pub(super) _seat: Seat,
}

#[derive(Debug, Default)]
pub(super) struct Clients {
    open: Mutex<BTreeMap<u64, Arc<Client>>>,
    accepted: AtomicU64,
    pub turned_away: AtomicU64,
    is_draining: AtomicBool,
    /// The only servers that may have clients. It is locked after `open`.
    confined_to: Mutex<Option<Vec<Endpoint>>>,
    /// Where clients go once a successor takes them.
    successor: OnceLock<mpsc::Sender<Detached>>,
    /// For each server, how it sees the connection that checks for its password.
    pub password_checks: Mutex<BTreeMap<Endpoint, Option<Endpoint>>>,
    /// Accepted, and not yet in `open` or gone.
    arriving: AtomicU64,
}

/// A client's place in `Clients`, from the moment that it is accepted.
pub(super) struct Seat {
    clients: Arc<Clients>,
    number: u64,
    is_taken: bool,
}

impl Clients {
    pub(super) fn seat(self: &Arc<Self>) -> Seat {
        self.arriving.fetch_add(1, SeqCst);
        Seat { clients: self.clone(), number: self.accepted.fetch_add(1, Relaxed), is_taken: false }
    }

    pub(super) fn count(&self) -> u64 {
        let arriving = self.arriving.load(SeqCst);
        arriving + self.open.lock().len() as u64
    }

    pub(super) fn traffic(&self) -> Traffic {
        Traffic {
            open: self.count(),
            accepted: self.accepted.load(Relaxed),
            turned_away: self.turned_away.load(Relaxed),
        }
    }

    pub(super) fn list(&self) -> Vec<ClientInfo> {
        let open: Vec<Arc<Client>> = self.open.lock().values().cloned().collect();
        let info = |client: Arc<Client>| ClientInfo {
            client: client.peer.clone(),
            server: client.server.clone(),
            seen_as: client.seen_as.get().cloned(),
            seconds: client.since.elapsed().as_secs(),
            measured: client.is_measured.load(Relaxed),
        };
        open.into_iter().map(info).collect()
    }

    pub(super) fn drain(&self) {
        self.is_draining.store(true, SeqCst);
        for client in self.open.lock().values() {
            client.must_drain.store(true, Relaxed);
            client.waker.wake_by_ref();
        }
    }

    pub(super) fn detach_all(&self) -> mpsc::Receiver<Detached> {
        let (successor, detached) = mpsc::channel();
        self.successor.set(successor).ok();
        for client in self.open.lock().values() {
            client.must_detach.store(true, Relaxed);
            client.waker.wake_by_ref();
        }
        detached
    }

    /// Cuts the clients of other servers, also those that are just arriving. `switch` sends new ones
    /// to `servers`, in the same step.
    pub(super) fn confine_to(&self, servers: &[Endpoint], switch: impl FnOnce()) {
        let mut confined_to = self.confined_to.lock();
        switch();
        let is_news = confined_to.replace(servers.into()).as_deref() != Some(servers);
        drop(confined_to);
        if is_news {
            self.cut(|client| !servers.contains(&client.server));
        }
    }

    pub(super) fn cut(&self, is_unwanted: impl Fn(&Client) -> bool) {
        for client in self.open.lock().values().filter(|client| is_unwanted(client)) {
            client.is_cut.store(true, Relaxed);
            client.waker.wake_by_ref();
        }
    }
}

impl ProxyConnections for Clients {
    fn to(&self, server: &Endpoint) -> Vec<ProxyConnection> {
        let open: Vec<Arc<Client>> = self.open.lock().values().cloned().collect();
        let connection = |client: Arc<Client>| ProxyConnection {
            number: client.number,
            seen_as: client.seen_as.get().cloned(),
            may_block_unseen: client.may_block_unseen.load(Relaxed),
        };
        // It cannot be named, since it has not logged in, and must not be taken for a stranger's.
        let check = self.password_checks.lock().get(server).map(|seen_as| ProxyConnection {
            number: u64::MAX,
            seen_as: seen_as.clone(),
            may_block_unseen: false,
        });
        let clients = open.into_iter().filter(|client| client.server == *server);
        clients.map(connection).chain(check).collect()
    }

    fn wake_blocked(&self) {
        for client in self.open.lock().values().filter(|client| client.is_blocked.load(SeqCst)) {
            client.waker.wake_by_ref();
        }
    }
}

impl Seat {
    pub(super) fn pass_on(self, sockets: [OwnedFd; 2], state: Vec<u8>) {
        if let Some(successor) = self.clients.successor.get().cloned() {
            successor.send(Detached { sockets, state, _seat: self }).ok();
        }
    }

    pub(super) fn take(
        &mut self,
        peer: Endpoint,
        server: Endpoint,
        since: Instant,
        waker: Waker,
    ) -> Arc<Client> {
        let mut open = self.clients.open.lock();
        let is_cut =
            self.clients.confined_to.lock().as_ref().is_some_and(|only| !only.contains(&server));
        let client = Arc::new(Client {
            number: self.number,
            peer,
            server,
            seen_as: OnceLock::new(),
            is_measured: AtomicBool::new(true),
            is_blocked: AtomicBool::new(false),
            may_block_unseen: AtomicBool::new(false),
            logged_in_at: Mutex::default(),
            must_detach: AtomicBool::new(self.clients.successor.get().is_some()),
            must_drain: AtomicBool::new(self.clients.is_draining.load(SeqCst)),
            is_cut: AtomicBool::new(is_cut),
            waker,
            since,
        });
        open.insert(self.number, client.clone());
        self.clients.arriving.fetch_sub(1, SeqCst);
        self.is_taken = true;
        client
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if self.is_taken {
            self.clients.open.lock().remove(&self.number);
        } else {
            self.clients.arriving.fetch_sub(1, SeqCst);
        }
    }
}
