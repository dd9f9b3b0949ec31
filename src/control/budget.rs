//! One server's spare time. Every wait of every job on that server is decided here.

use std::time::{Duration, Instant};

use super::controller::{Activity, Controller, Feedback, Pace, SLICE_CEILING};
use super::freeing::{Freeing, Queue};
use super::gains::Gains;
use super::job_shares::JobShares;
use super::limit::Timeline;
use super::pacer::Pacer;
use super::page_purge::PagePurge;
use super::probes::Probes;
use super::rehash::Rehash;
use super::replica_room::ReplicaRoom;
use super::sizer::OVERLONG;
use super::write_delay::{TimedWrite, WriteDelay};
use super::{
    Answer, Cost, Extras, Finding, Hold, Latencies, Limit, Question, Request, Source, Target,
    Timing, Work,
};

/// The length of a window of latency. At 5,000 requests a second, it has a p99 of its own.
pub const TICK: Duration = Duration::from_millis(20);
/// A shorter wait is over before anyone could read of it, and a hold that no lane has met for this
/// long is over.
const NOTICEABLE: Duration = Duration::from_millis(100);
/// A slice that took longer met a server that was paused, whose clients have not queued up.
const LONGEST_AFTERMATH: Duration = Duration::from_secs(1);
/// Mean gaps between probes: one in each window, or enough to meet a stall of a few milliseconds.
const SPARSE_PROBES: Duration = TICK;
const DENSE_PROBES: Duration = Duration::from_millis(2);
/// A gap between slices of up to this part of one is not worth filling: the waiting clients are
/// served in it.
const USEFUL_GAP: f64 = 0.4;
/// Slices that are in flight together can reach the server together. So two must then fit in the
/// room in which one and a half do otherwise.
const PIPELINED: f64 = OVERLONG / 2.0;

/// What an operator has set.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Settings {
    pub target: Target,
    /// Of the server's time, for all jobs together.
    pub max_share: f64,
    pub may_purge_pages: bool,
    pub may_help_rehash: bool,
}

/// What maintenance may do now.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Allowance {
    /// The longest that one batch should occupy the server.
    pub slice: Duration,
    /// The part of the server's time that batches may take together.
    pub share: f64,
    /// The part of a round trip that is not the server's work.
    pub transit: Duration,
    /// A request that has waited this long is late.
    pub target: Duration,
    /// How many slices may be on their way to the server or back.
    pub depth: usize,
    /// How many more may be writes whose replies the server holds back.
    pub held_writes: usize,
    /// The most keys that one batch may change, and that it may delete.
    pub most_changes: usize,
    pub most_deletes: usize,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Wait {
    Until(Instant, Limit),
    ForAReply,
    Held(Hold),
    /// The lane must put this to the server.
    Ask(Question),
}

/// A slice that has been admitted.
#[derive(Debug)]
pub(super) struct Ticket {
    pub extras: Extras,
    request: Request,
    number: u64,
    started: Instant,
    /// How long its reply is known to be held back.
    delay: Option<Duration>,
}

#[derive(Debug)]
struct WriteInFlight {
    number: u64,
    /// When probes have been answered since it was admitted.
    probe_answers: Vec<Instant>,
}

#[derive(Debug)]
pub struct Budget {
    settings: Settings,
    gains: Gains,
    controller: Controller,
    pace: Pace,
    probes: Probes,
    pacer: Pacer,
    shares: JobShares,
    writes: Vec<WriteInFlight>,
    write_delay: WriteDelay,
    replicas: ReplicaRoom,
    freeing: Freeing,
    pages: PagePurge,
    rehash: Rehash,
    timeline: Timeline,
    /// `None` until the server has been asked.
    tells_memory: Option<bool>,
    /// When the question that is open was put. There is one at a time.
    asked: Option<Instant>,
    /// The time that questions have taken so far.
    asking_time: Duration,
    /// The latest hold that only changes have met, and when.
    write_hold: Option<(Hold, Instant)>,
    /// Until when clients may still feel the slices that have ended.
    felt_until: Option<Instant>,
    tickets: u64,
    busy: Duration,
}

