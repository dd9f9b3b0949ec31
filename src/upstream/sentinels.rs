//! Finds the primary through its sentinels. Any one may be cut off, so all are asked, and the latest
//! epoch that any has ever given is believed.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use redis::{FromRedisValue, Value};

use super::blocking::REPLY_TIMEOUT;
use super::scouts::Scouts;
use super::{BlockingConnection, Connection, Endpoint, Fault, Topology, pack};

/// Once one sentinel has answered, how long the others and the primary are waited for.
const PATIENCE: Duration = Duration::from_millis(300);

/// A sentinel notices a promotion within a second. One that takes longer may be given up.
const LONGEST_PROMOTION: Duration = Duration::from_secs(3);
const PROMOTING: [&str; 3] = ["select_slave", "send_slaveof_noone", "wait_promotion"];

/// What one sentinel believes.
#[derive(Debug, Clone, PartialEq, Eq)]
struct View {
    primary: Endpoint,
    epoch: u64,
    is_failing_over: bool,
    is_promoting: bool,
}

type Answer = (Endpoint, Result<View, Fault>);

pub(super) struct Sentinels {
    scouts: Arc<Scouts>,
    service: String,
    report: mpsc::Sender<Answer>,
    answers: mpsc::Receiver<Answer>,
    /// Each is asked on a thread of its own, which may outlast a look.
    being_asked: BTreeSet<Endpoint>,
    /// Those whose last question failed. They are not waited for while another answers.
    failing: BTreeSet<Endpoint>,
    role_check: Option<RoleCheck>,
    has_warned: bool,
    promoting_since: Option<Instant>,
}

/// Asks the server that the sentinels name what it is, until it says that it is a primary.
struct RoleCheck {
    server: Endpoint,
    /// `None` until it has answered.
    is_replica: Option<bool>,
    pending: Option<mpsc::Receiver<Result<bool, Fault>>>,
}

impl Sentinels {
    pub(super) fn new(scouts: Arc<Scouts>, service: String) -> Self {
        let (report, answers) = mpsc::channel();
        Self {
            scouts,
            service,
            report,
            answers,
            being_asked: BTreeSet::new(),
            failing: BTreeSet::new(),
            role_check: None,
            has_warned: false,
            promoting_since: None,
        }
    }

    pub(super) fn look(&mut self, known: Option<&Topology>) -> Result<Topology, Fault> {
        let views = self.ask_all()?;
        let known = known.map(|known| (&known.members[0].endpoint, known.members[0].epoch));
        let (primary, epoch) = choose(&views, known);
        let is_overruling = views.iter().all(|view| view.primary != *primary);
        if is_overruling && !self.has_warned {
            tracing::warn!(
                "staying on {primary}, the primary of epoch {epoch}, although the sentinels that \
                 answer name another with an older epoch; if they were set up anew, restart slacktide"
            );
        }
        self.has_warned = is_overruling;

        let mut topology = Topology::single(primary.clone());
        topology.is_failing_over = views.iter().any(|view| view.is_failing_over);
        let is_promoting = views.iter().any(|view| view.is_promoting && view.primary == *primary);
        self.promoting_since =
            is_promoting.then(|| self.promoting_since.unwrap_or_else(Instant::now));
        topology.is_promoting =
            self.promoting_since.is_some_and(|since| since.elapsed() < LONGEST_PROMOTION);
        topology.members[0].epoch = epoch;
        topology.members[0].is_failing = self.denies_being_primary(primary);
        Ok(topology)
    }

    /// Gives at least one view.
    fn ask_all(&mut self) -> Result<Vec<View>, Fault> {
        let mut views = Vec::new();
        let mut failure = Fault::Silent;
        while let Ok(late) = self.answers.try_recv() {
            views.extend(self.take_in(late).ok());
        }
        let mut awaited = self.put_questions();
        let mut deadline: Option<Instant> = None;
        while !self.being_asked.is_empty() && (deadline.is_none() || !awaited.is_empty()) {
            let left =
                deadline.map_or(REPLY_TIMEOUT, |it| it.saturating_duration_since(Instant::now()));
            let Ok(answer) = self.answers.recv_timeout(left) else { break };
            awaited.remove(&answer.0);
            match self.take_in(answer) {
                Ok(view) => {
                    views.push(view);
                    deadline.get_or_insert(Instant::now() + PATIENCE);
                }
                // A mistake says more than another sentinel's outage.
                Err(_) if matches!(failure, Fault::Rejected(_)) => {}
                Err(fault) => failure = fault,
            }
        }
        if views.is_empty() { Err(failure) } else { Ok(views) }
    }

    /// Gives the sentinels whose answers are worth waiting for.
    fn put_questions(&mut self) -> BTreeSet<Endpoint> {
        let all = self.scouts.dialer.access().address.endpoints.iter().cloned();
        let free: BTreeSet<Endpoint> = all.filter(|it| !self.being_asked.contains(it)).collect();
        for sentinel in &free {
            let scouts = self.scouts.clone();
            let service = self.service.clone();
            let report = self.report.clone();
            let asked = sentinel.clone();
            let question = move || report.send((asked.clone(), ask(&scouts, &asked, &service)));
            if std::thread::Builder::new().spawn(question).is_ok() {
                self.being_asked.insert(sentinel.clone());
            }
        }
        &free - &self.failing
    }

    fn take_in(&mut self, (sentinel, answer): Answer) -> Result<View, Fault> {
        self.being_asked.remove(&sentinel);
        if answer.is_ok() {
            self.failing.remove(&sentinel);
        } else {
            self.failing.insert(sentinel);
        }
        answer
    }

