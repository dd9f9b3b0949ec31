//! Why a request about a job was refused.

use super::JobId;

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    /// The request itself is wrong.
    #[error("{0}")]
    Invalid(String),
    #[error("there is no job {0}")]
    NoSuchJob(JobId),
    /// The job's state does not allow it.
    #[error("{0}")]
    Conflict(String),
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}
