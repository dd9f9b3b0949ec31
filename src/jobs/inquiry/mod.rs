//! Questions that a job asks before or after its sweep. None changes a key.

mod list_doubts;
mod no_match;
mod primary;
mod rights;

pub(super) use list_doubts::settle_list_doubts;
pub(super) use no_match::explain_no_match;
pub(super) use rights::check_rights;
