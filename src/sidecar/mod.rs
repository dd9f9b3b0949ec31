//! `slacktide serve`: puts the proxy, the jobs and the admin port together, and ends them in order.

mod allocator;
mod briefing;
mod handover;
mod lifecycle;
mod logging;
mod upgrade;

pub use lifecycle::{Start, serve};
