//! Cuts a key's name into words, and tells ids from names by their looks.

const SEPARATORS: &[u8] = b":_/.-";
/// No person names a thing with a longer word.
const LONGEST_NAME: usize = 48;
const UUID: [usize; 5] = [8, 4, 4, 4, 12];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Word<'a> {
    pub text: &'a [u8],
    /// `None` at the end of the key.
    pub separator: Option<u8>,
}

impl Word<'_> {
    pub(super) fn is_id(&self) -> bool {
        let text = self.text.strip_prefix(b"{").unwrap_or(self.text);
        let text = text.strip_suffix(b"}").unwrap_or(text);
        let is_number = !text.is_empty() && text.iter().all(u8::is_ascii_digit);
        is_number
            || text.len() > LONGEST_NAME
            || (text.len() >= 8 && is_hex(text))
            || uuid_length(text) == Some(text.len())
    }
}

pub(super) fn is_hex(text: &[u8]) -> bool {
    !text.is_empty() && text.iter().all(u8::is_ascii_hexdigit)
}

fn uuid_length(text: &[u8]) -> Option<usize> {
    let groups = text.get(..36)?.split(|byte| *byte == b'-');
    groups.map(|group| is_hex(group).then_some(group.len())).eq(UUID.map(Some)).then_some(36)
}

/// The last word has no separator, and may be empty.
pub(super) fn words(key: &[u8]) -> impl Iterator<Item = Word<'_>> {
    let mut rest = Some(key);
    std::iter::from_fn(move || {
        let text = rest?;
        let brace = usize::from(text.starts_with(b"{"));
        let skipped = uuid_length(&text[brace..]).unwrap_or(0);
        let end = text[skipped..]
            .iter()
            .position(|byte| SEPARATORS.contains(byte))
            .map(|at| skipped + at);
        rest = end.map(|end| &text[end + 1..]);
        Some(Word { text: &text[..end.unwrap_or(text.len())], separator: end.map(|end| text[end]) })
    })
}
