//! `slacktide serve`: puts the proxy, the jobs and the admin port together, and ends them in order.

mod handover;
mod lifecycle;

pub use lifecycle::{Start, serve};
