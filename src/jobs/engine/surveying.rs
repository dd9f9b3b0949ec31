//! A sweep that samples: which keys to draw on each shard, and what they add up to.

use parking_lot::Mutex;

use crate::jobs::interrupt::Interrupt;
use crate::jobs::job::Job;
use crate::jobs::pass::{Pass, Tally};
use crate::jobs::source::{Layout, Part};
use crate::keys::Selection;
use crate::sample::{Design, Memory, Observation, SampleOptions, SampleReport, Survey};
use crate::upstream::Info;

/// The whole deployment, as it was before the first draw.
#[derive(Debug, Clone)]
struct Extent {
    keys: u64,
    memory: Option<Memory>,
}

pub struct Surveying {
    pub(super) select: Selection,
    pub(super) options: SampleOptions,
    extent: Mutex<Option<Extent>>,
    survey: Mutex<Survey>,
}

impl Surveying {
    pub fn new(select: Selection, options: SampleOptions) -> Self {
        Self {
            select,
            survey: Mutex::new(Survey::new(options.clone())),
            options,
            extent: Mutex::default(),
        }
    }

    /// The chance that each key has, the same on every shard. `None` if all are looked at.
    fn fraction(&self, keys: u64) -> Option<f64> {
        let wanted = self
            .options
            .wanted()
            .filter(|wanted| *wanted < keys && self.select.keys_from.is_none());
        wanted.map(|wanted| wanted as f64 / keys as f64)
    }

    /// The parts to draw from a shard of `size` keys. `None` if all of it is to be walked.
    pub(super) fn parts(
        &self,
        job: &Job,
        layout: Option<Layout>,
        partitions: usize,
        size: u64,
    ) -> Result<Option<Vec<Part>>, Interrupt> {
        let mut extent = self.extent.lock();
        let keys = match &*extent {
            Some(extent) => extent.keys,
            None => extent.insert(measure(job)?).keys,
        };
        let fraction = self.fraction(keys);
        if fraction.is_some() && partitions > 0 {
            let note = "these are the first keys of each partition, a fair sample only if the server scans in hash order";
            job.record.lock().note(note.into());
        }
        Ok(fraction.map(|fraction| Part::sample(layout, partitions, size, fraction)))
    }

    pub(super) fn add(&self, observations: &[Observation]) {
        let mut survey = self.survey.lock();
        observations.iter().for_each(|key| survey.add(key));
    }

    pub(super) fn start_over(&self) {
        *self.survey.lock() = Survey::new(self.options.clone());
    }

    pub(in crate::jobs) fn report(&self, passes: &[Pass]) -> SampleReport {
        let Extent { keys, memory } =
            self.extent.lock().clone().unwrap_or(Extent { keys: 0, memory: None });
        let mut tally = Tally::default();
        passes.iter().for_each(|pass| tally.add(&pass.tally));
        let design = self.fraction(keys).map_or(Design::Census, |fraction| {
            Design::of_windows(
                keys,
                fraction * keys as f64,
                passes.iter().map(|pass| &pass.yields[..]),
            )
        });
        let sampled = if self.select.keys_from.is_some() {
            tally.rehearsed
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

fn measure(job: &Job) -> Result<Extent, Interrupt> {
    let (mut keys, mut infos) = (0, Vec::new());
    for primary in
        job.deployment.discover()?.primaries().filter(|primary| !primary.slots.is_empty())
    {
        let mut connection = job.connect(&primary.endpoint)?;
        let unknown = || {
            Interrupt::Fatal("a sample needs DBSIZE or INFO, and the server forbids both".into())
        };
        keys += futures_lite::future::block_on(<dyn crate::upstream::Connection>::key_count(
            &mut connection,
            job.spec.db(),
        ))?
        .ok_or_else(unknown)?;
        infos.push(connection.info(&["memory", "keyspace"])?);
    }
    Ok(Extent { keys, memory: memory(&infos, job.spec.db()) })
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
