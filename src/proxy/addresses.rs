//! Swaps cluster nodes' addresses for those of their doors, and keeps every other byte.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use tokio::sync::Notify;

use crate::resp::Listing;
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

/// One line of RESP, with the payload that follows it if it starts a string.
#[derive(Clone, Copy)]
struct Token<'a> {
    whole: &'a [u8],
    text: &'a str,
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

    pub(super) fn listing(&self, listing: Listing, frame: &[u8]) -> Result<Vec<u8>, Unknown> {
        let (ports, tokens) = (self.directory.ports.read(), tokenize(frame));
        let mut output: Vec<Vec<u8>> = tokens.iter().map(|token| token.whole.into()).collect();
        let (mut port, mut is_complete) = (None, true);
        let mut look_up = |id: &str| {
            let port = ports.by_id.get(id).copied();
            is_complete &= port.is_some();
            port
        };
        for (index, token) in tokens.iter().enumerate() {
            let before = |steps| index.checked_sub(steps).map(|index: usize| tokens[index]);
            let field = before(1).map_or("", |token| token.text);
            match listing {
                Listing::Nodes if !token.text.is_empty() => {
                    output[index] =
                        string(token.whole[0], &self.node_lines(token.text, &mut look_up));
                }
                // A node is [host, port, id, more].
                Listing::Slots
                    if token.text.len() == 40
                        && index >= 2
                        && tokens[index - 1].whole[0] == b':' =>
                {
                    port = look_up(token.text);
                    if let Some(port) = port {
                        output[index - 2] = string(b'$', &self.host);
                        output[index - 1] = format!(":{port}\r\n").into();
                    }
                }
                Listing::Shards if field == "id" => port = look_up(token.text),
                _ => match (field, port) {
                    ("ip" | "endpoint" | "hostname", Some(_)) => {
                        output[index] = string(b'$', &self.host)
                    }
                    ("port" | "tls-port", Some(port)) => {
                        output[index - 1] =
                            string(b'$', if self.directory.is_tls { "tls-port" } else { "port" });
                        output[index] = format!(":{port}\r\n").into();
                    }
                    _ => {}
                },
            }
        }
        if is_complete { Ok(output.concat()) } else { Err(Unknown(output.concat())) }
    }

    /// Each line is `id ip:port@bus[,hostname[,more]] flags ...`, after `txt:` in RESP3.
    fn node_lines(&self, text: &str, mut look_up: impl FnMut(&str) -> Option<u16>) -> String {
        let mut translate = |line: &str| {
            let [id, place, rest] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let is_listed = !rest.contains("handshake") && !rest.contains("noaddr");
            let port = is_listed.then(|| look_up(id.trim_start_matches("txt:")))??;
            let bus = place.split(['@', ',']).nth(1)?;
            Some(format!("{id} {}:{port}@{bus} {rest}", self.host))
        };
        text.split_inclusive('\n')
            .map(|line| translate(line).unwrap_or_else(|| line.into()))
            .collect()
    }
}

fn string(type_byte: u8, text: &str) -> Vec<u8> {
    format!("{}{}\r\n{text}\r\n", char::from(type_byte), text.len()).into()
}

/// A flat view serves RESP2 and RESP3 alike, and leaves their structure untouched.
fn tokenize(mut rest: &[u8]) -> Vec<Token<'_>> {
    let token = || {
        let line = memchr::memchr(b'\n', rest)? + 1;
        let length = str::from_utf8(&rest[1..line])
            .ok()
            .and_then(|digits| digits.trim_end().parse::<usize>().ok());
        let length = length.filter(|_| matches!(rest[0], b'$' | b'='));
        let whole = rest.split_off(..line + length.map_or(0, |length| length + 2))?;
        let text = str::from_utf8(&whole[line..line + length.unwrap_or(0)]).unwrap_or_default();
        Some(Token { whole, text })
    };
    std::iter::from_fn(token).collect()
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
