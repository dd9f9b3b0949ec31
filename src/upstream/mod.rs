//! The servers behind slacktide: how to reach them, what they are, and how they are doing.

mod address;
mod blocking;
mod connection;
mod deployment;
mod dialer;
mod dials;
mod discovery;
mod endpoint;
mod fault;
mod info;
mod node;
mod pressure;
mod readings;
mod reclaim;
mod replicas;
mod scouts;
mod sentinels;
mod slots;
mod tls;
mod topology;
mod watcher;

pub use address::{Address, Secret};
pub use blocking::{BlockingConnection, Closer};
pub use connection::{Connection, EMPTY_SCAN, Reply, pack};
pub use deployment::{Deployment, Tuning};
pub use dialer::{Access, Dialer};
pub use dials::Dials;
pub use endpoint::Endpoint;
pub use fault::Fault;
pub use info::{Info, ReplicaLink};
pub use node::{Booking, InUse, Node, Write};
pub use readings::{Counters, Reading, Second};
pub use replicas::ReplicaWatch;
pub use slots::Slots;
pub use tls::{TlsFiles, server_config};
pub use topology::{Member, Role, Topology};
