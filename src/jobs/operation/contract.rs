//! What an operation is. It may read through its connection, but it only describes a change: the
//! gate sends that.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;

use super::headroom::Headroom;
use crate::jobs::condition::Conditions;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::paced::{PacedConnection, Slice};
use crate::jobs::round::{Item, Outcome, Round};
use crate::upstream::{Fault, Reply};

/// What an operation must know about the shard that it works on.
#[derive(Debug, Clone)]
pub struct Site {
    pub capabilities: Capabilities,
    pub conditions: Conditions,
    pub(super) headroom: Arc<Headroom>,
}

#[derive(Debug, Clone, Copy)]
pub struct Capabilities {
    pub is_cluster: bool,
    /// The number of GeminiDB's partitions, or 0.
    pub partitions: usize,
}

impl Site {
    pub fn new(capabilities: Capabilities, conditions: Conditions) -> Self {
        Self { capabilities, conditions, headroom: Arc::default() }
    }
}

#[async_trait]
pub trait Operation: Send {
    /// The most keys that it can use at once, if there is a bound.
    fn preferred_batch(&self, _connection: &PacedConnection) -> Option<usize> {
        None
    }

    /// Says what would become of each of `items`, which meet the conditions. Changes nothing.
    async fn preview(
        &mut self,
        items: &[Item],
        _connection: &mut PacedConnection,
        _round: &mut Round,
    ) -> Result<Vec<Outcome>, Interrupt> {
        Ok(vec![Outcome::Taken; items.len()])
    }
}

#[async_trait]
pub trait Change: Operation {
    fn effect(&self) -> Effect;

    /// Reads what the change needs first. Only the items that are taken go on to `pack`.
    async fn prepare(
        &mut self,
        items: &mut [Item],
        _connection: &mut PacedConnection,
    ) -> Result<Vec<Outcome>, Interrupt> {
        Ok(vec![Outcome::Taken; items.len()])
    }

    /// Adds the commands that change `items`, each if it meets the conditions. With `is_exact`,
    /// their replies must tell which keys were missing, and not only how many.
    fn pack(&mut self, items: &[Item], is_exact: bool, slice: &mut Slice, now: Instant);

    /// Reads the replies to those commands.
    fn read(&mut self, items: &mut [Item], replies: Vec<Reply>) -> Answers;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Effect {
    pub deletes: bool,
    pub met_again: MetAgain,
    /// A key's name is enough to try its change again.
    pub needs_only_names: bool,
    /// What `prepare` has found holds only for a moment.
    pub is_perishable: bool,
}

/// How a key looks to the operation that has already changed it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MetAgain {
    Missing,
    Existing,
    Uncounted,
}

#[derive(Debug)]
pub struct Answers {
    /// One for each item.
    pub outcomes: Vec<Outcome>,
    /// How many of the `Taken` were in fact missing. One UNLINK of many does not say which.
    pub vanished: u64,
    /// What kept some of the keys from being dealt with.
    pub interrupt: Option<Interrupt>,
}

impl Answers {
    pub fn all(outcome: Outcome, items: usize, interrupt: Option<Interrupt>) -> Self {
        Self { outcomes: vec![outcome; items], vanished: 0, interrupt }
    }

    pub(super) fn set(&mut self, group: &[usize], outcome: &Outcome) {
        for index in group {
            self.outcomes[*index] = outcome.clone();
        }
    }

    pub(super) fn stop(&mut self, interrupt: impl Into<Interrupt>) {
        self.interrupt = Some(interrupt.into().or_graver(self.interrupt.take()));
    }
}

/// Keeps reads on this connection from resetting idle times. False where the server cannot.
pub async fn leave_untouched(connection: &mut PacedConnection) -> Result<bool, Fault> {
    let reply = connection.unpaced.call_if_allowed::<()>(&["CLIENT", "NO-TOUCH", "ON"]).await?;
    Ok(reply.is_some())
}

/// A name that no key has, for a command that is sent only to see how the server takes it.
pub fn absent_key() -> String {
    format!("slacktide-check-{:032x}", fastrand::u128(..))
}
