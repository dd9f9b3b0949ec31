//! Watches the proxy's clients for use of a job's keys.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Task;
use super::job::Job;
use crate::control::Hold;
use crate::keys::{KeySet, Matcher};
use crate::units::roughly;
use crate::upstream::Fault;
use crate::usage::{KeyTable, Posted, Watch, Watchlist};

const POLL: Duration = Duration::from_millis(50);

/// Starts watching, and under `--if-unused` waits until the keys have gone unused for long enough.
pub(super) fn begin(
    job: &Job,
    watchlist: Option<&Arc<Watchlist>>,
) -> Result<Option<Posted>, String> {
    let watchlist = watchlist.filter(|_| matches!(job.spec.task, Task::Purge | Task::Expire));
    let posted = watchlist.map(|list| watch(job, list).map(|watch| list.post(watch))).transpose();
    let Some(period) = job.spec.limits.unused_for() else {
        return Ok(posted.unwrap_or_else(|why| {
            job.record.lock().note(format!("use by clients is not watched: {why}"));
            None
        }));
    };
    let posted = posted.map_err(|why| format!("--if-unused cannot work: {why}"))?;
    let posted = posted.ok_or("--if-unused needs a sidecar, whose proxy sees the clients")?;
    let began = Instant::now();
    while began.elapsed() < period && !job.stopping.load(Relaxed) {
        std::thread::sleep(POLL.min(period));
        let report = &mut job.record.lock().report;
        (report.hold, report.live_use) = (Some(Hold::Watching), Some(posted.seen()));
    }
    let seen = posted.seen();
    job.record.lock().report.live_use = Some(seen.clone());
    if seen.uses > 0 {
        Err(format!("the keys are in use, so this run changed nothing: {seen}"))
    } else if seen.requests == 0 && !job.stopping.load(Relaxed) {
        Err(format!(
            "no traffic came through the proxy in {}, so --if-unused proves nothing",
            roughly(seen.seconds)
        ))
    } else {
        Ok(Some(posted))
    }
}

fn watch(job: &Job, list: &Watchlist) -> Result<Watch, String> {
    let table = || -> Result<Arc<KeyTable>, Fault> {
        let mut connection = job.connect_to_any()?;
        let commands = connection.call_if_allowed(&["COMMAND", "COUNT"])?.unwrap_or(0);
        list.table(commands, || {
            Ok(KeyTable::new(&connection.call::<Vec<redis::Value>>(&["COMMAND"])?))
        })
    };
    let table = table().map_err(|fault| format!("COMMAND failed: {fault}"))?;
    let listed =
        job.spec.select.keys_from.as_ref().map(|_| KeySet::read(&job.folder.list())).transpose();
    let matcher = Matcher::new(&job.spec.select, &job.spec.protect)
        .within(listed.map_err(|error| error.to_string())?);
    Ok(Watch::new(
        table,
        job.spec.db(),
        matcher,
        job.spec.limits.if_unused.then(|| job.stopping.clone()),
    ))
}
