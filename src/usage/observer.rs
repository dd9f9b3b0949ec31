//! One connection's view of the watches. It exists only while there are some.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Watch, Watchlist};
use crate::resp::{Arguments, Requests};
use crate::upstream::Endpoint;

/// Only this much of an argument is kept: enough for any real key, and little of a large value.
const LONGEST_ARGUMENT: usize = 8 << 10;
/// Past these, the rest of one request is not looked at.
const MOST_BYTES: usize = 8 << 20;
const MOST_ARGUMENTS: usize = 1 << 20;
const KEPT_CAPACITY: usize = 16 << 10;
/// A longer read is mostly one value, which is quicker to step over than to search.
const LONGEST_SEARCH: usize = 32 << 10;

struct Watched {
    watch: Arc<Watch>,
    /// Of the last command in this watch's table. A connection tends to repeat itself.
    place: Option<usize>,
}

pub struct Observer {
    watched: Vec<Watched>,
    client: Endpoint,
    bytes: Vec<u8>,
    /// Where each argument starts in `bytes`, and where the next would.
    bounds: Vec<u32>,
    last_command: Vec<u8>,
    /// The observer came in the middle of this request.
    is_partial: bool,
    requests: u64,
}

impl Observer {
    /// Brings a connection's observer in line with `list`. `is_mid_request` is the connection's state.
    pub fn refresh(
        observer: Option<Box<Self>>,
        list: &Watchlist,
        client: &Endpoint,
        is_mid_request: bool,
    ) -> Option<Box<Self>> {
        let watched: Vec<Watched> =
            list.watches().into_iter().map(|watch| Watched { watch, place: None }).collect();
        if watched.is_empty() {
            return None;
        }
        let (bytes, bounds, is_partial) = match observer {
            Some(old) => (old.bytes, old.bounds, old.is_partial),
            None => (Vec::new(), vec![0], is_mid_request),
        };
        Some(Box::new(Self {
            watched,
            client: client.clone(),
            bytes,
            bounds,
            last_command: Vec::new(),
            is_partial,
            requests: 0,
        }))
    }

    /// Reports how many requests were looked at, once for each read.
    pub fn flush(&mut self) {
        let requests = std::mem::take(&mut self.requests);
        for Watched { watch, .. } in &self.watched {
            watch.requests.fetch_add(requests, Relaxed);
        }
    }

    fn look(&mut self, db: u32) {
        let count = self.bounds.len() - 1;
        let argument = |index: usize| {
            &self.bytes[self.bounds[index] as usize..self.bounds[index + 1] as usize]
        };
        if argument(0) != self.last_command {
            argument(0).clone_into(&mut self.last_command);
            self.watched.iter_mut().for_each(|it| it.place = it.watch.table.find(argument(0)));
        }
        for Watched { watch, place } in &self.watched {
            let Some(place) = place.filter(|_| watch.db == db) else { continue };
            let command = watch.table.resolve(place, (count > 1).then(|| argument(1)));
            if let Some(key) = command.find_key(count, argument, |key| watch.selects(key)) {
                watch.record(key, &command.name, &self.client);
            }
        }
        self.requests += 1;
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
    fn end_request(&mut self, db: u32) {
        if !std::mem::take(&mut self.is_partial) {
            self.look(db);
        }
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
