//! One client's life: its handshake, its connection to the server, and its close or its passage
//! to another process.

use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Once};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use redis_protocol::resp2::{encode::extend_encode, types::BytesFrame};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::addresses::{Directory, Translator};
use super::blocking::LearnedCommands;
use super::clients::{Client, Clients, Seat};
use super::door::Way;
use super::relay::{Ending, Relay, Snapshot, Surroundings};
use super::session::Session;
use super::socket::{Stream, attach, attach_client, endpoint_of, tune};
use super::stamped::StampedStream;
use super::workers::Workers;
use crate::control::Sensor;
use crate::keys::printable;
use crate::upstream::{Deployment, Endpoint, Fault};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Closing with requests unread would reset the connection, and could cost the client its last replies.
const LINGER_QUIET: Duration = Duration::from_millis(250);
const LINGER_AT_MOST: Duration = Duration::from_secs(5);

/// What all connections share.
pub(super) struct Shared {
    pub workers: Workers,
    pub clients: Arc<Clients>,
    pub directory: Arc<Directory>,
    pub watchlist: Arc<crate::usage::Watchlist>,
    pub commands: LearnedCommands,
    pub deployment: Arc<Deployment>,
    pub acceptor: Option<TlsAcceptor>,
    /// Whatever may still bring clients holds a clone: each door, and an adoption.
    pub doors: Arc<()>,
}

/// A connection as another process gets it, beside its two sockets.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Passport {
    pub peer: Endpoint,
    pub server: Endpoint,
    pub seen_as: Option<Endpoint>,
    pub reached_at: Option<IpAddr>,
    pub age: Duration,
    pub snapshot: Snapshot,
}

struct Established {
    to_client: Stream,
    to_server: Stream,
    client: Arc<Client>,
    seat: Seat,
    sensor: Arc<Sensor>,
    /// The proxy's own address, as the client has dialled it.
    reached_at: Option<IpAddr>,
    snapshot: Snapshot,
}

/// Serves a client that a door has accepted.
pub(super) async fn run(socket: Socket, peer: Endpoint, way: Way, seat: Seat, shared: Arc<Shared>) {
    // Boxed, so that the large futures of handshakes are not part of every idle connection.
    if let Some(established) = Box::pin(establish(socket, peer, way, seat, &shared)).await {
        relay(established, &shared).await;
    }
}

/// Serves a client that another process has detached.
pub(super) async fn adopt(
    sockets: [OwnedFd; 2],
    passport: Passport,
    sensor: Arc<Sensor>,
    mut seat: Seat,
    shared: Arc<Shared>,
) {
    let Passport { peer, server, seen_as, reached_at, age, snapshot } = passport;
    let [to_client, to_server] = sockets;
    let (Ok(to_client), Ok(to_server)) =
        (attach_client(to_client.into()), attach(to_server.into()))
    else {
        return tracing::warn!("the connection of {peer} could not be taken over");
    };
    let since = Instant::now().checked_sub(age).unwrap_or_else(Instant::now);
    let client = seat.take(peer, server, since, own_waker().await);
    if let Some(seen_as) = seen_as {
        client.seen_as.get_or_init(|| seen_as);
    }
    let established =
        Established { to_client, to_server, client, seat, sensor, reached_at, snapshot };
    relay(established.into(), &shared).await;
}

async fn own_waker() -> Waker {
    poll_fn(|context| Poll::Ready(context.waker().clone())).await
}

async fn establish(
    socket: Socket,
    peer: Endpoint,
    way: Way,
    mut seat: Seat,
    shared: &Shared,
) -> Option<Box<Established>> {
    let reached_at = socket.local_addr().ok()?.as_socket().map(|address| address.ip());
    let to_client = timeout(HANDSHAKE_TIMEOUT, greet(socket, &peer, shared)).await.ok()?.ok()?;
    let route = match way {
        Ok(route) => route,
        Err(why) => {
            turn_away(to_client, &why, shared).await;
            return None;
        }
    };
    let client = seat.take(peer, route.server, Instant::now(), own_waker().await);
    let connected = timeout(CONNECT_TIMEOUT, connect(&client, shared)).await;
    let connected = connected.map(|outcome| outcome.map_err(|error| Fault::from(&error)));
    let to_server = match connected.unwrap_or(Err(Fault::Silent)) {
        Ok(stream) => stream,
        Err(fault) => {
            turn_away(to_client, &format!("cannot reach the server: {fault}"), shared).await;
            return None;
        }
    };
    let snapshot = Snapshot { session: Session::new(route.is_cluster), ..Snapshot::default() };
    let sensor = route.sensor;
    Some(Established { to_client, to_server, client, seat, sensor, reached_at, snapshot }.into())
}

