//! The real binary against real servers, grouped by promise. `REDIS_SERVER` names the server.

mod admin;
mod apply;
mod clients;
mod cluster;
mod cluster_support;
mod deployments;
mod expire;
mod faults;
mod guards;
mod holds;
mod idle;
mod jobs;
mod list_forms;
mod lists;
mod live_use;
mod messages;
mod operations;
mod other_servers;
mod parallel;
mod protection;
mod proxy;
mod purge;
mod released;
mod sample;
mod sample_rows;
mod selection;
mod sentinel;
mod soak;
mod soak_servers;
#[path = "../stand_ins/mod.rs"]
mod stand_ins;
mod stopping;
mod support;
mod tls;
mod transparent;
mod undo;
