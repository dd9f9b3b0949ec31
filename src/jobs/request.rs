//! The one check of a new request, from flags, the API, a policy or `check`. A stored job is not
//! held to it again, so a rule that is added here strands none.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use rustix::fs::Access;

use super::error::InvalidRequest;
use super::plan::Plan;
use super::spec::{CALLER, Spec, Task};
use crate::disk::files::own_descriptor;

impl Spec {
    /// Only a sample and a restore may leave out which keys they are about.
    pub fn complete_and_check(&mut self) -> Result<(), InvalidRequest> {
        let takes_all = matches!(self.task, Task::Sample | Task::Restore);
        self.select.all |= takes_all && !self.select.names_keys();
        Plan::new(self)?;
        self.check_guards()?;
        self.check_companions()
    }

    fn check_guards(&self) -> Result<(), InvalidRequest> {
        for (name, globs) in [("--exclude", &self.select.exclude), ("protect", &self.protect)] {
            for glob in globs {
                glob.check_as_guard().map_err(|why| InvalidRequest(format!("{name} {why}")))?;
            }
        }
        Ok(())
    }

    /// An option that would be dropped makes its writer believe in something that is not there.
    fn check_companions(&self) -> Result<(), InvalidRequest> {
        let sample = self.sample.clone().unwrap_or_default();
        let slips = [
            (
                self.limits.watch_for.is_some() && !self.limits.if_unused,
                "--watch-for goes with --if-unused: without it, no client is watched",
            ),
            (
                self.backup_max_size.is_some() && self.backup.is_none(),
                "--backup-max-size goes with --backup: without it, no backup is made",
            ),
            (
                sample.size_max.is_some() && sample.size_step.is_none(),
                "--size-max goes with --size-step",
            ),
            (
                sample.full && sample.samples.is_some(),
                "--full looks at every key, so it takes no --samples",
            ),
        ];
        match slips.into_iter().find(|(is_wrong, _)| *is_wrong) {
            Some((_, why)) => Err(InvalidRequest(why.into())),
            None => Ok(()),
        }
    }

    /// Whether the paths mean the same to every process. A log may also be for the caller.
    pub fn check_paths(&self) -> Result<(), InvalidRequest> {
        let log = self.log.iter().filter(|log| *log != Path::new(CALLER));
        let restored = self.restore.iter().map(|restore| &restore.file);
        for path in log.chain(&self.backup).chain(&self.select.keys_from).chain(restored) {
            if path.is_relative() {
                return Err(InvalidRequest("paths must be absolute".into()));
            }
            if own_descriptor(path).is_some() {
                return Err(InvalidRequest(format!(
                    "{} would be a stream of the process that runs the job: name a file",
                    path.display()
                )));
            }
        }
        Ok(())
    }

    /// Whether the files that a real run would make can be made. This makes none.
    pub fn check_files(&self) -> anyhow::Result<()> {
        if let Some(backup) = &self.backup {
            let check = || {
                ensure!(self.log != self.backup, "the log and the backup must be two files");
                let names_a_folder = backup.as_os_str().as_encoded_bytes().ends_with(b"/");
                ensure!(!names_a_folder, "it must be a file, and not a folder");
                check_folder_of(backup)?;
                match backup.symlink_metadata() {
                    Ok(_) => bail!("it exists, and is never overwritten; choose another name"),
                    Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                    Err(error) => Err(error.into()),
                }
            };
            check().with_context(|| format!("cannot make the backup {}", backup.display()))?;
        }
        if let Some(log) = self.log.as_ref().filter(|log| log.is_absolute() && !log.exists()) {
            check_folder_of(log)
                .with_context(|| format!("cannot use the log {}", log.display()))?;
        }
        Ok(())
    }
}

fn check_folder_of(file: &Path) -> anyhow::Result<()> {
    let folder = file.parent().unwrap_or(file);
    if !folder.is_dir() {
        bail!("there is no folder {}", folder.display());
    }
    rustix::fs::access(folder, Access::WRITE_OK | Access::EXEC_OK)
        .with_context(|| format!("cannot write in {}", folder.display()))
}
