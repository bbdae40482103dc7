//! How jobs stand. These types are what `status --json` prints.

use std::borrow::Cow;
use std::fmt;
use std::time::SystemTime;

use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::Hop;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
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
    pub policy_digest: Option<String>,
    /// Whether the job's source has ever existed. If it has not, its `from` may be mistyped.
    #[serde(default)]
    pub source_found: bool,
    /// How far its slowest hop is behind: the age of the oldest change that it has not sent or, where
    /// changes are not followed, the time since it last held everything. None if no hop is running.
    pub lag_seconds: Option<f64>,
    /// Over all hops, since this process started the job.
    #[serde(default)]
    pub sent_files: u64,
    #[serde(default)]
    pub sent_bytes: u64,
    /// Averaged over about a minute.
    #[serde(default)]
    pub bytes_per_second: u64,
    /// The newest whole checkpoint on the driver, for the 50 series with the latest commits.
    #[serde(default)]
    pub checkpoints: Vec<NewestCheckpoint>,
    /// The first few checkpoints that are not whole yet.
    #[serde(default)]
    pub waiting: Vec<Waiting>,
    /// The first few paths that the policy skips.
    #[serde(default)]
    pub skipped: Vec<Waiting>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NewestCheckpoint {
    pub series: String,
    pub path: String,
    /// None if its name does not make that plain.
    pub step: Option<u64>,
    /// Since its commit.
    pub age_seconds: f64,
}

/// A path that is not being copied, and why.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Waiting {
    pub path: String,
    pub reason: String,
}

impl Waiting {
    pub(super) const MOST: usize = 20;
}

/// A hop, and the node at one end of it if there is one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct LaneId {
    #[schemars(with = "String")]
    pub hop: Hop,
    #[schemars(with = "Option<String>")]
    pub node: Option<NodeId>,
}

impl fmt::Display for LaneId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let node = self.node.as_ref().map_or("nodes", NodeId::as_str);
        match self.hop {
            Hop::NodeToDriver => write!(formatter, "{node} → driver"),
            Hop::DriverToNode => write!(formatter, "driver → {node}"),
            Hop::NodeToBucket => write!(formatter, "{node} → bucket"),
            Hop::BucketToNode => write!(formatter, "bucket → {node}"),
            Hop::DriverToBucket => write!(formatter, "driver → bucket"),
            Hop::BucketToDriver => write!(formatter, "bucket → driver"),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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

impl JsonSchema for Time {
    fn schema_name() -> Cow<'static, str> {
        "Time".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "format": "date-time"})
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
