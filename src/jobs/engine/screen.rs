//! What rules a key out before its primary is asked: `protect`, the backup's own record of it, and
//! the replicas that have read it.

use crate::jobs::condition::{Conditions, Inspector};
use crate::jobs::interrupt::Interrupt;
use crate::jobs::paced::PacedConnection;
use crate::jobs::round::{Item, Outcome, Round};
use crate::keys::{Glob, Name};

pub(super) struct Screen {
    /// For keys from a backup, which are judged as they were when they were dumped.
    pub dump_conditions: Option<Conditions>,
    pub replicas: Vec<(Inspector, PacedConnection)>,
}

impl Screen {
    pub(super) fn by_record(&self, mut items: Vec<Item>, round: &mut Round) -> Vec<Item> {
        let Some(conditions) = &self.dump_conditions else { return items };
        let judge =
            |item: &Item| item.dump.as_ref().map_or(Outcome::Unfit, |it| conditions.judge_dump(it));
        let outcomes = items.iter().map(judge).collect();
        items = round.sift(items, outcomes);
        for item in items.iter().filter(|item| item.is_in_doubt) {
            round.tally.in_doubt += 1;
            round.first_in_doubt.get_or_insert_with(|| Name::example(&item.key));
        }
        items
    }

    pub(super) async fn by_replicas(
        &mut self,
        mut items: Vec<Item>,
        round: &mut Round,
    ) -> Result<Vec<Item>, Interrupt> {
        for (inspector, connection) in &mut self.replicas {
            let mut outcomes = inspector.judge(&items, connection).await?;
            // Whether a key exists is for its primary to say.
            for outcome in outcomes.iter_mut().filter(|outcome| **outcome == Outcome::Missing) {
                *outcome = Outcome::Taken;
            }
            items = round.sift(items, outcomes);
        }
        Ok(items)
    }
}

pub(super) fn unprotected(mut items: Vec<Item>, protect: &[Glob], round: &mut Round) -> Vec<Item> {
    let is_protected = |item: &mut Item| protect.iter().any(|glob| glob.matches(&item.key));
    for item in items.extract_if(.., is_protected) {
        round.count(&item.key, Outcome::Protected);
    }
    items
}
