//! The server's glob dialect, less the forms that do not mean what they seem to.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Name;

/// The server gives up on a pattern with about a thousand stars.
const LONGEST: usize = 1000;

/// A byte that stands for itself, or `None` for any run of bytes.
pub type Piece = Option<u8>;

#[derive(Debug, Clone, PartialEq, Eq)]
enum Token {
    Byte(u8),
    AnyByte,
    AnyRun,
    Class(Box<[bool; 256]>),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Name", into = "Name")]
pub struct Glob {
    text: Name,
    tokens: Vec<Token>,
}

impl TryFrom<Name> for Glob {
    type Error = String;

    fn try_from(text: Name) -> Result<Self, String> {
        match tokenize(&text.0) {
            Ok(tokens) => Ok(Self { text, tokens }),
            Err(cause) => Err(format!("pattern {text}: {cause}")),
        }
    }
}

impl From<Glob> for Name {
    fn from(glob: Glob) -> Self {
        glob.text
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(out)
    }
}

impl Glob {
    pub fn text(&self) -> &Name {
        &self.text
    }

    pub fn matches(&self, key: &[u8]) -> bool {
        // The server skips matching for a lone star. Nothing else matches the empty key.
        if key.is_empty() {
            return self.text.0 == b"*";
        }
        let (mut token, mut at, mut after_last_run) = (0, 0, None);
        while let Some(&byte) = key.get(at) {
            let fits = match self.tokens.get(token) {
                Some(Token::AnyRun) if token + 1 == self.tokens.len() => return true,
                Some(Token::AnyRun) => {
                    token += 1;
                    after_last_run = Some((token, at));
                    continue;
                }
                Some(Token::Byte(wanted)) => *wanted == byte,
                Some(Token::AnyByte) => true,
                Some(Token::Class(members)) => members[usize::from(byte)],
                None => false,
            };
            (token, at) = match &mut after_last_run {
                _ if fits => (token + 1, at + 1),
                Some((token, run_end)) => {
                    *run_end += 1;
                    (*token, *run_end)
                }
                None => return false,
            };
        }
        self.tokens[token..].iter().all(|token| *token == Token::AnyRun)
    }

    /// Whether it matches every name of that shape. It may miss that it does.
    pub(super) fn covers(&self, pieces: &[Piece]) -> bool {
        // Which numbers of pieces the tokens so far can take.
        let mut reached = vec![false; pieces.len() + 1];
        reached[0] = true;
        for token in &self.tokens {
            let before = reached.clone();
            reached[0] &= *token == Token::AnyRun;
            for (at, piece) in pieces.iter().enumerate() {
                reached[at + 1] = match (token, piece) {
                    (Token::AnyRun, _) => before[at + 1] || reached[at],
                    (_, None) => false,
                    (Token::Byte(wanted), Some(byte)) => before[at] && wanted == byte,
                    (Token::AnyByte, Some(_)) => before[at],
                    (Token::Class(members), Some(byte)) => {
                        before[at] && members[usize::from(*byte)]
                    }
                };
            }
        }
        reached[pieces.len()]
    }

    /// Whether it has a star and rules out no byte anywhere, as with `*` or `?*`.
    pub(super) fn matches_everything(&self) -> bool {
        self.tokens.contains(&Token::AnyRun)
            && self.tokens.iter().all(|token| matches!(token, Token::AnyRun | Token::AnyByte))
    }

    /// The one name that it matches, if it has no wildcard.
    pub fn only_name(&self) -> Option<Vec<u8>> {
        let is_literal = self.tokens.iter().all(|token| matches!(token, Token::Byte(_)));
        is_literal.then(|| self.literal_start())
    }

    /// The bytes that every match starts with.
    pub(super) fn literal_start(&self) -> Vec<u8> {
        self.literals().next().unwrap_or_default()
    }

    /// The longest run of bytes that every match holds.
    pub(super) fn longest_literal(&self) -> Vec<u8> {
        self.literals().max_by_key(Vec::len).unwrap_or_default()
    }

