//! What a seed decides before a history begins: the deployment, its keys, the job and the faults.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::json;

use super::commands::NOW;
use super::deployment::Deployment;
use super::table::{Scan, Stored};
use crate::jobs::spec::Spec;
use crate::keys::{Key, KeyType};

pub const LIST: &str = "/input/list";
pub const LOG: &str = "/output/log";
pub const BACKUP: &str = "/output/backup";
const DAY: u64 = 86_400_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mishap {
    Kill,
    PowerCut,
    Pause,
    Cancel,
    CutConnections,
    Freeze,
    Restart,
    FailOver,
    MoveSlots,
    /// The application sets, deletes and gives TTLs to keys, selected ones too.
    Write,
    /// It adds many other keys and later deletes them, so that the table grows and shrinks.
    Swell,
    Protect,
    FillDisk,
    /// The backup is moved elsewhere, and is put back once the job has stopped.
    MoveBackup,
    FlushScripts,
}

/// What has happened so far, as far as the promises depend on it.
#[derive(Debug, Default)]
pub struct Events {
    pub mishaps: Vec<Mishap>,
    /// Keys that the application has written.
    pub touched: BTreeSet<Key>,
    pub has_lost_writes: bool,
}

impl Events {
    pub fn has(&self, kinds: &[Mishap]) -> bool {
        self.mishaps.iter().any(|mishap| kinds.contains(mishap))
    }
}

#[derive(Debug, Clone)]
pub struct Scenario {
    pub scan: Scan,
    pub shards: usize,
    pub has_replicas: bool,
    pub spec: Spec,
    /// The lines of the key list, some of which are on no server.
    pub listed: Vec<Key>,
    pub keys: BTreeMap<Key, Stored>,
    /// The kinds that may happen, and how many do.
    pub mishaps: Vec<Mishap>,
    pub mishap_count: usize,
}

pub fn any_value(random: &mut Rng) -> Stored {
    Stored {
        is_hash: random.u8(..5) == 0,
        bytes: random.u32(..).to_string().into(),
        expires_at: (random.u8(..3) == 0).then(|| NOW + random.u64(1..30) * DAY),
    }
}

impl Scenario {
    pub fn new(random: &mut Rng) -> Self {
        let hashed = Scan::Hashed { keys_per_bucket: *random.choice(&[1, 7]).unwrap() };
        let (scan, shards) = match random.u8(..10) {
            0 => (Scan::Skipping, 1),
            1 => (Scan::Sharded, 1),
            2 => (Scan::BySlot, 3),
            3 | 4 => (hashed, random.usize(2..4)),
            _ => (hashed, 1),
        };
        let dead = random.usize(20..160);
        let live = if random.bool() { 0 } else { random.usize(..60) };
        let mut names: Vec<Key> = (0..dead).map(dead_name).collect();
        names.extend((0..live).map(|number| format!("live:{number}").into()));
        let keys = names.iter().map(|name| (name.clone(), any_value(random))).collect();
        names.extend((dead..dead + 10).map(dead_name));
        random.shuffle(&mut names);
        names.truncate(dead);

        use Mishap::*;
        let mut mishaps = vec![
            Kill,
            PowerCut,
            Pause,
            Cancel,
            CutConnections,
            Freeze,
            Restart,
            FailOver,
            MoveSlots,
            Write,
            Swell,
            Protect,
            FillDisk,
            MoveBackup,
            FlushScripts,
        ];
        // A few kinds at a time meet each other more often than all would.
        random.shuffle(&mut mishaps);
        mishaps.truncate(random.usize(1..6));
        Self {
            scan,
            shards,
            has_replicas: scan != Scan::Skipping && random.bool(),
            spec: any_spec(random),
            listed: names,
            keys,
            mishaps,
            mishap_count: random.usize(..12),
        }
    }

    pub fn deployment(&self, random: &mut Rng) -> Deployment {
        let mut deployment = Deployment::new(self.scan, self.shards, self.has_replicas, random);
        for (key, stored) in &self.keys {
            deployment.set(key, Some(stored.clone()));
        }
        deployment.secure_writes();
        deployment
    }

    /// Says by its own reasoning what the engine's matcher and conditions should.
    pub fn names(&self, key: &Key) -> bool {
        let select = &self.spec.select;
        let is_named = match select.keys_from {
            Some(_) => self.listed.contains(key),
            None => key.starts_with(b"dead:"),
        };
        is_named && (select.exclude.is_empty() || !key.ends_with(b"7"))
    }

    pub fn selects(&self, key: &Key, stored: &Stored) -> bool {
        let Spec { select, expire, .. } = &self.spec;
        self.names(key)
            && (stored.expires_at.is_none() || !(select.no_ttl || expire.is_some()))
            && select.key_type.is_none_or(|wanted| stored.is_hash == (wanted == KeyType::Hash))
    }
}

/// Some share a slot, and some need quotes in a log.
fn dead_name(number: usize) -> Key {
    match number % 8 {
        0 | 1 => format!("dead:{{{}}}:{number}", number % 5),
        2 => format!("dead: {number}"),
        _ => format!("dead:{number}"),
    }
    .into()
}

fn any_spec(random: &mut Rng) -> Spec {
    let mut one_in = |chances: u8| random.u8(..chances) == 0;
    let mut spec = json!({"task": "purge", "execute": !one_in(8), "select": {}, "limits": {}});
    if one_in(4) {
        spec["select"]["keys_from"] = LIST.into();
    } else {
        spec["select"]["prefix"] = json!(["dead:"]);
    }
    if one_in(6) {
        spec["task"] = "expire".into();
        spec["expire"] = json!({"ttl": "7d"});
    } else if one_in(2) {
        spec["backup"] = BACKUP.into();
    }
    let options = [
        ("/select", "no_ttl", json!(true), 4),
        ("/select", "type", json!("string"), 6),
        ("/select", "exclude", json!(["*7"]), 6),
        ("/limits", "limit", json!(37), 5),
        ("/limits", "max_rate", json!(150), 5),
        ("", "log", json!(LOG), 2),
    ];
    for (section, field, value, chances) in options {
        if one_in(chances) {
            spec.pointer_mut(section).unwrap()[field] = value;
        }
    }
    serde_json::from_value(spec).unwrap()
}
