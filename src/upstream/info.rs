//! The text of an INFO reply.

use std::str::FromStr;

use super::Endpoint;

/// A replica, as its primary sees it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReplicaLink {
    pub endpoint: Endpoint,
    /// How much of the replication stream it has acknowledged.
    pub offset: u64,
    /// It is past its full sync.
    pub is_online: bool,
}

/// Empty where INFO is forbidden.
#[derive(Debug, Default, Clone)]
pub struct Info(String);

impl From<String> for Info {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl Info {
    fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.lines().filter_map(|line| line.split_once(':'))
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.fields().find(|(field, _)| *field == name).map(|(_, value)| value)
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    pub fn is(&self, name: &str, value: &str) -> bool {
        self.text(name) == Some(value)
    }

    /// `standalone`, `cluster` or `sentinel`.
    pub fn mode(&self) -> Option<&str> {
        self.text("redis_mode").or(self.text("server_mode"))
    }

    /// Memory in use as a part of `maxmemory`, if that is set.
    pub fn fullness(&self) -> Option<f64> {
        Some(
            self.number::<f64>("used_memory")?
                / self.number::<f64>("maxmemory").filter(|max| *max > 0.0)?,
        )
    }

    /// Fields such as `db0:keys=1,expires=0`, each with its number.
    pub fn numbered(&self, stem: &str) -> impl Iterator<Item = (u32, Self)> {
        self.fields().filter_map(move |(field, value)| {
            let number = field.strip_prefix(stem)?.parse().ok()?;
            Some((number, Self(value.replace(',', "\n").replace('=', ":"))))
        })
    }

    /// The server has given nothing, as where INFO is forbidden.
    pub fn is_empty(&self) -> bool {
        self.fields().next().is_none()
    }

    /// Whether this is a replica that is connected to `primary` now, by `INFO replication`.
    pub fn follows(&self, primary: &Self) -> bool {
        self.is("master_link_status", "up")
            && self.text("master_replid") == primary.text("master_replid")
    }

    /// The major and the minor number.
    pub fn version(&self, field: &str) -> Option<(u32, u32)> {
        let mut numbers = self.text(field)?.split('.').map(|number| number.parse().ok());
        Some((numbers.next()??, numbers.next()??))
    }

    /// By `INFO keyspace`, on servers that count them.
    pub fn hashes_with_field_ttls(&self, db: u32) -> Option<u64> {
        let fields = self.db(db)?;
        fields.number("subexpiry").or(fields.number("keys_with_volatile_items"))
    }

    /// The line of `INFO keyspace` for one db, which an empty db lacks.
    pub fn db(&self, db: u32) -> Option<Self> {
        self.numbered("db").find(|(number, _)| *number == db).map(|(_, fields)| fields)
    }

    /// By `INFO server` and `INFO cluster`. Some services are a cluster whatever their mode says.
    pub fn is_cluster_node(&self) -> bool {
        self.mode() == Some("cluster") || self.is("cluster_enabled", "1")
    }

    /// The replicas in a primary's `INFO replication`.
    pub fn replicas(&self) -> impl Iterator<Item = ReplicaLink> {
        let head = self.number("master_repl_offset").unwrap_or(0);
        self.numbered("slave").map(move |(_, fields)| ReplicaLink {
            endpoint: Endpoint::tcp(
                fields.text("ip").unwrap_or_default(),
                fields.number("port").unwrap_or(0),
            ),
            // A lag that is not told holds nothing up.
            offset: fields.number("offset").unwrap_or(head),
            // Kvrocks gives no state.
            is_online: fields.text("state").is_none_or(|state| state == "online"),
        })
    }

    /// Whether a child process is saving, by `INFO persistence`.
    pub fn is_forked(&self) -> bool {
        self.is("rdb_bgsave_in_progress", "1") || self.is("aof_rewrite_in_progress", "1")
    }

    /// The partition ids under `INFO ROUTE`, which GeminiDB indents.
    pub fn partitions(&self) -> usize {
        let ids = self.0.lines().skip_while(|line| line.trim() != "# Route").skip(1);
        let ids = ids.take_while(|line| !line.starts_with('#'));
        let ids = ids.filter(|line| line.starts_with([' ', '\t'])).flat_map(str::split_whitespace);
        ids.filter(|id| id.len() == 16).collect::<std::collections::BTreeSet<_>>().len()
    }
}
