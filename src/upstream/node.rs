//! One server's controller: a thread that probes it and a thread that runs the law.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::pressure::Pressure;
use super::probe::{Probe, Vitals};
use super::quota::{Quota, Seat, Seats};
use super::readings::{Counters, Distribution, History};
use super::reclaim::{Heap, Reclaim};
use super::scouts::Scouts;
use super::{Connection, Endpoint, Fault, Info, Reading, Second, Tuning};
use crate::control::{Controller, Hold, Sensor, Throttle, Window};
use crate::units::milliseconds;

const BUSY_TICK: Duration = Duration::from_millis(20);
const IDLE_TICK: Duration = Duration::from_millis(250);
/// Mean gaps between probes: as the only signal, beside enough client traffic, and with no job.
const DENSE_PROBES: Duration = Duration::from_millis(2);
const SPARSE_PROBES: Duration = Duration::from_millis(25);
const IDLE_PROBES: Duration = Duration::from_millis(250);
const ENOUGH_SAMPLES_PER_SECOND: u64 = 1000;
const RECONNECT_AFTER: Duration = Duration::from_millis(200);

pub struct Node {
    pub counters: Counters,
    endpoint: Endpoint,
    sensor: Arc<Sensor>,
    throttle: Throttle,
    law: Mutex<Controller>,
    pressure: Mutex<Pressure>,
    reclaim: Mutex<Reclaim>,
    is_being_looked_at: AtomicBool,
    history: Mutex<History>,
    probe_error: Mutex<Option<Fault>>,
    vitals: Mutex<Vitals>,
    /// `None` until the server has been asked.
    quota: Mutex<Option<Quota>>,
    pub(super) job_connections: Seats,
    further_lanes: Seats,
    users: AtomicUsize,
    threads: OnceLock<[Thread; 2]>,
}

/// A batch of changes that is about to be sent.
#[derive(Debug, Clone, Copy)]
pub struct Write {
    /// What it adds to a replica's buffer.
    pub bytes: u64,
    pub deletes: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Booking {
    Booked,
    Held(Hold),
    /// Another connection is asking the server how it stands. Ask again in a moment.
    Undecided,
}

/// While one of these lives, no other connection asks the server how it stands.
struct Looking<'a>(&'a AtomicBool);

impl<'a> Looking<'a> {
    fn begin(is_taken: &'a AtomicBool) -> Option<Self> {
        let was_taken = is_taken.swap(true, Relaxed);
        (!was_taken).then(|| Self(is_taken))
    }
}

impl Drop for Looking<'_> {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}

/// While one of these lives, the node is watched closely.
pub struct InUse(Arc<Node>);

/// While one of these lives, lone stalls do not hold work.
pub struct Excuse<'a>(&'a Node);

