//! Key names as bytes: how they are written, matched and selected.

mod command_line;
mod diagnosis;
mod glob;
mod key_type;
mod list;
mod matcher;
mod name;
mod selection;
mod set;
mod slips;

pub use command_line::CommandLine;
pub use diagnosis::{likely_cause, varied_examples};
pub use glob::{Glob, Piece};
pub use key_type::KeyType;
pub use list::{Doubt, DoubtKind, ListError, ListFormat, ListReader, ListSink, import};
pub use matcher::{Matcher, Verdict};
pub use name::{Name, printable, write_line};
pub use selection::{QuotedFlags, Selection};
pub use set::KeySet;
pub use slips::NearMisses;

/// A key's name.
pub type Key = Vec<u8>;
