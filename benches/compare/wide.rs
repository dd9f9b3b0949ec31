//! Every feature on keys that nothing was tuned to. "Server busy" shows the gap to its ceiling.

use anyhow::Result;

use crate::peers::{PEER_TIME, python_trial};
use crate::purge::PURGE;
use crate::rig::{MILLION, Rig, TARGET, for_each};
use crate::trial::{Trial, heading, timed};

/// A name, how many keys, the Lua that makes key `i`, and a COUNT that suits the redis-py loop.
const SHAPES: [(&str, u64, &str, u64); 4] = [
    ("1 kB names", 200_000, "redis.call('SET', 'dead:' .. i .. string.rep('n', 1000), i)", 300),
    (
        "binary names",
        500_000,
        "redis.call('SET', 'dead:' .. struct.pack('dddd', i / 3, i / 7, -i / 9, 1 / (i + 1)), i)",
        800,
    ),
    ("sorted sets of 2,000", 1000, "redis.call('COPY', 'model', 'dead:' .. i)", 800),
    ("100 keys", 100, "redis.call('SET', 'dead:' .. i, i)", 800),
];

fn features((shape, keys, make, count): (&str, u64, &str, u64)) -> Result<()> {
    let mut rig = Rig::start(keys)?;
    rig.noise_limit = TARGET;
    for_each(&rig.server, 2000, "redis.call('ZADD', 'model', i, 'member:' .. i)")?;
    let fill = || for_each(&rig.server, keys, make).and_then(|()| rig.finish_rehashing());
    let [list, backup] = ["list", "backup"].map(|name| rig.state_dir.path().join(name));
    let (list, backup) = (list.display(), backup.display());
    let time = |name: &str, words: &str| {
        let name = format!("{shape}: {name}");
        Trial::run(&rig, &name, &rig.proxy(), || timed(|| Ok(rig.job(words)?.matched))).map(drop)
    };
    fill()?;
    time("sample", "sample")?;
    time("dry run with a log", &format!("purge --prefix dead: --log {list}"))?;
    time("expire", "expire --prefix dead: --ttl 1d --execute")?;
    time("purge with a backup", &format!("{PURGE} --backup {backup}"))?;
    time("restore", &format!("restore {backup} --execute"))?;
    time("purge of a list", &format!("purge --keys-from {list} --execute"))?;
    fill()?;
    time("purge with conditions", &format!("{PURGE} --no-ttl --larger-than 10B"))?;
    fill()?;
    time("purge", PURGE)?;
    fill()?;
    python_trial(&rig, "scan_unlink", count, PEER_TIME).map(drop)
}

pub fn run() -> Result<()> {
    heading();
    SHAPES.into_iter().try_for_each(features)?;
    let rig = Rig::start(MILLION)?;
    rig.populate("dead", 10 * MILLION)?;
    Trial::slacktide(&rig, "10M keys: purge", PURGE).map(drop)
}