    /// A server that cannot be asked, or not in time, is taken on the sentinels' word.
    fn denies_being_primary(&mut self, server: &Endpoint) -> bool {
        self.role_check.take_if(|check| check.server != *server);
        let fresh = || RoleCheck { server: server.clone(), is_replica: None, pending: None };
        let check = self.role_check.get_or_insert_with(fresh);
        if check.is_replica != Some(false) {
            check.repeat(&self.scouts);
        }
        check.is_replica == Some(true)
    }
}

impl RoleCheck {
    /// On a thread, since a login can take long, and the old primary takes writes meanwhile.
    fn repeat(&mut self, scouts: &Arc<Scouts>) {
        let patience = if self.pending.is_some() { Duration::ZERO } else { PATIENCE };
        let pending = self.pending.take().unwrap_or_else(|| {
            let (report, answer) = mpsc::channel();
            let scouts = scouts.clone();
            let server = self.server.clone();
            std::thread::Builder::new()
                .spawn(move || report.send(scouts.ask(&server, is_replica)))
                .ok();
            answer
        });
        match pending.recv_timeout(patience) {
            Err(RecvTimeoutError::Timeout) => self.pending = Some(pending),
            Err(RecvTimeoutError::Disconnected) | Ok(Err(Fault::Lost(_) | Fault::Silent)) => {}
            Ok(answer) => self.is_replica = Some(answer == Ok(true)),
        }
    }
}

fn is_replica(connection: &mut BlockingConnection) -> Result<bool, Fault> {
    Ok(match connection.call_if_allowed::<Vec<Value>>(&["ROLE"])? {
        Some(role) => role.first() != Some(&Value::BulkString(b"master".into())),
        None => connection.info(&["replication"])?.is("role", "slave"),
    })
}

/// The primary to use, with its epoch. `views` is not empty.
fn choose<'a>(views: &'a [View], known: Option<(&'a Endpoint, u64)>) -> (&'a Endpoint, u64) {
    let is_known = |view: &View| known.is_some_and(|(primary, _)| *primary == view.primary);
    let latest = views.iter().max_by_key(|view| (view.epoch, is_known(view)));
    let latest = latest.expect("some sentinel has answered");
    known.filter(|(_, epoch)| *epoch > latest.epoch).unwrap_or((&latest.primary, latest.epoch))
}

fn ask(scouts: &Scouts, sentinel: &Endpoint, service: &str) -> Result<View, Fault> {
    let connect = || scouts.dialer.anonymous_within(sentinel, REPLY_TIMEOUT);
    let ask = |connection: &mut BlockingConnection| match view(connection, service) {
        Err(Fault::NeedsPassword) => {
            scouts.dialer.login.log_in_to_sentinel(sentinel, connection)?;
            view(connection, service)
        }
        answer => answer,
    };
    scouts.ask_through(sentinel, connect, ask).map_err(|fault| match fault {
        Fault::Other(why) | Fault::Forbidden(why) | Fault::UnknownCommand(why) => {
            Fault::Rejected(format!("{sentinel} knows no primary {service}: {why}"))
        }
        other => other,
    })
}

/// The leader of a failover lists the old address under the new epoch, so the address is asked for by
/// itself. Both go in one write, so that the promotion cannot come between them.
fn view(connection: &mut dyn Connection, service: &str) -> Result<View, Fault> {
    let mut packed = Vec::new();
    for question in ["MASTER", "GET-MASTER-ADDR-BY-NAME"] {
        pack(&mut packed, ["SENTINEL", question, service].map(str::as_bytes));
    }
    let replies =
        block_on(connection.exchange(&packed, 2))?.into_iter().collect::<Result<_, _>>()?;
    let read =
        redis::from_redis_value::<(HashMap<String, Value>, (String, u16))>(Value::Array(replies));
    let (fields, (host, port)) = read.map_err(|_| Fault::unexpected("SENTINEL"))?;
    let text = |name| String::from_redis_value_ref(fields.get(name)?).ok();
    let epoch = text("config-epoch").and_then(|epoch| epoch.parse().ok());
    Ok(View {
        primary: Endpoint::tcp(&host, port),
        epoch: epoch.ok_or_else(|| Fault::unexpected("SENTINEL MASTER"))?,
        is_failing_over: text("flags").is_some_and(|flags| flags.contains("failover_in_progress")),
        is_promoting: text("failover-state").is_some_and(|state| PROMOTING.contains(&&state[..])),
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn view(port: u16, epoch: u64) -> View {
        View {
            primary: Endpoint::tcp("h", port),
            epoch,
            is_failing_over: false,
            is_promoting: false,
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_primary_is_that_of_the_latest_epoch_ever_seen(looks in vec(vec(0..9u16, 1..4), 1..20)) {
            let mut known: Option<(Endpoint, u64)> = None;
            let mut latest = 0;
            for epochs in looks {
                let views: Vec<View> = epochs.iter().map(|&it| view(it % 3, it.into())).collect();
                let (primary, epoch) = choose(&views, known.as_ref().map(|(at, epoch)| (at, *epoch)));
                latest = epochs.into_iter().fold(latest, u16::max);
                prop_assert_eq!((primary, epoch), (&Endpoint::tcp("h", latest % 3), latest.into()));
                known = Some((primary.clone(), epoch));
            }
        }
    }

    #[test]
    fn sentinels_that_differ_within_an_epoch_move_nobody() {
        let views = [view(1, 4), view(2, 4)];
        for View { primary, .. } in &views {
            assert_eq!(choose(&views, Some((primary, 4))), (primary, 4));
        }
    }
}
