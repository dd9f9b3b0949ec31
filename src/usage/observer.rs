//! One connection's view of the watches. It exists only while there are some.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::report::UnseenReason;
use super::watch::{ObservedClient, Watch};
use super::watchlist::Watchlist;
use crate::resp::{Arguments, BlockedRequest, Db, Pairing, Requests};

/// Only this much of an argument is kept: enough for any real key, and little of a large value.
const LONGEST_ARGUMENT: usize = 8 << 10;
/// Past these, the rest of one request is not looked at.
const MOST_BYTES: usize = 8 << 20;
const MOST_ARGUMENTS: usize = 1 << 20;
const KEPT_CAPACITY: usize = 16 << 10;
/// A longer read is mostly one value, which is quicker to step over than to search.
const LONGEST_SEARCH: usize = 32 << 10;
/// On a busy proxy, some request is always half read when a watch begins. One that ends this soon
/// is no different from one that ended just before.
const STRADDLING_GRACE: Duration = Duration::from_millis(250);
/// These can write a key in another db than their connection's.
const CROSS_DB_COMMANDS: [&[u8]; 2] = [b"move", b"copy"];

struct Watched {
    watch: Arc<Watch>,
    /// Of the last command in this watch's table. A connection tends to repeat itself.
    place: Option<usize>,
    /// The watch knows that this client is unseen, and need not be told at each request.
    is_reported: Cell<bool>,
}

pub struct Observer {
    watched: Vec<Watched>,
    client: ObservedClient,
    bytes: Vec<u8>,
    /// Where each argument starts in `bytes`, and where the next would.
    bounds: Vec<u32>,
    last_command: Vec<u8>,
    /// The observer came in the middle of this request.
    is_partial: bool,
    requests: u64,
}

impl Observer {
    /// Brings a connection's observer in line with `list`, and shows each watch that is new to it
    /// the request on which the connection is blocked.
    pub fn refresh(
        old: Option<Box<Self>>,
        list: &Watchlist,
        client: ObservedClient,
        pairing: &Pairing,
    ) -> Option<Box<Self>> {
        let watches = list.watches();
        if watches.is_empty() {
            return None;
        }
        let mut observer = old.unwrap_or_else(|| Box::new(Self::new(client, pairing)));
        observer.watched.retain(|it| watches.iter().any(|watch| Arc::ptr_eq(watch, &it.watch)));
        for watch in watches {
            if observer.watched.iter().any(|it| Arc::ptr_eq(&watch, &it.watch)) {
                continue;
            }
            let place = watch.table.find(&observer.last_command);
            let watched = Watched { watch, place, is_reported: Cell::new(false) };
            if let Some(request) = pairing.blocked_request() {
                watched.look_at_blocked(request, &observer.client);
            }
            // What it has queued runs at EXEC, under the watch.
            if pairing.is_in_transaction() && watched.watch.age() > STRADDLING_GRACE {
                watched.report_unseen(&observer.client, b"", UnseenReason::SentBeforeWatch);
            }
            observer.watched.push(watched);
        }
        Some(observer)
    }

    fn new(client: ObservedClient, pairing: &Pairing) -> Self {
        Self {
            watched: Vec::new(),
            client,
            bytes: Vec::new(),
            bounds: vec![0],
            last_command: Vec::new(),
            is_partial: pairing.is_mid_request(),
            requests: 0,
        }
    }

    /// Reports how many requests were looked at, once for each read.
    pub fn flush(&mut self) {
        let requests = std::mem::take(&mut self.requests);
        for Watched { watch, .. } in &self.watched {
            watch.requests.fetch_add(requests, Relaxed);
        }
    }

    /// Tells every watch that this client sent something whose keys are not known.
    pub fn report_unseen(&self, reason: UnseenReason) {
        for watched in &self.watched {
            watched.report_unseen(&self.client, b"", reason);
        }
    }

