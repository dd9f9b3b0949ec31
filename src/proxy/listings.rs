//! Swaps nodes' addresses for those of their doors in CLUSTER SLOTS, SHARDS, NODES and REPLICAS.

use bytes::Bytes;
use redis_protocol::resp3::decode::complete::decode_bytes;
use redis_protocol::resp3::encode::complete::extend_encode;
use redis_protocol::resp3::types::BytesFrame as Frame;

use super::addresses::{Translator, Unknown};
use crate::resp::Listing;

struct Editor<'a> {
    translator: &'a Translator,
    has_unknown_node: bool,
}

/// `reply` is one whole frame. One that is no listing, such as QUEUED, stays as it is.
pub(super) fn translate(
    listing: Listing,
    reply: &[u8],
    translator: &Translator,
) -> Result<Vec<u8>, Unknown> {
    let Ok(Some((mut frame, _))) = decode_bytes(&as_resp3(reply)) else { return Ok(reply.into()) };
    let mut editor = Editor { translator, has_unknown_node: false };
    match listing {
        Listing::Slots => elements(&mut frame).iter_mut().for_each(|it| editor.slot_range(it)),
        Listing::Shards => elements(&mut frame).iter_mut().for_each(|it| editor.shard(it)),
        Listing::Nodes => editor.node_lines(&mut frame),
    }
    let mut encoded = bytes::BytesMut::new();
    let encoded =
        extend_encode(&mut encoded, &frame, false).map_or(reply.into(), |_| encoded.into());
    if editor.has_unknown_node { Err(Unknown(encoded)) } else { Ok(encoded) }
}

/// RESP3 has all of RESP2 but its null, which in a listing stands only for an unknown host.
fn as_resp3(reply: &[u8]) -> Bytes {
    let lines = reply.split_inclusive(|byte| *byte == b'\n');
    let lines = lines.map(|line| if line == b"$-1\r\n" { &b"$0\r\n\r\n"[..] } else { line });
    lines.collect::<Vec<_>>().concat().into()
}

impl Editor<'_> {
    fn port_of(&mut self, id: &str) -> Option<u16> {
        let port = self.translator.port_of(id);
        self.has_unknown_node |= port.is_none();
        port
    }

    /// It is [first, last, node...], and a node is [host, port, id, fields].
    fn slot_range(&mut self, range: &mut Frame) {
        for node in elements(range).iter_mut().skip(2) {
            if let [host, port, id, rest @ ..] = elements(node)
                && let Some(door) = self.port_of(text(id))
            {
                *host = string(self.translator.host());
                *port = number(door);
                for fields in rest {
                    edit_fields(fields, |fields| self.lead_to(door, fields));
                }
            }
        }
    }

    fn shard(&mut self, shard: &mut Frame) {
        edit_fields(shard, |fields| {
            let nodes = fields.iter_mut().filter(|(name, _)| text(name) == "nodes");
            for node in nodes.flat_map(|(_, nodes)| elements(nodes)) {
                edit_fields(node, |fields| self.shard_node(fields));
            }
        });
    }

    fn shard_node(&mut self, fields: &mut Vec<(Frame, Frame)>) {
        let id = fields.iter().find(|(name, _)| text(name) == "id");
        if let Some(door) = id.and_then(|(_, id)| self.port_of(text(id))) {
            self.lead_to(door, fields);
        }
    }

    /// A node can have a plain port and one for TLS, but a door has only one.
    fn lead_to(&self, door: u16, fields: &mut Vec<(Frame, Frame)>) {
        let mut has_port = false;
        fields.retain_mut(|(name, value)| {
            match text(name) {
                "ip" | "endpoint" | "hostname" => *value = string(self.translator.host()),
                "port" | "tls-port" if has_port => return false,
                "port" | "tls-port" => {
                    *name = string(if self.translator.is_tls() { "tls-port" } else { "port" });
                    *value = number(door);
                    has_port = true;
                }
                _ => {}
            }
            true
        });
    }

    /// One text of lines, or an array of them.
    fn node_lines(&mut self, frame: &mut Frame) {
        match frame {
            Frame::Array { data, .. } => data.iter_mut().for_each(|line| self.node_lines(line)),
            Frame::BlobString { data, .. } | Frame::VerbatimString { data, .. } => {
                let Ok(lines) = str::from_utf8(data) else { return };
                let edit = |line: &str| self.node_line(line).unwrap_or_else(|| line.into());
                *data = lines.split_inclusive('\n').map(edit).collect::<String>().into();
            }
            _ => {}
        }
    }

    /// It is `id ip:port@bus[,hostname[,more]] flags ...`.
    fn node_line(&mut self, line: &str) -> Option<String> {
        let [id, place, rest] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { return None };
        if rest.contains("handshake") || rest.contains("noaddr") {
            return None;
        }
        let door = self.port_of(id)?;
        let bus = place.split(['@', ',']).nth(1).map(|bus| format!("@{bus}")).unwrap_or_default();
        Some(format!("{id} {}:{door}{bus} {rest}", self.translator.host()))
    }
}

