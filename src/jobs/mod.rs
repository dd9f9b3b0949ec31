//! Jobs: a key source, a filter and an action, run under each server's throttle.
//!
//! `manager` starts and stops a `job`, whose `engine` feeds keys from a `source` to an `action`.
//! `store` keeps what must outlive the process.

mod action;
mod engine;
mod error;
mod files;
mod forecast;
mod intake;
mod interrupt;
mod job;
mod ledger;
mod live;
mod manager;
mod pass;
mod report;
mod run;
mod source;
mod spec;
mod store;
mod wire;

pub use error::JobError;
pub use forecast::Forecast;

pub use manager::{Host, Manager, Rules};
pub use report::{JobId, PolicyRun, Report, ShardReport, State, Stop};
pub use spec::{Expiry, Limits, Restore, Spec, Task, path_word};
pub use store::{Record, Runner, Store};
