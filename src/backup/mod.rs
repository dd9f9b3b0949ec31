//! The backup file. docs/undo.md has the format.

mod dump;
mod error;
mod file;
mod frame;
mod reader;
mod survey;
#[cfg(test)]
mod tests;
mod writer;

pub use dump::{Dump, Encoding};
pub use error::BackupError;
pub use frame::{Fate, Header};
pub use reader::{Entry, OnDamage, Reader};
pub use writer::{Copies, Writer};
