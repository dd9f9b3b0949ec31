//! Reads RESP2 replies. A page of SCAN has thousands of names, and the `redis` crate's own parser
//! takes half as long over each as the server takes to delete it.

use std::io::{self, BufRead, ErrorKind, Read};

use redis::Value;

/// Far past any status or error, and any reply to slacktide's own commands.
const LONGEST_LINE: u64 = 1 << 20;
const DEEPEST: usize = 32;
/// A header is believed only as far as this before its elements have come.
const MOST_RESERVED: usize = 1 << 16;

#[derive(Debug, Default)]
pub(super) struct ReplyReader {
    line: Vec<u8>,
}

/// Why a reply could not be read.
#[derive(Debug)]
pub(super) enum Unreadable {
    Closed,
    NotResp,
    Failed(io::Error),
}

impl From<io::Error> for Unreadable {
    fn from(error: io::Error) -> Self {
        if error.kind() == ErrorKind::UnexpectedEof { Self::Closed } else { Self::Failed(error) }
    }
}

impl ReplyReader {
    pub(super) fn read(&mut self, input: &mut impl BufRead) -> Result<Value, Unreadable> {
        self.read_within(input, DEEPEST)
    }

    fn read_within(&mut self, input: &mut impl BufRead, depth: usize) -> Result<Value, Unreadable> {
        self.line.clear();
        input.take(LONGEST_LINE).read_until(b'\n', &mut self.line)?;
        let (kind, text) = match &self.line[..] {
            [kind, text @ .., b'\r', b'\n'] => (*kind, text),
            [] | [b'+' | b'-' | b':' | b'$' | b'*', ..] if !self.line.ends_with(b"\n") => {
                return Err(Unreadable::Closed);
            }
            _ => return Err(Unreadable::NotResp),
        };
        match kind {
            b':' => Ok(Value::Int(number(text)?)),
            b'$' | b'*' if text == b"-1" => Ok(Value::Nil),
            b'$' => read_bulk(input, number(text)?).map(Value::BulkString),
            b'*' if depth > 0 => {
                let length: usize = number(text)?;
                let mut elements = Vec::with_capacity(length.min(MOST_RESERVED));
                for _ in 0..length {
                    elements.push(self.read_within(input, depth - 1)?);
                }
                Ok(Value::Array(elements))
            }
            b'+' | b'-' => redis::parse_redis_value(&self.line).map_err(|_| Unreadable::NotResp),
            _ => Err(Unreadable::NotResp),
        }
    }
}

fn number<T: std::str::FromStr>(text: &[u8]) -> Result<T, Unreadable> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or(Unreadable::NotResp)
}

fn read_bulk(input: &mut impl BufRead, length: usize) -> Result<Vec<u8>, Unreadable> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length).map_err(|_| Unreadable::NotResp)?;
    while bytes.len() < length {
        let buffered = input.fill_buf()?;
        let taken = buffered.len().min(length - bytes.len());
        if taken == 0 {
            return Err(Unreadable::Closed);
        }
        bytes.extend_from_slice(&buffered[..taken]);
        input.consume(taken);
    }
    let mut end = [0; 2];
    input.read_exact(&mut end)?;
    if end == *b"\r\n" { Ok(bytes) } else { Err(Unreadable::NotResp) }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use proptest::prelude::*;

    use super::*;

    fn reply() -> impl Strategy<Value = Vec<u8>> {
        let bulk =
            |bytes: Vec<u8>| [format!("${}\r\n", bytes.len()).as_bytes(), &bytes, b"\r\n"].concat();
        let leaf = prop_oneof![
            any::<Vec<u8>>().prop_map(bulk),
            any::<i64>().prop_map(|number| format!(":{number}\r\n").into_bytes()),
            "(\\+OK|\\+[a-z ]*|-ERR [a-z ]+|-MOVED 1 a:1|\\$-1|\\*-1)\r\n"
                .prop_map(String::into_bytes),
        ];
        leaf.prop_recursive(3, 30, 5, |inner| {
            prop::collection::vec(inner, 0..5)
                .prop_map(|all| [format!("*{}\r\n", all.len()).into_bytes(), all.concat()].concat())
        })
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn reads_what_the_redis_crate_reads_and_no_part_of_it(bytes in reply(), buffer in 1..40_usize) {
            let mut reader = ReplyReader::default();
            let read = reader.read(&mut BufReader::with_capacity(buffer, &bytes[..])).unwrap();
            prop_assert_eq!(read, redis::parse_redis_value(&bytes).unwrap());
            for length in 0..bytes.len() {
                prop_assert!(matches!(reader.read(&mut &bytes[..length]), Err(Unreadable::Closed)));
            }
        }
    }

    #[test]
    fn other_protocols_and_absurd_headers_are_not_resp() {
        let nested = "*1\r\n".repeat(100_000);
        for text in [
            "HTTP/1.1 400 Bad\r\n",
            "$9223372036854775807\r\n",
            "$1\r\nabc\r\n",
            "*-2\r\n",
            &nested,
        ] {
            let read = ReplyReader::default().read(&mut text.as_bytes());
            assert!(matches!(read, Err(Unreadable::NotResp)), "{text:.30}");
        }
    }
}
