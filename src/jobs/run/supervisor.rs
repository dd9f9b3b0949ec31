//! Runs a job's tasks, and ends the run in time whatever they are stuck on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::stage::{Publisher, Stage};
use super::work::{Start, work};
use crate::jobs::engine::Ending;
use crate::jobs::host::Tasks;
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::job::{Job, Phase};
use crate::jobs::report::{State, Stop};
use crate::jobs::state::{Pass, Record, Runner, read_protection};
use crate::usage::Lookout;

const PUBLISH_EVERY: Duration = Duration::from_millis(100);
const CHECKPOINT_EVERY: Duration = Duration::from_millis(500);
/// After a stop, the batches in flight get this long for their replies. Then they are in doubt.
const HANG_UP_AFTER: Duration = Duration::from_millis(600);
/// Tasks that even a closed connection has not freed by then are left behind.
const LEAVE_BEHIND_AFTER: Duration = Duration::from_millis(900);
/// By then the stop is announced, even if a file keeps it from being saved.
pub const STOPS_WITHIN: Duration = Duration::from_millis(1400);

const UNPROVEN: &str = "this server's SCAN may skip keys, and each new walk still found some to \
                        change, as when they are being written, so some may be left";

struct Supervisor {
    job: Arc<Job>,
    stage: Arc<Stage>,
    publisher: Publisher,
    /// When it first saw that someone waits for the job to stop.
    stopping_since: Option<Instant>,
}

/// Gives whether the final state is on disk.
pub async fn run(job: Arc<Job>, start: Start) -> bool {
    let publisher = Publisher::new(&job);
    let mut supervisor = Supervisor { job, stage: Arc::default(), publisher, stopping_since: None };
    let outcome = supervisor.supervise(start).await;
    supervisor.close(outcome).await
}

impl Supervisor {
    fn stopping_for(&mut self) -> Option<Duration> {
        let now = self.job.host.clock.now();
        let is_awaited = self.job.asked_stop().is_some();
        is_awaited.then(|| now - *self.stopping_since.get_or_insert(now))
    }

    async fn supervise(&mut self, start: Start) -> Result<Ending, Interrupt> {
        let job = self.job.clone();
        let clock = &job.host.clock;
        let is_over = Arc::new(AtomicBool::new(false));
        let mut chores = Tasks::new(clock.clone());
        chores.spawn((), repeat(job.clone(), is_over.clone(), CHECKPOINT_EVERY, checkpoint));
        chores.spawn((), repeat(job.clone(), is_over.clone(), PUBLISH_EVERY, read_orders));
        let mut main = Tasks::new(clock.clone());
        let stage = self.stage.clone();
        let its_job = job.clone();
        main.spawn((), async move {
            read_orders(&its_job)?;
            work(its_job, start, stage).await
        });

        let mut failure = None;
        let outcome = loop {
            if let Some(((), outcome)) = main.next(PUBLISH_EVERY).await {
                break outcome;
            }
            self.publisher.publish(&job, &self.stage);
            if let Some(((), Err(interrupt))) = chores.try_next() {
                job.ask_to_stop(Stop::Suspend);
                failure = Some(interrupt.or_graver(failure));
            }
            match self.stopping_for() {
                Some(time) if time >= LEAVE_BEHIND_AFTER => break Err(Interrupt::Halted),
                Some(time) if time >= HANG_UP_AFTER => job.host.servers.hang_up(),
                _ => {}
            }
        };
        is_over.store(true, Relaxed);
        job.host.servers.hang_up();
        job.leave_seat();
        self.publisher.publish(&job, &self.stage);
        match (outcome, failure) {
            (Err(interrupt), failure) => Err(interrupt.or_graver(failure)),
            (Ok(_), Some(failure)) => Err(failure),
            (Ok(ending), None) => Ok(ending),
        }
    }

    async fn close(&mut self, outcome: Result<Ending, Interrupt>) -> bool {
        let job = self.job.clone();
        let lookout = self.stage.lookout.lock().take();
        let objection = lookout.as_deref().and_then(Lookout::objection);
        drop(lookout);
        if let Some(objection) = objection.filter(|_| outcome == Err(Interrupt::Halted)) {
            let why = format!("--if-unused paused the job: {objection}");
            job.recorder.record().report.paused_because = Some(why);
        }
        let mut closing = Tasks::new(job.host.clock.clone());
        let its_job = job.clone();
        closing.spawn((), async move {
            let job = its_job;
            let conclude = |record: &mut Record, files: Result<(), Failure>| {
                conclude(record, outcome, files, job.asked_stop());
            };
            Ok(job.recorder.close(conclude)?)
        });
        let closed = loop {
            if let Some(((), closed)) = closing.next(PUBLISH_EVERY).await {
                break closed;
            }
            if self.stopping_for().is_some_and(|time| time >= STOPS_WITHIN) {
                job.enter(Phase::Stopped);
            }
        };
        if let Err(Interrupt::Fatal(failure)) = &closed {
            let mut record = job.recorder.record();
            record.report.error.get_or_insert_with(|| failure.to_string());
            record.stop_as(State::Failed);
        }
        closed.is_ok()
    }
}

async fn repeat(
    job: Arc<Job>,
    is_over: Arc<AtomicBool>,
    interval: Duration,
    chore: fn(&Job) -> Result<(), Interrupt>,
) -> Result<(), Interrupt> {
    loop {
        job.host.clock.sleep(interval).await;
        if is_over.load(Relaxed) {
            return Ok(());
        }
        chore(&job)?;
    }
}

fn checkpoint(job: &Job) -> Result<(), Interrupt> {
    job.recorder.checkpoint()?;
    Ok(job.recorder.check_files()?)
}

/// What other processes have left for the job: a request to stop, and the sidecar's `protect`.
fn read_orders(job: &Job) -> Result<(), Interrupt> {
    if let Some(stop) = job.folder.requested_stop() {
        job.ask_to_stop(stop);
    }
    let runner = job.recorder.record().runner;
    if runner == Runner::Command {
        job.protect(&read_protection(&*job.host.disk, job.folder.state_dir())?);
    }
    Ok(())
}

fn conclude(
    record: &mut Record,
    outcome: Result<Ending, Interrupt>,
    files: Result<(), Failure>,
    asked: Option<Stop>,
) {
    record.count();
    let is_unproven = record.passes.iter().any(Pass::is_unproven);
    let state = match (outcome, files) {
        // An operator who cancels wants no job that can be resumed, whatever else went wrong.
        (Err(_), _) if asked == Some(Stop::Cancel) => Ok(State::Cancelled),
        (Err(Interrupt::Fatal(failure)), _) | (_, Err(failure)) => Err(failure),
        // A guard's pause outranks a shutdown, after which the job would go on by itself.
        (Err(_), _) if record.report.paused_because.is_some() => Ok(State::Paused),
        (Err(_), _) => Ok(asked.unwrap_or(Stop::Pause).state()),
        (Ok(ending), Ok(())) => {
            record.report.limit_reached = ending == Ending::LimitReached;
            let is_whole = record.report.refused == 0 && !is_unproven;
            Ok(if is_whole { State::Done } else { State::Incomplete })
        }
    };
    if state == Ok(State::Incomplete) && is_unproven {
        record.note(UNPROVEN.into());
    }
    record.stop_as(*state.as_ref().unwrap_or(&State::Failed));
    record.report.error = state.err().map(|failure| failure.to_string());
}
