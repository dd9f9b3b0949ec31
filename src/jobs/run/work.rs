//! The steps of a run, each of which may wait for a server or a file.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::live::{self, Proxied};
use super::stage::Stage;
use crate::backup::Reader;
use crate::control::Hold;
use crate::disk::Opening;
use crate::jobs::engine::{self, Ending, Sweep};
use crate::jobs::inquiry;
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::job::Job;
use crate::jobs::paced::POLL;
use crate::jobs::plan::{Plan, Source};
use crate::jobs::report::Forecast;
use crate::jobs::source::Input;
use crate::keys::{KeySet, Matcher};
use crate::units::bytes;

const RETRY_AFTER: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Start {
    /// The backup that the job restores, if it has just been checked.
    pub restored: Option<Arc<Reader>>,
    pub proxied: Option<Proxied>,
}

pub(super) async fn work(
    job: Arc<Job>,
    start: Start,
    stage: Arc<Stage>,
) -> Result<Ending, Interrupt> {
    job.recorder.open(&job.plan)?;
    let input = open_input(&job, start.restored)?;
    let matcher = Arc::new(matcher(&job)?);
    await_admission(&job, &stage).await?;
    settle_list(&job, &stage).await?;
    live::begin(&job, start.proxied, &stage).await?;
    let begin_sweep = |plan: Arc<Plan>| {
        let sweep = Arc::new(Sweep::new(job.clone(), plan, matcher.clone(), input.clone()));
        *stage.sweep.lock() = Some(sweep.clone());
        sweep
    };

    let has_forecast = job.recorder.record().report.forecast.is_some();
    if let Some(plan) = job.plan.forecast_sample().filter(|_| !has_forecast) {
        let sweep = begin_sweep(plan.into());
        // A dry run needs less than a sample does, and goes on without one.
        let sample = engine::cover(&sweep).await.ok().and_then(|_| sweep.sample_report());
        let mut record = job.recorder.record();
        record.report.forecast = sample.map(|sample| Forecast::from_sample(&sample, &job.plan));
    }

    *stage.sweep_began.lock() = Some(job.host.clock.now());
    let sweep = begin_sweep(job.plan.clone());
    let ending = engine::cover(&sweep).await?;
    let mut sample = sweep.sample_report();
    if let Some(sample) = sample.as_mut().filter(|sample| sample.lacks_memory()) {
        if let Some(memory) = &mut sample.memory {
            inquiry::weigh_other_dbs(&job, &mut memory.other_dbs).await.ok();
        }
        sample.explain_lack(&job.subject());
    }
    job.recorder.record().report.sample = sample;
    await_log(&job, &stage).await?;

    let (is_dry_run, wants_explaining) = {
        let mut record = job.recorder.record();
        record.count();
        // For a policy it is the rule that nothing matches, and nobody is there to read why.
        let report = &record.report;
        let named = report.matched + report.with_ttl + report.existing + report.expired;
        (record.is_dry_run(), named == 0 && report.policy.is_none())
    };
    // The job's own work is done, and stands whatever becomes of these.
    if is_dry_run {
        inquiry::check_rights(&job).await.ok();
    }
    match &input {
        _ if !wants_explaining => {}
        Some(Input::Backup(backup)) => inquiry::explain_no_match_in_backup(&job, backup),
        _ => drop(inquiry::explain_no_match(&job, &matcher).await),
    }
    Ok(ending)
}

async fn await_admission(job: &Job, stage: &Stage) -> Result<(), Interrupt> {
    while !job.renew_seat() {
        *stage.hold.lock() = Some(Hold::Connections);
        job.pace(Arc::default()).sleep(POLL).await?;
    }
    *stage.hold.lock() = None;
    Ok(())
}

async fn settle_list(job: &Job, stage: &Stage) -> Result<(), Interrupt> {
    loop {
        let outcome = inquiry::settle_list_doubts(job).await;
        let Err(Interrupt::Retry(hold) | Interrupt::Rescan(hold)) = outcome else {
            *stage.hold.lock() = None;
            return outcome;
        };
        *stage.hold.lock() = Some(hold);
        job.pace(Arc::default()).sleep(RETRY_AFTER).await?;
    }
}

fn open_input(job: &Job, restored: Option<Arc<Reader>>) -> Result<Option<Input>, Failure> {
    let disk = &*job.host.disk;
    match &job.plan.source {
        Source::Scan(_) => Ok(None),
        Source::List => {
            let list = disk.open(&job.folder.list(), Opening::Read);
            Ok(Some(Input::List(list.map_err(unreadable_list)?)))
        }
        Source::Backup { file, on_damage } => {
            let action = format!("read the backup {}", file.display());
            let open = || {
                Reader::open_up_to(disk, file, *on_damage, job.host.large_values.largest)
                    .map(Arc::new)
            };
            let reader = restored.map_or_else(open, Ok);
            let reader = reader.map_err(|error| Failure::disk(&action, error))?;
            let mut record = job.recorder.record();
            let is_same_length = [0, reader.length()].contains(&record.backup_length);
            if record.backup != Some(reader.header()) || !is_same_length {
                return Err(Failure::disk(action, "it has changed since this restore began"));
            }
            if reader.is_cut_off() {
                let note = "the backup is cut off, as after a crash or an incomplete copy: only its \
                            whole records are used";
                record.note(note.into());
            }
            if let Some(first) = reader.damage().first() {
                let lost = reader.damage().iter().map(|damage| damage.end - damage.start).sum();
                record.note(format!(
                    "{} of the backup are damaged, from byte {} on, and their keys are skipped",
                    bytes(lost),
                    first.start
                ));
            }
            Ok(Some(Input::Backup(reader)))
        }
    }
}

fn unreadable_list(error: impl std::fmt::Display) -> Failure {
    Failure::disk("read the job's key list", error)
}

/// It knows nothing of `protect`, which can change while the job runs.
fn matcher(job: &Job) -> Result<Matcher, Failure> {
    let plan = &job.plan;
    let narrows = plan.select.keys_from.is_some() && plan.source != Source::List;
    let listed = narrows.then(|| KeySet::read(&*job.host.disk, &job.folder.list())).transpose();
    Ok(Matcher::new(&plan.select, &[]).within(listed.map_err(unreadable_list)?))
}

/// A pipe may not have taken the last lines yet.
async fn await_log(job: &Job, stage: &Stage) -> Result<(), Interrupt> {
    while !job.recorder.log(&[])? {
        if job.is_stopping.load(Relaxed) {
            return Err(Interrupt::Halted);
        }
        *stage.hold.lock() = Some(Hold::LogBehind);
        job.host.clock.sleep(POLL).await;
    }
    Ok(())
}