impl Node {
    pub(super) fn start(scouts: Arc<Scouts>, endpoint: Endpoint, tuning: Tuning) -> Arc<Self> {
        let (sensor, mut law) =
            (Arc::new(Sensor::default()), Controller::new(tuning.target, Instant::now()));
        law.set_max_share(tuning.max_share);
        let node = Arc::new(Self {
            endpoint,
            throttle: Throttle::new(law.allowance(), sensor.clone()),
            sensor,
            law: Mutex::new(law),
            pressure: Mutex::default(),
            reclaim: Mutex::default(),
            is_being_looked_at: AtomicBool::new(false),
            history: Mutex::default(),
            counters: Counters::default(),
            probe_error: Mutex::default(),
            vitals: Mutex::default(),
            quota: Mutex::default(),
            job_connections: Seats::default(),
            further_lanes: Seats::default(),
            users: AtomicUsize::new(0),
            threads: OnceLock::new(),
        });
        let (governed, probed) = (Arc::downgrade(&node), Arc::downgrade(&node));
        let probe = Probe::new(scouts, node.endpoint.clone());
        let threads = [
            thread::spawn(move || govern(&governed)),
            thread::spawn(move || keep_probing(&probed, probe)),
        ];
        node.threads.get_or_init(|| threads.map(|handle| handle.thread().clone()));
        node
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn sensor(&self) -> &Arc<Sensor> {
        &self.sensor
    }

    pub fn throttle(&self) -> &Throttle {
        &self.throttle
    }

    pub fn begin_use(self: Arc<Self>) -> InUse {
        if self.users.fetch_add(1, Relaxed) == 0 {
            // The last job's lows say nothing of the keys that have been written since.
            *self.reclaim.lock() = Reclaim::default();
            self.threads.get().into_iter().flatten().for_each(Thread::unpark);
        }
        InUse(self)
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.users.load(Relaxed) > 0
    }

    pub(super) fn tune(&self, tuning: Tuning) {
        let mut law = self.law.lock();
        law.set_target(tuning.target);
        law.set_max_share(tuning.max_share);
        self.throttle.allow(law.allowance());
    }

    pub(super) fn most_jobs(&self) -> usize {
        // A server that is down must not keep jobs from the others.
        let is_down = matches!(*self.probe_error.lock(), Some(Fault::Lost(_) | Fault::Silent));
        if is_down { usize::MAX } else { self.quota.lock().map_or(1, |quota| quota.jobs) }
    }

    pub(super) fn has_too_many_jobs(&self, jobs: usize) -> bool {
        self.quota.lock().is_some_and(|quota| jobs > quota.with_slack().jobs)
    }

    /// The right to a lane beyond a job's first.
    pub fn further_lane(&self) -> Option<Seat> {
        self.further_lanes.take(self.quota.lock().map_or(0, |quota| quota.lanes))
    }

    /// Whether other clients have grown so much that lanes should be given back.
    pub fn has_too_many_lanes(&self) -> bool {
        self.quota.lock().is_some_and(|quota| self.further_lanes.taken() > quota.with_slack().lanes)
    }

    pub fn excuse_stalls(&self) -> Excuse<'_> {
        self.law.lock().excuses += 1;
        Excuse(self)
    }

    /// Books a write, or says why it must wait. Looks at the server through `connection`.
    pub async fn book_write(
        &self,
        connection: &mut dyn Connection,
        write: Write,
        patience: Duration,
    ) -> Result<Booking, Fault> {
        let now = Instant::now();
        let is_stale = self.pressure.lock().needs_a_look(now)
            || (write.deletes && self.reclaim.lock().needs_a_look(now));
        if is_stale {
            let Some(_looking) = Looking::begin(&self.is_being_looked_at) else {
                return Ok(Booking::Undecided);
            };
            self.look(connection, write, patience).await?;
        }
        if write.deletes && self.reclaim.lock().is_waiting() {
            return Ok(Booking::Held(Hold::Reclaiming));
        }
        Ok(self.pressure.lock().spend(write.bytes).map_or(Booking::Booked, Booking::Held))
    }

    async fn look(
        &self,
        connection: &mut dyn Connection,
        write: Write,
        patience: Duration,
    ) -> Result<(), Fault> {
        let info = connection.info(&["replication", "memory"]).await?;
        if write.deletes {
            self.watch_pages(connection, &info).await?;
        }
        let mut limits: Option<(String, String)> = None;
        if info.replicas().next().is_some() {
            let words = ["CONFIG", "GET", "client-output-buffer-limit"];
            limits = connection.call_if_allowed(&words).await?;
        }
        let (_, limits) = limits.unwrap_or_default();
        self.pressure.lock().observe(&info, &limits, patience, Instant::now());
        Ok(())
    }

    /// Whether deletes that are sent now should be followed by MEMORY PURGE.
    pub fn purges_pages(&self) -> bool {
        self.reclaim.lock().is_purging(Instant::now())
    }

    async fn watch_pages(&self, connection: &mut dyn Connection, info: &Info) -> Result<(), Fault> {
        let target = self.throttle.allowance().target;
        let wants_audit = self.reclaim.lock().observe(info, target, Instant::now());
        if !wants_audit {
            return Ok(());
        }
        let stats = connection.call_if_allowed::<String>(&["MEMORY", "MALLOC-STATS"]).await?;
        self.reclaim.lock().audit(stats.as_deref().and_then(Heap::parse), Instant::now());
        if self.purges_pages() {
            // The first purge goes alone, so that its backlog is not taken for the cost of keys.
            let purged = connection.call_if_allowed::<()>(&["MEMORY", "PURGE"]).await?;
            if purged.is_none() {
                self.reclaim.lock().give_up();
            }
        }
        Ok(())
    }

