//! Whether a shard's servers can have seen every use of a key within `--idle-over`.
//!
//! A key is idle only if its primary and each replica say so. That is worth something only if they
//! have all been there, in their present roles, for the whole time.

use std::ops::RangeInclusive;
use std::time::Instant;

use super::history::History;
use crate::units::roughly;
use crate::upstream::{Endpoint, Info};

/// The idle clock has 24 bits of seconds. Under LFU they hold 16 of minutes and 8 of a counter.
const CLOCK_WRAP: i64 = 1 << 24;
const LFU_TICKS_PER_MINUTE: i64 = 1 << 8;
/// Idle time, uptime and the time of day are read from clocks that tick apart.
const CLOCK_SLACK: i64 = 5;
/// A replica that has lost its link may go on serving reads. After a day it counts as retired.
const RETIRED_AFTER: u64 = 24 * 60 * 60;
const FIRST_WITH_LRM: (u32, u32) = (8, 6);
const FORK_TIMES: [&str; 4] = [
    "rdb_current_bgsave_time_sec",
    "rdb_last_bgsave_time_sec",
    "aof_current_rewrite_time_sec",
    "aof_last_rewrite_time_sec",
];

/// Why idle times could make a key that is in use look idle. Times are in seconds.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Distrust {
    #[error("{0} does not give its role, its eviction policy and its uptime in INFO")]
    NoInfo(Endpoint),
    #[error("under the LFU policy of {0} the server keeps no idle times")]
    Lfu(Endpoint),
    #[error("under the LRM policy of {0}, reads do not reset a key's idle time")]
    Lrm(Endpoint),
    #[error(
        "{0} may have been switched away from an LFU or LRM policy, under which reads do not reset \
         idle times. The server does not say when. If nobody uses CONFIG SET on it, this job can \
         run from this state directory in {wait}",
        wait = time(*.1)
    )]
    MaybeLrm(Endpoint, u64),
    #[error("{0} has been up for only {up}, and did not see reads before that", up = time(*.1))]
    Restarted(Endpoint, u64),
    #[error(
        "{0} records no reads during a fork for a save, and a fork lasts over a tenth of --idle-over"
    )]
    LongFork(Endpoint),
    #[error("{0} is a replica, and does not see reads on its primary")]
    NoPrimary(Endpoint),
    #[error(
        "{0} may have been through a failover, and did not see reads before it. {advice}",
        advice = wait(*.1)
    )]
    Failover(Endpoint, u64),
    #[error(
        "a replica of {0} has left or has had to sync again, and its reads are unknown. {advice}",
        advice = wait(*.1)
    )]
    ReplicaLeft(Endpoint, u64),
    #[error("a replica joined {0} only {ago} ago, and has no idle times from before", ago = time(*.1))]
    ReplicaJoined(Endpoint, u64),
    #[error("the replica {0} cannot be asked which keys it has read: {1}")]
    ReplicaAway(Endpoint, String),
    #[error("the replica {0} has replicas of its own, which cannot be asked")]
    Chained(Endpoint),
    #[error("{0} has replicas whose addresses it does not give, so they cannot be asked")]
    UnlistedReplicas(Endpoint),
}

fn time(seconds: u64) -> String {
    roughly(seconds as f64)
}

fn wait(seconds: u64) -> String {
    format!(
        "The server does not say when. If its role and its replicas stay as they are, this job \
         can run from this state directory in {}",
        time(seconds)
    )
}

/// What one server says of itself.
pub struct Witness {
    pub endpoint: Endpoint,
    /// With `IdleJudge::SECTIONS`.
    pub info: Info,
    pub history: History,
}

/// What it takes to tell an idle time from what an LFU policy has left in its place.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IdleClock {
    read_at: Instant,
    unix_seconds: Option<i64>,
    uptime: i64,
    pub lfu_data: LfuData,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LfuData {
    None,
    /// In keys that show more idle time than the server has been up.
    BeyondUptime,
    Anywhere,
}

#[derive(Debug, Clone, Copy)]
pub struct IdleJudge {
    /// `--idle-over`, in seconds.
    pub threshold: u64,
    pub now: Instant,
}

impl IdleJudge {
    pub const SECTIONS: [&str; 7] =
        ["server", "cluster", "memory", "replication", "persistence", "stats", "commandstats"];

