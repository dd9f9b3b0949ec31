//! The one place that every change passes. It applies `protect`, `--max-rate` and `--limit`, and
//! has each batch recorded before it is sent and after it is answered.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::HashSetExt;

use super::screen::{Screen, unprotected};
use crate::control::{Hold, Request, Sizer, Work};
use crate::jobs::interrupt::Interrupt;
use crate::jobs::job::Job;
use crate::jobs::operation::{Answers, Change, Effect};
use crate::jobs::paced::{
    LARGEST_BATCH, LARGEST_BATCH_BYTES, Pace, PacedConnection, Slice, Unanswered, even_share,
};
use crate::jobs::plan::Source;
use crate::jobs::round::{Item, Outcome, Round};
use crate::jobs::state::{Admission, Batch, Settlement};
use crate::keys::{Glob, Key};

/// What replication adds to each key, at most: a command of its own, with a TTL.
const REPLICATED_OVERHEAD: usize = 50;
/// What a replica or the server's memory has shown is asked again if a batch waits longer.
const EVIDENCE_LASTS: Duration = Duration::from_secs(1);
/// About how long a batch in flight takes.
const LIMIT_POLL: Duration = Duration::from_millis(1);
/// Up to this many keys, it costs a fraction of a second to be able to name any that is not found.
const SHORT_LIST: u64 = 100_000;

pub(super) struct Gate {
    job: Arc<Job>,
    change: Box<dyn Change>,
    pub effect: Effect,
    screen: Screen,
    sizer: Sizer,
    slice: Slice,
    has_met_missing: bool,
}

/// What a batch was checked against. It is sent only while that still holds.
struct Clearance {
    protect: Arc<[Glob]>,
    until: Option<Instant>,
}

impl Gate {
    pub(super) fn new(job: Arc<Job>, change: Box<dyn Change>, screen: Screen) -> Self {
        let effect = change.effect();
        Self {
            has_met_missing: false,
            job,
            change,
            effect,
            screen,
            sizer: Sizer::from_one_to(LARGEST_BATCH),
            slice: Slice::default(),
        }
    }

    pub(super) fn preferred_batch(&self, connection: &PacedConnection) -> usize {
        let useful = self.change.preferred_batch(connection).unwrap_or(usize::MAX);
        let allowance = connection.budget.allowance();
        let most =
            if self.effect.deletes { allowance.most_deletes } else { allowance.most_changes };
        self.sizer.size(allowance.slice).min(useful).min(most)
    }

    fn request(&self, items: &[Item], connection: &PacedConnection) -> Request {
        let work = if self.effect.deletes { Work::Delete } else { Work::Write };
        let bytes: usize = items.iter().map(|item| item.bytes() + REPLICATED_OVERHEAD).sum();
        connection.request(work, items.len(), bytes as u64, &self.sizer)
    }

    /// Tries again the keys whose reply was lost, as far as `is_here` says that they live here.
    /// They are paid for, so this must come before any other key can spend what is left.
    pub(super) async fn retry_doubts(
        &mut self,
        is_here: impl Fn(&[u8]) -> bool,
        connection: &mut PacedConnection,
    ) -> Result<(), Interrupt> {
        let keys: Vec<Key> = self
            .job
            .recorder
            .record()
            .ledger
            .doubts()
            .filter(|key| is_here(key))
            .cloned()
            .collect();
        if keys.is_empty() || !self.effect.needs_only_names {
            return Ok(());
        }
        let mut round = Round { overlaps: true, ..Round::default() };
        let items = keys.iter().cloned().map(Item::from).collect();
        let outcome = self.handle(items, connection, &mut round).await;
        self.job.recorder.record().ledger.drop_claim(round.tally.changed);
        outcome?;
        self.job.recorder.write_off(&keys)
    }

