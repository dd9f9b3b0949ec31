//! Sees whether clients still use the keys that a job selects.
//!
//! Jobs put a `Watch` on the `Watchlist`, and the relay shows it requests through an `Observer`.
//! Neither knows of the other.

mod observer;
mod table;
mod watch;

pub use observer::Observer;
pub use table::KeyTable;
pub use watch::{LiveUse, Posted, Use, Watch, Watchlist};