    /// What even `--trust-idle` cannot overrule.
    pub fn check_kept(server: &Witness) -> Result<(), Distrust> {
        match server.info.text("maxmemory_policy") {
            Some(policy) if policy.contains("lfu") => Err(Distrust::Lfu(server.endpoint.clone())),
            _ => Ok(()),
        }
    }

    /// `link_ages` are the seconds for which each replica has been connected, where that is known.
    pub fn primary(self, server: &Witness, link_ages: &[u64]) -> Result<IdleClock, Distrust> {
        let Witness { endpoint, info, history } = server;
        let clock = self.any_server(server)?;
        match info.text("role") {
            Some("master") => {}
            Some(_) => return Err(Distrust::NoPrimary(endpoint.clone())),
            None => return Err(Distrust::NoInfo(endpoint.clone())),
        }
        let unchanged_for = history.same_replication_for(info);
        let to_wait = self.threshold.saturating_sub(unchanged_for);
        let to_retire = self.threshold.max(RETIRED_AFTER).saturating_sub(unchanged_for);
        let may_miss_a_replica = to_retire > 0 && !has_kept_every_replica(info);
        // A promotion closes the connections of replicas, so an old one dates the last failover.
        let is_dated = to_wait == 0 || link_ages.iter().any(|age| *age >= self.threshold);
        if !is_dated && !has_always_been_primary(info) {
            let to_wait = if may_miss_a_replica { to_retire } else { to_wait };
            return Err(Distrust::Failover(endpoint.clone(), to_wait));
        }
        if may_miss_a_replica {
            return Err(Distrust::ReplicaLeft(endpoint.clone(), to_retire));
        }
        match link_ages.iter().min() {
            Some(age) if *age < self.threshold && to_wait > 0 => {
                Err(Distrust::ReplicaJoined(endpoint.clone(), *age))
            }
            _ => Ok(clock),
        }
    }

    pub fn replica(self, server: &Witness, primary: &Info) -> Result<IdleClock, Distrust> {
        let clock = self.any_server(server)?;
        if !server.info.follows(primary) {
            let why = "it does not follow this primary now".into();
            return Err(Distrust::ReplicaAway(server.endpoint.clone(), why));
        }
        if server.info.replicas().next().is_some() {
            return Err(Distrust::Chained(server.endpoint.clone()));
        }
        Ok(clock)
    }

    fn any_server(self, server: &Witness) -> Result<IdleClock, Distrust> {
        let Witness { endpoint, info, history } = server;
        Self::check_kept(server)?;
        let (Some(policy), Some(uptime)) =
            (info.text("maxmemory_policy"), info.number::<u64>("uptime_in_seconds"))
        else {
            return Err(Distrust::NoInfo(endpoint.clone()));
        };
        if policy.contains("lrm") {
            return Err(Distrust::Lrm(endpoint.clone()));
        }
        if uptime < self.threshold {
            return Err(Distrust::Restarted(endpoint.clone(), uptime));
        }
        let longest_fork = FORK_TIMES.iter().filter_map(|field| info.number::<u64>(field)).max();
        if (longest_fork.unwrap_or(0) + u64::from(info.is_forked())) * 10 > self.threshold {
            return Err(Distrust::LongFork(endpoint.clone()));
        }
        let to_wait = self.threshold.saturating_sub(history.same_configuration_for(info));
        let may_have_switched =
            to_wait > 0 && (may_have_been_reset(info) || has(info, "cmdstat_config|set"));
        // Unlike LFU, LRM leaves nothing in a key by which it could be told.
        if may_have_switched && info.version("redis_version") >= Some(FIRST_WITH_LRM) {
            return Err(Distrust::MaybeLrm(endpoint.clone(), to_wait));
        }
        let lfu_data = if may_have_switched {
            LfuData::Anywhere
        } else if info.is("rdb_last_load_keys_loaded", "0") && info.is("role", "master") {
            // Managed services hide the command with which they change the policy.
            LfuData::BeyondUptime
        } else {
            LfuData::None
        };
        let unix_seconds = info.number::<i64>("server_time_usec").map(|micros| micros / 1_000_000);
        Ok(IdleClock { read_at: self.now, unix_seconds, uptime: uptime as i64, lfu_data })
    }
}

