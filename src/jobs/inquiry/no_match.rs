//! Looks at what is stored, to say why a selection has matched nothing.

use std::io::BufReader;
use std::ops::Range;

use super::other_dbs::{MOST_OTHER_DBS, keys_in_other_dbs};
use super::primary::{Primary, pace_for_a_hint};
use crate::backup::Reader;
use crate::disk::{FileReader, Opening};
use crate::jobs::condition::{Conditions, FieldTtls, Inspector};
use crate::jobs::interrupt::Interrupt;
use crate::jobs::job::Job;
use crate::jobs::round::{Item, Outcome};
use crate::keys::{Key, ListReader, Matcher, Verdict, likely_cause, varied_examples};

/// Over all shards. A kind of key that is one in 5,000 is nearly always among them.
const NAMES: u64 = 20_000;
/// In each other db.
const MOST_WALKED: u64 = 100_000;
const MOST_TRIED: usize = 1000;
/// A backup's names come from the start of each part of it.
const BACKUP_PARTS: usize = 16;
const BYTES_OF_A_PART: u64 = 128 << 10;

/// Each finding goes into the report at once, since time may run out before the next.
pub async fn explain_no_match(job: &Job, matcher: &Matcher) -> Result<(), Interrupt> {
    let select = &job.plan.select;
    let listed = first_listed(job).unwrap_or_default();
    job.recorder.record().report.likely_cause = likely_cause(select, &listed, &[]);
    let mut primaries = Primary::connect_to_all(job, &pace_for_a_hint(job)?).await?;
    let share = NAMES / primaries.len().max(1) as u64;
    let mut stored = Vec::new();
    for primary in &mut primaries {
        stored.extend(primary.first_names(None, share, usize::MAX).await?);
        let report = &mut job.recorder.record().report;
        report.stored_examples = varied_examples(&stored);
    }
    let cause = likely_cause(select, &listed, &stored);
    job.recorder.record().report.likely_cause = cause;

    let Some(primary) = primaries.first_mut() else { return Ok(()) };
    if let Some(wanted) = select.key_type.filter(|it| !it.is_classic()) {
        let found = Vec::from_iter(primary.types(&stored[..stored.len().min(MOST_TRIED)]).await?);
        if !found.iter().any(|name| name.eq_ignore_ascii_case(wanted.name())) && !found.is_empty() {
            job.recorder.record().report.likely_cause = Some(format!(
                "the server may have no type {wanted}; the keys that were looked at are of type {}",
                found.join(", ")
            ));
        }
    }
    let keyspace = primary.connection.unpaced.info(&["keyspace"]).await?;
    for (db, keys) in keys_in_other_dbs(&[keyspace], job.plan.db).into_iter().take(MOST_OTHER_DBS) {
        primary.select(db).await?;
        if has_a_match(job, matcher, &listed, primary).await? {
            job.recorder.record().report.other_dbs.push((db, keys));
        }
    }
    Ok(())
}

pub fn explain_no_match_in_backup(job: &Job, backup: &Reader) {
    let mut stored = Vec::new();
    for Range { start: mut offset, end } in backup.cut(BACKUP_PARTS) {
        let end = end.min(offset + BYTES_OF_A_PART);
        while offset < end
            && let Ok(entries) = backup.read(&mut offset)
        {
            stored.extend(entries.into_iter().map(|entry| entry.key));
        }
    }
    let cause = likely_cause(&job.plan.select, &first_listed(job).unwrap_or_default(), &stored);
    let report = &mut job.recorder.record().report;
    report.stored_examples = varied_examples(&stored);
    report.likely_cause = cause;
}

fn first_listed(job: &Job) -> Option<Vec<Key>> {
    job.plan.select.keys_from.as_ref()?;
    let file = job.host.disk.open(&job.folder.list(), Opening::Read).ok()?;
    let mut list = ListReader::new(BufReader::new(FileReader::whole(file).ok()?));
    Some(std::iter::from_fn(|| list.next_key().ok()?).take(MOST_TRIED).collect())
}

async fn has_a_match(
    job: &Job,
    matcher: &Matcher,
    listed: &[Key],
    primary: &mut Primary,
) -> Result<bool, Interrupt> {
    let mut conditions = Conditions::new(&job.plan, FieldTtls::Impossible, None);
    let names = if job.plan.select.keys_from.is_some() {
        conditions = conditions.at_least_existence();
        listed.to_vec()
    } else {
        primary.first_names(matcher.covering_pattern(), MOST_WALKED, MOST_TRIED).await?
    };
    let named = names.into_iter().filter(|name| matcher.judge(name) == Verdict::Selected);
    let items: Vec<Item> = named.take(MOST_TRIED).map(Item::from).collect();
    let outcomes = Inspector::new(conditions).judge(&items, &mut primary.connection).await?;
    Ok(outcomes.contains(&Outcome::Taken))
}
