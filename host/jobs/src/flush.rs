//! A request to make every hop hold, durably, all that was written before it, and the answer.

use std::fmt;

use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::Hop;
use nodeferry_sync::Summary;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::status::LaneId;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Flush {
    /// If given, only these nodes, and the uploads of their jobs.
    pub nodes: Option<Vec<NodeId>>,
    /// The nodes are about to be terminated, so only what comes from them matters.
    pub leaving: bool,
    /// The nodes are all that the cluster has, so it also covers those that have vanished.
    #[serde(default)]
    pub whole_cluster: bool,
    /// If given, only these jobs.
    pub jobs: Option<Vec<String>>,
}

impl Flush {
    pub(super) fn takes(&self, job: &str) -> bool {
        self.jobs
            .as_ref()
            .is_none_or(|jobs| jobs.iter().any(|name| name == job))
    }
}

/// What a flush did on one hop and node.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Flushed {
    pub job: String,
    #[serde(flatten)]
    pub lane: LaneId,
    pub files: u64,
    pub bytes: u64,
    /// Folders and files that were still being saved, and are in `.nodeferry/incomplete/`.
    pub incomplete: Vec<String>,
    pub source_missing: bool,
    pub warnings: Vec<String>,
    pub error: Option<String>,
    /// The error is a loss that cannot be mended, and the next flush does not repeat it.
    #[serde(default)]
    pub lost: bool,
}

impl Flushed {
    /// With no `first_hop`, the job is taken to pull from nodes.
    pub fn unstarted(job: &str, first_hop: Option<Hop>, cause: impl fmt::Display) -> Self {
        let lane = LaneId {
            hop: first_hop.unwrap_or(Hop::NodeToDriver),
            node: None,
        };
        Self::failure(job, lane, format!("the job never started: {cause}"))
    }

    pub(super) fn failure(job: &str, lane: LaneId, error: String) -> Self {
        Self {
            error: Some(error),
            ..Self::of(job, lane, Summary::default())
        }
    }

    pub(crate) fn of(
        job: &str,
        lane: LaneId,
        Summary {
            files,
            bytes,
            held,
            warnings,
            ..
        }: Summary,
    ) -> Self {
        let job = job.to_owned();
        let incomplete = held.iter().map(ToString::to_string).collect();
        Self {
            job,
            lane,
            files,
            bytes,
            incomplete,
            source_missing: false,
            warnings,
            error: None,
            lost: false,
        }
    }

    /// Whether this says that the nodes could not be listed.
    pub(super) fn is_unlisted(&self) -> bool {
        self.lane.node.is_none() && (self.lane.hop.is_from_nodes() || self.lane.hop.is_to_nodes())
    }

    /// Whether this failed in a way that makes `node` unsafe to terminate.
    pub(crate) fn endangers(&self, node: &NodeId) -> bool {
        self.error.is_some() && self.lane.node.as_ref().is_none_or(|own| own == node)
    }
}

/// Names the job and the hop.
impl fmt::Display for Flushed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.job, self.lane)
    }
}
