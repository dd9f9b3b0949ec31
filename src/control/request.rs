//! What a lane asks a budget for, and what it reports back.

use std::time::{Duration, Instant};

use super::{JobShare, MemoryFigures};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Read,
    /// A change that deletes nothing.
    Write,
    Delete,
}

/// One slice.
#[derive(Debug, Clone, Copy)]
pub struct Request {
    pub work: Work,
    pub keys: usize,
    /// What it adds to a replica's buffer.
    pub bytes: u64,
    /// How long it should occupy the server.
    pub expected: Duration,
    pub share: Option<JobShare>,
}

/// The commands that must follow a slice's own, in this order.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Extras {
    /// MEMORY PURGE.
    pub purges_pages: bool,
    /// INFO memory.
    pub asks_memory: bool,
}

/// When commands left, and when their last reply reached this machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timing {
    pub sent: Instant,
    pub answered: Instant,
}

#[derive(Debug, Clone, Copy)]
pub struct Answer {
    pub timing: Timing,
    pub memory: Option<MemoryFigures>,
    pub is_purge_refused: bool,
}

/// How long a slice occupied the server.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cost {
    About(Duration),
    /// Its reply took `excess` longer than the transit, and was held back for `delay` or more.
    HeldBack {
        excess: Duration,
        delay: Duration,
    },
}

impl Cost {
    pub fn most(self) -> Duration {
        match self {
            Self::About(busy) => busy,
            Self::HeldBack { excess, delay } => excess.saturating_sub(delay),
        }
    }
}
