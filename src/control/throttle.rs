//! Shares one server's budget between threads, and makes them wait as it says.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, MappedMutexGuard, Mutex, MutexGuard};

use super::budget::{TICK, Ticket, Wait};
use super::{Answer, Budget, Cost, Extras, Finding, Latencies, Question, Request, Sensor, Source};

#[derive(Debug)]
pub struct Throttle {
    state: Mutex<State>,
    /// Wakes the lanes that have met an obstacle.
    news: Condvar,
    sensor: Arc<Sensor>,
}

#[derive(Debug)]
struct State {
    budget: Budget,
    /// The lanes that wait for a turn, first come first served. Only the first is ever woken.
    queue: VecDeque<Arc<Condvar>>,
}

/// The right to one slice. Send it at once, and end the turn when it is answered.
#[derive(Debug)]
pub struct Turn<'a> {
    pub extras: Extras,
    throttle: &'a Throttle,
    ticket: Option<Ticket>,
}

/// While one of these lives, no other question is put to the server.
#[derive(Debug)]
pub struct Asking<'a> {
    pub question: Question,
    throttle: &'a Throttle,
    finding: Option<Finding>,
}

/// Why a wait has ended early.
#[derive(Debug)]
pub enum Stop<'a> {
    Halted,
    /// The lane must ask the server, and may then wait again.
    Ask(Asking<'a>),
}

impl State {
    /// The first lane, unless it must wait for a reply anyway.
    fn next_lane(&self) -> Option<&Arc<Condvar>> {
        self.queue.front().filter(|_| !self.budget.is_full())
    }

    fn wake_next(&self) {
        if let Some(next) = self.next_lane() {
            next.notify_one();
        }
    }
}

impl Throttle {
    pub fn new(budget: Budget, sensor: Arc<Sensor>) -> Self {
        let state = State { budget, queue: VecDeque::new() };
        Self { state: Mutex::new(state), news: Condvar::new(), sensor }
    }

    pub fn budget(&self) -> MappedMutexGuard<'_, Budget> {
        MutexGuard::map(self.state.lock(), |state| &mut state.budget)
    }

    /// Ends a window of latency, and gives the probe's samples.
    pub fn tick(&self, clients: &Latencies) -> Latencies {
        let mut state = self.state.lock();
        let probes = state.budget.tick(&[(Source::Clients, clients)], Instant::now());
        state.wake_next();
        self.news.notify_all();
        probes
    }

    pub fn spare_question(&self) -> Option<Asking<'_>> {
        let question = self.budget().take_spare_question(Instant::now())?;
        Some(Asking { question, throttle: self, finding: None })
    }

    /// Waits until nothing but its turn is in the way of `request`.
    pub fn await_room(
        &self,
        request: &Request,
        is_halted: &dyn Fn() -> bool,
    ) -> Result<(), Stop<'_>> {
        let mut state = self.state.lock();
        while !is_halted() {
            let Some(wait) = state.budget.obstacle(request, Instant::now()) else { return Ok(()) };
            self.sit_out(wait, &mut state)?;
        }
        Err(Stop::Halted)
    }

    pub fn await_turn(
        &self,
        request: &Request,
        is_halted: &dyn Fn() -> bool,
    ) -> Result<Turn<'_>, Stop<'_>> {
        let mut state = self.state.lock();
        let place = Arc::new(Condvar::new());
        loop {
            state.queue.push_back(place.clone());
            let outcome = self.stand_in_line(&place, request, &mut state, is_halted);
            state.queue.retain(|waiting| !Arc::ptr_eq(waiting, &place));
            state.wake_next();
            match outcome.ok_or(Stop::Halted)? {
                Ok(ticket) => {
                    return Ok(Turn {
                        extras: ticket.extras,
                        throttle: self,
                        ticket: Some(ticket),
                    });
                }
                Err(obstacle) => self.sit_out(obstacle, &mut state)?,
            }
        }
    }

    /// Gives a ticket, or an obstacle that must not hold up the lanes behind. `None` once halted.
    fn stand_in_line(
        &self,
        place: &Arc<Condvar>,
        request: &Request,
        state: &mut MutexGuard<State>,
        is_halted: &dyn Fn() -> bool,
    ) -> Option<Result<Ticket, Wait>> {
        while !is_halted() {
            let oldest_request = self.sensor.watched();
            let now = Instant::now();
            if let Some(obstacle) = state.budget.obstacle(request, now) {
                return Some(Err(obstacle));
            }
            let mut wait = Wait::ForAReply;
            if state.queue.front().is_some_and(|first| Arc::ptr_eq(first, place)) {
                if oldest_request.is_some_and(|sent| state.budget.is_past_braking(sent, now)) {
                    self.sensor.watch_another();
                }
                match state.budget.admit(request, oldest_request, now) {
                    Ok(ticket) => return Some(Ok(ticket)),
                    Err(refusal) => wait = refusal,
                }
            }
            place.wait_until(state, wake_time(&wait));
        }
        None
    }

    fn sit_out(&self, obstacle: Wait, state: &mut MutexGuard<State>) -> Result<(), Stop<'_>> {
        if let Wait::Ask(question) = obstacle {
            return Err(Stop::Ask(Asking { question, throttle: self, finding: None }));
        }
        self.news.wait_until(state, wake_time(&obstacle));
        Ok(())
    }

    /// Tells the waiting lanes of a change in the budget.
    fn update<T>(&self, change: impl FnOnce(&mut Budget, Instant) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = change(&mut state.budget, Instant::now());
        let next = state.next_lane().cloned();
        drop(state);
        let has_woken = next.is_some_and(|next| next.notify_one());
        self.news.notify_all();
        if has_woken {
            // On a shared core, its slice should go out before this lane's reply is parsed.
            std::thread::yield_now();
        }
        outcome
    }
}

/// At least once a window, to ask whether the lane is still wanted.
fn wake_time(wait: &Wait) -> Instant {
    let next_window = Instant::now() + TICK;
    match wait {
        Wait::Until(time, _) => next_window.min(*time),
        _ => next_window,
    }
}

impl Turn<'_> {
    pub fn end(mut self, answer: Answer) -> Cost {
        let ticket = self.ticket.take().expect("only a drop takes the ticket otherwise");
        self.throttle.update(|budget, now| budget.finish(ticket, answer, now))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.throttle.update(|budget, now| budget.abandon(ticket, now));
        }
    }
}

impl Asking<'_> {
    pub fn answer(mut self, finding: Finding) {
        self.finding = Some(finding);
    }
}

impl Drop for Asking<'_> {
    fn drop(&mut self) {
        self.throttle.update(|budget, now| budget.learn(self.finding.take(), now));
    }
}
