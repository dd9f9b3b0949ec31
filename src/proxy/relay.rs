//! Moves one client's bytes both ways on tokio, as its session says.
//!
//! The directions wait independently, so a client that sends all before it reads cannot deadlock.

use std::cell::RefCell;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tokio::io::AsyncWrite;
use tokio::time::sleep_until;

use super::addresses::Translator;
use super::blocking::LearnedCommands;
use super::clients::Client;
use super::pipe::{Pipe, poll_read};
use super::session::{ReplySink, ReplyStep, RequestStep, Session};
use super::socket::Stream;
use crate::control::Sensor;
use crate::resp::{Blocking, Standing};
use crate::usage::{ObservedClient, Observer, UnseenReason, Watchlist};

/// Changes with anything that a `Snapshot` or a `Detached` holds. Sidecars whose formats differ drain.
pub const SNAPSHOT_FORMAT: u32 = 1;
/// The most that one direction moves before other connections get their turn.
const BUFFER: usize = 256 << 10;

thread_local! {
    /// Shared by all of a thread's connections, so an idle one has no buffer.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; BUFFER].into());
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    ClientMayStillSend,
    ClientIsDone,
    /// Another process goes on with it.
    Detached,
}

/// All that a relay knows which is not in its sockets.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Snapshot {
    pub session: Session,
    pub to_server: Vec<u8>,
    pub to_client: Vec<u8>,
}

/// What a relay reports to and takes orders from.
#[derive(Clone, Copy)]
pub(super) struct Surroundings<'a> {
    pub orders: &'a Client,
    pub sensor: &'a Sensor,
    pub watchlist: &'a Watchlist,
    pub commands: &'a LearnedCommands,
    pub translator: Option<&'a Translator>,
}

type Wait = Pin<Box<dyn Future<Output = ()> + Send>>;

pub(super) struct Relay<'a> {
    client: &'a mut Stream,
    server: &'a mut Stream,
    around: Surroundings<'a>,
    session: Session,
    to_server: Pipe,
    to_client: Pipe,
    last_read: Instant,
    /// Of the watchlist, when `observer` was made.
    generation: u64,
    observer: Option<Box<Observer>>,
    commands_version: u64,
    /// These three are as last published.
    blocking: Blocking,
    is_logged_in: bool,
    watched: Option<Instant>,
    refresh: Option<Wait>,
    grace: Option<Wait>,
}

struct Delivery<'a, 'b> {
    pipe: &'a mut Pipe,
    client: &'a mut Stream,
    context: &'a mut Context<'b>,
    sensor: &'a Sensor,
    now: Instant,
    has_failed: bool,
}

impl ReplySink for Delivery<'_, '_> {
    #[inline]
    fn forward(&mut self, bytes: &[u8]) {
        self.has_failed = self.pipe.send(bytes, self.client, self.context).is_err();
    }

    #[inline]
    fn answered(&mut self, sent: Instant) {
        self.sensor.record_client(self.now - sent);
    }
}

impl<'a> Relay<'a> {
    pub(super) fn new(
        client: &'a mut Stream,
        server: &'a mut Stream,
        snapshot: Snapshot,
        around: Surroundings<'a>,
    ) -> Self {
        Self {
            client,
            server,
            around,
            session: snapshot.session,
            to_server: snapshot.to_server.into(),
            to_client: snapshot.to_client.into(),
            last_read: Instant::now(),
            generation: 0,
            observer: None,
            commands_version: 0,
            blocking: Blocking::No,
            is_logged_in: false,
            watched: None,
            refresh: None,
            grace: None,
        }
    }

    pub(super) fn into_snapshot(mut self) -> Snapshot {
        Snapshot {
            session: std::mem::take(&mut self.session),
            to_server: self.to_server.take_backlog(),
            to_client: self.to_client.take_backlog(),
        }
    }

    fn poll_requests(&mut self, context: &mut Context, scratch: &mut [u8]) -> Poll<()> {
        let mut moved = 0;
        loop {
            let step = self.session.request_step();
            if step == RequestStep::Nothing {
                return Poll::Ready(());
            }
            if ready!(self.to_server.poll_clear(self.server, context)).is_err() {
                self.session.server_refused();
            } else if step == RequestStep::CloseTowardsServer {
                ready!(Pin::new(&mut *self.server).poll_shutdown(context)).ok();
                self.session.closed_towards_server();
            } else if moved >= BUFFER {
                return make_way(context);
            } else {
                let bytes = ready!(poll_read(self.client, context, scratch));
                moved += bytes.len();
                if bytes.is_empty() {
                    self.session.client_closed();
                } else if step == RequestStep::Forward {
                    self.forward_requests(bytes, context);
                }
            }
        }
    }

    fn forward_requests(&mut self, bytes: &[u8], context: &mut Context) {
        let now = Instant::now();
        // Bytes that came before the last read, or before the server was reached, have waited for
        // something other than a CPU.
        let came = self.client.stamp().and_then(|stamp| stamp.instant(self.last_read, now));
        self.last_read = now;
        if self.to_server.send(bytes, self.server, context).is_err() {
            self.session.server_refused();
        }
        self.follow_watchlist();
        let version = self.around.commands.version();
        if version != self.commands_version {
            self.commands_version = version;
            self.session.learn(self.around.commands.blocking());
        }
        self.session.forwarded(bytes, came.unwrap_or(now), self.observer.as_deref_mut());
        if let Some(observer) = &mut self.observer {
            observer.flush();
            if self.session.pairing().is_unframed() {
                observer.report_unseen(UnseenReason::Unframed);
            }
        }
    }

