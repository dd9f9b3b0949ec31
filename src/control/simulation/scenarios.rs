//! Each scenario asserts both the clients' latency and the job's rate.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::run::{Job, Second, Trial};
use super::server::LAZY_MICROS;
use super::world::{CALM, World};
use crate::control::{Hold, Latencies, Limit, Settings};

pub(super) type Scenario = fn(Trial) -> Result<()>;

macro_rules! named {
    ($($scenario:ident),*) => { &[$((stringify!($scenario), $scenario)),*] };
}

pub(super) const SCENARIOS: &[(&str, Scenario)] = named!(
    steady_traffic_leaves_most_of_the_time_to_the_job,
    a_step_in_load_slows_the_job,
    clients_that_are_slow_by_themselves_hold_the_job,
    a_tenfold_step_in_cost_is_followed,
    keys_that_no_slice_can_hold_are_spaced_out,
    rare_long_stalls_of_our_own_are_paid_for,
    keys_that_take_a_fifth_of_a_second_are_paid_for,
    the_queue_behind_our_stall_is_ours_too,
    a_round_trip_that_changes_is_followed,
    stalls_that_are_not_ours_do_not_starve_the_job,
    an_automatic_target_is_a_p99,
    an_automatic_target_follows_a_baseline_that_rises,
    the_probe_alone_weighs_stalls_by_their_length,
    a_long_round_trip_is_filled,
    a_wait_for_our_own_cpu_is_not_the_servers,
    a_commit_is_no_cost_per_key,
    a_commit_is_remembered_through_rests,
    a_commit_that_becomes_quicker_is_followed,
    a_commit_is_not_charged_to_a_share,
    a_costly_key_is_no_commit,
    a_target_that_leaves_room_for_costly_keys_is_not_blamed,
    freeing_on_a_spare_core_costs_nothing,
    freeing_on_a_shared_core_is_learned,
    pages_are_left_to_an_allocator_that_has_a_core,
    pages_are_purged_on_a_server_with_one_core,
    pages_are_purged_once_lateness_has_come_and_gone_with_them,
    a_shrinking_table_is_helped,
    many_clients_on_time_do_not_hide_a_few_late_ones,
    shares_are_ceilings
);

const MILLISECOND: Duration = Duration::from_millis(1);
const LUMPY: World = World { giant_keys: 1e-4, ..CALM };
const LARGE_VALUES: World = World { key_micros: 25.0, key_bytes: 60_000.0, ..CALM };

fn job(target: &str) -> Job {
    let target = target.parse().unwrap();
    let settings =
        Settings { target, max_share: 1.0, may_purge_pages: true, may_help_rehash: true };
    Job { settings, max_share: None }
}

fn each_second_holds(seconds: &[Second], target: Duration) -> Result<()> {
    let p99s: Vec<Duration> = seconds.iter().map(|it| it.clients.quantile(0.99)).collect();
    ensure!(p99s.iter().all(|p99| *p99 <= target), "the p99s are {p99s:?}");
    Ok(())
}

fn late_rate(seconds: &[Second], target: Duration) -> f64 {
    let mut all = Latencies::default();
    for second in seconds {
        all.add(&second.clients);
    }
    all.count_over(target) as f64 / all.count() as f64
}

fn holds_overall(seconds: &[Second], target: Duration) -> Result<()> {
    let late_rate = late_rate(seconds, target);
    ensure!(late_rate <= 0.01, "{late_rate:.4} of the requests are late");
    Ok(())
}

/// The part of the time that went into keys which take `key_micros` each.
fn share(seconds: &[Second], key_micros: f64) -> f64 {
    let keys: usize = seconds.iter().map(|second| second.keys).sum();
    keys as f64 * key_micros / 1e6 / seconds.len() as f64
}

impl Trial {
    fn uses(self, seconds: &[Second], key_micros: f64, least: f64) -> Result<()> {
        let share = share(seconds, key_micros);
        ensure!(share >= least * self.slack, "it uses {share:.4} of the time, and not {least}");
        Ok(())
    }
}

