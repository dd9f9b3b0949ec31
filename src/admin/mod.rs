//! The admin port, and how commands find and call it.

mod access;
mod api;
mod client;
mod metrics;
mod page;
mod presence;
mod server;
mod status;
mod view;

pub use api::{Api, Verb};
pub use client::{CallError, Client};
pub use presence::Presence;
pub use server::serve;
pub use status::Status;
