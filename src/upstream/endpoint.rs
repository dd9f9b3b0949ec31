//! Where one socket is.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::units::serde_as_text;

/// Written as `HOST:PORT` or `unix:///PATH`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Endpoint {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

impl Endpoint {
    pub fn tcp(host: &str, port: u16) -> Self {
        Self::Tcp { host: host.trim_matches(['[', ']']).into(), port }
    }

    /// Whether a listener bound to this address can be reached from another machine.
    pub fn is_public(&self) -> bool {
        matches!(self, Self::Tcp { host, .. } if !host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()))
    }

    /// Whether dialling this reaches a listener on this machine that is bound to `listener`.
    pub fn leads_to(&self, listener: &Self) -> bool {
        match (self, listener) {
            (Self::Tcp { host, port }, Self::Tcp { host: bound, port: bound_port })
                if port == bound_port =>
            {
                let Ok(bound) = bound.parse::<IpAddr>() else { return false };
                let is_bound = |it: SocketAddr| {
                    it.ip() == bound || (bound.is_unspecified() && it.ip().is_loopback())
                };
                (&host[..], *port).to_socket_addrs().is_ok_and(|mut found| found.any(is_bound))
            }
            _ => self == listener,
        }
    }

    /// Where a listener bound to this address is reached from its own machine.
    #[must_use]
    pub fn reachable(&self) -> Self {
        match self {
            Self::Tcp { host, port }
                if host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified()) =>
            {
                Self::tcp("127.0.0.1", *port)
            }
            other => other.clone(),
        }
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(path) = text.strip_prefix("unix://") {
            return Ok(Self::Unix(path.into()));
        }
        match text.rsplit_once(':').map(|(host, port)| (host, port.parse())) {
            Some((host, Ok(port))) if !host.is_empty() => Ok(Self::tcp(host, port)),
            _ => Err("expected HOST:PORT or unix:///PATH"),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(out, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(out, "{host}:{port}"),
            Self::Unix(path) => write!(out, "unix://{}", path.display()),
        }
    }
}

serde_as_text!(Endpoint);
