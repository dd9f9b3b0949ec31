//! What all shards of one sweep over a deployment share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::sample_run::SampleRun;
use crate::control::{Hold, Limit, Work};
use crate::jobs::interrupt::Interrupt;
use crate::jobs::job::Job;
use crate::jobs::operation::MetAgain;
use crate::jobs::paced::Gauges;
use crate::jobs::plan::Plan;
use crate::jobs::report::ShardReport;
use crate::jobs::round::Round;
use crate::jobs::source::{Input, Part, ScanSettings};
use crate::jobs::state::{Pass, Passes, Record};
use crate::keys::{KeyType, Matcher};
use crate::sample::SampleReport;
use crate::upstream::{Endpoint, Slots};

pub struct Sweep {
    pub(super) job: Arc<Job>,
    /// The job's own, or that of the sample before a dry run.
    pub(super) plan: Arc<Plan>,
    pub(super) matcher: Arc<Matcher>,
    pub(super) input: Option<Input>,
    pub(super) scan: Arc<ScanSettings>,
    pub(super) sample: Option<SampleRun>,
    pub(super) shards: Mutex<BTreeMap<Endpoint, Arc<Gauges>>>,
    /// A dry run's matches that lanes have counted and are about to commit.
    uncommitted_matches: Mutex<u64>,
    /// A reason to wait that is no one shard's.
    pub hold: Mutex<Option<Hold>>,
}

impl Sweep {
    pub fn new(
        job: Arc<Job>,
        plan: Arc<Plan>,
        matcher: Arc<Matcher>,
        input: Option<Input>,
    ) -> Self {
        let sample = plan.sample().map(|options| SampleRun::new(job.subject(), options));
        let mut scan = ScanSettings::default();
        // A sample must see the keys that do not match as well, to know their share.
        if sample.is_none() {
            scan.pattern = matcher.covering_pattern();
            // Some servers answer a type that they lack with an error. The conditions check any.
            scan.key_type = plan.select.key_type.filter(KeyType::is_classic);
        }
        Self {
            job,
            plan,
            matcher,
            input,
            scan: Arc::new(scan),
            sample,
            shards: Mutex::default(),
            uncommitted_matches: Mutex::default(),
            hold: Mutex::default(),
        }
    }

