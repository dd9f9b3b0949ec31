//! Whether a server's idle times can make a key that is in use look idle.

use std::time::Duration;

use crate::keys::Selection;
use crate::upstream::Info;

/// Idle time and uptime are read from clocks that tick apart.
const CLOCK_SLACK: u64 = 5;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct IdleTrust {
    /// A longer idle time shows that the field holds something else, as it does after LFU.
    pub(super) most_plausible_seconds: Option<u64>,
}

impl IdleTrust {
    /// The INFO sections that `judge` reads.
    pub const SECTIONS: [&str; 5] =
        ["server", "memory", "replication", "persistence", "commandstats"];

    pub fn judge(select: &Selection, info: &Info) -> Result<Self, String> {
        let Some(threshold) = select.idle_over else { return Ok(Self::default()) };
        let policy = info.text("maxmemory_policy").unwrap_or_default();
        if policy.contains("lfu") {
            return Err(format!(
                "--idle-over cannot work: under the LFU policy {policy} the server keeps no idle times"
            ));
        }
        if select.trust_idle {
            return Ok(Self::default());
        }
        if let Some(cause) = doubt(info, policy, threshold.get()) {
            return Err(format!(
                "idle times cannot be trusted: {cause}; --trust-idle goes on regardless"
            ));
        }
        // Without a live change of policy, a long idle time came from RESTORE or a saved dataset.
        let was_reconfigured =
            ["cmdstat_config|set", "cmdstat_config"].iter().any(|field| info.text(field).is_some());
        let uptime: Option<u64> = info.number("uptime_in_seconds");
        Ok(Self {
            most_plausible_seconds: uptime.filter(|_| was_reconfigured).map(|up| up + CLOCK_SLACK),
        })
    }
}

fn doubt(info: &Info, policy: &str, threshold: Duration) -> Option<&'static str> {
    let fork_times = [
        "rdb_current_bgsave_time_sec",
        "rdb_last_bgsave_time_sec",
        "aof_current_rewrite_time_sec",
        "aof_last_rewrite_time_sec",
    ];

    let longest_fork =
        fork_times.iter().filter_map(|field| info.number::<u64>(field)).max().unwrap_or(0);
    Some(if policy.is_empty() {
        "INFO is forbidden, so the eviction policy and the replicas are unknown"
    } else if policy.contains("lrm") {
        "under an LRM policy, reads do not reset a key's idle time"
    } else if !info.is("role", "master") {
        "this server is a replica, and does not see reads on its primary"
    } else if !info.is("connected_slaves", "0") {
        "this server has replicas, and does not see reads on them"
    } else if info.number::<i64>("second_repl_offset").is_some_and(|offset| offset >= 0) {
        "this server has been through a failover or restart, and did not see reads before it"
    } else if (longest_fork + u64::from(info.is_forked())) * 10 > threshold.as_secs() {
        "reads are not recorded during a fork for a save, and a fork lasts over a tenth of --idle-over"
    } else {
        return None;
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOUND: &str = "maxmemory_policy:noeviction\nrole:master\nconnected_slaves:0\n\
                         second_repl_offset:-1\nuptime_in_seconds:100\nrdb_last_bgsave_time_sec:-1";

    fn judge(overrides: &str, trust_idle: bool) -> Result<IdleTrust, String> {
        let select =
            Selection { idle_over: "60s".parse().ok(), trust_idle, ..Selection::default() };
        IdleTrust::judge(&select, &format!("{overrides}\n{SOUND}").into())
    }

    #[test]
    fn each_cause_is_named_and_can_be_overruled() {
        assert_eq!(judge("", false), Ok(IdleTrust::default()));
        for (overrides, cause) in [
            ("maxmemory_policy:allkeys-lrm", "LRM"),
            ("connected_slaves:1", "has replicas"),
            ("second_repl_offset:15", "failover"),
            ("rdb_last_bgsave_time_sec:7", "fork"),
        ] {
            assert!(judge(overrides, false).unwrap_err().contains(cause));
            assert!(judge(overrides, true).is_ok());
        }
    }

    #[test]
    fn lfu_cannot_be_overruled() {
        assert!(judge("maxmemory_policy:volatile-lfu", true).unwrap_err().contains("LFU"));
    }
}
