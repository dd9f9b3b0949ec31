//! Judges from one server's successive CLIENT LISTs which of its clients can be spoken for.
//!
//! A list and the proxy's own records are never of quite the same instant. So an entry that
//! matches nothing is taken for foreign only once it is in two lists in a row. Whatever lives
//! for less than that is left to `total_connections_received`.

#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

use super::client_list::Entry;
use super::connections::ProxyConnection;
use super::report::{Coverage, MOST_NAMED, ServerGap, UnseenClient, UnseenReason, label};
use crate::resp::is_known_to_block;
use crate::upstream::Endpoint;

/// What one server said at one census, and what this process knew of itself meanwhile.
#[derive(Debug, Clone)]
pub(super) struct Listing {
    pub stats: Stats,
    pub entries: Vec<Entry>,
    /// The host that the server sees this process's connections come from.
    pub own_host: String,
    pub proxy_before: Vec<ProxyConnection>,
    pub proxy_after: Vec<ProxyConnection>,
}

#[derive(Debug, Clone)]
pub(super) struct Stats {
    pub run_id: Option<String>,
    pub role: String,
    pub connections_received: u64,
    /// This process's dials that can no longer add to `connections_received`.
    pub dials_settled: u64,
    /// All its dials that can have added to it.
    pub dials_begun: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Owner {
    /// Its address is that of one of the proxy's connections.
    Proxy,
    /// Behind NAT or on a Unix socket: the proxy has a connection for each such entry.
    ProxyByCount,
    /// There are more such entries than the proxy has connections, so any may be foreign.
    Ambiguous,
    Foreign,
    NotAClient,
    /// It matches nothing, and has been in one list only.
    Undecided,
}

#[derive(Debug)]
struct Tracked {
    first: Entry,
    latest: Entry,
    was_in_first_list: bool,
    was_in_previous_list: bool,
    owner: Owner,
    is_unseen: bool,
}

#[derive(Debug)]
pub(super) struct Evidence {
    server: Endpoint,
    baseline: Stats,
    latest: Stats,
    /// The entries of the latest list, by id.
    tracked: HashMap<u64, Tracked>,
    /// The numbers of the proxy's connections just after it.
    proxy_numbers: HashSet<u64>,
    /// An address has matched, so there is no NAT on the way.
    addresses_match: bool,
    unseen_count: u64,
    unseen: Vec<UnseenClient>,
    /// Since the baseline: connections that this process cannot have opened.
    foreign_connections: u64,
    /// Those that were then found in a list.
    listed_arrivals: u64,
}

impl Evidence {
    pub(super) fn new(server: Endpoint, first: Listing) -> Self {
        let mut evidence = Self {
            server,
            baseline: first.stats.clone(),
            latest: first.stats.clone(),
            tracked: HashMap::new(),
            proxy_numbers: HashSet::new(),
            addresses_match: false,
            unseen_count: 0,
            unseen: Vec::new(),
            foreign_connections: 0,
            listed_arrivals: 0,
        };
        evidence.start_from(first);
        evidence
    }

    /// After an error, the evidence starts afresh from `listing`.
    pub(super) fn add(&mut self, listing: Listing) -> Result<(), ServerGap> {
        if let Some(gap) = self.break_before(&listing.stats) {
            self.start_from(listing);
            return Err(gap);
        }
        self.latest = listing.stats.clone();
        self.count_foreign_connections();
        self.track(&listing.entries);
        self.judge(&listing);
        Ok(())
    }

    /// Whether another list would tell more.
    pub(super) fn has_undecided(&self) -> bool {
        self.tracked.values().any(|it| it.owner == Owner::Undecided)
    }

    /// Whether a foreign client could send a command in the server's current second unnoticed.
    pub(super) fn is_blind_this_second(&self) -> bool {
        self.tracked.values().any(|it| {
            matches!(it.owner, Owner::Foreign | Owner::Ambiguous) && it.latest.may_act_unnoticed()
        })
    }

    pub(super) fn proxy_numbers(&self) -> &HashSet<u64> {
        &self.proxy_numbers
    }

