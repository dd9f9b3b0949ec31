//! What must hold of every history, judged by what the model's servers and disk have seen.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::commands::{Change, undump};
use super::scenario::{BACKUP, Events, LOG, Mishap, Scenario};
use super::table::{Scan, Stored};
use super::world::World;
use crate::backup::Entry;
use crate::jobs::plan::Plan;
use crate::jobs::report::{Report, State};
use crate::keys::{Key, ListReader};

/// After these a batch can be in doubt.
const LOSE_REPLIES: [Mishap; 7] = [
    Mishap::Kill,
    Mishap::PowerCut,
    Mishap::CutConnections,
    Mishap::Freeze,
    Mishap::Restart,
    Mishap::FailOver,
    Mishap::FillDisk,
];

fn changed_keys(world: &World) -> BTreeSet<&Key> {
    world.changes.iter().map(|change| &change.key).collect()
}

fn is_protected(world: &World, key: &Key) -> bool {
    world.protect.iter().any(|glob| glob.matches(key))
}

fn logged(world: &World) -> Vec<Key> {
    let mut reader = ListReader::new(world.storage.content(LOG));
    std::iter::from_fn(|| reader.next_key().unwrap()).collect()
}

fn check_log_is_whole(world: &World) {
    let logged = logged(world);
    for key in changed_keys(world) {
        assert!(logged.contains(key), "{} is not in the log", key.escape_ascii());
    }
}

/// Of each run that ends with its process alive.
pub fn check_run(world: &World, plan: &Plan, report: &Report) {
    let is_moved = plan.backup.is_some() && !world.storage.names.contains_key(Path::new(BACKUP));
    if let Some(error) = &report.error {
        assert!(world.storage.shortage.is_some() || is_moved, "it failed for no reason: {error}");
    }
    if plan.log.is_some() && report.unlogged == 0 && report.state != State::Failed {
        check_log_is_whole(world);
    }
    if report.state == State::Done {
        assert!(!is_moved, "it is done although its backup has gone");
        let shards = world.deployment.shards.iter().filter(|_| world.deployment.has_replicas);
        let mut unreplicated = shards.flat_map(|shard| &shard.unsafe_writes);
        let is_whole = report.limit_reached || !unreplicated.any(|(.., is_by_job)| *is_by_job);
        assert!(is_whole, "it is done before its replicas have the changes");
    }
}

/// Of a purge or an expire, or a dry run of one, that has ended.
pub fn check_job(world: &World, scenario: &Scenario, report: &Report, events: &Events) {
    let spec = &scenario.spec;
    assert_eq!(world.violations, [""; 0]);
    let may_be_restless = events.has(&[Mishap::Write]);
    let is_expected = match report.state {
        State::Done => true,
        State::Cancelled => events.has(&[Mishap::Cancel]),
        State::Incomplete => may_be_restless,
        _ => false,
    };
    assert!(is_expected, "it is {}", report.state);
    for Change { key, before, after } in &world.changes {
        let before = before.as_ref().unwrap();
        assert!(
            spec.execute && scenario.selects(key, before),
            "{} was not asked for",
            key.escape_ascii()
        );
        assert_eq!(after.is_some(), spec.expire.is_some());
    }
    let changed = changed_keys(world).len() as u64;
    assert!(spec.limits.limit.is_none_or(|limit| changed <= limit.get()), "it passed its limit");

    let is_whole = report.state == State::Done && !report.limit_reached;
    let steady = scenario.keys.iter().filter(|(key, stored)| {
        scenario.selects(key, stored) && !events.touched.contains(*key) && !is_protected(world, key)
    });
    let steady: Vec<&Key> = steady.map(|(key, _)| key).collect();
    if !spec.execute {
        if is_whole {
            check_dry_run(world, scenario, report, events, &steady);
        }
        return;
    }
    for key in steady.iter().filter(|_| is_whole) {
        let is_excused = world.deployment.shards.iter().any(|it| it.revived_unseen.contains(*key));
        let is_left = world.deployment.get(key).is_some_and(|stored| scenario.selects(key, stored));
        assert!(!is_left || is_excused, "it is done, and {} is left", key.escape_ascii());
    }
    if spec.log.is_some() && report.unlogged == 0 {
        check_log_is_whole(world);
        let logged = logged(world);
        assert!(logged.iter().all(|key| scenario.names(key)));
        let may_repeat = events.has(&[Mishap::Write, Mishap::PowerCut, Mishap::FillDisk]);
        if !may_repeat && !events.has_lost_writes {
            let counted = report.changed + report.unconfirmed;
            // SCAN repeats keys when the table shrinks, and one UNLINK of many does not say which.
            let fewest = match events.has(&[Mishap::Swell]) {
                true => logged.iter().collect::<BTreeSet<_>>().len(),
                false => logged.len(),
            };
            let is_right = (fewest..=logged.len()).contains(&(counted as usize));
            assert!(is_right, "the log has {} lines for {counted} keys", logged.len());
        }
    }
    check_counts(world, scenario, report, events);
}

