//! The transparent proxy. It runs on threads of its own, which nothing else shares.
//!
//! A `door` accepts clients and gives each a `session`, whose `relay` moves the bytes. The `router`
//! decides where each door leads. In front of a cluster, `rewrite` keeps clients on the doors.

mod addresses;
mod clients;
mod connection;
mod door;
mod pipe;
mod relay;
mod rewrite;
mod router;
mod socket;
mod workers;

pub use clients::ClientInfo;
pub use router::{Proxy, ProxySettings};
pub use socket::Listeners;
