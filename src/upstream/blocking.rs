//! A `Connection` over a socket. Each call blocks its thread, so its future is never pending.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures_lite::future::block_on;
use redis::{FromRedisValue, Value};
use rustls::{ClientConnection, StreamOwned};
use socket2::{Domain, SockAddr, Socket, Type};

use super::reply_reader::{ReplyReader, Unreadable};
use super::timed_socket::TimedSocket;
use super::tls::Handshake;
use super::{Connection, Endpoint, Fault, Info, Reply, Seat};
use crate::control::Timing;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Just past the 5 s after which a server that is stuck in a script answers BUSY.
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(6);

/// The most that a server writes to one client at a time.
const READ_BUFFER: usize = 64 << 10;

pub struct BlockingConnection {
    timed: TimedSocket,
    stream: BufReader<Box<dyn Stream>>,
    reader: ReplyReader,
    pub(super) is_logged_in: bool,
    /// Counts it among the connections of jobs.
    pub(super) seat: Option<Seat>,
}

/// Ends a connection from another thread, and so any wait for a reply on it.
pub struct Closer(Weak<Socket>);

trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

impl BlockingConnection {
    /// `socket` comes from `connect`.
    pub(super) fn over(socket: Socket, tls: Option<Handshake>) -> io::Result<Self> {
        let timed = TimedSocket::new(socket)?;
        let plain = timed.clone();
        let stream: Box<dyn Stream> = match tls {
            Some((config, name)) => {
                let session = ClientConnection::new(config, name).map_err(io::Error::other)?;
                Box::new(StreamOwned::new(session, plain))
            }
            None => Box::new(plain),
        };
        Ok(Self {
            timed,
            stream: BufReader::with_capacity(READ_BUFFER, stream),
            reader: ReplyReader::default(),
            is_logged_in: false,
            seat: None,
        })
    }

    /// How long each read or write may take.
    pub fn set_patience(&self, patience: Duration) -> Result<(), Fault> {
        let set = self.timed.socket.set_read_timeout(Some(patience));
        set.and(self.timed.socket.set_write_timeout(Some(patience)))
            .map_err(|error| Fault::from(&error))
    }

    pub fn local_address(&self) -> io::Result<SockAddr> {
        self.timed.socket.local_addr()
    }

    /// Whether the name in `endpoint` now leads elsewhere. A failed lookup says nothing.
    pub(super) fn is_no_longer_at(&self, endpoint: &Endpoint) -> bool {
        let Endpoint::Tcp { host, port } = endpoint else { return false };
        let peer = self.timed.socket.peer_addr().ok().and_then(|peer| peer.as_socket());
        let found = (&host[..], *port).to_socket_addrs();
        found.is_ok_and(|mut addresses| addresses.all(|address| Some(address) != peer))
    }

    pub fn closer(&self) -> Closer {
        Closer(Arc::downgrade(&self.timed.socket))
    }

    pub fn call<T: FromRedisValue>(&mut self, words: &[&str]) -> Result<T, Fault> {
        block_on(<dyn Connection>::call(self, words))
    }

    pub fn call_if_allowed<T: FromRedisValue>(
        &mut self,
        words: &[&str],
    ) -> Result<Option<T>, Fault> {
        block_on(<dyn Connection>::call_if_allowed(self, words))
    }

    pub fn info(&mut self, sections: &[&str]) -> Result<Info, Fault> {
        block_on(<dyn Connection>::info(self, sections))
    }

    fn read_reply(&mut self) -> Result<Reply, Fault> {
        match self.reader.read(&mut self.stream) {
            Ok(Value::ServerError(error)) => match Fault::from(&error) {
                // A new connection logs in with a new token.
                Fault::NeedsPassword if self.is_logged_in => {
                    Err(Fault::Lost("the login has expired".into()))
                }
                fault => Ok(Err(fault)),
            },
            Ok(value) => Ok(Ok(value)),
            Err(Unreadable::Closed) => Err(Fault::Lost("the server closed the connection".into())),
            Err(Unreadable::NotResp) => Err(Fault::Lost("its reply is not RESP".into())),
            Err(Unreadable::Failed(error)) => Err(Fault::from(&error)),
        }
    }
}

#[async_trait]
impl Connection for BlockingConnection {
    async fn send(&mut self, packed: &[u8]) -> Result<(), Fault> {
        self.timed.reset();
        let stream = self.stream.get_mut();
        let sent = stream.write_all(packed).and_then(|()| stream.flush());
        sent.map_err(|error| Fault::from(&error))
    }

    async fn receive(&mut self, commands: usize) -> Result<Vec<Reply>, Fault> {
        let mut replies = Vec::with_capacity(commands);
        for _ in 0..commands {
            replies.push(self.read_reply()?);
        }
        Ok(replies)
    }

    async fn peek_lines(&mut self, lines: usize) -> Result<bool, Fault> {
        let arrived = self.stream.fill_buf().map_err(|error| Fault::from(&error))?;
        Ok(arrived.iter().filter(|byte| **byte == b'\n').take(lines).count() == lines)
    }

    fn timing(&self) -> Option<Timing> {
        self.timed.timing()
    }
}

impl Closer {
    pub fn is_open(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn close(&self) {
        if let Some(socket) = self.0.upgrade() {
            socket.shutdown(Shutdown::Both).ok();
        }
    }
}

pub(super) fn connect(endpoint: &Endpoint, patience: Duration) -> io::Result<Socket> {
    let patience = patience.min(CONNECT_TIMEOUT);
    match endpoint {
        Endpoint::Unix(path) => {
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            socket.connect_timeout(&SockAddr::unix(path)?, patience)?;
            Ok(socket)
        }
        Endpoint::Tcp { host, port } => {
            let mut failure = io::Error::other("the host has no address");
            for address in (&host[..], *port).to_socket_addrs()? {
                match TcpStream::connect_timeout(&address, patience) {
                    Ok(stream) => return stream.set_nodelay(true).map(|()| stream.into()),
                    Err(error) => failure = error,
                }
            }
            Err(failure)
        }
    }
}
