//! Finds the replies that would lead a cluster client round the proxy, and passes all else on.
//!
//! Only whole errors and the replies to CLUSTER requests are looked into, never a stored value.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::mem::take;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::addresses::{Translator, Unknown};
use super::listings;
use crate::resp::{FrameKind, Listing, Pairing, Unframed};

/// Past these a frame is no redirect, or no listing of any real cluster, and goes on as it is.
const LONGEST_REDIRECT: usize = 1024;
const LONGEST_LISTING: usize = 16 << 20;
const MOST_EXPECTED: usize = 4096;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Frame {
    #[default]
    Passing,
    Error,
    Listing(Listing),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Rewriter {
    is_unframed: bool,
    frame: Frame,
    replies: u64,
    expected: VecDeque<(u64, Listing)>,
    held: Vec<u8>,
    /// While the held frame is whole, but names a node that has no door: the bytes after it.
    behind: Option<Vec<u8>>,
}

impl Rewriter {
    /// Reply `number` will be a `listing`.
    pub(super) fn expect(&mut self, number: u64, listing: Listing) {
        if self.expected.len() < MOST_EXPECTED {
            self.expected.push_back((number, listing));
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.behind.is_some()
    }

    /// Gives what the client gets for `bytes`. They are copied only if some frame is held.
    pub(super) fn pass<'a>(
        &mut self,
        bytes: &'a [u8],
        pairing: &mut Pairing,
        translator: &Translator,
        mut answered: impl FnMut(Instant),
    ) -> Cow<'a, [u8]> {
        let mut output = Vec::new();
        // What lies before this is in `output`, or held.
        let mut copied = 0;
        let mut rest = bytes;
        while !rest.is_empty() && !self.is_unframed && !self.is_waiting() {
            if pairing.is_between_replies() {
                self.frame = self.kind_of_next(rest[0]);
            }
            let start = bytes.len() - rest.len();
            let framed = pairing.receive_frame(&mut rest, &mut answered);
            let end = bytes.len() - rest.len();
            self.is_unframed = framed == Err(Unframed);
            let is_whole = matches!(framed, Ok(Some(FrameKind::Reply | FrameKind::Error)));
            if is_whole {
                self.count_reply();
            }
            if self.frame != Frame::Passing {
                output.extend_from_slice(&bytes[copied..start]);
                self.held.extend_from_slice(&bytes[start..end]);
                copied = end;
                self.release(is_whole, translator, &mut output);
            }
        }
        if let Some(behind) = &mut self.behind {
            behind.extend_from_slice(rest);
            // The wait is the proxy's own.
            pairing.client_stalled();
        } else if copied == 0 {
            return bytes.into();
        } else {
            output.extend_from_slice(&bytes[copied..]);
        }
        output.into()
    }

    /// Ends a wait, with the nodes that have doors by now.
    pub(super) fn go_on(&mut self, pairing: &mut Pairing, translator: &Translator) -> Vec<u8> {
        let Some(behind) = self.behind.take() else { return Vec::new() };
        let mut output = self.translate(translator).unwrap_or_else(|Unknown(partly)| partly);
        self.held = Vec::new();
        output.extend_from_slice(&self.pass(&behind, pairing, translator, |_| {}));
        output
    }

    fn kind_of_next(&self, type_byte: u8) -> Frame {
        let listing = self.expected.front().filter(|(number, _)| *number == self.replies + 1);
        match (type_byte, listing) {
            (b'-', _) => Frame::Error,
            (b'>' | b'|', _) | (_, None) => Frame::Passing,
            (_, Some(&(_, listing))) => Frame::Listing(listing),
        }
    }

    fn count_reply(&mut self) {
        self.replies += 1;
        if self.expected.front().is_some_and(|(number, _)| *number == self.replies) {
            self.expected.pop_front();
        }
    }

    /// Lets the held frame go, if it is whole or cannot be one to rewrite.
    fn release(&mut self, is_whole: bool, translator: &Translator, output: &mut Vec<u8>) {
        let longest = if self.frame == Frame::Error { LONGEST_REDIRECT } else { LONGEST_LISTING };
        if self.is_unframed || self.held.len() > longest {
            self.frame = Frame::Passing;
            output.extend(take(&mut self.held));
        } else if is_whole {
            match self.translate(translator) {
                Ok(translated) => {
                    output.extend(translated);
                    self.held = Vec::new();
                }
                Err(_) => self.behind = Some(Vec::new()),
            }
        }
    }

    fn translate(&self, translator: &Translator) -> Result<Vec<u8>, Unknown> {
        match self.frame {
            Frame::Listing(listing) => listings::translate(listing, &self.held, translator),
            Frame::Error | Frame::Passing => translator.error(&self.held),
        }
    }
}
