//! Which door stands for each cluster node, and redirects that lead there.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use tokio::sync::Notify;

use crate::upstream::Endpoint;

/// How long a reply waits for the router to learn of a new node.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);

/// The port of each node's door. Only the router adds to it, from what the cluster told slacktide
/// itself, so a script that forges a redirect cannot open a way to another host.
#[derive(Debug, Default)]
pub(super) struct Directory {
    pub ports: RwLock<Ports>,
    pub announced_host: Option<String>,
    pub is_tls: bool,
    pub updated: Notify,
}

#[derive(Debug, Default)]
pub(super) struct Ports {
    pub by_id: HashMap<String, u16>,
    pub by_endpoint: HashMap<Endpoint, u16>,
}

impl Directory {
    /// Waits for a look at the cluster that began after this call.
    pub(super) async fn refreshed(self: Arc<Self>) {
        let two_updates = async {
            self.updated.notified().await;
            self.updated.notified().await;
        };
        tokio::time::timeout(REFRESH_TIMEOUT, two_updates).await.ok();
    }
}

/// A reply names a node that has no door. Holds the reply with the other nodes translated.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Unknown(pub Vec<u8>);

pub(super) struct Translator {
    directory: Arc<Directory>,
    host: String,
    server: Endpoint,
}

impl Translator {
    pub(super) fn new(directory: Arc<Directory>, reached_at: IpAddr, server: Endpoint) -> Self {
        let host = directory
            .announced_host
            .clone()
            .unwrap_or_else(|| reached_at.to_canonical().to_string());
        Self { directory, host, server }
    }

    pub(super) fn directory(&self) -> Arc<Directory> {
        self.directory.clone()
    }

    pub(super) fn error(&self, frame: &[u8]) -> Result<Vec<u8>, Unknown> {
        let words: Vec<&str> =
            str::from_utf8(frame).unwrap_or_default().split_ascii_whitespace().collect();
        let [code @ ("-MOVED" | "-ASK"), slot, place] = words[..] else { return Ok(frame.into()) };
        // An empty host means the one that was asked.
        let place = match (&self.server, place.strip_prefix(':').and_then(|port| port.parse().ok()))
        {
            (Endpoint::Tcp { host, .. }, Some(port)) => Ok(Endpoint::tcp(host, port)),
            _ => place.parse(),
        };
        let port = place
            .ok()
            .and_then(|place| self.directory.ports.read().by_endpoint.get(&place).copied());
        let port = port.ok_or_else(|| Unknown(frame.into()))?;
        Ok(format!("{code} {slot} {}:{port}\r\n", self.host).into())
    }

    /// Where this client finds the doors.
    pub(super) fn host(&self) -> &str {
        &self.host
    }

    pub(super) fn is_tls(&self) -> bool {
        self.directory.is_tls
    }

    pub(super) fn port_of(&self, id: &str) -> Option<u16> {
        self.directory.ports.read().by_id.get(id).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translator() -> Translator {
        let directory = Directory { announced_host: Some("front".into()), ..Directory::default() };
        directory.ports.write().by_endpoint.insert(Endpoint::tcp("10.0.0.1", 7001), 6381);
        Translator::new(directory.into(), [127, 0, 0, 1].into(), Endpoint::tcp("10.0.0.1", 7000))
    }

    #[test]
    fn a_redirect_with_an_empty_host_means_the_server_that_was_asked() {
        for redirect in ["-ASK 5 10.0.0.1:7001\r\n", "-ASK 5 :7001\r\n"] {
            assert_eq!(
                translator().error(redirect.as_bytes()),
                Ok(b"-ASK 5 front:6381\r\n".into())
            );
        }
    }

    #[test]
    fn a_redirect_to_a_stranger_opens_no_door() {
        let forged = b"-MOVED 5 10.9.9.9:22\r\n";
        assert_eq!(translator().error(forged), Err(Unknown(forged.into())));
    }
}
