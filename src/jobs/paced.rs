//! A connection on which every slice waits for its turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::host::{Budget, Clock, LARGE_VALUE, LargeValuePermit, LargeValues};
use super::interrupt::Interrupt;
use crate::control::{Hold, Sizer};
use crate::upstream::{Booking, Connection, Fault, Reply, Write, pack};

/// How often a task that waits asks whether it is still wanted.
pub(super) const POLL: Duration = Duration::from_millis(20);
/// Under the 3,999 arguments of ElastiCache Serverless.
pub(super) const LARGEST_BATCH: usize = 3900;
/// Bounds what one batch adds to a replica's buffer, and the stall when values suddenly grow.
pub(super) const LARGEST_BATCH_BYTES: usize = 128 << 10;
const SHOWN_AS_UNANSWERED: Duration = Duration::from_millis(500);
/// At this interval syncs cost little, however slow the machine.
const LONGEST_SYNC_WAIT: Duration = Duration::from_millis(4);
/// About one round trip to a server nearby.
const SHORTEST_WAIT: Duration = Duration::from_micros(100);

/// What one job's lanes on one shard share.
#[derive(Debug, Default)]
pub(super) struct Gauges {
    pub is_halted: AtomicBool,
    pub is_rehashing: AtomicBool,
    /// Why the shard is between two attempts.
    pub hold: Mutex<Option<Hold>>,
    pub count: AtomicUsize,
    pub batch: AtomicUsize,
    pub lanes: AtomicUsize,
    /// Keys matched since this process took the job up.
    pub matched: AtomicU64,
    /// Why a lane waits, and when it last said so.
    lane_hold: Mutex<Option<(Hold, Instant)>>,
    /// The mean of about the last eight waits for the disk before a change.
    sync_time: Mutex<Duration>,
    /// When the lanes that now wait will sync together.
    sync_due: Mutex<Option<Instant>>,
    awaiting_since: Mutex<Option<Instant>>,
    /// When `--max-share` next allows a slice.
    share_due: Mutex<Option<Instant>>,
}

impl Gauges {
    pub(super) fn sync_time(&self) -> Duration {
        *self.sync_time.lock()
    }

    pub(super) fn note_sync(&self, time: Duration) {
        let mut mean = self.sync_time.lock();
        *mean = (*mean * 7 + time) / 8;
    }

    pub(super) fn current_hold(&self, now: Instant) -> Option<Hold> {
        let is_recent = |then: Instant| now - then <= SHOWN_AS_UNANSWERED;
        let lane_hold = self.lane_hold.lock().clone().filter(|(_, said)| is_recent(*said));
        let is_unanswered = self.awaiting_since.lock().is_some_and(|sent| !is_recent(sent));
        let between_attempts = self.hold.lock().clone();
        between_attempts
            .or(lane_hold.map(|(hold, _)| hold))
            .or(is_unanswered.then_some(Hold::NoAnswer))
            .or(self.is_rehashing.load(Relaxed).then_some(Hold::Rehashing))
    }
}

/// The means to wait on one shard until the job or the shard is halted.
#[derive(Clone)]
pub(super) struct Pace {
    pub clock: Arc<dyn Clock>,
    pub gauges: Arc<Gauges>,
    pub is_stopping: Arc<AtomicBool>,
    pub max_share: Option<f64>,
    pub large_values: Arc<LargeValues>,
}

impl Pace {
    pub(super) fn is_halted(&self) -> bool {
        self.is_stopping.load(Relaxed) || self.gauges.is_halted.load(Relaxed)
    }

    pub(super) async fn sleep(&self, time: Duration) -> Result<(), Interrupt> {
        let until = self.clock.now() + time;
        while !self.is_halted() {
            let left = until.saturating_duration_since(self.clock.now());
            if left.is_zero() {
                return Ok(());
            }
            self.clock.sleep(left.min(POLL)).await;
        }
        Err(Interrupt::Halted)
    }

    /// Shows `hold` and waits a moment. The caller then looks whether it still applies.
    pub(super) async fn hold(&self, hold: Hold) -> Result<(), Interrupt> {
        *self.gauges.lane_hold.lock() = Some((hold, self.clock.now()));
        self.sleep(POLL).await
    }

    /// A sync costs as much CPU as several batches, so lanes wait for each other and share one.
    /// Half of them are left to keep the server busy meanwhile.
    pub(super) async fn await_shared_sync(&self, slice: Duration) -> Result<(), Interrupt> {
        let now = self.clock.now();
        let wait = (slice * (self.gauges.lanes.load(Relaxed) / 2) as u32).min(LONGEST_SYNC_WAIT);
        let due = {
            let mut due = self.gauges.sync_due.lock();
            due.take_if(|due| *due <= now);
            *due.get_or_insert(now + wait)
        };
        self.sleep(due - now).await
    }

    pub(super) async fn await_large_value(&self) -> Result<LargeValuePermit, Interrupt> {
        loop {
            match self.large_values.permit() {
                Some(permit) => return Ok(permit),
                None => self.sleep(LONGEST_SYNC_WAIT).await?,
            }
        }
    }

    async fn await_share(&self) -> Result<(), Interrupt> {
        let due = *self.gauges.share_due.lock();
        match due {
            Some(due) => self.sleep(due.saturating_duration_since(self.clock.now())).await,
            None => Ok(()),
        }
    }

    fn charge_share(&self, sent: Instant, busy: Duration) {
        if let Some(share) = self.max_share {
            let mut due = self.gauges.share_due.lock();
            let from = due.map_or(sent, |due| due.max(sent));
            *due = Some(from + busy.min(SHOWN_AS_UNANSWERED).div_f64(share));
        }
    }
}

