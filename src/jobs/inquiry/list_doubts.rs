//! Stops a job before any change if a line of its list may mean another key than it was read as.

use std::collections::HashSet;
use std::io::{self, BufReader};
use std::sync::Arc;

use super::primary::Primary;
use crate::disk::{FileReader, Opening};
use crate::jobs::interrupt::{Failure, Interrupt};
use crate::jobs::job::Job;
use crate::keys::{Doubt, DoubtKind};
use crate::upstream::Fault;

const DOUBTS_AT_ONCE: usize = 4000;

fn unreadable(error: impl std::fmt::Display) -> Failure {
    Failure::disk("read the job's key list", error)
}

/// Once it has passed, it is not done again: the job's own changes would change the answers.
pub async fn settle_list_doubts(job: &Job) -> Result<(), Interrupt> {
    let path = job.folder.list_doubts();
    let file = match job.host.disk.open(&path, Opening::Read) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => FileReader::whole(file.map_err(unreadable)?).map_err(unreadable)?,
    };
    if !file.range.is_empty() {
        let mut primaries = Primary::connect_to_all(job, &job.pace(Arc::default())).await?;
        let mut doubts = serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter();
        loop {
            let some = doubts.by_ref().take(DOUBTS_AT_ONCE).collect::<Result<Vec<Doubt>, _>>();
            match some.map_err(unreadable)? {
                some if some.is_empty() => break,
                some => settle(&some, &mut primaries).await?,
            }
        }
    }
    job.host.disk.remove(&path);
    Ok(())
}

async fn settle(doubts: &[Doubt], primaries: &mut [Primary]) -> Result<(), Interrupt> {
    fn whole(doubt: &Doubt) -> Option<&[u8]> {
        if let DoubtKind::Whole(name) = &doubt.kind { Some(&name.0) } else { None }
    }
    let found = existing(doubts.iter().filter_map(whole).collect(), primaries).await?;
    let is_open = |doubt: &&Doubt| whole(doubt).is_none_or(|name| !found.contains(name));
    let open: Vec<&Doubt> = doubts.iter().filter(is_open).collect();
    let rivals = open.iter().flat_map(|doubt| &doubt.rivals).map(|rival| &rival.0[..]);
    let found = existing(rivals.collect(), primaries).await?;
    for doubt in open {
        if let Some(rival) = doubt.rivals.iter().find(|rival| found.contains(&rival.0[..])) {
            return Err(Failure::Unsafe(doubt.objection(rival).to_string()).into());
        }
    }
    Ok(())
}

async fn existing<'a>(
    keys: Vec<&'a [u8]>,
    primaries: &mut [Primary],
) -> Result<HashSet<&'a [u8]>, Interrupt> {
    let mut found = HashSet::new();
    for primary in primaries {
        match primary.existing(&keys).await {
            Err(Interrupt::Fatal(Failure::Server(
                Fault::Forbidden(why) | Fault::UnknownCommand(why),
            ))) => {
                return Err(Failure::Unsafe(format!(
                    "the key list has lines that can be read two ways, and EXISTS is needed to \
                     check them ({why}). Allow it, or give --list-format"
                ))
                .into());
            }
            keys => found.extend(keys?),
        }
    }
    Ok(found)
}
