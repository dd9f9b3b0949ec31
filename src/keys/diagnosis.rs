//! Why a selection has matched nothing, judged by some names that are stored.

use std::collections::BTreeMap;

use super::glob::push_literal;
use super::name::SEPARATORS;
use super::slips::{has_byte_escape, is_regex_like};
use super::{CommandLine, Glob, Key, Matcher, Name, Selection, Verdict};

const EXAMPLES: usize = 5;
/// No client library adds more.
const LONGEST_ADDED_PREFIX: usize = 200;

/// A name for each of the most common first words, and then any.
pub fn varied_examples(stored: &[Key]) -> Vec<Name> {
    let mut kinds: BTreeMap<&[u8], (usize, &Key)> = BTreeMap::new();
    for key in stored {
        kinds.entry(first_word(key)).or_insert((0, key)).0 += 1;
    }
    let mut kinds: Vec<(usize, &Key)> = kinds.into_values().collect();
    kinds.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
    let mut examples = Vec::new();
    for key in kinds.into_iter().map(|(_, key)| key).chain(stored) {
        if examples.len() < EXAMPLES && !examples.contains(&Name::example(key)) {
            examples.push(Name::example(key));
        }
    }
    examples
}

/// With its separator.
fn first_word(key: &[u8]) -> &[u8] {
    key.split_inclusive(|byte| SEPARATORS.contains(byte)).next().unwrap_or_default()
}

/// `listed` are the first keys of the selection's list, if it has one.
pub fn likely_cause(select: &Selection, listed: &[Key], stored: &[Key]) -> Option<String> {
    if select.keys_from.is_some() {
        return prefix_that_the_list_lacks(listed.first()?, stored);
    }
    let names = by_names(select.prefix.clone(), select.patterns.clone());
    if let Some(key) = first_match(&names, stored) {
        let key = Name::example(key);
        return Some(format!(
            "names such as {key} match, but the other options or `protect` rule them out"
        ));
    }
    let slip = select.prefix.iter().find_map(|prefix| slip_in_prefix(&prefix.0, stored));
    slip.or_else(|| select.patterns.iter().find_map(|pattern| slip_in_pattern(pattern, stored)))
        .or_else(|| other_case(&names, stored))
        .or_else(|| {
            let spared = Selection { exclude: select.exclude.clone(), ..names.clone() };
            prefix_that_a_library_adds(&spared, stored, |added, key| {
                format!(", and {} would match {key}", flags_behind(added, select))
            })
        })
}

fn by_names(prefix: Vec<Name>, patterns: Vec<Glob>) -> Selection {
    Selection { prefix, patterns, ..Selection::default() }
}

fn by_prefix(prefix: &[u8]) -> Selection {
    by_names(vec![Name(prefix.into())], Vec::new())
}

fn by_pattern(pattern: &[u8]) -> Option<Selection> {
    Some(by_names(Vec::new(), vec![Name(pattern.into()).try_into().ok()?]))
}

fn first_match<'a>(select: &Selection, stored: &'a [Key]) -> Option<&'a Key> {
    let matcher = Matcher::new(select, &[]);
    stored.iter().find(|key| matcher.judge(key) == Verdict::Selected)
}

/// A correction is offered only where it is seen to match, and takes less than every key.
fn advice(corrected: Option<Selection>, stored: &[Key]) -> Option<String> {
    let corrected = corrected.filter(|it| it.check().is_ok())?;
    let key = Name::example(first_match(&corrected, stored)?);
    Some(format!(", and {} would match {key}", corrected.flags()))
}

fn slip_in_prefix(prefix: &[u8], stored: &[Key]) -> Option<String> {
    let advise = |corrected| advice(corrected, stored).unwrap_or_default();
    if has_byte_escape(prefix) {
        let corrected = Name::from_quoted(prefix).ok().map(|name| by_prefix(&name.0));
        Some(format!("only --quoted-prefix reads escapes such as \\x00{}", advise(corrected)))
    } else if is_regex_like(prefix) {
        let corrected = glob_for_regex(prefix);
        Some(format!(
            "--prefix is taken literally, not as a regular expression{}",
            advise(corrected)
        ))
    } else if prefix.contains(&b'*') {
        let start = prefix.strip_suffix(b"*").unwrap_or(prefix);
        let corrected = if start.contains(&b'*') {
            by_pattern(&[start, b"*"].concat())
        } else {
            Some(by_prefix(start))
        };
        Some(format!("--prefix is taken literally, so its * is no wildcard{}", advise(corrected)))
    } else {
        let advice = advice(Some(by_prefix(unwrapped(prefix))), stored)?;
        Some(format!("the quotes or spaces around the prefix are part of it{advice}"))
    }
}

