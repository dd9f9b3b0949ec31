//! Finds frame boundaries in bytes that pass through, and pairs requests with replies.
//!
//! Nothing here allocates per frame, needs a whole value in memory, or touches a socket or clock.

mod command;
mod header;
mod pairing;
mod replies;
mod requests;

pub use command::Listing;
pub use pairing::{Pairing, Requests, Standing};
pub use replies::{FrameKind, ReplyFramer};
pub use requests::{Arguments, RequestFramer};

/// The stream holds something whose end cannot be told. No later frame can be trusted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Unframed;
