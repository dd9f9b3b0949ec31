//! A socket that knows when its replies reached this machine.
//!
//! On a busy core, a thread runs long after its reply has come. The kernel's own timestamp keeps
//! that wait from being taken for the server's. A Unix socket has none, and gives the time of the read.

use std::io::{self, IoSliceMut, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};
use parking_lot::Mutex;
use socket2::Socket;

use crate::control::Timing;

#[derive(Debug, Clone)]
pub(super) struct TimedSocket {
    pub socket: Arc<Socket>,
    /// From the first write since `reset` to the latest read.
    timing: Arc<Mutex<Option<Timing>>>,
    control_buffer: Vec<u8>,
}

impl TimedSocket {
    pub(super) fn new(socket: Socket) -> io::Result<Self> {
        setsockopt(&socket, sockopt::ReceiveTimestamp, &true)?;
        Ok(Self {
            socket: Arc::new(socket),
            timing: Arc::default(),
            control_buffer: nix::cmsg_space!(TimeVal),
        })
    }

    pub(super) fn reset(&self) {
        *self.timing.lock() = None;
    }

    pub(super) fn timing(&self) -> Option<Timing> {
        *self.timing.lock()
    }

    /// Gives how many bytes were read, and when the last of them came.
    fn receive(&mut self, buffer: &mut [u8]) -> nix::Result<(usize, Option<SystemTime>)> {
        let mut buffers = [IoSliceMut::new(buffer)];
        let control = Some(&mut self.control_buffer[..]);
        let message =
            recvmsg::<()>(self.socket.as_raw_fd(), &mut buffers, control, MsgFlags::empty())?;
        let stamp = message.cmsgs()?.find_map(|control| match control {
            ControlMessageOwned::ScmTimestamp(stamp) => {
                u64::try_from(stamp.num_microseconds()).ok()
            }
            _ => None,
        });
        Ok((
            message.bytes,
            stamp.map(|stamp| SystemTime::UNIX_EPOCH + Duration::from_micros(stamp)),
        ))
    }
}

impl Read for TimedSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (length, stamp) = loop {
            // A read with a timeout is not restarted after a signal.
            match self.receive(buffer) {
                Err(Errno::EINTR) => {}
                outcome => break outcome?,
            }
        };
        let waited = stamp.and_then(|stamp| stamp.elapsed().ok()).unwrap_or_default();
        let now = Instant::now();
        if let Some(timing) = &mut *self.timing.lock() {
            // The stamp is by the wall clock, which may have been set meanwhile.
            timing.answered = if waited <= now - timing.sent { now - waited } else { now };
        }
        Ok(length)
    }
}

impl Write for TimedSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let now = Instant::now();
        self.timing.lock().get_or_insert(Timing { sent: now, answered: now });
        (&*self.socket).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_reply_that_is_read_late_keeps_the_time_at_which_it_came() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut near = TimedSocket::new(near.into()).unwrap();
        let mut far = listener.accept().unwrap().0;
        // The kernel begins to stamp packets a moment after it is first asked to.
        let is_stamped = (0..100).any(|_| {
            near.reset();
            near.write_all(b"?").unwrap();
            far.write_all(b"!").unwrap();
            let came = Instant::now();
            std::thread::sleep(Duration::from_millis(20));
            near.read_exact(&mut [0]).unwrap();
            near.timing().unwrap().answered < came + Duration::from_millis(10)
        });
        assert!(is_stamped);
    }
}
