//! A client's TCP socket that knows when its latest bytes came, so that a request's wait for the
//! relay counts in its latency.

use std::io::{self, ErrorKind::WouldBlock};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use crate::stamps::{self, Stamp};

pub(super) struct StampedStream {
    pub stream: TcpStream,
    pub stamp: Option<Stamp>,
}

impl StampedStream {
    pub(super) fn new(stream: TcpStream) -> io::Result<Self> {
        stamps::enable(&stream)?;
        Ok(Self { stream, stamp: None })
    }
}

impl AsyncRead for StampedStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let Self { stream, stamp } = self.get_mut();
        loop {
            ready!(stream.poll_read_ready(context))?;
            let space = buffer.initialize_unfilled();
            let mut received = None;
            let outcome = stream.try_io(Interest::READABLE, || {
                let (length, came) = stamps::read(stream, space)?;
                received = Some(length);
                *stamp = came;
                // A short read has emptied the socket. Saying so saves the call that would find that.
                if (1..space.len()).contains(&length) { Err(WouldBlock.into()) } else { Ok(()) }
            });
            match (received, outcome) {
                (Some(length), _) => {
                    buffer.advance(length);
                    return Poll::Ready(Ok(()));
                }
                (None, Err(error)) if error.kind() != WouldBlock => return Poll::Ready(Err(error)),
                (None, _) => {}
            }
        }
    }
}

impl AsyncWrite for StampedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    /// TLS writes its records with this.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
