//! The reply to `GET /v1/status`.

use serde::{Deserialize, Serialize};

use crate::control::Target;
use crate::jobs::Report;
use crate::upstream::{Endpoint, Reading};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub upstream: String,
    pub listen: Endpoint,
    /// Each cluster node, with the listener that leads to it.
    pub node_listeners: Vec<(Endpoint, Endpoint)>,
    /// A link to the live page that signs in, until the sidecar stops.
    pub page: String,
    pub connections: u64,
    pub is_stopping: bool,
    pub target: Target,
    pub servers: Vec<Reading>,
    /// Those that are running.
    pub jobs: Vec<Report>,
    #[serde(default)]
    pub warnings: Vec<String>,
}
