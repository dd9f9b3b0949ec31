//! Turns one connection's two byte streams into latency samples.
//!
//! Requests that arrive in one read are one batch and give one sample, so a stall is not diluted
//! by the replies behind it. Where replies can no longer be paired, requests are still framed.

use std::collections::VecDeque;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::command::{BlockingCommands, Classifier, Effect};
use super::{Arguments, FrameKind, Listing, ReplyFramer, RequestFramer, Unframed, Words};

/// Batches past this many in flight are counted but not timed, which bounds memory.
const MOST_TIMED_BATCHES: usize = 128;

#[derive(Debug, Clone, Copy)]
struct Batch {
    last_request: u64,
    sent: Instant,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Pairing {
    requests: RequestFramer,
    classifier: Classifier,
    replies: ReplyFramer,
    asked: u64,
    answered: u64,
    /// Until this request is answered, delay is not the server's doing.
    excused_until: u64,
    /// Another process has another clock.
    #[serde(skip)]
    timed: VecDeque<Batch>,
    db: Db,
    /// The last request that changed `db`, and the db to go back to if it fails.
    db_before: (u64, Db),
    /// Requests were taken to go to a db that the server then refused to select.
    has_mistaken_db: bool,
    /// While one is open: the db at its MULTI.
    transaction: Option<Db>,
    last_blocking: Option<Box<BlockingRequest>>,
    /// The first and the last unanswered request that tries to log in.
    logins: [u64; 2],
    is_logged_in: bool,
    /// Replies are no longer paired with requests.
    given_up: bool,
    /// Nor can requests be told apart.
    is_unframed: bool,
}

/// The db that a request goes to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Db {
    Known(u32),
    /// It is not known whether the server accepted a SELECT.
    Any,
}

impl Default for Db {
    fn default() -> Self {
        Self::Known(0)
    }
}

impl Db {
    pub fn may_be(self, db: u32) -> bool {
        self == Self::Any || self == Self::Known(db)
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct BlockingRequest {
    number: u64,
    /// The number of the blocking request before it, or 0.
    previous: u64,
    db: Db,
    words: Words,
}

/// Whether a connection waits on a blocking command.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Blocking {
    No,
    Yes,
    /// It may have sent one, and its replies cannot be paired.
    Unknown,
}

/// A blocking request that has not been answered.
#[derive(Debug, Clone, Copy)]
pub struct BlockedRequest<'a> {
    pub db: Db,
    pub words: &'a Words,
    /// Other requests wait as well, whose words were not kept.
    pub is_pipelined: bool,
}

/// Is shown in full each request that may be of interest to it.
pub trait Requests: Arguments {
    /// `db` is the one that the request goes to.
    fn end_request(&mut self, db: Db);
    /// Whether the requests that lie wholly in `bytes` need only be counted.
    fn is_indifferent_to(&self, bytes: &[u8]) -> bool;
    fn count_unseen(&mut self, requests: u64);
}

struct Both<'a, R>(&'a mut Classifier, &'a mut R);

impl<R: Arguments> Arguments for Both<'_, R> {
    #[inline]
    fn piece(&mut self, bytes: &[u8]) {
        self.0.piece(bytes);
        self.1.piece(bytes);
    }

    #[inline]
    fn end_argument(&mut self) {
        self.0.end_argument();
        self.1.end_argument();
    }
}

/// Whether a connection could be closed now without loss.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// In the middle of a request or of a transaction.
    Asking,
    AwaitingReplies,
    Settled,
    Unknown,
}

impl Pairing {
    /// Notes bytes that went to the server at `now`. Calls `lists` for each request whose reply
    /// holds cluster addresses, with its number, counted from 1.
    pub fn sent(
        &mut self,
        bytes: &[u8],
        now: Instant,
        observer: Option<&mut impl Requests>,
        lists: impl FnMut(u64, Listing),
    ) {
        if self.is_unframed {
            return;
        }
        let counted = self.count_requests(bytes, now, observer, lists);
        if counted.is_err() {
            self.is_unframed = true;
            self.give_up();
        }
    }

    /// Notes bytes from the server, and calls `answered` with the send time of each timed batch
    /// that they complete.
    pub fn received(&mut self, mut bytes: &[u8], mut answered: impl FnMut(Instant)) {
        while self.counts_replies() && !bytes.is_empty() {
            self.receive_frame(&mut bytes, &mut answered).ok();
        }
    }

