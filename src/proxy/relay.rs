//! Moves one client's bytes both ways: forward first, then look.
//!
//! The directions wait independently, so a client that sends all before it reads cannot deadlock.

use std::cell::RefCell;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::io::AsyncWrite;
use tokio::time::{Sleep, sleep};

use super::clients::Client;
use super::pipe::{Pipe, poll_read};
use super::rewrite::Rewriter;
use super::socket::Stream;
use crate::control::Sensor;
use crate::resp::{Blocking, Pairing, Standing};
use crate::usage::{ObservedClient, Observer, UnseenReason, Watchlist};

/// The most that one direction moves before other connections get their turn.
const BUFFER: usize = 256 << 10;
/// In a drain, how long a connection whose replies cannot be counted gets for its last ones.
const UNCOUNTED_GRACE: Duration = Duration::from_secs(1);

thread_local! {
    /// Shared by all of a thread's connections, so an idle one has no buffer.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; BUFFER].into());
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    ClientMayStillSend,
    ClientIsDone,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Requests {
    Flowing,
    /// The client has closed its side, and the server is being told.
    Closing,
    Closed,
    /// The server takes no more, but its last replies may still be on their way.
    Refused,
}

pub(super) struct Relay<'a> {
    client: &'a mut Stream,
    server: Stream,
    orders: &'a Client,
    sensor: &'a Sensor,
    rewriter: Option<Box<Rewriter>>,
    watchlist: &'a Watchlist,
    /// Of the watchlist, when `observer` was made.
    generation: u64,
    observer: Option<Box<Observer>>,
    to_server: Pipe,
    to_client: Pipe,
    requests: Requests,
    pairing: Pairing,
    /// As last published in `orders`.
    blocking: Blocking,
    is_client_stalled: bool,
    watched: Option<Instant>,
    grace: Option<Pin<Box<Sleep>>>,
}

impl<'a> Relay<'a> {
    pub(super) fn new(
        client: &'a mut Stream,
        server: Stream,
        orders: &'a Client,
        sensor: &'a Sensor,
        rewriter: Option<Box<Rewriter>>,
        watchlist: &'a Watchlist,
    ) -> Self {
        Self {
            client,
            server,
            orders,
            sensor,
            rewriter,
            watchlist,
            generation: 0,
            observer: None,
            to_server: Pipe::default(),
            to_client: Pipe::default(),
            requests: Requests::Flowing,
            pairing: Pairing::default(),
            blocking: Blocking::No,
            is_client_stalled: false,
            watched: None,
            grace: None,
        }
    }

    fn poll_requests(&mut self, context: &mut Context, scratch: &mut [u8]) -> Poll<()> {
        let mut moved = 0;
        while self.requests == Requests::Flowing {
            if ready!(self.to_server.poll_clear(&mut self.server, context)).is_err() {
                self.requests = Requests::Refused;
                break;
            }
            if self.orders.must_drain.load(Relaxed) && self.pairing.standing() != Standing::Asking {
                return Poll::Pending;
            }
            if moved >= BUFFER {
                return make_way(context);
            }
            let bytes = ready!(poll_read(self.client, context, scratch));
            let now = Instant::now();
            if bytes.is_empty() {
                self.requests = Requests::Closing;
            } else if self.to_server.send(bytes, &mut self.server, context).is_err() {
                self.requests = Requests::Refused;
            }
            self.look_at_requests(bytes, now);
            moved += bytes.len();
        }
        if self.requests == Requests::Closing {
            ready!(Pin::new(&mut self.server).poll_shutdown(context)).ok();
            self.requests = Requests::Closed;
        }
        Poll::Ready(())
    }

    fn look_at_requests(&mut self, bytes: &[u8], now: Instant) {
        self.follow_watchlist();
        self.pairing.sent(bytes, now, self.observer.as_deref_mut(), |number, listing| {
            if let Some(rewriter) = &mut self.rewriter {
                rewriter.expect(number, listing);
            }
        });
        if let Some(observer) = &mut self.observer {
            observer.flush();
            if self.pairing.is_unframed() && !bytes.is_empty() {
                observer.report_unseen(UnseenReason::Unframed);
            }
        }
    }

