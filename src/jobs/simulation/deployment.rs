//! The model's servers: shards that replicate, restart, fail over and trade slots.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::table::{Scan, Stored, Table};
use crate::keys::Key;
use crate::upstream::{Endpoint, Fault, Slots};

pub struct Shard {
    pub table: Table,
    pub slots: Slots,
    pub epoch: u64,
    pub run_id: u64,
    /// Which of its two addresses is the primary's.
    pub side: usize,
    pub offset: u64,
    /// What each write since the last acknowledgement or save has replaced, and whether a job sent it.
    pub unsafe_writes: Vec<(Key, Option<Stored>, bool)>,
    /// Keys that a crash has brought back since a job last asked for INFO. No job can know of them.
    pub revived_unseen: BTreeSet<Key>,
    pub scripts: BTreeSet<String>,
}

pub struct Migration {
    pub slots: BTreeSet<u16>,
    pub from: usize,
    pub to: usize,
}

pub struct Deployment {
    pub scan: Scan,
    pub is_cluster: bool,
    pub has_replicas: bool,
    pub shards: Vec<Shard>,
    pub migration: Option<Migration>,
    /// Under an evicting policy.
    pub maxmemory: Option<u64>,
}

/// One of a shard's two servers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Node {
    pub shard: usize,
    pub side: usize,
}

impl Node {
    pub fn endpoint(self) -> Endpoint {
        Endpoint::tcp("model", (self.shard * 2 + self.side + 1) as u16)
    }

    pub fn at(endpoint: &Endpoint) -> Self {
        let Endpoint::Tcp { port, .. } = endpoint else { panic!("{endpoint} is not in the model") };
        let number = usize::from(*port) - 1;
        Self { shard: number / 2, side: number % 2 }
    }
}

impl Shard {
    pub fn write(&mut self, key: &[u8], stored: Option<Stored>, is_by_job: bool) {
        let before = self.table.set(key, stored);
        self.unsafe_writes.push((key.into(), before, is_by_job));
        self.offset += 1;
    }

    pub fn acknowledged(&self) -> u64 {
        self.offset - self.unsafe_writes.len() as u64
    }

    pub fn used_memory(&self) -> u64 {
        self.table.iter().map(|(key, stored)| memory_of(key, stored)).sum()
    }

    /// Another process has the data from now on. Gives whether it lacks any write.
    fn replace_process(&mut self, random: &mut Rng) -> bool {
        let has_lost_writes = !self.unsafe_writes.is_empty();
        while let Some((key, before, _)) = self.unsafe_writes.pop() {
            self.table.set(&key, before);
            self.revived_unseen.insert(key);
        }
        self.table = self.table.reseeded(random.u64(..));
        self.run_id = random.u64(..);
        self.scripts.clear();
        has_lost_writes
    }
}

pub fn memory_of(key: &[u8], stored: &Stored) -> u64 {
    (50 + key.len() + stored.bytes.len() * if stored.is_hash { 30 } else { 1 }) as u64
}

impl Deployment {
    pub fn new(scan: Scan, shards: usize, has_replicas: bool, random: &mut Rng) -> Self {
        let bound = |index: usize| usize::from(Slots::TOTAL) * index / shards;
        let shard = |index: usize| Shard {
            table: Table::new(scan, random.u64(..)),
            slots: format!("{}-{}", bound(index), bound(index + 1) - 1).parse().unwrap(),
            epoch: index as u64 + 1,
            run_id: random.u64(..),
            side: 0,
            offset: 0,
            unsafe_writes: Vec::new(),
            revived_unseen: BTreeSet::new(),
            scripts: BTreeSet::new(),
        };
        let is_cluster = shards > 1;
        let shards = (0..shards).map(shard).collect();
        Self { scan, is_cluster, has_replicas, shards, migration: None, maxmemory: None }
    }

    pub fn primary(&self, shard: usize) -> Node {
        Node { shard, side: self.shards[shard].side }
    }

    fn owner(&self, slot: u16) -> usize {
        self.shards.iter().position(|shard| shard.slots.contains(slot)).unwrap()
    }

    fn migration_of(&self, slot: u16) -> Option<&Migration> {
        self.migration.as_ref().filter(|migration| migration.slots.contains(&slot))
    }

    /// The shard that a client which follows redirections ends up at.
    pub fn home(&self, key: &[u8]) -> usize {
        let slot = Slots::of_key(key);
        let owner = self.owner(slot);
        match self.migration_of(slot) {
            Some(migration) if self.shards[owner].table.get(key).is_none() => migration.to,
            _ => owner,
        }
    }