    /// As `received`, but only up to the end of one frame, and also once pairing is given up.
    /// `None` means that the frame goes on.
    #[inline]
    pub fn receive_frame(
        &mut self,
        bytes: &mut &[u8],
        answered: &mut impl FnMut(Instant),
    ) -> Result<Option<FrameKind>, Unframed> {
        let framed = self.replies.next(bytes);
        match framed {
            Ok(None | Some(FrameKind::Push)) => {}
            Ok(Some(kind)) if self.counts_replies() && self.answered < self.asked => {
                self.note_reply(kind, answered);
            }
            Ok(Some(_)) | Err(Unframed) => {
                self.logins = [0; 2];
                self.give_up();
            }
        }
        framed
    }

    /// A login that came before the end of pairing is still followed to its reply.
    #[inline]
    fn counts_replies(&self) -> bool {
        !self.given_up || self.logins[1] > self.answered
    }

    pub fn is_between_replies(&self) -> bool {
        self.replies.is_between_frames()
    }

    pub fn learn(&mut self, commands: BlockingCommands) {
        self.classifier.learn(commands);
    }

    /// Whether the server has been seen to accept a login.
    pub fn is_logged_in(&self) -> bool {
        self.is_logged_in
    }

    /// The client is not reading, so what is in flight waits on the client.
    pub fn client_stalled(&mut self) {
        self.timed.clear();
        self.excused_until = self.asked;
    }

    /// When the oldest timed batch in flight was sent.
    pub fn oldest_in_flight(&self) -> Option<Instant> {
        self.timed.front().map(|batch| batch.sent)
    }

    pub fn is_mid_request(&self) -> bool {
        !self.requests.is_between_requests()
    }

    pub fn is_in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// Whether requests pass without being shown to an observer.
    pub fn is_unframed(&self) -> bool {
        self.is_unframed
    }

    /// Whether, since the last call, requests turned out to have been shown with the wrong db.
    pub fn take_mistaken_db(&mut self) -> bool {
        std::mem::take(&mut self.has_mistaken_db)
    }

    pub fn blocking(&self) -> Blocking {
        let is_unanswered = self.last_blocking.as_ref().is_some_and(|it| it.number > self.answered);
        if self.is_unframed || (self.given_up && is_unanswered) {
            Blocking::Unknown
        } else if is_unanswered {
            Blocking::Yes
        } else {
            Blocking::No
        }
    }

