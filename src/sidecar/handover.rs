//! Passes a running sidecar's lock, listeners and clients to its successor.
//!
//! 1. The old sidecar sends each listener and its lock, as a label in `LABEL` bytes with one
//!    descriptor. An empty label ends them. Both then accept for a moment, so nobody is refused.
//!    One more descriptor is a pipe that holds a `Briefing`.
//! 2. The successor sends one byte when it serves. If it fails before that, the old sidecar goes on.
//! 3. If that byte is `WITH_TERMS`, a line follows. Where the old sidecar's own terms are the same,
//!    it sends each client as a length with two descriptors, and then that many bytes of state.
//! 4. It closes the stream, and drains the clients that it still has.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use tracing::{info, warn};

use super::briefing::Briefing;
use crate::proxy::{Adoption, Detached, Listeners, Proxy, SNAPSHOT_FORMAT};
use crate::upstream::{Address, Deployment};

const SOCKET: &str = "handover";
const LOCK: &str = "lock";
const BRIEFING: &str = "briefing";
const LABEL: usize = 512;
const WITH_TERMS: u8 = 2;
const TIMEOUT: Duration = Duration::from_secs(60);
/// Detached clients wait for as long as a successor takes none.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(5);

/// What two sidecars must agree on for clients to pass. A client must not stay on a server, or keep
/// a way in, that the new settings no longer give. `None` if no client can pass.
pub(super) fn terms(proxy: &Proxy, upstream: &Address) -> Option<String> {
    let terms = (SNAPSHOT_FORMAT, proxy.address(), &upstream.endpoints, &upstream.service);
    serde_json::to_string(&terms).ok().filter(|_| proxy.can_detach())
}

pub(super) struct Predecessor {
    stream: UnixStream,
    pub briefing: Briefing,
}

impl Predecessor {
    pub(super) fn ask(state_dir: &Path) -> io::Result<(Self, File, Listeners)> {
        let stream = UnixStream::connect(state_dir.join(SOCKET))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        let mut received = BTreeMap::new();
        let mut label = [0; LABEL];
        while let Some(descriptor) = receive(&stream, &mut label)?.and_then(|mut all| all.pop()) {
            let label = String::from_utf8_lossy(&label).trim_end_matches('\0').to_owned();
            received.insert(label, descriptor);
        }
        let lock = received.remove(LOCK).ok_or_else(|| io::Error::other("it is stopping"))?;
        let read = |pipe| serde_json::from_reader(BufReader::new(File::from(pipe))).ok();
        let briefing = received.remove(BRIEFING).and_then(read).unwrap_or_default();
        Ok((Self { stream, briefing }, lock.into(), Listeners::inheriting(received)))
    }

    /// Returns once the old sidecar has passed all the clients that it will.
    pub(super) fn dismiss(mut self, terms: Option<&str>, adoption: &Adoption) {
        let line = terms.unwrap_or_default();
        self.stream.write_all(&[&[WITH_TERMS], line.as_bytes(), b"\n"].concat()).ok();
        let mut adopted = 0;
        while let Ok(Some((sockets, state))) = self.receive_client() {
            let sockets = sockets.try_into().map_err(|_| anyhow::anyhow!("no descriptor is free"));
            match sockets.and_then(|sockets| adoption.adopt(sockets, &state)) {
                Ok(()) => adopted += 1,
                Err(error) => warn!("a connection could not be taken over: {error}"),
            }
        }
        info!(connections = adopted, "took over {adopted} client connections");
    }

