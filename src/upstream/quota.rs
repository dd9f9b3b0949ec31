//! Bounds the connections that all of a process's jobs have to one server.
//!
//! They get half of what the server's other clients leave under `maxclients`. Two thirds of that are
//! for each job's first few connections, and the rest is for further lanes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Enough for the 32 jobs that may run at once.
const MOST_CONNECTIONS: usize = 144;
/// One watches the server, one is a lane, and one is for questions on the side.
const CONNECTIONS_PER_JOB: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Quota {
    pub jobs: usize,
    /// Beyond each job's first.
    pub lanes: usize,
}

impl Quota {
    /// What may be kept, so that a few more clients do not at once cost a job its connections.
    pub(super) fn with_slack(self) -> Self {
        Self { jobs: self.jobs * 3 / 2, lanes: self.lanes * 3 / 2 }
    }

    /// `room` is how many connections the server would take if no job had any, where it says.
    pub(super) fn within(room: Option<usize>) -> Self {
        let connections = room.map_or(MOST_CONNECTIONS, |room| MOST_CONNECTIONS.min(room / 2));
        let jobs = (connections * 2 / 3 / CONNECTIONS_PER_JOB)
            .max(usize::from(connections >= CONNECTIONS_PER_JOB));
        Self { jobs, lanes: (connections / 3).min(connections - jobs * CONNECTIONS_PER_JOB) }
    }
}

/// A count of things that are in use.
#[derive(Debug, Default)]
pub struct Seats(Arc<AtomicUsize>);

/// It is given back when it is dropped.
#[derive(Debug)]
pub struct Seat(Arc<AtomicUsize>);

impl Seats {
    pub fn taken(&self) -> usize {
        self.0.load(SeqCst)
    }

    /// `None` if `most` are taken.
    pub fn take(&self, most: usize) -> Option<Seat> {
        let one_more = |taken| (taken < most).then_some(taken + 1);
        self.0.try_update(SeqCst, SeqCst, one_more).ok().map(|_| Seat(self.0.clone()))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_never_get_more_than_half_of_the_room() {
        for room in 0..1000 {
            let Quota { jobs, lanes } = Quota::within(Some(room));
            assert!(jobs * CONNECTIONS_PER_JOB + lanes <= room / 2, "{room}");
            assert_eq!(jobs > 0, room >= 6, "{room}");
        }
        assert_eq!(Quota::within(None), Quota { jobs: 32, lanes: 48 });
    }
}
