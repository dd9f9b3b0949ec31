//! Command lines for a person to paste. Every one that slacktide prints is made here.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::Name;
use super::name::{as_ordinary_text, write_escaped};

/// Words that are already quoted for a shell.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
#[must_use]
pub struct CommandLine(Vec<String>);

impl CommandLine {
    pub fn slacktide() -> Self {
        Self::default().word("slacktide")
    }

    pub fn word(mut self, word: impl fmt::Display) -> Self {
        self.0.push(shell_word(word.to_string().as_bytes()));
        self
    }

    pub fn file(mut self, path: &Path) -> Self {
        self.0.push(shell_word(path.as_os_str().as_bytes()));
        self
    }

    pub fn switch(mut self, flag: &str, is_on: bool) -> Self {
        if is_on {
            self.0.push(format!("--{flag}"));
        }
        self
    }

    pub fn option(self, flag: &str, value: Option<impl fmt::Display>) -> Self {
        match value {
            Some(value) => self.flag(flag, value.to_string().as_bytes()),
            None => self,
        }
    }

    pub fn path(self, flag: &str, path: Option<&Path>) -> Self {
        match path {
            Some(path) => self.flag(flag, path.as_os_str().as_bytes()),
            None => self,
        }
    }

    /// No argument can hold a NUL, so a name that is no ordinary text goes to the flag's quoted twin.
    pub fn names<'a>(mut self, flag: &str, names: impl IntoIterator<Item = &'a Name>) -> Self {
        for Name(bytes) in names {
            self = if as_ordinary_text(bytes).is_some() {
                self.flag(flag, bytes)
            } else {
                let mut escaped = Vec::new();
                write_escaped(&mut escaped, bytes);
                self.flag(&format!("quoted-{flag}"), &escaped)
            };
        }
        self
    }

    pub fn then(mut self, more: &Self) -> Self {
        self.0.extend_from_slice(&more.0);
        self
    }

    fn flag(mut self, flag: &str, value: &[u8]) -> Self {
        // After a space, a value with a leading hyphen would be taken for a flag.
        let joint = if value.starts_with(b"-") && value != b"-" { '=' } else { ' ' };
        self.0.push(format!("--{flag}{joint}{}", shell_word(value)));
        self
    }
}

impl fmt::Display for CommandLine {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0.join(" "))
    }
}

/// Only a file's name can be no ordinary text. That form needs bash or zsh.
fn shell_word(bytes: &[u8]) -> String {
    match as_ordinary_text(bytes) {
        Some(text) => shlex::try_quote(text).expect("ordinary text has no NUL").into_owned(),
        None => format!("$'{}'", bytes.escape_ascii()),
    }
}
