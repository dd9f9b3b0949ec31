//! The TOML file.

use std::io::Read;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::LogFormat;
use crate::control::Target;
use crate::keys::{Glob, printable};
use crate::units::Span;
use crate::upstream::{Address, Endpoint, Pin, Secret};

const LARGEST: u64 = 1 << 20;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct File {
    pub upstream: Option<Address>,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub password_file: Option<PathBuf>,
    pub password_command: Option<Secret>,
    pub sentinel_password_file: Option<PathBuf>,
    pub tls_server_name: Option<String>,
    pub tls_pin: Vec<Pin>,
    pub tls_insecure: bool,
    pub tls_ca: Option<PathBuf>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub target: Option<Target>,
    #[serde(deserialize_with = "guards")]
    pub protect: Vec<Glob>,
    pub max_rate: Option<std::num::NonZeroU32>,
    pub max_share: Option<crate::units::Percent>,
    pub memory_purge: Option<bool>,
    pub rehash_help: Option<bool>,
    pub policy: crate::policy::Policies,
    pub replica_patience: Option<Span>,
    pub state_dir: Option<PathBuf>,
    pub listen: Option<Endpoint>,
    pub admin: Option<Endpoint>,
    pub allow_public: bool,
    pub public_admin: bool,
    pub announce_host: Option<String>,
    pub listen_cert: Option<PathBuf>,
    pub listen_key: Option<PathBuf>,
    pub listen_ca: Option<PathBuf>,
    pub threads: Option<NonZeroUsize>,
    pub drain_timeout: Option<Span>,
    pub log_format: Option<LogFormat>,
}

fn guards<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Glob>, D::Error> {
    let globs = Vec::<Glob>::deserialize(input)?;
    for glob in &globs {
        glob.check_as_guard().map_err(|why| D::Error::custom(format!("protect {why}")))?;
    }
    Ok(globs)
}

impl File {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut text = String::new();
            std::fs::File::open(path)?.take(LARGEST + 1).read_to_string(&mut text)?;
            ensure!(text.len() as u64 <= LARGEST, "it is larger than 1 MiB");
            Self::parse(&text)
        };
        read().with_context(|| path.display().to_string())
    }

    /// An error gives its line's number but not its text, which may hold a password.
    fn parse(text: &str) -> Result<Self> {
        toml::from_str(text).map_err(|error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
            anyhow!(
                "line {}: {}",
                memchr::memchr_iter(b'\n', before).count() + 1,
                printable(error.message())
            )
        })
    }
}
