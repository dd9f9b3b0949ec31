//! A connection on which every command waits for its turn.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::Value;

use super::interrupt::Interrupt;
use crate::control::{Hold, Sizer};
use crate::upstream::{BlockingConnection, Fault, Node, Write, pack};

const POLL: Duration = Duration::from_millis(20);
const SHOWN_AS_UNANSWERED: Duration = Duration::from_millis(500);

/// What one job's lanes on one shard share.
#[derive(Debug, Default)]
pub(super) struct Gauges {
    pub halted: AtomicBool,
    pub is_rehashing: AtomicBool,
    /// A reason to wait other than latency.
    pub hold: Mutex<Option<Hold>>,
    pub count: AtomicUsize,
    pub batch: AtomicUsize,
    /// Keys changed since this process took the job up.
    pub changed: AtomicU64,
    awaiting_since: Mutex<Option<Instant>>,
    /// When `--max-share` next allows a slice.
    share_due: Mutex<Option<Instant>>,
}

impl Gauges {
    pub(super) fn current_hold(&self) -> Option<Hold> {
        let is_unanswered =
            self.awaiting_since.lock().is_some_and(|at| at.elapsed() > SHOWN_AS_UNANSWERED);
        let rehashing = self.is_rehashing.load(Relaxed).then_some(Hold::Rehashing);
        self.hold.lock().clone().or(is_unanswered.then_some(Hold::NoAnswer)).or(rehashing)
    }
}

pub(super) type Replies = Vec<Result<Value, Fault>>;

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

pub(super) struct Wire<'a> {
    pub connection: BlockingConnection,
    pub node: &'a Node,
    pub gauges: &'a Gauges,
    pub stopping: &'a AtomicBool,
    pub max_share: Option<f64>,
    /// The next slice is a write that deletes.
    pub is_deleting: bool,
}

impl Wire<'_> {
    pub(super) fn is_halted(&self) -> bool {
        self.stopping.load(Relaxed) || self.gauges.halted.load(Relaxed)
    }

    /// How many keys fit in a slice now.
    pub(super) fn fit(&self, sizer: &Sizer) -> usize {
        sizer.size(self.node.throttle().allowance().slice)
    }

    pub(super) fn sleep(&self, time: Duration) -> Result<(), Interrupt> {
        let until = Instant::now() + time;
        while !self.is_halted() {
            match until.checked_duration_since(Instant::now()) {
                Some(left) => std::thread::sleep(left.min(POLL)),
                None => return Ok(()),
            }
        }
        Err(Interrupt::Halted)
    }

    /// Waits until the table, the allocator, the replicas and the lazy-free queue can take `write`,
    /// which must be the next slice.
    pub(super) fn await_room(&mut self, write: Write, patience: Duration) -> Result<(), Interrupt> {
        while self.gauges.is_rehashing.load(Relaxed) {
            self.sleep(POLL)?;
        }
        loop {
            match futures_lite::future::block_on(self.node.book_write(
                &mut self.connection,
                write,
                patience,
            ))? {
                crate::upstream::Booking::Booked => break,
                crate::upstream::Booking::Undecided => self.sleep(Duration::from_millis(1))?,
                crate::upstream::Booking::Held(hold) => {
                    *self.gauges.hold.lock() = Some(hold);
                    self.sleep(POLL)?;
                }
            }
        }
        let is_ours = |hold: &mut Hold| {
            matches!(
                hold,
                Hold::ReplicaLag { .. }
                    | Hold::ReplicaSyncing { .. }
                    | Hold::LazyFree { .. }
                    | Hold::Reclaiming
            )
        };
        self.gauges.hold.lock().take_if(is_ours);
        self.is_deleting = write.deletes;
        Ok(())
    }

    /// Sends `commands` that touch `keys` keys as one slice, and teaches `sizer` what they cost.
    pub(super) fn slice(
        &mut self,
        packed: &[u8],
        commands: usize,
        keys: usize,
        sizer: &mut Sizer,
    ) -> Result<Replies, Unanswered> {
        let due = *self.gauges.share_due.lock();
        if let Some(due) = due {
            self.sleep(due.saturating_duration_since(Instant::now()))
                .map_err(|_| Unanswered::NeverSent)?;
        }
        let turn = self.node.throttle().turn(sizer.cost(keys), || self.is_halted());
        let mut turn = turn.ok_or(Unanswered::NeverSent)?;
        let sent = Instant::now();
        *self.gauges.awaiting_since.lock() = Some(sent);
        let replies = self.exchange(packed, commands);
        let busy = turn.end(sizer.deferred(keys));
        *self.gauges.awaiting_since.lock() = None;
        sizer.learn(keys, busy);
        if let Some(share) = self.max_share {
            let mut due = self.gauges.share_due.lock();
            *due =
                Some(due.unwrap_or(sent).max(sent) + busy.min(SHOWN_AS_UNANSWERED).div_f64(share));
        }
        replies.map_err(Unanswered::MayHaveRun)
    }

    fn exchange(&mut self, packed: &[u8], commands: usize) -> Result<Replies, Fault> {
        if !(std::mem::take(&mut self.is_deleting) && self.node.purges_pages()) {
            return futures_lite::future::block_on(<dyn crate::upstream::Connection>::exchange(
                &mut self.connection,
                packed,
                commands,
            ));
        }
        let mut packed = packed.to_vec();
        pack(&mut packed, [&b"MEMORY"[..], b"PURGE"]);
        let mut replies =
            futures_lite::future::block_on(<dyn crate::upstream::Connection>::exchange(
                &mut self.connection,
                &packed,
                commands + 1,
            ))?;
        replies.pop();
        Ok(replies)
    }
}