    pub(super) fn coverage(&self) -> Coverage {
        let count_seen = |owners: [Owner; 2]| {
            let is_counted = |it: &&Tracked| !it.is_unseen && owners.contains(&it.owner);
            self.tracked.values().filter(is_counted).count() as u64
        };
        let silent = count_seen([Owner::Foreign, Owner::Ambiguous]);
        let seen = silent + count_seen([Owner::Proxy, Owner::ProxyByCount]);
        let short_lived = self.foreign_connections.saturating_sub(self.listed_arrivals);
        Coverage {
            seen,
            silent,
            total: seen + self.unseen_count + short_lived,
            unseen: self.unseen.clone(),
            short_lived,
            ..Coverage::default()
        }
    }

    fn start_from(&mut self, listing: Listing) {
        self.baseline = listing.stats.clone();
        self.latest = listing.stats.clone();
        self.foreign_connections = 0;
        self.listed_arrivals = 0;
        self.tracked.clear();
        for entry in &listing.entries {
            let tracked = Tracked { was_in_first_list: true, ..Tracked::new(entry) };
            self.tracked.insert(entry.id, tracked);
        }
        self.judge(&listing);
    }

    fn break_before(&self, stats: &Stats) -> Option<ServerGap> {
        if stats.run_id != self.latest.run_id {
            Some(ServerGap::Restarted)
        } else if stats.role != self.latest.role {
            Some(ServerGap::RoleChanged)
        } else if stats.connections_received < self.latest.connections_received {
            Some(ServerGap::StatsReset)
        } else {
            None
        }
    }

    /// A lower bound: every dial that was under way at either end is taken to lie in between.
    fn count_foreign_connections(&mut self) {
        let received = self.latest.connections_received - self.baseline.connections_received;
        let own_at_most = self.latest.dials_begun.saturating_sub(self.baseline.dials_settled);
        let foreign = received.saturating_sub(own_at_most);
        self.foreign_connections = self.foreign_connections.max(foreign);
    }

    fn track(&mut self, entries: &[Entry]) {
        let mut previous = std::mem::take(&mut self.tracked);
        for entry in entries {
            let tracked = match previous.remove(&entry.id) {
                Some(known) => {
                    Tracked { latest: entry.clone(), was_in_previous_list: true, ..known }
                }
                None => Tracked::new(entry),
            };
            if !tracked.was_in_previous_list && entry.is_replication_or_sentinel() {
                self.listed_arrivals += 1;
            }
            self.tracked.insert(entry.id, tracked);
        }
        for gone in previous.values().filter(|it| !it.is_unseen) {
            match gone.owner {
                Owner::Foreign => self.record_unseen(&gone.latest, UnseenReason::Left),
                Owner::Ambiguous => {
                    self.record_unseen(&gone.latest, UnseenReason::Indistinguishable);
                }
                _ => {}
            }
        }
    }

    fn judge(&mut self, listing: &Listing) {
        let by_address: HashMap<&Endpoint, &ProxyConnection> =
            (listing.proxy_before.iter().chain(&listing.proxy_after))
                .filter_map(|connection| Some((connection.seen_as.as_ref()?, connection)))
                .collect();
        let connection_of =
            |entry: &Entry| by_address.get(&entry.addr.parse::<Endpoint>().ok()?).copied();
        self.match_by_address_and_name(|entry| connection_of(entry).is_some());
        self.match_by_count(listing);
        self.proxy_numbers = listing.proxy_after.iter().map(|it| it.number).collect();

        let any_may_block_unseen = listing.proxy_after.iter().any(|it| it.may_block_unseen);
        for entry in &listing.entries {
            let may_block_unseen =
                connection_of(entry).map_or(any_may_block_unseen, |it| it.may_block_unseen);
            let Some(tracked) = self.tracked.get_mut(&entry.id) else { continue };
            let reason = tracked.why_unseen(may_block_unseen).filter(|_| !tracked.is_unseen);
            let Some(reason) = reason else { continue };
            tracked.is_unseen = true;
            let is_foreign = matches!(tracked.owner, Owner::Foreign | Owner::Ambiguous);
            if is_foreign && !tracked.was_in_first_list {
                self.listed_arrivals += 1;
            }
            self.record_unseen(entry, reason);
        }
    }

