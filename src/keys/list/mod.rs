mod reader;

pub use reader::{ListError, ListReader};
