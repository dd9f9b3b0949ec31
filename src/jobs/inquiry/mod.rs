//! Questions that a job asks before or after its sweep. None changes a key.

mod list_doubts;
mod no_match;
mod other_dbs;
mod primary;
mod rights;

pub(super) use list_doubts::settle_list_doubts;
pub(super) use no_match::{explain_no_match, explain_no_match_in_backup};
pub(super) use other_dbs::{MOST_OTHER_DBS, keys_in_other_dbs, weigh_other_dbs};
pub(super) use rights::check_rights;
