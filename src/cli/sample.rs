//! A sample's report as tables, within 100 columns.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::hints::Hints;
use super::output::table;
use crate::keys::CommandLine;
use crate::sample::{Band, Interval, Memory, PrefixRow, SampleReport, SizeKind};
use crate::units::{bytes, count, keys, roughly, short_count};

const WIDTH: usize = 100;
const BAR: usize = 16;
const PREFIX_BAR: usize = 6;
const PREFIX_WIDTH: usize = 31;
const NAME_WIDTH: usize = 64;

pub(super) fn render(sample: &SampleReport, seconds: f64, hints: &Hints) -> String {
    if sample.keys == 0 && sample.sampled == 0 {
        return "The db is empty.".into();
    }
    let (total, time) = (keys(sample.keys), roughly(seconds));
    let mut sections = vec![if sample.exact {
        format!("{total}, in {time}. Every selected key was looked at, so the figures are exact.")
    } else {
        format!(
            "{total}, of which {} were sampled in {time}. Ranges in brackets are 95% intervals.",
            count(sample.sampled)
        )
    }];
    let size = sample
        .selected_bytes
        .filter(|size| size.high > 0)
        .map(|size| format!(", {}", with_range(size, bytes)));
    sections[0] += &format!(
        "\nSelected: {} keys{}.",
        with_range(sample.selected_keys, count),
        size.unwrap_or_default()
    );
    let (giant_rows, rows): (Vec<_>, Vec<_>) = sample.prefixes.iter().partition(|row| row.is_giant);
    sections.extend((!rows.is_empty()).then(|| prefixes(&rows, sample)));
    sections.extend((!giant_rows.is_empty()).then(|| giants(&giant_rows)));
    let by_size = match sample.size {
        SizeKind::Memory => "Size in memory",
        SizeKind::Length => "String value length",
    };
    let all_bands = [
        (by_size, &sample.by_size),
        ("Type", &sample.by_type),
        ("TTL", &sample.by_ttl),
        ("Idle time", &sample.by_idle),
        ("LFU frequency", &sample.by_frequency),
    ];
    sections.extend(
        all_bands
            .into_iter()
            .filter(|(_, rows)| !rows.is_empty())
            .map(|(title, rows)| bands(title, rows, sample)),
    );
    let large_rows = sample.largest.iter().map(|large| {
        vec![
            cut(&large.key.to_string(), NAME_WIDTH),
            large.key_type.clone(),
            bytes(large.bytes),
            time_or_dash(large.ttl_seconds),
        ]
    });
    sections.extend(
        (!sample.largest.is_empty())
            .then(|| table(&["Largest keys seen", "type", ">memory", ">TTL"], large_rows)),
    );
    sections.extend(sample.memory.as_ref().map(memory));
    for finding in &sample.findings {
        let flags = if finding.command.starts_with("slacktide") {
            format!(" {}", hints.place).trim_end().to_owned()
        } else {
            String::new()
        };
        sections.push(format!(
            "{}\n  {}{flags}",
            textwrap::fill(
                &format!("Finding: {}", finding.text),
                textwrap::Options::new(WIDTH).word_splitter(textwrap::WordSplitter::NoHyphenation)
            ),
            finding.command
        ));
    }
    sections.join("\n\n")
}

pub(super) fn with_range(interval: Interval, show: fn(u64) -> String) -> String {
    let Interval { estimate, low, high } = interval;
    if low == high {
        show(estimate)
    } else {
        format!("about {} ({} to {})", show(estimate), show(low), show(high))
    }
}

/// As narrow as an interval gets: `498k (488k-508k)`.
fn cell(interval: Interval, exactly: fn(u64) -> String, unit: &str) -> String {
    let Interval { estimate, low, high } = interval;
    if low == high {
        exactly(estimate)
    } else {
        format!("{}{unit} ({}-{})", short_count(estimate), short_count(low), short_count(high))
    }
}

fn bar(value: u64, largest: u64, width: usize) -> String {
    "█".repeat((value as f64 / largest.max(1) as f64 * width as f64).round() as usize)
}

/// Keeps both ends, since names differ at either. `width` is in columns.
fn cut(text: &str, width: usize) -> String {
    fn fitting(letters: impl Iterator<Item = char>, mut room: usize) -> Vec<char> {
        let fits = |letter: &char| {
            let left = room.checked_sub(letter.width().unwrap_or(0));
            room = left.unwrap_or(0);
            left.is_some()
        };
        letters.take_while(fits).collect()
    }
    if text.width() <= width {
        return text.into();
    }
    let start = fitting(text.chars(), width / 2);
    let end = fitting(text.chars().rev(), (width - 1) / 2);
    start.into_iter().chain(['…']).chain(end.into_iter().rev()).collect()
}

fn time_or_dash(seconds: Option<f64>) -> String {
    seconds.map_or("-".into(), roughly)
}

/// A column that the server gave nothing for has no heading and no cells.
fn usage(sample: &SampleReport, idle: Option<f64>, frequency: Option<f64>) -> Option<String> {
    let frequency = (!sample.by_frequency.is_empty())
        .then(|| frequency.map_or("-".into(), |counter| format!("{counter:.0}")));
    frequency.or((!sample.by_idle.is_empty()).then(|| time_or_dash(idle)))
}

