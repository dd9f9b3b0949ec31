//! Why work on a shard stops short, sorted by how it goes on.

use crate::control::Hold;
use crate::upstream::Fault;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Interrupt {
    /// Someone asked, or another lane was interrupted.
    Halted,
    LimitReached,
    /// Go on from the checkpoint in a moment.
    Retry(Hold),
    /// The data may have been replaced, so the checkpoint means nothing.
    Rescan(Hold),
    Fatal(String),
}

impl Interrupt {
    /// When several threads stop at once, the reason that allows the least wins.
    pub(super) fn or_graver(self, other: Option<Self>) -> Self {
        let gravity = |interrupt: &Self| match interrupt {
            Self::Halted => 0,
            Self::Retry(_) => 1,
            Self::Rescan(_) => 2,
            Self::LimitReached => 3,
            Self::Fatal(_) => 4,
        };
        other.filter(|other| gravity(other) >= gravity(&self)).unwrap_or(self)
    }

    /// A bug in one thread fails its job, and leaves no other thread waiting for it.
    pub(super) fn on_panic(work: impl FnOnce() -> Result<(), Self>) -> Result<(), Self> {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        outcome.unwrap_or_else(|_| Err(Self::Fatal("internal error: see the log".into())))
    }

    pub(super) fn disk(what: &str, error: impl std::fmt::Display) -> Self {
        Self::Fatal(format!("cannot {what}: {error}"))
    }
}

impl From<Fault> for Interrupt {
    fn from(fault: Fault) -> Self {
        let error = fault.to_string();
        match fault {
            Fault::Lost(_) => Self::Retry(Hold::Unreachable { error }),
            Fault::Silent => Self::Retry(Hold::NoAnswer),
            Fault::Transient(_) | Fault::TooManyClients(_) | Fault::NoScript | Fault::Moved => {
                Self::Retry(Hold::Refused { error })
            }
            Fault::Replacing(_) => Self::Rescan(Hold::Refused { error }),
            Fault::Rejected(_)
            | Fault::NeedsPassword
            | Fault::Forbidden(_)
            | Fault::KeyForbidden(_)
            | Fault::CrossSlot
            | Fault::ForbiddenInScript(_)
            | Fault::KeyExists
            | Fault::BadPayload(_)
            | Fault::NoIdleTimes(_)
            | Fault::WrongType
            | Fault::Other(_) => Self::Fatal(error),
        }
    }
}
