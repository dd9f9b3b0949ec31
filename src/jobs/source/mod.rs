//! Where keys come from. Every way to cut up a keyspace gives `Part`s with a cursor each.

mod fetch;
mod layout;
mod list;
mod part;
mod scan;

pub(super) use fetch::{Fetcher, Input};
pub(super) use layout::CursorKind;
pub(super) use list::import_list;
pub(super) use part::Part;
pub(super) use scan::ScanSettings;
