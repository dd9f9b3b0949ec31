//! What must outlive the process: one folder a job, locked by the process that runs it.
//!
//! The `record` is saved twice a second. The `journal` has each batch since then, so that after a
//! crash the `ledger` and the `log` are whole. The `recorder` keeps all of them in step.

mod folder;
mod journal;
mod ledger;
mod log;
mod outlook;
mod pass;
mod protection;
mod record;
mod recorder;
mod recovery;
mod store;
mod version_1;

pub(super) use folder::Folder;
pub(super) use ledger::Settlement;
pub(super) use log::KeyLog;
pub(super) use outlook::Outlook;
pub(super) use pass::{Pass, Passes, Rewalks};
pub use protection::publish_protection;
pub(super) use protection::read_protection;
pub use record::{Record, Runner};
pub(super) use recorder::{Admission, Batch, Recorder};
#[cfg(test)]
pub(super) use recovery::cancel;
pub(super) use recovery::recover;
pub(super) use store::Claim;
pub use store::Store;
