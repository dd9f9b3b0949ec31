//! A dry run or a sample: finds which keys meet the whole selection, and changes none.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::screen::{Screen, unprotected};
use super::sweep::Sweep;
use crate::control::Hold;
use crate::jobs::condition::Inspector;
use crate::jobs::interrupt::Interrupt;
use crate::jobs::operation::Operation;
use crate::jobs::paced::PacedConnection;
use crate::jobs::round::{Item, Round};

pub(super) struct Preview {
    pub sweep: Arc<Sweep>,
    pub screen: Screen,
    /// `None` for keys from a backup, which need not be on the server.
    pub inspector: Option<Inspector>,
    pub operation: Box<dyn Operation>,
}

impl Preview {
    pub(super) fn preferred_batch(&self, connection: &PacedConnection) -> usize {
        let inspected = self.inspector.as_ref().map(|it| it.preferred_batch(connection));
        self.operation.preferred_batch(connection).or(inspected).unwrap_or(1)
    }

    pub(super) async fn handle(
        &mut self,
        mut items: Vec<Item>,
        connection: &mut PacedConnection,
        round: &mut Round,
    ) -> Result<(), Interrupt> {
        let job = &self.sweep.job;
        if self.sweep.plan.heeds_protection() {
            items = unprotected(items, &job.protection(), round);
        }
        items = self.screen.by_record(items, round);
        let mut matches = Vec::new();
        while !items.is_empty() {
            let size = job.await_rate(items.len(), &connection.pace).await?;
            let mut batch = items.split_off(items.len() - size);
            if let Some(inspector) = &mut self.inspector {
                let outcomes = inspector.judge(&batch, connection).await?;
                batch = round.sift(batch, outcomes);
            }
            batch = self.screen.by_replicas(batch, round).await?;
            let outcomes = self.operation.preview(&batch, connection, round).await?;
            matches.extend(round.sift(batch, outcomes));
        }
        if self.sweep.sample.is_some() {
            round.tally.previewed += matches.len() as u64;
            return Ok(());
        }
        // Nothing may cut the round short once its keys are counted and logged.
        while !job.recorder.log(&[])? {
            connection.pace.hold(Hold::LogBehind).await?;
        }
        let found = matches.len();
        matches.truncate(self.sweep.count_towards_limit(found));
        round.tally.previewed += matches.len() as u64;
        connection.pace.gauges.matched.fetch_add(matches.len() as u64, Relaxed);
        job.recorder.record().report.add_examples(matches.iter().map(|item| &item.key[..]));
        job.recorder.log(&matches)?;
        if matches.len() < found { Err(Interrupt::LimitReached) } else { Ok(()) }
    }
}
