//! The command line. Results go to stdout; progress and errors go to stderr.

mod arguments;
mod backend;
mod commands;
mod demo;
mod failure;
mod follow;
mod hints;
mod job_commands;
mod log_stream;
mod output;
mod paths;
mod progress;
mod sample;
mod status;
mod summary;

use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches};

use arguments::{Arguments, Typed};
use failure::Failure;

pub fn main() -> ExitCode {
    let matches = Arguments::command().get_matches();
    let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let was_typed = |flag: &str| {
        matches.subcommand().is_some_and(|(_, given)| {
            given.ids().any(|id| id == flag)
                && given.value_source(flag) == Some(ValueSource::CommandLine)
        })
    };
    let typed = Typed {
        upstream: was_typed("upstream"),
        target: was_typed("target"),
        login: ["user", "password_file", "tls_ca", "tls_cert", "tls_key"]
            .into_iter()
            .any(was_typed),
    };
    commands::run(arguments, typed).unwrap_or_else(Failure::report)
}