impl Budget {
    pub fn new(settings: Settings, now: Instant) -> Self {
        Self::with_gains(settings, Gains::default(), now)
    }

    pub(super) fn with_gains(settings: Settings, gains: Gains, now: Instant) -> Self {
        let controller = Controller::new(settings.target, gains, now);
        Self {
            settings,
            gains,
            pace: controller.pace(),
            controller,
            probes: Probes::default(),
            pacer: Pacer::new(now),
            shares: JobShares::default(),
            writes: Vec::new(),
            write_delay: WriteDelay::default(),
            replicas: ReplicaRoom::default(),
            freeing: Freeing::default(),
            pages: PagePurge::default(),
            rehash: Rehash::default(),
            timeline: Timeline::new(now),
            tells_memory: None,
            asked: None,
            asking_time: Duration::ZERO,
            write_hold: None,
            felt_until: None,
            tickets: 0,
            busy: Duration::ZERO,
        }
    }

    pub fn set(&mut self, settings: Settings) {
        self.settings = settings;
        self.controller.set_target(settings.target);
        self.pace = self.controller.pace();
    }

    /// A job begins on a server that had none.
    pub fn begin_use(&mut self, now: Instant) {
        self.freeing.start_over();
        self.pages.start_over();
        self.write_delay = WriteDelay::default();
        self.tells_memory = None;
        self.timeline = Timeline::new(now);
    }

    pub fn allowance(&self) -> Allowance {
        let Pace { slice, mut longest_slice, transit, target, .. } = self.pace;
        let delay = self.write_delay.known(slice);
        if delay.is_some() || transit > longest_slice.mul_f64(USEFUL_GAP) {
            longest_slice = longest_slice.mul_f64(PIPELINED);
        }
        let share = self.pace.share.min(self.settings.max_share);
        // By the longest slice, so that a cut is not undone by sending more of the shorter ones.
        let slices_in = |time: Duration| share * time.div_duration_f64(longest_slice);
        Allowance {
            slice: slice.min(longest_slice),
            share,
            transit,
            target,
            depth: ((slices_in(transit + longest_slice) - USEFUL_GAP).ceil() as usize).max(1),
            held_writes: delay.map_or(0, |delay| slices_in(delay).ceil() as usize),
            most_changes: self.write_delay.most_keys(),
            most_deletes: self.write_delay.most_keys().min(self.freeing.most_keys()),
        }
    }

    /// Why a job that does `work` waits, if it does.
    pub fn hold(&self, work: Work, now: Instant) -> Option<Hold> {
        let write_hold = self.write_hold.as_ref().filter(|_| work != Work::Read);
        let recent = write_hold.filter(|(_, met)| now - *met < NOTICEABLE);
        match (recent, &self.pace.hold) {
            // The help is itself held then.
            (Some((Hold::Rehashing, _)), Some(slow @ Hold::ClientsSlow { .. })) => {
                Some(slow.clone())
            }
            (Some((hold, _)), _) => Some(hold.clone()),
            (None, hold) => hold.clone(),
        }
    }

    pub fn limit(&self) -> Limit {
        self.timeline.largest()
    }

    pub fn baseline_p99(&self) -> Option<Duration> {
        self.pace.baseline_p99
    }

    /// The server's time that all slices so far have taken.
    pub fn busy(&self) -> Duration {
        self.busy
    }

    /// The mean gap between probes while a job runs.
    pub fn probe_gap(&self) -> Duration {
        let is_needed =
            !self.pace.has_dense_clients || self.write_delay.wants_witnesses(self.pace.slice);
        if is_needed { DENSE_PROBES } else { SPARSE_PROBES }
    }

    pub fn probed(&mut self, timing: Timing) {
        self.probes.record(timing);
        for write in &mut self.writes {
            write.probe_answers.push(timing.answered);
        }
    }

