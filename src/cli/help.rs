//! The parser, with each command's help cut down to the flags that apply to it.

use clap::{Arg, Command, CommandFactory};

use super::arguments::Arguments;

/// Jobs share their flags, and the request's own check says why one does not apply.
const UNSUITED: [(&str, &[&str]); 2] = [
    ("sample", &["limit", "if_unused", "watch_for", "accept_unseen"]),
    (
        "restore",
        &[
            "idle_over",
            "trust_idle",
            "larger_than",
            "scan_on",
            "if_unused",
            "watch_for",
            "accept_unseen",
        ],
    ),
];
const WITHOUT_FILES: [&str; 2] = ["completions", "demo"];

pub(super) fn command() -> Command {
    let mut command = Arguments::command();
    for (name, flags) in UNSUITED {
        for flag in flags {
            command = command.mut_subcommand(name, |job| job.mut_arg(flag, |arg| arg.hide(true)));
        }
    }
    // A command's own flag takes the place of the global one.
    let globals: Vec<Arg> = command.get_arguments().map(|arg| arg.clone().hide(true)).collect();
    for name in WITHOUT_FILES {
        command = command.mut_subcommand(name, |plain| plain.args(&globals));
    }
    let state_dir = globals.iter().filter(|arg| arg.get_id() == "state_dir");
    command.mut_subcommand("check", |check| check.args(state_dir))
}