fn has(info: &Info, field: &str) -> bool {
    info.text(field).is_some()
}

/// Before 7.0, CONFIG RESETSTAT counts as any other CONFIG call. A server that counts no commands
/// cannot show it at all.
fn may_have_been_reset(info: &Info) -> bool {
    has(info, "cmdstat_config|resetstat")
        || has(info, "cmdstat_config")
        || !has(info, "cmdstat_info")
}

fn has_never_replicated(info: &Info) -> bool {
    info.is("master_repl_offset", "0") && info.is("repl_backlog_active", "0")
}

/// The server forgets a failover's offset in an hour, so each trace is looked for.
fn has_always_been_primary(info: &Info) -> bool {
    match info.number::<u64>("total_net_repl_input_bytes") {
        Some(1..) => return false,
        Some(0) if !may_have_been_reset(info) => return true,
        _ => {}
    }
    let was_promoted = has(info, "cmdstat_replicaof") || has(info, "cmdstat_slaveof");
    let may_have_synced =
        may_have_been_reset(info) && info.number::<u64>("rdb_last_load_keys_loaded") > Some(0);
    has_never_replicated(info) && !was_promoted && !may_have_synced
}

/// Whether each replica that has ever attached did so once, and is still there.
fn has_kept_every_replica(info: &Info) -> bool {
    let count = |field| info.number::<usize>(field).unwrap_or(0);
    let attachments = count("sync_full") + count("sync_partial_ok");
    let connected = info.replicas().count();
    let are_counts_whole = if connected == 0 {
        !may_have_been_reset(info) || has_never_replicated(info)
    } else {
        !has(info, "cmdstat_config|resetstat")
    };
    are_counts_whole && attachments == connected
}

