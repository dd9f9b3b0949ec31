//! A purge with a backup, and its restore.

use std::time::Duration;

use anyhow::Result;

use crate::peers::python_trial;
use crate::purge::PURGE;
use crate::rig::{MILLION, Rig, memory};
use crate::trial::{Trial, best_holding, heading, median, print_ratio};

pub fn run() -> Result<()> {
    let rig = Rig::start(MILLION)?;
    heading();
    rig.populate("dead", MILLION)?;
    let (mut shares, mut restores, mut peers) = (Vec::new(), Vec::new(), Vec::new());
    for count in [100, 1000] {
        let file = rig.state_dir.path().join(format!("backup-{count}"));
        let backed_up = Trial::slacktide(
            &rig,
            "purge --backup",
            &format!("{PURGE} --backup {}", file.display()),
        )?;
        restores.push(
            Trial::slacktide(&rig, "restore", &format!("restore {} --execute", file.display()))?
                .rate(),
        );
        shares.push(backed_up.rate() / Trial::slacktide(&rig, "purge", PURGE)?.rate());
        peers.push(python_trial(&rig, "pipeline_restore", count, Duration::from_secs(5))?);
        rig.populate("dead", MILLION)?;
        println!("the file has {} bytes", file.metadata()?.len());
    }
    println!(
        "\nwith a backup: {shares:.2?} of the plain rate; peak memory {:.1} MB",
        memory(rig.sidecar.presence.pid, "VmHWM")?
    );
    print_ratio(median(restores), best_holding(&peers));
    Ok(())
}
