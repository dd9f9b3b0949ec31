//! Watches the server's clients for use of a job's keys.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::stage::Stage;
use crate::control::Hold;
use crate::jobs::host::Clock;
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::job::Job;
use crate::jobs::paced::POLL;
use crate::jobs::plan::Source;
use crate::keys::{KeySet, Matcher};
use crate::upstream::Deployment;
use crate::usage::{Lookout, Watchlist};

const PATROL_EVERY: Duration = Duration::from_millis(100);

/// What a job in a sidecar has, to see its proxy's clients.
pub struct Proxied {
    pub watchlist: Arc<Watchlist>,
    pub deployment: Arc<Deployment>,
}

/// Starts watching, and under `--if-unused` waits until the keys have gone unused for long enough.
pub(super) async fn begin(
    job: &Job,
    proxied: Option<Proxied>,
    stage: &Stage,
) -> Result<(), Interrupt> {
    let proxied = proxied.filter(|_| job.plan.removes_keys());
    let lookout = proxied.map(|proxied| lookout(job, &proxied)).transpose();
    let Some(guard) = job.plan.unused_guard else {
        match lookout {
            Ok(lookout) => *stage.lookout.lock() = lookout,
            Err(error) => job.note(format!("use by clients is not watched: {error}")),
        }
        return Ok(());
    };
    let lookout = match lookout {
        Ok(Some(lookout)) => lookout,
        Ok(None) => {
            let why = "--if-unused needs a sidecar, whose proxy sees the clients";
            return Err(Failure::Unsafe(why.into()).into());
        }
        Err(error) => {
            return Err(Failure::Unsafe(format!("--if-unused cannot work: {error}")).into());
        }
    };
    *stage.lookout.lock() = Some(lookout.clone());
    let clock = &job.host.clock;
    let patrol = patrol(Arc::downgrade(&lookout), clock.clone());
    clock.spawn(Box::pin(patrol)).map_err(|error| Failure::NoThread(error.to_string()))?;

    *stage.hold.lock() = Some(Hold::Watching);
    let until = clock.now() + guard.period;
    while clock.now() < until && !job.is_stopping.load(Relaxed) {
        clock.sleep(POLL).await;
    }
    let objection =
        if job.is_stopping.load(Relaxed) { lookout.objection() } else { lookout.clearance().err() };
    *stage.hold.lock() = None;
    match objection {
        Some(objection) => {
            Err(Failure::Unsafe(format!("this run changed nothing: {objection}")).into())
        }
        None => Ok(()),
    }
}

fn lookout(job: &Job, proxied: &Proxied) -> anyhow::Result<Arc<Lookout>> {
    let plan = &job.plan;
    let list = (plan.source == Source::List).then(|| job.folder.list());
    let listed = list.map(|list| KeySet::read(&*job.host.disk, &list)).transpose()?;
    let matcher = Matcher::new(&plan.select, &job.protection()).within(listed);
    let Proxied { watchlist, deployment } = proxied;
    let alarm = job.is_stopping.clone();
    Ok(Lookout::begin(watchlist, deployment, plan.db, matcher, plan.unused_guard, alarm)?.into())
}

async fn patrol(lookout: Weak<Lookout>, clock: Arc<dyn Clock>) {
    while let Some(lookout) = lookout.upgrade() {
        lookout.patrol();
        drop(lookout);
        clock.sleep(PATROL_EVERY).await;
    }
}
