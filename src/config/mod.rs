//! Settings. Flags override `SLACKTIDE_*` variables, which override the file.

mod file;
mod flags;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

pub use flags::{Flags, LogFormat, PlaceFlags, ServeFlags, UpstreamFlags};

use crate::control::{Settings, Target};
use crate::jobs::Rules;
use crate::policy::Policies;
use crate::units::Span;
use crate::upstream::{Access, Address, Endpoint, Secret, TlsFiles, TlsOptions, Tuning};
use file::File;

const UPSTREAM_VARIABLE: &str = "SLACKTIDE_UPSTREAM";
pub const PASSWORD_VARIABLE: &str = "SLACKTIDE_PASSWORD";
pub const PASSWORD_COMMAND_VARIABLE: &str = "SLACKTIDE_PASSWORD_COMMAND";

/// More relay threads than this would outrun any one server.
const MOST_DEFAULT_THREADS: NonZeroUsize = NonZeroUsize::new(4).unwrap();

#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    pub state_dir: PathBuf,
    pub upstream: Option<Address>,
    pub login: Login,
    pub target: Option<Target>,
    max_share: f64,
    may_purge_pages: bool,
    may_help_rehash: bool,
    replica_patience: Duration,
    pub rules: Rules,
    pub policies: Policies,
    pub serve: Serve,
}

/// Credentials from outside the URL.
#[derive(Debug, Clone, PartialEq)]
pub struct Login {
    user: Option<String>,
    password: Option<Secret>,
    password_file: Option<PathBuf>,
    password_command: Option<Secret>,
    sentinel_password_file: Option<PathBuf>,
    tls: TlsOptions,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Serve {
    pub listen: Endpoint,
    pub admin: Endpoint,
    pub allow_public: bool,
    pub public_admin: bool,
    pub announce_host: Option<String>,
    pub tls: TlsFiles,
    pub threads: NonZeroUsize,
    pub drain_timeout: Duration,
    pub log_format: LogFormat,
}

impl Config {
    pub fn load(flags: &Flags) -> Result<Self> {
        let Flags { place, upstream, serve } = flags.clone();
        let mut file = place.config.as_deref().map(File::read).transpose()?.unwrap_or_default();
        // A file's paths are relative to it, and stored paths must not depend on where we run.
        let folder = place
            .config
            .as_deref()
            .and_then(|path| path.parent())
            .map(PathBuf::from)
            .unwrap_or_default();
        let path = |flag: Option<PathBuf>, written: Option<PathBuf>| {
            flag.or(written.map(|path| folder.join(path))).map(std::path::absolute).transpose()
        };
        for policy in file.policy.values_mut() {
            let mut list = policy.job.select.keys_from.take();
            for written in policy.job.paths().chain(&mut list) {
                *written = std::path::absolute(folder.join(&written))?;
            }
            policy.job.select.keys_from = list;
        }
        let user_state =
            || Some(dirs::state_dir().or_else(dirs::data_local_dir)?.join("slacktide"));
        let address = upstream
            .upstream
            .map(|url| url.reveal().parse().map_err(|why| anyhow!("the upstream URL: {why}")));
        let address = address.transpose()?.map(|address| with_known_password(address, &file));
        let variable =
            std::env::var(PASSWORD_VARIABLE).ok().filter(|password| !password.is_empty());
        let in_flags = (upstream.password_file.is_some(), upstream.password_command.is_some());
        let in_file = (
            file.password.is_some() || file.password_file.is_some(),
            file.password_command.is_some(),
        );
        ensure!(
            in_flags != (true, true) && in_file != (true, true),
            "a password command cannot go with a password or a password file: leave one out"
        );
        let is_in_flags = in_flags != (false, false);
        let password = variable.map(Secret::from).or(file.password).filter(|_| !is_in_flags);
        let password_command =
            upstream.password_command.or(file.password_command.filter(|_| !is_in_flags));
        let user = upstream.user.or(file.user);
        let password_file =
            path(upstream.password_file, file.password_file.filter(|_| !is_in_flags))?;
        let has_password =
            password.is_some() || password_file.is_some() || password_command.is_some();
        ensure!(
            has_password || !user.as_ref().is_some_and(|user| user.contains(':')),
            "the user has a colon in it, and is not repeated here in case a password follows that. \
             Give a password with {PASSWORD_VARIABLE} or --password-file, and a user with a colon \
             in its name in the upstream URL"
        );
        let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        Ok(Self {
            state_dir: path(place.state_dir, file.state_dir)?
                .or_else(user_state)
                .context("no home directory: give --state-dir")?,
            upstream: address.or(file.upstream),
            login: Login {
                user,
                password,
                password_file,
                password_command,
                sentinel_password_file: path(
                    upstream.sentinel_password_file,
                    file.sentinel_password_file,
                )?,
                tls: TlsOptions {
                    files: TlsFiles {
                        ca: path(upstream.tls_ca, file.tls_ca)?,
                        cert: path(upstream.tls_cert, file.tls_cert)?,
                        key: path(upstream.tls_key, file.tls_key)?,
                    },
                    server_name: upstream.tls_server_name.or(file.tls_server_name),
                    pins: if upstream.tls_pin.is_empty() { file.tls_pin } else { upstream.tls_pin },
                    is_insecure: upstream.tls_insecure.unwrap_or(file.tls_insecure),
                },
            },
            target: upstream.target.or(file.target),
            max_share: file.max_share.map_or(1.0, |share| share.fraction().max(0.001)),
            may_purge_pages: file.memory_purge.unwrap_or(true),
            may_help_rehash: file.rehash_help.unwrap_or(true),
            rules: Rules {
                protect: file.protect,
                max_rate: file.max_rate,
                policies: file
                    .policy
                    .iter()
                    .map(|(name, it)| (name.clone(), it.job.clone()))
                    .collect(),
            },
            policies: file.policy,
            replica_patience: file.replica_patience.map_or(Duration::from_secs(300), Span::get),
            serve: Serve {
                listen: serve
                    .listen
                    .or(file.listen)
                    .unwrap_or_else(|| Endpoint::tcp("127.0.0.1", 6380)),
                admin: serve
                    .admin
                    .or(file.admin)
                    .unwrap_or_else(|| Endpoint::tcp("127.0.0.1", 6390)),
                allow_public: serve.allow_public.unwrap_or(file.allow_public),
                public_admin: serve.public_admin.unwrap_or(file.public_admin),
                announce_host: serve.announce_host.or(file.announce_host),
                tls: TlsFiles {
                    ca: path(serve.listen_ca, file.listen_ca)?,
                    cert: path(serve.listen_cert, file.listen_cert)?,
                    key: path(serve.listen_key, file.listen_key)?,
                },
                threads: serve.threads.or(file.threads).unwrap_or(cores.min(MOST_DEFAULT_THREADS)),
                drain_timeout: serve
                    .drain_timeout
                    .or(file.drain_timeout)
                    .map_or(Duration::from_secs(25), Span::get),
                log_format: serve.log_format.or(file.log_format).unwrap_or_default(),
            },
        })
    }

