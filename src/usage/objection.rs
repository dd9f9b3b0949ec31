//! Why `--if-unused` does not let a job go on.

use std::fmt;

use super::report::{Coverage, LiveUse};
use crate::units::roughly;

/// A message is one line. The report names more.
const NAMED_IN_MESSAGE: usize = 3;

#[derive(Debug, Clone, PartialEq)]
pub enum Objection {
    InUse(Box<LiveUse>),
    UnseenClients(Box<Coverage>),
    NoTraffic { seconds: f64 },
}

impl Objection {
    /// What stops a job at any time. A lack of traffic counts only at the end of the watch period.
    pub(super) fn to(seen: &LiveUse) -> Option<Self> {
        if seen.uses > 0 {
            return Some(Self::InUse(Box::new(seen.clone())));
        }
        let clients = seen.clients.as_ref()?;
        let is_acceptable = clients.is_complete() || clients.accept_unseen;
        (!is_acceptable).then(|| Self::UnseenClients(Box::new(clients.clone())))
    }
}

impl fmt::Display for Objection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InUse(seen) => write!(out, "the keys are in use: {seen}"),
            Self::UnseenClients(clients) => write!(
                out,
                "the watch {clients}. Not seen: {}. If you know that they do not use these keys, \
                 run the command again with --accept-unseen",
                clients.unseen_lines(NAMED_IN_MESSAGE).join("; ")
            ),
            Self::NoTraffic { seconds } => write!(
                out,
                "no traffic came through the proxy in {}, so --if-unused proves nothing",
                roughly(*seconds)
            ),
        }
    }
}

impl std::error::Error for Objection {}
