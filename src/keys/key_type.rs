//! The type of a key. Each release and each module adds some, so any name is taken.

use std::fmt;
use std::str::FromStr;

use arrayvec::ArrayString;
use serde::{Deserialize, Serialize};

use crate::units::serde_as_text;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum KeyType {
    String,
    List,
    Set,
    Zset,
    Hash,
    Stream,
    /// In lower case.
    Other(ArrayString<32>),
}

impl KeyType {
    pub const CLASSIC: [Self; 6] =
        [Self::String, Self::List, Self::Set, Self::Zset, Self::Hash, Self::Stream];

    /// As TYPE gives it, but in lower case.
    pub fn name(&self) -> &str {
        match self {
            Self::String => "string",
            Self::List => "list",
            Self::Set => "set",
            Self::Zset => "zset",
            Self::Hash => "hash",
            Self::Stream => "stream",
            Self::Other(name) => name,
        }
    }

    /// Whether every server has it.
    pub fn is_classic(&self) -> bool {
        !matches!(self, Self::Other(_))
    }
}

impl FromStr for KeyType {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.to_ascii_lowercase();
        let is_word =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let other =
            ArrayString::from(&name).ok().filter(|_| is_word && !matches!(&name[..], "" | "none"));
        let distance = |classic: &Self| {
            strsim::damerau_levenshtein(classic.name(), name.trim_end_matches("es"))
        };
        match Self::CLASSIC.into_iter().find(|classic| classic.name() == name) {
            Some(classic) => Ok(classic),
            None if Self::CLASSIC.iter().any(|classic| distance(classic) <= 1) => {
                Err("it looks like a slip for one of string, list, set, zset, hash and stream")
            }
            None => other
                .map(Self::Other)
                .ok_or("expected one type as TYPE names it, such as hash or ReJSON-RL"),
        }
    }
}

impl fmt::Display for KeyType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}

serde_as_text!(KeyType);
