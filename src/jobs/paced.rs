//! A connection on which every slice waits for its turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::host::{Budget, Clock, LARGE_VALUE, LargeValuePermit, LargeValues, Turn};
use super::interrupt::Interrupt;
use crate::control::{Answer, Cost, Extras, Hold, JobShare, Limit, Request, Sizer, Timing, Work};
use crate::upstream::{Connection, Fault, Info, Reply, pack};

/// How often a task that waits asks whether it is still wanted.
pub(super) const POLL: Duration = Duration::from_millis(20);
/// Under the 3,999 arguments of ElastiCache Serverless.
pub(super) const LARGEST_BATCH: usize = 3900;
/// Bounds what one batch adds to a replica's buffer, and the stall when values suddenly grow.
pub(super) const LARGEST_BATCH_BYTES: usize = 128 << 10;
/// The reply to SCAN begins with an array's header, the cursor's length and the cursor.
const CURSOR_LINES: usize = 3;
const SHOWN_AS_UNANSWERED: Duration = Duration::from_millis(500);
/// At one key a second, a lane waits for `--max-rate` once in this long.
const RECENTLY: Duration = Duration::from_secs(1);
/// At this interval syncs cost little, however slow the machine.
const LONGEST_SYNC_WAIT: Duration = Duration::from_millis(4);

/// What one job's lanes on one shard share.
#[derive(Debug, Default)]
pub(super) struct Gauges {
    pub is_halted: AtomicBool,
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
    /// The seconds of the server that the job has taken, fading over `RECENTLY`, and as of when.
    taken: Mutex<Option<(f64, Instant)>>,
    /// When a lane last waited for `--max-rate`.
    pub rate_wait: Mutex<Option<Instant>>,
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
    }

    fn taken(&self, now: Instant) -> f64 {
        let faded = |(seconds, then): (f64, Instant)| {
            seconds * (-(now - then).div_duration_f64(RECENTLY)).exp()
        };
        self.taken.lock().map_or(0.0, faded)
    }

    fn note_cost(&self, cost: Cost, now: Instant) {
        let taken = self.taken(now) + cost.most().as_secs_f64();
        *self.taken.lock() = Some((taken, now));
    }

    /// The budget has seen `limit` for all of its jobs together. This one may know better.
    pub(super) fn refine(
        &self,
        limit: Limit,
        max_share: Option<f64>,
        slice: Duration,
        now: Instant,
    ) -> Limit {
        let waits_for_rate = self.rate_wait.lock().is_some_and(|met| now - met < RECENTLY);
        // The figure swings round the share from one slice to the next.
        let is_at_share =
            max_share.is_some_and(|share| self.taken(now) / RECENTLY.as_secs_f64() > 0.7 * share);
        // While one half of the lanes syncs, the other has this much work for the server.
        let covered = slice * (self.lanes.load(Relaxed) / 2).max(1) as u32;
        match limit {
            _ if waits_for_rate => Limit::MaxRate,
            _ if is_at_share => Limit::MaxShare,
            Limit::OwnCpu if self.sync_time() > covered => Limit::Disk,
            limit => limit,
        }
    }
}

/// The means to wait on one shard until the job or the shard is halted.
#[derive(Clone)]
pub(super) struct Pace {
    pub clock: Arc<dyn Clock>,
    pub gauges: Arc<Gauges>,
    pub is_stopping: Arc<AtomicBool>,
    pub share: Option<JobShare>,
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
}

/// How much of a slice's last reply is waited for within its turn.
#[derive(Debug, Clone, Copy)]
enum Timed {
    ToItsCursor,
    ToItsEnd,
}

/// How a slice failed as a whole.
#[derive(Debug)]
pub(super) enum Unanswered {
    /// It was halted or no longer allowed, or the server failed before its turn.
    NeverSent(Option<Fault>),
    MayHaveRun(Fault),
}

