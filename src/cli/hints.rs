//! What a suggested command must repeat of the one that was typed.

use std::path::PathBuf;

use super::arguments::Typed;
use crate::config::{Config, Flags};
use crate::jobs::path_word;
use crate::keys::Name;

#[derive(Debug, Default, Clone)]
pub(super) struct Hints {
    /// The job's command with its paths as they were typed.
    pub command: Option<String>,
    /// Flags, each after a space.
    pub place: String,
    pub server: String,
}

impl Hints {
    pub(super) fn new(flags: &Flags, config: &Config, typed: Typed) -> Self {
        let path = |flag: &str, path: &Option<PathBuf>| {
            path.as_ref().map(|path| format!(" --{flag} {}", path_word(path)))
        };
        let text = |flag: &str, text: Option<String>| {
            text.map(|text| format!(" --{flag} {}", Name(text.into()).shell_word()))
        };
        let Flags { place, upstream, .. } = flags;
        let server = [
            text("upstream", config.upstream.as_ref().map(ToString::to_string)),
            text("target", upstream.target.map(|target| target.to_string())),
            text("user", upstream.user.clone()),
            path("password-file", &upstream.password_file),
            path("tls-ca", &upstream.tls_ca),
            path("tls-cert", &upstream.tls_cert),
            path("tls-key", &upstream.tls_key),
        ];
        Self {
            command: None,
            place: [path("state-dir", &place.state_dir), path("config", &place.config)]
                .into_iter()
                .flatten()
                .collect(),
            server: server.into_iter().flatten().filter(|_| typed.upstream).collect(),
        }
    }
}
