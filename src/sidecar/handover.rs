//! Passes a running sidecar's listening sockets and lock to its successor.
//!
//! Both accept on the same sockets for a moment, so no connection is refused or reset. Each message
//! is a label in `LABEL` bytes with one descriptor; an empty label ends them. The successor sends
//! one byte when it serves. If it fails before that, the old sidecar goes on as if nothing happened.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::proxy::Listeners;

const SOCKET: &str = "handover";
const LOCK: &str = "lock";
const LABEL: usize = 512;
const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Predecessor(UnixStream);

impl Predecessor {
    pub(super) fn ask(state_dir: &Path) -> io::Result<(Self, File, Listeners)> {
        let stream = UnixStream::connect(state_dir.join(SOCKET))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        let mut received = std::iter::from_fn(|| receive(&stream).transpose())
            .collect::<io::Result<BTreeMap<_, _>>>()?;
        let lock = received.remove(LOCK).ok_or_else(|| io::Error::other("it is stopping"))?;
        Ok((Self(stream), lock.into(), Listeners::inheriting(received)))
    }

    pub(super) fn dismiss(mut self) {
        self.0.write_all(&[1]).ok();
    }
}

pub(super) fn listen(state_dir: &Path) -> io::Result<UnixListener> {
    // Nobody else may connect, not even for an instant, whatever the directory's mode.
    let draft = tempfile::Builder::new()
        .prefix("")
        .rand_bytes(4)
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in(state_dir)?;
    let path = draft.path().join("s");
    let listener = UnixListener::bind(&path)?;
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600))?;
    std::fs::rename(path, state_dir.join(SOCKET))?;
    Ok(listener)
}

/// Returns when a successor serves.
pub(super) fn await_successor(listener: &UnixListener, lock: &File, listeners: &Listeners) {
    let offer = || {
        let (mut stream, _) = listener.accept()?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        for (label, socket) in
            listeners.share()?.into_iter().chain([(LOCK.into(), lock.try_clone()?.into())])
        {
            send(&stream, &label, &socket)?;
        }
        stream.write_all(&[0; LABEL])?;
        stream.read_exact(&mut [0])
    };
    while let Err(error) = offer() {
        tracing::warn!("a takeover did not complete, so this sidecar goes on: {error}");
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn send(stream: &UnixStream, label: &str, descriptor: &OwnedFd) -> io::Result<()> {
    let mut padded = label.as_bytes().to_vec();
    padded.resize(LABEL, 0);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, descriptors) = (SendAncillaryBuffer::new(&mut space), [descriptor.as_fd()]);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(stream, &[IoSlice::new(&padded)], &mut control, SendFlags::empty())?;
    Ok(())
}

fn receive(stream: &UnixStream) -> io::Result<Option<(String, OwnedFd)>> {
    let mut label = [0; LABEL];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(
        stream,
        &mut [IoSliceMut::new(&mut label)],
        &mut control,
        RecvFlags::WAITALL,
    )?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok(descriptor.map(|descriptor| {
        (String::from_utf8_lossy(&label).trim_end_matches('\0').into(), descriptor)
    }))
}
