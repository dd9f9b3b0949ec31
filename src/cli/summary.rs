//! What a job that has stopped says to a person.

use super::hints::Hints;
use super::sample::with_range;
use crate::jobs::{Forecast, Report, State, Task};
use crate::keys::Name;
use crate::units::{bytes, count, keys, roughly};
use crate::usage::{Coverage, LiveUse};

pub(super) fn summary(report: &Report, hints: &Hints) -> String {
    let Some(task) = report.task else { return format!("Job {} {}.", report.id, report.state) };
    let mut lines = vec![match &report.sample {
        Some(sample) => super::sample::render(sample, report.seconds, hints),
        None if task == Task::Sample => format!("Sample {} {}.", report.id, report.state),
        None => headline(report, task),
    }];
    let would_change = report.dry_run && report.matched > 0 && task != Task::Sample;
    if would_change || report.applies.is_some() {
        lines.push(format!("Server: {}, db {}.", report.upstream, report.db));
    }
    lines.extend(what_remains(report, task));
    lines.extend(report.forecast.as_ref().filter(|_| would_change).map(forecast));
    lines.extend(remarks(report));
    lines.extend(no_match(report));
    if would_change && !report.examples.is_empty() {
        lines.extend(indented("For example:", &report.examples));
    }
    lines.extend(report.warnings.iter().map(|warning| format!("Warning: {warning}.")));
    if would_change && !matches!(report.state, State::Failed | State::Cancelled) {
        lines.push(format!("To do it:\n  {}", hints.about_job("apply", report.id)));
    }
    lines.join("\n")
}

fn has_walked_all(report: &Report) -> bool {
    matches!(report.state, State::Done | State::Incomplete) && !report.limit_reached
}

/// "Of so many" is said only of a whole walk, since it reads as all that there is.
fn headline(report: &Report, task: Task) -> String {
    let Report { id, state, .. } = report;
    let time = roughly(report.seconds);
    let number = if report.dry_run { report.matched } else { report.changed };
    let amount = if has_walked_all(report) {
        format!("{} of {}", count(number), keys(report.scanned))
    } else {
        keys(number)
    };
    if report.dry_run {
        let verb = if has_walked_all(report) { "match" } else { "matched so far" };
        format!("Dry run {id} {state}: {amount} {verb}, in {time}. Nothing was changed.")
    } else {
        format!("Job {id} {state}: {amount} {}, in {time}.", task.past_tense())
    }
}

fn what_remains(report: &Report, task: Task) -> Option<String> {
    if has_walked_all(report) || task == Task::Sample {
        return None;
    }
    let cause = if report.limit_reached { "It stopped at --limit. " } else { "" };
    Some(match report.remaining.map(three_digits) {
        None if report.state == State::Failed && report.scanned == 0 => return None,
        Some(0) if report.state == State::Paused && report.progress == Some(1.0) => return None,
        None | Some(0) => format!("{cause}More keys may match."),
        Some(number) if report.dry_run => {
            format!("{cause}About {} more would match.", count(number))
        }
        Some(number) => format!("{cause}About {} that match remain.", keys(number)),
    })
}

fn three_digits(number: u64) -> u64 {
    let unit = 10u64.pow(number.max(1).ilog10().saturating_sub(2));
    (number + unit / 2) / unit * unit
}

fn indented(heading: &str, names: &[Name]) -> Vec<String> {
    [heading.to_owned()].into_iter().chain(names.iter().map(|name| format!("  {name}"))).collect()
}

fn no_match(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    if !report.stored_examples.is_empty() {
        let place = match report.task {
            Some(Task::Restore) => "the backup".into(),
            _ => format!("db {}", report.db),
        };
        let heading = format!("Nothing matched. Some names that {place} does hold:");
        lines.extend(indented(&heading, &report.stored_examples));
    }
    lines.extend(report.likely_cause.iter().map(|cause| format!("Likely cause: {cause}")));
    lines.extend(report.other_dbs.iter().map(|(db, size)| {
        format!("db {db} holds {}, and the selection matches there: add --db {db}.", keys(*size))
    }));
    lines
}

