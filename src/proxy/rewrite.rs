//! Finds the replies that would lead a cluster client round the proxy, and passes all else on.
//!
//! Only whole errors and the replies to CLUSTER requests are looked into, never a stored value.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};

use super::addresses::{Directory, Translator, Unknown};
use crate::resp::{FrameKind, Listing, ReplyFramer};
use crate::upstream::Endpoint;

/// Past these a frame is no redirect, or no listing of any real cluster, and goes on as it is.
const LONGEST_REDIRECT: usize = 1024;
const LONGEST_LISTING: usize = 16 << 20;
const MOST_EXPECTED: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Frame {
    Passing,
    Error,
    Listing(Listing),
}

pub(super) struct Rewriter {
    translator: Translator,
    /// `None` once the stream cannot be framed.
    framer: Option<ReplyFramer>,
    frame: Frame,
    replies: u64,
    expected: VecDeque<(u64, Listing)>,
    input: BytesMut,
    held: Vec<u8>,
    /// The held frame is whole, but names a node that has no door yet.
    refresh: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl Rewriter {
    pub(super) fn new(directory: Arc<Directory>, reached_at: IpAddr, server: Endpoint) -> Self {
        Self {
            translator: Translator::new(directory, reached_at, server),
            framer: Some(ReplyFramer::default()),
            frame: Frame::Passing,
            replies: 0,
            expected: VecDeque::new(),
            input: BytesMut::new(),
            held: Vec::new(),
            refresh: None,
        }
    }

    /// Reply `number` will be a `listing`.
    pub(super) fn expect(&mut self, number: u64, listing: Listing) {
        if self.expected.len() < MOST_EXPECTED {
            self.expected.push_back((number, listing));
        }
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) {
        self.input.extend_from_slice(bytes);
    }

    pub(super) fn has_input(&self) -> bool {
        !self.input.is_empty() || self.refresh.is_some()
    }

    pub(super) fn poll_output(&mut self, context: &mut Context) -> Poll<Vec<u8>> {
        let mut output = Vec::with_capacity(self.input.len());
        if let Some(refresh) = &mut self.refresh {
            ready!(refresh.as_mut().poll(context));
            self.refresh = None;
            let held = std::mem::take(&mut self.held);
            output = self.translate(&held).unwrap_or_else(|Unknown(partly)| partly);
        }
        while !self.input.is_empty() && self.refresh.is_none() {
            self.advance(&mut output);
        }
        if self.input.is_empty() {
            self.input = BytesMut::new();
        }
        Poll::Ready(output)
    }

    /// Consumes the input up to the end of one frame.
    fn advance(&mut self, output: &mut Vec<u8>) {
        let Some(framer) = &mut self.framer else { return output.extend(self.input.split()) };
        if framer.is_between_frames() {
            let listing = self.expected.front().filter(|(number, _)| *number == self.replies + 1);
            self.frame = match (self.input[0], listing) {
                (b'-', _) => Frame::Error,
                (b'>', _) | (_, None) => Frame::Passing,
                (_, Some(&(_, listing))) => Frame::Listing(listing),
            };
        }
        let mut rest = &self.input[..];
        let framed = framer.next(&mut rest);
        let taken = self.input.len() - rest.len();
        let longest = if self.frame == Frame::Error { LONGEST_REDIRECT } else { LONGEST_LISTING };
        if framed.is_err() || self.held.len() + taken > longest {
            self.frame = Frame::Passing;
            output.extend(std::mem::take(&mut self.held));
        }
        if self.frame == Frame::Passing { &mut *output } else { &mut self.held }
            .extend_from_slice(&self.input[..taken]);
        self.input.advance(taken);
        match framed {
            Err(_) => self.framer = None,
            Ok(Some(FrameKind::Reply | FrameKind::Error)) => self.end_reply(output),
            Ok(_) => {}
        }
    }

    fn end_reply(&mut self, output: &mut Vec<u8>) {
        self.replies += 1;
        if self.expected.front().is_some_and(|(number, _)| *number == self.replies) {
            self.expected.pop_front();
        }
        if self.frame != Frame::Passing {
            match self.translate(&self.held) {
                Ok(translated) => {
                    output.extend(translated);
                    self.held = Vec::new();
                }
                Err(_) => self.refresh = Some(Box::pin(self.translator.directory().refreshed())),
            }
        }
    }

    fn translate(&self, frame: &[u8]) -> Result<Vec<u8>, Unknown> {
        match self.frame {
            Frame::Listing(listing) => self.translator.listing(listing, frame),
            Frame::Error | Frame::Passing => self.translator.error(frame),
        }
    }
}