    /// Deals with all of `items`. After an error they are given again, from the last checkpoint.
    pub(super) async fn handle(
        &mut self,
        items: Vec<Item>,
        connection: &mut PacedConnection,
        round: &mut Round,
    ) -> Result<(), Interrupt> {
        let mut waiting = without_repeats(self.screen.by_record(items, round));
        let mut protect: Arc<[Glob]> = Arc::default();
        while !waiting.is_empty() {
            let latest = self.job.protection();
            if !Arc::ptr_eq(&protect, &latest) {
                protect = latest;
                waiting = unprotected(waiting, &protect, round);
                continue;
            }
            let wanted = self.next_size(&waiting, connection);
            let size = self.job.await_rate(wanted, &connection.pace).await?;
            let rest = waiting.split_off(size);
            let again = self.pass_batch(waiting, protect.clone(), connection, round).await?;
            waiting = again;
            waiting.sort_by_key(|item| Reverse(item.stage()));
            waiting.extend(rest);
        }
        Ok(())
    }

    fn next_size(&self, waiting: &[Item], connection: &PacedConnection) -> usize {
        let most = even_share(waiting.len(), self.preferred_batch(connection));
        let mut bytes = 0;
        let fits = |item: &&Item| {
            bytes += item.bytes();
            bytes <= LARGEST_BATCH_BYTES && item.stage() == waiting[0].stage()
        };
        waiting.iter().take(most).take_while(fits).count().max(1)
    }

    /// Gives the items that must come again.
    async fn pass_batch(
        &mut self,
        mut items: Vec<Item>,
        protect: Arc<[Glob]>,
        connection: &mut PacedConnection,
        round: &mut Round,
    ) -> Result<Vec<Item>, Interrupt> {
        let mut again = Vec::new();
        let outcomes = self.change.prepare(&mut items, connection).await?;
        let prepared_at = connection.pace.clock.now();
        items = self.sort_out(items, outcomes, round, &mut again);
        if items.is_empty() {
            return Ok(again);
        }
        connection.await_room(&self.request(&items, connection)).await?;
        items = self.screen.by_replicas(items, round).await?;
        if items.is_empty() {
            return Ok(again);
        }
        let screened_at = (!self.screen.replicas.is_empty()).then(|| connection.pace.clock.now());
        let evidence_from = self.effect.is_perishable.then_some(prepared_at).or(screened_at);
        let clearance = Clearance { protect, until: evidence_from.map(|at| at + EVIDENCE_LASTS) };

        let mut batch = admit(&self.job, &items, &connection.pace).await?;
        let unpaid = items.split_off(batch.size);
        let answers = match make_durable(&self.job, &mut batch, &items, connection).await {
            Ok(()) => self.send(&mut items, &clearance, round.overlaps, connection).await,
            Err(interrupt) => Answers::all(Outcome::Again, items.len(), Some(interrupt)),
        };
        let Answers { outcomes, vanished, interrupt } = answers;
        let settlements = outcomes.iter().map(settlement).collect();
        let (changed, recorded) = self.job.recorder.settle(batch, settlements, vanished);
        round.tally.changed += changed;
        round.tally.missing += vanished;
        round.passed_over += vanished;
        self.has_met_missing |= vanished > 0;
        connection.pace.gauges.matched.fetch_add(changed, Relaxed);
        connection.budget.counters().changed.fetch_add(changed, Relaxed);
        let taken = self.sort_out(items, outcomes, round, &mut again);
        self.job.recorder.record().report.add_examples(taken.iter().map(|item| &item.key[..]));
        again.extend(unpaid);
        match (recorded, interrupt) {
            (Err(unrecorded), interrupt) => Err(unrecorded.or_graver(interrupt)),
            (Ok(()), Some(interrupt)) => Err(interrupt),
            (Ok(()), None) => Ok(again),
        }
    }

    /// One UNLINK of many keys costs half as much, but does not say which of them were there.
    fn must_tell_missing_keys(&self, overlaps: bool) -> bool {
        let plan = &self.job.plan;
        let record = self.job.recorder.record();
        let is_list = plan.source == Source::List;
        let is_short = record.listed.is_some_and(|keys| keys <= SHORT_LIST);
        let lacks_examples = is_list && record.report.wants_missing_examples();
        record.ledger.has_doubts()
            || (plan.log.is_some() && (is_list || self.has_met_missing || overlaps))
            || (lacks_examples && (is_short || self.has_met_missing))
    }

