//! Runs a job over a whole deployment.
//!
//! `cover` keeps a worker on each `shard` until finished passes cover every slot. A worker runs as
//! many `lane`s as its pipeline is deep. A lane takes one part after another, and hands its keys to
//! the `gate` or, if nothing is to change, to a `preview`.

mod cover;
mod gate;
mod identity;
mod idle_evidence;
mod lane;
mod near_misses;
mod preview;
mod rehash;
mod replica;
mod replication;
mod sample_run;
mod screen;
mod shard;
mod sweep;

pub(super) use cover::{Ending, cover};
pub(super) use sweep::Sweep;
