//! The one thread that finds the topology, and publishes it to the proxy, the jobs and the policies.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::discovery::Discovery;
use super::{Fault, Topology};

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// Until the new primary is known, the old one takes writes that will be lost.
const LOOK_IN_A_FAILOVER_EVERY: Duration = Duration::from_millis(20);

/// Its thread begins with the first question, and ends when this is dropped.
pub(super) struct Watcher(Arc<Board>);

struct Board {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// How many looks have begun, and how many have ended.
    begun: u64,
    ended: u64,
    /// Somebody waits for a look that has not begun yet.
    is_awaited: bool,
    is_closed: bool,
    latest: Result<Topology, Fault>,
    /// From the latest look that did not fail.
    known: Option<Topology>,
}

impl State {
    fn trouble(&self) -> Option<String> {
        let fault =
            self.latest.as_ref().err().filter(|_| self.known.is_some() && self.ended > 0)?;
        Some(format!(
            "a failover would go unnoticed, because no sentinel or cluster node answers: {fault}"
        ))
    }
}

impl Watcher {
    pub(super) fn start(discovery: Discovery, known: Option<Topology>) -> Self {
        let state = State {
            begun: 0,
            ended: 0,
            is_awaited: false,
            is_closed: false,
            latest: Err(Fault::Silent),
            known,
        };
        let board = Arc::new(Board { state: Mutex::new(state), changed: Condvar::new() });
        let its_board = board.clone();
        std::thread::spawn(move || its_board.watch(discovery));
        Self(board)
    }

    pub(super) fn last_known(&self) -> Option<Topology> {
        self.0.state.lock().known.clone()
    }

    /// Why the known topology may be out of date.
    pub(super) fn trouble(&self) -> Option<String> {
        self.0.state.lock().trouble()
    }

    /// Waits for a look that begins after this call.
    pub(super) fn look_now(&self, patience: Duration) -> Result<Topology, Fault> {
        let mut state = self.0.state.lock();
        let wanted = state.begun + 1;
        state.is_awaited = true;
        self.0.changed.notify_all();
        self.0.changed.wait_while_for(&mut state, |state| state.ended < wanted, patience);
        if state.ended < wanted {
            return Err(Fault::Transient(
                "the server, or --password-command, has not answered yet".into(),
            ));
        }
        state.latest.clone()
    }

    /// The last known topology, as soon as it differs from `seen` or another look has ended.
    pub(super) fn await_news(
        &self,
        seen: Option<&Topology>,
        patience: Duration,
    ) -> Option<Topology> {
        let mut state = self.0.state.lock();
        let ended = state.ended;
        let has_no_news = |state: &mut State| state.ended == ended && state.known.as_ref() == seen;
        self.0.changed.wait_while_for(&mut state, has_no_news, patience);
        state.known.clone()
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.changed.notify_all();
    }
}

impl Board {
    fn watch(&self, mut discovery: Discovery) {
        let is_quiet = |state: &mut State| !state.is_awaited && !state.is_closed;
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, is_quiet);
        while !state.is_closed {
            state.begun += 1;
            state.is_awaited = false;
            let known = state.known.clone();
            drop(state);
            let found = discovery.look(known.as_ref());
            let is_failing_over = found.as_ref().is_ok_and(|it| it.is_failing_over);

            state = self.state.lock();
            let had_trouble = state.trouble().is_some();
            state.known = found.clone().ok().or(known);
            if let Some(known) = state.known.as_mut().filter(|_| found.is_err()) {
                // Clients must not wait for sentinels that no longer answer.
                known.is_promoting = false;
            }
            state.latest = found;
            state.ended += 1;
            if let Some(trouble) = state.trouble().filter(|_| !had_trouble) {
                tracing::warn!("{trouble}");
            }
            self.changed.notify_all();
            let pause = if is_failing_over { LOOK_IN_A_FAILOVER_EVERY } else { LOOK_EVERY };
            self.changed.wait_while_for(&mut state, is_quiet, pause);
        }
    }
}
