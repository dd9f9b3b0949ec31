//! Standing policies: jobs that a sidecar starts by itself.

mod definition;
mod scheduler;
mod timetable;

pub use definition::{Policies, Policy};
pub use scheduler::{Scheduler, Warnings};
