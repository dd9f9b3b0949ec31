//! What a key must be, beyond its name.
//!
//! `definition` turns a plan into conditions, as data. `conditions.lua` applies them in the same
//! step as a change, `inspector` with plain commands, and `Conditions::judge_dump` to a backup.

mod definition;
mod history;
mod idle;
mod inspector;

pub(super) use definition::{Condition, Conditions, FieldTtls, exact_samples};
pub(super) use history::History;
pub(super) use idle::{Distrust, IdleClock, IdleJudge, Witness};
pub(super) use inspector::Inspector;

/// The start of every script. It gives `option`, `letters` and `failure`.
pub(super) const SCRIPT_START: &str = include_str!("conditions.lua");
