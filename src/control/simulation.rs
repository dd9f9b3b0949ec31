//! The law, sizer and pacer against a simulated single-threaded server, with a simulated clock.

use std::time::{Duration, Instant};

use super::pacer::{Pacer, Start};
use super::{Controller, Demand, Hold, Latencies, Sizer, Window};

const TARGET: Duration = Duration::from_millis(1);
const TRANSIT: Duration = Duration::from_micros(40);
const TICK: Duration = Duration::from_millis(20);
const SEEDS: std::ops::Range<u64> = 0..4;

/// The world during one second.
#[derive(Clone, Copy)]
struct World {
    requests_per_second: f64,
    request_micros: f64,
    key_micros: f64,
    /// The chance that a key takes 3 ms to free.
    giant_keys: f64,
    /// Stalls of the server that are nobody's doing.
    stalls_per_second: f64,
    stall_micros: f64,
}

const CALM: World = World {
    requests_per_second: 10_000.0,
    request_micros: 10.0,
    key_micros: 2.0,
    giant_keys: 0.0,
    stalls_per_second: 0.0,
    stall_micros: 0.0,
};

#[derive(Default)]
struct Second {
    clients: Latencies,
    keys: usize,
    last_hold: Option<Hold>,
}

fn micros(micros: f64) -> Duration {
    Duration::from_secs_f64(micros / 1e6)
}

#[derive(Clone, Copy)]
enum Event {
    Request,
    Probe,
    Stall,
    Tick,
    Slice,
}

fn simulate(seed: u64, target: &str, worlds: &[World]) -> Vec<Second> {
    let mut random = fastrand::Rng::with_seed(seed);
    let start = Instant::now();
    let mut law = Controller::new(target.parse().unwrap(), start);
    let (mut sizer, mut pacer) = (Sizer::up_to(10_000), Pacer::new(start));
    let (mut window, mut demand, mut allowance) =
        (Window::default(), Demand::Quiet, law.allowance());
    let mut seconds: Vec<Second> = worlds.iter().map(|_| Second::default()).collect();
    let mut events = [Event::Request, Event::Probe, Event::Stall, Event::Tick, Event::Slice]
        .map(|event| (start + TICK, event));
    let mut server_free = start;
    loop {
        let (due, event) = events.iter_mut().min_by_key(|(due, _)| *due).unwrap();
        let now = *due;
        let index = (now - start).as_secs() as usize;
        let Some(world) = worlds.get(index) else { return seconds };
        let mut serve = |work: f64| {
            server_free = server_free.max(now) + micros(work);
            server_free - now + TRANSIT
        };
        let chance = 1.0 - random.f64();
        let after = |rate: f64| now + Duration::from_secs_f64(-chance.ln() / rate);
        *due = match event {
            Event::Request if world.requests_per_second == 0.0 => now + TICK,
            Event::Request => {
                let latency = serve(world.request_micros);
                window.clients.record(latency);
                seconds[index].clients.record(latency);
                after(world.requests_per_second)
            }
            Event::Probe => {
                let latency = serve(5.0);
                window.probes.record(latency);
                after(400.0) + latency
            }
            Event::Stall if world.stalls_per_second == 0.0 => now + TICK,
            Event::Stall => {
                serve(world.stall_micros);
                after(world.stalls_per_second)
            }
            Event::Tick => {
                law.observe(&window, std::mem::replace(&mut demand, Demand::Quiet), now);
                window.clear();
                allowance = law.allowance();
                seconds[index].last_hold = allowance.hold.clone();
                now + TICK
            }
            Event::Slice if allowance.hold.is_some() => now + Duration::from_millis(1),
            Event::Slice => {
                let keys = sizer.size(allowance.slice);
                let giants = (0..keys).filter(|_| random.f64() < world.giant_keys).count();
                pacer.start(sizer.cost(keys), &allowance, now);
                let elapsed = serve(10.0 + keys as f64 * world.key_micros + giants as f64 * 3000.0);
                let busy = pacer.finish(now, Duration::ZERO, &allowance, now + elapsed);
                sizer.learn(keys, busy);
                seconds[index].keys += keys;
                demand = Demand::Worked;
                match pacer.next_start(&allowance, now + elapsed) {
                    Start::At(next) => next,
                    Start::Now | Start::AfterAReply => now + elapsed,
                }
            }
        };
    }
}

fn p99(seconds: &[Second]) -> Duration {
    let mut all = Latencies::default();
    seconds.iter().for_each(|second| all.add(&second.clients));
    all.quantile(0.99)
}

/// The part of the server's time that went into keys.
fn share(seconds: &[Second], world: World) -> f64 {
    let keys: usize = seconds.iter().map(|second| second.keys).sum();
    keys as f64 * world.key_micros / 1e6 / seconds.len() as f64
}

