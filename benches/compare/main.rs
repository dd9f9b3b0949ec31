//! Benchmarks against the real peers. Run them with `scripts/bench NAME`; docs/benchmarks.md has
//! the method and the figures.

mod conditions;
mod peers;
mod proxy;
mod purge;
mod rig;
mod surge;
mod trial;

use anyhow::{Result, bail};

type Benchmark = fn() -> Result<()>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("purge", purge::against_peers),
    ("alone", purge::alone),
    ("awkward", purge::awkward_inputs),
    ("surge", surge::run),
    ("proxy", proxy::cpu_per_request),
    ("conditions", conditions::run),
];

fn main() -> Result<()> {
    let name = std::env::args().nth(1).unwrap_or_default();
    let Some((_, benchmark)) = BENCHMARKS.iter().find(|(known, _)| *known == name) else {
        bail!(
            "name a benchmark: {:?}",
            BENCHMARKS.iter().map(|(name, _)| name).collect::<Vec<_>>()
        );
    };
    rig::pin(std::process::id(), rig::CLIENT_CORE)?;
    benchmark()
}
