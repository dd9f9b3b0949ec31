//! What the engine is given: a clock with tasks, the servers, and a disk.
//!
//! The engine is `async` so that a simulation can run all its tasks on one thread, in an order that
//! a seed decides. In the product each task has a thread, and its calls block.

mod contract;
mod large_values;
mod system;
mod tasks;

pub use contract::{Budget, Clock, Host, PartSizes, RehashHelp, Turn};
#[cfg(test)]
pub use contract::{Servers, Task};
pub use large_values::{LARGE_VALUE, LARGEST_IN_A_SIDECAR, LargeValuePermit, LargeValues};
pub(super) use system::system_host;
pub use tasks::Tasks;