    pub fn get(&self, key: &[u8]) -> Option<&Stored> {
        self.shards[self.home(key)].table.get(key)
    }

    /// A write by the application.
    pub fn set(&mut self, key: &[u8], stored: Option<Stored>) {
        let home = self.home(key);
        self.shards[home].write(key, stored, false);
    }

    /// Refuses keys that `node` does not serve together.
    pub fn route(&self, node: Node, keys: &[Key]) -> Result<(), Fault> {
        let Some(first) = keys.first().filter(|_| self.is_cluster) else { return Ok(()) };
        if keys.iter().any(|key| Slots::of_key(key) != Slots::of_key(first)) {
            return Err(Fault::CrossSlot);
        }
        let is_here = |key: &Key| {
            self.home(key) == node.shard && self.owner(Slots::of_key(key)) == node.shard
        };
        let is_served = node == self.primary(node.shard) && keys.iter().all(is_here);
        if is_served { Ok(()) } else { Err(Fault::Moved) }
    }

    /// Each replica acknowledges all that it has been sent, and each server saves.
    pub fn secure_writes(&mut self) {
        for shard in &mut self.shards {
            shard.unsafe_writes.clear();
        }
    }

    /// Gives whether writes were lost.
    pub fn restart(&mut self, shard: usize, random: &mut Rng) -> bool {
        let shard = &mut self.shards[shard];
        // A server with no `run_id` gives no sign of a restart, and the one we know keeps its data.
        if self.scan == Scan::Skipping || random.bool() {
            shard.unsafe_writes.clear();
        }
        shard.replace_process(random)
    }

    /// Gives whether writes were lost.
    pub fn fail_over(&mut self, shard: usize, random: &mut Rng) -> bool {
        self.bump_epoch(shard);
        let shard = &mut self.shards[shard];
        shard.side ^= 1;
        let has_lost_writes = shard.replace_process(random);
        // The job must have waited for the replica, so nothing is excused.
        shard.revived_unseen.clear();
        has_lost_writes
    }

    fn bump_epoch(&mut self, shard: usize) {
        self.shards[shard].epoch = self.shards.iter().map(|it| it.epoch).max().unwrap() + 1;
    }

    /// Begins a migration, moves some of its keys, or ends it.
    pub fn migrate(&mut self, random: &mut Rng) {
        let Some(Migration { slots, from, to }) = self.migration.take() else {
            let from = random.usize(..self.shards.len());
            let to = (from + random.usize(1..self.shards.len())) % self.shards.len();
            let slots = self.shards[from].table.iter().map(|(key, _)| Slots::of_key(key));
            let slots = random.choose_multiple(slots, 8).into_iter().collect();
            self.migration = Some(Migration { slots, from, to });
            return;
        };
        self.secure_writes();
        let is_last_step = random.bool();
        let moving = self.shards[from].table.iter().map(|(key, _)| key.clone());
        let moving = moving.filter(|key| slots.contains(&Slots::of_key(key)));
        let moving: Vec<Key> = moving.filter(|_| is_last_step || random.bool()).collect();
        for key in moving {
            let stored = self.shards[from].table.set(&key, None);
            self.shards[to].table.set(&key, stored);
        }
        if !is_last_step {
            self.migration = Some(Migration { slots, from, to });
            return;
        }
        for slot in slots {
            self.shards[from].slots.remove(slot);
            self.shards[to].slots.insert(slot);
        }
        self.bump_epoch(to);
    }

    pub fn cluster_nodes(&self, asked: Node) -> String {
        let mut text = String::new();
        for (index, shard) in self.shards.iter().enumerate() {
            let primary = self.primary(index);
            let replica = self.has_replicas.then_some(Node { side: shard.side ^ 1, ..primary });
            for node in [primary].into_iter().chain(replica) {
                let myself = if node == asked { "myself," } else { "" };
                let endpoint = node.endpoint();
                let epoch = shard.epoch;
                text += &if node == primary {
                    format!("{endpoint} {endpoint} {myself}master - 0 0 {epoch} up {}", shard.slots)
                } else {
                    format!(
                        "{endpoint} {endpoint} {myself}slave {} 0 0 {epoch} up",
                        primary.endpoint()
                    )
                };
                let is_own = |it: &&Migration| node == asked && [it.from, it.to].contains(&index);
                for slot in self.migration.iter().filter(is_own).flat_map(|it| &it.slots) {
                    text += &format!(" [{slot}->-other]");
                }
                text.push('\n');
            }
        }
        text
    }
}