    async fn send(
        &mut self,
        items: &mut [Item],
        clearance: &Clearance,
        overlaps: bool,
        connection: &mut PacedConnection,
    ) -> Answers {
        let job = &self.job;
        let clock = &job.host.clock;
        let is_exact = self.must_tell_missing_keys(overlaps);
        let request = self.request(items, connection);
        self.slice.clear();
        self.change.pack(items, is_exact, &mut self.slice, clock.now());
        connection.pace.gauges.batch.store(items.len(), Relaxed);

        let is_allowed = || {
            Arc::ptr_eq(&clearance.protect, &job.protection())
                && clearance.until.is_none_or(|until| clock.now() <= until)
        };
        let written =
            connection.write(&mut self.slice, &request, &mut self.sizer, &is_allowed).await;
        self.slice.clear();
        match written {
            Ok(replies) => self.change.read(items, replies),
            Err(Unanswered::MayHaveRun(fault)) => {
                Answers::all(Outcome::InDoubt, items.len(), Some(fault.into()))
            }
            Err(Unanswered::NeverSent(fault)) => {
                let halt = connection.pace.is_halted().then_some(Interrupt::Halted);
                Answers::all(Outcome::Again, items.len(), halt.or(fault.map(Interrupt::from)))
            }
        }
    }

    /// Gives the items that were taken, adds to `again` those to resend, and counts the others.
    fn sort_out(
        &self,
        items: Vec<Item>,
        outcomes: Vec<Outcome>,
        round: &mut Round,
        again: &mut Vec<Item>,
    ) -> Vec<Item> {
        if outcomes.iter().all(|outcome| *outcome == Outcome::Taken) {
            return items;
        }
        let mut taken = Vec::with_capacity(items.len());
        let record = self.job.recorder.record();
        for (item, outcome) in items.into_iter().zip(outcomes) {
            match outcome {
                Outcome::Taken => taken.push(item),
                Outcome::Again => again.push(item),
                // It looks as it would if the lost try had run, and counts as unconfirmed.
                Outcome::Missing | Outcome::Existing if record.ledger.is_in_doubt(&item.key) => {}
                other => round.count(&item.key, other),
            }
        }
        taken
    }
}

/// SCAN repeats keys when the table shrinks. A script checks all its keys before it changes any, so
/// it would change and count such a key twice.
fn without_repeats(mut items: Vec<Item>) -> Vec<Item> {
    let mut seen = foldhash::HashSet::with_capacity(items.len());
    let is_first: Vec<bool> = items.iter().map(|item| seen.insert(&item.key[..])).collect();
    let mut is_first = is_first.into_iter();
    items.retain(|_| is_first.next() == Some(true));
    items
}

async fn admit(job: &Job, items: &[Item], pace: &Pace) -> Result<Batch, Interrupt> {
    loop {
        match job.recorder.begin(items)? {
            Admission::Admitted(batch) => return Ok(batch),
            Admission::Wait => pace.sleep(LIMIT_POLL).await?,
            Admission::LogIsBehind => pace.hold(Hold::LogBehind).await?,
        }
    }
}

async fn make_durable(
    job: &Job,
    batch: &mut Batch,
    items: &[Item],
    connection: &mut PacedConnection,
) -> Result<(), Interrupt> {
    if !job.plan.syncs_each_batch() {
        return Ok(());
    }
    job.recorder.back_up(batch, items)?;
    let pace = &connection.pace;
    pace.await_shared_sync(connection.budget.allowance().slice).await?;
    let began = pace.clock.now();
    job.recorder.make_durable()?;
    pace.gauges.note_sync(pace.clock.now() - began);
    Ok(())
}

fn settlement(outcome: &Outcome) -> Settlement {
    match outcome {
        Outcome::Taken => Settlement::Changed,
        Outcome::InDoubt => Settlement::InDoubt,
        _ => Settlement::Unchanged,
    }
}