fn check_dry_run(
    world: &World,
    scenario: &Scenario,
    report: &Report,
    events: &Events,
    steady: &[&Key],
) {
    assert!(report.matched >= steady.len() as u64, "the dry run counts too few");
    if scenario.spec.log.is_some() {
        let logged = logged(world);
        assert!(steady.iter().all(|key| logged.contains(key)), "the dry run lists too few");
    }
    // A table of fewer buckets than ranges gives some keys twice.
    let has_fine_table = scenario.scan != Scan::Hashed { keys_per_bucket: 7 };
    if events.mishaps.is_empty() && has_fine_table {
        assert!(report.matched <= steady.len() as u64 * 5 / 4 + 4, "the dry run counts too many");
    }
}

fn check_counts(world: &World, scenario: &Scenario, report: &Report, events: &Events) {
    let changes = world.changes.len() as u64;
    assert!(report.changed <= changes, "it counts changes that it has not made");
    if !events.has(&LOSE_REPLIES) {
        assert_eq!((report.changed, report.unconfirmed), (changes, 0));
    }
    if events.has(&[Mishap::PowerCut, Mishap::Write]) || events.has_lost_writes {
        return;
    }
    assert!(
        changes <= report.changed + report.unconfirmed,
        "it has made changes that it does not count"
    );
    let is_whole = report.state == State::Done && !report.limit_reached;
    let is_read_once = !events.has(&[Mishap::Protect, Mishap::MoveSlots]);
    if scenario.spec.select.keys_from.is_some() && is_whole && is_read_once {
        let is_absent = |key: &&Key| scenario.names(key) && !scenario.keys.contains_key(*key);
        let absent = scenario.listed.iter().filter(is_absent).count() as u64;
        // A key in doubt may be one of those.
        let possible = absent.saturating_sub(report.unconfirmed)..=absent;
        assert!(possible.contains(&report.missing), "{} missing, of {absent}", report.missing);
    }
}

/// The last value that the purge took from each key.
pub fn deleted_values(world: &World) -> BTreeMap<Key, Stored> {
    world.changes.iter().map(|it| (it.key.clone(), it.before.clone().unwrap())).collect()
}

pub fn stored_in(entry: &Entry) -> Stored {
    undump(&entry.dump.payload, entry.dump.expires_at.unwrap_or(0)).unwrap()
}

/// `entries` are all that the backup gives.
pub fn check_backup(deleted: &BTreeMap<Key, Stored>, entries: &[Entry], events: &Events) {
    let by_key: BTreeMap<&Key, &Entry> = entries.iter().map(|entry| (&entry.key, entry)).collect();
    assert_eq!(by_key.len(), entries.len(), "a key is given twice");
    for (key, stored) in deleted {
        let entry =
            by_key.get(key).unwrap_or_else(|| panic!("{} is in no file", key.escape_ascii()));
        let is_later = entry.is_in_doubt && events.touched.contains(key);
        assert!(stored_in(entry) == *stored || is_later, "{entry:?} is not what was deleted");
    }
    for entry in entries {
        if entry.is_in_doubt {
            assert!(events.has(&LOSE_REPLIES), "{entry:?} is in doubt for no reason");
        } else {
            assert!(deleted.contains_key(&entry.key), "{entry:?} was never deleted");
        }
    }
}

/// `before` is the server as the restore found it.
pub fn check_restore(
    world: &World,
    entries: &[Entry],
    before: &BTreeMap<Key, Stored>,
    replaces: bool,
    report: &Report,
    events: &Events,
) {
    assert_eq!(world.violations, [""; 0]);
    for Change { key, before, after } in &world.changes {
        let entry = entries.iter().find(|entry| entry.key == *key).expect("it is in the backup");
        assert_eq!(after.as_ref(), Some(&stored_in(entry)));
        assert!(
            before.is_none() || (replaces && !entry.is_in_doubt),
            "{entry:?} replaced a live key"
        );
    }
    if report.state != State::Done {
        return assert_eq!(report.state, State::Cancelled);
    }
    for entry in entries {
        let key = &entry.key;
        let is_excused = world.deployment.shards.iter().any(|it| it.revived_unseen.contains(key));
        if events.touched.contains(key) || is_protected(world, key) || is_excused {
            continue;
        }
        let live = before.get(key).filter(|_| !replaces || entry.is_in_doubt);
        let expected = live.cloned().unwrap_or_else(|| stored_in(entry));
        assert_eq!(world.deployment.get(key), Some(&expected), "{entry:?} is not back");
    }
}
