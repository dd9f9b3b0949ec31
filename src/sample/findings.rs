//! The few things in a report that call for action.

use super::{Finding, Memory, OtherDb, SampleOptions, SampleReport, ShardMemory};
use crate::keys::{CommandLine, Selection};
use crate::units::{Size, bytes, keys};

const NEARLY_FULL: f64 = 0.85;
const WORTH_SAYING: f64 = 0.1;
const LONG_IDLE_SECONDS: u64 = 30 * 86_400;
/// Below this, ratios are those of the server's own fixed overhead.
const NOTICEABLE_BYTES: u64 = 4 << 20;
const NOTICEABLE_FRAGMENTATION: u64 = 64 << 20;

/// What was sampled, which every suggested command keeps to.
#[derive(Debug, Clone)]
pub struct Subject {
    pub select: Selection,
    /// The flags that name the server, if it is not the sidecar's.
    pub server: CommandLine,
}

impl Subject {
    fn sample(&self, select: &Selection, full: bool) -> CommandLine {
        let options = SampleOptions { full, ..SampleOptions::default() };
        let select = Selection { all: false, ..select.clone() };
        CommandLine::slacktide()
            .word("sample")
            .then(&select.flags())
            .then(&options.flags())
            .then(&self.server)
    }

    fn expire(&self, row: &Selection) -> CommandLine {
        CommandLine::slacktide()
            .word("expire")
            .then(&row.flags())
            .option("ttl", Some("7d"))
            .then(&self.server)
    }

    /// For a sample of everything. It looks harder than that one has.
    fn search_for_giants(&self, report: &SampleReport) -> CommandLine {
        let larger_than = report.exact.then_some(Size(1_000_000));
        self.sample(&Selection { larger_than, ..self.select.clone() }, true)
    }
}

impl Finding {
    fn new(text: String, command: &CommandLine) -> Self {
        Self { text, command: command.to_string() }
    }
}