    fn match_by_address_and_name(&mut self, is_proxy_address: impl Fn(&Entry) -> bool) {
        for tracked in self.tracked.values_mut().filter(|it| it.owner != Owner::Proxy) {
            let entry = &tracked.latest;
            if is_proxy_address(entry) {
                tracked.owner = Owner::Proxy;
                self.addresses_match = true;
            } else if entry.is_slacktide() || entry.is_replication_or_sentinel() {
                tracked.owner = Owner::NotAClient;
            } else if tracked.owner == Owner::NotAClient {
                tracked.owner = Owner::Undecided;
            }
        }
    }

    /// Decides on the entries that have matched nothing in two lists in a row.
    fn match_by_count(&mut self, listing: &Listing) {
        // A connection that is in both lists was open just after the one, and just before the other.
        let unmatched_connections = (listing.proxy_before.iter())
            .filter(|it| self.proxy_numbers.contains(&it.number))
            .filter(|it| it.seen_as.is_none() || !self.addresses_match)
            .count();
        let mut from_own_host = Vec::new();
        for tracked in self.tracked.values_mut().filter(|it| it.was_in_previous_list) {
            if matches!(tracked.owner, Owner::Proxy | Owner::NotAClient | Owner::Foreign) {
                continue;
            }
            if tracked.latest.host() == listing.own_host {
                from_own_host.push(tracked);
            } else {
                tracked.owner = Owner::Foreign;
            }
        }
        let owner = if from_own_host.len() <= unmatched_connections {
            Owner::ProxyByCount
        } else if unmatched_connections == 0 {
            Owner::Foreign
        } else {
            Owner::Ambiguous
        };
        // A count that fits now does not clear the entries of one that did not.
        for tracked in from_own_host {
            if tracked.owner != Owner::Ambiguous || owner == Owner::Foreign {
                tracked.owner = owner;
            }
        }
    }

    fn record_unseen(&mut self, entry: &Entry, reason: UnseenReason) {
        self.unseen_count += 1;
        if self.unseen.len() < MOST_NAMED {
            self.unseen.push(UnseenClient {
                addr: label(&entry.addr).unwrap_or_default(),
                name: label(&entry.name),
                last_command: label(&entry.last_command),
                server: self.server.clone(),
                reason,
            });
        }
    }
}

impl Tracked {
    fn new(entry: &Entry) -> Self {
        Self {
            first: entry.clone(),
            latest: entry.clone(),
            was_in_first_list: false,
            was_in_previous_list: false,
            owner: Owner::Undecided,
            is_unseen: false,
        }
    }

    fn why_unseen(&self, may_block_unseen: bool) -> Option<UnseenReason> {
        match self.owner {
            Owner::NotAClient | Owner::Undecided => None,
            _ if self.latest.is_tracking() => Some(UnseenReason::Tracking),
            Owner::Proxy | Owner::ProxyByCount => {
                let is_captured =
                    is_known_to_block(self.first.last_command.as_bytes()) && !may_block_unseen;
                let is_unseen = self.is_blocked_since_before_watch() && !is_captured;
                is_unseen.then_some(UnseenReason::BlockedBeforeWatch)
            }
            Owner::Foreign => self.why_not_silent(),
            Owner::Ambiguous => self.why_not_silent().map(|_| UnseenReason::Indistinguishable),
        }
    }

    fn why_not_silent(&self) -> Option<UnseenReason> {
        if !self.was_in_first_list {
            Some(UnseenReason::Arrived)
        } else if self.first.is_blocked() || self.latest.is_blocked() {
            Some(UnseenReason::Blocked)
        } else if !self.latest.is_silent_since(&self.first) {
            Some(UnseenReason::Active)
        } else {
            None
        }
    }

    /// A search or a durable write also shows as blocked, but not for a second.
    fn is_blocked_since_before_watch(&self) -> bool {
        self.was_in_first_list
            && self.first.is_blocked()
            && self.latest.is_blocked()
            && self.latest.idle > 0
            && self.latest.is_silent_since(&self.first)
    }
}
