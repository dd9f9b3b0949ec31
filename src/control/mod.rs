//! Decides how much of a server's time maintenance may take.
//!
//! `law`, `baseline`, `sizer` and `pacer` are pure: time is an argument. `sensor` and
//! `throttle` share their inputs and outputs between threads.

mod baseline;
mod hold;
mod law;
mod pacer;
mod sensor;
#[cfg(test)]
mod simulation;
mod sizer;
mod throttle;
mod window;

pub use hold::Hold;
pub use law::{Allowance, Demand, Law, Target};
pub use sensor::Sensor;
pub use sizer::Sizer;
pub use throttle::{Throttle, Turn};
pub use window::{Latencies, Window};
