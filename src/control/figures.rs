//! What a budget needs to know of a server besides its latency.

use super::Hold;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Question {
    Replicas,
    Memory,
    Heap,
}

/// The answer to a question. `None` stands for a server that does not tell.
#[derive(Debug, Clone, PartialEq)]
pub enum Finding {
    Replicas {
        /// How far a replica may fall behind before the server drops it.
        buffer_bytes: u64,
        awaited: Vec<ReplicaLag>,
    },
    Memory(Option<MemoryFigures>),
    Heap(Option<Heap>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct ReplicaLag {
    /// `None` during a full sync.
    pub bytes: Option<u64>,
    /// Why a job would wait for it.
    pub hold: Hold,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct MemoryFigures {
    /// Objects that wait for the background thread, and those that it has ever freed.
    pub lazy_pending: u64,
    pub lazy_freed: u64,
    /// The allocator's pages in use, and all that it holds, in bytes. Up to 100 ms old.
    pub active: u64,
    pub resident: u64,
}

impl MemoryFigures {
    pub(super) fn ever_queued(&self) -> u64 {
        self.lazy_pending + self.lazy_freed
    }
}

/// The allocator's own account, which is current, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Heap {
    pub active: u64,
    pub resident: u64,
    pub metadata: u64,
    pub has_one_core: bool,
}

impl Heap {
    /// The pages that are empty and not yet given back.
    pub(super) fn backlog(self) -> u64 {
        self.resident.saturating_sub(self.active + self.metadata)
    }
}