fn not_found(report: &Report) -> Vec<String> {
    // After a scan, they are mostly keys that it gave twice.
    if !report.is_from_list || report.missing == 0 {
        return Vec::new();
    }
    let missing = keys(report.missing);
    if report.missing_examples.is_empty() {
        vec![format!("{missing} of the list not found.")]
    } else {
        indented(&format!("{missing} of the list not found, such as:"), &report.missing_examples)
    }
}

fn forecast(forecast: &Forecast) -> String {
    let size = forecast.bytes.map(|size| format!("They take {}. ", with_range(size, bytes)));
    let time = forecast
        .seconds
        .map(|seconds| format!("The real run should take roughly {}.", roughly(seconds)));
    size.into_iter().chain(time).collect()
}

fn live_use(seen: &LiveUse) -> Vec<String> {
    let mut lines = vec![match (seen.uses, seen.requests) {
        (0, 0) => {
            "No traffic came through the proxy, so nothing is known about use of these keys.".into()
        }
        (0, requests) => format!(
            "No client used a matching key in {} requests through the proxy over {}.",
            count(requests),
            roughly(seen.seconds)
        ),
        _ => format!("In use: {seen}, such as:"),
    }];
    lines.extend(
        seen.examples
            .iter()
            .map(|it| format!("  {} {} from {}", it.command.to_uppercase(), it.key, it.client)),
    );
    match &seen.clients {
        Some(clients) => lines.extend(coverage(clients)),
        None if seen.requests > 0 => {
            lines.push("Not seen: clients that go round the proxy.".into());
        }
        None => {}
    }
    lines
}

fn coverage(clients: &Coverage) -> Vec<String> {
    let mut lines = vec![format!("--if-unused {clients}.")];
    if !clients.is_complete() {
        let accepted = if clients.accept_unseen { ", and accepted by --accept-unseen" } else { "" };
        lines.push(format!("Not seen{accepted}:"));
        lines.extend(clients.unseen_lines(usize::MAX).iter().map(|line| format!("  {line}")));
    }
    lines
}

fn remarks(report: &Report) -> Vec<String> {
    let verb = if report.task == Some(Task::Sample) { "looked at" } else { "changed" };
    let refusal = format!(
        "{} be {verb}, such as {}",
        if report.dry_run && report.task != Some(Task::Sample) { "would not" } else { "could not" },
        report.first_refusal.as_deref().unwrap_or_default()
    );
    let in_doubt = format!(
        "may never have been deleted, such as {}: none of these replaces a live key",
        report.first_in_doubt.as_ref().map(ToString::to_string).unwrap_or_default()
    );
    let existing = match report.in_doubt {
        0 => "already there, and left alone; --replace overwrites",
        _ => "already there, and left alone",
    };
    let with_ttl = if report.with_ttl == 1 {
        "left alone because it has a TTL"
    } else {
        "left alone because they have a TTL"
    };
    let counted = [
        (report.refused, refusal.as_str()),
        (report.protected, "left alone under `protect`"),
        (report.with_ttl, with_ttl),
        (report.existing, existing),
        (report.expired, "expired since the backup"),
        (report.in_doubt, in_doubt.as_str()),
        (report.unlogged, "not in the log, which has not taken them; a resumed job adds them"),
        (report.unconfirmed, "probably changed as well: the server's reply was lost"),
    ];
    let counted = counted.into_iter().filter(|(number, _)| *number > 0);
    let mut lines: Vec<String> =
        counted.map(|(number, what)| format!("{} {what}.", keys(number))).collect();
    lines.extend(not_found(report));
    lines.extend(report.live_use.iter().flat_map(live_use));
    lines.extend(report.paused_because.iter().map(|why| format!("Why: {why}.")));
    lines.extend(report.notes.iter().map(|note| format!("Note: {note}.")));
    lines
}
