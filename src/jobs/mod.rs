//! Jobs: keys from a source, through a filter, to an operation, under each server's budget.
//!
//! Each module imports only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `spec`, `report`, `error`, `plan`, `request` | A request, what a job says of itself, the checked request, and its check |
//! | `interrupt`, `rate` | Why work stops, and `--max-rate` |
//! | `host`, `paced`, `round` | What a job is given, a connection that takes turns, and what becomes of a key |
//! | `condition` | What a key must be, beyond its name |
//! | `operation` | Unlink, expire, restore, copy-then-unlink and sample |
//! | `source` | Scans, key lists and backups |
//! | `state` | The record, ledger, journal and log on disk |
//! | `job`, `apply`, `intake` | What a job's tasks share, and how a job is made from a dry run or a request |
//! | `inquiry` | Questions before and after a sweep: a list's doubts, the login's rights, why nothing matched |
//! | `engine` | Lanes, shards and the gate that every change passes |
//! | `forecast`, `run` | One run of a job, from being taken up to its last checkpoint |
//! | `rules`, `manager` | What the config imposes, and the jobs of one process |

mod apply;
mod condition;
mod engine;
mod error;
mod forecast;
mod host;
mod inquiry;
mod intake;
mod interrupt;
mod job;
mod manager;
mod operation;
mod paced;
mod plan;
mod rate;
mod report;
mod request;
mod round;
mod rules;
mod run;
#[cfg(test)]
mod simulation;
mod source;
mod spec;
mod state;

pub use error::{InvalidRequest, JobError};
pub use intake::PIPED_LIST_PREFIX;
pub use manager::{Manager, Process, Request};
pub use report::{Forecast, JobId, PolicyRun, Report, ShardReport, State, Stop};
pub use rules::Rules;
pub use spec::{CALLER, Expiry, Limits, Restore, Spec, Task};
pub use state::{Record, Runner, Store, publish_protection};
