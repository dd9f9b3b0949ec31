//! What a job that has stopped says to a person.

use crate::jobs::{Report, State};
use crate::units::{count, keys, roughly};

/// Flags that a suggested command needs, each after a space.
#[derive(Debug, Default)]
pub(super) struct Hints {
    /// The job's command with its paths as they were typed.
    pub command: Option<String>,
    pub place: String,
    pub server: String,
}

pub(super) fn summary(report: &Report, hints: &Hints) -> String {
    let Some(task) = report.task else { return format!("Job {} {}.", report.id, report.state) };
    let (scanned, time) = (keys(report.scanned), roughly(report.seconds));
    let mut lines = vec![if report.dry_run {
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
    lines.extend(remarks(report));
    if report.dry_run && report.matched > 0 {
        lines.push("For example:".into());
        lines.extend(report.examples.iter().map(|name| format!("  {name}")));
    }
    if report.dry_run && report.matched > 0 && report.state != State::Failed {
        let command = hints.command.as_ref().unwrap_or(&report.command);
        lines.push(format!(
            "To do it:\n  slacktide {command}{}{} --execute",
            hints.server, hints.place
        ));
    }
    lines.join("\n")
}

fn remarks(report: &Report) -> Vec<String> {
    let refusal = format!(
        "could not be changed, such as {}",
        report.first_refusal.as_deref().unwrap_or_default()
    );
    let counted = [
        (report.refused, refusal.as_str()),
        (report.protected, "left alone under `protect`"),
        (report.missing, "already gone"),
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
    lines.extend(report.notes.iter().map(|note| format!("Note: {note}.")));
    lines
}
