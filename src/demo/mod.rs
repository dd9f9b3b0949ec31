//! A throwaway server, a sidecar in front of it, and traffic: for `slacktide demo`, the tests and
//! the benchmarks.

mod load;
mod process;
mod server;

pub use load::{Load, Samples};
pub use process::{Process, Sidecar, await_condition};
pub use server::{Server, free_port};
