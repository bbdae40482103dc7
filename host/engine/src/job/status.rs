//! How jobs stand. These types are what `status --json` prints.

use std::fmt;
use std::time::SystemTime;

use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::Hop;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobStatus {
    pub job: String,
    /// Whether a process is running the job now.
    pub watching: bool,
    /// The policy in force, as the config named it.
    pub policy: String,
    /// Set while the policy keeps failing, and the host copies on a slow timer.
    pub policy_error: Option<String>,
    /// Why the job's config on disk is not the one in force.
    pub refused: Option<String>,
    pub hops: Vec<HopStatus>,
}

/// A hop, and the node at one end of it if there is one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaneId {
    pub hop: Hop,
    pub node: Option<NodeId>,
}

impl fmt::Display for LaneId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let node = self.node.as_ref().map_or("nodes", NodeId::as_str);
        match self.hop {
            Hop::NodeToDriver => write!(formatter, "{node} → driver"),
            Hop::DriverToNode => write!(formatter, "driver → {node}"),
            Hop::DriverToBucket => write!(formatter, "driver → bucket"),
            Hop::BucketToDriver => write!(formatter, "bucket → driver"),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HopStatus {
    #[serde(flatten)]
    pub lane: LaneId,
    pub state: HopState,
    pub last_success: Option<Time>,
    /// For a lost node, what it was last known not to have sent. None if that is unknown.
    pub outstanding: Option<Backlog>,
    pub last_error: Option<String>,
    pub last_error_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HopState {
    Ok,
    /// The source does not exist yet.
    Waiting,
    /// The host is retrying.
    Failing,
    /// The node was flushed on its way out.
    Left,
    /// The node went before it could be flushed.
    Lost,
}

impl fmt::Display for HopState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Ok => "ok",
            Self::Waiting => "waiting",
            Self::Failing => "failing",
            Self::Left => "left",
            Self::Lost => "lost",
        })
    }
}

/// Files whose source differs from their destination.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backlog {
    pub files: u64,
    /// Their whole size, though a pass may need to send only part of it.
    pub bytes: u64,
    /// The first few.
    pub paths: Vec<String>,
}

impl Backlog {
    pub(super) const MOST_PATHS: usize = 20;
}

/// Written as RFC 3339.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub SystemTime);

impl Time {
    pub fn now() -> Self {
        Self(SystemTime::now())
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_rfc3339_millis(self.0))
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(deserializer)?)
            .map(Self)
            .map_err(serde::de::Error::custom)
    }
}
