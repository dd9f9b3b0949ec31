//! `slacktide serve`: puts the proxy, the jobs and the admin port together, and ends them in order.

mod handover;
mod lifecycle;
mod logging;

pub use lifecycle::{Start, serve};
