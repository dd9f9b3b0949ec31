//! The commands that start, follow and stop a job.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tempfile::NamedTempFile;

use super::arguments::{AttachFlags, Json, Typed};
use super::backend::{Backend, load, own_manager};
use super::failure::{Failure, Outcome};
use super::follow::{Interruption, despite_stalled_output, follow};
use super::hints::Hints;
use super::summary::summary;
use crate::admin::{Client, Verb};
use crate::config::{Config, Flags, PASSWORD_VARIABLE, UpstreamFlags};
use crate::jobs::{JobError, JobId, Manager, Report, Runner, Spec, State, Stop, Store};
use crate::upstream::Access;

pub(super) struct JobContext {
    flags: Flags,
    config: Config,
    typed: Typed,
    format: Json,
    detach: bool,
    hints: Hints,
}

impl JobContext {
    pub(super) fn new(flags: Flags, attach: AttachFlags, typed: Typed) -> Outcome<Self> {
        let flags = Flags { upstream: attach.upstream, ..flags };
        let config = load(&flags)?;
        let hints = Hints::new(&flags.place);
        Ok(Self { flags, config, typed, format: attach.format, detach: attach.detach, hints })
    }

    pub(super) fn observer(flags: &Flags, format: Json) -> Outcome<Self> {
        let attach = AttachFlags { detach: false, format, upstream: UpstreamFlags::default() };
        Self::new(flags.clone(), attach, Typed::default())
    }

    /// The sidecar, unless `--upstream` was typed, or a variable or the file names another server.
    fn sidecar(&self) -> Outcome<Option<Client>> {
        let is_meant = |client: &Client| {
            let theirs = &client.presence.upstream;
            !self.typed.upstream
                && self
                    .config
                    .upstream
                    .as_ref()
                    .is_none_or(|ours| ours.is_same_place(theirs) && ours.db == theirs.db)
        };
        let client = Client::find(&self.config.state_dir)?.filter(is_meant);
        if client.is_some() && self.typed.target {
            return Err(Failure::Usage(
                "the sidecar has one target for all jobs: change it with `slacktide target`".into(),
            ));
        }
        Ok(client)
    }

    pub(super) fn submit(self, mut spec: Spec) -> Outcome {
        spec.complete_and_check().map_err(JobError::from)?;
        let client = self.sidecar()?;
        let spool = self.settle_paths(&mut spec)?;
        // Both `protect` lists hold, if the command was given a file of its own.
        spec.protect = self.config.rules.protect.clone();
        if let Some(client) = client {
            let interruption = Interruption::by(&[SIGINT, SIGTERM])?;
            let report = client.submit(&spec)?;
            drop(spool);
            return self.attend(&self.through(client), report, &interruption);
        }
        let absent = || {
            let folder = self.config.state_dir.display();
            anyhow!(
                "no sidecar is running on {folder}: start one with `slacktide serve`, or give --upstream HOST:PORT"
            )
        };
        let manager = own_manager(
            &self.config,
            self.config.access().ok_or_else(absent)?,
            crate::control::Target::Auto,
        )?;
        if self.detach {
            let id = manager.prepare(spec)?.id;
            return self.resume_in_background(id, manager.deployment().dialer().access());
        }
        self.run_here(manager, move |manager| {
            let report = manager.submit(spec, None)?;
            drop(spool);
            Ok(report)
        })
    }

    pub(super) fn resume(&self, id: JobId) -> Outcome {
        let record = Store::new(&self.config.state_dir).record(id)?;
        if record.runner == Runner::Sidecar
            && let Some(client) = self.sidecar()?
        {
            let interruption = Interruption::by(&[SIGINT, SIGTERM])?;
            let report = client.control(id, Verb::Resume)?;
            return self.attend(&self.through(client), report, &interruption);
        }
        let mut access = record.access;
        access.address = self.config.upstream.clone().unwrap_or(access.address);
        let access = self.config.login.complete(access);
        if self.detach {
            return self.resume_in_background(id, &access);
        }
        let manager = own_manager(&self.config, access, record.target)?;
        self.run_here(manager, move |manager| Ok(manager.resume(id)?))
    }

    pub(super) fn watch(&self, id: JobId) -> Outcome {
        self.attend_to_end(&Backend::observer(&self.config)?, id, &Interruption::default())
    }

