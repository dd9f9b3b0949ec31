//! One direction of a connection. It holds bytes only while the receiver is not taking them, and
//! reads no more until then.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::socket::Stream;

/// An error ends a stream as a close does. Gives no bytes at the end.
pub(super) fn poll_read<'a>(
    from: &mut Stream,
    context: &mut Context,
    buffer: &'a mut [u8],
) -> Poll<&'a [u8]> {
    let mut filled = ReadBuf::new(buffer);
    let length = ready!(Pin::new(from).poll_read(context, &mut filled))
        .map_or(0, |()| filled.filled().len());
    Poll::Ready(&buffer[..length])
}

#[derive(Debug, Default)]
pub(super) struct Pipe {
    backlog: Bytes,
    /// TLS keeps bytes of its own.
    is_unflushed: bool,
}

impl From<Vec<u8>> for Pipe {
    fn from(backlog: Vec<u8>) -> Self {
        Self { backlog: backlog.into(), is_unflushed: true }
    }
}

impl Pipe {
    pub(super) fn take_backlog(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.backlog).into()
    }

    /// Writes what the receiver takes now, and keeps the rest. The pipe must be clear.
    pub(super) fn send(
        &mut self,
        mut bytes: &[u8],
        to: &mut Stream,
        context: &mut Context,
    ) -> io::Result<()> {
        self.is_unflushed = true;
        if poll_write_all(&mut bytes, to, context)?.is_pending() {
            self.backlog = Bytes::copy_from_slice(bytes);
        }
        Ok(())
    }

    /// Ready once everything that was sent has been taken.
    pub(super) fn poll_clear(
        &mut self,
        to: &mut Stream,
        context: &mut Context,
    ) -> Poll<io::Result<()>> {
        if self.is_unflushed {
            ready!(poll_write_all(&mut self.backlog, to, context))?;
            self.backlog = Bytes::new();
            ready!(Pin::new(to).poll_flush(context))?;
            self.is_unflushed = false;
        }
        Poll::Ready(Ok(()))
    }
}

fn poll_write_all(
    bytes: &mut impl Buf,
    to: &mut Stream,
    context: &mut Context,
) -> Poll<io::Result<()>> {
    while bytes.has_remaining() {
        match ready!(Pin::new(&mut *to).poll_write(context, bytes.chunk()))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            written => bytes.advance(written),
        }
    }
    Poll::Ready(Ok(()))
}
