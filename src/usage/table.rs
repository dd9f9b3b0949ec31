//! Which arguments of each command are keys, from the server's own COMMAND table.

use std::collections::HashMap;

use redis::{FromRedisValue, Value};

#[derive(Debug, Clone, PartialEq, Eq)]
enum Begin {
    Index(usize),
    /// After the first `word` from `from` on, or backwards from the end if `from` is negative.
    Keyword {
        word: Vec<u8>,
        from: i64,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Extent {
    /// To `last` after the beginning, or from the end if negative; there, only the first of `parts` parts.
    Range { last: i64, parts: usize },
    /// As many as the argument `count_at` after the beginning says, from `first` after it.
    Counted { count_at: usize, first: usize },
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct KeySpec {
    begin: Begin,
    extent: Extent,
    step: usize,
}

#[derive(Debug, Default)]
pub(super) struct Command {
    pub name: String,
    specs: Vec<KeySpec>,
    has_subcommands: bool,
}

#[derive(Debug, Default)]
pub struct KeyTable {
    commands: Vec<Command>,
    by_name: HashMap<Vec<u8>, usize>,
}

impl KeyTable {
    /// `entries` is the reply to COMMAND.
    pub fn new(entries: &[Value]) -> Self {
        let mut table = Self::default();
        entries.iter().for_each(|entry| table.add(entry).unwrap_or(()));
        table
    }

    fn add(&mut self, entry: &Value) -> Option<()> {
        let fields = entry.as_sequence()?;
        let name = text(fields.first()?)?.to_lowercase();
        let list = |index| fields.get(index).and_then(Value::as_sequence).unwrap_or_default();
        let mut specs: Vec<KeySpec> = list(8).iter().filter_map(key_spec).collect();
        if list(8).is_empty() {
            let [first, last, step] =
                [3, 4, 5].map(|index| fields.get(index).and_then(number).unwrap_or(0));
            let extent =
                Extent::Range { last: if last < 0 { last } else { last - first }, parts: 0 };
            specs.extend((first > 0).then_some(KeySpec {
                begin: Begin::Index(first as usize),
                extent,
                step: step as usize,
            }));
            specs.extend(movable_keys_before_7(&name));
        }
        // The server cannot describe where SORT stores, but the word is plain enough.
        if name == "sort" {
            specs.push(after_keyword(b"store", Extent::Range { last: 0, parts: 0 }));
        }
        self.by_name.insert(name.clone().into(), self.commands.len());
        self.commands.push(Command { name, specs, has_subcommands: !list(9).is_empty() });
        list(9).iter().try_for_each(|subcommand| self.add(subcommand))
    }

    /// Where `command` stands in the table.
    pub(super) fn find(&self, command: &[u8]) -> Option<usize> {
        self.by_name.get(&command.to_ascii_lowercase()).copied()
    }

    pub(super) fn resolve(&self, place: usize, second_word: Option<&[u8]>) -> &Command {
        let command = &self.commands[place];
        let subcommand = second_word.filter(|_| command.has_subcommands);
        let place =
            subcommand.and_then(|word| self.find(&[command.name.as_bytes(), b"|", word].concat()));
        place.map_or(command, |place| &self.commands[place])
    }
}

impl Command {
    /// The first key that `is_wanted` among `count` arguments, of which the command's name is the first.
    pub(super) fn find_key<'a>(
        &self,
        count: usize,
        argument: impl Fn(usize) -> &'a [u8],
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> Option<&'a [u8]> {
        self.specs.iter().find_map(|spec| {
            let places = spec.places(count, &argument)?;
            places.step_by(spec.step.max(1)).map(&argument).find(|key| is_wanted(key))
        })
    }
}

impl KeySpec {
    fn places<'a>(
        &self,
        count: usize,
        argument: impl Fn(usize) -> &'a [u8],
    ) -> Option<std::ops::Range<usize>> {
        let from_end = |offset: i64| count.checked_sub(offset.unsigned_abs() as usize);
        let begin = match &self.begin {
            Begin::Index(index) => *index,
            Begin::Keyword { word, from } => {
                let is_word = |index: &usize| argument(*index).eq_ignore_ascii_case(word);
                1 + if *from < 0 {
                    (1..=from_end(*from)?).rfind(is_word)
                } else {
                    (*from as usize..count).find(is_word)
                }?
            }
        };
        let (first, end) = match self.extent {
            Extent::Range { last, .. } if last >= 0 => (begin, begin + last as usize + 1),
            Extent::Range { last, parts: 0 | 1 } => (begin, from_end(last)? + 1),
            Extent::Range { parts, .. } => (begin, begin + count.checked_sub(begin)? / parts),
            Extent::Counted { count_at, first } => {
                let digits = argument(Some(begin + count_at).filter(|index| *index < count)?);
                let keys: usize = str::from_utf8(digits).ok()?.parse().ok()?;
                (begin + first, (begin + first).saturating_add(keys.saturating_mul(self.step)))
            }
        };
        Some(first..end.min(count))
    }
}

fn text(value: &Value) -> Option<String> {
    String::from_redis_value_ref(value).ok()
}

fn number(value: &Value) -> Option<i64> {
    i64::from_redis_value_ref(value).ok()
}

fn field<'a>(map: &'a Value, name: &str) -> Option<&'a Value> {
    map.as_map_iter()?
        .find(|(key, _)| text(key).is_some_and(|key| key == name))
        .map(|(_, value)| value)
}

fn key_spec(spec: &Value) -> Option<KeySpec> {
    // Sharded channels are routed like keys, and are none.
    if field(spec, "flags")?
        .as_sequence()?
        .iter()
        .any(|flag| text(flag).is_some_and(|flag| flag == "not_key"))
    {
        return None;
    }
    let (search, find) =
        (field(field(spec, "begin_search")?, "spec")?, field(field(spec, "find_keys")?, "spec")?);
    let of = |map, name| field(map, name).and_then(number);
    let begin = match of(search, "index") {
        Some(index) => Begin::Index(index as usize),
        None => Begin::Keyword {
            word: text(field(search, "keyword")?)?.into(),
            from: of(search, "startfrom")?,
        },
    };
    let extent = match of(find, "lastkey") {
        Some(last) => Extent::Range { last, parts: of(find, "limit")? as usize },
        None => Extent::Counted {
            count_at: of(find, "keynumidx")? as usize,
            first: of(find, "firstkey")? as usize,
        },
    };
    Some(KeySpec { begin, extent, step: of(find, "keystep")? as usize })
}

fn after_keyword(word: &[u8], extent: Extent) -> KeySpec {
    KeySpec { begin: Begin::Keyword { word: word.into(), from: 1 }, extent, step: 1 }
}

/// Before 7.0 the table says only that these commands' keys move.
fn movable_keys_before_7(name: &str) -> Option<KeySpec> {
    let counted = |index| KeySpec {
        begin: Begin::Index(index),
        extent: Extent::Counted { count_at: 0, first: 1 },
        step: 1,
    };
    Some(match name {
        "eval" | "evalsha" | "zunionstore" | "zinterstore" | "zdiffstore" => counted(2),
        "zunion" | "zinter" | "zdiff" => counted(1),
        "xread" | "xreadgroup" => after_keyword(b"streams", Extent::Range { last: -1, parts: 2 }),
        "migrate" => after_keyword(b"keys", Extent::Range { last: -1, parts: 0 }),
        "memory" => after_keyword(b"usage", Extent::Range { last: 0, parts: 0 }),
        _ => return None,
    })
}