fn elements(frame: &mut Frame) -> &mut [Frame] {
    match frame {
        Frame::Array { data, .. } => data,
        _ => &mut [],
    }
}

/// Fields are a map in RESP3, and names and values in turn in RESP2.
fn edit_fields(frame: &mut Frame, edit: impl FnOnce(&mut Vec<(Frame, Frame)>)) {
    match frame {
        Frame::Map { data, .. } => {
            // The decoder fills a map from its end.
            let mut fields = std::mem::take(data).into_iter().rev().collect();
            edit(&mut fields);
            data.extend(fields);
        }
        Frame::Array { data, .. } if data.len() % 2 == 0 => {
            let mut words = std::mem::take(data).into_iter();
            let mut fields = std::iter::from_fn(|| words.next().zip(words.next())).collect();
            edit(&mut fields);
            data.extend(fields.into_iter().flat_map(<[Frame; 2]>::from));
        }
        _ => {}
    }
}

fn text(frame: &Frame) -> &str {
    match frame {
        Frame::BlobString { data, .. } | Frame::SimpleString { data, .. } => {
            str::from_utf8(data).unwrap_or_default()
        }
        _ => "",
    }
}

fn string(text: &str) -> Frame {
    Frame::BlobString { data: text.to_owned().into(), attributes: None }
}

fn number(port: u16) -> Frame {
    Frame::Number { data: port.into(), attributes: None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proxy::addresses::Directory;
    use crate::upstream::Endpoint;

    /// Lines are written with a space for each CRLF.
    fn translated(listing: Listing, reply: &str) -> Result<String, Unknown> {
        let directory = Directory { announced_host: Some("front".into()), ..Directory::default() };
        directory.ports.write().by_id.insert("n1".into(), 6381);
        let translator = Translator::new(directory.into(), [0; 4].into(), Endpoint::tcp("h", 1));
        let bytes = translate(listing, reply.replace(' ', "\r\n").as_bytes(), &translator)?;
        Ok(String::from_utf8(bytes).unwrap().replace("\r\n", " "))
    }

    #[test]
    fn a_shards_own_id_is_no_node_and_a_door_has_one_port() {
        let reply =
            "*1 %2 $5 nodes *1 %4 $2 id $2 n1 $4 port :1 $8 tls-port :2 $2 ip $1 h $2 id $2 s1 ";
        let expected = "*1 %2 $5 nodes *1 %3 $2 id $2 n1 $4 port :6381 $2 ip $5 front $2 id $2 s1 ";
        assert_eq!(translated(Listing::Shards, reply), Ok(expected.into()));
    }

    #[test]
    fn an_unknown_endpoint_becomes_the_door() {
        let reply = "*1 *3 :0 :9 *4 $-1 :1 $2 n1 *2 $2 ip $1 h ";
        let expected = "*1 *3 :0 :9 *4 $5 front :6381 $2 n1 *2 $2 ip $5 front ";
        assert_eq!(translated(Listing::Slots, reply), Ok(expected.into()));
        assert!(translated(Listing::Slots, &reply.replace("n1", "n2")).is_err());
    }

    #[test]
    fn what_is_no_listing_stays() {
        for listing in [Listing::Slots, Listing::Shards, Listing::Nodes] {
            for reply in ["+QUEUED ", "*0 ", "*-1 ", "*1 *1 :5 "] {
                assert_eq!(translated(listing, reply), Ok(reply.into()));
            }
        }
    }
}
