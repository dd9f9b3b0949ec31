//! Runs the command that was asked for.

use std::process::ExitCode;

use anyhow::Context;

use super::arguments::{Arguments, ChangeFlags, Command, JobFlags, OneJob, Typed};
use super::backend::{Backend, load, sidecar};
use super::failure::{Failure, Outcome};
use super::job_commands::JobContext;
use super::{demo, help, output, status};
use crate::config::{Flags, PlaceFlags};
use crate::jobs::{Spec, Stop, Task};
use crate::sidecar::{self, Start};
use crate::upstream::{Dialer, server_config};

pub(super) fn run(Arguments { command, place }: Arguments, typed: Typed) -> Outcome {
    let flags = Flags { place, ..Flags::default() };
    let change = |task, change: ChangeFlags, job: JobFlags| {
        (
            Spec {
                execute: change.execute,
                log: change.log,
                ..Spec::new(task, job.quoted.add_to(job.select), job.limits)
            },
            job.attach,
        )
    };
    let stop = |job: OneJob, stop| JobContext::observer(&flags, job.format)?.stop(job.id, stop);
    match command {
        Command::Serve { takeover, upstream, serve } => {
            let flags = Flags { upstream, serve, ..flags };
            let config = load(&flags)?;
            let access = config
                .access()
                .ok_or(Failure::Usage("say which server: --upstream HOST:PORT".into()))?;
            sidecar::serve(
                flags,
                config,
                access,
                if takeover { Start::Takeover } else { Start::Fresh },
            )?;
        }
        Command::Purge { backup, backup_max_size, change: how, job } => {
            let (spec, attach) = change(Task::Purge, how, job);
            return JobContext::new(flags, attach, typed)?.submit(Spec {
                backup,
                backup_max_size,
                ..spec
            });
        }
        Command::Restore { restore, change: how, job } => {
            let (spec, attach) = change(Task::Restore, how, job);
            return JobContext::new(flags, attach, typed)?
                .submit(Spec { restore: Some(restore), ..spec });
        }
        Command::Expire { change: how, expiry, job } => {
            let (spec, attach) = change(Task::Expire, how, job);
            return JobContext::new(flags, attach, typed)?
                .submit(Spec { expire: Some(expiry), ..spec });
        }
        Command::Sample { options, job } => {
            let spec = Spec {
                sample: Some(options),
                ..Spec::new(Task::Sample, job.quoted.add_to(job.select), job.limits)
            };
            return JobContext::new(flags, job.attach, typed)?.submit(spec);
        }
        Command::Apply { id, log, attach } => {
            return JobContext::new(flags, attach, typed)?.apply(id, log);
        }
        Command::Resume { id, attach } => return JobContext::new(flags, attach, typed)?.resume(id),
        Command::Watch(job) => return JobContext::observer(&flags, job.format)?.watch(job.id),
        Command::Pause(job) => stop(job, Stop::Pause)?,
        Command::Cancel(job) => stop(job, Stop::Cancel)?,
        Command::Jobs(format) => {
            format.print(&Backend::observer(&load(&flags)?)?.reports()?, |jobs| status::jobs(jobs))
        }
        Command::Status(format) => {
            format.print(&sidecar(&load(&flags)?)?.status()?, status::overview)
        }
        Command::Clients(format) => {
            format.print(&sidecar(&load(&flags)?)?.clients()?, |clients| status::clients(clients))
        }
        Command::Target { target } => {
            output::result(format!(
                "target {}",
                sidecar(&load(&flags)?)?.set_target(target)?.target
            ));
        }
        Command::Check { file } => {
            let file = file
                .or(flags.place.config)
                .ok_or(Failure::Usage("say which file to check".into()))?;
            let config = load(&Flags {
                place: PlaceFlags { config: Some(file.clone()), ..flags.place },
                ..Flags::default()
            })?;
            config.access().map(Dialer::new).transpose()?;
            server_config(&config.serve.tls)?;
            for (name, policy) in &config.policies {
                policy.check_files().with_context(|| format!("policy {name}"))?;
            }
            output::result(format!("{} is valid", file.display()));
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut help::command(), "slacktide", &mut script);
            output::result(String::from_utf8_lossy(&script));
        }
        Command::Demo { keys } => demo::run(keys)?,
    }
    Ok(ExitCode::SUCCESS)
}