fn slip_in_pattern(pattern: &Glob, stored: &[Key]) -> Option<String> {
    const NO_REGEX: &str = "--match takes a glob, not a regular expression";
    let text = &pattern.text().0[..];
    let as_glob = advice(glob_for_regex(text), stored);
    if has_byte_escape(text) {
        let corrected = Name::from_quoted(text).ok().and_then(|name| by_pattern(&name.0));
        let advice = advice(corrected, stored).unwrap_or_default();
        Some(format!("only --quoted-match reads escapes such as \\x00{advice}"))
    } else if is_regex_like(text) {
        let by_list = ". To select by one, filter a dry run's --log, and give that to --keys-from";
        Some(format!("{NO_REGEX}{}", as_glob.as_deref().unwrap_or(by_list)))
    } else if let Some(name) = pattern.only_name() {
        let advice = advice(Some(by_prefix(&name)), stored)?;
        Some(format!("--match with no * takes only that one name{advice}"))
    } else if let Some(advice) = advice(by_pattern(unwrapped(text)), stored) {
        Some(format!("the quotes or spaces around the pattern are part of it{advice}"))
    } else {
        let has_any_run = memchr::memmem::find(text, b".*").is_some();
        Some(format!("{NO_REGEX}{}", as_glob.filter(|_| has_any_run)?))
    }
}

fn unwrapped(mut text: &[u8]) -> &[u8] {
    while let [b' ' | b'\t' | b'\r' | b'\'' | b'"', rest @ ..]
    | [rest @ .., b' ' | b'\t' | b'\r' | b'\'' | b'"'] = text
    {
        text = rest;
    }
    text
}

/// `None` where a glob could take names that the regular expression does not, as for `\d+`.
fn glob_for_regex(regex: &[u8]) -> Option<Selection> {
    let regex = str::from_utf8(regex.strip_prefix(b"^").unwrap_or(regex)).ok()?;
    let rest = regex.replace(".*", "").replace(".+", "").replace("\\d", "");
    if rest.contains(['*', '+', '?', '{', '(', '|', '\\']) {
        return None;
    }
    let mut glob = regex.strip_suffix('$').map_or(format!("{regex}*"), String::from);
    for (run, wildcard) in [(".*", "*"), (".+", "?*"), ("\\d", "[0-9]"), ("**", "*")] {
        glob = glob.replace(run, wildcard);
    }
    by_pattern(glob.as_bytes())
}

fn other_case(names: &Selection, stored: &[Key]) -> Option<String> {
    let lower = |name: &Name| Name(name.0.to_ascii_lowercase());
    let patterns = names.patterns.iter().filter_map(|glob| lower(glob.text()).try_into().ok());
    let lowered = by_names(names.prefix.iter().map(lower).collect(), patterns.collect());
    let matcher = Matcher::new(&lowered, &[]);
    let is_match = |key: &&Key| matcher.judge(&key.to_ascii_lowercase()) == Verdict::Selected;
    let key = Name::example(stored.iter().find(is_match).filter(|_| lowered.names_keys())?);
    Some(format!("upper and lower case differ, as in {key}"))
}

/// Each different text that stands before a part of a stored name that `names` would match.
fn added_prefixes<'a>(names: &Selection, stored: &'a [Key]) -> BTreeMap<&'a [u8], &'a Key> {
    let matcher = Matcher::new(names, &[]);
    let added_prefix = |key: &'a Key| {
        let mut starts = 1..key.len().min(LONGEST_ADDED_PREFIX);
        let is_start = |at: &usize| {
            !key[at - 1].is_ascii_alphanumeric() && matcher.judge(&key[*at..]) == Verdict::Selected
        };
        Some((&key[..starts.find(is_start)?], key))
    };
    stored.iter().filter_map(added_prefix).collect()
}

