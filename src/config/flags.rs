//! The flags, and their variables, that can also be set in the file.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use serde::Deserialize;

use crate::control::Target;
use crate::units::Span;
use crate::upstream::{Endpoint, Pin, Secret};

#[derive(Debug, Default, Clone)]
pub struct Flags {
    pub place: PlaceFlags,
    pub upstream: UpstreamFlags,
    pub serve: ServeFlags,
}

#[derive(Debug, Default, Clone, clap::Args)]
#[command(next_help_heading = "Files")]
pub struct PlaceFlags {
    /// Where the token and job state are kept [default: the user's state directory]
    #[arg(long, global = true, env = "SLACKTIDE_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// A TOML file of settings
    #[arg(long, global = true, env = "SLACKTIDE_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Debug, Default, Clone, clap::Args)]
#[command(next_help_heading = "Server")]
pub struct UpstreamFlags {
    /// HOST:PORT, redis://, rediss://, unix:// or redis+sentinel://HOST:PORT/NAME. With it, a job
    /// needs no sidecar
    // Parsed later, because clap would repeat a wrong value, password and all.
    #[arg(long, env = "SLACKTIDE_UPSTREAM", hide_env_values = true, value_name = "URL")]
    pub upstream: Option<Secret>,
    /// The p99 that clients may see, such as 1ms [default: the measured baseline plus 1ms]
    #[arg(long, env = "SLACKTIDE_TARGET", value_name = "TIME")]
    pub target: Option<Target>,
    /// The ACL user, if the URL names none
    #[arg(long, env = "SLACKTIDE_USER", value_name = "NAME")]
    pub user: Option<String>,
    /// A file that holds the password, if the URL has none. SLACKTIDE_PASSWORD also works
    #[arg(long, env = "SLACKTIDE_PASSWORD_FILE", value_name = "FILE")]
    pub password_file: Option<PathBuf>,
    /// A shell command that prints the password, for tokens that last minutes
    #[arg(long, env = "SLACKTIDE_PASSWORD_COMMAND", hide_env_values = true, value_name = "CMD")]
    pub password_command: Option<Secret>,
    /// A file that holds the sentinels' password [default: they get the server's login]
    #[arg(long, env = "SLACKTIDE_SENTINEL_PASSWORD_FILE", value_name = "FILE")]
    pub sentinel_password_file: Option<PathBuf>,
    /// The CA that signed the server's certificate, or that certificate itself [default: the system's roots]
    #[arg(long, env = "SLACKTIDE_TLS_CA", value_name = "PEM")]
    pub tls_ca: Option<PathBuf>,
    /// A client certificate for the server
    #[arg(long, env = "SLACKTIDE_TLS_CERT", value_name = "PEM")]
    pub tls_cert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, env = "SLACKTIDE_TLS_KEY", value_name = "PEM")]
    pub tls_key: Option<PathBuf>,
    /// The host that the server's certificate names [default: the URL's host, or the node's own]
    #[arg(long, env = "SLACKTIDE_TLS_SERVER_NAME", value_name = "HOST")]
    pub tls_server_name: Option<String>,
    /// Accept only the certificate with this fingerprint, whoever signed it (repeatable)
    #[arg(long, env = "SLACKTIDE_TLS_PIN", value_name = "SHA256", value_delimiter = ',')]
    pub tls_pin: Vec<Pin>,
    /// Accept any certificate. Whoever can intercept the connection then gets the password and the data
    #[arg(long, env = "SLACKTIDE_TLS_INSECURE", value_name = "BOOL", value_parser = BoolishValueParser::new(),
          num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub tls_insecure: Option<bool>,
}

#[derive(Debug, Default, Clone, clap::Args)]
#[command(next_help_heading = "Sidecar")]
pub struct ServeFlags {
    /// Where clients connect: HOST:PORT or unix:///PATH [default: 127.0.0.1:6380]
    #[arg(long, env = "SLACKTIDE_LISTEN", value_name = "ADDRESS")]
    pub listen: Option<Endpoint>,
    /// Where the API, the metrics and the live page are served [default: 127.0.0.1:6390]
    #[arg(long, env = "SLACKTIDE_ADMIN", value_name = "HOST:PORT")]
    pub admin: Option<Endpoint>,
    /// Listen where more people can connect than the server lets in, although it needs no password
    #[arg(long, env = "SLACKTIDE_ALLOW_PUBLIC", value_name = "BOOL", value_parser = BoolishValueParser::new(),
          num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub allow_public: Option<bool>,
    /// Serve the admin port on a public address, for a scraper or health checks. It has no TLS
    #[arg(long, env = "SLACKTIDE_PUBLIC_ADMIN", value_name = "BOOL", value_parser = BoolishValueParser::new(),
          num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub public_admin: Option<bool>,
    /// The host that cluster clients are sent to [default: the address that they connected to]
    #[arg(long, env = "SLACKTIDE_ANNOUNCE_HOST", value_name = "HOST")]
    pub announce_host: Option<String>,
    /// Serve clients over TLS with this certificate
    #[arg(long, env = "SLACKTIDE_LISTEN_CERT", value_name = "PEM")]
    pub listen_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, env = "SLACKTIDE_LISTEN_KEY", value_name = "PEM")]
    pub listen_key: Option<PathBuf>,
    /// Accept only clients with a certificate from this CA
    #[arg(long, env = "SLACKTIDE_LISTEN_CA", value_name = "PEM")]
    pub listen_ca: Option<PathBuf>,
    /// Relay threads [default: one for each core, up to 4]
    #[arg(long, env = "SLACKTIDE_THREADS", value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// How long a stop waits for clients' last replies [default: 25s]
    #[arg(long, env = "SLACKTIDE_DRAIN_TIMEOUT", value_name = "TIME")]
    pub drain_timeout: Option<Span>,
    /// How the log on stderr is written [default: text]
    #[arg(long, env = "SLACKTIDE_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: Option<LogFormat>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}
