//! Which servers hold which keys. A standalone server is a cluster of one node.

use super::{Connection, Endpoint, Fault, Slots};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Role {
    Primary,
    Replica { of: String },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Member {
    pub id: String,
    /// By host name where the node announces one, since that is what a certificate names.
    pub endpoint: Endpoint,
    /// Where it also appears in replies: by IP address.
    pub alias: Endpoint,
    pub role: Role,
    /// Rises whenever the node takes over slots, or sentinels promote it.
    pub epoch: u64,
    pub slots: Slots,
    /// Slots on their way in or out. Only the node that was asked reports its own.
    pub moving: Slots,
    /// The cluster doubts it, or it denies being the primary that the sentinels name.
    pub is_failing: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topology {
    /// The node that was asked comes first.
    pub members: Vec<Member>,
    pub is_cluster: bool,
    /// Sentinels are replacing the primary, so what is written to it now may be lost.
    pub is_failing_over: bool,
    /// They are promoting a replica and have not named it yet, so those writes will be lost.
    pub is_promoting: bool,
}

impl Member {
    /// A primary that has every key.
    pub fn sole(endpoint: Endpoint) -> Self {
        Self {
            id: String::new(),
            alias: endpoint.clone(),
            endpoint,
            role: Role::Primary,
            epoch: 0,
            slots: Slots::all(),
            moving: Slots::default(),
            is_failing: false,
        }
    }
}

impl Topology {
    pub fn of(members: Vec<Member>, is_cluster: bool) -> Self {
        Self { members, is_cluster, is_failing_over: false, is_promoting: false }
    }

    pub fn single(endpoint: Endpoint) -> Self {
        Self::of(vec![Member::sole(endpoint)], false)
    }

    /// The cluster as the node at `asked` sees it.
    pub async fn of_cluster(
        connection: &mut dyn Connection,
        asked: &Endpoint,
    ) -> Result<Self, Fault> {
        let text: String = connection.call(&["CLUSTER", "NODES"]).await?;
        Self::parse(&text, asked).ok_or_else(|| Fault::unexpected("CLUSTER NODES"))
    }

    pub fn primaries(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.role == Role::Primary)
    }

    /// The latest of the nodes that serve slots. `None` if no node does.
    pub fn epoch(&self) -> Option<u64> {
        self.primaries().filter(|it| !it.slots.is_empty()).map(|it| it.epoch).max()
    }

    fn parse(text: &str, asked: &Endpoint) -> Option<Self> {
        let mut members = Vec::new();
        for line in text.lines().filter(|line| !line.is_empty()) {
            let fields: Vec<&str> = line.split(' ').collect();
            let [id, place, flags, primary, _, _, epoch, _, slots @ ..] = &fields[..] else {
                return None;
            };
            let has_flag = |wanted| flags.split(',').any(|flag| flag == wanted);
            if has_flag("handshake") || has_flag("noaddr") {
                continue;
            }
            let (ip, port) = place.split(['@', ',']).next()?.rsplit_once(':')?;
            let port = port.parse().ok()?;
            // A node that has met no other does not know its own address.
            let alias = if ip.is_empty() { asked.clone() } else { Endpoint::tcp(ip, port) };
            let name = place.split(',').nth(1).filter(|name| !name.is_empty());
            let (moving, owned): (Vec<&str>, Vec<&str>) =
                slots.iter().partition(|range| range.starts_with('['));
            let moving: Vec<&str> =
                moving.iter().filter_map(|note| note[1..].split('-').next()).collect();
            let member = Member {
                id: id.to_string(),
                endpoint: name.map_or_else(|| alias.clone(), |name| Endpoint::tcp(name, port)),
                alias,
                role: if has_flag("master") {
                    Role::Primary
                } else {
                    Role::Replica { of: primary.to_string() }
                },
                epoch: epoch.parse().ok()?,
                slots: owned.join(" ").parse().ok()?,
                moving: moving.join(" ").parse().ok()?,
                is_failing: has_flag("fail") || has_flag("fail?"),
            };
            members.insert(if has_flag("myself") { 0 } else { members.len() }, member);
        }
        (!members.is_empty()).then(|| Self::of(members, true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_names_roles_and_moving_slots() {
        let text = "b 10.0.0.2:7001@17001,db-b.example slave,fail a 0 0 3 disconnected\n\
                    c :0@0 master,noaddr - 0 0 0 disconnected\n\
                    a :7000@17000,,tls-port=0 myself,master - 0 0 3 connected 0-9 12 [5->-c] [40-<-c]\n";
        let asked = Endpoint::tcp("seed", 7000);
        let [a, b] = &Topology::parse(text, &asked).unwrap().members[..] else { panic!() };
        assert_eq!((&a.endpoint, a.epoch), (&asked, 3));
        assert_eq!((a.slots.to_string(), a.moving.to_string()), ("0-9 12".into(), "5 40".into()));
        assert_eq!(b.endpoint, Endpoint::tcp("db-b.example", 7001));
        assert_eq!((&b.role, b.is_failing), (&Role::Replica { of: "a".into() }, true));
    }
}
