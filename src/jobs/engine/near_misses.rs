//! Warns of an `--exclude` or `protect` that is valid, but misses keys that it seems meant for.

use super::sweep::Sweep;
use crate::jobs::round::Item;
use crate::keys::{Name, NearMisses};

/// Of each round of a real run, where the warning cannot stop anything and speed counts.
const LOOKED_AT: usize = 32;

/// `items` are selected by name, and have not passed `protect` yet.
pub(super) fn warn_of_near_misses(sweep: &Sweep, items: &[Item]) {
    if sweep.sample.is_some() || !sweep.plan.heeds_protection() {
        return;
    }
    let most = if sweep.plan.makes_changes { LOOKED_AT } else { usize::MAX };
    let protect = sweep.job.protection();
    for guard in sweep.plan.select.exclude.iter().chain(&*protect) {
        let misses = NearMisses::of(guard);
        let better_guard = |item: &Item| -> Option<Name> {
            let better = misses.better_guard(&item.key)?;
            (!protect.iter().any(|glob| glob.matches(&item.key))).then_some(better)
        };
        if let Some(better) = items.iter().take(most).find_map(better_guard) {
            sweep.job.recorder.record().warn(format!(
                "{guard} does not guard some selected keys that it may be meant for, and {better} would"
            ));
        }
    }
}