    pub fn blocked_request(&self) -> Option<BlockedRequest<'_>> {
        let request = self.last_blocking.as_ref().filter(|_| self.blocking() == Blocking::Yes)?;
        Some(BlockedRequest {
            db: request.db,
            words: &request.words,
            is_pipelined: request.previous > self.answered || self.asked > request.number,
        })
    }

    pub fn standing(&self) -> Standing {
        if self.given_up {
            Standing::Unknown
        } else if self.transaction.is_some() || self.is_mid_request() {
            Standing::Asking
        } else if self.answered < self.asked {
            Standing::AwaitingReplies
        } else {
            Standing::Settled
        }
    }

    fn count_requests(
        &mut self,
        mut bytes: &[u8],
        now: Instant,
        observer: Option<&mut impl Requests>,
        mut lists: impl FnMut(u64, Listing),
    ) -> Result<(), Unframed> {
        let asked_before = self.asked;
        match observer {
            Some(observer) => self.show_requests(bytes, observer, &mut lists)?,
            None => while self.next_request(&mut bytes, &mut lists)? {},
        }
        if self.asked > asked_before
            && !self.given_up
            && self.answered >= self.excused_until
            && self.timed.len() < MOST_TIMED_BATCHES
        {
            self.timed.push_back(Batch { last_request: self.asked, sent: now });
        }
        Ok(())
    }

    fn show_requests(
        &mut self,
        mut bytes: &[u8],
        observer: &mut impl Requests,
        lists: &mut impl FnMut(u64, Listing),
    ) -> Result<(), Unframed> {
        let mut must_look = false;
        while must_look || self.is_mid_request() || !observer.is_indifferent_to(bytes) {
            must_look |= !self.is_mid_request();
            if self.requests.next(&mut bytes, &mut Both(&mut self.classifier, observer))?.is_none()
            {
                return Ok(());
            }
            observer.end_request(self.db);
            self.note_request(lists);
        }
        let (asked_before, mut unfinished) = (self.asked, bytes);
        while self.next_request(&mut bytes, lists)? {
            unfinished = bytes;
        }
        observer.count_unseen(self.asked - asked_before);
        // The rest of this request may yet be of interest.
        RequestFramer::default().next(&mut unfinished, observer).map(drop)
    }

    /// Whether a request ended within `bytes`.
    #[inline]
    fn next_request(
        &mut self,
        bytes: &mut &[u8],
        lists: &mut impl FnMut(u64, Listing),
    ) -> Result<bool, Unframed> {
        let ended = self.requests.next(bytes, &mut self.classifier)?;
        if ended.is_some() {
            self.note_request(lists);
        }
        Ok(ended.is_some())
    }

    #[inline]
    fn note_request(&mut self, lists: &mut impl FnMut(u64, Listing)) {
        self.asked += 1;
        match self.classifier.finish() {
            Effect::Ordinary => {}
            Effect::Blocks => self.note_blocking(),
            Effect::EndsPairing => self.give_up(),
            Effect::OpensTransaction => self.transaction = self.transaction.or(Some(self.db)),
            Effect::RunsTransaction => {
                let at_multi = self.transaction.take();
                if let Some(db) = at_multi.filter(|db| *db != self.db) {
                    self.db_before = (self.asked, db);
                    // WATCH can abort it with no error, and its SELECT alone can fail.
                    self.db = Db::Any;
                }
            }
            Effect::DropsTransaction => {
                let at_multi = self.transaction.take();
                self.switch_db(at_multi.unwrap_or(self.db));
            }
            Effect::Resets => {
                self.transaction = None;
                self.logins = [0; 2];
                self.is_logged_in = false;
                self.switch_db(Db::Known(0));
            }
            Effect::LogsIn if self.given_up => {}
            Effect::LogsIn if self.logins[0] > self.answered => self.logins[1] = self.asked,
            Effect::LogsIn if self.logins[1] > self.answered => {
                self.logins = [self.logins[1], self.asked]
            }
            Effect::LogsIn => self.logins = [self.asked; 2],
            Effect::Selects(db) => self.note_select(Db::Known(db)),
            Effect::Lists(_) if self.given_up => {}
            Effect::Lists(listing) => lists(self.asked, listing),
        }
    }

    fn note_blocking(&mut self) {
        self.excused_until = self.asked;
        let words = self.classifier.take_words();
        // Inside MULTI, nothing blocks.
        if self.transaction.is_some() && !self.given_up {
            return;
        }
        let previous = self.last_blocking.as_ref().map_or(0, |request| request.number);
        self.last_blocking =
            Some(Box::new(BlockingRequest { number: self.asked, previous, db: self.db, words }));
    }

    fn note_select(&mut self, db: Db) {
        let is_another_unanswered = self.db_before.0 > self.answered;
        let fallback = if is_another_unanswered { Db::Any } else { self.db };
        self.db_before = (self.asked, fallback);
        self.switch_db(db);
    }

    fn switch_db(&mut self, db: Db) {
        let cannot_be_confirmed = self.given_up && db != self.db;
        self.db = if cannot_be_confirmed { Db::Any } else { db };
    }

    #[inline]
    fn note_reply(&mut self, kind: FrameKind, answered: &mut impl FnMut(Instant)) {
        self.answered += 1;
        if kind == FrameKind::Error && self.db_before.0 == self.answered {
            self.db = self.db_before.1;
            self.has_mistaken_db |= self.asked > self.answered;
        }
        self.is_logged_in |= kind == FrameKind::Reply && self.logins.contains(&self.answered);
        if let Some(&batch) = self.timed.front()
            && batch.last_request == self.answered
        {
            self.timed.pop_front();
            answered(batch.sent);
        }
    }

    fn give_up(&mut self) {
        self.given_up = true;
        self.timed = VecDeque::new();
        let is_select_unanswered = self.db_before.0 > self.answered && self.db_before.1 != self.db;
        let is_select_queued = self.transaction.is_some_and(|db| db != self.db);
        if is_select_unanswered || is_select_queued {
            self.db = Db::Any;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Cares only for bytes with an `a` in them.
    #[derive(Default)]
    struct Seen {
        /// Each request's db and words.
        requests: Vec<(Db, String)>,
        words: String,
        unseen: u64,
    }

    impl Arguments for Seen {
        fn piece(&mut self, bytes: &[u8]) {
            self.words += str::from_utf8(bytes).unwrap();
        }

        fn end_argument(&mut self) {
            self.words.push(' ');
        }
    }

    impl Requests for Seen {
        fn end_request(&mut self, db: Db) {
            self.requests.push((db, std::mem::take(&mut self.words)));
        }

        fn is_indifferent_to(&self, bytes: &[u8]) -> bool {
            !bytes.contains(&b'a')
        }

        fn count_unseen(&mut self, requests: u64) {
            self.unseen += requests;
        }
    }

    #[test]
    fn a_request_of_interest_is_shown_whole_however_it_is_split() {
        let round = "*2\r\n$3\r\nGET\r\n$1\r\nx\r\n\r\nGET y\r\n*2\r\n$3\r\nGET\r\n$3\r\nxya\r\nGET z\nDEL ba\n";
        let stream = round.repeat(3);
        for chunk in 1..=stream.len() {
            let (mut pairing, mut seen) = (Pairing::default(), Seen::default());
            for bytes in stream.as_bytes().chunks(chunk) {
                pairing.sent(bytes, Instant::now(), Some(&mut seen), |_, _| ());
            }
            assert_eq!(seen.unseen + seen.requests.len() as u64, 15);
            let words = seen.requests.iter().map(|(_, words)| words);
            assert!(words.filter(|it| it.contains('a')).eq(["GET xya ", "DEL ba "].repeat(3)));
        }
    }

    #[test]
    fn the_db_follows_only_what_the_server_accepted() {
        let (mut pairing, mut seen) = (Pairing::default(), Seen::default());
        for (requests, replies, db) in [
            ("SELECT 3\n", "+OK\r\n", 3),
            ("SELECT 99\n", "-ERR\r\n", 3),
            ("MULTI\nSELECT 4\nDISCARD\n", "+OK\r\n+QUEUED\r\n+OK\r\n", 3),
            ("RESET\n", "+RESET\r\n", 0),
        ] {
            for (requests, replies) in [(requests, replies), ("GET a\n", ":1\r\n")] {
                pairing.sent(requests.as_bytes(), Instant::now(), Some(&mut seen), |_, _| ());
                pairing.received(replies.as_bytes(), |_| ());
            }
            assert_eq!(seen.requests.last().unwrap().0, Db::Known(db), "{requests}");
        }
    }

    /// Plays `> request` and `< reply` steps, a byte at a time.
    fn after(steps: &[&str]) -> (Pairing, Seen) {
        let mut pairing = Pairing::default();
        let mut seen = Seen::default();
        for step in steps {
            let (direction, text) = step.split_at(2);
            for byte in text.as_bytes().chunks(1) {
                match direction {
                    "> " => pairing.sent(byte, Instant::now(), Some(&mut seen), |_, _| ()),
                    _ => pairing.received(byte, |_| ()),
                }
            }
        }
        (pairing, seen)
    }

    #[test]
    fn requests_are_still_shown_once_replies_cannot_be_paired() {
        for (steps, db) in [
            (&["> SELECT 2\n", "< +OK\r\n", "> SUBSCRIBE c\n"][..], Db::Known(2)),
            (&["< +unasked\r\n"], Db::Known(0)),
            (&["> CLIENT REPLY OFF\nSELECT 0\n"], Db::Known(0)),
            (&["> CLIENT REPLY OFF\nSELECT 2\n"], Db::Any),
            (&["> SELECT 2\nSUBSCRIBE c\n"], Db::Any),
            (&["> MULTI\nSELECT 5\nEXEC\n", "< +OK\r\n+QUEUED\r\n*-1\r\n"], Db::Any),
            (&["> SELECT 98\nSELECT 99\n", "< -ERR\r\n-ERR\r\n"], Db::Any),
        ] {
            let (_, seen) = after(&[steps, &["> GET a\n"]].concat());
            assert_eq!(seen.requests.last(), Some(&(db, "GET a ".into())), "{steps:?}");
        }
    }

    #[test]
    fn requests_behind_a_refused_select_are_owned_up_to() {
        assert!(after(&["> SELECT 99\nGET a\n", "< -ERR\r\n"]).0.take_mistaken_db());
        assert!(!after(&["> SELECT 99\n", "< -ERR\r\n"]).0.take_mistaken_db());
        assert!(!after(&["> MULTI\nEXEC\nGET a\n", "< +OK\r\n-ERR\r\n"]).0.take_mistaken_db());
    }

    #[test]
    fn a_blocking_request_is_kept_until_it_is_answered() {
        let kept = |steps: &[&str]| {
            let (pairing, _) = after(steps);
            let request = pairing.blocked_request()?;
            let words: Vec<_> =
                (0..request.words.count()).map(|at| request.words.get(at)).collect();
            Some((String::from_utf8(words.join(&b' ')).unwrap(), request.is_pipelined))
        };
        let xread = "xread COUNT 1 BLOCK 0 STREAMS S $";
        assert_eq!(kept(&[&format!("> {xread}\n")]), Some((xread.into(), false)));
        assert_eq!(kept(&["> GET a\nBLPOP Q 0\n"]), Some(("blpop Q 0".into(), false)));
        assert_eq!(kept(&["> BLPOP q 0\nGET a\n"]), Some(("blpop q 0".into(), true)));
        assert_eq!(kept(&["> BLPOP p 0\nBLPOP q 0\n"]), Some(("blpop q 0".into(), true)));
        assert_eq!(kept(&["> BLPOP q 0\n", "< *-1\r\n"]), None);
        assert_eq!(kept(&["> XREAD STREAMS s 0\n"]), None);
        assert_eq!(kept(&["> MULTI\nBLPOP q 0\n"]), None);

        let (pairing, _) = after(&[&format!("> BLPOP {}0\n", "q ".repeat(10_000))]);
        assert!(pairing.blocked_request().unwrap().words.is_cut_short());
    }

    #[test]
    fn blocking_is_unknown_only_where_a_blocking_request_may_be_unanswered() {
        assert_eq!(after(&["> SUBSCRIBE c\n"]).0.blocking(), Blocking::No);
        assert_eq!(after(&["> SUBSCRIBE c\nBLPOP q 0\n"]).0.blocking(), Blocking::Unknown);
        assert_eq!(after(&["> GET 'a'\n"]).0.blocking(), Blocking::Unknown);
    }

    /// Plays `> request`, `< reply` and `stall` steps. Gives the steps whose batches were timed.
    fn timed_steps(steps: &[&str]) -> Vec<u64> {
        let (mut pairing, start, mut timed) = (Pairing::default(), Instant::now(), Vec::new());
        for (index, step) in (0..).zip(steps) {
            match step.split_at(2) {
                ("> ", bytes) => pairing.sent(
                    bytes.as_bytes(),
                    start + Duration::from_secs(index),
                    None::<&mut Seen>,
                    |_, _| (),
                ),
                ("< ", bytes) => {
                    pairing.received(bytes.as_bytes(), |sent| timed.push((sent - start).as_secs()))
                }
                _ => pairing.client_stalled(),
            }
        }
        timed
    }

    #[test]
    fn a_pipeline_is_one_sample_taken_at_its_last_reply() {
        assert!(timed_steps(&["> GET a\nGET b\n", "< :1\r\n"]).is_empty());
        assert_eq!(timed_steps(&["> GET a\nGET b\n", "> PING\n", "< :1\r\n:2\r\n:3\r\n"]), [0, 1]);
    }

    #[test]
    fn a_request_is_timed_from_its_last_byte() {
        assert_eq!(timed_steps(&["> GET", ">  a\n", "< :1\r\n"]), [1]);
    }

    #[test]
    fn blocking_commands_and_what_queues_behind_them_are_left_out() {
        for blocking in ["> BLPOP q 0\n", "> xread COUNT 1 Block 0 STREAMS s $\n", "> WAIT 1 0\n"] {
            let steps = [blocking, "> GET a\n", "< :1\r\n:2\r\n", "> GET b\n", "< :3\r\n"];
            assert_eq!(timed_steps(&steps), [3], "{blocking}");
        }
        assert_eq!(timed_steps(&["> XREAD STREAMS s 0\n", "< *-1\r\n"]), [0]);
    }

    #[test]
    fn pushes_answer_nothing() {
        assert!(timed_steps(&["> GET a\n", "< >1\r\n+x\r\n"]).is_empty());
        assert_eq!(timed_steps(&["> GET a\n", "< >1\r\n+x\r\n:1\r\n"]), [0]);
    }

    #[test]
    fn time_that_the_client_spends_not_reading_is_left_out() {
        let steps = ["> GET a\n", "stall", "> GET b\n", "< :1\r\n:2\r\n", "> GET c\n", "< :3\r\n"];
        assert_eq!(timed_steps(&steps), [4]);
    }

    #[test]
    fn measuring_ends_where_pairing_cannot_be_trusted() {
        for first in ["> SUBSCRIBE c\n", "> CLIENT reply SKIP\n", "> MONITOR\n", "< +unasked\r\n"] {
            assert!(timed_steps(&[first, "> GET a\n", "< :1\r\n:2\r\n"]).is_empty(), "{first}");
        }
    }

    #[test]
    fn memory_is_bounded_however_much_is_in_flight() {
        let mut pairing = Pairing::default();
        (0..10_000)
            .for_each(|_| pairing.sent(b"PING\n", Instant::now(), None::<&mut Seen>, |_, _| ()));
        assert_eq!(pairing.timed.len(), MOST_TIMED_BATCHES);
    }
}
