//! One listener, and the server that it leads to.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::Socket;

use tokio::sync::{Notify, watch};

use super::connection::{self, Shared};
use super::socket::Acceptor;
use crate::control::Sensor;
use crate::upstream::Endpoint;

/// With no descriptor free, clients wait in the backlog until one is.
const AFTER_ERROR: Duration = Duration::from_millis(20);

#[derive(Debug, Clone)]
pub(super) struct Route {
    pub server: Endpoint,
    pub sensor: Arc<Sensor>,
    pub is_cluster: bool,
}

/// Why clients are turned away, in place of a route.
pub(super) type Way = Result<Route, String>;

/// Stops accepting when it is dropped.
pub(super) struct Door {
    pub address: Endpoint,
    way: Arc<Mutex<Way>>,
    /// While it is set, new clients wait in the backlog.
    is_held: watch::Sender<bool>,
    closed: Arc<Notify>,
}

impl Door {
    pub(super) fn open(
        listener: Socket,
        address: Endpoint,
        way: Way,
        shared: &Arc<Shared>,
    ) -> io::Result<Self> {
        let (is_held, held) = watch::channel(false);
        let door =
            Self { address, way: Arc::new(Mutex::new(way)), is_held, closed: Arc::default() };
        let runtime = shared.workers.next();
        let _context = runtime.enter();
        let listener = Acceptor::new(listener)?;
        let (way, closed, shared) = (door.way.clone(), door.closed.clone(), shared.clone());
        // So that a drain cannot end before the last accept.
        let accepting = shared.doors.clone();
        runtime.spawn(async move {
            let _accepting = accepting;
            tokio::select! {
                () = closed.notified() => {}
                () = accept(&listener, &way, held, &shared) => {}
            }
        });
        Ok(door)
    }

    pub(super) fn lead_to(&self, way: Way) {
        let outline =
            |way: &Way| way.as_ref().map(|route| route.server.clone()).map_err(String::clone);
        let now = outline(&way);
        let before = outline(&std::mem::replace(&mut *self.way.lock(), way));
        match now {
            Ok(server) if before.as_ref() != Ok(&server) => {
                tracing::info!("{} now leads to {server}", self.address)
            }
            Err(why) if before.is_ok() => {
                tracing::warn!("{} turns new clients away: {why}", self.address)
            }
            _ => {}
        }
    }

    pub(super) fn set_held(&self, is_held: bool) {
        self.is_held.send_replace(is_held);
    }

    /// Why clients are turned away, if they are.
    pub(super) fn refusal(&self) -> Option<String> {
        self.way.lock().as_ref().err().cloned()
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.closed.notify_one();
    }
}

async fn accept(
    listener: &Acceptor,
    way: &Mutex<Way>,
    mut held: watch::Receiver<bool>,
    shared: &Arc<Shared>,
) {
    let mut is_failing = false;
    loop {
        // A client that is still in the backlog passes to a successor with the listener.
        if held.wait_for(|is_held| !is_held).await.is_err() {
            return;
        }
        let accepted = tokio::select! {
            biased;
            _ = held.wait_for(|is_held| *is_held) => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((socket, peer)) => {
                is_failing = false;
                let session = connection::run(
                    socket,
                    peer,
                    way.lock().clone(),
                    shared.clients.seat(),
                    shared.clone(),
                );
                shared.workers.next().spawn(session);
            }
            Err(error) => {
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::warn!("cannot accept a client: {error}");
                }
                tokio::time::sleep(AFTER_ERROR).await;
            }
        }
    }
}