    #[inline]
    fn follow_watchlist(&mut self) {
        let Surroundings { orders, watchlist, .. } = self.around;
        let generation = watchlist.generation();
        if generation == self.generation {
            return;
        }
        self.generation = generation;
        let client = ObservedClient {
            number: orders.number,
            peer: orders.peer.clone(),
            server: orders.server.clone(),
        };
        self.observer =
            Observer::refresh(self.observer.take(), watchlist, client, self.session.pairing());
    }

    fn poll_replies(&mut self, context: &mut Context, scratch: &mut [u8]) -> Poll<Ending> {
        let mut moved = 0;
        loop {
            let cleared = self.to_client.poll_clear(self.client, context);
            self.session.set_client_stalled(cleared.is_pending());
            if ready!(cleared).is_err() {
                return Poll::Ready(Ending::ClientIsDone);
            }
            let bytes = match self.session.reply_step(Instant::now) {
                ReplyStep::End => return Poll::Ready(self.ending()),
                ReplyStep::AwaitTopology => {
                    ready!(self.poll_refresh(context));
                    None
                }
                ReplyStep::ReadUntil(end) if self.poll_grace(end, context).is_ready() => continue,
                _ if moved >= BUFFER => return make_way(context),
                _ => match ready!(poll_read(self.server, context, scratch)) {
                    [] => return Poll::Ready(self.ending()),
                    bytes => Some(bytes),
                },
            };
            moved += bytes.map_or(0, <[u8]>::len);
            if !self.deliver(bytes, context) {
                return Poll::Ready(Ending::ClientIsDone);
            }
        }
    }

    /// `None` stands for the replies that were held. Gives whether the client is still there.
    fn deliver(&mut self, bytes: Option<&[u8]>, context: &mut Context) -> bool {
        let mut delivery = Delivery {
            pipe: &mut self.to_client,
            client: self.client,
            context,
            sensor: self.around.sensor,
            now: Instant::now(),
            has_failed: false,
        };
        match bytes {
            Some(bytes) => self.session.received(bytes, self.around.translator, &mut delivery),
            None => self.session.topology_refreshed(self.around.translator, &mut delivery),
        }
        let has_mistaken_db = self.session.take_mistaken_db();
        if has_mistaken_db && let Some(observer) = &self.observer {
            observer.report_unseen(UnseenReason::RefusedSelect);
        }
        !delivery.has_failed
    }

    fn poll_refresh(&mut self, context: &mut Context) -> Poll<()> {
        if let Some(translator) = self.around.translator {
            let begin = || Box::pin(translator.directory().refreshed()) as Wait;
            ready!(self.refresh.get_or_insert_with(begin).as_mut().poll(context));
        }
        self.refresh = None;
        Poll::Ready(())
    }

    fn poll_grace(&mut self, end: Instant, context: &mut Context) -> Poll<()> {
        self.grace.get_or_insert_with(|| Box::pin(sleep_until(end.into()))).as_mut().poll(context)
    }

    fn ending(&self) -> Ending {
        if self.session.may_client_send() {
            Ending::ClientMayStillSend
        } else {
            Ending::ClientIsDone
        }
    }

    /// Tells other threads how the connection stands.
    fn publish(&mut self) {
        let Surroundings { orders, sensor, watchlist, .. } = self.around;
        let pairing = self.session.pairing();
        let oldest = pairing.oldest_in_flight();
        if oldest != self.watched {
            sensor.oldest_changed(self.watched, oldest);
            self.watched = oldest;
        }
        if pairing.standing() == Standing::Unknown && orders.is_measured.swap(false, Relaxed) {
            watchlist.unmeasured_connections.fetch_add(1, Relaxed);
        }
        if pairing.is_logged_in() != self.is_logged_in {
            self.is_logged_in = pairing.is_logged_in();
            *orders.logged_in_at.lock() = self.is_logged_in.then(Instant::now);
        }
        let blocking = pairing.blocking();
        if blocking != self.blocking {
            self.blocking = blocking;
            orders.is_blocked.store(blocking == Blocking::Yes, SeqCst);
            orders.may_block_unseen.store(blocking == Blocking::Unknown, Relaxed);
        }
        // A blocked client sends nothing, so a new watch wakes its relay to learn of its keys. This
        // comes after the store: a watch that found the flag unset is then found here.
        if blocking == Blocking::Yes {
            self.follow_watchlist();
        }
    }
}

/// Comes back after the sockets have been polled and other connections served.
fn make_way<T>(context: &mut Context) -> Poll<T> {
    let _always_pending = pin!(tokio::task::yield_now()).poll(context);
    Poll::Pending
}

impl Future for Relay<'_> {
    type Output = Ending;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<Ending> {
        let relay = self.get_mut();
        let orders = relay.around.orders;
        if orders.is_cut.load(Relaxed) {
            return Poll::Ready(Ending::ClientMayStillSend);
        }
        if orders.must_drain.load(Relaxed) {
            relay.session.begin_drain(Instant::now());
        }
        if orders.must_detach.load(Relaxed) && relay.session.may_be_detached() {
            return Poll::Ready(Ending::Detached);
        }
        let ending = SCRATCH.with_borrow_mut(|scratch| {
            let _requests_never_end_the_relay = relay.poll_requests(context, scratch);
            relay.poll_replies(context, scratch)
        });
        relay.publish();
        ending
    }
}

impl Drop for Relay<'_> {
    fn drop(&mut self) {
        let Surroundings { orders, sensor, watchlist, .. } = self.around;
        sensor.oldest_changed(self.watched, None);
        if !orders.is_measured.load(Relaxed) {
            watchlist.unmeasured_connections.fetch_sub(1, Relaxed);
        }
    }
}
