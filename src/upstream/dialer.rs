//! slacktide's own connections to a server.
//!
//! They block, and never reconnect by themselves: whoever holds a cursor must learn of a new server.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use redis::{ConnectionAddr, FromRedisValue, IntoConnectionInfo, RedisConnectionInfo, Value};
use serde::{Deserialize, Serialize};

use super::{Address, Endpoint, Fault, Info, Secret, TlsFiles};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Just past the 5 s after which a server that is stuck in a script answers BUSY.
const REPLY_TIMEOUT: Duration = Duration::from_secs(6);

/// Does next to nothing, and is within the least ACL, which has no PING.
pub const EMPTY_SCAN: [&str; 6] = ["SCAN", "0", "MATCH", "", "COUNT", "1"];

/// All that is needed to reach a deployment. It is stored without the password.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub address: Address,
    pub password_file: Option<PathBuf>,
    pub tls: TlsFiles,
}

/// Opens connections with one set of credentials.
pub struct Dialer {
    access: Access,
    tls: Option<(redis::TlsCertificates, Arc<rustls::ClientConfig>)>,
}

impl Dialer {
    pub fn new(access: Access) -> anyhow::Result<Self> {
        let uses_tls = access.address.tls;
        ensure!(
            uses_tls || access.tls == TlsFiles::default(),
            "TLS files are given, but the upstream URL is not rediss://"
        );
        let tls = || anyhow::Ok((access.tls.for_links()?, access.tls.client_config()?.into()));
        let dialer = Self { tls: uses_tls.then(tls).transpose()?, access };
        dialer.password()?;
        Ok(dialer)
    }

    pub fn access(&self) -> &Access {
        &self.access
    }

    /// For connections that carry clients' bytes.
    pub fn tls(&self) -> Option<Arc<rustls::ClientConfig>> {
        self.tls.as_ref().map(|(_, config)| config.clone())
    }

    /// The file is read each time, so a password can be rotated under a running sidecar.
    pub fn password(&self) -> anyhow::Result<Option<Secret>> {
        match (&self.access.address.password, &self.access.password_file) {
            (None, Some(path)) => {
                let text = std::fs::read_to_string(path)
                    .with_context(|| format!("cannot read the password file {}", path.display()))?;
                let line = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
                ensure!(!line.is_empty(), "the password file {} is empty", path.display());
                Ok(Some(line.to_owned().into()))
            }
            (password, _) => Ok(password.clone()),
        }
    }

    /// A connection that has not logged in, as any client's is at first.
    pub fn anonymous(&self, endpoint: &Endpoint) -> Result<BlockingConnection, Fault> {
        let place = match (endpoint.clone(), &self.tls) {
            (Endpoint::Unix(path), _) => ConnectionAddr::Unix(path),
            (Endpoint::Tcp { host, port }, None) => ConnectionAddr::Tcp(host, port),
            (Endpoint::Tcp { host, port }, Some(_)) => {
                ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None }
            }
        };
        let settings = place
            .into_connection_info()?
            .set_tcp_settings(redis::io::tcp::TcpSettings::default().set_nodelay(true))
            .set_redis_settings(RedisConnectionInfo::default().set_skip_set_lib_name());
        let client = match &self.tls {
            Some((files, _)) => redis::Client::build_with_tls(settings, files.clone())?,
            None => redis::Client::open(settings)?,
        };
        let connection = client.get_connection_with_timeout(CONNECT_TIMEOUT)?;
        connection.set_read_timeout(Some(REPLY_TIMEOUT))?;
        connection.set_write_timeout(Some(REPLY_TIMEOUT))?;
        Ok(BlockingConnection(connection))
    }

    /// A connection that is logged in, on `db`, and named `slacktide-PURPOSE` in CLIENT LIST.
    pub fn connect(
        &self,
        endpoint: &Endpoint,
        db: u32,
        purpose: &str,
    ) -> Result<BlockingConnection, Fault> {
        let mut connection = self.anonymous(endpoint)?;
        self.log_in(&mut connection)?;
        match connection.call::<()>(&["CLIENT", "SETNAME", &format!("slacktide-{purpose}")]) {
            Ok(()) | Err(Fault::Forbidden(_) | Fault::Other(_)) => {}
            Err(fault) => return Err(fault),
        }
        if db != 0 {
            connection.call::<()>(&["SELECT", &db.to_string()]).map_err(|fault| match fault {
                Fault::Forbidden(why) | Fault::Other(why) => {
                    Fault::Rejected(format!("cannot select db {db}: {why}"))
                }
                other => other,
            })?;
        }
        Ok(connection)
    }

    pub(super) fn log_in(&self, connection: &mut BlockingConnection) -> Result<(), Fault> {
        let password = self.password().map_err(|error| Fault::Rejected(format!("{error:#}")))?;
        let user = self.access.address.user.as_deref();
        if user.is_none() && password.is_none() {
            return Ok(());
        }
        let password = password.as_ref().map_or("", Secret::reveal);
        let words: Vec<&str> = ["AUTH"].into_iter().chain(user).chain([password]).collect();
        connection.call(&words).map_err(|fault| match fault {
            Fault::Other(why) if why.contains("without any password configured") => {
                Fault::Rejected("a password is given, but the server has none".into())
            }
            Fault::Other(_) | Fault::Forbidden(_) if password.is_empty() => Fault::NeedsPassword,
            Fault::Other(_) | Fault::Forbidden(_) => Fault::Rejected(format!(
                "wrong password for user {}, or no such user (WRONGPASS)",
                user.unwrap_or("default")
            )),
            other => other,
        })
    }
}

