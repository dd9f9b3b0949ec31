//! What a job that has stopped says to a person.

use super::hints::Hints;
use super::sample::with_range;
use crate::jobs::{Forecast, Report, State, Task};
use crate::units::{bytes, count, keys, roughly};
use crate::usage::{Coverage, LiveUse};

pub(super) fn summary(report: &Report, hints: &Hints) -> String {
    let Some(task) = report.task else { return format!("Job {} {}.", report.id, report.state) };
    let (scanned, time) = (keys(report.scanned), roughly(report.seconds));
    let mut lines = vec![if let Some(sample) = &report.sample {
        super::sample::render(sample, report.seconds, hints)
    } else if task == Task::Sample {
        format!("Sample {} {}.", report.id, report.state)
    } else if report.dry_run {
        let matched = count(report.matched);
        format!(
            "Dry run {} {}: {matched} of {scanned} match, in {time}. Nothing was changed.",
            report.id, report.state
        )
    } else {
        let changed = count(report.changed);
        format!(
            "Job {} {}: {changed} of {scanned} {}, in {time}.",
            report.id,
            report.state,
            task.past_tense()
        )
    }];
    let would_change = report.dry_run && report.matched > 0 && task != Task::Sample;
    lines.extend(report.forecast.as_ref().filter(|_| would_change).map(forecast));
    lines.extend(remarks(report));
    if would_change {
        lines.push("For example:".into());
        lines.extend(report.examples.iter().map(|name| format!("  {name}")));
    }
    if would_change && report.state != State::Failed {
        lines.push(format!("To do it:\n  {}", hints.about_job("apply", report.id)));
    }
    lines.join("\n")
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
        "could not be {verb}, such as {}",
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
    let counted = [
        (report.refused, refusal.as_str()),
        (report.protected, "left alone under `protect`"),
        // After a scan, they are mostly keys that it gave twice.
        (if report.is_from_list { report.missing } else { 0 }, "already gone"),
        (report.existing, existing),
        (report.expired, "expired since the backup"),
        (report.in_doubt, in_doubt.as_str()),
        (report.unlogged, "not in the log, which has not taken them; a resumed job adds them"),
        (report.unconfirmed, "probably changed as well: the server's reply was lost"),
    ];
    let counted = counted.into_iter().filter(|(number, _)| *number > 0);
    let mut lines: Vec<String> =
        counted.map(|(number, what)| format!("{} {what}.", keys(number))).collect();
    lines.extend(
        report.limit_reached.then(|| "It stopped at --limit, and more keys may match.".into()),
    );
    lines.extend(
        report
            .other_dbs
            .iter()
            .map(|(db, size)| format!("db {db} holds {}: select it with --db {db}.", keys(*size))),
    );
    lines.extend(report.live_use.iter().flat_map(live_use));
    lines.extend(report.paused_because.iter().map(|why| format!("Why: {why}.")));
    lines.extend(report.notes.iter().map(|note| format!("Note: {note}.")));
    lines
}
