//! The commands and their flags.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use crate::config::{PlaceFlags, ServeFlags, UpstreamFlags};
use crate::control::Target;
use crate::jobs::{Expiry, JobId, Limits, Restore, Spec, Task};
use crate::keys::{QuotedFlags, Selection};
use crate::sample::SampleOptions;
use crate::units::Size;

/// Deletes, expires and samples Redis and Valkey keys in the server's spare time, keeping clients
/// under a latency target.
#[derive(Debug, Parser)]
#[command(name = "slacktide", version, max_term_width = 100)]
#[command(after_help = "Exit status: 0 all done, 1 failed or incomplete, 2 wrong usage.")]
pub(super) struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub place: PlaceFlags,
}

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Run the sidecar: a proxy that measures its clients and runs jobs
    Serve {
        /// Replace the sidecar that has this state directory, with no connection refused
        #[arg(long)]
        takeover: bool,
        #[command(flatten)]
        upstream: UpstreamFlags,
        #[command(flatten)]
        serve: ServeFlags,
    },
    #[command(flatten)]
    Job(Box<JobCommand>),
    /// Do what a dry run has shown: the same server, db, selection, protection and files
    Apply {
        /// The dry run's id
        id: JobId,
        /// List every key that is changed in this new file; - is stdout [default: beside the dry run's log, if it had one]
        #[arg(long, value_name = "FILE")]
        log: Option<PathBuf>,
        #[command(flatten)]
        attach: AttachFlags,
    },
    /// Show latency, the target and what is running
    Status(Json),
    /// List jobs
    Jobs(Json),
    /// Follow a job until it ends. Ctrl-C leaves it running
    Watch(OneJob),
    /// Stop a job so that it can be resumed
    Pause(OneJob),
    /// Go on with a job, and follow it
    Resume {
        /// The job's id, as `jobs` lists it
        id: JobId,
        #[command(flatten)]
        attach: AttachFlags,
    },
    /// Stop a job for good
    Cancel(OneJob),
    /// Change the running sidecar's target, until it restarts or reloads
    Target {
        /// Such as 2ms, or auto for the baseline plus 1ms
        #[arg(id = "TIME")]
        target: Target,
    },
    /// List the proxy's clients, each with the address that the server sees
    Clients(Json),
    /// Check a config file without starting
    Check {
        /// The file to check [default: the one that --config names]
        file: Option<PathBuf>,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Purge a million keys from a throwaway server under traffic, beside the usual script
    Demo {
        /// How many keys to purge
        #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(1..))]
        keys: u64,
    },
}

#[derive(Debug, Subcommand)]
pub(super) enum JobCommand {
    /// Delete keys. A dry run without --execute
    Purge {
        /// Copy every key into this new file before it is deleted, for `restore`
        #[arg(long, value_name = "FILE")]
        backup: Option<PathBuf>,
        /// Keys that take more memory are left in place, since copying them would stall the server [default: 1MB]
        #[arg(long, value_name = "SIZE")]
        backup_max_size: Option<Size>,
        #[command(flatten)]
        change: ChangeFlags,
        #[command(flatten)]
        job: JobFlags,
    },
    /// Give a TTL to keys that have none. A dry run without --execute
    Expire {
        #[command(flatten)]
        change: ChangeFlags,
        #[command(flatten)]
        expiry: Expiry,
        #[command(flatten)]
        job: JobFlags,
    },
    /// Estimate what is in the keyspace, by prefix, size, type, TTL and idle time
    Sample {
        #[command(flatten)]
        options: SampleOptions,
        #[command(flatten)]
        job: JobFlags,
    },
    /// Bring keys back from a purge's backup. A dry run without --execute
    Restore {
        #[command(flatten)]
        restore: Restore,
        #[command(flatten)]
        change: ChangeFlags,
        #[command(flatten)]
        job: JobFlags,
    },
}

impl JobCommand {
    pub(super) fn into_spec(self) -> (Spec, AttachFlags) {
        match self {
            Self::Purge { backup, backup_max_size, change, job } => {
                let (spec, attach) = job.into_spec(Task::Purge, change);
                (Spec { backup, backup_max_size, ..spec }, attach)
            }
            Self::Expire { change, expiry, job } => {
                let (spec, attach) = job.into_spec(Task::Expire, change);
                (Spec { expire: Some(expiry), ..spec }, attach)
            }
            Self::Sample { options, job } => {
                let (spec, attach) = job.into_spec(Task::Sample, ChangeFlags::default());
                (Spec { sample: Some(options), ..spec }, attach)
            }
            Self::Restore { restore, change, job } => {
                let (spec, attach) = job.into_spec(Task::Restore, change);
                (Spec { restore: Some(restore), ..spec }, attach)
            }
        }
    }
}

#[derive(Debug, Default, Args)]
pub(super) struct ChangeFlags {
    /// Make the changes
    #[arg(long)]
    pub execute: bool,
    /// List every key that is changed, or in a dry run matched, in this new file; - is stdout
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub(super) struct JobFlags {
    #[command(flatten)]
    pub select: Selection,
    #[command(flatten)]
    pub quoted: QuotedFlags,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub attach: AttachFlags,
}

impl JobFlags {
    fn into_spec(
        self,
        task: Task,
        ChangeFlags { execute, log }: ChangeFlags,
    ) -> (Spec, AttachFlags) {
        let spec = Spec::new(task, self.quoted.add_to(self.select), self.limits);
        (Spec { execute, log, ..spec }, self.attach)
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Output")]
pub(super) struct AttachFlags {
    /// Print the job's id and leave it running
    #[arg(long)]
    pub detach: bool,
    #[command(flatten)]
    pub format: Json,
    #[command(flatten)]
    pub upstream: UpstreamFlags,
}

#[derive(Debug, Args)]
pub(super) struct OneJob {
    /// The job's id, as `jobs` lists it
    pub id: JobId,
    #[command(flatten)]
    pub format: Json,
}

#[derive(Debug, Clone, Copy, Args)]
pub(super) struct Json {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// Which flags were on the command line, and did not come from a variable.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Typed {
    pub upstream: bool,
    pub target: bool,
    pub login: bool,
}
