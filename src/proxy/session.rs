//! Every decision about one client's bytes. It has no socket and no clock, and it can be carried
//! into another process between any two bytes.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::addresses::Translator;
use super::rewrite::Rewriter;
use crate::resp::{BlockingCommands, Pairing, Requests, Standing};

/// In a drain, how long a connection whose replies cannot be counted gets for its last ones.
const UNCOUNTED_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Session {
    pairing: Pairing,
    /// In front of a cluster.
    rewriter: Option<Box<Rewriter>>,
    client_side: ClientSide,
    is_client_stalled: bool,
    /// A session that drains is never detached.
    #[serde(skip)]
    draining_since: Option<Instant>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum ClientSide {
    #[default]
    Open,
    /// The client has closed it, and the server has yet to be told.
    Closing,
    Closed,
    /// The server takes no more, but its last replies may still be on their way.
    Refused,
}

/// What to do next about the client's requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum RequestStep {
    Forward,
    /// Read on, only to notice when the client leaves. Its blocked request would otherwise take an
    /// item that nobody receives.
    Discard,
    CloseTowardsServer,
    Nothing,
}

/// What to do next about the server's replies, once the client has taken all earlier ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ReplyStep {
    Read,
    /// Read, and ask again at that time.
    ReadUntil(Instant),
    /// A reply names a node that has no door yet. Call `topology_refreshed` next.
    AwaitTopology,
    /// The drain is over.
    End,
}

/// Where a session's replies go.
pub(super) trait ReplySink {
    fn forward(&mut self, bytes: &[u8]);

    /// A timed batch of requests, which was sent then, is now answered in full.
    fn answered(&mut self, sent: Instant);
}

impl Session {
    pub(super) fn new(is_cluster: bool) -> Self {
        Self { rewriter: is_cluster.then(Box::default), ..Self::default() }
    }

    pub(super) fn pairing(&self) -> &Pairing {
        &self.pairing
    }

    pub(super) fn is_cluster(&self) -> bool {
        self.rewriter.is_some()
    }

    pub(super) fn learn(&mut self, commands: BlockingCommands) {
        self.pairing.learn(commands);
    }

    pub(super) fn take_mistaken_db(&mut self) -> bool {
        self.pairing.take_mistaken_db()
    }

    #[inline]
    pub(super) fn request_step(&self) -> RequestStep {
        match self.client_side {
            ClientSide::Open
                if self.is_draining() && self.pairing.standing() != Standing::Asking =>
            {
                RequestStep::Discard
            }
            ClientSide::Open => RequestStep::Forward,
            ClientSide::Closing => RequestStep::CloseTowardsServer,
            ClientSide::Closed | ClientSide::Refused => RequestStep::Nothing,
        }
    }

    /// Bytes from the client went to the server at `now`.
    #[inline]
    pub(super) fn forwarded(
        &mut self,
        bytes: &[u8],
        now: Instant,
        observer: Option<&mut impl Requests>,
    ) {
        self.pairing.sent(bytes, now, observer, |number, listing| {
            if let Some(rewriter) = &mut self.rewriter {
                rewriter.expect(number, listing);
            }
        });
    }

    pub(super) fn client_closed(&mut self) {
        self.client_side = ClientSide::Closing;
    }

    pub(super) fn closed_towards_server(&mut self) {
        self.client_side = ClientSide::Closed;
    }

    pub(super) fn server_refused(&mut self) {
        self.client_side = ClientSide::Refused;
    }

    pub(super) fn may_client_send(&self) -> bool {
        self.client_side != ClientSide::Closed
    }

    /// While the client does not take its replies, delay is not the server's doing.
    #[inline]
    pub(super) fn set_client_stalled(&mut self, is_stalled: bool) {
        // Once more after a stall, for the requests that were sent during it.
        if is_stalled || self.is_client_stalled {
            self.pairing.client_stalled();
        }
        self.is_client_stalled = is_stalled;
    }

    /// The clock is asked only in a drain.
    #[inline]
    pub(super) fn reply_step(&self, now: impl FnOnce() -> Instant) -> ReplyStep {
        if self.rewriter.as_ref().is_some_and(|rewriter| rewriter.is_waiting()) {
            return ReplyStep::AwaitTopology;
        }
        let Some(since) = self.draining_since else { return ReplyStep::Read };
        match self.pairing.standing() {
            Standing::Asking | Standing::AwaitingReplies => ReplyStep::Read,
            // A push may be half way.
            Standing::Settled if self.pairing.is_between_replies() => ReplyStep::End,
            Standing::Settled | Standing::Unknown => match since + UNCOUNTED_GRACE {
                end if now() >= end => ReplyStep::End,
                end => ReplyStep::ReadUntil(end),
            },
        }
    }

    /// Bytes came from the server. `sink` is given bytes once.
    #[inline]
    pub(super) fn received(
        &mut self,
        bytes: &[u8],
        translator: Option<&Translator>,
        sink: &mut impl ReplySink,
    ) {
        let Some((rewriter, translator)) = self.rewriter.as_mut().zip(translator) else {
            // In this order, looking adds nothing to the client's wait.
            sink.forward(bytes);
            return self.pairing.received(bytes, |sent| sink.answered(sent));
        };
        let output =
            rewriter.pass(bytes, &mut self.pairing, translator, |sent| sink.answered(sent));
        sink.forward(&output);
    }

    pub(super) fn topology_refreshed(
        &mut self,
        translator: Option<&Translator>,
        sink: &mut impl ReplySink,
    ) {
        if let Some((rewriter, translator)) = self.rewriter.as_mut().zip(translator) {
            sink.forward(&rewriter.go_on(&mut self.pairing, translator));
        }
    }

    pub(super) fn begin_drain(&mut self, now: Instant) {
        self.draining_since.get_or_insert(now);
    }

    pub(super) fn is_draining(&self) -> bool {
        self.draining_since.is_some()
    }

    /// After requests were discarded, no later one may reach the server.
    pub(super) fn may_be_detached(&self) -> bool {
        !self.is_draining()
    }
}