    /// `usual_target` holds where none is set.
    pub fn tuning(&self, usual_target: Target) -> Tuning {
        Tuning {
            budget: Settings {
                target: self.target.unwrap_or(usual_target),
                max_share: self.max_share,
                may_purge_pages: self.may_purge_pages,
                may_help_rehash: self.may_help_rehash,
            },
            replica_patience: self.replica_patience,
        }
    }

    pub fn access(&self) -> Option<Access> {
        self.upstream.clone().map(|address| self.login.complete(address.into()))
    }
}

/// A command that slacktide has printed names its server with no password. The same URL in the
/// variable or in the file may have one.
fn with_known_password(mut address: Address, file: &File) -> Address {
    let variable = std::env::var(UPSTREAM_VARIABLE).ok().and_then(|url| url.parse().ok());
    let mut known = variable.iter().chain(&file.upstream);
    let same = known.find(|it: &&Address| it.is_same_place(&address) && it.user == address.user);
    address.password = address.password.or_else(|| same?.password.clone());
    address
}

impl Login {
    /// Only what `stored` lacks, for a server that this login was not written for.
    pub fn fill_gaps(&self, stored: Access) -> Access {
        let completed = self.complete(stored.clone());
        let mut tls = stored.tls.clone();
        if tls == TlsOptions::default() {
            // That another server is not verified says nothing of this one.
            tls.files = completed.tls.files.clone();
        }
        let sentinel_password_file = stored.sentinel_password_file.clone();
        let with_password = if stored.password_file.is_some() { stored } else { completed };
        Access { tls, sentinel_password_file, ..with_password }
    }

    /// Fills in what the URL leaves out, and replaces stored options with those that are given now.
    pub fn complete(&self, mut access: Access) -> Access {
        access.address.user = access.address.user.or(self.user.clone());
        access.address.password = access.address.password.or(self.password.clone());
        access.password_command.clone_from(&self.password_command);
        let stored_file = access.password_file.filter(|_| self.password_command.is_none());
        access.password_file = self.password_file.clone().or(stored_file);
        access.sentinel_password_file =
            self.sentinel_password_file.clone().or(access.sentinel_password_file);
        if self.tls != TlsOptions::default() {
            access.tls = self.tls.clone();
        }
        access
    }
}