impl IdleClock {
    /// The idle times that a key would show if it was last used under LFU, within `threshold`.
    pub(super) fn ambiguous(&self, threshold: u64, now: Instant) -> Vec<RangeInclusive<i64>> {
        let elapsed = (now - self.read_at).as_secs() as i64;
        let least = match self.lfu_data {
            LfuData::None => return Vec::new(),
            LfuData::BeyondUptime => self.uptime + elapsed + CLOCK_SLACK,
            LfuData::Anywhere => 0,
        };
        let Some(now) = self.unix_seconds.map(|seconds| seconds + elapsed) else {
            return vec![RangeInclusive::new(least, CLOCK_WRAP)];
        };
        // A batch may wait a while between here and the server, so the latest minute lies ahead.
        let first_minute = (now - threshold as i64) / 60 - 1;
        let end_minute = now / 60 + 2;
        let shortest = now - end_minute * LFU_TICKS_PER_MINUTE - CLOCK_SLACK;
        let width = (end_minute - first_minute) * LFU_TICKS_PER_MINUTE + 2 * CLOCK_SLACK;
        let start = shortest.rem_euclid(CLOCK_WRAP);
        let end = start + width.min(CLOCK_WRAP);
        let ranges = [start.max(least)..=end.min(CLOCK_WRAP), least..=end - CLOCK_WRAP];
        ranges.into_iter().filter(|range| !range.is_empty()).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const SOUND: &str = "run_id:a\nmaxmemory_policy:noeviction\nrole:master\nmaster_repl_offset:0\n\
                         repl_backlog_active:0\nuptime_in_seconds:1000\nsync_full:0\n\
                         total_net_repl_input_bytes:0\ncmdstat_info:calls=1\n\
                         rdb_last_load_keys_loaded:0\nserver_time_usec:1799000000000000";
    const WITH_REPLICA: &str = "slave0:ip=h,port=2,state=online\nsync_full:1\nmaster_repl_offset:9";

    fn witness(overrides: &str, history: History) -> Witness {
        let info = format!("{overrides}\n{SOUND}").into();
        Witness { endpoint: Endpoint::tcp("h", 1), history: history.renewed(&info), info }
    }

    fn judge(server: &Witness, link_ages: &[u64]) -> Result<LfuData, String> {
        let judge = IdleJudge { threshold: 60, now: Instant::now() };
        judge.primary(server, link_ages).map(|it| it.lfu_data).map_err(|why| why.to_string())
    }

    #[test]
    fn each_gap_in_the_evidence_is_named() {
        let reset = "cmdstat_config|resetstat:calls=1";
        for (overrides, link_ages, cause) in [
            ("maxmemory_policy:allkeys-lrm", &[][..], "LRM"),
            ("maxmemory_policy:volatile-lfu", &[], "LFU"),
            ("redis_version:8.6.0\ncmdstat_config|set:calls=1", &[], "LRM"),
            ("uptime_in_seconds:59", &[], "been up for only"),
            ("rdb_last_bgsave_time_sec:7", &[], "fork"),
            ("role:slave", &[], "is a replica"),
            ("total_net_repl_input_bytes:5", &[], "failover"),
            (&format!("{reset}\nmaster_repl_offset:9"), &[], "failover"),
            (&format!("{reset}\nrdb_last_load_keys_loaded:3"), &[], "failover"),
            (&format!("total_net_repl_input_bytes:5\n{WITH_REPLICA}"), &[59], "failover"),
            ("sync_full:1", &[], "has left"),
            (&format!("sync_full:2\n{WITH_REPLICA}"), &[900], "has left"),
            (&format!("{reset}\n{WITH_REPLICA}"), &[900], "has left"),
            (WITH_REPLICA, &[59], "joined"),
        ] {
            let refusal = judge(&witness(overrides, History::default()), link_ages).unwrap_err();
            assert!(refusal.contains(cause), "{overrides}: {refusal}");
            assert!(!refusal.contains("trust-idle"));
        }
    }

    #[test]
    fn replicas_and_a_failover_that_is_old_enough_are_no_obstacle() {
        for (overrides, link_ages) in [
            ("", &[][..]),
            (WITH_REPLICA, &[]),
            (&format!("total_net_repl_input_bytes:5\n{WITH_REPLICA}"), &[60]),
        ] {
            assert!(
                judge(&witness(overrides, History::default()), link_ages).is_ok(),
                "{overrides}"
            );
        }
    }

    #[test]
    fn what_cannot_be_dated_is_outlived_while_nothing_changes() {
        let past = "total_net_repl_input_bytes:5\ncmdstat_config|set:calls=2";
        let noted = witness(past, History::default()).history;
        let later = |more: &str| judge(&witness(&format!("{more}\n{past}"), noted.clone()), &[]);
        assert!(later("uptime_in_seconds:1059").unwrap_err().contains("in 1.0 s"));
        assert_eq!(later("uptime_in_seconds:1060"), Ok(LfuData::BeyondUptime));
        let reconfigured = later("uptime_in_seconds:1060\ncmdstat_config|set:calls=3");
        assert_eq!(reconfigured, Ok(LfuData::Anywhere));
        assert!(later("uptime_in_seconds:1060\nsync_full:4").is_err());
        assert!(later("uptime_in_seconds:1060\nrun_id:b").is_err());
    }

    #[test]
    fn a_replica_that_is_away_is_missed_for_a_day_at_least() {
        let noted = witness("sync_full:1", History::default()).history;
        let after = |seconds: u64| {
            let info = format!("uptime_in_seconds:{}\nsync_full:1", 1000 + seconds);
            judge(&witness(&info, noted.clone()), &[])
        };
        assert!(after(RETIRED_AFTER - 1).unwrap_err().contains("has left"));
        assert!(after(RETIRED_AFTER).is_ok());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_lfu_leaves_of_a_recent_use_is_never_taken_for_idle_time(
            now in 1_700_000_000..2_000_000_000i64,
            threshold in 1..16_000_000i64,
            share in 0.0..1.0,
            counter in 0..256i64,
        ) {
            let used = now - (threshold as f64 * share) as i64;
            let field = (used / 60 % 65_536) << 8 | counter;
            let shown = (now - field).rem_euclid(CLOCK_WRAP);
            let read_at = Instant::now();
            let lfu_data = LfuData::Anywhere;
            let clock = IdleClock { read_at, unix_seconds: Some(now), uptime: 0, lfu_data };
            let ranges = clock.ambiguous(threshold as u64, read_at);
            prop_assert!(ranges.iter().any(|range| range.contains(&shown)));
            let width: i64 = ranges.iter().map(|range| range.end() - range.start()).sum();
            prop_assert!(width < threshold * 5 + 2000);
        }
    }
}
