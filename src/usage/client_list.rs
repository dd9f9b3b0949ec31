//! The text of a CLIENT LIST reply.

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Entry {
    pub id: u64,
    pub addr: String,
    pub name: String,
    pub last_command: String,
    /// In whole seconds, by the server's clock.
    pub idle: u64,
    age: u64,
    flags: String,
    /// Redis 8 and Valkey 8 count these.
    commands: Option<u64>,
    bytes_in: Option<u64>,
}

/// `None` if a line lacks a field that the evidence rests on.
pub(super) fn parse(text: &str) -> Option<Vec<Entry>> {
    text.lines().filter(|line| !line.is_empty()).map(Entry::parse).collect()
}

impl Entry {
    fn parse(line: &str) -> Option<Self> {
        let text = |name| line.split(' ').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        let number = |name| text(name)?.parse().ok();
        Some(Self {
            id: number("id")?,
            addr: text("addr")?.into(),
            name: text("name")?.into(),
            last_command: text("cmd").filter(|command| *command != "NULL").unwrap_or("").into(),
            idle: number("idle")?,
            age: number("age")?,
            flags: text("flags")?.into(),
            commands: number("tot-cmds"),
            bytes_in: number("tot-net-in"),
        })
    }

    /// The IP address, or the path of the Unix socket.
    pub(super) fn host(&self) -> &str {
        self.addr.rsplit_once(':').map_or(&self.addr, |(host, _port)| host)
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.flags.contains('b')
    }

    pub(super) fn is_tracking(&self) -> bool {
        self.flags.contains('t')
    }

    /// Of any slacktide process, for its own commands. Those that it relays have no such name.
    pub(super) fn is_slacktide(&self) -> bool {
        let words: Vec<&str> = self.name.split('-').collect();
        matches!(
            words[..],
            ["slacktide", "job" | "probe" | "topology"] | ["slacktide", "census", _]
        )
    }

    pub(super) fn is_replication_or_sentinel(&self) -> bool {
        let is_id = |id: &str| id.len() == 8 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let words: Vec<&str> = self.name.split('-').collect();
        let is_sentinel = matches!(words[..], ["sentinel", id, "cmd" | "pubsub"] if is_id(id));
        is_sentinel || self.flags.contains(['S', 'M'])
    }

    /// Whether the client has sent nothing since it was listed as `earlier`.
    pub(super) fn is_silent_since(&self, earlier: &Self) -> bool {
        if self.bytes_in.is_some() {
            // Better than `idle`, which a message to a subscriber resets too.
            return self.bytes_in == earlier.bytes_in && self.commands == earlier.commands;
        }
        self.last_active() == earlier.last_active() && self.last_command == earlier.last_command
    }

    /// Whether a command in the rest of the server's current second would leave no trace.
    pub(super) fn may_act_unnoticed(&self) -> bool {
        self.bytes_in.is_none() && self.idle == 0
    }

    /// In seconds after it connected.
    fn last_active(&self) -> u64 {
        self.age.saturating_sub(self.idle)
    }
}
