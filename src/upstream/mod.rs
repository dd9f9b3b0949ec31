//! The servers behind slacktide: how to reach them, what they are, and how they are doing.

mod address;
mod deployment;
mod dialer;
mod endpoint;
mod fault;
mod info;
mod node;
mod pressure;
mod readings;
mod reclaim;
mod slots;
mod tls;
mod topology;

pub use address::{Address, Secret};
pub use deployment::{Deployment, Tuning};
pub use dialer::{Access, BlockingConnection, Dialer, EMPTY_SCAN, pack};
pub use endpoint::Endpoint;
pub use fault::Fault;
pub use info::Info;
pub use node::{InUse, Node, Write};
pub use readings::{Reading, Second};
pub use slots::Slots;
pub use tls::{TlsFiles, server_config};
pub use topology::{Member, Role, Topology};
