//! Connections that are kept for small questions, one to each server.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{BlockingConnection, Dialer, Endpoint, Fault};

pub(super) struct Scouts {
    pub dialer: Arc<Dialer>,
    idle: Mutex<HashMap<Endpoint, BlockingConnection>>,
}

impl Scouts {
    pub(super) fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, idle: Mutex::default() }
    }

    pub(super) fn forget(&self, server: &Endpoint) {
        self.idle.lock().remove(server);
    }

    pub(super) fn ask<T>(
        &self,
        server: &Endpoint,
        ask: impl Fn(&mut BlockingConnection) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.ask_through(server, || self.dialer.connect(server, 0, "topology"), ask)
    }

    pub(super) fn ask_through<T>(
        &self,
        server: &Endpoint,
        connect: impl FnOnce() -> Result<BlockingConnection, Fault>,
        ask: impl Fn(&mut BlockingConnection) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let ask_and_keep = |mut connection| {
            let answer = ask(&mut connection)?;
            self.idle.lock().insert(server.clone(), connection);
            Ok(answer)
        };
        let kept = self.idle.lock().remove(server);
        match kept.map(ask_and_keep) {
            // The server's `timeout` may have closed the kept one.
            None | Some(Err(Fault::Lost(_))) => ask_and_keep(connect()?),
            Some(answer) => answer,
        }
    }
}
