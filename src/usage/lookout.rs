//! One job's view of who uses its keys: the proxy's watch and the servers' census, together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::census::{Census, Findings};
use super::objection::Objection;
use super::report::{Coverage, LiveUse};
use super::table::KeyTable;
use super::watch::{Alarms, Watch};
use super::watchlist::{Posted, Watchlist};
use crate::keys::Matcher;
use crate::upstream::{Deployment, Fault};

/// CLIENT LIST gives `idle` in whole seconds.
const IDLE_RESOLUTION: Duration = Duration::from_secs(1);

/// What `--if-unused` asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct UnusedGuard {
    /// How long the caller waits between `Lookout::begin` and `Lookout::clearance`.
    pub period: Duration,
    pub accept_unseen: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LookoutError {
    #[error("cannot connect to the server: {0}")]
    Connect(Fault),
    /// Without the command table, keys cannot be told from values.
    #[error("COMMAND failed: {0}")]
    CommandTable(Fault),
}

/// Watches until it is dropped.
pub struct Lookout {
    posted: Posted,
    guarding: Option<Guarding>,
}

struct Guarding {
    accept_unseen: bool,
    alarm: Arc<AtomicBool>,
    /// Taken out while it talks to the servers, so that no lock is held meanwhile.
    census: Mutex<Option<Census>>,
    census_returned: Condvar,
    findings: Mutex<Findings>,
}

impl Lookout {
    /// Blocks to fetch the command table and, under a guard, to take the first census.
    /// Only under a guard is `alarm` ever set: as soon as there is an objection.
    pub fn begin(
        watchlist: &Arc<Watchlist>,
        deployment: &Arc<Deployment>,
        db: u32,
        matcher: Matcher,
        guard: Option<UnusedGuard>,
        alarm: Arc<AtomicBool>,
    ) -> Result<Self, LookoutError> {
        let table = key_table(watchlist, deployment)?;
        let alarms = Alarms {
            on_use: guard.map(|_| alarm.clone()),
            on_unseen: guard.filter(|guard| !guard.accept_unseen).map(|_| alarm.clone()),
        };
        let posted = watchlist.post(Watch::new(table, db, matcher, alarms));
        let Some(guard) = guard else { return Ok(Self { posted, guarding: None }) };

        let mut census = Census::new(deployment.clone(), watchlist.proxy.clone());
        let findings = census.take();
        // The period must not start until any command in it is sure to show.
        if census.is_blind_this_second() {
            std::thread::sleep(IDLE_RESOLUTION);
        }
        let guarding = Guarding {
            accept_unseen: guard.accept_unseen,
            alarm,
            census: Mutex::new(Some(census)),
            census_returned: Condvar::new(),
            findings: Mutex::new(findings),
        };
        let lookout = Self { posted, guarding: Some(guarding) };
        lookout.raise_alarm_on_objection();
        Ok(lookout)
    }

    /// Never waits for the network.
    pub fn seen(&self) -> LiveUse {
        LiveUse {
            unmeasured_connections: self.posted.list.unmeasured_connections.load(Relaxed),
            clients: self.guarding.as_ref().map(|guarding| self.coverage(guarding)),
            ..self.posted.watch.seen()
        }
    }

    /// Whether the first change may be made. Blocks for a fresh census.
    pub fn clearance(&self) -> Result<(), Objection> {
        let Some(guarding) = &self.guarding else { return Ok(()) };
        guarding.run(guarding.await_census());
        self.raise_alarm_on_objection();
        let seen = self.seen();
        match Objection::to(&seen) {
            Some(objection) => Err(objection),
            None if seen.requests == 0 => Err(Objection::NoTraffic { seconds: seen.seconds }),
            None => Ok(()),
        }
    }

    /// Blocks for a census if one is due.
    pub fn patrol(&self) {
        let Some(guarding) = &self.guarding else { return };
        let due = guarding.census.lock().take_if(|census| census.is_due());
        if let Some(census) = due {
            guarding.run(census);
            self.raise_alarm_on_objection();
        }
    }

    /// Why the job must stop, if it is guarded and must. Never waits for the network.
    pub fn objection(&self) -> Option<Objection> {
        self.guarding.as_ref().and_then(|_| Objection::to(&self.seen()))
    }

    fn raise_alarm_on_objection(&self) {
        if let Some(guarding) = &self.guarding
            && self.objection().is_some()
        {
            guarding.alarm.store(true, SeqCst);
        }
    }

    /// The census takes the proxy's clients for seen. The relays know which of them are not.
    fn coverage(&self, guarding: &Guarding) -> Coverage {
        let unseen = self.posted.watch.unseen.lock().clone();
        let findings = guarding.findings.lock();
        let mut coverage = findings.coverage.clone();
        let listed = unseen.numbers.iter().filter(|it| findings.proxy_numbers.contains(it)).count();
        let taken_for_seen = (listed as u64).min(coverage.seen - coverage.silent);
        coverage.seen -= taken_for_seen;
        coverage.total -= taken_for_seen;
        coverage.add(Coverage { total: unseen.count, unseen: unseen.named, ..Coverage::default() });
        Coverage { accept_unseen: guarding.accept_unseen, ..coverage }
    }
}

impl Guarding {
    /// A patrol on another thread may have it.
    fn await_census(&self) -> Census {
        let mut slot = self.census.lock();
        self.census_returned.wait_while(&mut slot, |slot| slot.is_none());
        slot.take().expect("the wait ends only when it is there")
    }

    fn run(&self, mut census: Census) {
        let findings = census.take();
        *self.findings.lock() = findings;
        *self.census.lock() = Some(census);
        self.census_returned.notify_all();
    }
}

fn key_table(list: &Watchlist, deployment: &Deployment) -> Result<Arc<KeyTable>, LookoutError> {
    let topology = deployment.discover().map_err(LookoutError::Connect)?;
    let connection = deployment.connect_for_job(&topology.members[0].endpoint, 0);
    let mut connection = connection.map_err(LookoutError::Connect)?;
    let commands = connection.call_if_allowed(&["COMMAND", "COUNT"]);
    let commands = commands.map_err(LookoutError::CommandTable)?.unwrap_or(0);
    let fetch = || Ok(KeyTable::new(&connection.call::<Vec<redis::Value>>(&["COMMAND"])?));
    list.table(commands, fetch).map_err(LookoutError::CommandTable)
}
