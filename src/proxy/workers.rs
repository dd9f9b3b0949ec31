//! The relay's threads. Each has a runtime of its own, so a connection never changes thread.

use std::io;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::runtime::{Builder, Handle};

pub(super) struct Workers {
    runtimes: Vec<Handle>,
    turn: AtomicUsize,
}

impl Workers {
    pub(super) fn start(threads: NonZeroUsize) -> io::Result<Self> {
        let start = |_| {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            let thread = std::thread::Builder::new().name("relay".into());
            thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
            Ok(handle)
        };
        let runtimes = (0..threads.get()).map(start).collect::<io::Result<_>>()?;
        Ok(Self { runtimes, turn: AtomicUsize::new(0) })
    }

    pub(super) fn next(&self) -> &Handle {
        &self.runtimes[self.turn.fetch_add(1, Relaxed) % self.runtimes.len()]
    }
}