/// `advise` is asked only if there is one prefix: one of several may be production's.
fn prefix_that_a_library_adds(
    names: &Selection,
    stored: &[Key],
    advise: impl FnOnce(&[u8], Name) -> String,
) -> Option<String> {
    let mut found = added_prefixes(names, stored).into_iter();
    let (added, key) = found.next()?;
    Some(match found.next() {
        None => format!(
            "a client library may have put {} before the names{}",
            Name(added.into()),
            advise(added, Name::example(key))
        ),
        Some((_, other)) => format!(
            "such names are stored behind several prefixes, as in {} and {}. Add the one that \
             your client library uses, to any --exclude too",
            Name::example(key),
            Name::example(other)
        ),
    })
}

/// The selection's names and exclusions, with `added` before each.
fn flags_behind(added: &[u8], select: &Selection) -> CommandLine {
    let mut literal = Vec::new();
    for byte in added {
        push_literal(&mut literal, *byte);
    }
    let behind = |glob: &Glob| Name([&literal[..], &glob.text().0].concat());
    let prefixes: Vec<Name> =
        select.prefix.iter().map(|it| Name([added, &it.0].concat())).collect();
    let patterns: Vec<Name> = select.patterns.iter().map(behind).collect();
    let is_complete = |glob: &Glob| glob.text().0.starts_with(&literal);
    let exclude = select.exclude.iter();
    let exclude = exclude.map(|it| if is_complete(it) { it.text().clone() } else { behind(it) });
    CommandLine::default()
        .names("prefix", &prefixes)
        .names("match", &patterns)
        .names("exclude", &exclude.collect::<Vec<_>>())
}

fn prefix_that_the_list_lacks(listed: &Key, stored: &[Key]) -> Option<String> {
    let kin = by_prefix(first_word(listed));
    let advise = |_: &[u8], key| format!(", as in {key}, and the list lacks that");
    prefix_that_a_library_adds(&kin, stored, advise).filter(|_| first_match(&kin, stored).is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored() -> Vec<Key> {
        let names = [&b"CART:1"[..], b"user:1", b"user:2:cart", b"MySite:T:1", b"\xac\x00app:1"];
        names.map(Key::from).into()
    }

    #[test]
    fn each_slip_gets_its_cause_and_a_correction_that_matches() {
        let prefix = |text: &str| by_prefix(text.as_bytes());
        let pattern = |text: &str| by_pattern(text.as_bytes()).unwrap();
        for (select, expected) in [
            (prefix("user:*"), "no wildcard, and --prefix user: would match user:1"),
            (prefix("user:*:cart"), "--match 'user:*:cart*' would match user:2:cart"),
            (prefix("absent:*"), "so its * is no wildcard"),
            (prefix("'user:'"), "--prefix user: would"),
            (prefix("\\xac\\x00"), "and --quoted-prefix"),
            (prefix("cart:"), "case differ, as in CART:1"),
            (prefix("T:"), "--prefix MySite:T: would"),
            (prefix("user:"), "rule them out"),
            (pattern("^user:.*"), "regular expression, and --match 'user:*' would"),
            (pattern("user.*"), "regular expression, and --match 'user*' would"),
            (pattern("user:\\d$"), "--match 'user:[0-9]' would"),
            (pattern("^user:\\d+$"), "regular expression. To select by one"),
            (pattern("^user:[^:]*$"), "regular expression. To select by one"),
            (pattern("user:"), "--prefix user: would"),
            (pattern("T:*"), "put MySite: before the names, and --match 'MySite:T:*' would"),
        ] {
            let cause = likely_cause(&select, &[], &stored()).unwrap_or_default();
            assert!(cause.contains(expected), "{}: {cause}", select.flags());
        }
        assert_eq!(likely_cause(&prefix("absent:"), &[], &stored()), None);
        assert_eq!(likely_cause(&prefix("*"), &[], &stored()).unwrap().find("would"), None);
    }

    #[test]
    fn none_of_several_prefixes_is_chosen() {
        let stored = [b"prod:session:1".into(), b"staging:session:1".into()];
        let cause = likely_cause(&by_prefix(b"session:"), &[], &stored).unwrap();
        assert!(
            cause.contains("prod:session:1 and staging:session:1") && !cause.contains("--prefix")
        );
    }

    #[test]
    fn a_list_that_lacks_the_librarys_prefix_is_told_from_one_whose_keys_are_gone() {
        let list = Selection { keys_from: Some("list".into()), ..Selection::default() };
        let cause = |listed: &str| likely_cause(&list, &[listed.into()], &stored());
        assert!(cause("T:9").unwrap().contains("put MySite: before"));
        assert_eq!(cause("user:9"), None);
    }
}
