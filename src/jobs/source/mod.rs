//! Where keys come from. Every way to cut up a keyspace gives `Part`s with a cursor each.

mod fetch;
mod import;
mod layout;
mod list;
mod part;
mod repeats;
mod scan;

pub(super) use fetch::{Fetcher, Input};
pub(super) use import::{Imported, ListFiles, import_list};
pub(super) use layout::CursorKind;
pub(super) use part::Part;
pub(super) use scan::ScanSettings;
