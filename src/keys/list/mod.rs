//! Key lists. `import` reads one in any form that people have, and `reader` reads slacktide's own.

mod doubt;
mod import;
mod line;
mod reader;
mod table;
#[cfg(test)]
mod tests;

pub use doubt::{Doubt, DoubtKind};
pub use import::{ListSink, import};
pub use line::ListFormat;
pub use reader::{ListError, ListReader};
