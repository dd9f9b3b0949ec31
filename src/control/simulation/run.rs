//! Plays clients, a probe and one purge against the simulated server.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::server::{CRON, Server};
use super::world::{World, micros};
use crate::control::budget::{Ticket, Wait};
use crate::control::gains::Gains;
use crate::control::{
    Answer, Budget, Finding, Hold, JobShare, Latencies, Limit, Question, Request, Settings, Sizer,
    Source, TICK, Timing, Work,
};

#[derive(Debug, Clone, Copy)]
pub(super) struct Trial {
    pub seed: u64,
    pub gains: Gains,
    /// The part of a scenario's rate that must be reached.
    pub slack: f64,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Job {
    pub settings: Settings,
    pub max_share: Option<f64>,
}

#[derive(Default, Clone)]
pub(super) struct Second {
    pub clients: Latencies,
    pub peers: Latencies,
    pub keys: usize,
    pub page_purges: usize,
    pub lookups: usize,
    pub stalls: usize,
    /// These are as of its last window.
    pub hold: Option<Hold>,
    pub limit: Option<Limit>,
    pub target: Duration,
    pub depth: usize,
    pub held_writes: usize,
    pub is_rehashing: bool,
}

enum Event {
    Second,
    Request,
    PeerRequest,
    Probe,
    ProbeAnswered(Timing),
    Stall,
    Cron,
    Freed,
    Tick,
    Retry,
    Answered(Box<Ticket>, Request, Answer),
    Found(Finding),
}

struct Run<'a> {
    worlds: &'a [World],
    world: World,
    seconds: Vec<Second>,
    events: BTreeMap<(Instant, u64), Event>,
    scheduled: u64,
    now: Instant,
    random: Rng,
    /// Apart from the rest, so that runs with other gains meet the same stalls.
    random_stalls: Rng,
    server: Server,
    budget: Budget,
    share: Option<JobShare>,
    delete_sizer: Sizer,
    lookup_sizer: Sizer,
    busy_lanes: usize,
    retry_at: Option<Instant>,
    is_helping: bool,
    /// The clients' requests that the proxy has not yet seen answered, oldest first.
    unanswered: VecDeque<Timing>,
    clients: Latencies,
    peers: Latencies,
}

impl Trial {
    /// One world for each second.
    pub(super) fn run(self, job: Job, worlds: &[World]) -> Vec<Second> {
        let now = Instant::now();
        let mut run = Run {
            worlds,
            world: worlds[0],
            seconds: Vec::new(),
            events: BTreeMap::new(),
            scheduled: 0,
            now,
            random: Rng::with_seed(self.seed),
            random_stalls: Rng::with_seed(!self.seed),
            server: Server::new(self.seed, now),
            budget: Budget::with_gains(job.settings, self.gains, now),
            share: job.max_share.map(JobShare::new),
            delete_sizer: Sizer::from_one_to(3900),
            lookup_sizer: Sizer::up_to(3900),
            busy_lanes: 0,
            retry_at: None,
            is_helping: false,
            unanswered: VecDeque::new(),
            clients: Latencies::default(),
            peers: Latencies::default(),
        };
        use Event::{Cron, PeerRequest, Probe, Request, Second, Stall};
        for event in [Second, Request, PeerRequest, Probe, Stall, Cron] {
            run.schedule(now, event);
        }
        run.schedule(now + TICK, Event::Tick);
        while let Some(((now, _), event)) = run.events.pop_first() {
            if matches!(event, Second) && run.seconds.len() == worlds.len() {
                break;
            }
            run.now = now;
            run.handle(event);
        }
        run.seconds
    }
}