    fn look(&mut self, db: Db) {
        let count = self.bounds.len() - 1;
        let argument = |index: usize| {
            &self.bytes[self.bounds[index] as usize..self.bounds[index + 1] as usize]
        };
        if argument(0) != self.last_command {
            argument(0).clone_into(&mut self.last_command);
            for watched in &mut self.watched {
                watched.place = watched.watch.table.find(argument(0));
            }
        }
        let is_cut_short = self.bytes.len() == MOST_BYTES || count == MOST_ARGUMENTS;
        let crosses_dbs =
            CROSS_DB_COMMANDS.iter().any(|name| argument(0).eq_ignore_ascii_case(name));
        let db = if crosses_dbs { Db::Any } else { db };
        for watched in self.watched.iter().filter(|it| db.may_be(it.watch.db)) {
            if let Some(place) = watched.place {
                watched.look_for_keys(place, count, argument, &self.client);
            }
            if is_cut_short {
                watched.report_unseen(&self.client, argument(0), UnseenReason::TooLarge);
            }
        }
        self.requests += 1;
    }

    fn report_partial(&self, db: Db) {
        for watched in self.watched.iter().filter(|it| db.may_be(it.watch.db)) {
            if watched.watch.age() > STRADDLING_GRACE {
                watched.report_unseen(&self.client, b"", UnseenReason::SentBeforeWatch);
            }
        }
    }
}

impl Watched {
    /// `place` is the command's in the watch's table.
    fn look_for_keys<'a>(
        &self,
        place: usize,
        count: usize,
        argument: impl Fn(usize) -> &'a [u8],
        client: &ObservedClient,
    ) {
        let command = self.watch.table.resolve(place, (count > 1).then(|| argument(1)));
        let may_be_selected = |key: &[u8]| self.watch.selects(key) || key.len() == LONGEST_ARGUMENT;
        match command.find_key(count, &argument, may_be_selected) {
            Some(key) if self.watch.selects(key) => {
                self.watch.record_use(key, &command.name, &client.peer);
            }
            Some(_) => self.report_unseen(client, argument(0), UnseenReason::TooLarge),
            None => {}
        }
    }

    fn look_at_blocked(&self, request: BlockedRequest, client: &ObservedClient) {
        let words = request.words;
        let name = words.get(0);
        if request.db.may_be(self.watch.db) {
            if words.is_cut_short() {
                self.report_unseen(client, name, UnseenReason::TooLarge);
            } else if let Some(place) = self.watch.table.find(name) {
                self.look_for_keys(place, words.count(), |index| words.get(index), client);
            }
        }
        if request.is_pipelined {
            self.report_unseen(client, name, UnseenReason::PipelinedBehindBlocking);
        }
    }

    fn report_unseen(&self, client: &ObservedClient, command: &[u8], reason: UnseenReason) {
        if !self.is_reported.get() {
            self.is_reported.set(true);
            self.watch.record_unseen(client, command, reason);
        }
    }
}

impl Arguments for Observer {
    #[inline]
    fn piece(&mut self, bytes: &[u8]) {
        let start = self.bounds[self.bounds.len() - 1] as usize;
        let room = (start + LONGEST_ARGUMENT).min(MOST_BYTES) - self.bytes.len();
        self.bytes.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }

    #[inline]
    fn end_argument(&mut self) {
        if self.bounds.len() <= MOST_ARGUMENTS {
            self.bounds.push(self.bytes.len() as u32);
        }
    }
}

impl Requests for Observer {
    #[inline]
    fn end_request(&mut self, db: Db) {
        if self.is_partial {
            self.report_partial(db);
        } else {
            self.look(db);
        }
        self.is_partial = false;
        self.bytes.clear();
        self.bounds.truncate(1);
        self.bytes.shrink_to(KEPT_CAPACITY);
        self.bounds.shrink_to(KEPT_CAPACITY / 4);
    }

    #[inline]
    fn is_indifferent_to(&self, bytes: &[u8]) -> bool {
        bytes.len() <= LONGEST_SEARCH && self.watched.iter().all(|it| !it.watch.may_be_in(bytes))
    }

    fn count_unseen(&mut self, requests: u64) {
        self.requests += requests;
    }
}