async fn relay(mut it: Box<Established>, shared: &Shared) {
    let translator = it.reached_at.filter(|_| it.snapshot.session.is_cluster()).map(|host| {
        Box::new(Translator::new(shared.directory.clone(), host, it.client.server.clone()))
    });
    let around = Surroundings {
        orders: &it.client,
        sensor: &it.sensor,
        watchlist: &shared.watchlist,
        commands: &shared.commands,
        translator: translator.as_deref(),
    };
    let snapshot = std::mem::take(&mut it.snapshot);
    let mut relay = Relay::new(&mut it.to_client, &mut it.to_server, snapshot, around);
    let ending = (&mut relay).await;
    it.snapshot = relay.into_snapshot();
    match ending {
        Ending::ClientIsDone => {}
        Ending::ClientMayStillSend => {
            // At once, since a request that is blocked there could still take an item.
            drop(it.to_server);
            Box::pin(linger(it.to_client)).await;
        }
        Ending::Detached => {
            if let Err(error) = detach(*it) {
                tracing::warn!("a connection could not be passed on: {error}");
            }
        }
    }
}

fn detach(it: Established) -> anyhow::Result<()> {
    let passport = Passport {
        peer: it.client.peer.clone(),
        server: it.client.server.clone(),
        seen_as: it.client.seen_as.get().cloned(),
        reached_at: it.reached_at,
        age: it.client.since.elapsed(),
        snapshot: it.snapshot,
    };
    let sockets = [it.to_client.detach()?, it.to_server.detach()?];
    it.seat.pass_on(sockets, postcard::to_vec(&passport)?);
    Ok(())
}

async fn greet(socket: Socket, peer: &Endpoint, shared: &Shared) -> io::Result<Stream> {
    if matches!(peer, Endpoint::Unix(_)) {
        return attach(socket);
    }
    let stream = TcpStream::from_std(socket.into())?;
    tune(&stream)?;
    let stream = StampedStream::new(stream)?;
    Ok(match &shared.acceptor {
        Some(acceptor) => {
            Box::new(acceptor.accept(stream).await.inspect_err(|it| explain_refusal(peer, it))?)
        }
        None => Box::new(stream),
    })
}

/// Only once, since anyone can cause it.
fn explain_refusal(peer: &Endpoint, error: &io::Error) {
    static FIRST: Once = Once::new();
    if let Some(rustls::Error::InvalidCertificate(why)) =
        error.get_ref().and_then(|it| it.downcast_ref())
    {
        FIRST.call_once(|| {
            tracing::warn!(
                "the certificate of the client {peer} is refused ({why}): it must be of X.509 version \
                 3, and from --listen-ca. Further refusals are not logged"
            );
        });
    }
}

async fn connect(client: &Client, shared: &Shared) -> io::Result<Stream> {
    let dialer = shared.deployment.dialer();
    let _dial = dialer.dials.begin(&client.server);
    let stream = match dialer.address_of(&client.server) {
        Endpoint::Unix(path) => return Ok(Box::new(UnixStream::connect(path).await?)),
        Endpoint::Tcp { host, port } => TcpStream::connect((&host[..], port)).await?,
    };
    tune(&stream)?;
    let local = stream.local_addr()?;
    client.seen_as.get_or_init(|| endpoint_of(&local.into()));
    Ok(match dialer.tls_for(&client.server)? {
        Some((config, name)) => Box::new(TlsConnector::from(config).connect(name, stream).await?),
        None => Box::new(stream),
    })
}

async fn turn_away(mut stream: Stream, why: &str, shared: &Shared) {
    shared.clients.turned_away.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    let (error, mut bytes) = (format!("ERR slacktide: {}", printable(why)), BytesMut::new());
    if extend_encode(&mut bytes, &BytesFrame::Error(error.into()), false).is_ok()
        && stream.write_all(&bytes).await.is_ok()
    {
        linger(stream).await;
    }
}

async fn linger(mut stream: Stream) {
    let discard = async {
        stream.shutdown().await.ok();
        while let Ok(Ok(1..)) = timeout(LINGER_QUIET, stream.read(&mut [0; 4096])).await {}
    };
    timeout(LINGER_AT_MOST, discard).await.ok();
}