/// `selections` are those of the report's rows.
pub(super) fn findings(
    report: &SampleReport,
    selections: &[Option<Selection>],
    subject: &Subject,
) -> Vec<Finding> {
    let memory = report.memory.as_ref();
    let found = [
        memory
            .and_then(|memory| full_without_ttl(report, memory, selections, subject))
            .or_else(|| forgotten_ttls(report, selections, subject)),
        long_idle(report, subject),
        memory.and_then(|memory| heavy_shard(report, memory, subject)),
        memory.and_then(fragmentation),
    ];
    found.into_iter().flatten().collect()
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

fn full_without_ttl(
    report: &SampleReport,
    memory: &Memory,
    selections: &[Option<Selection>],
    subject: &Subject,
) -> Option<Finding> {
    let fullness = memory
        .fullness
        .filter(|fullness| *fullness >= NEARLY_FULL && !memory.policy.starts_with("allkeys"))?;
    let without_ttl: u64 = report.prefixes.iter().map(|row| row.no_ttl_bytes).sum();
    let accounted = report.selected_bytes?.estimate.max(memory.dataset).max(1);
    let share =
        Some(without_ttl as f64 / accounted as f64).filter(|share| *share >= WORTH_SAYING)?;
    let rows = report.prefixes.iter().zip(selections);
    let (row, selection) = rows
        .filter_map(|(row, selection)| Some((row, selection.as_ref()?)))
        .filter(|(row, _)| row.no_ttl_bytes > 0)
        .max_by_key(|(row, _)| row.no_ttl_bytes)?;
    let extent = if row.no_ttl_bytes * 2 > without_ttl { "mostly" } else { "the largest part" };
    let eviction = match &memory.policy[..] {
        "noeviction" => {
            "volatile-lru would let writes go on, but only by evicting keys that have a TTL"
        }
        _ => "This policy evicts only keys that have a TTL",
    };
    let bound = if subject.select.is_everything() { "" } else { "at least " };
    let fullest = memory.shards.iter().find(|shard| shard.fullness == Some(fullness));
    let place =
        fullest.filter(|_| memory.shards.len() > 1).map(|shard| format!(" on {}", shard.server));
    let text = format!(
        "{}, {} full{}, and {bound}{} of memory has no TTL, {extent} under {}. {eviction}, and never these. \
         A larger maxmemory buys time, but does not stop them from piling up.",
        memory.policy,
        percent(fullness),
        place.unwrap_or_default(),
        percent(share),
        row.prefix,
    );
    Some(Finding::new(text, &subject.expire(selection)))
}

/// A group in which only some keys have a TTL is usually one whose writer forgot some.
fn forgotten_ttls(
    report: &SampleReport,
    selections: &[Option<Selection>],
    subject: &Subject,
) -> Option<Finding> {
    let total = report.selected_keys.estimate as f64;
    let rows = report.prefixes.iter().zip(selections);
    let (row, selection) =
        rows.filter_map(|(row, it)| Some((row, it.as_ref()?))).find(|(row, _)| {
            (0.02..0.98).contains(&row.no_ttl_share)
                && row.keys.estimate as f64 * row.no_ttl_share >= total * WORTH_SAYING / 2.0
        })?;
    let text = format!(
        "{} of the keys under {} have no TTL, while the rest do.",
        percent(row.no_ttl_share),
        row.prefix
    );
    Some(Finding::new(text, &subject.expire(selection)))
}

fn long_idle(report: &SampleReport, subject: &Subject) -> Option<Finding> {
    let select = &subject.select;
    let bands = report
        .by_idle
        .iter()
        .filter(|band| band.from >= Some(LONG_IDLE_SECONDS) && select.idle_over.is_none());
    let idle: u64 = bands.filter_map(|band| band.bytes).sum();
    let share = Some(idle as f64 / report.selected_bytes?.estimate as f64)
        .filter(|share| *share >= WORTH_SAYING)?;
    let text = format!(
        "{} of these keys' memory, {}, has not been used for 30 days.",
        percent(share),
        bytes(idle)
    );
    let idle_keys = Selection { idle_over: "30d".parse().ok(), ..select.clone() };
    Some(Finding::new(text, &subject.sample(&idle_keys, false)))
}

fn heavy_shard(report: &SampleReport, memory: &Memory, subject: &Subject) -> Option<Finding> {
    let heaviest = memory.shards.iter().max_by_key(|shard| shard.dataset)?;
    let others = memory.shards.len() as u64 - 1;
    let usual = memory.dataset.saturating_sub(heaviest.dataset).checked_div(others)?;
    let is_heavy = heaviest.dataset > (2 * usual).max(usual + NOTICEABLE_BYTES);
    if !is_heavy || !subject.select.is_everything() {
        return None;
    }
    let text = format!(
        "The shard {} holds {} of the dataset, {}, with {} of the keys. Each other shard holds about {}.",
        heaviest.server,
        percent(heaviest.dataset as f64 / memory.dataset as f64),
        bytes(heaviest.dataset),
        percent(heaviest.keys as f64 / report.keys.max(1) as f64),
        bytes(usual),
    );
    Some(Finding::new(text, &subject.search_for_giants(report)))
}

fn fragmentation(memory: &Memory) -> Option<Finding> {
    let excess = memory
        .resident
        .checked_sub(memory.used)
        .filter(|excess| *excess > NOTICEABLE_FRAGMENTATION && memory.fragmentation >= 1.5)?;
    let text = format!(
        "The process holds {} more than it uses (fragmentation {:.1}). Deleting keys will not give that back; \
         activedefrag or a restart will.",
        bytes(excess),
        memory.fragmentation,
    );
    let worst =
        memory.shards.iter().max_by_key(|shard| shard.resident.saturating_sub(shard.dataset))?;
    Some(Finding::new(text, &redis_cli(worst).word("MEMORY").word("DOCTOR")))
}

fn redis_cli(shard: &ShardMemory) -> CommandLine {
    let program = CommandLine::default().word("redis-cli");
    match shard.server.strip_prefix("unix://") {
        Some(socket) => program.word("-s").word(socket),
        None => program.word("-u").word(format!("redis://{}", shard.server)),
    }
}

impl SampleReport {
    /// Whether more memory is unexplained than chance accounts for.
    pub fn lacks_memory(&self) -> bool {
        let (Some(memory), Some(seen)) = (&self.memory, self.selected_bytes) else { return false };
        // With a giant in it, the interval is wide just because there may be more of them.
        let has_giants = self.prefixes.iter().any(|row| row.is_giant);
        let lack =
            memory.dataset.saturating_sub(if has_giants { seen.estimate } else { seen.high });
        memory.unexplained.is_some() && lack >= NOTICEABLE_BYTES.max(memory.dataset / 4)
    }

    /// Says where the memory is that it lacks. The other dbs should have their sizes by now.
    pub fn explain_lack(&mut self, subject: &Subject) {
        let Some(memory) = &self.memory else { return };
        let lack = memory.unexplained.unwrap_or(0);
        // After a look at every key here, a db that was weighed only in part is the best guess.
        let may_hold_it = |other: &&OtherDb| {
            let is_known = other.bytes.is_some() && other.keys <= OtherDb::KEYS_WEIGHED;
            other.bytes >= Some(lack / 4) || (self.exact && !is_known)
        };
        let others = memory.other_dbs.iter().filter(may_hold_it);
        let (cause, command) = match others.max_by_key(|other| (other.bytes, other.keys)) {
            Some(OtherDb { db, keys: count, bytes: size }) => {
                let size = size.map(|size| format!(", of roughly {}", bytes(size)));
                let there = Selection { db: Some(*db), ..subject.select.clone() };
                let cause = format!("db {db} holds {}{}", keys(*count), size.unwrap_or_default());
                (format!("Look in another db: {cause}"), subject.sample(&there, false))
            }
            None if self.exact => (
                "Large collections are sized from their first elements, and may be uneven".into(),
                subject.search_for_giants(self),
            ),
            None => (
                "A few giant keys that the sample missed probably hold it".into(),
                subject.search_for_giants(self),
            ),
        };
        let text = format!(
            "{} of the dataset's {} is not accounted for. {cause}.",
            bytes(lack),
            bytes(memory.dataset)
        );
        self.findings.push(Finding::new(text, &command));
    }
}
