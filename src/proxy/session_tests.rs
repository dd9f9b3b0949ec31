//! Plays scripted conversations through a session, cut and moved at any byte.

use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::addresses::{Directory, Translator};
use super::connection::Passport;
use super::relay::{SNAPSHOT_FORMAT, Snapshot};
use super::session::{ReplySink, ReplyStep, RequestStep, Session};
use crate::resp::Standing;
use crate::testing::seeded;
use crate::upstream::Endpoint;
use crate::usage::Observer;

/// A request, its reply, and that reply as a cluster's client gets it.
type Exchange = (&'static str, &'static str, Option<&'static str>);

const EXCHANGES: [Exchange; 9] = [
    ("PING\r\n", "+PONG\r\n", None),
    ("*2\r\n$3\r\nGET\r\n$1\r\nk\r\n", "$13\r\n-MOVED 1 a:1\n\r\n", None),
    ("*2\r\n$3\r\nGET\r\n$1\r\nk\r\n", "-MOVED 1 a:1\r\n", Some("-MOVED 1 front:7\r\n")),
    ("GET far\n", "-MOVED 1 stranger:1\r\n", None),
    ("BLPOP queue 0\n", ">2\r\n+invalidate\r\n_\r\n*2\r\n$1\r\nq\r\n$1\r\nv\r\n", None),
    ("MULTI\nINCR n\nEXEC\n", "+OK\r\n+QUEUED\r\n*1\r\n:1\r\n", None),
    ("SELECT 9\n", "-ERR no\r\n", None),
    ("AUTH secret\n", "+OK\r\n", None),
    (
        "CLUSTER SLOTS\n",
        "*1\r\n*3\r\n:0\r\n:9\r\n*3\r\n$1\r\na\r\n:1\r\n$2\r\nid\r\n",
        Some("*1\r\n*3\r\n:0\r\n:9\r\n*3\r\n$5\r\nfront\r\n:7\r\n$2\r\nid\r\n"),
    ),
];

#[derive(Debug, Clone, Copy)]
enum Event {
    Request(usize),
    Reply(usize),
    Move,
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        (1..40usize).prop_map(Event::Request),
        (1..40usize).prop_map(Event::Reply),
        Just(Event::Move),
    ];
    prop::collection::vec(event, 0..60)
}

fn exchanges() -> impl Strategy<Value = Vec<Exchange>> {
    prop::collection::vec(prop::sample::select(&EXCHANGES[..]), 1..10)
}

impl ReplySink for Vec<u8> {
    fn forward(&mut self, bytes: &[u8]) {
        self.extend(bytes);
    }

    fn answered(&mut self, _: Instant) {}
}

struct Conversation {
    session: Session,
    translator: Translator,
    exchanges: Vec<Exchange>,
    /// How many bytes have gone to the server, and come from it.
    forwarded: usize,
    received: usize,
    delivered: Vec<u8>,
}

impl Conversation {
    fn new(exchanges: Vec<Exchange>, is_cluster: bool) -> Self {
        let directory = Directory { announced_host: Some("front".into()), ..Directory::default() };
        directory.ports.write().by_endpoint.insert(Endpoint::tcp("a", 1), 7);
        directory.ports.write().by_id.insert("id".into(), 7);
        Self {
            session: Session::new(is_cluster),
            translator: Translator::new(directory.into(), [0; 4].into(), Endpoint::tcp("a", 1)),
            exchanges,
            forwarded: 0,
            received: 0,
            delivered: Vec::new(),
        }
    }

    /// The exchanges whose requests the server has in full.
    fn asked(&self) -> impl Iterator<Item = &Exchange> {
        let mut end = 0;
        self.exchanges.iter().take_while(move |(request, ..)| {
            end += request.len();
            end <= self.forwarded
        })
    }

    fn owed(&self) -> String {
        let is_cluster = self.session.is_cluster();
        self.asked()
            .map(|(_, reply, other)| other.filter(|_| is_cluster).unwrap_or(reply))
            .collect()
    }

