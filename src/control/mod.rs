//! Decides how much of a server's time maintenance may take, and when.
//!
//! `budget` makes every decision for one server, from the parts beside it. All of those are pure:
//! time is an argument. `sensor` and `throttle` share inputs and decisions between threads.

mod account;
mod baseline;
mod budget;
mod controller;
mod figures;
mod freeing;
mod gains;
mod hold;
mod job_shares;
mod limit;
mod pacer;
mod page_evidence;
mod page_purge;
mod probes;
mod rehash;
mod replica_room;
mod request;
mod sensor;
#[cfg(test)]
mod simulation;
mod sizer;
mod source;
mod target;
mod throttle;
mod window;
mod write_delay;

pub use budget::{Allowance, Budget, Settings, TICK};
pub use figures::{Finding, Heap, MemoryFigures, Question, ReplicaLag};
pub use hold::Hold;
pub use job_shares::JobShare;
pub use limit::Limit;
pub use request::{Answer, Cost, Extras, Request, Timing, Work};
pub use sensor::Sensor;
pub use sizer::Sizer;
pub use source::Source;
pub use target::Target;
pub use throttle::{Asking, Stop, Throttle, Turn};
pub use window::{Latencies, Window};
