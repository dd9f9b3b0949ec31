//! slacktide: a Redis and Valkey sidecar that does maintenance in the server's spare time.
//!
//! Each module imports only those above it. `proxy` and `jobs` never import each other.
//!
//! | Module | Job |
//! |---|---|
//! | [`units`] | Quantities as text |
//! | `stamps` | When received bytes reached this machine |
//! | [`disk`] | Private and atomic files, and the disk as a job sees it |
//! | [`keys`] | Names, globs, selections and key lists |
//! | [`resp`] | Framing, and pairing of requests with replies |
//! | [`sample`] | Prefix groups, estimates and findings |
//! | [`control`] | The budget that decides every wait of a job |
//! | [`upstream`] | Connections, topology, and a probe for each server |
//! | [`usage`] | Which selected keys clients still use |
//! | [`backup`] | The backup file |
//! | [`proxy`] | Listeners and the relay |
//! | [`jobs`] | The engine, its sources and actions, and job state |
//! | [`policy`] | Jobs that start on a schedule, or when memory runs short |
//! | [`config`] | Flags, variables and the file, merged |
//! | [`admin`] | The HTTP API and its client |
//! | [`sidecar`] | `serve`: start, reload, hand over, stop |
//! | [`demo`] | Throwaway servers and a load generator, for `demo`, tests and benchmarks |
//! | [`cli`] | Commands, progress and tables |
//!
//! The command line and the HTTP API are the stable interfaces. This library is not.

pub mod admin;
pub mod backup;
pub mod cli;
pub mod config;
pub mod control;
pub mod demo;
pub mod disk;
pub mod jobs;
pub mod keys;
pub mod policy;
pub mod proxy;
pub mod resp;
pub mod sample;
pub mod sidecar;
mod stamps;
#[cfg(test)]
mod testing;
pub mod units;
pub mod upstream;
pub mod usage;