    /// A server that the probe has no password for is there for clients who have one.
    pub fn is_reachable(&self) -> bool {
        matches!(*self.probe_error.lock(), None | Some(Fault::NeedsPassword | Fault::NoToken(_)))
    }

    pub fn lacks_password(&self) -> bool {
        *self.probe_error.lock() == Some(Fault::NeedsPassword)
    }

    pub fn reading(&self) -> Reading {
        let baseline_p99 = self.law.lock().baseline_p99();
        let (allowance, last) = (self.throttle.allowance(), self.history.lock().last());
        let Vitals { is_loading, is_replica, .. } = *self.vitals.lock();
        Reading {
            is_loading,
            is_replica,
            server: self.endpoint.clone(),
            error: self.probe_error.lock().as_ref().map(Fault::to_string),
            client_samples: last.client_samples,
            client_p99_ms: last.client_p99_ms,
            probe_p99_ms: last.probe_p99_ms,
            baseline_p99_ms: baseline_p99.map(milliseconds),
            target_ms: milliseconds(allowance.target),
            slice_ms: milliseconds(allowance.slice),
            share: allowance.share,
            used_share: last.used_share,
            depth: allowance.depth,
            hold: allowance.hold.filter(|_| self.is_in_use()),
        }
    }

    /// Oldest first.
    pub fn last_seconds(&self, count: usize) -> Vec<Second> {
        let seconds = &self.history.lock().seconds;
        seconds.iter().skip(seconds.len().saturating_sub(count)).cloned().collect()
    }

    pub fn client_latencies(&self) -> Distribution {
        self.history.lock().clients.clone()
    }

    fn mean_probe_gap(&self) -> Duration {
        if !self.is_in_use() {
            IDLE_PROBES
        } else if self.history.lock().last().client_samples >= ENOUGH_SAMPLES_PER_SECOND {
            SPARSE_PROBES
        } else {
            DENSE_PROBES
        }
    }
}

impl std::ops::Deref for InUse {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.0
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Relaxed);
    }
}

impl Drop for Excuse<'_> {
    fn drop(&mut self) {
        self.0.law.lock().excuses -= 1;
    }
}

fn govern(node: &Weak<Node>) {
    let (mut window, mut second) = (Window::default(), Window::default());
    let (mut second_began, mut busy_before, mut changed_before) =
        (Instant::now(), Duration::ZERO, 0);
    while let Some(node) = node.upgrade() {
        thread::park_timeout(if node.is_in_use() { BUSY_TICK } else { IDLE_TICK });
        window.clear();
        node.sensor.swap(&mut window);
        let (demand, now) = (node.throttle.take_demand(), Instant::now());
        let mut law = node.law.lock();
        law.observe(&window, demand, now);
        node.throttle.allow(law.allowance());
        drop(law);

        second.add(&window);
        if now - second_began >= Duration::from_secs(1) {
            let (busy, changed) = (node.throttle.busy(), node.counters.changed.load(Relaxed));
            let length = (now - second_began).as_secs_f64();
            let used_share = ((busy - busy_before).as_secs_f64() / length).min(1.0);
            let rate = (changed - changed_before) as f64 / length;
            node.history.lock().add(&second, node.throttle.allowance().target, used_share, rate);
            second.clear();
            (second_began, busy_before, changed_before) = (now, busy, changed);
        }
    }
}

/// Probes come at random times, as a client's requests do, so they cannot fall in step with slices.
fn keep_probing(node: &Weak<Node>, mut probe: Probe) {
    while let Some(node) = node.upgrade() {
        let ours_before = node.job_connections.taken();
        let outcome = probe.send();
        if let Ok((latency, vitals)) = outcome {
            node.sensor.record_probe(latency);
            if let Some(vitals) = vitals {
                let ours = ours_before.min(node.job_connections.taken());
                *node.quota.lock() =
                    Some(Quota::within(vitals.free_connections.map(|free| free + ours)));
                *node.vitals.lock() = vitals;
            }
        }
        let failure = outcome.err();
        if failure.is_some() {
            *node.vitals.lock() = Vitals::default();
        }
        let gap = node.mean_probe_gap().mul_f64(2.0 * fastrand::f64());
        let pause = if failure.is_some() { RECONNECT_AFTER } else { gap };
        *node.probe_error.lock() = failure;
        drop(node);
        thread::park_timeout(pause);
    }
}