impl From<Unanswered> for Interrupt {
    fn from(unanswered: Unanswered) -> Self {
        match unanswered {
            Unanswered::NeverSent(None) => Self::Halted,
            Unanswered::NeverSent(Some(fault)) | Unanswered::MayHaveRun(fault) => fault.into(),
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
        self.read_timed(slice, Timed::ToItsEnd, keys, sizer).await
    }

    /// As `read`, for scans, whose replies take long to parse. The server has done its work once it
    /// can tell the last cursor, and the turn ends then.
    pub(super) async fn read_pages(
        &mut self,
        slice: &Slice,
        keys: usize,
        sizer: &mut Sizer,
    ) -> Result<Vec<Reply>, Interrupt> {
        let mut replies = self.read_timed(slice, Timed::ToItsCursor, keys, sizer).await?;
        replies.extend(self.unpaced.receive(slice.commands - replies.len()).await?);
        Ok(replies)
    }

    async fn read_timed(
        &mut self,
        slice: &Slice,
        last_reply: Timed,
        keys: usize,
        sizer: &mut Sizer,
    ) -> Result<Vec<Reply>, Interrupt> {
        let request = self.request(Work::Read, keys, 0, sizer);
        let turn = await_turn(&*self.budget, &request, &mut *self.unpaced, &self.pace).await?;
        let (replies, timing) = send(&mut *self.unpaced, slice, last_reply, &self.pace).await?;
        let answer = Answer { timing, memory: None, is_purge_refused: false };
        self.end_turn(turn, answer, keys, sizer);
        Ok(replies)
    }

    fn end_turn(&self, turn: Box<dyn Turn + '_>, answer: Answer, keys: usize, sizer: &mut Sizer) {
        let cost = turn.end(answer);
        sizer.learn(keys, cost);
        self.pace.gauges.note_cost(cost, answer.timing.answered);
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

    /// `bytes` is what the slice adds to a replica's buffer.
    pub(super) fn request(&self, work: Work, keys: usize, bytes: u64, sizer: &Sizer) -> Request {
        let expected = sizer.cost(keys, self.budget.allowance().slice);
        Request { work, keys, bytes, expected, share: self.pace.share }
    }

    /// Sits out any hold before a change is recorded and its checks begin to age.
    pub(super) async fn await_room(&mut self, request: &Request) -> Result<(), Interrupt> {
        let is_halted = || self.pace.is_halted();
        let has_room = self.budget.await_room(request, &mut *self.unpaced, &is_halted).await?;
        if has_room { Ok(()) } else { Err(Interrupt::Halted) }
    }

    /// Sends a change, if it `is_allowed` when its turn has come.
    pub(super) async fn write(
        &mut self,
        slice: &mut Slice,
        request: &Request,
        sizer: &mut Sizer,
        is_allowed: &(dyn Fn() -> bool + Sync),
    ) -> Result<Vec<Reply>, Unanswered> {
        let turn = await_turn(&*self.budget, request, &mut *self.unpaced, &self.pace).await?;
        if !is_allowed() {
            return Err(Unanswered::NeverSent(None));
        }
        let Extras { purges_pages, asks_memory } = turn.extras();
        if purges_pages {
            slice.push([&b"MEMORY"[..], b"PURGE"]);
        }
        if asks_memory {
            slice.push([&b"INFO"[..], b"memory"]);
        }
        let (mut replies, timing) =
            send(&mut *self.unpaced, slice, Timed::ToItsEnd, &self.pace).await?;
        let info = replies.pop_if(|_| asks_memory).and_then(Result::ok);
        let info = info.and_then(|info| redis::from_redis_value::<String>(info).ok());
        let memory = info.and_then(|info| Info::from(info).memory_figures());
        let is_purge_refused = replies.pop_if(|_| purges_pages).is_some_and(|reply| reply.is_err());
        self.end_turn(turn, Answer { timing, memory, is_purge_refused }, request.keys, sizer);
        Ok(replies)
    }
}

async fn await_turn<'a>(
    budget: &'a dyn Budget,
    request: &Request,
    connection: &mut dyn Connection,
    pace: &Pace,
) -> Result<Box<dyn Turn + 'a>, Unanswered> {
    let turn = budget.await_turn(request, connection, &|| pace.is_halted()).await;
    turn.map_err(|fault| Unanswered::NeverSent(Some(fault)))?.ok_or(Unanswered::NeverSent(None))
}

/// Gives the replies that have been read whole.
async fn send(
    connection: &mut dyn Connection,
    slice: &Slice,
    last_reply: Timed,
    pace: &Pace,
) -> Result<(Vec<Reply>, Timing), Unanswered> {
    let sent = pace.clock.now();
    *pace.gauges.awaiting_since.lock() = Some(sent);
    let replies = match last_reply {
        Timed::ToItsEnd => connection.exchange(&slice.packed, slice.commands).await,
        Timed::ToItsCursor => exchange_until_cursor(connection, slice).await,
    };
    *pace.gauges.awaiting_since.lock() = None;
    let timing = connection.timing().unwrap_or(Timing { sent, answered: pace.clock.now() });
    Ok((replies.map_err(Unanswered::MayHaveRun)?, timing))
}

async fn exchange_until_cursor(
    connection: &mut dyn Connection,
    slice: &Slice,
) -> Result<Vec<Reply>, Fault> {
    let mut replies = connection.exchange(&slice.packed, slice.commands - 1).await?;
    if !connection.peek_lines(CURSOR_LINES).await? {
        replies.extend(connection.receive(1).await?);
    }
    Ok(replies)
}

/// How many of `total` to take next, so that what does not fit at once is split evenly.
pub(super) fn even_share(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most))
}
