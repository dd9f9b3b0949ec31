//! Finds where each request from a client ends, in array or inline form.

use serde::{Deserialize, Serialize};

use super::Unframed;
use super::header::{Header, Length, take, whole_bulk};

/// Receives a request's arguments as they pass, the command name first.
pub trait Arguments {
    /// More bytes of the current argument.
    fn piece(&mut self, bytes: &[u8]);
    /// The current argument is complete.
    fn end_argument(&mut self);
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
enum State {
    #[default]
    Start,
    Count,
    Dollar,
    Length,
    Payload {
        left: u64,
    },
    Terminator {
        left: u64,
    },
    Inline(Inline),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Inline {
    Blank,
    InWord,
    BetweenWords,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RequestFramer {
    state: State,
    header: Header,
    arguments_left: u64,
}

impl RequestFramer {
    /// Consumes `input` up to the end of the next request that the server will answer.
    /// `None` means that more bytes are needed.
    #[inline]
    pub fn next(
        &mut self,
        input: &mut &[u8],
        arguments: &mut impl Arguments,
    ) -> Result<Option<()>, Unframed> {
        while let Some(&byte) = input.first() {
            match &mut self.state {
                State::Start if byte == b'*' => match **input {
                    [_, count @ b'1'..=b'9', b'\r', b'\n', ref rest @ ..] => {
                        (*input, self.arguments_left, self.state) =
                            (rest, u64::from(count - b'0'), State::Dollar);
                    }
                    _ => self.step(input, State::Count),
                },
                State::Start => self.state = State::Inline(Inline::Blank),
                State::Count => match self.header.read(input)? {
                    None => {}
                    Some(Length::Null | Length::Of(0)) => self.state = State::Start,
                    Some(Length::Of(count)) => {
                        self.arguments_left = count;
                        self.state = State::Dollar;
                    }
                },
                State::Dollar if byte == b'$' => {
                    while let Some(argument) = whole_bulk(input) {
                        arguments.piece(argument);
                        arguments.end_argument();
                        self.arguments_left -= 1;
                        if self.arguments_left == 0 {
                            self.state = State::Start;
                            return Ok(Some(()));
                        }
                    }
                    if input.first() == Some(&b'$') {
                        self.step(input, State::Length);
                    }
                }
                State::Dollar => return Err(Unframed),
                State::Length => match self.header.read(input)? {
                    None => {}
                    Some(Length::Null) => return Err(Unframed),
                    Some(Length::Of(left)) => self.state = State::Payload { left },
                },
                State::Payload { left } => {
                    arguments.piece(take(input, left));
                    if *left == 0 {
                        arguments.end_argument();
                        self.state = State::Terminator { left: 2 };
                    }
                }
                State::Terminator { left } => {
                    take(input, left);
                    if *left == 0 {
                        self.arguments_left -= 1;
                        if self.arguments_left == 0 {
                            self.state = State::Start;
                            return Ok(Some(()));
                        }
                        self.state = State::Dollar;
                    }
                }
                &mut State::Inline(before) => {
                    let after = inline_byte(before, byte, arguments)?;
                    let ended = byte == b'\n';
                    self.step(input, if ended { State::Start } else { State::Inline(after) });
                    if ended && after != Inline::Blank {
                        return Ok(Some(()));
                    }
                }
            }
        }
        Ok(None)
    }

    pub fn is_between_requests(&self) -> bool {
        matches!(self.state, State::Start | State::Inline(Inline::Blank))
    }

    fn step(&mut self, input: &mut &[u8], next: State) {
        *input = &input[1..];
        self.state = next;
    }
}

fn inline_byte(
    before: Inline,
    byte: u8,
    arguments: &mut impl Arguments,
) -> Result<Inline, Unframed> {
    match byte {
        // Quoting and these control bytes can disguise a command name.
        b'"' | b'\'' | 0 | 0x0b | 0x0c => Err(Unframed),
        b' ' | b'\t' | b'\r' | b'\n' if before == Inline::InWord => {
            arguments.end_argument();
            Ok(Inline::BetweenWords)
        }
        b' ' | b'\t' | b'\r' | b'\n' => Ok(before),
        _ => {
            arguments.piece(&[byte]);
            Ok(Inline::InWord)
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[derive(Default)]
    struct Collected {
        complete: Vec<Vec<u8>>,
        current: Vec<u8>,
    }

    impl Arguments for Collected {
        fn piece(&mut self, bytes: &[u8]) {
            self.current.extend(bytes);
        }

        fn end_argument(&mut self) {
            self.complete.push(std::mem::take(&mut self.current));
        }
    }

    fn requests(stream: &[u8], chunk: usize) -> Result<Vec<Vec<Vec<u8>>>, Unframed> {
        let (mut framer, mut collected) = (RequestFramer::default(), Collected::default());
        let mut found = Vec::new();
        for mut input in stream.chunks(chunk) {
            while framer.next(&mut input, &mut collected)?.is_some() {
                found.push(std::mem::take(&mut collected.complete));
            }
        }
        Ok(found)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn gives_back_what_a_client_library_packed(
            sent in prop::collection::vec(prop::collection::vec(any::<Vec<u8>>(), 1..5), 1..6),
            chunk in 1..64usize,
        ) {
            let stream: Vec<u8> = sent.iter().flat_map(|words| redis::pack_command(words)).collect();
            prop_assert_eq!(requests(&stream, chunk), Ok(sent));
        }

        #[test]
        fn any_bytes_frame_alike_however_they_are_split(
            stream in "[-$* a0-2\r\n]{0,200}",
            chunk in 1..16usize,
        ) {
            prop_assert_eq!(requests(stream.as_bytes(), chunk), requests(stream.as_bytes(), 1000));
        }
    }

    #[test]
    fn blank_lines_and_empty_arrays_are_no_requests() {
        let found = requests(b"\r\n \n*0\r\n*-1\r\n GET  a\nPING\r\n", 1).unwrap();
        assert_eq!(found, [vec![b"GET".to_vec(), b"a".to_vec()], vec![b"PING".to_vec()]]);
    }
}