    fn play(&mut self, event: Event) {
        match event {
            Event::Request(most) if self.session.request_step() == RequestStep::Forward => {
                let requests: String = self.exchanges.iter().map(|it| it.0).collect();
                let rest = &requests.as_bytes()[self.forwarded..];
                let bytes = &rest[..most.min(rest.len())];
                self.session.forwarded(bytes, Instant::now(), None::<&mut Observer>);
                self.forwarded += bytes.len();
            }
            Event::Reply(_)
                if self.session.reply_step(Instant::now) == ReplyStep::AwaitTopology =>
            {
                self.session.topology_refreshed(Some(&self.translator), &mut self.delivered);
            }
            Event::Reply(most) => {
                let replies: String = self.asked().map(|it| it.1).collect();
                let rest = &replies.as_bytes()[self.received..];
                let bytes = &rest[..most.min(rest.len())];
                self.session.received(bytes, Some(&self.translator), &mut self.delivered);
                self.received += bytes.len();
            }
            Event::Move if self.session.may_be_detached() => {
                let bytes = postcard::to_vec(&self.session).unwrap();
                self.session = postcard::from_bytes(&bytes).unwrap();
            }
            Event::Request(_) | Event::Move => {}
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_client_gets_the_same_bytes_wherever_the_session_is_cut_or_moved(
        exchanges in exchanges(), events in events(), is_cluster: bool,
    ) {
        let mut it = Conversation::new(exchanges, is_cluster);
        let rest = [Event::Request(1000)].into_iter().chain([Event::Reply(1000); 12]);
        events.into_iter().chain(rest).for_each(|event| it.play(event));
        prop_assert_eq!(String::from_utf8_lossy(&it.delivered), it.owed());
        prop_assert_eq!(it.session.pairing().standing(), Standing::Settled);
        let has_logged_in = it.exchanges.iter().any(|(request, ..)| request.starts_with("AUTH"));
        prop_assert_eq!(it.session.pairing().is_logged_in(), has_logged_in);
    }

    #[test]
    fn a_drain_ends_with_each_forwarded_request_whole_and_answered(
        exchanges in exchanges(), before in events(), after in events(), is_cluster: bool,
    ) {
        let mut it = Conversation::new(exchanges, is_cluster);
        before.into_iter().for_each(|event| it.play(event));
        it.session.begin_drain(Instant::now());
        let mut events = after.into_iter().chain([Event::Request(1), Event::Reply(1)].repeat(999));
        while it.session.reply_step(Instant::now) != ReplyStep::End {
            prop_assert_ne!(it.session.request_step(), RequestStep::Nothing);
            it.play(events.next().expect("the drain ends"));
        }
        prop_assert_eq!(it.session.request_step(), RequestStep::Discard);
        prop_assert_eq!(it.asked().map(|(request, ..)| request.len()).sum::<usize>(), it.forwarded);
        prop_assert_eq!(String::from_utf8_lossy(&it.delivered), it.owed());
    }
}

fn after(requests: &str) -> Session {
    let mut session = Session::new(true);
    session.forwarded(requests.as_bytes(), Instant::now(), None::<&mut Observer>);
    session
}

#[test]
fn a_client_that_leaves_a_drain_is_closed_towards_the_server() {
    let mut session = after("BRPOP queue 0\n");
    session.begin_drain(Instant::now());
    assert_eq!(session.request_step(), RequestStep::Discard);
    session.client_closed();
    assert_eq!(session.request_step(), RequestStep::CloseTowardsServer);
}

#[test]
fn a_login_counts_whatever_is_pipelined_with_it() {
    for (requests, replies, is_logged_in) in [
        ("AUTH a\nSUBSCRIBE x\n", "+OK\r\n*1\r\n:1\r\n", true),
        ("AUTH a\nAUTH b\n", "+OK\r\n-WRONGPASS\r\n", true),
        ("HELLO 3\nPING\nAUTH a\n", "-NOAUTH\r\n-NOAUTH\r\n+OK\r\n", true),
        ("AUTH b\nQUIT\n", "-WRONGPASS\r\n+OK\r\n", false),
        ("CLIENT REPLY SKIP\nAUTH b\nPING\n", "-NOAUTH\r\n+PONG\r\n", false),
    ] {
        let mut session = after(requests);
        session.received(replies.as_bytes(), None, &mut Vec::new());
        assert_eq!(session.pairing().is_logged_in(), is_logged_in, "{requests}");
    }
}

#[test]
fn a_subscriber_gets_a_second_of_a_drain() {
    let mut session = after("SUBSCRIBE news\n");
    let start = Instant::now();
    session.begin_drain(start);
    let end = start + Duration::from_secs(1);
    assert_eq!(session.reply_step(|| start), ReplyStep::ReadUntil(end));
    assert_eq!(session.reply_step(|| end), ReplyStep::End);
}

/// Another build would misread a changed form, so raise `SNAPSHOT_FORMAT` with the checksum.
#[test]
fn a_change_to_what_is_passed_on_changes_its_format() {
    let session =
        after("AUTH a\nSELECT 2\nBLPOP q 0\nCLUSTER NODES\nMULTI\n*3\r\n$6\r\nSELECT\r\n$5\r\n1");
    let passport = Passport {
        peer: Endpoint::tcp("a", 1),
        server: Endpoint::tcp("b", 2),
        seen_as: None,
        reached_at: Some([1, 2, 3, 4].into()),
        age: Duration::from_secs(5),
        snapshot: Snapshot { session, to_server: vec![1], to_client: vec![2] },
    };
    let checksum = crc32fast::hash(&postcard::to_vec(&passport).unwrap());
    assert_eq!((SNAPSHOT_FORMAT, checksum), (1, 2_655_270_910));
}
