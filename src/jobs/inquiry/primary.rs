//! A paced connection to each primary, for a few names or a question about some.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::Value;

use crate::control::Sizer;
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::job::Job;
use crate::jobs::paced::{LARGEST_BATCH, Pace, PacedConnection, Slice};
use crate::jobs::round::Round;
use crate::jobs::source::{Fetcher, Part, ScanSettings};
use crate::keys::{Key, printable};
use crate::upstream::{Fault, Slots};

/// A job that has done its work is not kept longer than this for the sake of a hint.
const HINT_PATIENCE: Duration = Duration::from_secs(2);
/// Bounds memory. A longer name is cut.
const LONGEST_NAME: usize = 1024;

pub(super) struct Primary {
    /// `None` outside a cluster.
    slots: Option<Slots>,
    pub connection: PacedConnection,
    sizer: Sizer,
}

/// A pace that halts by itself after a moment.
pub(super) fn pace_for_a_hint(job: &Job) -> Result<Pace, Interrupt> {
    let pace = job.pace(Arc::default());
    let Pace { clock, gauges, .. } = pace.clone();
    let timer = async move {
        clock.sleep(HINT_PATIENCE).await;
        gauges.is_halted.store(true, Relaxed);
    };
    pace.clock.spawn(Box::pin(timer)).map_err(|error| Failure::NoThread(error.to_string()))?;
    Ok(pace)
}

impl Primary {
    pub(super) async fn connect_to_all(job: &Job, pace: &Pace) -> Result<Vec<Self>, Interrupt> {
        let topology = job.host.servers.discover().await?;
        let mut primaries = Vec::new();
        for member in topology.primaries().filter(|member| !member.slots.is_empty()) {
            primaries.push(Self {
                slots: topology.is_cluster.then(|| member.slots.clone()),
                connection: PacedConnection {
                    unpaced: job.connect(&member.endpoint).await?,
                    budget: job.host.servers.budget(&member.endpoint),
                    pace: pace.clone(),
                },
                sizer: Sizer::up_to(LARGEST_BATCH),
            });
        }
        Ok(primaries)
    }

    pub(super) fn holds(&self, key: &[u8]) -> bool {
        self.slots.as_ref().is_none_or(|slots| slots.contains(Slots::of_key(key)))
    }

    pub(super) async fn select(&mut self, db: u32) -> Result<(), Fault> {
        self.connection.unpaced.call(&["SELECT", &db.to_string()]).await
    }

    /// The start of a scan, until it has walked `most_walked` keys or found `most_found`.
    pub(super) async fn first_names(
        &mut self,
        pattern: Option<Vec<u8>>,
        most_walked: u64,
        most_found: usize,
    ) -> Result<Vec<Key>, Interrupt> {
        let settings = ScanSettings { pattern, ..ScanSettings::default() };
        let mut fetcher = Fetcher::new(Arc::new(settings), 0, None);
        let mut part = Part::Opaque { cursor: "0".into(), partition: None };
        let mut round = Round::default();
        let mut names = Vec::new();
        while part != Part::Ended && round.tally.examined < most_walked && names.len() < most_found
        {
            for item in fetcher.fetch(&mut part, &mut self.connection, 0, &mut round).await? {
                names.push(item.key[..item.key.len().min(LONGEST_NAME)].to_vec());
            }
        }
        Ok(names)
    }

    /// The types that some of `keys` have here.
    pub(super) async fn types(&mut self, keys: &[Key]) -> Result<BTreeSet<String>, Interrupt> {
        let here: Vec<&Key> = keys.iter().filter(|key| self.holds(key)).collect();
        let ask = |slice: &mut Slice, key: &&Key| slice.push([b"TYPE", &key[..]]);
        let replies = self.connection.read_each(&here, &mut self.sizer, ask).await?;
        let name = |reply| match reply {
            Ok(Value::SimpleString(name)) if name != "none" => Some(printable(&name)),
            _ => None,
        };
        Ok(replies.into_iter().filter_map(name).collect())
    }

    /// Those of `keys` that exist here. One that the login may not touch is as good as absent.
    pub(super) async fn existing<'a>(
        &mut self,
        keys: &[&'a [u8]],
    ) -> Result<Vec<&'a [u8]>, Interrupt> {
        let here: Vec<&[u8]> = keys.iter().copied().filter(|key| self.holds(key)).collect();
        let ask = |slice: &mut Slice, key: &&[u8]| slice.push([b"EXISTS", *key]);
        let replies = self.connection.read_each(&here, &mut self.sizer, ask).await?;
        let mut existing = Vec::new();
        for (key, reply) in here.into_iter().zip(replies) {
            match reply {
                Ok(Value::Int(0)) | Err(Fault::KeyForbidden(_)) => {}
                Ok(_) => existing.push(key),
                Err(fault) => return Err(fault.into()),
            }
        }
        Ok(existing)
    }
}
