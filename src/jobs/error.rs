//! Why a request about a job was refused.

use super::report::JobId;

/// The request itself is wrong.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidRequest(pub String);

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
    #[error("there is no job {0}")]
    NoSuchJob(JobId),
    #[error("job {0} is running in another process")]
    Claimed(JobId),
    /// The job's state does not allow it.
    #[error("{0}")]
    Conflict(String),
    #[error("{0:#}")]
    Failed(anyhow::Error),
}

impl From<anyhow::Error> for JobError {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(error)
    }
}
