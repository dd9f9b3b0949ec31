//! Key names as bytes: how they are written, matched and selected.

mod glob;
mod list;
mod matcher;
mod name;
mod selection;
mod set;

pub use glob::{Glob, push_literal};
pub use list::{ListError, ListReader};
pub use matcher::{Matcher, Verdict};
pub use name::{Name, printable, write_line};
pub use selection::{KeyType, Selection};

pub use set::KeySet;

/// A key's name.
pub type Key = Vec<u8>;
