//! One run of a job, from being taken up to its last checkpoint.
//!
//! The `supervisor` touches no server and no file, so that nothing can keep it from stopping the
//! job. It leaves all that to `work`, and reports on it through the `stage`.

mod live;
mod stage;
mod supervisor;
mod work;

pub(super) use live::Proxied;
pub(super) use supervisor::{STOPS_WITHIN, run};
pub(super) use work::Start;
