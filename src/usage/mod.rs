//! Sees whether clients still use the keys that a job selects.
//!
//! A job keeps a `Lookout`, which has two sources:
//!
//! - The proxy. The lookout puts a `watch` on the `watchlist`, and each relay shows it requests
//!   through an `observer`, which finds their keys with the command `table`.
//! - The servers, under `--if-unused`. A `census` asks each for its `client_list`, and `evidence`
//!   judges which of those clients can be spoken for.
//!
//! Both end in a `report`, and may raise an `objection`.

mod census;
mod client_list;
mod connections;
mod evidence;
mod lookout;
mod objection;
mod observer;
mod report;
mod table;
mod watch;
mod watchlist;

pub use connections::{ProxyConnection, ProxyConnections};
pub use lookout::{Lookout, LookoutError, UnusedGuard};
pub use objection::Objection;
pub use observer::Observer;
pub use report::{Coverage, LiveUse, ServerGap, UnseenClient, UnseenReason, UnseenServer, Use};
pub use watch::ObservedClient;
pub use watchlist::Watchlist;
