//! Which keys a job is about. One definition serves the flags, the API and the state files.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use clap::builder::{OsStringValueParser, TypedValueParser};
use serde::{Deserialize, Serialize};

use super::{CommandLine, Glob, KeyType, ListFormat, Name, Piece};
use crate::units::{Size, Span};

/// The server's idle clock wraps after 2^24 seconds.
const IDLE_WRAP_DAYS: u64 = 194;

#[derive(Debug, Default, Clone, PartialEq, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Selection")]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    /// Keys that start with this text, taken literally (repeatable)
    #[arg(long, value_name = "TEXT", value_parser = OsStringValueParser::new().map(name))]
    pub prefix: Vec<Name>,
    /// Keys that match this glob: * ? [a-z] [^a], and \ to escape (repeatable)
    #[arg(long = "match", value_name = "GLOB", value_parser = glob_parser())]
    #[serde(rename = "match")]
    pub patterns: Vec<Glob>,
    /// The keys in this file: one a line, as --log and redis-cli write them, or a CSV or TSV table; - is stdin
    #[arg(long, value_name = "FILE")]
    pub keys_from: Option<PathBuf>,
    /// The table's column that has the keys: its heading, or its number if there is no header [default: key]
    #[arg(long, value_name = "NAME")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
    /// How to read the list, where a line can be read two ways
    #[arg(long, value_name = "FORMAT")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub list_format: Option<ListFormat>,
    /// Every key
    #[arg(long)]
    pub all: bool,
    /// Leave out keys that match this glob (repeatable)
    #[arg(long, value_name = "GLOB", value_parser = glob_parser())]
    pub exclude: Vec<Glob>,
    /// Only keys of this type: string, list, set, zset, hash, stream, or any other that TYPE gives
    #[arg(long = "type", value_name = "TYPE")]
    #[serde(rename = "type")]
    pub key_type: Option<KeyType>,
    /// Only keys that have no TTL
    #[arg(long)]
    pub no_ttl: bool,
    /// Only keys that nobody has used for this long, such as 30d
    #[arg(long, value_name = "TIME")]
    pub idle_over: Option<Span>,
    /// Go on with --idle-over where the server's idle times may make a used key look idle
    #[arg(long)]
    pub trust_idle: bool,
    /// Only keys that take more memory than this, such as 1MB
    #[arg(long, value_name = "SIZE")]
    pub larger_than: Option<Size>,
    /// The database [default: the one in the upstream URL, or 0]
    #[arg(long, value_name = "N")]
    pub db: Option<u32>,
}

/// The selection's names in a spelling that gets any byte through a shell.
#[derive(Debug, Default, Clone, clap::Args)]
#[command(next_help_heading = "Selection")]
pub struct QuotedFlags {
    /// As --prefix, with the escapes that names are shown with, such as '\xac\xed\x00'
    #[arg(long, value_name = "TEXT", value_parser = quoted_parser())]
    quoted_prefix: Vec<Name>,
    /// As --match, with those escapes
    #[arg(long, value_name = "GLOB", value_parser = quoted_parser().try_map(Glob::try_from))]
    quoted_match: Vec<Glob>,
    /// As --exclude, with those escapes
    #[arg(long, value_name = "GLOB", value_parser = quoted_parser().try_map(Glob::try_from))]
    quoted_exclude: Vec<Glob>,
}

impl QuotedFlags {
    pub fn add_to(self, mut select: Selection) -> Selection {
        select.prefix.extend(self.quoted_prefix);
        select.patterns.extend(self.quoted_match);
        select.exclude.extend(self.quoted_exclude);
        select
    }
}

fn quoted_parser() -> impl TypedValueParser<Value = Name> {
    OsStringValueParser::new().try_map(|argument| Name::from_quoted(&argument.into_vec()))
}

fn name(argument: OsString) -> Name {
    Name(argument.into_vec())
}

fn glob_parser() -> impl TypedValueParser<Value = Glob> {
    OsStringValueParser::new().try_map(|argument| Glob::try_from(name(argument)))
}

impl Selection {
    /// Whether the selection says where its keys come from.
    pub fn names_keys(&self) -> bool {
        self.all || self.has_patterns() || self.keys_from.is_some()
    }

