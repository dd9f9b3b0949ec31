//! Keeps a password that was typed in the wrong place out of the error about it.

use clap::error::{ContextKind, ContextValue, ErrorKind};

const HIDDEN: &str = "***";
const STRAY: &str = "an argument belongs to no flag. It is not repeated here, in case it is a \
                     password. Put a pattern in quotes, give the server with --upstream, and a \
                     password with SLACKTIDE_PASSWORD or --password-file";

/// clap's message, less any word that it could not place.
pub(super) fn usage_message(mut error: clap::Error) -> String {
    let is_flag_name = |word: &str| {
        word.starts_with('-') && word.chars().all(|it| it == '-' || it.is_ascii_alphabetic())
    };
    match (error.kind(), error.get(ContextKind::InvalidArg)) {
        (ErrorKind::UnknownArgument, Some(ContextValue::String(word))) if !is_flag_name(word) => {
            return STRAY.into();
        }
        (ErrorKind::InvalidSubcommand, _) => {
            error.insert(ContextKind::InvalidSubcommand, ContextValue::String(HIDDEN.into()));
            error.remove(ContextKind::Suggested);
        }
        (ErrorKind::TooManyValues, _) => {
            error.insert(ContextKind::InvalidValue, ContextValue::String(HIDDEN.into()));
        }
        // The value of a positional argument, which is where a stray word lands.
        (_, Some(ContextValue::String(name))) if !name.starts_with('-') => {
            error.insert(ContextKind::InvalidValue, ContextValue::String(HIDDEN.into()));
        }
        _ => {}
    }
    error.to_string().trim_start_matches("error: ").trim_end().into()
}

/// `message` without the logins of any URLs among `arguments`.
pub(super) fn without_passwords(mut message: String, arguments: &[String]) -> String {
    for argument in arguments {
        if let Some((before, _)) = argument.rsplit_once('@') {
            let login = before.split_once("://").map_or(before, |(_, login)| login);
            if login.len() < before.len() || login.contains(':') {
                let password = login.split_once(':').map_or(login, |(_, password)| password);
                message = hide(message, "", password, "@");
            }
        }
        for label in ["password=", "pass="] {
            if let Some((_, password)) = argument.split_once(label) {
                message = hide(message, label, password, "");
            }
        }
    }
    message
}

fn hide(message: String, before: &str, password: &str, after: &str) -> String {
    if password.is_empty() {
        return message;
    }
    message.replace(&[before, password, after].concat(), &[before, HIDDEN, after].concat())
}
