//! Watches the server's clients for use of a job's keys.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Task;
use super::job::Job;
use crate::control::Hold;
use crate::keys::{KeySet, Matcher};
use crate::usage::{Lookout, Watchlist};

const POLL: Duration = Duration::from_millis(50);
const PATROL_EVERY: Duration = Duration::from_millis(100);

/// Starts watching, and under `--if-unused` waits until the keys have gone unused for long enough.
pub(super) fn begin(
    job: &Job,
    watchlist: Option<&Arc<Watchlist>>,
) -> Result<Option<Arc<Lookout>>, String> {
    let watchlist = watchlist.filter(|_| matches!(job.spec.task, Task::Purge | Task::Expire));
    let lookout = watchlist.map(|list| lookout(job, list)).transpose();
    let Some(guard) = job.spec.limits.unused_guard() else {
        return Ok(lookout.unwrap_or_else(|why| {
            job.record.lock().note(format!("use by clients is not watched: {why}"));
            None
        }));
    };
    let lookout = lookout.map_err(|why| format!("--if-unused cannot work: {why}"))?;
    let lookout = lookout.ok_or("--if-unused needs a sidecar, whose proxy sees the clients")?;
    let patrolled = Arc::downgrade(&lookout);
    std::thread::spawn(move || patrol(&patrolled));

    let began = Instant::now();
    while began.elapsed() < guard.period && !job.stopping.load(Relaxed) {
        std::thread::sleep(POLL.min(guard.period));
        let report = &mut job.record.lock().report;
        report.hold = Some(Hold::Watching);
        report.live_use = Some(lookout.seen());
    }
    let objection =
        if job.stopping.load(Relaxed) { lookout.objection() } else { lookout.clearance().err() };
    job.record.lock().report.live_use = Some(lookout.seen());
    match objection {
        Some(objection) => Err(format!("this run changed nothing: {objection}")),
        None => Ok(Some(lookout)),
    }
}

fn lookout(job: &Job, list: &Arc<Watchlist>) -> Result<Arc<Lookout>, String> {
    let listed =
        job.spec.select.keys_from.as_ref().map(|_| KeySet::read(&job.folder.list())).transpose();
    let matcher = Matcher::new(&job.spec.select, &job.spec.protect)
        .within(listed.map_err(|error| error.to_string())?);
    let guard = job.spec.limits.unused_guard();
    Lookout::begin(list, &job.deployment, job.spec.db(), matcher, guard, job.stopping.clone())
        .map(Arc::new)
        .map_err(|error| error.to_string())
}

fn patrol(lookout: &Weak<Lookout>) {
    while let Some(lookout) = lookout.upgrade() {
        lookout.patrol();
        drop(lookout);
        std::thread::sleep(PATROL_EVERY);
    }
}