fn is_limited_by(seconds: &[Second], limit: Limit) -> Result<()> {
    let said = seconds.last().and_then(|second| second.limit);
    ensure!(said == Some(limit), "it is said to be limited by {said:?}");
    Ok(())
}

fn steady_traffic_leaves_most_of_the_time_to_the_job(trial: Trial) -> Result<()> {
    let run = trial.run(job("1ms"), &[CALM; 2]);
    each_second_holds(&run, MILLISECOND)?;
    is_limited_by(&run, Limit::Server)?;
    trial.uses(&run[1..], CALM.key_micros, 0.78)
}

fn a_step_in_load_slows_the_job(trial: Trial) -> Result<()> {
    let busy = World { requests_per_second: 10_000.0, request_micros: 60.0, ..CALM };
    let run = trial.run(job("1ms"), &[CALM, busy, busy, busy]);
    holds_overall(&run[1..], MILLISECOND)?;
    trial.uses(&run[2..], CALM.key_micros, 0.15)
}

fn clients_that_are_slow_by_themselves_hold_the_job(trial: Trial) -> Result<()> {
    let surge = World { requests_per_second: 2000.0, request_micros: 400.0, ..CALM };
    let run = trial.run(job("1ms"), &[CALM, surge, surge, CALM, CALM]);
    ensure!(run[2].keys == 0 && matches!(run[2].hold, Some(Hold::ClientsSlow { .. })));
    each_second_holds(&run[4..], MILLISECOND)?;
    trial.uses(&run[4..], CALM.key_micros, 0.6)
}

fn a_tenfold_step_in_cost_is_followed(trial: Trial) -> Result<()> {
    let costly = World { key_micros: 20.0, ..CALM };
    let run = trial.run(job("1ms"), &[CALM, costly, CALM]);
    each_second_holds(&run, MILLISECOND)?;
    trial.uses(&run[1..2], costly.key_micros, 0.7)?;
    trial.uses(&run[2..], CALM.key_micros, 0.7)
}

fn keys_that_no_slice_can_hold_are_spaced_out(trial: Trial) -> Result<()> {
    let run = trial.run(job("1ms"), &[LUMPY; 10]);
    holds_overall(&run, MILLISECOND)?;
    is_limited_by(&run, Limit::Target)?;
    trial.uses(&run, CALM.key_micros, 0.025)
}

/// A key of 60 ms comes in each second of work, and leaves time to save up in between.
fn rare_long_stalls_of_our_own_are_paid_for(trial: Trial) -> Result<()> {
    let rare =
        World { giant_keys: 2.5e-6, giant_micros: 60_000.0, requests_per_second: 1200.0, ..CALM };
    let run = trial.run(job("15ms"), &[rare; 180]);
    holds_overall(&run[30..], 15 * MILLISECOND)?;
    trial.uses(&run[30..], CALM.key_micros, 0.04)
}

fn keys_that_take_a_fifth_of_a_second_are_paid_for(trial: Trial) -> Result<()> {
    for are_clients_unseen in [false, true] {
        let giants =
            World { requests_per_second: 100.0, key_micros: 200_000.0, are_clients_unseen, ..CALM };
        let run = trial.run(job("1ms"), &[giants; 300]).split_off(40);
        holds_overall(&run, MILLISECOND)?;
        ensure!(run.iter().all(|second| second.keys <= 1));
        trial.uses(&run, giants.key_micros, 0.003)?;
    }
    Ok(())
}

/// Each key takes 80 ms, and the requests that have queued up behind it take 20 ms more.
fn the_queue_behind_our_stall_is_ours_too(trial: Trial) -> Result<()> {
    let giants =
        World { requests_per_second: 100.0, request_micros: 2500.0, key_micros: 80_000.0, ..CALM };
    let run = trial.run(job("20ms"), &[giants; 100]);
    let late_rate = late_rate(&run[20..], 20 * MILLISECOND);
    ensure!(late_rate <= 0.015, "{late_rate}");
    trial.uses(&run[20..], giants.key_micros, 0.002)
}

