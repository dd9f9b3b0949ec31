//! TCP, Unix and TLS sockets behind one type, and the listeners that a sidecar owns.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{SockAddr, SockRef, Socket, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};

use super::stamped::StampedStream;
use crate::stamps::Stamp;
use crate::upstream::Endpoint;

/// The server's own default for noticing a dead peer.
const KEEPALIVE: Duration = Duration::from_secs(300);
const BACKLOG: i32 = 4096;

pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {
    /// The socket, for another process. A TLS session's keys cannot go with it.
    fn detach(self: Box<Self>) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// When the bytes that were last read came, where that is kept.
    fn stamp(&self) -> Option<Stamp> {
        None
    }
}

impl Duplex for StampedStream {
    fn detach(self: Box<Self>) -> io::Result<OwnedFd> {
        Ok(self.stream.into_std()?.into())
    }

    fn stamp(&self) -> Option<Stamp> {
        self.stamp
    }
}

impl Duplex for tokio::net::TcpStream {
    fn detach(self: Box<Self>) -> io::Result<OwnedFd> {
        Ok(self.into_std()?.into())
    }
}

impl Duplex for tokio::net::UnixStream {
    fn detach(self: Box<Self>) -> io::Result<OwnedFd> {
        Ok(self.into_std()?.into())
    }
}

impl Duplex for tokio_rustls::client::TlsStream<tokio::net::TcpStream> {}

impl Duplex for tokio_rustls::server::TlsStream<StampedStream> {
    fn stamp(&self) -> Option<Stamp> {
        self.get_ref().0.stamp
    }
}

/// Gives a connected socket to this thread's runtime.
pub(super) fn attach(socket: Socket) -> io::Result<Stream> {
    Ok(if socket.local_addr()?.is_unix() {
        Box::new(tokio::net::UnixStream::from_std(socket.into())?)
    } else {
        Box::new(tokio::net::TcpStream::from_std(socket.into())?)
    })
}

/// As `attach`, for a client's socket.
pub(super) fn attach_client(socket: Socket) -> io::Result<Stream> {
    if socket.local_addr()?.is_unix() {
        return attach(socket);
    }
    Ok(Box::new(StampedStream::new(tokio::net::TcpStream::from_std(socket.into())?)?))
}

pub(super) type Stream = Box<dyn Duplex>;

pub(super) fn tune(stream: &tokio::net::TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))
}

pub(super) fn endpoint_of(address: &SockAddr) -> Endpoint {
    match address.as_socket() {
        Some(address) => Endpoint::tcp(&address.ip().to_canonical().to_string(), address.port()),
        None => Endpoint::Unix(address.as_pathname().map(Path::to_owned).unwrap_or_default()),
    }
}

pub(super) enum Acceptor {
    Tcp(tokio::net::TcpListener),
    Unix(tokio::net::UnixListener),
}

impl Acceptor {
    pub(super) fn new(listener: Socket) -> io::Result<Self> {
        Ok(match listener.local_addr()?.as_socket() {
            Some(_) => Self::Tcp(tokio::net::TcpListener::from_std(listener.into())?),
            None => Self::Unix(tokio::net::UnixListener::from_std(listener.into())?),
        })
    }

    /// The socket belongs to no runtime, so that any thread can take it.
    pub(super) async fn accept(&self) -> io::Result<(Socket, Endpoint)> {
        Ok(match self {
            Self::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                (stream.into_std()?.into(), endpoint_of(&peer.into()))
            }
            Self::Unix(listener) => {
                let socket: Socket = listener.accept().await?.0.into_std()?.into();
                let path = endpoint_of(&socket.local_addr()?);
                (socket, path)
            }
        })
    }
}

/// Every listening socket, under a label, so that another sidecar can inherit it.
#[derive(Debug, Default)]
pub struct Listeners {
    open: Mutex<BTreeMap<String, Socket>>,
    inherited: Mutex<BTreeMap<String, OwnedFd>>,
}

impl Listeners {
    pub fn inheriting(sockets: BTreeMap<String, OwnedFd>) -> Self {
        Self { open: Mutex::default(), inherited: Mutex::new(sockets) }
    }

    /// Closes the inherited sockets that nothing has asked for.
    pub fn close_unclaimed(&self) {
        self.inherited.lock().clear();
    }

    pub fn share(&self) -> io::Result<Vec<(String, OwnedFd)>> {
        self.open
            .lock()
            .iter()
            .map(|(label, socket)| Ok((label.clone(), socket.try_clone()?.into())))
            .collect()
    }

    /// The socket under `label`, with its address. It is bound to `endpoint` if there is none yet.
    pub fn open(&self, label: &str, endpoint: &Endpoint) -> io::Result<(Socket, Endpoint)> {
        let mut sockets = self.open.lock();
        sockets.extend(
            self.inherited.lock().remove_entry(label).map(|(label, socket)| (label, socket.into())),
        );
        if !sockets.contains_key(label) {
            let socket: Socket = match endpoint {
                Endpoint::Tcp { host, port } => {
                    std::net::TcpListener::bind((&host[..], *port))?.into()
                }
                Endpoint::Unix(path) => bind_unix(path)?.into(),
            };
            socket.listen(BACKLOG)?;
            socket.set_nonblocking(true)?;
            sockets.insert(label.into(), socket);
        }
        Ok((sockets[label].try_clone()?, endpoint_of(&sockets[label].local_addr()?)))
    }

    pub fn retain(&self, is_kept: impl Fn(&str) -> bool) {
        self.open.lock().retain(|label, _| is_kept(label));
    }
}

/// Replaces a socket file that a killed process left behind.
fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    if is_socket
        && UnixStream::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        std::fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}
