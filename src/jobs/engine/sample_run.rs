//! A sweep that samples: which keys to draw on each shard, and what they add up to.

use parking_lot::Mutex;

use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::job::Job;
use crate::jobs::state::Passes;
use crate::keys::Selection;
use crate::sample::{Design, Memory, Observation, SampleOptions, SampleReport, Survey};
use crate::upstream::Info;

/// The whole deployment, as it was before the first draw.
#[derive(Debug, Clone)]
struct Extent {
    keys: u64,
    memory: Option<Memory>,
}

pub(super) struct SampleRun {
    select: Selection,
    options: SampleOptions,
    extent: Mutex<Option<Extent>>,
    survey: Mutex<Survey>,
}

impl SampleRun {
    pub(super) fn new(select: &Selection, options: &SampleOptions) -> Self {
        Self {
            select: select.clone(),
            options: options.clone(),
            extent: Mutex::default(),
            survey: Mutex::new(Survey::new(options.clone())),
        }
    }

    /// The chance that each key has, the same on every shard. `None` if all are looked at.
    pub(super) async fn fraction(&self, job: &Job) -> Result<Option<f64>, Interrupt> {
        let known = self.extent.lock().clone();
        let measured = match known {
            Some(extent) => extent,
            None => measure(job).await?,
        };
        // Where several shards have measured at once, all go by the first.
        Ok(self.fraction_of(self.extent.lock().get_or_insert(measured).keys))
    }

    fn fraction_of(&self, keys: u64) -> Option<f64> {
        let wanted = self.options.wanted().filter(|_| self.select.keys_from.is_none())?;
        (wanted < keys).then(|| wanted as f64 / keys as f64)
    }

    pub(super) fn add(&self, observations: &[Observation]) {
        let mut survey = self.survey.lock();
        observations.iter().for_each(|key| survey.add(key));
    }

    pub(super) fn start_over(&self) {
        *self.survey.lock() = Survey::new(self.options.clone());
    }

    pub(super) fn report(&self, passes: &Passes) -> SampleReport {
        let Extent { keys, memory } =
            self.extent.lock().clone().unwrap_or(Extent { keys: 0, memory: None });
        let tally = passes.tally();
        let design = self.fraction_of(keys).map_or(Design::Census, |fraction| {
            Design::of_windows(
                keys,
                fraction * keys as f64,
                passes.iter().map(|pass| &pass.yields[..]),
            )
        });
        let sampled = if self.select.keys_from.is_some() {
            tally.previewed
        } else {
            tally.returned - tally.missing
        };
        std::mem::take(&mut *self.survey.lock()).into_report(
            design,
            keys,
            sampled,
            memory,
            &self.select,
        )
    }
}

async fn measure(job: &Job) -> Result<Extent, Interrupt> {
    let topology = job.host.servers.discover().await?;
    let mut keys = 0;
    let mut infos = Vec::new();
    for primary in topology.primaries() {
        if primary.slots.is_empty() {
            continue;
        }
        let mut connection = job.connect(&primary.endpoint).await?;
        let unknown = "a sample needs DBSIZE or INFO, and the server forbids both";
        let count = connection.key_count(job.plan.db).await?;
        keys += count.ok_or_else(|| Failure::Unsupported(unknown.into()))?;
        infos.push(connection.info(&["memory", "keyspace"]).await?);
    }
    Ok(Extent { keys, memory: memory(&infos, job.plan.db) })
}

fn memory(infos: &[Info], db: u32) -> Option<Memory> {
    let sum = |field| infos.iter().map(|info| info.number::<u64>(field)).sum::<Option<u64>>();
    let other_dbs =
        infos.iter().flat_map(|info| info.numbered("db")).filter(|(number, _)| *number != db);
    let (used, resident) = (sum("used_memory")?, sum("used_memory_rss").unwrap_or(0));
    Some(Memory {
        used,
        maxmemory: sum("maxmemory").unwrap_or(0),
        policy: crate::keys::printable(
            infos.first()?.text("maxmemory_policy").unwrap_or("unknown"),
        ),
        fullness: infos.iter().filter_map(Info::fullness).reduce(f64::max),
        resident,
        fragmentation: resident as f64 / used.max(1) as f64,
        dataset: sum("used_memory_dataset").unwrap_or(used),
        accounted_share: None,
        keys_in_other_dbs: other_dbs.filter_map(|(_, fields)| fields.number::<u64>("keys")).sum(),
    })
}
