//! Why work on a shard stops short, sorted by how it goes on.

use crate::control::Hold;
use crate::upstream::Fault;

#[derive(Debug, Clone, PartialEq)]
pub enum Interrupt {
    /// Someone asked, or another lane was interrupted.
    Halted,
    LimitReached,
    /// Go on from the checkpoint in a moment.
    Retry(Hold),
    /// The data may have been replaced, so the checkpoint means nothing.
    Rescan(Hold),
    Fatal(Failure),
}

/// Why a job fails, sorted by whose doing it is.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Server(Fault),
    /// The server or the login lacks something that the job needs.
    #[error("{0}")]
    Unsupported(String),
    /// A guard cannot see enough to let the job go on.
    #[error("{0}")]
    Unsafe(String),
    #[error("cannot {action}: {cause}")]
    Disk { action: String, cause: String },
    #[error("cannot start a thread: {0}")]
    NoThread(String),
    #[error("internal error: see the log")]
    Bug,
}

impl Failure {
    pub fn disk(action: impl Into<String>, cause: impl std::fmt::Display) -> Self {
        Self::Disk { action: action.into(), cause: cause.to_string() }
    }
}

impl Interrupt {
    /// When several tasks stop at once, the reason that needs the most attention wins.
    pub fn or_graver(self, other: Option<Self>) -> Self {
        let gravity = |interrupt: &Self| match interrupt {
            Self::Halted => 0,
            // Keys whose reply was lost may be what fills the limit, and they must be tried again.
            Self::LimitReached => 1,
            Self::Retry(_) => 2,
            Self::Rescan(_) => 3,
            Self::Fatal(_) => 4,
        };
        other.filter(|other| gravity(other) >= gravity(&self)).unwrap_or(self)
    }
}

impl From<Failure> for Interrupt {
    fn from(failure: Failure) -> Self {
        Self::Fatal(failure)
    }
}

impl From<Fault> for Interrupt {
    fn from(fault: Fault) -> Self {
        let error = fault.to_string();
        match fault {
            Fault::Lost(_) | Fault::NoToken(_) => Self::Retry(Hold::Unreachable { error }),
            Fault::Silent => Self::Retry(Hold::NoAnswer),
            Fault::Transient(_) | Fault::TooManyClients(_) | Fault::NoScript | Fault::Moved => {
                Self::Retry(Hold::Refused { error })
            }
            Fault::Replacing(_) => Self::Rescan(Hold::Refused { error }),
            Fault::Rejected(_)
            | Fault::NeedsPassword
            | Fault::Forbidden(_)
            | Fault::UnknownCommand(_)
            | Fault::ForbiddenInScript(_)
            | Fault::KeyForbidden(_)
            | Fault::CrossSlot
            | Fault::KeyExists
            | Fault::BadPayload(_)
            | Fault::NoIdleTimes(_)
            | Fault::WrongType
            | Fault::Other(_) => Self::Fatal(Failure::Server(fault)),
        }
    }
}
