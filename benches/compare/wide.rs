//! Every feature on keys that nothing was tuned to. "Server busy" shows the gap to its ceiling.

use anyhow::Result;

use crate::features::{Way, time_each};
use crate::peers::{PEER_TIME, python_trial};
use crate::purge::PURGE;
use crate::rig::{MILLION, Rig, TARGET, for_each};
use crate::trial::{Trial, heading};

/// A name, how many keys, the Lua that makes key `i`, and a COUNT that suits the redis-py loop.
const SHAPES: [(&str, u64, &str, u64); 4] = [
    ("1 kB names", 200_000, "redis.call('SET', 'dead:' .. i .. string.rep('n', 1000), i)", 300),
    (
        "binary names",
        500_000,
        "redis.call('SET', 'dead:' .. struct.pack('dddd', i / 3, i / 7, -i / 9, 1 / (i + 1)), i)",
        800,
    ),
    ("sorted sets of 2,000", 5000, "redis.call('COPY', 'model', 'dead:' .. i)", 800),
    ("100 keys", 100, "redis.call('SET', 'dead:' .. i, i)", 800),
];

fn features((shape, keys, make, count): (&str, u64, &str, u64)) -> Result<()> {
    let mut rig = Rig::start(keys)?;
    rig.noise_limit = TARGET;
    for_each(&rig.server, 2000, "redis.call('ZADD', 'model', i, 'member:' .. i)")?;
    let fill = || for_each(&rig.server, keys, make).and_then(|()| rig.finish_rehashing());
    time_each(&rig, shape, Way::Cli, fill)?;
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
