//! The number after a type byte, as in `$12\r\n`, read across any split.

use serde::{Deserialize, Serialize};

use super::Unframed;

/// Above any length or count that a server accepts, and far from overflow.
const LARGEST: u64 = 1 << 48;

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Header {
    magnitude: u64,
    negative: bool,
}

/// What a header announces.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Length {
    Null,
    Of(u64),
}

impl Header {
    /// Consumes `input` up to the end of the line. `None` means that the line goes on.
    #[inline]
    pub(super) fn read(&mut self, input: &mut &[u8]) -> Result<Option<Length>, Unframed> {
        while let Some(&byte) = input.split_off_first() {
            match byte {
                b'0'..=b'9' if self.magnitude < LARGEST => {
                    self.magnitude = self.magnitude * 10 + u64::from(byte - b'0');
                }
                b'\r' => {}
                b'\n' => {
                    let Self { magnitude, negative } = std::mem::take(self);
                    return Ok(Some(if negative { Length::Null } else { Length::Of(magnitude) }));
                }
                b'-' => self.negative = true,
                _ => return Err(Unframed),
            }
        }
        Ok(None)
    }
}

/// Takes a bulk string that lies wholly at the front of `input`, as nearly all do.
#[inline(always)]
pub(super) fn whole_bulk<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let digit = |byte: u8| usize::from(byte - b'0');
    let (length, rest) = match **input {
        [b'$', a @ b'0'..=b'9', b'\r', b'\n', ref rest @ ..] => (digit(a), rest),
        [b'$', a @ b'0'..=b'9', b @ b'0'..=b'9', b'\r', b'\n', ref rest @ ..] => {
            (10 * digit(a) + digit(b), rest)
        }
        _ => return None,
    };
    *input = rest.get(length + 2..)?;
    Some(&rest[..length])
}

/// Takes up to `left` bytes off the front of `input`, and lowers `left` by as many.
#[inline]
pub(super) fn take<'a>(input: &mut &'a [u8], left: &mut u64) -> &'a [u8] {
    let (taken, rest) = input.split_at((*left).min(input.len() as u64) as usize);
    *left -= taken.len() as u64;
    *input = rest;
    taken
}
