//! A connection of slacktide's own, to a real server or to a model of one.
//!
//! It never reconnects by itself: whoever holds a cursor must learn of a new server.

use async_trait::async_trait;
use redis::{FromRedisValue, Value};

use super::{Fault, Info};
use crate::control::Timing;

/// Within the least ACL, which has no PING. A MATCH would make some servers walk far.
pub const SMALLEST_SCAN: &[&str] = &["SCAN", "0", "COUNT", "1"];

/// What the server said to one command.
pub type Reply = Result<Value, Fault>;

#[async_trait]
pub trait Connection: Send {
    /// Sends packed commands in one write.
    async fn send(&mut self, packed: &[u8]) -> Result<(), Fault>;

    async fn receive(&mut self, commands: usize) -> Result<Vec<Reply>, Fault>;

    /// Waits until the next reply has begun to come, and tells whether that many lines of it have.
    async fn peek_lines(&mut self, lines: usize) -> Result<bool, Fault>;

    /// Of the latest commands and what has come of their replies, if the connection can tell that
    /// better than its caller's clock.
    fn timing(&self) -> Option<Timing> {
        None
    }
}

impl dyn Connection + '_ {
    /// Sends packed commands in one write, and reads one reply for each.
    pub async fn exchange(&mut self, packed: &[u8], commands: usize) -> Result<Vec<Reply>, Fault> {
        self.send(packed).await?;
        self.receive(commands).await
    }

    pub async fn call<T: FromRedisValue>(&mut self, words: &[&str]) -> Result<T, Fault> {
        let mut packed = Vec::new();
        pack(&mut packed, words.iter().map(|word| word.as_bytes()));
        let value = self.exchange(&packed, 1).await?.remove(0)?;
        T::from_redis_value(value).map_err(|_| Fault::unexpected(words[0]))
    }

    /// `None` where the user or the server lacks the command.
    pub async fn call_if_allowed<T: FromRedisValue>(
        &mut self,
        words: &[&str],
    ) -> Result<Option<T>, Fault> {
        match self.call(words).await {
            Ok(value) => Ok(Some(value)),
            Err(
                Fault::Forbidden(_)
                | Fault::UnknownCommand(_)
                | Fault::KeyForbidden(_)
                | Fault::Other(_),
            ) => Ok(None),
            Err(fault) => Err(fault),
        }
    }

    /// The number of keys in `db`, which must be the selected one, if the user may ask.
    pub async fn key_count(&mut self, db: u32) -> Result<Option<u64>, Fault> {
        if let Some(count) = self.call_if_allowed(&["DBSIZE"]).await? {
            return Ok(Some(count));
        }
        let keyspace = self.info(&["keyspace"]).await?;
        Ok(keyspace.db(db).and_then(|fields| fields.number("keys")))
    }

    /// The named sections, one call each, since servers before 7.0 take no more.
    pub async fn info(&mut self, sections: &[&str]) -> Result<Info, Fault> {
        let mut packed = Vec::new();
        for section in sections {
            pack(&mut packed, [b"INFO", section.as_bytes()]);
        }
        let mut text = String::new();
        for reply in self.exchange(&packed, sections.len()).await? {
            match reply {
                Ok(Value::BulkString(section)) => text += &String::from_utf8_lossy(&section),
                Ok(_) | Err(Fault::Forbidden(_) | Fault::UnknownCommand(_) | Fault::Other(_)) => {}
                Err(fault) => return Err(fault),
            }
            text.push('\n');
        }
        Ok(text.into())
    }
}

/// Appends one command in RESP, straight from borrowed words.
pub fn pack<'a>(out: &mut Vec<u8>, words: impl IntoIterator<Item = &'a [u8], IntoIter: Clone>) {
    let words = words.into_iter();
    let header = |out: &mut Vec<u8>, type_byte: u8, length: usize| {
        out.push(type_byte);
        out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
        out.extend_from_slice(b"\r\n");
    };
    header(out, b'*', words.clone().count());
    for word in words {
        header(out, b'$', word.len());
        out.extend_from_slice(word);
        out.extend_from_slice(b"\r\n");
    }
}