fn a_round_trip_that_changes_is_followed(trial: Trial) -> Result<()> {
    let near = World { requests_per_second: 1200.0, ..CALM };
    let far = World { transit_micros: 30_000.0, ..near };
    let run = trial.run(job("45ms"), &[near, far, far, far, near, near]);
    each_second_holds(&[&run[2..4], &run[5..]].concat(), 45 * MILLISECOND)?;
    trial.uses(&run[3..4], CALM.key_micros, 0.6)?;
    trial.uses(&run[5..], CALM.key_micros, 0.7)
}

/// With no job, these make 0.3, 1.5 and 0.2% of the requests late.
fn stalls_that_are_not_ours_do_not_starve_the_job(trial: Trial) -> Result<()> {
    for (stalls_per_second, stall_micros) in [(1.0, 4000.0), (0.5, 30_000.0), (8.0, 1200.0)] {
        let noisy = [World { stalls_per_second, stall_micros, ..CALM }; 6];
        let run = trial.run(job("1ms"), &noisy);
        let stalls: usize = run.iter().map(|second| second.stalls).sum();
        let unavoidable = stalls as f64 * (stall_micros - 900.0) / 6e6;
        let late_rate = late_rate(&run, MILLISECOND);
        ensure!(late_rate <= 0.005 + 1.5 * unavoidable, "{late_rate} with {stall_micros}");
        trial.uses(&run, CALM.key_micros, 0.4)?;
    }
    Ok(())
}

/// The server's own stalls already make over 0.5% of the requests late.
fn an_automatic_target_is_a_p99(trial: Trial) -> Result<()> {
    let noisy = World {
        stalls_per_second: 5.0,
        stall_micros: 2000.0,
        requests_per_second: 2000.0,
        ..LUMPY
    };
    let run = trial.run(job("auto"), &[noisy; 40]).split_off(5);
    let late = run.iter().map(|it| it.clients.count_over(it.target)).sum::<u64>() as f64;
    let late_rate = late / run.iter().map(|it| it.clients.count()).sum::<u64>() as f64;
    ensure!(late_rate <= 0.0105, "{late_rate:.4} of the requests are late");
    trial.uses(&run, CALM.key_micros, 0.015)
}

fn an_automatic_target_follows_a_baseline_that_rises(trial: Trial) -> Result<()> {
    let slow = World { requests_per_second: 200.0, request_micros: 2000.0, ..CALM };
    let run = trial.run(job("auto"), &[[CALM].as_slice(), &[slow; 14]].concat());
    // With no job, the p99 of these clients is 7.5 ms.
    let late_rate = late_rate(&run[7..], 10 * MILLISECOND);
    ensure!(late_rate <= 0.015, "{late_rate}");
    trial.uses(&run[7..], CALM.key_micros, 0.05)
}

fn the_probe_alone_weighs_stalls_by_their_length(trial: Trial) -> Result<()> {
    let unseen = World { are_clients_unseen: true, ..CALM };
    let run = trial.run(job("1ms"), &[unseen; 2]);
    each_second_holds(&run, MILLISECOND)?;
    trial.uses(&run[1..], CALM.key_micros, 0.78)?;
    // Each key stalls the server for 20 ms.
    let stalling = World { key_micros: 20_000.0, requests_per_second: 1000.0, ..unseen };
    let run = trial.run(job("1ms"), &[[unseen].as_slice(), &[stalling; 60]].concat());
    holds_overall(&run[20..], MILLISECOND)?;
    trial.uses(&run[20..], stalling.key_micros, 0.002)
}

fn a_long_round_trip_is_filled(trial: Trial) -> Result<()> {
    let distant = World { transit_micros: 3000.0, ..CALM };
    let run = trial.run(job("4ms"), &[distant; 3]);
    ensure!(run[2].depth > 4);
    each_second_holds(&run, 4 * MILLISECOND)?;
    trial.uses(&run[1..], CALM.key_micros, 0.65)
}

fn a_wait_for_our_own_cpu_is_not_the_servers(trial: Trial) -> Result<()> {
    let crowded = World { are_clients_unseen: true, cpu_wait_micros: 1000.0, ..CALM };
    let run = trial.run(job("1ms"), &[crowded; 3]);
    each_second_holds(&run, MILLISECOND)?;
    is_limited_by(&run, Limit::OwnCpu)?;
    trial.uses(&run[1..], CALM.key_micros, 0.25)
}

