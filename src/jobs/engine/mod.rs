//! Runs a job over a whole deployment.
//!
//! A `sweep` keeps a worker on each `shard` until finished passes cover every slot. A worker runs
//! as many `lane`s as its pipeline is deep. A lane takes one part after another.

mod lane;
mod passes;
mod rehash;
mod replica;
mod shard;
mod sight;
mod surveying;
mod sweep;

pub(super) use passes::Passes;
pub(super) use surveying::Surveying;
pub(super) use sweep::{Ending, Purpose, Sweep};
