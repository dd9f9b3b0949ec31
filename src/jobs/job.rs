//! What the tasks of one running job share.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::host::Host;
use super::interrupt::Interrupt;
use super::paced::{Gauges, POLL, Pace};
use super::plan::Plan;
use super::rate::{Permit, RateLimit};
use super::report::{Report, State, Stop};
use super::state::{Folder, Record, Recorder};
use crate::control::JobShare;
use crate::keys::Glob;
use crate::sample::Subject;
use crate::upstream::{Connection, Endpoint, Fault, Seat};

/// A journal is left for the other once it is this many times the smallest part of a file.
const PARTS_PER_JOURNAL: u64 = 4;

pub struct Job {
    pub plan: Arc<Plan>,
    pub host: Host,
    pub folder: Folder,
    pub recorder: Recorder,
    /// Once this is set, no change is sent.
    pub is_stopping: Arc<AtomicBool>,
    /// Replaced as a whole, so that a lane can tell that it has changed.
    protect: Mutex<Arc<[Glob]>>,
    rate: Mutex<RateLimit>,
    share: Option<JobShare>,
    stop: Mutex<Option<Stop>>,
    phase: Mutex<Phase>,
    /// Its right to connections.
    seat: Mutex<Option<Seat>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Running,
    /// It sends nothing more, but a file keeps it from saving that.
    Stopped,
    Saved,
    /// It has failed to save its last state.
    Unsaved,
}

impl Job {
    /// `record` is on disk as it is.
    pub fn new(record: Record, plan: Plan, folder: Folder, host: Host) -> Self {
        let journal_bytes = PARTS_PER_JOURNAL * host.part_sizes.file_bytes;
        let job = Self {
            protect: Mutex::new(record.spec.protect.clone().into()),
            recorder: Recorder::new(folder.clone(), record, plan.limit, journal_bytes),
            share: plan.max_share.map(JobShare::new),
            plan: Arc::new(plan),
            host,
            folder,
            is_stopping: Arc::default(),
            rate: Mutex::default(),
            stop: Mutex::default(),
            phase: Mutex::new(Phase::Running),
            seat: Mutex::default(),
        };
        job.limit_rate(None);
        job
    }

    /// An end that is not on disk yet is not announced, unless someone waits for a stop.
    pub fn report(&self) -> Report {
        let phase = self.phase();
        let mut report = self.recorder.record().report.clone();
        match phase {
            Phase::Running => Report { state: State::Running, ..report },
            Phase::Stopped => {
                report.notes.push(
                    "it sends nothing more, but a file is slow to take its last state".into(),
                );
                report.stopped_as(self.asked_stop().unwrap_or(Stop::Pause).state());
                report
            }
            Phase::Saved | Phase::Unsaved => report,
        }
    }

    pub fn phase(&self) -> Phase {
        *self.phase.lock()
    }

    pub fn enter(&self, phase: Phase) {
        *self.phase.lock() = phase;
    }

    pub fn note(&self, note: String) {
        self.recorder.record().note(note);
    }

    /// What the commands that a sample suggests must keep to.
    pub(super) fn subject(&self) -> Subject {
        Subject { select: self.plan.select.clone(), server: self.recorder.record().server_flags() }
    }

    pub(super) fn pace(&self, gauges: Arc<Gauges>) -> Pace {
        Pace {
            clock: self.host.clock.clone(),
            gauges,
            is_stopping: self.is_stopping.clone(),
            share: self.share,
            large_values: self.host.large_values.clone(),
        }
    }

    /// Takes a seat, or gives its own up if the servers are short of connections. Gives whether it has one.
    pub(super) fn renew_seat(&self) -> bool {
        let servers = &self.host.servers;
        let mut seat = self.seat.lock();
        if seat.is_none() {
            *seat = servers.admit();
        } else if servers.has_too_many_jobs() {
            *seat = None;
        }
        seat.is_some()
    }

    pub(super) fn leave_seat(&self) {
        self.seat.lock().take();
    }

    /// A connection on the job's db.
    pub async fn connect(&self, server: &Endpoint) -> Result<Box<dyn Connection>, Fault> {
        self.host.servers.connect(server, self.plan.db).await
    }

    /// An operator's wish outranks a shutdown's, whichever came first, and a cancel is final.
    pub fn ask_to_stop(&self, stop: Stop) {
        let rank = |stop: &Stop| match stop {
            Stop::Suspend => 0,
            Stop::Pause => 1,
            Stop::Cancel => 2,
        };
        let mut asked = self.stop.lock();
        *asked = asked.into_iter().chain([stop]).max_by_key(rank);
        self.is_stopping.store(true, Relaxed);
    }

    pub fn asked_stop(&self) -> Option<Stop> {
        *self.stop.lock()
    }

    pub fn protection(&self) -> Arc<[Glob]> {
        self.protect.lock().clone()
    }

    /// A job keeps every pattern that it has ever run under.
    pub fn protect(&self, globs: &[Glob]) {
        let mut record = self.recorder.record();
        if record.spec.add_protection(globs) {
            *self.protect.lock() = record.spec.protect.clone().into();
        }
    }

    /// `configured` is the config's `max_rate`.
    pub fn limit_rate(&self, configured: Option<NonZeroU32>) {
        // A rate is for changes and samples. A dry run goes as fast as the target allows.
        let is_limited = self.plan.makes_changes || self.plan.sample().is_some();
        let rate = self.plan.max_rate.into_iter().chain(configured).min();
        self.rate.lock().per_second = rate.filter(|_| is_limited);
    }

    /// Waits for `--max-rate`, and gives how many of `wanted` keys it lets go at once.
    pub(super) async fn await_rate(&self, wanted: usize, pace: &Pace) -> Result<usize, Interrupt> {
        loop {
            let permit = self.rate.lock().take(wanted, self.host.clock.now());
            match permit {
                Permit::Keys(keys) => return Ok(keys),
                Permit::Wait(time) => {
                    *pace.gauges.rate_wait.lock() = Some(self.host.clock.now());
                    pace.sleep(time.min(POLL)).await?;
                }
            }
        }
    }
}
