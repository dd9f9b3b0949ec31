//! Starts threads at the priority of whoever made the spawner. On Linux a thread inherits that of
//! its parent, and a job's threads have given theirs up for good.

use std::sync::mpsc::{self, Sender};
use std::thread::{self, Thread};

type Order = (Box<dyn FnOnce() + Send>, Sender<Thread>);

pub(super) struct Spawner(Sender<Order>);

impl Spawner {
    pub(super) fn new() -> Self {
        let (sender, orders) = mpsc::channel::<Order>();
        thread::spawn(move || {
            for (task, started) in orders {
                if let Ok(handle) = thread::Builder::new().spawn(task) {
                    started.send(handle.thread().clone()).ok();
                }
            }
        });
        Self(sender)
    }

    /// Panics if the system has no thread to give, as `thread::spawn` does.
    pub(super) fn spawn(&self, task: impl FnOnce() + Send + 'static) -> Thread {
        let (sender, started) = mpsc::channel();
        self.0.send((Box::new(task), sender)).ok();
        started.recv().expect("the system has no thread to give")
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use rustix::process::nice;

    use super::*;

    #[test]
    fn a_thread_does_not_get_the_priority_of_the_one_that_asks_for_it() {
        let (spawner, (sender, priority)) = (Spawner::new(), mpsc::channel());
        thread::spawn(move || {
            nice(10).unwrap();
            spawner.spawn(move || sender.send(nice(0).unwrap()).unwrap());
        });
        assert_eq!(priority.recv().unwrap(), nice(0).unwrap());
    }
}
