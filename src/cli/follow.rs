//! Stays with a job until it stops.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::backend::Backend;
use super::failure::Outcome;
use super::progress::Progress;
use crate::jobs::{JobId, Report, State, Stop};

const POLL: Duration = Duration::from_millis(100);
const OUTPUT_GRACE: Duration = Duration::from_millis(400);
/// How long a sidecar gets to come back and take its job up again.
const RESTART_GRACE: Duration = Duration::from_secs(10);

/// Set by the first of its signals. A second one ends the process at once.
#[derive(Default)]
pub(super) struct Interruption(Arc<AtomicBool>);

impl Interruption {
    pub(super) fn by(signals: &[c_int]) -> std::io::Result<Self> {
        let flag = Arc::new(AtomicBool::new(false));
        for &signal in signals {
            signal_hook::flag::register_conditional_shutdown(signal, 1, flag.clone())?;
            signal_hook::flag::register(signal, flag.clone())?;
        }
        Ok(Self(flag))
    }

    pub(super) fn has_come(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Starting a job can wait long for a server or a large file, and a signal does not.
    pub(super) fn await_start(
        &self,
        start: impl FnOnce() -> Outcome<Report> + Send + 'static,
    ) -> Outcome<Report> {
        let (sender, started) = mpsc::channel();
        std::thread::spawn(move || sender.send(start()).is_ok());
        loop {
            let has_come = self.has_come();
            match started.recv_timeout(POLL) {
                Ok(outcome) => return outcome,
                Err(mpsc::RecvTimeoutError::Timeout) if !has_come => {}
                Err(_) => return Err(anyhow!("stopped before the job had started").into()),
            }
        }
    }
}

/// Runs `attend`, which may block on output that nobody reads. An interruption then still pauses the
/// job, and ends the process.
pub(super) fn despite_stalled_output<T>(
    backend: &Backend,
    id: JobId,
    interruption: &Interruption,
    attend: impl FnOnce() -> T,
) -> T {
    let (attending, ended) = mpsc::channel::<()>();
    let goes_on_for = move |time| ended.recv_timeout(time) == Err(mpsc::RecvTimeoutError::Timeout);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while goes_on_for(POLL) {
                if interruption.has_come() && goes_on_for(OUTPUT_GRACE) {
                    backend.stop(id, Stop::Pause).ok();
                    if goes_on_for(OUTPUT_GRACE) {
                        std::process::exit(1);
                    }
                }
            }
        });
        let _attending = attending;
        attend()
    })
}

/// An interruption pauses the job. `meanwhile` is called about ten times a second.
pub(super) fn follow(
    backend: &Backend,
    id: JobId,
    interruption: &Interruption,
    mut meanwhile: impl FnMut(),
) -> Outcome<Report> {
    let (mut progress, mut last_running) = (Progress::new(), None);
    loop {
        if interruption.has_come() {
            // It may have ended by itself in this instant.
            return backend.stop(id, Stop::Pause).or_else(|failure| {
                backend
                    .report(id, Duration::ZERO)
                    .ok()
                    .filter(|report| report.state != State::Running)
                    .ok_or(failure)
            });
        }
        let report = backend.report(id, POLL)?;
        let may_come_back = matches!(backend, Backend::Sidecar(..))
            && last_running.is_none_or(|last: Instant| last.elapsed() < RESTART_GRACE);
        match report.state {
            State::Running => {
                meanwhile();
                progress.show(&report);
                last_running = Some(Instant::now());
            }
            State::Interrupted if may_come_back => {
                last_running.get_or_insert_with(Instant::now);
                std::thread::sleep(POLL);
            }
            _ => return Ok(report),
        }
    }
}
