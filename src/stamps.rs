//! The kernel's timestamps on received packets. On a busy core a thread runs long after its bytes
//! have come, and only these tell when that was. A Unix socket has none.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant, SystemTime};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use nix::sys::time::TimeValLike;

/// When bytes reached this machine.
#[derive(Debug, Clone, Copy)]
pub struct Stamp(SystemTime);

/// Room for one control message with a timestamp, aligned as its header must be.
#[repr(align(8))]
struct ControlBuffer([u8; 64]);

pub fn enable(socket: &impl AsFd) -> io::Result<()> {
    Ok(setsockopt(socket, sockopt::ReceiveTimestamp, &true)?)
}

/// Gives how many bytes were read, and when the last of them came.
pub fn read(socket: &impl AsFd, buffer: &mut [u8]) -> io::Result<(usize, Option<Stamp>)> {
    let (mut buffers, mut control) = ([IoSliceMut::new(buffer)], ControlBuffer([0; _]));
    let socket = socket.as_fd().as_raw_fd();
    let message = recvmsg::<()>(socket, &mut buffers, Some(&mut control.0), MsgFlags::empty())?;
    let micros = message.cmsgs().into_iter().flatten().find_map(|control| match control {
        ControlMessageOwned::ScmTimestamp(time) => u64::try_from(time.num_microseconds()).ok(),
        _ => None,
    });
    let stamp = micros.map(|micros| Stamp(SystemTime::UNIX_EPOCH + Duration::from_micros(micros)));
    Ok((message.bytes, stamp))
}

impl Stamp {
    /// On the monotonic clock. `None` if that is before `earliest`, as when the wall clock was set.
    pub fn instant(self, earliest: Instant, now: Instant) -> Option<Instant> {
        now.checked_sub(self.0.elapsed().ok()?).filter(|came| *came >= earliest)
    }
}