impl Run<'_> {
    fn schedule(&mut self, at: Instant, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    fn second(&mut self) -> &mut Second {
        self.seconds.last_mut().unwrap()
    }

    /// Schedules the next of some events that come at random. Gives whether there are any now.
    fn repeat(&mut self, per_second: f64, event: Event) -> bool {
        let is_stall = matches!(event, Event::Stall);
        let random = if is_stall { &mut self.random_stalls } else { &mut self.random };
        let gap = if per_second > 0.0 { exponential(1e6 / per_second, random) } else { TICK };
        self.schedule(self.now + gap, event);
        per_second > 0.0
    }

    fn timing(&self, served: Instant) -> Timing {
        Timing { sent: self.now, answered: served + micros(self.world.transit_micros) }
    }

    fn call(&mut self, work_micros: f64) -> Timing {
        let served = self.server.serve(work_micros, self.now);
        self.timing(served)
    }

    /// Schedules `event` for when the thread that waits for a reply gets to run.
    fn wake_after(&mut self, timing: Timing, event: Event) {
        let wait = exponential(self.world.cpu_wait_micros, &mut self.random);
        self.schedule(timing.answered + wait, event);
    }

    fn handle(&mut self, event: Event) {
        let (now, world) = (self.now, self.world);
        match event {
            Event::Second => {
                self.world = self.worlds[self.seconds.len()];
                self.server.buckets_left += self.world.rehash_buckets;
                self.seconds.push(Second::default());
                self.schedule(now + Duration::from_secs(1), Event::Second);
            }
            Event::Request if self.repeat(world.requests_per_second, Event::Request) => {
                let timing = self.call(world.request_micros);
                self.second().clients.record(timing.answered - now);
                if !world.are_clients_unseen {
                    self.unanswered.push_back(timing);
                }
            }
            Event::PeerRequest
                if self.repeat(world.peer_requests_per_second, Event::PeerRequest) =>
            {
                let latency = self.call(world.request_micros).answered - now
                    + micros(world.peer_extra_micros);
                self.second().peers.record(latency);
                self.peers.record(latency);
            }
            Event::Stall if self.repeat(world.stalls_per_second, Event::Stall) => {
                self.second().stalls += 1;
                self.server.serve(world.stall_micros, now);
            }
            Event::Request | Event::PeerRequest | Event::Stall => {}
            Event::Probe => {
                let timing = self.call(5.0);
                self.wake_after(timing, Event::ProbeAnswered(timing));
            }
            Event::ProbeAnswered(timing) => self.take_probe(timing),
            Event::Cron => {
                self.server.run_cron(&world, &mut self.random, now);
                self.schedule(now + CRON, Event::Cron);
            }
            Event::Freed => {
                self.server.finish_freeing();
                self.start_freeing();
            }
            Event::Tick => self.end_window(),
            Event::Retry => {
                self.retry_at.take_if(|at| *at <= now);
                self.send_slices();
            }
            Event::Answered(ticket, request, answer) => {
                let cost = self.budget.finish(*ticket, answer, now);
                self.sizer(request.work).learn(request.keys, cost);
                self.busy_lanes -= 1;
                self.send_slices();
            }
            Event::Found(finding) => {
                self.budget.learn(Some(finding), now);
                self.send_slices();
            }
        }
    }

    fn take_probe(&mut self, timing: Timing) {
        self.budget.probed(timing);
        if let Some(question) = self.budget.take_spare_question(self.now) {
            self.ask(question);
        }
        let gap = self.budget.probe_gap().mul_f64(2.0 * self.random.f64());
        self.schedule(self.now + gap, Event::Probe);
    }

    fn ask(&mut self, question: Question) {
        let (work_micros, finding) = match question {
            Question::Replicas => {
                (15.0, Finding::Replicas { buffer_bytes: 64 << 20, awaited: vec![] })
            }
            Question::Memory => (15.0, Finding::Memory(Some(self.server.memory()))),
            Question::Heap => (1000.0, Finding::Heap(Some(self.server.heap(&self.world)))),
        };
        let timing = self.call(work_micros);
        self.wake_after(timing, Event::Found(finding));
    }

    fn start_freeing(&mut self) {
        if let Some(freed) = self.server.start_freeing(&self.world, self.now) {
            self.schedule(freed, Event::Freed);
        }
    }

    fn take_answers(&mut self) {
        while let Some(timing) = self.unanswered.pop_front_if(|it| it.answered <= self.now) {
            self.clients.record(timing.answered - timing.sent);
        }
    }

    fn end_window(&mut self) {
        let now = self.now;
        self.take_answers();
        self.budget.tick(&[(Source::Clients, &self.clients), (Source::Peer(1), &self.peers)], now);
        self.clients.clear();
        self.peers.clear();
        let buckets = self.server.buckets_left;
        if self.is_helping && buckets == 0 {
            self.budget.end_rehash_help(false);
            self.is_helping = false;
        } else if self.budget.take_rehash_check(now) && buckets > 0 {
            self.is_helping = self.budget.begin_rehash_help(buckets);
        }
        let second = self.seconds.last_mut().unwrap();
        second.hold = self.budget.hold(Work::Delete, now);
        second.limit = Some(self.budget.limit());
        second.target = self.budget.allowance().target;
        second.depth = self.budget.allowance().depth;
        second.held_writes = self.budget.allowance().held_writes;
        second.is_rehashing = buckets > 0;
        self.schedule(now + TICK, Event::Tick);
        self.send_slices();
    }

    fn sizer(&mut self, work: Work) -> &mut Sizer {
        if work == Work::Read { &mut self.lookup_sizer } else { &mut self.delete_sizer }
    }

    fn send_slices(&mut self) {
        self.take_answers();
        loop {
            let allowance = self.budget.allowance();
            if self.busy_lanes > allowance.depth + allowance.held_writes {
                return;
            }
            let (work, most) = match self.is_helping {
                true => (Work::Read, usize::MAX),
                false => (Work::Delete, allowance.most_deletes),
            };
            let keys = self.sizer(work).size(allowance.slice).min(most);
            let expected = self.sizer(work).cost(keys, allowance.slice);
            let request = Request { work, keys, bytes: 0, expected, share: self.share };
            let oldest = self.unanswered.front().map(|timing| timing.sent);
            let admitted = match self.budget.obstacle(&request, self.now) {
                Some(wait) => Err(wait),
                None => self.budget.admit(&request, oldest, self.now),
            };
            match admitted {
                Ok(ticket) => self.send(ticket, request),
                Err(Wait::Ask(question)) => return self.ask(question),
                Err(Wait::Until(at, _)) if self.retry_at.is_none_or(|planned| at < planned) => {
                    self.retry_at = Some(at);
                    return self.schedule(at, Event::Retry);
                }
                Err(_) => return,
            }
        }
    }

    fn send(&mut self, ticket: Ticket, request: Request) {
        let (extras, keys, now) = (ticket.extras, request.keys, self.now);
        let served = if request.work == Work::Read {
            self.second().lookups += keys;
            self.server.look_up(keys, now)
        } else {
            self.second().keys += keys;
            self.second().page_purges += usize::from(extras.purges_pages);
            let (least, most) = self.world.commit_micros;
            let commit = micros(least + (most - least) * self.random.f64());
            self.server.delete(keys, extras, &self.world, &mut self.random, now) + commit
        };
        let timing = self.timing(served);
        let memory = extras.asks_memory.then(|| self.server.memory());
        let answer = Answer { timing, memory, is_purge_refused: false };
        self.busy_lanes += 1;
        self.wake_after(timing, Event::Answered(ticket.into(), request, answer));
        self.start_freeing();
    }
}

fn exponential(mean_micros: f64, random: &mut Rng) -> Duration {
    micros(-(1.0 - random.f64()).ln() * mean_micros)
}