pub struct BlockingConnection(redis::Connection);

impl BlockingConnection {
    /// Sends packed commands in one write, and reads one reply for each.
    pub fn exchange(
        &mut self,
        packed: &[u8],
        commands: usize,
    ) -> Result<Vec<Result<Value, Fault>>, Fault> {
        self.0.send_packed_command(packed)?;
        self.receive(commands)
    }

    pub fn receive(&mut self, commands: usize) -> Result<Vec<Result<Value, Fault>>, Fault> {
        let reply = |_| {
            Ok(match self.0.recv_response()? {
                Value::ServerError(error) => Err(Fault::from(&error)),
                value => Ok(value),
            })
        };
        (0..commands).map(reply).collect()
    }

    pub fn call<T: FromRedisValue>(&mut self, words: &[&str]) -> Result<T, Fault> {
        let mut packed = Vec::new();
        pack(&mut packed, words.iter().map(|word| word.as_bytes()));
        let value = self.exchange(&packed, 1)?.remove(0)?;
        T::from_redis_value(value).map_err(|_| Fault::unexpected(words[0]))
    }

    /// `None` where the user or the server lacks the command.
    pub fn call_if_allowed<T: FromRedisValue>(
        &mut self,
        words: &[&str],
    ) -> Result<Option<T>, Fault> {
        match self.call(words) {
            Ok(value) => Ok(Some(value)),
            Err(Fault::Forbidden(_) | Fault::KeyForbidden(_) | Fault::Other(_)) => Ok(None),
            Err(fault) => Err(fault),
        }
    }

    /// The number of keys in `db`, which must be the selected one, if the user may ask.
    pub fn key_count(&mut self, db: u32) -> Result<Option<u64>, Fault> {
        if let Some(count) = self.call_if_allowed(&["DBSIZE"])? {
            return Ok(Some(count));
        }
        let keyspace = self.info(&["keyspace"])?;
        let fields = keyspace.numbered("db").find(|(number, _)| *number == db);
        Ok(fields.and_then(|(_, fields)| fields.number("keys")))
    }

    /// The named sections, one call each, since servers before 7.0 take no more.
    pub fn info(&mut self, sections: &[&str]) -> Result<Info, Fault> {
        let mut packed = Vec::new();
        sections.iter().for_each(|section| pack(&mut packed, [b"INFO", section.as_bytes()]));
        let mut text = String::new();
        for reply in self.exchange(&packed, sections.len())? {
            match reply {
                Ok(Value::BulkString(section)) => text += &String::from_utf8_lossy(&section),
                Ok(_) | Err(Fault::Forbidden(_) | Fault::Other(_)) => {}
                Err(fault) => return Err(fault),
            }
            text.push('\n');
        }
        Ok(text.into())
    }
}

/// Appends one command in RESP, straight from borrowed words.
pub fn pack<'a>(out: &mut Vec<u8>, words: impl IntoIterator<Item = &'a [u8], IntoIter: Clone>) {
    let words = words.into_iter();
    let header = |out: &mut Vec<u8>, type_byte: u8, length: usize| {
        out.push(type_byte);
        out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
        out.extend_from_slice(b"\r\n");
    };
    header(out, b'*', words.clone().count());
    for word in words {
        header(out, b'$', word.len());
        out.extend_from_slice(word);
        out.extend_from_slice(b"\r\n");
    }
}
