//! A connection that times a request now and then, and keeps an eye on what the server is.

use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::Value;

use super::scouts::Scouts;
use super::{BlockingConnection, Connection, Endpoint, Fault, Info, SMALLEST_SCAN};
use crate::control::Timing;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// The TTL that managed services give their names.
const RESOLVE_EVERY: Duration = Duration::from_secs(5);
/// An address that leads to a replica may soon lead to the new primary, or may be meant to.
const LONGEST_STAY_ON_A_REPLICA: Duration = Duration::from_secs(30);

/// What a server last said of itself. What it does not say is taken to be well.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) struct Vitals {
    pub is_loading: bool,
    pub is_replica: bool,
    /// How many more connections it would take.
    pub free_connections: Option<usize>,
}

pub(super) struct Probe {
    scouts: Arc<Scouts>,
    server: Endpoint,
    link: Option<Link>,
    stay_on_a_replica: Duration,
}

struct Link {
    connection: BlockingConnection,
    request: &'static [&'static str],
    opened: Instant,
    resolved: Instant,
    /// `None` once INFO has turned out to be forbidden.
    look_due: Option<Instant>,
}

impl Vitals {
    fn of(info: &Info) -> Self {
        let number = |field| info.number::<usize>(field);
        let taken = number("connected_clients").map(|clients| {
            // These count against `maxclients` too.
            clients
                + number("connected_slaves").unwrap_or(0)
                + number("cluster_connections").unwrap_or(0)
        });
        let most = number("maxclients").filter(|most| *most > 0);
        Self {
            is_loading: info.is("loading", "1"),
            is_replica: info.is("role", "slave"),
            free_connections: most.zip(taken).map(|(most, taken)| most.saturating_sub(taken)),
        }
    }
}

impl Probe {
    pub(super) fn new(scouts: Arc<Scouts>, server: Endpoint) -> Self {
        Self { scouts, server, link: None, stay_on_a_replica: LOOK_EVERY }
    }

    /// Gives a round trip's timing, and now and then the server's vitals.
    pub(super) fn send(&mut self) -> Result<(Timing, Option<Vitals>), Fault> {
        let mut link = self.link.take().map_or_else(|| self.connect(), Ok)?;
        let timing = link.time_request()?;
        let vitals = link.look()?;
        if self.may_have_moved(&mut link, vitals) {
            self.scouts.forget(&self.server);
        } else {
            self.link = Some(link);
        }
        Ok((timing, vitals))
    }

    /// `None` between a failure and the next probe.
    pub(super) fn connection(&mut self) -> Option<&mut BlockingConnection> {
        self.link.as_mut().map(|link| &mut link.connection)
    }

    /// A call on the connection has failed, and its reply may still come.
    pub(super) fn hang_up(&mut self) {
        self.link = None;
    }

    fn connect(&self) -> Result<Link, Fault> {
        let connection = self.scouts.dialer.connect(&self.server, 0, "probe")?;
        let now = Instant::now();
        Ok(Link { connection, request: &["PING"], opened: now, resolved: now, look_due: Some(now) })
    }

    /// Whether a new connection might reach another server than `link` does.
    fn may_have_moved(&mut self, link: &mut Link, vitals: Option<Vitals>) -> bool {
        let dialer = &self.scouts.dialer;
        let is_in_url = dialer.access().address.endpoints.contains(&self.server);
        match vitals {
            Some(vitals) if !vitals.is_replica => self.stay_on_a_replica = LOOK_EVERY,
            Some(_) if is_in_url && link.opened.elapsed() >= self.stay_on_a_replica => {
                self.stay_on_a_replica = LONGEST_STAY_ON_A_REPLICA.min(2 * self.stay_on_a_replica);
                return true;
            }
            _ => {}
        }
        if link.resolved.elapsed() < RESOLVE_EVERY {
            return false;
        }
        link.resolved = Instant::now();
        link.connection.is_no_longer_at(&dialer.address_of(&self.server))
    }
}

impl Link {
    fn time_request(&mut self) -> Result<Timing, Fault> {
        let sent = Instant::now();
        match self.connection.call::<Value>(self.request) {
            Err(
                fault
                @ (Fault::Lost(_) | Fault::Silent | Fault::Rejected(_) | Fault::NeedsPassword),
            ) => {
                return Err(fault);
            }
            Err(Fault::Forbidden(_) | Fault::UnknownCommand(_)) => self.request = SMALLEST_SCAN,
            _ => {}
        }
        Ok(self.connection.timing().unwrap_or(Timing { sent, answered: Instant::now() }))
    }

    fn look(&mut self) -> Result<Option<Vitals>, Fault> {
        let now = Instant::now();
        if self.look_due.is_none_or(|due| now < due) {
            return Ok(None);
        }
        self.look_due = Some(now + LOOK_EVERY);
        match self.connection.info(&["replication", "persistence", "clients"]) {
            Ok(info) => {
                self.look_due.take_if(|_| info.is_empty());
                Ok(Some(Vitals::of(&info)))
            }
            Err(fault @ (Fault::Lost(_) | Fault::Silent)) => Err(fault),
            Err(_) => Ok(None),
        }
    }
}