    fn receive_client(&mut self) -> io::Result<Option<(Vec<OwnedFd>, Vec<u8>)>> {
        let mut length = [0; 4];
        let Some(sockets) = receive(&self.stream, &mut length)? else { return Ok(None) };
        let mut state = vec![0; u32::from_le_bytes(length) as usize];
        self.stream.read_exact(&mut state)?;
        Ok(Some((sockets, state)))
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

/// A sidecar that serves in this one's place.
#[derive(Debug)]
pub(super) struct Successor {
    stream: UnixStream,
    terms: String,
}

/// What a sidecar has to give.
pub(super) struct Estate {
    pub lock: Arc<File>,
    pub listeners: Arc<Listeners>,
    pub proxy: Arc<Proxy>,
    pub deployment: Arc<Deployment>,
}

impl Estate {
    fn descriptors(&self) -> io::Result<Vec<(String, OwnedFd)>> {
        let (briefing, mut writer) = io::pipe()?;
        writer.write_all(&serde_json::to_vec(&Briefing::of(&self.proxy, &self.deployment))?)?;
        let mut labelled = self.listeners.share()?;
        labelled.push((BRIEFING.into(), briefing.into()));
        labelled.push((LOCK.into(), self.lock.try_clone()?.into()));
        Ok(labelled)
    }
}

impl Successor {
    pub(super) fn wait_for(listener: &UnixListener, estate: &Estate) -> Self {
        loop {
            match listener.accept().and_then(|(stream, _)| Self::greet(stream, estate)) {
                Ok(successor) => return successor,
                Err(error) => {
                    warn!("a takeover did not complete, so this sidecar goes on: {error}")
                }
            }
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    fn greet(mut stream: UnixStream, estate: &Estate) -> io::Result<Self> {
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(SEND_TIMEOUT))?;
        for (label, socket) in estate.descriptors()? {
            let mut padded = label.into_bytes();
            padded.resize(LABEL, 0);
            send(&stream, &padded, &[socket])?;
        }
        stream.write_all(&[0; LABEL])?;
        let mut reader = BufReader::new(&stream);
        let mut first = [0];
        reader.read_exact(&mut first)?;
        let mut terms = String::new();
        if first == [WITH_TERMS] {
            reader.read_line(&mut terms)?;
        }
        Ok(Self { terms: terms.trim_end().into(), stream })
    }

    pub(super) fn agrees_to(&self, terms: Option<&str>) -> bool {
        terms == Some(&self.terms)
    }

    /// Passes clients on until none is left, or until `is_late`. Any that the successor does not
    /// take are drained here.
    pub(super) fn pass_clients(mut self, proxy: &Proxy, is_late: impl Fn() -> bool) {
        let detached = proxy.detach_all();
        let mut has_failed = false;
        while !proxy.is_drained() && !is_late() {
            let Ok(client) = detached.recv_timeout(POLL) else { continue };
            if !has_failed && let Err(error) = self.pass(&client) {
                warn!("the successor takes no more clients, so the rest are drained: {error}");
                has_failed = true;
                self.stream.shutdown(std::net::Shutdown::Both).ok();
                proxy.drain();
            }
            if has_failed {
                proxy.begin_adoption().adopt(client.sockets, &client.state).ok();
            }
        }
    }

    fn pass(&mut self, client: &Detached) -> io::Result<()> {
        send(&self.stream, &(client.state.len() as u32).to_le_bytes(), &client.sockets)?;
        self.stream.write_all(&client.state)
    }
}

fn send(stream: &UnixStream, bytes: &[u8], descriptors: &[OwnedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let bytes = [IoSlice::new(bytes)];
    rustix::io::retry_on_intr(|| {
        rustix::net::sendmsg(stream, &bytes, &mut control, SendFlags::empty())
    })?;
    Ok(())
}

/// Fills `bytes`, and gives the descriptors that came with them. `None` at the end of the stream.
fn receive(stream: &UnixStream, bytes: &mut [u8]) -> io::Result<Option<Vec<OwnedFd>>> {
    // A child that inherited a client's socket would keep it open.
    #[cfg(target_os = "linux")]
    let flags = RecvFlags::WAITALL | RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    let flags = RecvFlags::WAITALL;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut buffers = [IoSliceMut::new(bytes)];
    let received = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(stream, &mut buffers, &mut control, flags)
    })?;
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    Ok((received.bytes > 0).then_some(descriptors))
}
