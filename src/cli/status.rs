//! `status`, `jobs` and `clients` as text.

use super::output::table;
use super::progress::percent;
use crate::admin::Status;
use crate::jobs::Report;
use crate::proxy::ClientInfo;
use crate::units::{count, latency, roughly};
use crate::upstream::Reading;

/// What is left of 120 columns beside the figures of a job.
const ADVICE_WIDTH: usize = 66;

pub(super) fn overview(status: &Status) -> String {
    let stopping = if status.is_stopping { ", stopping" } else { "" };
    let mut lines = vec![
        format!(
            "slacktide {} on {}, in front of {}{stopping}",
            status.version, status.listen, status.upstream
        ),
        format!("Client connections: {}. Target: {}.", count(status.connections), status.target),
        format!("Live page: {}", status.page),
    ];
    lines
        .extend(status.node_listeners.iter().map(|(node, door)| format!("{door} leads to {node}")));
    let headings = [
        "server",
        ">client p99",
        ">probe p99",
        ">baseline",
        ">target",
        ">slice",
        ">in use",
        "state",
    ];
    lines.push(format!("\n{}\n", table(&headings, status.servers.iter().map(server_row))));
    lines.push(if status.jobs.is_empty() {
        "No job is running.".into()
    } else {
        jobs(&status.jobs)
    });
    lines.extend(status.warnings.iter().map(|warning| format!("Warning: {warning}.")));
    lines.join("\n")
}

fn server_row(reading: &Reading) -> Vec<String> {
    let time = |milliseconds: Option<f64>| milliseconds.map_or("-".into(), latency);
    let hold = reading.hold.as_ref().map(|hold| format!("holding: {hold}"));
    let loading = reading.is_loading.then(|| "loading its data".into());
    let replica = reading.is_replica.then(|| "a replica, which takes no writes".into());
    vec![
        reading.server.to_string(),
        time(reading.client_p99_ms),
        time(reading.probe_p99_ms),
        time(reading.baseline_p99_ms),
        latency(reading.target_ms),
        latency(reading.slice_ms),
        percent(Some(reading.used_share)),
        reading.error.clone().or(loading).or(hold).or(replica).unwrap_or_else(|| "ok".into()),
    ]
}

pub(super) fn jobs(reports: &[Report]) -> String {
    if reports.is_empty() {
        return "There are no jobs.".into();
    }
    let row = |report: &Report| {
        let why = report
            .hold
            .as_ref()
            .map(|hold| format!("holding: {hold}"))
            .or(report.error.clone())
            .or(report.paused_because.clone());
        let limit = report.notable_limit().map(|limit| format!("limited by {limit}"));
        let advice = report.notable_advice().map(|advice| textwrap::fill(advice, ADVICE_WIDTH));
        let lines = [Some(report.command.clone()), why, limit, advice];
        let what = lines.into_iter().flatten().filter(|line| !line.is_empty());
        vec![
            report.id.to_string(),
            report.state.to_string(),
            percent(report.progress),
            count(report.matched),
            if report.dry_run { "-".into() } else { count(report.changed) },
            roughly(report.seconds),
            what.collect::<Vec<_>>().join("\n"),
        ]
    };
    table(
        &[">id", "state", ">progress", ">matched", ">changed", ">time", "job"],
        reports.iter().map(row),
    )
}

pub(super) fn clients(clients: &[ClientInfo]) -> String {
    let row = |client: &ClientInfo| {
        vec![
            client.client.to_string(),
            client.seen_as.as_ref().map_or("-".into(), ToString::to_string),
            client.server.to_string(),
            roughly(client.seconds as f64),
            if client.measured { "yes" } else { "no" }.into(),
        ]
    };
    table(&["client", "in CLIENT LIST as", "server", ">age", "measured"], clients.iter().map(row))
}