    /// What stands between the wildcards.
    fn literals(&self) -> impl Iterator<Item = Vec<u8>> {
        let byte = |token: &Token| if let Token::Byte(byte) = token { Some(*byte) } else { None };
        let runs = self.tokens.split(move |token| byte(token).is_none());
        runs.map(move |run| run.iter().filter_map(byte).collect())
    }
}

/// Appends `byte` so that it stands for itself in a pattern.
pub(super) fn push_literal(pattern: &mut Vec<u8>, byte: u8) {
    // The comma, so that braces around one are not taken for a choice.
    if b"*?[]\\,".contains(&byte) {
        pattern.push(b'\\');
    }
    pattern.push(byte);
}

fn tokenize(mut rest: &[u8]) -> Result<Vec<Token>, &'static str> {
    if rest.is_empty() {
        return Err("it is empty (an unset shell variable?)");
    }
    if rest.len() > LONGEST {
        return Err("it is longer than 1,000 bytes");
    }
    let mut tokens = Vec::new();
    while let Some(&byte) = rest.split_off_first() {
        tokens.push(match byte {
            b'*' => Token::AnyRun,
            b'?' => Token::AnyByte,
            b'[' => class(&mut rest)?,
            b'\\' => Token::Byte(*rest.split_off_first().ok_or("it ends in a lone backslash")?),
            b'{' if looks_like_alternatives(rest) => {
                return Err(
                    "{a,b} is no choice here: give one pattern each, or write \\{ for a brace",
                );
            }
            _ => Token::Byte(byte),
        });
    }
    Ok(tokens)
}

fn looks_like_alternatives(after_brace: &[u8]) -> bool {
    memchr::memchr(b'}', after_brace).is_some_and(|end| {
        memchr::memchr_iter(b',', &after_brace[..end]).any(|at| !after_brace[..at].ends_with(b"\\"))
    })
}

fn class(rest: &mut &[u8]) -> Result<Token, &'static str> {
    let negated = rest.first() == Some(&b'^');
    *rest = &rest[usize::from(negated)..];
    if !negated && rest.first() == Some(&b'!') {
        return Err(
            "[!...] is no negation here: write [^...], or [\\!...] for an exclamation mark",
        );
    }
    let mut members = Box::new([false; 256]);
    loop {
        let (low, high);
        (low, high, *rest) = match *rest {
            [] | [b'\\'] => return Err("a [ is never closed: write \\[ for a bracket"),
            [b']', ..] if !members.contains(&true) => return Err("[] holds no character"),
            [b']', after @ ..] => {
                *rest = after;
                members.iter_mut().for_each(|member| *member ^= negated);
                return Ok(Token::Class(members));
            }
            [b'[', b':', ..] => {
                return Err("there are no [:named:] classes: write a range like [0-9]");
            }
            [b'\\', b'd' | b'w' | b's', ..] => {
                return Err("\\d, \\w and \\s are no classes here: write a range like [0-9]");
            }
            [b'\\', _, b'-', end, ..] if *end != b']' => {
                return Err("a range cannot start with an escape: write \\- for a hyphen");
            }
            [b'\\', byte, after @ ..] => (*byte, *byte, after),
            [_, b'-', b']' | b'\\', ..] => return Err("write \\- for a hyphen inside [...]"),
            [low, b'-', high, after @ ..] => (*low, *high, after),
            [byte, after @ ..] => (*byte, *byte, after),
        };
        if !low.is_ascii() || !high.is_ascii() {
            return Err("[...] matches single bytes, so it takes only ASCII characters");
        }
        if low > high {
            return Err("a range runs backwards");
        }
        members[usize::from(low)..=usize::from(high)].fill(true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn glob(text: &str) -> Result<Glob, String> {
        Name(text.into()).try_into()
    }

    #[test]
    fn misleading_forms_are_refused() {
        for text in [
            "",
            "[!a]",
            "a[bc",
            "a\\",
            "[z-a]",
            "[]",
            "[^]",
            "[a-]",
            "{a,b}*",
            "[[:digit:]]",
            "[é]",
            "[\\d]",
        ] {
            assert!(glob(text).is_err(), "{text}");
        }
    }

    #[test]
    fn hash_tags_and_escapes_are_literal() {
        assert!(glob("{user}:*").unwrap().matches(b"{user}:1"));
        assert!(glob("\\{a,b}\\*").unwrap().matches(b"{a,b}*"));
        assert!(!glob("a\\*").unwrap().matches(b"ab"));
    }

    #[test]
    fn many_stars_do_not_take_exponential_time() {
        assert!(!glob(&("a*".repeat(200) + "b")).unwrap().matches(&[b'a'; 5000]));
    }
}
