//! Counts the connections that this process opens to each server.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::Endpoint;

#[derive(Debug, Default)]
pub struct Dials(Mutex<HashMap<Endpoint, DialCount>>);

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct DialCount {
    pub begun: u64,
    /// Connected or failed. The others may reach the server at any moment.
    pub ended: u64,
}

/// An attempt to connect, which ends when this is dropped.
#[must_use]
pub struct Dial<'a> {
    dials: &'a Dials,
    server: &'a Endpoint,
}

impl Dials {
    pub fn begin<'a>(&'a self, server: &'a Endpoint) -> Dial<'a> {
        self.0.lock().entry(server.clone()).or_default().begun += 1;
        Dial { dials: self, server }
    }

    pub fn to(&self, server: &Endpoint) -> DialCount {
        self.0.lock().get(server).copied().unwrap_or_default()
    }
}

impl Drop for Dial<'_> {
    fn drop(&mut self) {
        if let Some(count) = self.dials.0.lock().get_mut(self.server) {
            count.ended += 1;
        }
    }
}
