//! Patterns that are valid, but were most likely meant as something else.

use super::glob::{Piece, push_literal};
use super::name::{SEPARATORS, unseen_end};
use super::{Glob, Name};

/// What a backslash has escaped is meant as it stands, and is no sign of a slip.
fn unescaped_signs(text: &[u8]) -> String {
    let mut signs = String::new();
    let mut rest = text;
    loop {
        let sign;
        (sign, rest) = match rest {
            [] => return signs,
            [b'\\', b'x', high, low, after @ ..]
                if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() =>
            {
                (BYTE_ESCAPE, after)
            }
            [b'\\', b'd' | b'w', after @ ..] => (REGEX_CLASS, after),
            [b'\\', _, after @ ..] => (ESCAPED, after),
            [byte, after @ ..] => (char::from(*byte), after),
        };
        signs.push(sign);
    }
}

// No byte turns into these.
const BYTE_ESCAPE: char = '\u{100}';
const REGEX_CLASS: char = '\u{101}';
const ESCAPED: char = '\u{102}';

/// `billing.*` is left out, since it is also a glob for names with dots.
pub fn is_regex_like(text: &[u8]) -> bool {
    let signs = unescaped_signs(text);
    let marks = [":.*", "_.*", "/.*", "-.*", ".+", "]+", "]{"];
    let has_choice = signs.split_once('(').is_some_and(|(_, rest)| {
        rest.split_once(')').is_some_and(|(inside, _)| inside.contains('|'))
    });
    signs.starts_with('^')
        || signs.starts_with(".*")
        || signs.ends_with('$')
        || signs.contains(REGEX_CLASS)
        || marks.iter().any(|mark| signs.contains(mark))
        || has_choice
}

/// Whether it has `\x00` or the like, as names are shown.
pub fn has_byte_escape(text: &[u8]) -> bool {
    unescaped_signs(text).contains(BYTE_ESCAPE)
}

/// Neither a letter or digit of ASCII, nor the inside of a UTF-8 character.
fn begins_a_sign(byte: u8) -> bool {
    !byte.is_ascii_alphanumeric() && !(0x80..0xc0).contains(&byte)
}

/// The bytes that `unescaped_signs` was made from, with a letter for each escape.
fn without_escapes(signs: &str) -> Vec<u8> {
    signs.chars().map(|sign| u8::try_from(sign).unwrap_or(b'x')).collect()
}

fn is_several(signs: &str, is_one_name: bool) -> bool {
    let names = signs.split([',', '\n']).filter(|part| part.contains(':'));
    ["*,", "* ", "*|", "*;", "*\n", "*\r", "*\t"].iter().any(|joint| signs.contains(joint))
        || (is_one_name && names.count() > 1)
}

fn is_in_quotes(text: &[u8]) -> bool {
    ["'", "\"", "`", "‘", "“", "„", "[\"", "['"].iter().any(|it| text.starts_with(it.as_bytes()))
}

impl Glob {
    /// With escapes wherever it would otherwise be taken for a slip. `None` if it is too long.
    pub fn of_pieces(pieces: &[Piece]) -> Option<Self> {
        let write = |escapes_all: bool| {
            let mut text = Vec::new();
            for piece in pieces {
                match *piece {
                    None => text.push(b'*'),
                    Some(byte) if escapes_all && begins_a_sign(byte) => text.extend([b'\\', byte]),
                    Some(byte) => push_literal(&mut text, byte),
                }
            }
            Self::try_from(Name(text)).ok()
        };
        write(false).filter(|glob| glob.check_as_guard().is_ok()).or_else(|| write(true))
    }

    /// A selection that matches nothing does no harm, but `protect` or `--exclude` that matches
    /// nothing loses keys.
    pub fn check_as_guard(&self) -> Result<(), String> {
        let text = &self.text().0;
        let signs = unescaped_signs(text);
        let is_one_name = self.only_name().is_some();
        let ends_like_a_prefix = signs.ends_with(|last: char| {
            last == '%' || u8::try_from(last).is_ok_and(|last| SEPARATORS.contains(&last))
        });
        let slip = if has_byte_escape(text) {
            "a pattern has no \\x escapes: use --quoted-exclude, or in TOML and JSON put the \
             whole pattern in double quotes"
                .into()
        } else if is_regex_like(text) {
            "it looks like a regular expression, but it is read as a glob, where * is any text"
                .into()
        } else if is_one_name && ends_like_a_prefix {
            let stem = text.strip_suffix(b"%").unwrap_or(text);
            let prefix = Name([stem, b"*"].concat());
            format!("it looks like a prefix, but it matches only that one name: write {prefix}")
        } else if unseen_end(&without_escapes(&signs)).is_some() {
            "it has a space or an invisible character at its start or end".into()
        } else if is_several(&signs, is_one_name) {
            "it looks like several patterns: give each by itself".into()
        } else if is_in_quotes(text) {
            "the quotes are part of the pattern: remove them".into()
        } else {
            return Ok(());
        };
        Err(format!(
            "{self} would guard next to nothing, since {slip}. If it is meant as it stands, put \
             a backslash before its punctuation"
        ))
    }
}

