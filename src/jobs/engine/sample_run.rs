//! A sweep that samples: which keys to draw on each shard, and what they add up to.

use parking_lot::Mutex;

use crate::jobs::inquiry::{MOST_OTHER_DBS, keys_in_other_dbs};
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::job::Job;
use crate::jobs::state::Passes;
use crate::sample::{
    Design, Memory, Observation, OtherDb, SampleOptions, SampleReport, ShardMemory, Subject, Survey,
};
use crate::upstream::Info;

/// The whole deployment, as it was before the first draw.
#[derive(Debug, Clone)]
struct Extent {
    keys: u64,
    memory: Option<Memory>,
}

pub(super) struct SampleRun {
    subject: Subject,
    options: SampleOptions,
    extent: Mutex<Option<Extent>>,
    survey: Mutex<Survey>,
}

impl SampleRun {
    pub(super) fn new(subject: Subject, options: &SampleOptions) -> Self {
        Self {
            subject,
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
        let wanted = self.options.wanted().filter(|_| self.subject.select.keys_from.is_none())?;
        (wanted < keys).then(|| wanted as f64 / keys as f64)
    }

    pub(super) fn add(&self, observations: Vec<Observation>) {
        let mut survey = self.survey.lock();
        for key in observations {
            survey.add(key);
        }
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
        let sampled = if self.subject.select.keys_from.is_some() {
            tally.previewed
        } else {
            tally.returned - tally.missing
        };
        // Kvrocks says 0 until it is asked to count, and then every key has been looked at.
        let keys = if keys == 0 { sampled } else { keys };
        std::mem::take(&mut *self.survey.lock()).into_report(
            design,
            keys,
            sampled,
            memory,
            &self.subject,
        )
    }
}

async fn measure(job: &Job) -> Result<Extent, Interrupt> {
    let topology = job.host.servers.discover().await?;
    let mut keys = 0;
    let mut infos = Vec::new();
    let mut shards = Vec::new();
    for primary in topology.primaries() {
        if primary.slots.is_empty() {
            continue;
        }
        let mut connection = job.connect(&primary.endpoint).await?;
        let unknown = "a sample needs DBSIZE or INFO to tell the number of keys, and neither does";
        let count = connection.key_count(job.plan.db).await?;
        let count = count.ok_or_else(|| Failure::Unsupported(unknown.into()))?;
        let info = connection.info(&["memory", "keyspace"]).await?;
        let used = info.number("used_memory");
        keys += count;
        shards.push(ShardMemory {
            server: primary.endpoint.to_string(),
            keys: count,
            dataset: info.number("used_memory_dataset").or(used).unwrap_or(0),
            resident: info.number("used_memory_rss").unwrap_or(0),
            fullness: info.fullness(),
        });
        infos.push(info);
    }
    Ok(Extent { keys, memory: memory(&infos, shards, job.plan.db) })
}

fn memory(infos: &[Info], shards: Vec<ShardMemory>, db: u32) -> Option<Memory> {
    let sum = |field| infos.iter().map(|info| info.number::<u64>(field)).sum::<Option<u64>>();
    let other_dbs = keys_in_other_dbs(infos, db);
    let keys_in_other_dbs = other_dbs.iter().map(|(_, keys)| keys).sum();
    let other_dbs = other_dbs.into_iter().take(MOST_OTHER_DBS);
    let other_dbs = other_dbs.map(|(db, keys)| OtherDb { db, keys, bytes: None }).collect();
    let used = sum("used_memory")?;
    let resident = shards.iter().map(|shard| shard.resident).sum();
    Some(Memory {
        used,
        maxmemory: sum("maxmemory").unwrap_or(0),
        policy: crate::keys::printable(
            infos.first()?.text("maxmemory_policy").unwrap_or("unknown"),
        ),
        fullness: infos.iter().filter_map(Info::fullness).reduce(f64::max),
        resident,
        fragmentation: resident as f64 / used.max(1) as f64,
        dataset: shards.iter().map(|shard| shard.dataset).sum(),
        accounted_share: None,
        unexplained: None,
        keys_in_other_dbs,
        other_dbs,
        shards,
    })
}
