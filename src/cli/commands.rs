//! Runs the command that was asked for.

use std::process::ExitCode;

use anyhow::Context;

use super::arguments::{Arguments, Command, OneJob, Typed};
use super::backend::{Backend, load, sidecar};
use super::failure::{Failure, Outcome};
use super::job_commands::JobContext;
use super::{demo, help, output, status};
use crate::config::{Flags, PlaceFlags};
use crate::jobs::Stop;
use crate::sidecar::{self, Start};
use crate::upstream::{Dialer, server_config};

pub(super) fn run(Arguments { command, place }: Arguments, typed: Typed) -> Outcome {
    let flags = Flags { place, ..Flags::default() };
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
        Command::Job(job) => {
            let (spec, attach) = job.into_spec();
            return JobContext::new(flags, attach, typed)?.submit(spec);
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