    /// Ends a window with the samples of `clients`. Gives the probe's.
    pub fn tick(&mut self, clients: &[(Source, &Latencies)], now: Instant) -> Latencies {
        let probes = self.probes.take_window();
        let window = [clients, &[(Source::Probe, &probes)]].concat();
        // A request that was sent during work is no part of the baseline, whenever it is answered.
        let longest = window.iter().map(|(_, samples)| samples.quantile(1.0)).max();
        let is_felt = |until| until + longest.unwrap_or_default() > self.controller.last_window();
        let activity = Activity {
            has_worked: !self.is_idle() || self.felt_until.is_some_and(is_felt),
            excuses_stalls: self.rehash.is_helped(),
            quickest_probe: self.probes.quickest(),
        };
        let feedback = self.controller.observe(&window, activity, now);
        self.pace = self.controller.pace();
        self.freeing.steer(feedback, &self.gains);
        if feedback == Feedback::Rest {
            self.write_delay.recheck();
        }
        self.timeline.fade((-TICK.as_secs_f64() / self.gains.memory_seconds).exp(), now);
        probes
    }

    /// What keeps `request` from joining the queue of slices, if anything does.
    pub(super) fn obstacle(&mut self, request: &Request, now: Instant) -> Option<Wait> {
        let due = request.share.and_then(|share| self.shares.due(share, now));
        let wait = match (due, request.work) {
            (Some(due), _) => Wait::Until(due, Limit::MaxShare),
            (None, Work::Read) => return None,
            (None, Work::Write) => self.write_obstacle(now)?,
            (None, Work::Delete) => {
                self.write_obstacle(now).or_else(|| self.delete_obstacle(now))?
            }
        };
        let wait = match wait {
            Wait::Ask(_) if self.asked.is_some() => Wait::ForAReply,
            wait => wait,
        };
        match &wait {
            Wait::Ask(_) => self.asked = Some(now),
            Wait::Held(hold) => self.write_hold = Some((hold.clone(), now)),
            Wait::Until(..) | Wait::ForAReply => {}
        }
        self.note_wait(&wait, now);
        Some(wait)
    }

    /// A clock that stands while the server is asked. On a slow link, one question would otherwise
    /// outdate the answer to another, for ever.
    fn between_questions(&self, now: Instant) -> Instant {
        now - self.asking_time
    }

    fn write_obstacle(&self, now: Instant) -> Option<Wait> {
        if self.rehash.is_helped() {
            return Some(Wait::Held(Hold::Rehashing));
        }
        if self.replicas.needs_a_look(self.between_questions(now)) {
            return Some(Wait::Ask(Question::Replicas));
        }
        if let Some(hold) = self.replicas.hold() {
            return Some(Wait::Held(hold));
        }
        // Twice as many leaves room for a delay that varies, and bounds the burst after a stall.
        let Allowance { depth, held_writes, .. } = self.allowance();
        (held_writes > 0 && self.writes.len() >= depth + 2 * held_writes).then_some(Wait::ForAReply)
    }

    fn delete_obstacle(&mut self, now: Instant) -> Option<Wait> {
        let watches_pages = self.settings.may_purge_pages;
        match self.tells_memory {
            Some(false) => return None,
            Some(true) if !(watches_pages && self.pages.needs_a_look(now)) => {}
            _ => return Some(Wait::Ask(Question::Memory)),
        }
        if watches_pages && self.pages.wants_audit() {
            return Some(Wait::Ask(Question::Heap));
        }
        if watches_pages && self.pages.holds_deletes() {
            return Some(Wait::Held(Hold::Reclaiming));
        }
        match self.freeing.queue(self.pace.slice / 2, now) {
            Queue::HasRoom => None,
            Queue::AwaitsAReply => Some(Wait::ForAReply),
            Queue::Full { next_look, .. } if now >= next_look => Some(Wait::Ask(Question::Memory)),
            Queue::Full { objects, since, .. } if now - since >= NOTICEABLE => {
                Some(Wait::Held(Hold::LazyFree { objects }))
            }
            Queue::Full { next_look, .. } => Some(Wait::Until(next_look, Limit::Freeing)),
        }
    }

