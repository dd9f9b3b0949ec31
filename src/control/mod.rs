//! Decides how much of a server's time maintenance may take.
//!
//! `controller`, `baseline`, `sizer` and `pacer` are pure: time is an argument. `sensor` and
//! `throttle` share their inputs and outputs between threads.

mod baseline;
mod controller;
mod hold;
mod pacer;
mod sensor;
#[cfg(test)]
mod simulation;
mod sizer;
mod throttle;
mod window;

pub use controller::{Allowance, Controller, Demand, Target};
pub use hold::Hold;
pub use sensor::Sensor;
pub use sizer::Sizer;
pub use throttle::{Throttle, Turn};
pub use window::{Latencies, Window};