    pub(super) fn has_patterns(&self) -> bool {
        !self.prefix.is_empty() || !self.patterns.is_empty()
    }

    /// Whether a key's name is not enough to decide on it.
    pub fn has_conditions(&self) -> bool {
        self.no_ttl
            || self.key_type.is_some()
            || self.idle_over.is_some()
            || self.larger_than.is_some()
    }

    /// `--idle-over` in whole seconds. The server's idle clock ticks in seconds and can show one too
    /// many, so a key must show more than this.
    pub fn idle_seconds(&self) -> Option<u64> {
        self.idle_over.map(|idle| idle.get().as_nanos().div_ceil(1_000_000_000) as u64)
    }

    pub fn is_everything(&self) -> bool {
        self.all && self.exclude.is_empty() && !self.has_conditions()
    }

    /// Its conditions, exclusions and db, for other names.
    #[must_use]
    pub fn without_names(&self) -> Self {
        Self {
            all: false,
            prefix: Vec::new(),
            patterns: Vec::new(),
            keys_from: None,
            column: None,
            list_format: None,
            ..self.clone()
        }
    }

    /// Whether it names every key of that shape.
    pub fn covers(&self, pieces: &[Piece]) -> bool {
        let start: Vec<u8> = pieces.iter().map_while(|piece| *piece).collect();
        self.all
            || self.prefix.iter().any(|prefix| start.starts_with(&prefix.0))
            || self.patterns.iter().any(|pattern| pattern.covers(pieces))
    }

    /// Refuses a selection that is likely a slip.
    pub fn check(&self) -> Result<(), String> {
        if !self.names_keys() {
            return Err("say which keys: --prefix, --match, --keys-from or --all".into());
        }
        if self.prefix.iter().any(|prefix| prefix.0.is_empty()) && !self.all {
            return Err(
                "the prefix is empty (an unset shell variable?); --all selects every key".into()
            );
        }
        let sweeping = self.patterns.iter().find(|pattern| pattern.matches_everything());
        if let Some(pattern) = sweeping.filter(|_| !self.all) {
            return Err(format!(
                "the pattern {pattern} matches every key; --all selects every key"
            ));
        }
        let narrows = self.keys_from.is_some()
            || self.prefix.iter().any(|prefix| !prefix.0.is_empty())
            || self.patterns.iter().any(|pattern| !pattern.matches_everything());
        if self.all && narrows {
            return Err(
                "--all selects every key, so it cannot go with a prefix, pattern or list".into()
            );
        }
        if self.keys_from.is_some() && self.has_patterns() {
            return Err(
                "--keys-from cannot go with --prefix or --match; --exclude can narrow a list"
                    .into(),
            );
        }
        if self.keys_from.is_none() && (self.column.is_some() || self.list_format.is_some()) {
            return Err("--column and --list-format go with --keys-from".into());
        }
        if self.idle_over.is_some_and(|idle| idle.get().as_secs() >= IDLE_WRAP_DAYS * 86_400) {
            return Err(format!(
                "--idle-over must be under {IDLE_WRAP_DAYS}d, where the server's idle clock wraps"
            ));
        }
        Ok(())
    }

    /// The flags that give this selection.
    pub fn flags(&self) -> CommandLine {
        let Self {
            prefix,
            patterns,
            keys_from,
            column,
            list_format,
            all,
            exclude,
            key_type,
            no_ttl,
            idle_over,
            trust_idle,
            larger_than,
            db,
        } = self;
        CommandLine::default()
            .names("prefix", prefix)
            .names("match", patterns.iter().map(Glob::text))
            .path("keys-from", keys_from.as_deref())
            .option("column", column.as_ref())
            .option("list-format", list_format.map(ListFormat::name))
            .switch("all", *all)
            .names("exclude", exclude.iter().map(Glob::text))
            .option("type", *key_type)
            .switch("no-ttl", *no_ttl)
            .option("idle-over", *idle_over)
            .switch("trust-idle", *trust_idle)
            .option("larger-than", *larger_than)
            .option("db", *db)
    }
}
