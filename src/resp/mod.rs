//! Finds frame boundaries in bytes that pass through, and pairs requests with replies.
//!
//! Nothing here needs a whole value in memory, or touches a socket or clock. Only a command that
//! can block costs an allocation.

mod command;
mod header;
mod pairing;
mod replies;
mod requests;
mod words;

pub use command::{BlockingCommands, Listing, is_known_to_block};
pub use pairing::{BlockedRequest, Blocking, Db, Pairing, Requests, Standing};
pub use replies::{FrameKind, ReplyFramer};
pub use requests::{Arguments, RequestFramer};
pub use words::Words;

/// The stream holds something whose end cannot be told. No later frame can be trusted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Unframed;
