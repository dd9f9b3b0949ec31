//! slacktide: a Redis and Valkey sidecar that does maintenance in the server's spare time.
//!
//! Each module imports only those above it. `proxy` and `jobs` never import each other.
//!
//! | Module | Job |
//! |---|---|
//! | `units`, `files` | Quantities as text; private and atomic files |
//! | [`keys`] | Names, globs, selections and key lists |
//! | [`resp`] | Framing, and pairing of requests with replies |
//! | [`control`] | Latency windows, the control law, pacing |
//! | [`upstream`] | Connections, topology, and a controller for each server |
//! | [`proxy`] | Listeners and the relay |
//! | [`jobs`] | The engine, its sources and actions, and job state |
//! | [`config`] | Flags, variables and the file, merged |
//! | [`admin`] | The HTTP API and its client |
//! | [`sidecar`] | `serve`: start, reload, hand over, stop |
//! | [`demo`] | Throwaway servers and a load generator, for `demo`, tests and benchmarks |
//! | [`cli`] | Commands, progress and tables |
//!
//! The command line and the HTTP API are the stable interfaces. This library is not.

pub mod admin;
pub mod cli;
pub mod config;
pub mod control;
pub mod demo;
mod files;
pub mod jobs;
pub mod keys;
pub mod proxy;
pub mod resp;
pub mod sidecar;
#[cfg(test)]
mod testing;
pub mod units;
pub mod upstream;
