//! The transparent proxy. It runs on threads of its own, which nothing else shares.
//!
//! A `door` accepts clients, and the `router` decides where each door leads. Each `connection` has a
//! `relay` that moves its bytes, and a `session` that makes every decision about them. In front of a
//! cluster, `rewrite` keeps clients on the doors.

mod addresses;
mod blocking;
mod clients;
mod connection;
mod door;
mod guard;
mod listings;
mod pipe;
mod relay;
mod rewrite;
mod router;
mod session;
#[cfg(test)]
mod session_tests;
mod socket;
mod stamped;
mod workers;

pub use clients::{ClientInfo, Detached};
pub use guard::Exposure;
pub use relay::SNAPSHOT_FORMAT;
pub use router::{Adoption, Proxy, ProxySettings};
pub use socket::Listeners;