    fn passes_in<'a>(&self, record: &'a mut Record) -> &'a mut Passes {
        if self.sample.is_some() { &mut record.sample_passes } else { &mut record.passes }
    }

    pub(super) fn passes(&self) -> MappedMutexGuard<'_, Passes> {
        MutexGuard::map(self.job.recorder.record(), |record| self.passes_in(record))
    }

    /// Whether this is the job's own sweep, and not the sample before it.
    pub(super) fn is_reported(&self) -> bool {
        Arc::ptr_eq(&self.plan, &self.job.plan)
    }

    /// Counts up to `found` matches of a dry run, as far as `--limit` allows. They must be
    /// committed or abandoned.
    pub(super) fn count_towards_limit(&self, found: usize) -> usize {
        let Some(limit) = self.plan.limit else { return found };
        let passes = self.passes();
        let mut uncommitted = self.uncommitted_matches.lock();
        let left = limit.get().saturating_sub(passes.tally().previewed + *uncommitted);
        let allowed = left.min(found as u64);
        *uncommitted += allowed;
        allowed as usize
    }

    fn forget_uncommitted(&self, round: &Round) {
        if self.plan.limit.is_some() {
            *self.uncommitted_matches.lock() -= round.tally.previewed;
        }
    }

    /// Moves a part's checkpoint, with the counts of the round that got it there. Gives the slots
    /// that the pass still stands for, or `None` if it has been discarded.
    pub(super) fn commit(
        &self,
        (pass, index): (u64, usize),
        part: &Part,
        mut round: Round,
        met_again: MetAgain,
    ) -> Option<Slots> {
        let mut record = self.job.recorder.record();
        self.forget_uncommitted(&round);
        if self.passes_in(&mut record).get_mut(pass).is_none() {
            record.ledger.drop_claim(round.tally.changed);
            return None;
        }
        let tally = &mut round.tally;
        let looks_changed = match met_again {
            MetAgain::Missing => &mut tally.missing,
            MetAgain::Existing => &mut tally.existing,
            MetAgain::Uncounted => &mut 0,
        };
        let own_work = record.ledger.end_claim(tally.changed, *looks_changed);
        *looks_changed -= own_work;
        tally.changed += own_work;
        if own_work > 0 {
            round.missing_examples.clear();
        }
        let pass = self.passes_in(&mut record).get_mut(pass)?;
        pass.commit(index, part, &round);
        let slots = pass.slots.clone();
        if self.is_reported() {
            let report = &mut record.report;
            report.first_refusal = report.first_refusal.take().or(round.first_refusal);
            report.first_in_doubt = report.first_in_doubt.take().or(round.first_in_doubt);
            if report.is_from_list {
                report.add_missing_examples(round.missing_examples);
            }
        }
        for note in round.notes {
            record.note(note);
        }
        if let Some(sample) = &self.sample {
            // Under the record's lock, so that a sample that starts over gets none of these.
            sample.add(round.observations);
        }
        Some(slots)
    }

    /// A round has moved a part from `start` to `end`, or would have.
    pub(super) fn note_round(
        &self,
        pass: u64,
        (start, end): (&Part, &Part),
        round: &Round,
        is_cut_short: bool,
    ) {
        let mut record = self.job.recorder.record();
        let listed = record.listed.filter(|_| !self.plan.scans());
        if let Some(pass) = self.passes_in(&mut record).get_mut(pass) {
            pass.note_round((start, end), round, listed, is_cut_short);
        }
    }

    /// A round that is cut short keeps its changes, and loses its other counts.
    pub(super) fn abandon(&self, round: &Round) {
        self.job.recorder.record().ledger.drop_claim(round.tally.changed);
        self.forget_uncommitted(round);
    }

    pub(super) fn discard(&self, is_void: impl Fn(&Pass) -> bool) -> Result<(), Interrupt> {
        let mut record = self.job.recorder.record();
        let discarded = self.passes_in(&mut record).discard(is_void);
        if discarded.is_empty() {
            return Ok(());
        }
        record.note("a server changed during the job, so its keys were walked again".into());
        if let Some(sample) = &self.sample {
            // Observations cannot be taken back one shard at a time.
            record.sample_passes.discard(|_| true);
            sample.start_over();
            return Ok(());
        }
        if !self.plan.scans() {
            record.ledger.void_claim(discarded.iter().map(|pass| pass.tally.changed).sum());
        }
        let starts_over = record.passes.iter().next().is_none();
        drop(record);
        // What the caller may have read cannot be taken back.
        let is_streamed = self.plan.log == Some(self.job.folder.callers_log());
        if starts_over && !self.plan.makes_changes && !is_streamed {
            self.job.recorder.clear_log()?;
        }
        Ok(())
    }

    /// Of a sample whose sweep is complete.
    pub fn sample_report(&self) -> Option<SampleReport> {
        let passes = self.passes().clone();
        self.sample.as_ref().map(|sample| sample.report(&passes))
    }

    pub fn shard_reports(&self) -> Vec<ShardReport> {
        let passes = self.passes().clone();
        let shards = self.shards.lock().clone();
        let report = |(server, gauges): (Endpoint, Arc<Gauges>)| {
            let servers = &self.job.host.servers;
            let is_its = |pass: &Pass| pass.primary == server;
            let current = passes.unfinished_on(&server);
            let walked_replica = current.as_ref().and_then(|pass| pass.replica.as_ref());
            let replica =
                walked_replica.and_then(|(replica, _)| servers.reading(replica, Work::Read));
            let work = if self.plan.makes_changes { Work::Write } else { Work::Read };
            let primary = servers.reading(&server, work)?;
            let now = self.job.host.clock.now();
            // The walked server takes nearly all of the work, unless changes wait on the primary.
            let limit = match primary.limited_by {
                Some(Limit::OwnCpu) => replica.as_ref().unwrap_or(&primary).limited_by,
                limit => limit,
            };
            let slice = Duration::from_secs_f64(primary.slice_ms / 1e3);
            let limited_by = current
                .as_ref()
                .and(limit)
                .map(|limit| gauges.refine(limit, self.plan.max_share, slice, now));
            let paced = current.and(primary.hold.or(replica.and_then(|replica| replica.hold)));
            let hold = gauges.current_hold(now).or(paced);
            Some(ShardReport {
                progress: passes.progress(is_its),
                scanned: passes.iter().filter(|pass| is_its(pass)).map(Pass::scanned).sum(),
                matched: gauges.matched.load(Relaxed),
                limited_by: limited_by.filter(|_| hold.as_ref().is_none_or(Hold::is_brief)),
                hold,
                p99_ms: primary.client_p99_ms.or(primary.probe_p99_ms),
                has_clients: primary.client_p99_ms.is_some(),
                target_ms: primary.target_ms,
                count: gauges.count.load(Relaxed),
                batch: gauges.batch.load(Relaxed),
                server,
            })
        };
        shards.into_iter().filter_map(report).collect()
    }
}
