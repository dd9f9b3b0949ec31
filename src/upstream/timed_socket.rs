//! A socket that times its replies by when they reached this machine, so that a thread's wait for a
//! CPU is not taken for the server's latency.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use socket2::Socket;

use crate::control::Timing;
use crate::stamps;

#[derive(Debug, Clone)]
pub(super) struct TimedSocket {
    pub socket: Arc<Socket>,
    /// From the first write since `reset` to the latest read.
    timing: Arc<Mutex<Option<Timing>>>,
}

impl TimedSocket {
    pub(super) fn new(socket: Socket) -> io::Result<Self> {
        stamps::enable(&socket)?;
        Ok(Self { socket: Arc::new(socket), timing: Arc::default() })
    }

    pub(super) fn reset(&self) {
        *self.timing.lock() = None;
    }

    pub(super) fn timing(&self) -> Option<Timing> {
        *self.timing.lock()
    }
}

impl Read for TimedSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (length, stamp) = loop {
            // A read with a timeout is not restarted after a signal.
            match stamps::read(&*self.socket, buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => break outcome?,
            }
        };
        let now = Instant::now();
        if let Some(timing) = &mut *self.timing.lock() {
            timing.answered =
                stamp.and_then(|stamp| stamp.instant(timing.sent, now)).unwrap_or(now);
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
    use std::time::Duration;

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
