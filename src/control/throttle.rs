//! One server's budget, which every job on that server draws on in turn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::pacer::{Pacer, Start};
use super::{Allowance, Demand, Sensor};

/// How often a waiting lane asks whether it is still wanted.
const POLL: Duration = Duration::from_millis(20);
/// A request that is this much overdue waits on something other than the server's queue.
const LONGEST_BRAKE: Duration = Duration::from_millis(20);
const BRAKE_POLL: Duration = Duration::from_micros(200);

#[derive(Debug)]
pub struct Throttle {
    state: Mutex<State>,
    sensor: Arc<Sensor>,
}

#[derive(Debug)]
struct State {
    allowance: Allowance,
    pacer: Pacer,
    /// The waiting lanes, first come first served. Only the first is ever woken.
    queue: VecDeque<Arc<Condvar>>,
    demand: Demand,
    busy: Duration,
}

/// The right to one slice. Send it at once, and end the turn when it is answered.
#[derive(Debug)]
pub struct Turn<'a> {
    throttle: &'a Throttle,
    started: Option<Instant>,
}

impl State {
    /// Wakes the first lane, unless it must wait for a reply anyway.
    fn wake_next(&self) {
        if let Some(next) = self.queue.front().filter(|_| !self.pacer.is_full(&self.allowance)) {
            next.notify_one();
        }
    }
}

impl Throttle {
    pub fn new(allowance: Allowance, sensor: Arc<Sensor>) -> Self {
        let state = State {
            allowance,
            pacer: Pacer::new(Instant::now()),
            queue: VecDeque::new(),
            demand: Demand::Quiet,
            busy: Duration::ZERO,
        };
        Self { state: Mutex::new(state), sensor }
    }

    pub fn allowance(&self) -> Allowance {
        self.state.lock().allowance.clone()
    }

    pub fn allow(&self, allowance: Allowance) {
        let mut state = self.state.lock();
        state.allowance = allowance;
        state.wake_next();
    }

    /// Whether any slice ran since the last call.
    pub fn take_demand(&self) -> Demand {
        let mut state = self.state.lock();
        let next = if state.pacer.is_idle() { Demand::Quiet } else { Demand::Worked };
        std::mem::replace(&mut state.demand, next)
    }

    /// The server time that all slices so far have taken.
    pub fn busy(&self) -> Duration {
        self.state.lock().busy
    }

    /// Waits until a slice that should take `expected` may start, or until `abandoned` says so.
    pub fn turn(&self, expected: Duration, abandoned: impl Fn() -> bool) -> Option<Turn<'_>> {
        let mut state = self.state.lock();
        let ticket = Arc::new(Condvar::new());
        state.queue.push_back(ticket.clone());
        let turn = loop {
            if abandoned() {
                break None;
            }
            let now = Instant::now();
            let State { allowance, pacer, queue, demand, .. } = &mut *state;
            let is_first = queue.front().is_some_and(|first| Arc::ptr_eq(first, &ticket));
            let is_next = is_first && allowance.hold.is_none();
            let wake = match pacer.next_start(allowance, now) {
                Start::At(start) if is_next => start.min(now + POLL),
                Start::Now if is_next && self.must_brake(allowance.target, now) => now + BRAKE_POLL,
                Start::Now if is_next => {
                    pacer.start(expected, allowance, now);
                    *demand = Demand::Worked;
                    break Some(Turn { throttle: self, started: Some(now) });
                }
                _ => now + POLL,
            };
            ticket.wait_until(&mut state, wake);
        };
        state.queue.retain(|waiting| !Arc::ptr_eq(waiting, &ticket));
        state.wake_next();
        turn
    }

    /// Whether a client's request is in flight and already late.
    fn must_brake(&self, target: Duration, now: Instant) -> bool {
        let waited = self.sensor.watched().map_or(Duration::ZERO, |sent| now - sent);
        if waited > target + LONGEST_BRAKE {
            self.sensor.watch_another();
            return false;
        }
        waited > target
    }
}

impl Turn<'_> {
    /// Lets the next lane go once the `deferred` work is done too, and gives how long the slice itself
    /// occupied the server.
    pub fn end(&mut self, deferred: Duration) -> Duration {
        let Some(started) = self.started.take() else { return Duration::ZERO };
        let mut guard = self.throttle.state.lock();
        let state = &mut *guard;
        let busy = state.pacer.finish(started, deferred, &state.allowance, Instant::now());
        state.busy += busy;
        let next = state.queue.front().cloned();
        drop(guard);
        if next.is_some_and(|next| next.notify_one()) {
            // On a shared core, its slice should go out before this lane's reply is parsed.
            std::thread::yield_now();
        }
        busy
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.end(Duration::ZERO);
    }
}
