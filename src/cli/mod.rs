//! The command line. Results go to stdout; progress and errors go to stderr.

mod arguments;
mod backend;
mod commands;
mod demo;
mod failure;
mod follow;
mod help;
mod hints;
mod job_commands;
mod log_stream;
mod output;
mod paths;
mod progress;
mod redact;
#[cfg(test)]
mod round_trip;
mod sample;
mod status;
mod summary;

use std::process::ExitCode;

use clap::FromArgMatches;
use clap::error::ErrorKind;
use clap::parser::ValueSource;

use arguments::{Arguments, Typed};
use failure::{Failure, Outcome};

pub fn main() -> ExitCode {
    parse_and_run().unwrap_or_else(Failure::report)
}

fn parse_and_run() -> Outcome {
    // A write past the file-size limit then fails, where it would have killed the process.
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default())?;
    let matches = help::command().try_get_matches().map_err(wrong_usage)?;
    let arguments = Arguments::from_arg_matches(&matches).map_err(wrong_usage)?;
    let was_typed = |flag: &str| {
        matches.subcommand().is_some_and(|(_, given)| {
            given.ids().any(|id| id == flag)
                && given.value_source(flag) == Some(ValueSource::CommandLine)
        })
    };
    let login = [
        "user",
        "password_file",
        "password_command",
        "sentinel_password_file",
        "tls_ca",
        "tls_cert",
        "tls_key",
        "tls_server_name",
        "tls_pin",
        "tls_insecure",
    ];
    let typed = Typed {
        upstream: was_typed("upstream"),
        target: was_typed("target"),
        login: login.into_iter().any(was_typed),
    };
    commands::run(arguments, typed)
}

/// To clap, a wish for help or for the version is an error too.
fn wrong_usage(error: clap::Error) -> Failure {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    Failure::Usage(redact::usage_message(error))
}
