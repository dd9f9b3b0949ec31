//! All that is outside the process that runs a job.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::commands::{Change, Execution};
use super::deployment::{Deployment, Node};
use super::storage::Storage;
use crate::keys::{Glob, Key};
use crate::upstream::Reply;

/// The application may take this much of `maxmemory` at any time.
pub const APP_MARGIN: u64 = 1 << 20;

pub type SharedWorld = Arc<Mutex<World>>;

pub struct World {
    pub random: Rng,
    pub deployment: Deployment,
    pub storage: Storage,
    pub sockets: Vec<Socket>,
    /// Commands on their way to the servers, in the order in which they arrive.
    network: VecDeque<Packet>,
    /// The longest that a packet takes.
    pub latency: Duration,
    /// Until then no server reads a command.
    pub frozen_until: Instant,
    /// The config's, as it is now.
    pub protect: Vec<Glob>,
    pub changes: Vec<Change>,
    /// What no job may ever do, as it happened.
    pub violations: Vec<String>,
    /// The number of the process that is alive.
    pub process: u64,
    /// Calls to the disk and the network so far, and the one in which the process dies.
    pub steps: u64,
    pub crash_at: Option<u64>,
}

pub struct Socket {
    pub node: Node,
    pub is_open: bool,
    pub replies: VecDeque<Reply>,
}

struct Packet {
    socket: usize,
    arrives: Instant,
    words: Vec<Key>,
    /// What was protected when it was sent.
    protect: Vec<Glob>,
}

impl World {
    pub fn new(deployment: Deployment, mut random: Rng) -> Self {
        Self {
            latency: Duration::from_millis(1 << random.u32(..6)),
            random,
            deployment,
            storage: Storage::default(),
            sockets: Vec::new(),
            network: VecDeque::new(),
            frozen_until: Instant::now(),
            protect: Vec::new(),
            changes: Vec::new(),
            violations: Vec::new(),
            process: 0,
            steps: 0,
            crash_at: None,
        }
    }

    /// Counts a call by `process`. Gives whether that is still alive after it.
    pub fn step(&mut self, process: u64) -> bool {
        if process == self.process {
            self.steps += 1;
            if self.crash_at == Some(self.steps) {
                self.process += 1;
            }
        }
        process == self.process
    }

    pub fn delay(&mut self) -> Duration {
        self.latency.mul_f64(self.random.f64())
    }

    /// Gives when the last of `commands` arrives.
    pub fn send(&mut self, socket: usize, commands: Vec<Vec<Key>>) -> Instant {
        let last = self.network.back().map(|packet| packet.arrives);
        let mut arrives = (Instant::now() + self.delay()).max(last.unwrap_or(self.frozen_until));
        for words in commands {
            // A pipeline is not atomic.
            if self.random.u8(..8) == 0 {
                arrives += Duration::from_millis(1);
            }
            let protect = self.protect.clone();
            self.network.push_back(Packet { socket, arrives, words, protect });
        }
        arrives
    }

    /// Runs the commands that have arrived, even those whose sender has gone.
    pub fn deliver(&mut self) {
        let now = Instant::now();
        while now >= self.frozen_until
            && let Some(packet) = self.network.pop_front_if(|packet| packet.arrives <= now)
        {
            let node = self.sockets[packet.socket].node;
            let mut execution =
                Execution { deployment: &mut self.deployment, node, changes: Vec::new() };
            let reply = execution.run(&packet.words);
            for change in execution.changes {
                if packet.protect.iter().any(|glob| glob.matches(&change.key)) {
                    self.violations.push(format!("a protected key was changed: {change:?}"));
                }
                let used = || self.deployment.shards[node.shard].used_memory();
                if self.deployment.maxmemory.is_some_and(|most| used() + APP_MARGIN > most) {
                    self.violations.push(format!("the server had to evict for {change:?}"));
                }
                self.changes.push(change);
            }
            self.sockets[packet.socket].replies.push_back(reply);
        }
    }

    pub fn is_quiet(&self) -> bool {
        self.network.is_empty()
    }

    /// Closes the connections to a shard. A new process never sees what was sent to the old.
    pub fn cut(&mut self, shard: usize, is_new_process: bool) {
        for socket in self.sockets.iter_mut().filter(|socket| socket.node.shard == shard) {
            socket.is_open = false;
        }
        if is_new_process {
            self.network.retain(|packet| self.sockets[packet.socket].node.shard != shard);
        }
    }
}
