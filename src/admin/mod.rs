//! The admin port, and how commands find and call it.

mod access;
mod api;
mod client;
mod metrics;
mod page;
mod presence;
mod status;
mod view;

pub use api::{Api, Verb, router};
pub use client::{CallError, Client};
pub use presence::Presence;
pub use status::Status;