#[test]
fn steady_traffic_stays_under_target_while_most_spare_time_is_used() {
    for seed in SEEDS {
        let run = simulate(seed, "1ms", &[CALM; 4]);
        assert!(run.iter().all(|second| second.clients.quantile(0.99) <= TARGET));
        assert!(share(&run[1..], CALM) > 0.8, "{}", share(&run[1..], CALM));
    }
}

#[test]
fn with_no_traffic_the_probe_paces_the_job() {
    let silent = World { requests_per_second: 0.0, ..CALM };
    for seed in SEEDS {
        let run = simulate(seed, "auto", &[silent; 3]);
        assert!(share(&run[1..], silent) > 0.85);
    }
}

#[test]
fn a_step_in_load_that_leaves_room_slows_the_job_and_keeps_the_target() {
    let busy = World { request_micros: 60.0, ..CALM };
    for seed in SEEDS {
        let run = simulate(seed, "1ms", &[CALM, CALM, busy, busy, busy]);
        assert!(p99(&run[2..]) <= TARGET, "{:?}", p99(&run[2..]));
        assert!(share(&run[3..], busy) > 0.15, "{}", share(&run[3..], busy));
    }
}

#[test]
fn clients_over_target_on_their_own_hold_the_job_until_they_recover() {
    let surge = World { requests_per_second: 2000.0, request_micros: 400.0, ..CALM };
    for seed in SEEDS {
        let run = simulate(seed, "1ms", &[CALM, CALM, surge, surge, surge, CALM, CALM]);
        assert_eq!(run[3].keys + run[4].keys, 0);
        assert!(matches!(run[4].last_hold, Some(Hold::ClientsSlow { .. })));
        assert!(share(&run[6..], CALM) > 0.75, "{}", share(&run[6..], CALM));
    }
}

#[test]
fn a_tenfold_step_in_cost_per_key_keeps_the_target_in_every_second() {
    let costly = World { key_micros: 20.0, ..CALM };
    for seed in SEEDS {
        let run = simulate(seed, "1ms", &[CALM, CALM, costly, costly, CALM]);
        assert!(run.iter().all(|second| second.clients.quantile(0.99) <= TARGET));
        assert!(share(&run[3..4], costly) > 0.7 && share(&run[4..], CALM) > 0.7);
    }
}

#[test]
fn keys_that_no_slice_can_hold_are_spaced_out() {
    let lumpy = World { giant_keys: 1e-4, ..CALM };
    for seed in SEEDS {
        let run = simulate(seed, "1ms", &[lumpy; 20]);
        assert!(p99(&run) <= TARGET, "{:?}", p99(&run));
        assert!(share(&run, lumpy) > 0.015, "{}", share(&run, lumpy));
    }
}

#[test]
fn noisy_tails_that_are_not_ours_do_not_starve_the_job() {
    for (stalls_per_second, stall_micros) in [(1.0, 4000.0), (0.5, 30_000.0), (8.0, 1200.0)] {
        let noisy = World { stalls_per_second, stall_micros, ..CALM };
        for seed in SEEDS {
            let used = share(&simulate(seed, "1ms", &[noisy; 15]), noisy);
            assert!(used > 0.4, "{used} with stalls of {stall_micros} us");
        }
    }
}

#[test]
fn where_some_requests_are_late_anyway_slices_leave_more_room() {
    let noisy = World { stalls_per_second: 4.0, stall_micros: 2000.0, ..CALM };
    let usual_wait = |seed, world| simulate(seed, "1ms", &[world; 6])[5].clients.quantile(0.9);
    for seed in SEEDS {
        assert!(usual_wait(seed, noisy) < usual_wait(seed, CALM).mul_f64(0.9));
    }
}

#[test]
fn a_cut_never_deepens_the_pipeline() {
    let (mut now, mut depths) = (Instant::now(), Vec::new());
    let mut law = Controller::new("3ms".parse().unwrap(), now);
    for (demand, latency) in
        [[(Demand::Quiet, 2000.0); 10], [(Demand::Worked, 2990.0); 10]].concat().repeat(6)
    {
        let mut window = Window::default();
        (0..100).for_each(|_| window.probes.record(micros(latency)));
        now += TICK;
        law.observe(&window, demand, now);
        depths.push(law.allowance().depth);
    }
    assert!(
        depths[0] > 4 && depths.last() < Some(&4) && depths.is_sorted_by(|a, b| a >= b),
        "{depths:?}"
    );
}

#[test]
fn an_automatic_target_follows_a_baseline_that_rises() {
    let slow = World { requests_per_second: 200.0, request_micros: 2000.0, ..CALM };
    for seed in SEEDS {
        let run = simulate(seed, "auto", &[[CALM; 2].as_slice(), &[slow; 12]].concat());
        assert!(share(&run[9..], slow) > 0.05, "{}", share(&run[9..], slow));
    }
}
