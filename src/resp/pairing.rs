//! Turns one connection's two byte streams into latency samples.
//!
//! Requests that arrive in one read are one batch and give one sample, so a stall is not diluted
//! by the replies behind it.

use std::collections::VecDeque;
use std::time::Instant;

use super::command::{Classifier, Effect};
use super::{Arguments, FrameKind, Listing, ReplyFramer, RequestFramer, Unframed};

/// Batches past this many in flight are counted but not timed, which bounds memory.
const MOST_TIMED_BATCHES: usize = 128;

#[derive(Debug, Clone, Copy)]
struct Batch {
    last_request: u64,
    sent: Instant,
}

#[derive(Debug, Default)]
pub struct Pairing {
    requests: RequestFramer,
    classifier: Classifier,
    replies: ReplyFramer,
    asked: u64,
    answered: u64,
    /// Until this request is answered, delay is not the server's doing.
    excused_until: u64,
    timed: VecDeque<Batch>,
    db: u32,
    /// The last request that changed `db`, and the db to go back to if it fails.
    db_before: (u64, u32),
    /// While one is open: the db at its MULTI.
    transaction: Option<u32>,
    given_up: bool,
}

/// Is shown in full each request that may be of interest to it.
pub trait Requests: Arguments {
    /// `db` is the one that the request goes to.
    fn end_request(&mut self, db: u32);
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
        if !self.given_up && self.count_requests(bytes, now, observer, lists).is_err() {
            self.give_up();
        }
    }

    /// Notes bytes from the server, and calls `answered` with the send time of each timed batch
    /// that they complete.
    pub fn received(&mut self, bytes: &[u8], answered: impl FnMut(Instant)) {
        if !self.given_up && self.count_replies(bytes, answered).is_err() {
            self.give_up();
        }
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
            self.note_request(lists)?;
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
        ended.map_or(Ok(false), |()| self.note_request(lists).map(|()| true))
    }

    #[inline]
    fn note_request(&mut self, lists: &mut impl FnMut(u64, Listing)) -> Result<(), Unframed> {
        self.asked += 1;
        match self.classifier.finish() {
            Effect::Ordinary => {}
            Effect::Blocks => self.excused_until = self.asked,
            Effect::EndsPairing => return Err(Unframed),
            Effect::OpensTransaction => self.transaction = self.transaction.or(Some(self.db)),
            Effect::RunsTransaction => {
                self.db_before = (self.asked, self.transaction.take().unwrap_or(self.db))
            }
            Effect::DropsTransaction => self.db = self.transaction.take().unwrap_or(self.db),
            Effect::Resets => (self.db, self.transaction) = (0, None),
            Effect::Selects(db) => {
                self.db_before = (self.asked, std::mem::replace(&mut self.db, db))
            }
            Effect::Lists(listing) => lists(self.asked, listing),
        }
        Ok(())
    }

    fn count_replies(
        &mut self,
        mut bytes: &[u8],
        mut answered: impl FnMut(Instant),
    ) -> Result<(), Unframed> {
        while let Some(kind) = self.replies.next(&mut bytes)? {
            if kind == FrameKind::Push {
                continue;
            }
            if self.answered == self.asked {
                return Err(Unframed);
            }
            self.answered += 1;
            if kind == FrameKind::Error && self.db_before.0 == self.answered {
                self.db = self.db_before.1;
            }
            if let Some(&batch) = self.timed.front()
                && batch.last_request == self.answered
            {
                self.timed.pop_front();
                answered(batch.sent);
            }
        }
        Ok(())
    }

    fn give_up(&mut self) {
        self.given_up = true;
        self.timed = VecDeque::new();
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
        requests: Vec<(u32, String)>,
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
        fn end_request(&mut self, db: u32) {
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
            ("MULTI\nSELECT 5\nEXEC\n", "+OK\r\n+QUEUED\r\n*1\r\n+OK\r\n", 5),
            ("RESET\n", "+RESET\r\n", 0),
        ] {
            for (requests, replies) in [(requests, replies), ("GET a\n", ":1\r\n")] {
                pairing.sent(requests.as_bytes(), Instant::now(), Some(&mut seen), |_, _| ());
                pairing.received(replies.as_bytes(), |_| ());
            }
            assert_eq!(seen.requests.last().unwrap().0, db, "{requests}");
        }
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