    pub(super) fn stop(&self, id: JobId, stop: Stop) -> Outcome<()> {
        let report = Backend::observer(&self.config)?.stop(id, stop)?;
        self.format.print(&report, |report| summary(report, &self.hints));
        Ok(())
    }

    fn through(&self, client: Client) -> Backend {
        Backend::Sidecar(Box::new(client), Store::new(&self.config.state_dir))
    }

    fn run_here(
        &self,
        manager: Arc<Manager>,
        start: impl FnOnce(&Arc<Manager>) -> Outcome<Report> + Send + 'static,
    ) -> Outcome {
        // Under nohup a hangup is ignored, and stdout is no terminal.
        let hangup = std::io::IsTerminal::is_terminal(&std::io::stdout()).then_some(SIGHUP);
        let interruption =
            Interruption::by(&[SIGINT, SIGTERM].into_iter().chain(hangup).collect::<Vec<_>>())?;
        let starter = manager.clone();
        let id = interruption.await_start(move || start(&starter))?.id;
        self.attend_to_end(&Backend::Own(manager), id, &interruption)
    }

    fn resume_in_background(&self, id: JobId, access: &Access) -> Outcome {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["resume", &id.to_string(), "--upstream", &access.address.to_string()]);
        command.arg("--state-dir").arg(&self.config.state_dir);
        command.envs(self.flags.place.config.iter().map(|file| ("SLACKTIDE_CONFIG", file)));
        command.envs(self.config.target.map(|target| ("SLACKTIDE_TARGET", target.to_string())));
        command.envs(
            access.address.password.iter().map(|password| (PASSWORD_VARIABLE, password.reveal())),
        );
        let mut child = command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let store = Store::new(&self.config.state_dir);
        loop {
            let has_exited = child.try_wait()?.is_some();
            match store.report(id)? {
                report if report.state == State::Running => return Ok(self.leave_running(&report)),
                report if has_exited => return Ok(self.conclude(&report)),
                _ => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    fn attend(&self, backend: &Backend, report: Report, interruption: &Interruption) -> Outcome {
        if self.detach {
            Ok(self.leave_running(&report))
        } else {
            self.attend_to_end(backend, report.id, interruption)
        }
    }

    fn leave_running(&self, report: &Report) -> ExitCode {
        super::output::aside(format!("To follow it: {}", self.hints.about_job("watch", report.id)));
        self.format.print(report, |report| report.id.to_string());
        ExitCode::SUCCESS
    }

    fn attend_to_end(&self, backend: &Backend, id: JobId, interruption: &Interruption) -> Outcome {
        let attend = || Ok(self.conclude(&follow(backend, id, interruption)?));
        despite_stalled_output(backend, id, interruption, attend)
    }

    fn conclude(&self, report: &Report) -> ExitCode {
        self.format.print(report, |report| summary(report, &self.hints));
        if let Some(error) = &report.error {
            super::output::aside(format!("error: {error}"));
        } else if report.state.can_resume() {
            super::output::aside(format!(
                "To go on: {}",
                self.hints.about_job("resume", report.id)
            ));
        }
        if report.state == State::Done { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }

    /// Makes paths mean the same to the sidecar. A list from a pipe is kept in the returned file.
    fn settle_paths(&self, spec: &mut Spec) -> Outcome<Option<NamedTempFile>> {
        for path in spec.paths() {
            *path = std::path::absolute(&path)?;
        }
        let Some(list) = &mut spec.select.keys_from else { return Ok(None) };
        let unreadable = |list: &Path| format!("cannot read the key list {}", list.display());
        let mut input: Box<dyn std::io::Read> = if list == Path::new("-") {
            Box::new(std::io::stdin())
        } else if list.is_file() && !list.starts_with("/dev") {
            *list = list.canonicalize()?;
            return Ok(None);
        } else {
            Box::new(std::fs::File::open(&list).with_context(|| unreadable(list))?)
        };
        crate::disk::files::create_private_dirs(&self.config.state_dir)?;
        let mut spool = NamedTempFile::with_prefix_in("piped-keys-", &self.config.state_dir)?;
        std::io::copy(&mut input, &mut spool).with_context(|| unreadable(list))?;
        *list = spool.path().into();
        Ok(Some(spool))
    }
}
