//! What the threads of one running job share.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::{Condvar, Mutex};

use super::files::Files;
use super::interrupt::Interrupt;
use super::store::{Folder, KeyLog};
use super::wire::Wire;
use super::{Record, Report, Spec, Stop, Task};
use crate::keys::{Key, Matcher, Name};
use crate::upstream::{BlockingConnection, Deployment, Endpoint, Fault};

const EXAMPLES: usize = 5;
/// `--max-rate` lets this part of a second's keys go at once.
const BURSTS_PER_SECOND: u32 = 20;

pub(super) struct Job {
    pub spec: Spec,
    pub matcher: Matcher,
    pub deployment: Arc<Deployment>,
    pub folder: Folder,
    pub files: Files,
    pub record: Mutex<Record>,
    /// With the most keys that it grants at once.
    rate: Option<(DefaultDirectRateLimiter, NonZeroU32)>,
    pub stopping: Arc<AtomicBool>,
    /// Held from a grant until it is on disk, so that no lane spends a reserve that is not.
    pub granting: Mutex<()>,
    stop: Mutex<Option<Stop>>,
    saving: Mutex<()>,
    has_ended: Mutex<bool>,
    ended: Condvar,
}

impl Job {
    pub(super) fn new(
        record: Record,
        folder: Folder,
        mut files: Files,
        deployment: Arc<Deployment>,
        max_rate: Option<NonZeroU32>,
    ) -> Self {
        let rate = record.spec.limits.max_rate.into_iter().chain(max_rate).min().map(|rate| {
            let burst = rate.get().div_ceil(BURSTS_PER_SECOND).try_into().unwrap_or(rate);
            (RateLimiter::direct(Quota::per_second(rate).allow_burst(burst)), burst)
        });
        // A rate is for changes. What changes nothing goes as fast as the target allows.
        let rate = rate.filter(|_| record.spec.execute || record.spec.task == Task::Sample);
        // `protect` keeps keys from being changed, not from being counted.
        let is_census = record.spec.task == Task::Sample && record.spec.select.is_everything();
        Self {
            spec: record.spec.clone(),
            matcher: Matcher::new(
                &record.spec.select,
                if is_census { &[] } else { &record.spec.protect },
            )
            .within(files.narrowing.take()),
            deployment,
            folder,
            files,
            record: Mutex::new(record),
            rate,
            stopping: Arc::default(),
            granting: Mutex::default(),
            stop: Mutex::default(),
            saving: Mutex::default(),
            has_ended: Mutex::default(),
            ended: Condvar::new(),
        }
    }

    pub(super) fn report(&self) -> Report {
        self.record.lock().report.clone()
    }

    /// A connection on the job's db.
    pub(super) fn connect(&self, server: &Endpoint) -> Result<BlockingConnection, Fault> {
        self.deployment.dialer().connect(server, self.spec.db(), "job")
    }

    /// For what any server of the deployment can tell.
    pub(super) fn connect_to_any(&self) -> Result<BlockingConnection, Fault> {
        self.connect(&self.deployment.discover()?.members[0].endpoint)
    }

    /// An operator's wish outranks a shutdown's, whichever came first.
    pub(super) fn ask_to_stop(&self, stop: Stop) {
        let mut asked = self.stop.lock();
        if asked.is_none() || stop != Stop::Suspend {
            *asked = Some(stop);
        }
        self.stopping.store(true, Relaxed);
    }

    pub(super) fn asked_stop(&self) -> Option<Stop> {
        *self.stop.lock()
    }

    /// Waits for `--max-rate`, and gives how many of `wanted` keys it lets go at once.
    pub(super) fn pace(&self, wanted: usize, wire: &Wire) -> Result<usize, Interrupt> {
        let Some((limiter, burst)) = &self.rate else { return Ok(wanted) };
        let keys = NonZeroU32::new(wanted as u32).map_or(*burst, |wanted| wanted.min(*burst));
        while let Err(denied) = limiter.check_n(keys).expect("no more than a burst is asked for") {
            wire.sleep(denied.wait_time_from(limiter.clock().now()))?;
        }
        Ok(keys.get() as usize)
    }

    pub(super) fn save(&self) -> Result<(), Interrupt> {
        let _in_order = self.saving.lock();
        let record = self.record.lock().clone();
        // A checkpoint must not be ahead of the log.
        self.files
            .log
            .iter()
            .try_for_each(KeyLog::sync)
            .map_err(|error| Interrupt::disk("write the log", error))?;
        self.folder.save(&record).map_err(|error| Interrupt::disk("save the job's state", error))
    }

    /// Logs keys that were changed, or would be, and keeps the first few as examples.
    pub(super) fn list_taken<'a>(
        &self,
        keys: impl Iterator<Item = &'a Key> + Clone,
    ) -> Result<(), Interrupt> {
        let mut record = self.record.lock();
        let wanted = EXAMPLES.saturating_sub(record.report.examples.len());
        record.report.examples.extend(keys.clone().take(wanted).map(|key| Name::example(key)));
        drop(record);
        let logged = self.files.log.as_ref().map_or(Ok(()), |log| log.append(keys));
        logged.map_err(|error| Interrupt::disk("write the log", error))
    }

    pub(super) fn mark_ended(&self) {
        *self.has_ended.lock() = true;
        self.ended.notify_all();
    }

    /// Whether the job's run ended within `timeout`.
    pub(super) fn await_end(&self, timeout: Duration) -> bool {
        let mut has_ended = self.has_ended.lock();
        self.ended.wait_while_for(&mut has_ended, |has_ended| !*has_ended, timeout);
        *has_ended
    }
}