    /// A question for the probe, which goes on while jobs rest and after they have ended.
    pub(super) fn take_spare_question(&mut self, now: Instant) -> Option<Question> {
        let is_wanted = self.settings.may_purge_pages
            && self.tells_memory == Some(true)
            && self.pages.wants_a_look(now);
        if !is_wanted || self.asked.is_some() {
            return None;
        }
        self.asked = Some(now);
        Some(Question::Memory)
    }

    /// Ends the question that is open. `None` if it has failed.
    pub(super) fn learn(&mut self, finding: Option<Finding>, now: Instant) {
        self.asking_time += now - self.asked.take().unwrap_or(now);
        match finding {
            Some(Finding::Replicas { buffer_bytes, awaited }) => {
                self.replicas.observe(buffer_bytes, awaited, self.between_questions(now));
            }
            Some(Finding::Memory(memory)) => {
                self.tells_memory = Some(memory.is_some());
                match memory {
                    Some(memory) => self.freeing.look(memory, now),
                    None => self.freeing.go_blind(),
                }
                self.pages.observe(memory, &self.pace, now);
            }
            Some(Finding::Heap(heap)) => self.pages.audit(heap, now),
            None => {}
        }
    }

    /// Whether a request that was sent at `sent` is too old to say anything of the server's queue.
    pub(super) fn is_past_braking(&self, sent: Instant, now: Instant) -> bool {
        (now - sent).saturating_sub(self.pace.target).as_secs_f64()
            > self.gains.longest_brake_seconds
    }

    pub(super) fn is_full(&self) -> bool {
        self.pacer.in_flight() >= self.allowance().depth
    }

    /// For the first in the queue, which has no obstacle. `oldest_request` is when some client's
    /// request was sent that is still unanswered.
    pub(super) fn admit(
        &mut self,
        request: &Request,
        oldest_request: Option<Instant>,
        now: Instant,
    ) -> Result<Ticket, Wait> {
        let is_late = |sent| now - sent > self.pace.target && !self.is_past_braking(sent, now);
        let wait = if let Some(hold) = &self.pace.hold {
            Wait::Held(hold.clone())
        } else if self.is_full() {
            Wait::ForAReply
        } else if now < self.pacer.next_start() {
            let is_capped = self.settings.max_share < self.pace.share;
            let limit = if is_capped { Limit::MaxShare } else { Limit::Target };
            Wait::Until(self.pacer.next_start(), limit)
        } else if oldest_request.is_some_and(is_late) {
            Wait::Until(now + self.pace.slice / 2, Limit::Target)
        } else {
            return Ok(self.start(*request, now));
        };
        self.note_wait(&wait, now);
        Err(wait)
    }

    fn start(&mut self, request: Request, now: Instant) -> Ticket {
        let allowance = self.allowance();
        let is_write = request.work != Work::Read;
        let delay = self.write_delay.known(self.pace.slice).filter(|_| is_write);
        if delay.is_some() {
            self.pacer.start_unwatched(request.expected, &allowance, now);
        } else {
            self.pacer.start(request.expected, &allowance, now);
        }
        if let Some(share) = request.share {
            self.shares.book(share, request.expected, now);
        }
        self.tickets += 1;
        if is_write {
            self.replicas.spend(request.bytes);
            self.writes.push(WriteInFlight { number: self.tickets, probe_answers: Vec::new() });
        }
        let mut extras = Extras::default();
        if request.work == Work::Delete {
            let tells_memory = self.tells_memory == Some(true);
            extras.asks_memory = self.freeing.start(request.keys) && tells_memory;
            extras.purges_pages =
                self.pages.start_delete(now) && tells_memory && self.settings.may_purge_pages;
        }
        self.timeline.turn_to(Limit::RoundTrip, now);
        Ticket { extras, request, number: self.tickets, started: now, delay }
    }