fn a_commit_is_no_cost_per_key(trial: Trial) -> Result<()> {
    for (commit_micros, least) in [((3000.0, 3000.0), 0.65), ((2000.0, 5000.0), 0.25)] {
        let run = trial.run(job("1ms"), &[World { commit_micros, ..CALM }; 3]);
        each_second_holds(&run, MILLISECOND)?;
        trial.uses(&run[1..], CALM.key_micros, least)?;
    }
    Ok(())
}

/// The server's own stalls make 0.6% of the requests late, so rests come about once a second.
fn a_commit_is_remembered_through_rests(trial: Trial) -> Result<()> {
    let noisy = World { stalls_per_second: 3.0, stall_micros: 3000.0, ..CALM };
    let run = trial.run(job("1ms"), &[World { commit_micros: (3000.0, 3000.0), ..noisy }; 10]);
    let late_rate = late_rate(&run, MILLISECOND);
    ensure!(late_rate <= 0.02, "{late_rate}");
    ensure!(run.iter().all(|second| second.held_writes > 0));
    trial.uses(&run[1..], CALM.key_micros, 0.25)
}

fn a_commit_that_becomes_quicker_is_followed(trial: Trial) -> Result<()> {
    let slow = World { commit_micros: (4000.0, 4000.0), ..CALM };
    for commit_micros in [(1500.0, 1500.0), (0.0, 0.0)] {
        let quick = World { commit_micros, ..CALM };
        let run = trial.run(job("1ms"), &[slow, quick, quick, quick, quick]);
        each_second_holds(&run, MILLISECOND)?;
        trial.uses(&run[2..], CALM.key_micros, 0.65)?;
    }
    Ok(())
}

fn a_commit_is_not_charged_to_a_share(trial: Trial) -> Result<()> {
    let durable =
        World { commit_micros: (100_000.0, 100_000.0), requests_per_second: 100.0, ..CALM };
    let run = trial.run(Job { max_share: Some(0.02), ..job("20ms") }, &[durable; 20]);
    each_second_holds(&run, 20 * MILLISECOND)?;
    ensure!(share(&run, CALM.key_micros) <= 0.02);
    trial.uses(&run[15..], CALM.key_micros, 0.008)
}

/// Its replies are as slow as a commit's, but clients wait for it.
fn a_costly_key_is_no_commit(trial: Trial) -> Result<()> {
    let costly = World { key_micros: 3000.0, ..CALM };
    let run = trial.run(job("6ms"), &[costly; 3]);
    each_second_holds(&run[1..], 6 * MILLISECOND)?;
    trial.uses(&run[1..], costly.key_micros, 0.7)
}

fn a_target_that_leaves_room_for_costly_keys_is_not_blamed(trial: Trial) -> Result<()> {
    let costly = World { key_micros: 30_000.0, requests_per_second: 200.0, ..CALM };
    let run = trial.run(job("200ms"), &[costly; 4]);
    each_second_holds(&run, 200 * MILLISECOND)?;
    is_limited_by(&run, Limit::Server)?;
    trial.uses(&run[1..], costly.key_micros, 0.7)
}

fn freeing_on_a_spare_core_costs_nothing(trial: Trial) -> Result<()> {
    let run = trial.run(job("1ms"), &[World { lazy_keys: 1.0, ..CALM }; 2]);
    each_second_holds(&run, MILLISECOND)?;
    is_limited_by(&run, Limit::Freeing)?;
    trial.uses(&run, LAZY_MICROS, 0.95)?;
    let run = trial.run(job("1ms"), &[World { lazy_keys: 0.002, ..CALM }; 2]);
    each_second_holds(&run, MILLISECOND)?;
    trial.uses(&run[1..], CALM.key_micros, 0.7)
}

fn freeing_on_a_shared_core_is_learned(trial: Trial) -> Result<()> {
    for lazy_keys in [1.0, 0.01] {
        let run = trial.run(job("1ms"), &[World { lazy_keys, shares_core: true, ..CALM }; 3]);
        each_second_holds(&run, MILLISECOND)?;
        trial.uses(&run[1..], LAZY_MICROS * lazy_keys + CALM.key_micros, 0.4)?;
    }
    Ok(())
}

