//! What a lookout needs to know of the proxy, which it cannot import.

use crate::upstream::Endpoint;

pub trait ProxyConnections: Send + Sync {
    /// Every connection to `server`, from before it is dialled until after it is closed.
    fn to(&self, server: &Endpoint) -> Vec<ProxyConnection>;
    /// Has each relay that waits on a blocking command look at the watchlist.
    fn wake_blocked(&self);
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProxyConnection {
    pub number: u64,
    /// Its local address. There is none while it connects, or on a Unix socket.
    pub seen_as: Option<Endpoint>,
    /// It may be blocked on a command that its relay cannot show to a new watch.
    pub may_block_unseen: bool,
}