    pub(super) fn finish(&mut self, ticket: Ticket, answer: Answer, now: Instant) -> Cost {
        let Ticket { request, started, delay, .. } = ticket;
        let (allowance, timing) = (self.allowance(), answer.timing);
        let excess = (timing.answered - timing.sent).saturating_sub(allowance.transit);
        let mut most_work = excess;
        if let Some(write) = self.end_write(&ticket) {
            let overtaken_by = write.probe_answers.iter().map(|at| timing.answered - *at).collect();
            let write = TimedWrite { keys: request.keys, excess, overtaken_by };
            most_work = write.most_work();
            self.write_delay.observe(write);
        }
        let cost = match delay {
            Some(delay) => {
                most_work = most_work.min(request.expected);
                Cost::HeldBack { excess, delay }
            }
            None => Cost::About(self.pacer.finish(timing, most_work, &allowance)),
        };
        let busy = cost.most().min(most_work);
        if let Some(share) = request.share {
            self.shares.correct(share, started, request.expected, busy);
        }
        if let Some(memory) = answer.memory {
            self.freeing.learn(memory, &self.gains, now);
            self.pages.observe(Some(memory), &self.pace, now);
        } else if ticket.extras.asks_memory {
            self.freeing.go_blind();
            self.tells_memory = None;
        }
        if answer.is_purge_refused {
            self.pages.give_up();
        }
        if busy > allowance.target.max(TICK) {
            // The requests that it has made late are counted only as the window ends.
            self.pacer.put_off(now + 2 * TICK);
        }
        // A server that is half busy needs as long again for the requests that have queued up.
        self.felt_until = self.felt_until.max(Some(now + busy.min(LONGEST_AFTERMATH)));
        self.busy += busy;
        // Where even the smallest batch overruns its slice, a higher target lets batches grow.
        let is_cramped =
            request.keys == 1 && busy > allowance.slice && self.pace.longest_slice < SLICE_CEILING;
        self.timeline.note_work(busy, if is_cramped { Limit::Target } else { Limit::Server });
        if self.is_idle() {
            self.timeline.turn_to(Limit::OwnCpu, timing.answered);
        }
        cost
    }

    /// A slice was not sent after all, or its reply is lost.
    pub(super) fn abandon(&mut self, ticket: Ticket, now: Instant) {
        self.end_write(&ticket);
        if ticket.delay.is_none() {
            self.pacer.abandon();
        }
        if self.is_idle() {
            self.timeline.turn_to(Limit::OwnCpu, now);
        }
    }

    fn end_write(&mut self, ticket: &Ticket) -> Option<WriteInFlight> {
        if ticket.request.work == Work::Delete {
            self.freeing.finish(ticket.request.keys);
        }
        let place = self.writes.iter().position(|write| write.number == ticket.number)?;
        Some(self.writes.swap_remove(place))
    }

    fn is_idle(&self) -> bool {
        self.pacer.in_flight() == 0 && self.writes.is_empty()
    }

    fn note_wait(&mut self, wait: &Wait, now: Instant) {
        let limit = match wait {
            Wait::Until(_, limit) => *limit,
            Wait::Held(Hold::ReplicaLag { .. } | Hold::ReplicaSyncing { .. }) => Limit::Replicas,
            Wait::Held(Hold::LazyFree { .. } | Hold::Reclaiming) => Limit::Freeing,
            Wait::Held(Hold::Baseline) => Limit::Server,
            Wait::ForAReply | Wait::Ask(_) => return,
            Wait::Held(_) => Limit::Target,
        };
        if self.is_idle() {
            self.timeline.turn_to(limit, now);
        }
    }

    /// Whether a job that makes changes should ask the server now if it is rehashing.
    pub fn take_rehash_check(&mut self, now: Instant) -> bool {
        self.settings.may_help_rehash && self.rehash.take_check(&self.pace, now)
    }

    /// A table of `buckets` is being rehashed. Gives whether the caller is to help, until
    /// `end_rehash_help`. Changes wait meanwhile, and lone stalls do not hold the lookups.
    pub fn begin_rehash_help(&mut self, buckets: u64) -> bool {
        self.rehash.begin(buckets)
    }

    pub fn end_rehash_help(&mut self, was_in_vain: bool) {
        self.rehash.end(was_in_vain);
    }
}
