//! `/metrics`. Everything is read when it is scraped, so the relay pays nothing for it.
//!
//! Labels are a server's address or a word from a fixed list, and never a key, client or job.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::Api;
use crate::control::Hold;
use crate::jobs::ShardReport;
use crate::upstream::{Node, Reading};

pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

struct Scrape(Arc<Api>);

impl fmt::Debug for Scrape {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Scrape")
    }
}

pub(super) fn render(api: Arc<Api>) -> String {
    let (mut registry, mut text) = (Registry::with_prefix("slacktide"), String::new());
    registry.register_collector(Box::new(Scrape(api)));
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .expect("writing to memory cannot fail");
    text
}

/// One metric, with a value for each label. A name that ends in `_total` is a counter's.
fn family(
    encoder: &mut DescriptorEncoder,
    (name, help): (&str, &str),
    label: &str,
    values: impl IntoIterator<Item = (String, f64)>,
) -> fmt::Result {
    let counter = name.strip_suffix("_total");
    let kind = if counter.is_some() { MetricType::Counter } else { MetricType::Gauge };
    let mut metric = encoder.encode_descriptor(counter.unwrap_or(name), help, None, kind)?;
    for (text, value) in values {
        let labels = [(label, text)];
        let mut labelled =
            if label.is_empty() { None } else { Some(metric.encode_family(&labels)?) };
        match (&mut labelled, counter) {
            (Some(series), Some(_)) => series.encode_counter::<NoLabelSet, _, f64>(&value, None)?,
            (Some(series), None) => series.encode_gauge(&value)?,
            (None, Some(_)) => metric.encode_counter::<NoLabelSet, _, f64>(&value, None)?,
            (None, None) => metric.encode_gauge(&value)?,
        }
    }
    Ok(())
}

type OfServer = fn(&Node, &Reading) -> Option<f64>;

const PER_SERVER: [((&str, &str), OfServer); 13] = [
    (("server_up", "Whether the probe reaches the server"), |node, _| {
        Some(f64::from(node.is_reachable()))
    }),
    (("server_loading", "Whether the server is loading its data"), |_, it| {
        Some(f64::from(it.is_loading))
    }),
    (("server_replica", "Whether the server is a replica"), |_, it| Some(f64::from(it.is_replica))),
    (("client_p99_seconds", "Client p99 in the last second"), |_, it| {
        Some(it.client_p99_ms? / 1e3)
    }),
    (("target_seconds", "The p99 that clients may see"), |_, it| Some(it.target_ms / 1e3)),
    (("baseline_seconds", "The p99 without maintenance"), |_, it| Some(it.baseline_p99_ms? / 1e3)),
    (("slice_seconds", "The longest that one batch may take"), |_, it| Some(it.slice_ms / 1e3)),
    (("depth", "Slices that may be in flight"), |_, it| Some(it.depth as f64)),
    (("share", "The part of the server's time that jobs may take"), |_, it| Some(it.share)),
    (("used_share", "The part that they took in the last second"), |_, it| Some(it.used_share)),
    (("keys_scanned_total", "Keys walked, roughly"), |node, _| {
        Some(node.counters.scanned.load(Relaxed) as f64)
    }),
    (("keys_changed_total", "Keys changed"), |node, _| {
        Some(node.counters.changed.load(Relaxed) as f64)
    }),
    (("server_errors_total", "Faults that jobs waited out"), |node, _| {
        Some(node.counters.errors.load(Relaxed) as f64)
    }),
];

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (manager, encoder) = (&self.0.manager, &mut encoder);
        let nodes: Vec<_> =
            manager.deployment().nodes().into_iter().map(|node| (node.reading(), node)).collect();
        let help = "Client latency, from a request's last byte to its reply's";
        let mut latency = encoder.encode_descriptor(
            "client_latency_seconds",
            help,
            None,
            MetricType::Histogram,
        )?;
        for (reading, node) in &nodes {
            let (clients, labels) =
                (node.client_latencies(), [("server", reading.server.to_string())]);
            latency.encode_family(&labels)?.encode_histogram::<NoLabelSet>(
                clients.seconds,
                clients.count,
                &clients.buckets(),
                None,
            )?;
        }
        for (metric, value) in PER_SERVER {
            let values = nodes.iter().filter_map(|(reading, node)| {
                Some((reading.server.to_string(), value(node, reading)?))
            });
            family(encoder, metric, "server", values)?;
        }

        let running = manager.running();
        let largest = |size: fn(&ShardReport) -> usize| {
            let shards = running.iter().flat_map(|job| &job.shards);
            nodes.iter().map(move |(reading, _)| {
                let here = shards.clone().filter(|shard| shard.server == reading.server);
                (reading.server.to_string(), here.map(size).max().unwrap_or(0) as f64)
            })
        };
        family(
            encoder,
            ("scan_count", "The latest COUNT"),
            "server",
            largest(|shard| shard.count),
        )?;
        family(
            encoder,
            ("batch_keys", "Keys in the latest batch"),
            "server",
            largest(|shard| shard.batch),
        )?;
        let held = |reason| {
            running
                .iter()
                .filter(|job| job.hold.as_ref().is_some_and(|hold| hold.reason() == reason))
                .count()
        };
        let holds = Hold::REASONS.map(|reason| (reason.to_owned(), held(reason) as f64));
        family(encoder, ("jobs_held", "Running jobs that wait, by reason"), "reason", holds)?;

        let traffic = self.0.proxy.traffic();
        for (metric, value) in [
            (("jobs_running", "Jobs that run in this sidecar"), running.len() as u64),
            (("job_errors_total", "Jobs that failed, or left keys unchanged"), manager.failures()),
            (("connections", "Open client connections"), traffic.open),
            (("connections_accepted_total", "Client connections so far"), traffic.accepted),
            (
                ("connection_errors_total", "Clients that were turned away with an error"),
                traffic.turned_away,
            ),
        ] {
            family(encoder, metric, "", [(String::new(), value as f64)])?;
        }
        Ok(())
    }
}
