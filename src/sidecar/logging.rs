//! Writes the log from a thread of its own, so that a stalled stderr holds up nothing else.

use std::io::IsTerminal;
use std::sync::mpsc;
use std::time::Duration;

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

use crate::config::LogFormat;

/// While this many lines wait, later ones are dropped.
const MOST_WAITING_LINES: usize = 10_000;
const LONGEST_FLUSH: Duration = Duration::from_millis(300);

/// Dropping it writes the lines that still wait, if stderr takes them soon.
pub(super) struct Logging(Option<WorkerGuard>);

impl Logging {
    pub(super) fn start(format: LogFormat) -> Self {
        let (writer, guard) = NonBlockingBuilder::default()
            .buffered_lines_limit(MOST_WAITING_LINES)
            .finish(std::io::stderr());
        let logger = tracing_subscriber::fmt()
            .with_writer(writer)
            .with_target(false)
            .log_internal_errors(false);
        match format {
            LogFormat::Json => logger.json().flatten_event(true).init(),
            LogFormat::Text if std::io::stderr().is_terminal() => logger.without_time().init(),
            LogFormat::Text => logger.init(),
        }
        Self(Some(guard))
    }
}

impl Drop for Logging {
    fn drop(&mut self) {
        // The guard reports its own timeout on stderr, and would block there.
        let (flushing, flushed) = mpsc::channel::<()>();
        let guard = self.0.take();
        std::thread::spawn(move || drop((guard, flushing)));
        flushed.recv_timeout(LONGEST_FLUSH).ok();
    }
}
