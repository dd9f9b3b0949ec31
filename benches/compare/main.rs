//! Benchmarks against the real peers. Run them with `scripts/bench NAME`; docs/benchmarks.md has
//! the method and the figures.

mod cluster;
mod conditions;
mod crowd;
mod distant;
mod features;
mod huge;
mod overhead;
mod pacing;
mod peers;
mod plot;
mod proxy;
mod purge;
mod rig;
mod sample;
mod settings;
#[path = "../../tests/stand_ins/mod.rs"]
#[expect(dead_code, reason = "the tests use more of them")]
mod stand_ins;
mod surge;
mod trial;
mod undo;
mod versus;
mod ways;
mod wide;
mod witness;

use anyhow::{Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

type Benchmark = fn() -> Result<()>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("purge", purge::against_peers),
    ("versus", versus::run),
    ("alone", purge::alone),
    ("huge", huge::run),
    ("pacing", pacing::run),
    ("counts", purge::fixed_counts),
    ("awkward", purge::awkward_inputs),
    ("surge", surge::run),
    ("proxy", proxy::cpu_per_request),
    ("crowd", crowd::run),
    ("cores", crowd::cores),
    ("wide", wide::run),
    ("settings", settings::run),
    ("interfaces", ways::interfaces),
    ("deployments", ways::deployments),
    ("overhead", overhead::run),
    ("conditions", conditions::run),
    ("prefixes", conditions::eight_prefixes),
    ("sample", sample::run),
    ("undo", undo::run),
    ("round-trip", distant::round_trip),
    ("partitions", distant::partitions),
    ("replica", distant::scan_on_replica),
    ("two-sidecars", distant::two_sidecars),
    ("cluster", cluster::run),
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
    // All that is measured inherits this, and so waits less for the machine's own threads.
    rustix::process::setpriority_process(None, -20)?;
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    benchmark()
}
