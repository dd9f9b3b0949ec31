//! The commands that start, follow and stop a job.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::arguments::{AttachFlags, Json, Typed};
use super::backend::{Backend, load, own_manager};
use super::failure::{Failure, Outcome};
use super::follow::{Interruption, despite_stalled_output, follow};
use super::hints::Hints;
use super::log_stream::{LogStream, Sink};
use super::summary::summary;
use super::{output, paths};
use crate::admin::{CallError, Client, Verb};
use crate::config::{Config, Flags, PASSWORD_COMMAND_VARIABLE, PASSWORD_VARIABLE, UpstreamFlags};
use crate::control::Target;
use crate::jobs::{
    JobError, JobId, Manager, Record, Report, Request, Runner, Spec, State, Stop, Store,
};
use crate::upstream::{Access, Address, TlsFiles, TlsOptions};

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
        self.without_own_target(Client::find(&self.config.state_dir)?.filter(is_meant))
    }

    fn without_own_target(&self, client: Option<Client>) -> Outcome<Option<Client>> {
        if client.is_some() && self.typed.target {
            return Err(Failure::Usage(
                "the sidecar has one target for all jobs: change it with `slacktide target`".into(),
            ));
        }
        Ok(client)
    }

    pub(super) fn submit(&self, mut spec: Spec) -> Outcome {
        spec.complete_and_check().map_err(JobError::from)?;
        let client = self.sidecar()?;
        let sink = self.attached(paths::settle_log(&mut spec.log)?)?;
        paths::settle_backup(&mut spec)?;
        let _piped_list = paths::settle_list(&mut spec, &self.config.state_dir)?;
        // Both `protect` lists hold, if the command was given a file of its own.
        spec.protect = self.config.rules.protect.clone();
        if let Some(client) = client {
            return self.run_in_sidecar(client, sink, |client| client.submit(&spec));
        }
        let absent = || {
            let folder = self.config.state_dir.display();
            anyhow!(
                "no sidecar is running on {folder}: start one with `slacktide serve`, or give --upstream HOST:PORT"
            )
        };
        let access = self.config.access().ok_or_else(absent)?;
        self.start_here(Request::New(spec.into(), None), access, Target::Auto, sink)
    }

    pub(super) fn apply(&self, dry_run: JobId, mut log: Option<PathBuf>) -> Outcome {
        let record = self.store().record(dry_run)?;
        let sink = match log {
            Some(_) => paths::settle_log(&mut log)?,
            None => self.sink_of(&record),
        };
        let sink = self.attached(sink)?;
        if let Some(client) = self.sidecar_of(&record)? {
            return self.run_in_sidecar(client, sink, |client| client.apply(dry_run, log));
        }
        let access = self.access_of(&record);
        self.start_here(Request::Apply { dry_run, log }, access, record.target, sink)
    }

    pub(super) fn resume(&self, id: JobId) -> Outcome {
        let record = self.store().record(id)?;
        let sink = self.sink_of(&record);
        if let Some(client) = self.sidecar_of(&record)? {
            return self.run_in_sidecar(client, sink, |client| client.control(id, Verb::Resume));
        }
        let sink = self.attached(sink)?;
        let access = self.access_of(&record);
        if self.detach {
            return self.resume_in_background(id, &access);
        }
        let manager = own_manager(&self.config, access, record.target)?;
        self.run_here(manager, sink, move |manager| Ok(manager.resume(id)?))
    }

    pub(super) fn watch(&self, id: JobId) -> Outcome {
        self.attend_to_end(&Backend::observer(&self.config)?, id, &Interruption::default(), None)
    }

    pub(super) fn stop(&self, id: JobId, stop: Stop) -> Outcome<()> {
        let report = Backend::observer(&self.config)?.stop(id, stop)?;
        self.format.print(&report, |report| summary(report, &self.hints));
        self.point_to_kept_log(id);
        Ok(())
    }

    fn store(&self) -> Store {
        Store::new(&self.config.state_dir)
    }

    /// The sidecar, if the stored job was its own and it is running.
    fn sidecar_of(&self, record: &Record) -> Outcome<Option<Client>> {
        if record.runner != Runner::Sidecar || self.typed.upstream {
            return Ok(None);
        }
        self.without_own_target(Client::find(&self.config.state_dir)?)
    }

    /// The stored job's server, whichever one a variable or the config names now. Only a typed
    /// `--upstream` can name another, and that is then refused.
    fn access_of(&self, record: &Record) -> Access {
        let mut access = record.access.clone();
        match &self.config.upstream {
            Some(typed) if self.typed.upstream => access.address = typed.clone(),
            Some(ours) if ours.is_same_place(&access.address) => {
                let user = ours.user.clone().or(access.address.user);
                access.address = Address { db: access.address.db, user, ..ours.clone() };
            }
            Some(_) if !self.typed.login => return self.config.login.fill_gaps(access),
            _ => {}
        }
        self.config.login.complete(access)
    }

    fn sink_of(&self, record: &Record) -> Option<Sink> {
        let is_for_caller = record.spec.log == Some(self.store().callers_log(record.report.id));
        is_for_caller.then_some(Sink::Stdout)
    }

    fn attached(&self, sink: Option<Sink>) -> Outcome<Option<Sink>> {
        if sink.is_some() && self.detach {
            let why = "with --detach, no command stays to pass the log on: give --log a file";
            return Err(Failure::Usage(why.into()));
        }
        Ok(sink)
    }

    fn run_in_sidecar(
        &self,
        client: Client,
        sink: Option<Sink>,
        start: impl FnOnce(&Client) -> Result<Report, CallError>,
    ) -> Outcome {
        let interruption = Interruption::by(&[SIGINT, SIGTERM])?;
        let report = start(&client)?;
        if self.detach {
            return Ok(self.leave_running(&report));
        }
        let backend = Backend::Sidecar(Box::new(client), self.store());
        self.attend_to_end(&backend, report.id, &interruption, sink)
    }

    fn start_here(
        &self,
        request: Request,
        access: Access,
        usual_target: Target,
        sink: Option<Sink>,
    ) -> Outcome {
        let manager = own_manager(&self.config, access, usual_target)?;
        if self.detach {
            let id = manager.prepare(request)?.id;
            return self.resume_in_background(id, manager.deployment().dialer().access());
        }
        self.run_here(manager, sink, move |manager| Ok(manager.submit(request)?))
    }

    fn run_here(
        &self,
        manager: Arc<Manager>,
        sink: Option<Sink>,
        start: impl FnOnce(&Arc<Manager>) -> Outcome<Report> + Send + 'static,
    ) -> Outcome {
        // Under nohup a hangup is ignored, and stdout is no terminal.
        let hangup = std::io::IsTerminal::is_terminal(&std::io::stdout()).then_some(SIGHUP);
        let interruption =
            Interruption::by(&[SIGINT, SIGTERM].into_iter().chain(hangup).collect::<Vec<_>>())?;
        let starter = manager.clone();
        let id = interruption.await_start(move || start(&starter))?.id;
        self.attend_to_end(&Backend::Own(manager), id, &interruption, sink)
    }

    fn resume_in_background(&self, id: JobId, access: &Access) -> Outcome {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["resume", &id.to_string(), "--upstream", &access.address.to_string()]);
        let TlsOptions { files: TlsFiles { ca, cert, key }, server_name, pins, is_insecure } =
            &access.tls;
        let has_password = access.address.password.is_some();
        let password_command = access.password_command.as_ref().filter(|_| !has_password);
        let password_file = &access.password_file.clone().filter(|_| !has_password);
        // As flags, so that no variable or config puts another server's options in their place.
        let files = [
            ("--password-file", password_file),
            ("--sentinel-password-file", &access.sentinel_password_file),
            ("--tls-ca", ca),
            ("--tls-cert", cert),
            ("--tls-key", key),
        ];
        for (flag, file) in files {
            if let Some(file) = file {
                command.arg(flag).arg(file);
            }
        }
        command.args(server_name.iter().map(|name| format!("--tls-server-name={name}")));
        command.args(pins.iter().map(|pin| format!("--tls-pin={pin}")));
        command.args(is_insecure.then_some("--tls-insecure"));
        command.env_remove(PASSWORD_COMMAND_VARIABLE);
        command.envs(password_command.map(|line| (PASSWORD_COMMAND_VARIABLE, line.reveal())));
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
        let store = self.store();
        loop {
            let has_exited = child.try_wait()?.is_some();
            match store.report(id)? {
                report if report.state == State::Running => return Ok(self.leave_running(&report)),
                report if has_exited => return Ok(self.conclude(&report, None)),
                _ => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    fn leave_running(&self, report: &Report) -> ExitCode {
        output::aside(format!("To follow it: {}", self.hints.about_job("watch", report.id)));
        self.format.print(report, |report| report.id.to_string());
        ExitCode::SUCCESS
    }

    fn attend_to_end(
        &self,
        backend: &Backend,
        id: JobId,
        interruption: &Interruption,
        sink: Option<Sink>,
    ) -> Outcome {
        let attend = || {
            let mut log = sink.map(|sink| LogStream::new(self.store().callers_log(id), sink));
            let mut copy_log = || {
                if let Some(log) = &mut log {
                    log.copy();
                }
            };
            let report = follow(backend, id, interruption, &mut copy_log)?;
            copy_log();
            Ok(self.conclude(&report, log))
        };
        despite_stalled_output(backend, id, interruption, attend)
    }

    fn conclude(&self, report: &Report, log: Option<LogStream>) -> ExitCode {
        if log.as_ref().is_some_and(LogStream::takes_stdout) && !self.format.json {
            output::aside(summary(report, &self.hints));
        } else {
            self.format.print(report, |report| summary(report, &self.hints));
        }
        if let Some(error) = &report.error {
            output::aside(format!("error: {error}"));
        } else if report.state.can_resume() {
            output::aside(format!("To go on: {}", self.hints.about_job("resume", report.id)));
        }
        if let Some(log) = log.as_ref().filter(|_| report.state.has_ended()) {
            log.remove_if_copied();
        }
        let is_log_lost = log.as_ref().is_some_and(LogStream::has_failed);
        if log.is_none() || is_log_lost {
            self.point_to_kept_log(report.id);
        }
        if report.state == State::Done && !is_log_lost {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        }
    }

    fn point_to_kept_log(&self, id: JobId) {
        let log = self.store().callers_log(id);
        if log.exists() {
            output::aside(format!(
                "Not all of the log may have reached its reader. It is kept in {}.",
                log.display()
            ));
        }
    }
}
