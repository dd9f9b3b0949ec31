//! The ranges that sizes and times are counted in, and their labels.

use crate::units;

const TIME_EDGES: [(u64, &str); 7] = [
    (60, "1 min"),
    (600, "10 min"),
    (3600, "1 h"),
    (86_400, "1 d"),
    (7 * 86_400, "7 d"),
    (30 * 86_400, "30 d"),
    (365 * 86_400, "1 year"),
];

/// From a value up to the next range, if there is one.
pub(super) type Range = (u64, Option<u64>);

pub(super) fn doubling(value: u64) -> Range {
    let from = value.checked_ilog2().map_or(0, |bits| 1 << bits);
    (from, Some((from * 2).max(1)))
}

pub(super) fn time_range(seconds: u64) -> Range {
    let edges = TIME_EDGES.iter().map(|(edge, _)| *edge);
    (
        edges.clone().rfind(|edge| *edge <= seconds).unwrap_or(0),
        edges.clone().find(|edge| *edge > seconds),
    )
}

pub(super) fn time_label((from, to): Range) -> String {
    let name =
        |seconds| TIME_EDGES.iter().find(|(edge, _)| Some(*edge) == seconds).map(|(_, name)| name);
    match (name(Some(from)), name(to)) {
        (Some(from), Some(to)) => format!("{from} to {to}"),
        (Some(from), None) => format!("over {from}"),
        (None, to) => format!("under {}", to.unwrap_or(&"")),
    }
}

pub(super) fn number_label((from, to): Range, unit: &str) -> String {
    match to {
        Some(to) => format!("{} to {}{unit}", units::count(from), units::count(to - 1)),
        None => format!("{}{unit} or more", units::count(from)),
    }
}