fn usage_heading(
    sample: &SampleReport,
    idle: &'static str,
    frequency: &'static str,
) -> Option<&'static str> {
    usage(sample, None, None).map(|_| if sample.by_frequency.is_empty() { idle } else { frequency })
}

fn giants(rows: &[&PrefixRow]) -> String {
    let row = |row: &&PrefixRow| {
        vec![
            row.bytes.map_or("-".into(), |size| bytes(size.estimate)),
            row.selection.clone().unwrap_or_default(),
        ]
    };
    let table = table(&[">memory", "selection"], rows.iter().map(row));
    format!("Giant keys. Each is counted once, and is in no row of prefixes:\n{table}")
}

fn prefixes(rows: &[&PrefixRow], sample: &SampleReport) -> String {
    let weight = |row: &PrefixRow| row.bytes.unwrap_or(row.keys).estimate;
    let largest = rows.iter().copied().map(weight).max().unwrap_or(0);
    let row = |row: &PrefixRow| {
        let cells = [
            Some(cut(&row.prefix.to_string(), PREFIX_WIDTH)),
            Some(cell(row.keys, count, "")),
            row.bytes.map(|size| cell(size, bytes, "B")),
            Some(format!("{:.0}%", row.no_ttl_share * 100.0)),
            usage(sample, row.median_idle_seconds, row.median_frequency),
            Some(bar(weight(row), largest, PREFIX_BAR)),
        ];
        cells.into_iter().flatten().collect()
    };
    let memory = sample.selected_bytes.map(|_| ">memory");
    let headings = [
        Some("Prefix"),
        Some(">keys"),
        memory,
        Some(">no TTL"),
        usage_heading(sample, ">idle", ">freq"),
        Some(""),
    ];
    let mut lines = vec![table(
        &headings.into_iter().flatten().collect::<Vec<_>>(),
        rows.iter().copied().map(row),
    )];
    let medians = usage_heading(sample, "Idle times are medians. ", "Frequencies are medians. ")
        .unwrap_or("");
    lines.push(format!("{medians}A row is selected by --prefix, or by --match if it has a *."));
    // Where that is not the whole truth, the flags are given in full.
    let is_plain = |row: &PrefixRow, flags: &str| {
        let name = row.prefix.to_string();
        let kind = if name.contains('*') { "match" } else { "prefix" };
        name.width() <= PREFIX_WIDTH
            && flags == CommandLine::default().option(kind, Some(&name)).to_string()
    };
    let special =
        rows.iter().filter_map(|row| row.selection.as_ref().filter(|flags| !is_plain(row, flags)));
    lines.extend(special.enumerate().map(|(index, flags)| {
        format!("{}  {flags}", if index == 0 { "These need more:\n" } else { "" })
    }));
    lines.join("\n")
}

fn bands(title: &str, bands: &[Band], sample: &SampleReport) -> String {
    let largest = bands.iter().map(|band| band.keys).max().unwrap_or(0);
    let row = |band: &Band| {
        let cells = [
            Some(band.label.clone()),
            Some(count(band.keys)),
            band.bytes.map(bytes),
            Some(count(band.with_ttl)),
            Some(time_or_dash(band.mean_ttl_seconds)),
            usage(sample, band.mean_idle_seconds, band.mean_frequency),
            Some(bar(band.keys, largest, BAR)),
        ];
        cells.into_iter().flatten().collect()
    };
    let (title, memory) = (format!("{title:<22}"), sample.selected_bytes.map(|_| ">memory"));
    let usage = usage_heading(sample, ">avg idle", ">avg freq");
    let headings = [
        Some(&title[..]),
        Some(">keys"),
        memory,
        Some(">with TTL"),
        Some(">avg TTL"),
        usage,
        Some(""),
    ];
    table(&headings.into_iter().flatten().collect::<Vec<_>>(), bands.iter().map(row))
}

fn memory(memory: &Memory) -> String {
    let limit = match memory.maxmemory {
        0 => ", no maxmemory".into(),
        max => format!(" of {} ({:.0}%)", bytes(max), 100.0 * memory.used as f64 / max as f64),
    };
    let (used, policy, fragmentation) = (bytes(memory.used), &memory.policy, memory.fragmentation);
    let mut lines = vec![format!(
        "Memory: {used} used{limit}, policy {policy}, fragmentation {fragmentation:.2}."
    )];
    if let Some(share) = memory.accounted_share {
        let unexplained = memory.unexplained.filter(|_| share < 0.995);
        lines.push(format!(
            "The selected keys account for {:.0}% of the dataset's {}{}.",
            100.0 * share,
            bytes(memory.dataset),
            unexplained
                .map(|lack| format!(", which leaves {} unexplained", bytes(lack)))
                .unwrap_or_default()
        ));
    }
    if !memory.other_dbs.is_empty() {
        let others = memory
            .other_dbs
            .iter()
            .map(|other| format!("db {} has {}", other.db, keys(other.keys)));
        let others = format!("Not sampled: {}.", others.collect::<Vec<_>>().join(", "));
        lines.push(textwrap::fill(&others, WIDTH));
    }
    lines.join("\n")
}
