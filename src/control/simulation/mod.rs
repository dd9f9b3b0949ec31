//! A budget against a simulated server, with a simulated clock.

mod run;
mod scenarios;
mod server;
mod world;

use super::gains::Gains;
use run::Trial;
use scenarios::SCENARIOS;

type Gain = fn(&mut Gains) -> &mut f64;

/// Names every field, so that a new one cannot be left out.
macro_rules! each_gain {
    ($($name:ident),*) => {{
        let Gains { $($name: _),* } = Gains::default();
        [$((stringify!($name), (|gains| &mut gains.$name) as Gain)),*]
    }};
}

fn failures(trial: Trial) -> Vec<String> {
    let failure = |(name, scenario): &(&str, scenarios::Scenario)| {
        scenario(trial).err().map(|error| format!("{name}, seed {}: {error}", trial.seed))
    };
    SCENARIOS.iter().filter_map(failure).collect()
}

#[test]
fn every_scenario_keeps_its_target_and_its_rate() {
    let trials = (0..3).map(|seed| Trial { seed, gains: Gains::default(), slack: 1.0 });
    let failures: Vec<String> = trials.flat_map(failures).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}

/// The target must hold as it is. A rate may be a quarter lower.
#[test]
fn no_gain_matters_within_a_factor_of_two() {
    let gains = each_gain!(
        first_fraction,
        lowest_fraction,
        full_share_fraction,
        steering,
        growth,
        tail_cut,
        deep_cut,
        many_late,
        hop_margin,
        sustained_windows,
        memory_seconds,
        shortest_rest_seconds,
        longest_rest_seconds,
        rest_growth,
        rest_memory_seconds,
        remeasure_for_seconds,
        remeasure_every_seconds,
        generation_quiet_seconds,
        generation_age_seconds,
        silence_seconds,
        longest_brake_seconds,
        freeing_memory
    );
    let scaled_by = |factor: f64| {
        let mut all = Vec::new();
        for (name, gain) in gains {
            let mut trial = Trial { seed: 0, gains: Gains::default(), slack: 0.75 };
            *gain(&mut trial.gains) *= factor;
            all.extend(failures(trial).iter().map(|it| format!("{name} x {factor}: {it}")));
        }
        all
    };
    let failures = std::thread::scope(|scope| {
        let halved = scope.spawn(|| scaled_by(0.5));
        [scaled_by(2.0), halved.join().unwrap()].concat()
    });
    assert!(failures.is_empty(), "{failures:#?}");
}
