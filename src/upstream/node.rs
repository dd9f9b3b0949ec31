//! One server's budget, with a thread that probes the server and one that ends each window.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use parking_lot::Mutex;

use super::probe::{Probe, Vitals};
use super::quota::{Quota, Seat, Seats};
use super::readings::{Counters, Distribution, History};
use super::scouts::Scouts;
use super::spawner::Spawner;
use super::{Connection, Endpoint, Fault, Reading, ReplicaWatch, Second, Tuning, questions};
use crate::control::{Asking, Budget, Latencies, Sensor, TICK, Throttle, Window, Work};
use crate::units::milliseconds;

/// With no job, windows and probes only keep the baseline and the figures of each second.
const IDLE_TICK: Duration = Duration::from_millis(250);
const RECONNECT_AFTER: Duration = Duration::from_millis(200);

pub struct Node {
    pub counters: Counters,
    endpoint: Endpoint,
    sensor: Arc<Sensor>,
    throttle: Throttle,
    replicas: Mutex<ReplicaWatch>,
    replica_patience: Mutex<Duration>,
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

/// While one of these lives, the node is watched closely.
pub struct InUse(Arc<Node>);

impl Node {
    pub(super) fn start(
        scouts: Arc<Scouts>,
        endpoint: Endpoint,
        tuning: Tuning,
        spawner: &Spawner,
    ) -> Arc<Self> {
        let sensor = Arc::new(Sensor::default());
        let node = Arc::new(Self {
            endpoint,
            throttle: Throttle::new(Budget::new(tuning.budget, Instant::now()), sensor.clone()),
            sensor,
            replicas: Mutex::default(),
            replica_patience: Mutex::new(tuning.replica_patience),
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
        node.threads.get_or_init(|| {
            [
                spawner.spawn(move || govern(&governed)),
                spawner.spawn(move || keep_probing(&probed, probe)),
            ]
        });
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
            self.throttle.budget().begin_use(Instant::now());
            self.threads.get().into_iter().flatten().for_each(Thread::unpark);
        }
        InUse(self)
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.users.load(Relaxed) > 0
    }

    pub(super) fn tune(&self, tuning: Tuning) {
        self.throttle.budget().set(tuning.budget);
        *self.replica_patience.lock() = tuning.replica_patience;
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

    /// Puts the budget's question to the server through `connection`.
    pub async fn ask(
        &self,
        asking: Asking<'_>,
        connection: &mut dyn Connection,
    ) -> Result<(), Fault> {
        let patience = *self.replica_patience.lock();
        let finding = questions::ask(connection, asking.question, &self.replicas, patience).await?;
        asking.answer(finding);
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
        self.reading_for(Work::Delete)
    }

    /// With the hold of a job that does `work`.
    pub fn reading_for(&self, work: Work) -> Reading {
        let budget = self.throttle.budget();
        let (allowance, baseline_p99) = (budget.allowance(), budget.baseline_p99());
        let (hold, limit) = (budget.hold(work, Instant::now()), budget.limit());
        drop(budget);
        let last = self.history.lock().last();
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
            hold: hold.filter(|_| self.is_in_use()),
            limited_by: self.is_in_use().then_some(limit),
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
        if self.is_in_use() { self.throttle.budget().probe_gap() } else { IDLE_TICK }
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

fn govern(node: &Weak<Node>) {
    let (mut clients, mut second) = (Latencies::default(), Window::default());
    let (mut second_began, mut busy_before, mut changed_before) =
        (Instant::now(), Duration::ZERO, 0);
    while let Some(node) = node.upgrade() {
        thread::park_timeout(if node.is_in_use() { TICK } else { IDLE_TICK });
        clients.clear();
        node.sensor.swap(&mut clients);
        second.probes.add(&node.throttle.tick(&clients));
        second.clients.add(&clients);

        let now = Instant::now();
        if now - second_began >= Duration::from_secs(1) {
            let busy = node.throttle.budget().busy();
            let target = node.throttle.budget().allowance().target;
            let changed = node.counters.changed.load(Relaxed);
            let length = (now - second_began).as_secs_f64();
            let used_share = ((busy - busy_before).as_secs_f64() / length).min(1.0);
            let rate = (changed - changed_before) as f64 / length;
            node.history.lock().add(&second, target, used_share, rate);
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
        if let Ok((timing, vitals)) = outcome {
            node.throttle.budget().probed(timing);
            if let Some(vitals) = vitals {
                let ours = ours_before.min(node.job_connections.taken());
                *node.quota.lock() =
                    Some(Quota::within(vitals.free_connections.map(|free| free + ours)));
                *node.vitals.lock() = vitals;
            }
        }
        if let Some(connection) = probe.connection()
            && let Some(asking) = node.throttle.spare_question()
            && block_on(node.ask(asking, connection)).is_err()
        {
            probe.hang_up();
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
