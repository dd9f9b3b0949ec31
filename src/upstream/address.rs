//! Upstream URLs.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use url::Url;

use super::Endpoint;
use crate::units::serde_as_text;

const SERVER_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

/// Text that can be neither printed nor serialized.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

/// serde's own error for a value of another type would repeat the value.
impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        String::deserialize(input)
            .map(Self)
            .map_err(|_| serde::de::Error::custom("expected text in quotes"))
    }
}

impl Secret {
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("(hidden)")
    }
}

/// A parsed URL. It prints, and is stored, without its password.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    /// The server, or every sentinel.
    pub endpoints: Vec<Endpoint>,
    /// The name under which sentinels know the primary.
    pub service: Option<String>,
    pub tls: bool,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub db: u32,
}

impl Address {
    /// Whether both lead to the same data, whoever logs in.
    pub fn is_same_place(&self, other: &Self) -> bool {
        (&self.endpoints, &self.service) == (&other.endpoints, &other.service)
    }

    fn from_unix(url: &Url) -> Result<Self, &'static str> {
        let path = url.to_file_path().map_err(|()| "a socket is written unix:///PATH")?;
        let mut address = Self::at(vec![Endpoint::Unix(path)]);
        for (name, value) in url.query_pairs() {
            match &*name {
                "db" => address.db = database(&value)?,
                "user" => address.user = Some(value.into()),
                "pass" | "password" => address.password = Some(Secret(value.into())),
                _ => return Err("a socket URL takes only db, user and password after the ?"),
            }
        }
        Ok(address)
    }

    fn at(endpoints: Vec<Endpoint>) -> Self {
        Self { endpoints, service: None, tls: false, user: None, password: None, db: 0 }
    }
}

fn database(text: &str) -> Result<u32, &'static str> {
    if text.is_empty() { Ok(0) } else { text.parse().map_err(|_| "the db must be a number") }
}

fn decoded(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| percent_decode_str(text).decode_utf8_lossy().into())
}

fn host_and_port(text: &str, default_port: u16) -> Result<Endpoint, &'static str> {
    let url = Url::parse(&format!("redis://{text}")).map_err(|_| "expected HOST:PORT")?;
    if url.query().is_some() || url.fragment().is_some() {
        return Err("a TCP URL takes no options after ? or #");
    }
    Ok(Endpoint::tcp(
        url.host_str().ok_or("the host is missing")?,
        url.port().unwrap_or(default_port),
    ))
}

/// No error quotes the text, because a password may be anywhere in a mistyped URL.
impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("redis", text));
        let (tls, has_sentinels) = match scheme {
            "unix" => return Self::from_unix(&Url::parse(text).map_err(|_| "it is not a URL")?),
            "redis" => (false, false),
            "rediss" => (true, false),
            "redis+sentinel" => (false, true),
            "rediss+sentinel" => (true, true),
            _ => {
                return Err(
                    "the scheme must be redis, rediss, unix, redis+sentinel or rediss+sentinel",
                );
            }
        };
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        // `redis-cli -u` takes a lone word before the @ for a password.
        let (user, password) = login.split_once(':').unwrap_or(("", login));
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let default_port = if has_sentinels { SENTINEL_PORT } else { SERVER_PORT };
        let endpoints = hosts.split(',').map(|host| host_and_port(host, default_port));
        let endpoints = endpoints.collect::<Result<Vec<_>, _>>()?;
        let (service, db) = if has_sentinels {
            let (service, db) = path.split_once('/').unwrap_or((path, ""));
            (Some(decoded(service).ok_or("the primary's name is missing after the sentinels")?), db)
        } else if endpoints.len() > 1 {
            return Err("give one host: a cluster is found from any of its nodes");
        } else {
            (None, path)
        };
        let (user, password) = (decoded(user), decoded(password).map(Secret));
        Ok(Self { endpoints, service, tls, user, password, db: database(db)? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let encoded = |text: &String| {
            const RESERVED: &percent_encoding::AsciiSet =
                &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
            percent_encoding::utf8_percent_encode(text, RESERVED).to_string()
        };
        let user = self.user.as_ref().map(encoded);
        let db = (self.db != 0).then_some(self.db);
        if let [Endpoint::Unix(path)] = &self.endpoints[..] {
            let options = user.map(|user| format!("user={user}"));
            let options: Vec<_> =
                options.into_iter().chain(db.map(|db| format!("db={db}"))).collect();
            let mark = if options.is_empty() { "" } else { "?" };
            let url = Url::from_file_path(path).map_err(|()| fmt::Error)?;
            return write!(out, "unix://{}{mark}{}", url.path(), options.join("&"));
        }
        let hosts: Vec<_> = self.endpoints.iter().map(Endpoint::to_string).collect();
        write!(
            out,
            "redis{}{}://{}{}",
            if self.tls { "s" } else { "" },
            if self.service.is_some() { "+sentinel" } else { "" },
            user.map(|user| user + ":@").unwrap_or_default(),
            hosts.join(","),
        )?;
        let path = self.service.iter().map(encoded).chain(db.map(|db| db.to_string()));
        path.into_iter().try_for_each(|segment| write!(out, "/{segment}"))
    }
}

serde_as_text!(Address);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_prints_without_its_password_and_reads_back() {
        for (typed, printed, password) in [
            ("db.example:7000", "redis://db.example:7000", None),
            ("redis://[::1]/2", "redis://[::1]:6379/2", None),
            ("redis://s3cret@h", "redis://h:6379", Some("s3cret")),
            ("rediss://ops:p%40/#@x@h:1/", "rediss://ops:@h:1", Some("p@/#@x")),
            ("unix:///run/a%3Fb%25.sock", "unix:///run/a%3Fb%25.sock", None),
            ("unix:///run/r.sock?db=3&password=pw", "unix:///run/r.sock?db=3", Some("pw")),
            (
                "redis+sentinel://:pw@a,b:1/main/4",
                "redis+sentinel://a:26379,b:1/main/4",
                Some("pw"),
            ),
        ] {
            let address: Address = typed.parse().unwrap();
            assert_eq!(address.to_string(), printed);
            assert_eq!(address.password.as_ref().map(Secret::reveal), password);
            assert_eq!(printed.parse(), Ok(Address { password: None, ..address }));
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for typed in ["", "http://h", "redis://h:x", "h/db", "a,b", "redis+sentinel://h", "h?db=1"]
        {
            assert!(typed.parse::<Address>().is_err(), "{typed}");
        }
    }
}
