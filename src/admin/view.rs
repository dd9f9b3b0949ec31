//! All that the live page shows, in one reply. It is the page's own, and no stable interface.

use serde::Serialize;

use super::Api;
use crate::jobs::Report;
use crate::upstream::{Endpoint, Second};

const SECONDS: usize = 180;
const ENDED_JOBS: usize = 8;

#[derive(Serialize)]
pub(super) struct View {
    place: String,
    servers: Vec<Server>,
    jobs: Vec<Job>,
    sample: Option<Report>,
}

#[derive(Serialize)]
struct Server {
    server: Endpoint,
    error: Option<String>,
    seconds: Vec<Second>,
}

#[derive(Serialize)]
struct Job {
    #[serde(flatten)]
    report: Report,
    remarks: Vec<String>,
}

impl View {
    pub(super) fn of(api: &Api) -> Self {
        let (status, reports) = (api.status(), api.manager.reports());
        let server = |node: std::sync::Arc<crate::upstream::Node>| Server {
            server: node.endpoint().clone(),
            error: node.reading().error,
            seconds: node.last_seconds(SECONDS),
        };
        let newest = reports.iter().rev().enumerate();
        let listed = newest.filter(|(age, report)| *age < ENDED_JOBS || !report.state.has_ended());
        Self {
            place: format!(
                "{} → {} · clients: {}",
                status.listen, status.upstream, status.connections
            ),
            servers: api.manager.deployment().nodes().into_iter().map(server).collect(),
            jobs: listed
                .map(|(_, report)| Job {
                    remarks: remarks(report),
                    report: Report { sample: None, ..report.clone() },
                })
                .collect(),
            sample: reports.into_iter().rfind(|report| report.sample.is_some()),
        }
    }
}

fn remarks(report: &Report) -> Vec<String> {
    let shards = report.shards.iter().filter(|_| report.shards.len() > 1);
    let mut holds: Vec<String> = shards
        .filter_map(|shard| Some(format!("{} holds: {}", shard.server, shard.hold.as_ref()?)))
        .collect();
    if holds.is_empty() {
        holds.extend(report.hold.iter().map(|hold| format!("Holding: {hold}")));
    }
    let used = report.live_use.iter().filter(|seen| seen.uses > 0).map(ToString::to_string);
    holds
        .into_iter()
        .chain(report.notable_limit().map(|limit| format!("Limited by {limit}")))
        .chain(report.notable_advice().map(Into::into))
        .chain(used)
        .chain(report.warnings.clone())
        .chain(report.paused_because.clone())
        .chain(report.error.clone())
        .collect()
}