/// Commands that go to the server in one write.
#[derive(Debug, Default)]
pub struct Slice {
    packed: Vec<u8>,
    commands: usize,
}

impl Slice {
    pub(super) fn clear(&mut self) {
        self.packed.clear();
        self.packed.shrink_to(LARGE_VALUE as usize);
        self.commands = 0;
    }

    pub(super) fn push<'a>(&mut self, words: impl IntoIterator<Item = &'a [u8], IntoIter: Clone>) {
        pack(&mut self.packed, words);
        self.commands += 1;
    }

    pub(super) fn commands(&self) -> usize {
        self.commands
    }
}

/// How a slice failed as a whole.
#[derive(Debug)]
pub(super) enum Unanswered {
    NeverSent,
    MayHaveRun(Fault),
}

impl From<Unanswered> for Interrupt {
    fn from(unanswered: Unanswered) -> Self {
        match unanswered {
            Unanswered::NeverSent => Self::Halted,
            Unanswered::MayHaveRun(fault) => fault.into(),
        }
    }
}

pub struct PacedConnection {
    /// For the few small calls that take no turn.
    pub(super) unpaced: Box<dyn Connection>,
    pub(super) budget: Arc<dyn Budget>,
    pub(super) pace: Pace,
}

impl PacedConnection {
    /// How many keys fit in a slice now.
    pub(super) fn fit(&self, sizer: &Sizer) -> usize {
        sizer.size(self.budget.allowance().slice)
    }

    /// Sends commands that change nothing and touch `keys` keys, and teaches `sizer` what they
    /// cost.
    pub(super) async fn read(
        &mut self,
        slice: &Slice,
        keys: usize,
        sizer: &mut Sizer,
    ) -> Result<Vec<Reply>, Interrupt> {
        self.read_until(slice, slice.commands, keys, sizer).await
    }

    /// As `read`, but the turn ends with the first `timed` replies.
    pub(super) async fn read_until(
        &mut self,
        slice: &Slice,
        timed: usize,
        keys: usize,
        sizer: &mut Sizer,
    ) -> Result<Vec<Reply>, Interrupt> {
        self.pace.await_share().await?;
        let mut replies = self.send_in_turn(slice, timed, keys, sizer, &|| true).await?;
        replies.extend(self.unpaced.receive(slice.commands - timed).await?);
        Ok(replies)
    }

    /// Asks about each of `subjects`, in as many slices as that takes. Gives all replies in order.
    pub(super) async fn read_each<T: Sync>(
        &mut self,
        mut subjects: &[T],
        sizer: &mut Sizer,
        ask: impl Fn(&mut Slice, &T) + Send,
    ) -> Result<Vec<Reply>, Interrupt> {
        let mut slice = Slice::default();
        let mut replies = Vec::new();
        while !subjects.is_empty() {
            let most = even_share(subjects.len(), self.fit(sizer));
            let mut asked = 0;
            slice.clear();
            while asked < most && slice.packed.len() < LARGEST_BATCH_BYTES {
                ask(&mut slice, &subjects[asked]);
                asked += 1;
            }
            subjects = &subjects[asked..];
            self.pace.gauges.batch.store(asked, Relaxed);
            replies.extend(self.read(&slice, asked, sizer).await?);
        }
        Ok(replies)
    }

    /// Waits until `--max-share`, the table, the allocator, the replicas and the lazy-free queue
    /// can take `write`.
    pub(super) async fn await_room(&mut self, write: Write) -> Result<(), Interrupt> {
        self.pace.await_share().await?;
        while self.pace.gauges.is_rehashing.load(Relaxed) {
            self.pace.sleep(POLL).await?;
        }
        let mut wait = SHORTEST_WAIT;
        loop {
            match self.budget.book_write(&mut *self.unpaced, write).await? {
                Booking::Booked => return Ok(()),
                Booking::Held(hold) => self.pace.hold(hold).await?,
                Booking::Undecided => {
                    self.pace.sleep(wait).await?;
                    wait = POLL.min(wait * 2);
                }
            }
        }
    }

    /// Sends a change for which `await_room` has waited, if it `is_allowed` when its turn has come.
    pub(super) async fn write(
        &mut self,
        slice: &Slice,
        keys: usize,
        sizer: &mut Sizer,
        is_allowed: &(dyn Fn() -> bool + Sync),
    ) -> Result<Vec<Reply>, Unanswered> {
        self.send_in_turn(slice, slice.commands, keys, sizer, is_allowed).await
    }

    async fn send_in_turn(
        &mut self,
        slice: &Slice,
        awaited: usize,
        keys: usize,
        sizer: &mut Sizer,
        is_allowed: &(dyn Fn() -> bool + Sync),
    ) -> Result<Vec<Reply>, Unanswered> {
        let pace = &self.pace;
        let turn = self.budget.await_turn(sizer.cost(keys), &|| pace.is_halted()).await;
        let mut turn = turn.filter(|_| is_allowed()).ok_or(Unanswered::NeverSent)?;
        let sent = pace.clock.now();
        *pace.gauges.awaiting_since.lock() = Some(sent);
        let replies = self.unpaced.exchange(&slice.packed, awaited).await;
        let busy = turn.end(sizer.deferred(keys));
        *pace.gauges.awaiting_since.lock() = None;
        sizer.learn(keys, busy);
        pace.charge_share(sent, busy);
        replies.map_err(Unanswered::MayHaveRun)
    }
}

/// How many of `total` to take next, so that what does not fit at once is split evenly.
pub(super) fn even_share(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most))
}
