//! The few things in a report that call for action.

use super::{Finding, Memory, PrefixRow, SampleReport};
use crate::keys::Selection;
use crate::units::bytes;

const NEARLY_FULL: f64 = 0.85;
const WORTH_SAYING: f64 = 0.1;
const LONG_IDLE_SECONDS: u64 = 30 * 86_400;
/// Below this, ratios are those of the server's own fixed overhead.
const NOTICEABLE_BYTES: u64 = 16 << 20;

pub(super) fn findings(report: &SampleReport, select: &Selection) -> Vec<Finding> {
    let memory = report.memory.as_ref();
    let found = [
        memory
            .and_then(|memory| full_without_ttl(report, memory))
            .or_else(|| forgotten_ttls(report)),
        long_idle(report, select),
        memory.and_then(|memory| missed_giants(report, memory, select)),
        memory.and_then(fragmentation),
    ];
    found.into_iter().flatten().collect()
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

fn expire(row: &PrefixRow) -> Option<String> {
    Some(format!("slacktide expire {} --ttl 7d", row.selection.as_ref()?))
}

fn full_without_ttl(report: &SampleReport, memory: &Memory) -> Option<Finding> {
    let fullness = memory
        .fullness
        .filter(|fullness| *fullness >= NEARLY_FULL && !memory.policy.starts_with("allkeys"))?;
    let without_ttl: u64 = report.prefixes.iter().map(|row| row.no_ttl_bytes).sum();
    let accounted = report.selected_bytes?.estimate.max(memory.dataset).max(1);
    let share =
        Some(without_ttl as f64 / accounted as f64).filter(|share| *share >= WORTH_SAYING)?;
    let row = report
        .prefixes
        .iter()
        .filter(|row| row.selection.is_some())
        .max_by_key(|row| row.no_ttl_bytes)?;
    let extent = if row.no_ttl_bytes * 2 > without_ttl { "mostly" } else { "the largest part" };
    let eviction = match &memory.policy[..] {
        "noeviction" => {
            "volatile-lru would let writes go on, but only by evicting keys that have a TTL"
        }
        _ => "This policy evicts only keys that have a TTL",
    };
    let text = format!(
        "{}, {} full, and {} of memory has no TTL, {extent} under {}. {eviction}, and never these. \
         A larger maxmemory buys time, but does not stop them from piling up.",
        memory.policy,
        percent(fullness),
        percent(share),
        row.prefix,
    );
    Some(Finding { text, command: expire(row)? })
}

/// A group in which only some keys have a TTL is usually one whose writer forgot some.
fn forgotten_ttls(report: &SampleReport) -> Option<Finding> {
    let total = report.selected_keys.estimate as f64;
    let is_mixed = |row: &&PrefixRow| {
        (0.02..0.98).contains(&row.no_ttl_share)
            && row.keys.estimate as f64 * row.no_ttl_share >= total * WORTH_SAYING / 2.0
    };
    let row = report.prefixes.iter().filter(|row| row.selection.is_some()).find(is_mixed)?;
    let text = format!(
        "{} of the keys under {} have no TTL, while the rest do.",
        percent(row.no_ttl_share),
        row.prefix
    );
    Some(Finding { text, command: expire(row)? })
}

fn long_idle(report: &SampleReport, select: &Selection) -> Option<Finding> {
    let bands = report
        .by_idle
        .iter()
        .filter(|band| band.from >= Some(LONG_IDLE_SECONDS) && select.idle_over.is_none());
    let idle: u64 = bands.filter_map(|band| band.bytes).sum();
    let share = Some(idle as f64 / report.selected_bytes?.estimate as f64)
        .filter(|share| *share >= WORTH_SAYING)?;
    Some(Finding {
        text: format!(
            "{} of these keys' memory, {}, has not been used for 30 days.",
            percent(share),
            bytes(idle)
        ),
        command: format!("slacktide sample {} --idle-over 30d", select.flags()),
    })
}

fn missed_giants(report: &SampleReport, memory: &Memory, select: &Selection) -> Option<Finding> {
    let missing = memory.dataset.checked_sub(report.selected_bytes?.high)?;
    if !select.is_everything() || missing < NOTICEABLE_BYTES.max(memory.dataset / 4) {
        return None;
    }
    let (cause, command) = match (memory.keys_in_other_dbs, report.exact) {
        (0, true) => (
            "Large collections are sized from their first elements, and may be uneven",
            "slacktide purge --all --larger-than 1MB",
        ),
        (0, false) => {
            ("A few giant keys that the sample missed probably hold it", "slacktide sample --full")
        }
        _ => (
            "It is in other dbs, or in a few giant keys that were missed",
            "slacktide sample --full",
        ),
    };
    let text = format!(
        "{} of the dataset's {} is not accounted for. {cause}.",
        bytes(missing),
        bytes(memory.dataset)
    );
    Some(Finding {
        text,
        command: command.to_owned()
            + &select.db.filter(|db| *db != 0).map(|db| format!(" --db {db}")).unwrap_or_default(),
    })
}

fn fragmentation(memory: &Memory) -> Option<Finding> {
    let excess = memory
        .resident
        .checked_sub(memory.used)
        .filter(|excess| *excess > 4 * NOTICEABLE_BYTES && memory.fragmentation >= 1.5)?;
    let text = format!(
        "The process holds {} more than it uses (fragmentation {:.1}). Deleting keys will not give that back; \
         activedefrag or a restart will.",
        bytes(excess),
        memory.fragmentation,
    );
    Some(Finding { text, command: "redis-cli MEMORY DOCTOR".into() })
}
