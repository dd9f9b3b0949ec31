//! Finds where each RESP2 or RESP3 frame from the server ends.

use serde::{Deserialize, Serialize};

use super::Unframed;
use super::header::{Header, Length, take, whole_bulk};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FrameKind {
    /// Answers a request.
    Reply,
    Error,
    /// Sent unasked, such as a tracking invalidation.
    Push,
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
enum State {
    #[default]
    TypeByte,
    Line,
    Header(u8),
    Payload {
        left: u64,
    },
}

/// One counter of open elements stands in for a stack, so any depth of nesting is free.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ReplyFramer {
    state: State,
    header: Header,
    open_elements: u64,
    /// Unknown while an attribute still stands before the frame itself.
    kind: Option<FrameKind>,
}

impl ReplyFramer {
    /// Consumes `input` up to the end of the next frame. `None` means that more bytes are needed.
    #[inline]
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<FrameKind>, Unframed> {
        loop {
            let children = match &mut self.state {
                State::TypeByte => {
                    while self.open_elements > 1 && whole_bulk(input).is_some() {
                        self.open_elements -= 1;
                    }
                    if self.open_elements == 0 && whole_bulk(input).is_some() {
                        return Ok(Some(FrameKind::Reply));
                    }
                    let Some(&byte) = input.split_off_first() else { return Ok(None) };
                    self.begin_element(byte)?;
                    continue;
                }
                State::Line => {
                    let Some(end) = memchr::memchr(b'\n', input) else {
                        *input = &[];
                        return Ok(None);
                    };
                    *input = &input[end + 1..];
                    0
                }
                State::Header(type_byte) => match (*type_byte, self.header.read(input)?) {
                    (_, None) => return Ok(None),
                    (_, Some(Length::Null)) => 0,
                    (b'$' | b'=' | b'!', Some(Length::Of(bytes))) => {
                        self.state = State::Payload { left: bytes + 2 };
                        continue;
                    }
                    (b'%', Some(Length::Of(pairs))) => 2 * pairs,
                    // An attribute belongs to the element after it.
                    (b'|', Some(Length::Of(pairs))) => 2 * pairs + 1,
                    (_, Some(Length::Of(items))) => items,
                },
                State::Payload { left } => {
                    take(input, left);
                    if *left > 0 {
                        return Ok(None);
                    }
                    0
                }
            };
            self.state = State::TypeByte;
            self.open_elements = (self.open_elements - 1).checked_add(children).ok_or(Unframed)?;
            if self.open_elements == 0 {
                return self.kind.take().map(Some).ok_or(Unframed);
            }
        }
    }

    pub fn is_between_frames(&self) -> bool {
        self.open_elements == 0
    }

    #[inline]
    fn begin_element(&mut self, type_byte: u8) -> Result<(), Unframed> {
        self.open_elements = self.open_elements.max(1);
        if self.kind.is_none() && self.open_elements == 1 && type_byte != b'|' {
            self.kind = Some(match type_byte {
                b'>' => FrameKind::Push,
                b'-' | b'!' => FrameKind::Error,
                _ => FrameKind::Reply,
            });
        } else if type_byte == b'>' {
            return Err(Unframed);
        }
        self.state = match type_byte {
            b'$' | b'*' | b'=' | b'!' | b'%' | b'~' | b'>' | b'|' => State::Header(type_byte),
            b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(' => State::Line,
            _ => return Err(Unframed),
        };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use redis_protocol::resp2::{encode::encode, types::OwnedFrame, types::Resp2Frame};

    use super::*;
    use crate::testing::seeded;

    /// The offset after each frame, and its kind, when `stream` arrives `chunk` bytes at a time.
    fn frames(stream: &[u8], chunk: usize) -> Result<Vec<(usize, FrameKind)>, Unframed> {
        let (mut framer, mut found, mut offset) = (ReplyFramer::default(), Vec::new(), 0);
        for mut input in stream.chunks(chunk) {
            offset += input.len();
            while let Some(kind) = framer.next(&mut input)? {
                found.push((offset - input.len(), kind));
            }
        }
        Ok(found)
    }

    fn any_frame() -> impl Strategy<Value = OwnedFrame> {
        let leaf = prop_oneof![
            Just(OwnedFrame::Null),
            any::<i64>().prop_map(OwnedFrame::Integer),
            "[ -~]{0,20}".prop_map(OwnedFrame::Error),
            "[$*\r\n0-9a]{0,40}".prop_map(|text| OwnedFrame::BulkString(text.into())),
        ];
        leaf.prop_recursive(4, 40, 6, |inner| {
            prop::collection::vec(inner, 0..6).prop_map(OwnedFrame::Array)
        })
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn ends_where_the_encoder_ended(
            sent in prop::collection::vec(any_frame(), 1..8),
            chunk in 1..64usize,
        ) {
            let (mut stream, mut expected) = (Vec::new(), Vec::new());
            for frame in &sent {
                let mut bytes = vec![0; frame.encode_len(false)];
                let length = encode(&mut bytes, frame, false).unwrap();
                stream.extend(&bytes[..length]);
                let is_error = matches!(frame, OwnedFrame::Error(_));
                expected.push((stream.len(), if is_error { FrameKind::Error } else { FrameKind::Reply }));
            }
            prop_assert_eq!(frames(&stream, chunk), Ok(expected));
        }

        #[test]
        fn any_bytes_frame_alike_however_they_are_split(
            stream in "[-$*%|>+:0-3\r\n]{0,200}",
            chunk in 1..16usize,
        ) {
            prop_assert_eq!(frames(stream.as_bytes(), chunk), frames(stream.as_bytes(), 1000));
        }
    }

    #[test]
    fn each_resp3_shape_is_one_frame() {
        for (frame, kind) in [
            ("%1\r\n+a\r\n~2\r\n#t\r\n,1.5\r\n", FrameKind::Reply),
            ("=7\r\ntxt:a\r\n\r\n", FrameKind::Reply),
            ("|1\r\n+key\r\n*1\r\n:1\r\n(12\r\n", FrameKind::Reply),
            ("*1\r\n|1\r\n+a\r\n+b\r\n_\r\n", FrameKind::Reply),
            ("*-1\r\n", FrameKind::Reply),
            (">2\r\n+invalidate\r\n*0\r\n", FrameKind::Push),
            ("|1\r\n+a\r\n+b\r\n>1\r\n+c\r\n", FrameKind::Push),
        ] {
            assert_eq!(frames(frame.as_bytes(), 1), Ok(vec![(frame.len(), kind)]), "{frame:?}");
        }
    }

    #[test]
    fn nesting_has_no_limit() {
        let frame = "*1\r\n".repeat(100_000) + ":1\r\n";
        assert_eq!(frames(frame.as_bytes(), 4096), Ok(vec![(frame.len(), FrameKind::Reply)]));
    }

    #[test]
    fn streamed_strings_and_absurd_lengths_are_given_up() {
        assert_eq!(frames(b"$?\r\n", 1), Err(Unframed));
        assert_eq!(frames(b"*99999999999999999999999\r\n", 1), Err(Unframed));
    }
}
