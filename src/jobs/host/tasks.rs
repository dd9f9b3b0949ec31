//! Tasks whose endings someone waits for. Nobody has to: one that is stuck can be left behind.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::contract::Clock;
use crate::jobs::interrupt::{Failure, Interrupt};

type Ending<Label, T> = (Label, Result<T, Interrupt>);

pub struct Tasks<Label, T> {
    clock: Arc<dyn Clock>,
    report: UnboundedSender<Ending<Label, T>>,
    endings: UnboundedReceiver<Ending<Label, T>>,
    running: usize,
}

impl<Label: Clone + Send + 'static, T: Send + 'static> Tasks<Label, T> {
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        let (report, endings) = unbounded_channel();
        Self { clock, report, endings, running: 0 }
    }

    /// A bug in a task fails its job, and leaves no other task waiting for it.
    pub fn spawn(
        &mut self,
        label: Label,
        work: impl Future<Output = Result<T, Interrupt>> + Send + 'static,
    ) {
        let report = self.report.clone();
        let its_label = label.clone();
        let task = async move {
            let outcome = AssertUnwindSafe(work).catch_unwind().await;
            report.send((its_label, outcome.unwrap_or(Err(Failure::Bug.into())))).ok();
        };
        if let Err(error) = self.clock.spawn(Box::pin(task)) {
            self.report.send((label, Err(Failure::NoThread(error.to_string()).into()))).ok();
        }
        self.running += 1;
    }

    pub fn running(&self) -> usize {
        self.running
    }

    /// A task that has ended, if one has.
    pub fn try_next(&mut self) -> Option<Ending<Label, T>> {
        let ending = self.endings.try_recv().ok()?;
        self.running -= 1;
        Some(ending)
    }

    /// The next task to end, if one does within `patience`.
    pub async fn next(&mut self, patience: Duration) -> Option<Ending<Label, T>> {
        let timeout = async {
            self.clock.sleep(patience).await;
            None
        };
        let ending = self.endings.recv().or(timeout).await?;
        self.running -= 1;
        Some(ending)
    }
}