/// A valid guard, and the names that it misses although they look like the ones it was meant for.
pub struct NearMisses<'a> {
    guard: &'a Glob,
    /// `billing`, of `billing` or `billing.*`.
    stem: Option<&'a [u8]>,
    start: Vec<u8>,
}

impl<'a> NearMisses<'a> {
    pub fn of(guard: &'a Glob) -> Self {
        let text = &guard.text().0[..];
        let start = guard.literal_start();
        let stem = text.strip_suffix(b".*").unwrap_or(text);
        Self { guard, stem: start.starts_with(stem).then_some(stem), start }
    }

    /// The pattern that would spare `key`, which the guard does not match, if it is a near miss.
    pub fn better_guard(&self, key: &[u8]) -> Option<Name> {
        let next = self.stem.and_then(|stem| key.strip_prefix(stem)?.first());
        if let Some((stem, next)) = self.stem.zip(next.filter(|next| SEPARATORS.contains(next))) {
            return Some(Name([stem, &[*next, b'*']].concat()));
        }
        let mut places = memchr::memchr_iter(*self.start.first()?, key);
        let is_after_a_prefix = |at: &usize| {
            *at > 0 && SEPARATORS.contains(&key[at - 1]) && self.guard.matches(&key[*at..])
        };
        places.find(is_after_a_prefix)?;
        Some(Name([b"*", &self.guard.text().0[..]].concat()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(text: &str) -> Result<(), String> {
        Glob::try_from(Name(text.into())).unwrap().check_as_guard()
    }

    #[test]
    fn a_guard_that_would_guard_nothing_is_refused_with_its_cause() {
        for (text, cause) in [
            ("billing:", "write billing:*"),
            ("billing_", "write billing_*"),
            ("app/billing/", "prefix"),
            ("billing:%", "write billing:*"),
            ("^billing:", "regular expression"),
            ("billing:.*", "regular expression"),
            ("*:lock$", "regular expression"),
            (r"user:\d+", "regular expression"),
            ("(a|b):*", "regular expression"),
            ("a:*,b:*", "several"),
            ("a:* b:*", "several"),
            (" billing:*", "space"),
            ("'billing:*'", "quotes"),
            ("\"billing:*\"", "quotes"),
            ("“billing:*”", "quotes"),
            ("[\"billing:*\"]", "quotes"),
            ("billing:*\u{a0}", "invisible"),
            ("billing:*\u{200b}", "invisible"),
            ("billing:*\r", "invisible"),
            ("a:*\nb:*", "several"),
            ("a:1,a:2", "several"),
            (r"\xac\xed*", "--quoted-exclude"),
        ] {
            assert!(check(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn real_guards_and_escaped_ones_pass() {
        for text in [
            "billing:*",
            "user:1",
            "*:",
            "billing.*",
            "\\\"user:*\"",
            "a*\\\u{a0}",
            r"billing\:",
            r"\^a*",
            r"a\\d*",
        ] {
            assert_eq!(check(text), Ok(()), "{text}");
        }
    }

    #[test]
    fn a_near_miss_gets_the_pattern_that_would_spare_it() {
        for (guard, key, better) in [
            ("billing", "billing:1", Some("billing:*")),
            ("billing.*", "billing:1", Some("billing:*")),
            ("T:keep:*", "MySite:T:keep:1", Some("*T:keep:*")),
            ("user:1", "user:12", None),
            ("T:*", "MySite:AT:1", None),
            ("*:lock", "a:lock:1", None),
        ] {
            let guard = Glob::try_from(Name(guard.into())).unwrap();
            let found = NearMisses::of(&guard).better_guard(key.as_bytes());
            assert_eq!(found, better.map(|it| Name(it.into())), "{guard}");
        }
    }
}
