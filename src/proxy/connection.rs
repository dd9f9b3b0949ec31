//! One client's life: its handshake, its connection to the server, and its close.

use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::BytesMut;
use redis_protocol::resp2::{encode::extend_encode, types::BytesFrame};
use socket2::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::addresses::Directory;
use super::clients::{Client, Clients, Seat};
use super::door::Way;
use super::relay::{Ending, Relay};
use super::rewrite::Rewriter;
use super::socket::{Stream, endpoint_of, tune};
use super::workers::Workers;
use crate::keys::printable;
use crate::upstream::{Dials, Endpoint};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Closing with requests unread would reset the connection, and could cost the client its last replies.
const LINGER_QUIET: Duration = Duration::from_millis(250);
const LINGER_AT_MOST: Duration = Duration::from_secs(5);

/// What all sessions share.
pub(super) struct Shared {
    pub workers: Workers,
    pub clients: Arc<Clients>,
    pub directory: Arc<Directory>,
    pub watchlist: Arc<crate::usage::Watchlist>,
    pub dials: Arc<Dials>,
    pub acceptor: Option<TlsAcceptor>,
    pub connector: Option<TlsConnector>,
    /// Each door holds a clone for as long as it accepts.
    pub doors: Arc<()>,
}

pub(super) async fn run(
    socket: Socket,
    peer: Endpoint,
    way: Way,
    mut seat: Seat,
    shared: Arc<Shared>,
) {
    let reached_at = socket
        .local_addr()
        .ok()
        .and_then(|address| address.as_socket())
        .map(|address| address.ip());
    // Handshakes are boxed, so that their large futures are not part of every idle connection.
    let Ok(Ok(mut stream)) =
        Box::pin(timeout(HANDSHAKE_TIMEOUT, greet(socket, &peer, &shared))).await
    else {
        return;
    };
    let route = match way {
        Ok(route) => route,
        Err(why) => return Box::pin(turn_away(stream, &why, &shared)).await,
    };
    let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    let client = seat.take(peer, route.server.clone(), waker);
    let connected = Box::pin(timeout(CONNECT_TIMEOUT, connect(&client, &shared))).await;
    let server = match connected.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
        Ok(server) => server,
        Err(error) => {
            return Box::pin(turn_away(
                stream,
                &format!("cannot reach the server: {error}"),
                &shared,
            ))
            .await;
        }
    };
    let rewriter = |host: IpAddr| {
        Box::new(Rewriter::new(shared.directory.clone(), host, route.server.clone()))
    };
    let rewriter = reached_at.filter(|_| route.is_cluster).map(rewriter);
    if Relay::new(&mut stream, server, &client, &route.sensor, rewriter, &shared.watchlist).await
        == Ending::ClientMayStillSend
    {
        Box::pin(linger(stream)).await;
    }
}

async fn greet(socket: Socket, peer: &Endpoint, shared: &Shared) -> io::Result<Stream> {
    if matches!(peer, Endpoint::Unix(_)) {
        return Ok(Box::new(UnixStream::from_std(socket.into())?));
    }
    let stream = TcpStream::from_std(socket.into())?;
    tune(&stream)?;
    Ok(match &shared.acceptor {
        Some(acceptor) => Box::new(acceptor.accept(stream).await?),
        None => Box::new(stream),
    })
}

async fn connect(client: &Client, shared: &Shared) -> io::Result<Stream> {
    let _dial = shared.dials.begin(&client.server);
    let (host, port) = match &client.server {
        Endpoint::Unix(path) => return Ok(Box::new(UnixStream::connect(path).await?)),
        Endpoint::Tcp { host, port } => (host, *port),
    };
    let stream = TcpStream::connect((&host[..], port)).await?;
    tune(&stream)?;
    let local = stream.local_addr()?;
    client.seen_as.get_or_init(|| endpoint_of(&local.into()));
    Ok(match &shared.connector {
        Some(connector) => {
            let name = host.clone().try_into().map_err(io::Error::other)?;
            Box::new(connector.connect(name, stream).await?)
        }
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