    #[inline]
    fn follow_watchlist(&mut self) {
        let generation = self.watchlist.generation();
        if generation == self.generation {
            return;
        }
        self.generation = generation;
        let client = ObservedClient {
            number: self.orders.number,
            peer: self.orders.peer.clone(),
            server: self.orders.server.clone(),
        };
        self.observer =
            Observer::refresh(self.observer.take(), self.watchlist, client, &self.pairing);
    }

    /// A blocked client sends nothing, so a new watch has to wake its relay to learn of its keys.
    fn publish_blocking(&mut self) {
        let blocking = self.pairing.blocking();
        if blocking != self.blocking {
            self.blocking = blocking;
            self.orders.is_blocked.store(blocking == Blocking::Yes, SeqCst);
            self.orders.may_block_unseen.store(blocking == Blocking::Unknown, Relaxed);
        }
        // After the store: a watch that found the flag unset is then found here.
        if blocking == Blocking::Yes {
            self.follow_watchlist();
        }
    }

    fn poll_replies(&mut self, context: &mut Context, scratch: &mut [u8]) -> Poll<Ending> {
        let mut moved = 0;
        loop {
            let cleared = self.to_client.poll_clear(self.client, context);
            // Once more after a stall, for the requests that were sent during it.
            if std::mem::replace(&mut self.is_client_stalled, cleared.is_pending())
                || cleared.is_pending()
            {
                self.pairing.client_stalled();
            }
            if ready!(cleared).is_err() {
                return Poll::Ready(Ending::ClientIsDone);
            }
            let sent = if let Some(rewriter) = self.rewriter.as_mut().filter(|it| it.has_input()) {
                let rewritten = ready!(rewriter.poll_output(context));
                self.to_client.send(&rewritten, self.client, context)
            } else {
                if self.orders.must_drain.load(Relaxed) && self.is_drained(context) {
                    return Poll::Ready(Ending::ClientMayStillSend);
                }
                if moved >= BUFFER {
                    return make_way(context);
                }
                let bytes = ready!(poll_read(&mut self.server, context, scratch));
                if bytes.is_empty() {
                    let is_done = self.requests == Requests::Closed;
                    return Poll::Ready(if is_done {
                        Ending::ClientIsDone
                    } else {
                        Ending::ClientMayStillSend
                    });
                }
                moved += bytes.len();
                self.pass_on(bytes, context)
            };
            if sent.is_err() {
                return Poll::Ready(Ending::ClientIsDone);
            }
        }
    }

    fn pass_on(&mut self, bytes: &[u8], context: &mut Context) -> std::io::Result<()> {
        let now = Instant::now();
        match &mut self.rewriter {
            Some(rewriter) => rewriter.feed(bytes),
            None => self.to_client.send(bytes, self.client, context)?,
        }
        self.pairing.received(bytes, |sent| self.sensor.record_client(now - sent));
        let has_mistaken_db = self.pairing.take_mistaken_db();
        if has_mistaken_db && let Some(observer) = &self.observer {
            observer.report_unseen(UnseenReason::RefusedSelect);
        }
        Ok(())
    }

    fn is_drained(&mut self, context: &mut Context) -> bool {
        match self.pairing.standing() {
            Standing::Settled => true,
            Standing::Asking | Standing::AwaitingReplies => false,
            Standing::Unknown => {
                let grace = self.grace.get_or_insert_with(|| Box::pin(sleep(UNCOUNTED_GRACE)));
                grace.as_mut().poll(context).is_ready()
            }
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
        if relay.orders.is_cut.load(Relaxed) {
            return Poll::Ready(Ending::ClientMayStillSend);
        }
        let ending = SCRATCH.with_borrow_mut(|scratch| {
            let _requests_never_end_the_relay = relay.poll_requests(context, scratch);
            relay.poll_replies(context, scratch)
        });
        relay.publish_blocking();
        let oldest = relay.pairing.oldest_in_flight();
        if oldest != relay.watched {
            relay.sensor.oldest_changed(std::mem::replace(&mut relay.watched, oldest), oldest);
        }
        if relay.pairing.standing() == Standing::Unknown
            && relay.orders.is_measured.swap(false, Relaxed)
        {
            relay.watchlist.unmeasured_connections.fetch_add(1, Relaxed);
        }
        ending
    }
}

impl Drop for Relay<'_> {
    fn drop(&mut self) {
        self.sensor.oldest_changed(self.watched, None);
        if !self.orders.is_measured.load(Relaxed) {
            self.watchlist.unmeasured_connections.fetch_sub(1, Relaxed);
        }
    }
}