fn page_purges(seconds: &[Second]) -> usize {
    seconds.iter().map(|second| second.page_purges).sum()
}

fn pages_are_left_to_an_allocator_that_has_a_core(trial: Trial) -> Result<()> {
    let run = trial.run(job("1ms"), &[LARGE_VALUES; 3]);
    ensure!(page_purges(&run) == 0);
    each_second_holds(&run, MILLISECOND)?;
    trial.uses(&run[1..], LARGE_VALUES.key_micros, 0.75)
}

/// With its pages, a key takes 55 µs.
fn pages_are_purged_on_a_server_with_one_core(trial: Trial) -> Result<()> {
    let one_core = World { shares_core: true, tells_one_core: true, ..LARGE_VALUES };
    let run = trial.run(job("1ms"), &[one_core; 3]);
    each_second_holds(&run, MILLISECOND)?;
    trial.uses(&run[1..], 55.0, 0.7)?;
    let mut forbidden = job("1ms");
    forbidden.settings.may_purge_pages = false;
    ensure!(page_purges(&trial.run(forbidden, &[one_core])) == 0);
    Ok(())
}

fn pages_are_purged_once_lateness_has_come_and_gone_with_them(trial: Trial) -> Result<()> {
    let shared = World { shares_core: true, requests_per_second: 2000.0, ..LARGE_VALUES };
    let run = trial.run(job("1ms"), &[shared; 19]);
    ensure!(page_purges(&run[..3]) == 0 && run[6].hold == Some(Hold::Reclaiming));
    each_second_holds(&run[14..], MILLISECOND)?;
    trial.uses(&run[17..], 55.0, 0.7)
}

fn a_shrinking_table_is_helped(trial: Trial) -> Result<()> {
    let worlds = [CALM, World { rehash_buckets: 3_000_000, ..CALM }, CALM, CALM, CALM, CALM];
    let run = trial.run(job("1ms"), &worlds);
    ensure!(run[0].lookups == 0 && !run[4].is_rehashing);
    holds_overall(&run[1..], MILLISECOND)?;
    trial.uses(&run[5..], CALM.key_micros, 0.6)?;
    let mut forbidden = job("1ms");
    forbidden.settings.may_help_rehash = false;
    for unhelped in [forbidden, job("10ms")] {
        ensure!(trial.run(unhelped, &worlds[..3]).iter().all(|second| second.lookups == 0));
    }
    Ok(())
}

/// The peer's clients are under 1% of all, and have half of the room.
fn many_clients_on_time_do_not_hide_a_few_late_ones(trial: Trial) -> Result<()> {
    let fleet = World { peer_requests_per_second: 45.0, peer_extra_micros: 550.0, ..CALM };
    let run = trial.run(job("1ms"), &[fleet; 6]);
    let late: u64 = run.iter().map(|second| second.peers.count_over(MILLISECOND)).sum();
    ensure!(late <= 2, "{late} of the peer's 270 requests are late");
    each_second_holds(&run, MILLISECOND)?;
    trial.uses(&run[1..], CALM.key_micros, 0.4)?;
    let too_far = World { peer_extra_micros: 2000.0, ..fleet };
    let run = trial.run(job("1ms"), &[too_far, too_far]);
    ensure!(run[1].keys == 0 && matches!(run[1].hold, Some(Hold::ClientsSlow { .. })));
    Ok(())
}

fn shares_are_ceilings(trial: Trial) -> Result<()> {
    let of_the_job = Job { max_share: Some(0.1), ..job("4ms") };
    let mut of_all_jobs = job("4ms");
    of_all_jobs.settings.max_share = 0.1;
    for job in [of_the_job, of_all_jobs] {
        let run = trial.run(job, &[CALM; 2]);
        each_second_holds(&run, 4 * MILLISECOND)?;
        is_limited_by(&run, Limit::MaxShare)?;
        ensure!(share(&run, CALM.key_micros) <= 0.1);
        trial.uses(&run[1..], CALM.key_micros, 0.08)?;
    }
    Ok(())
}
