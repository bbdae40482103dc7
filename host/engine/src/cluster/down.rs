//! Terminates nodes, but none whose files a flush has not saved.

use serde::{Deserialize, Serialize};

use super::{Cluster, Node, NodeId, NodeState};
use crate::config::JobConfig;
use crate::job::{Flush, Flushed};
use crate::place::{Nodes, Place};
use crate::{Error, Result};

/// What became of a node that was to be terminated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fate {
    pub id: NodeId,
    pub terminated: bool,
    pub error: Option<String>,
}

impl Flush {
    /// The last flush of nodes that are about to be terminated, which may be the `whole` cluster.
    pub fn before_down(nodes: &[Node], whole: bool) -> Self {
        let nodes = Some(nodes.iter().map(|node| node.id.clone()).collect());
        Self { nodes, leaving: true, whole_cluster: whole, jobs: None }
    }
}

impl Error {
    /// For the failure of a whole [`Flush::before_down`].
    #[must_use]
    pub fn stopped_down(self) -> Self {
        self.context("nothing was terminated (--force skips the flush)")
    }
}

impl Cluster {
    /// Terminates the nodes that `flushed` shows to be safe, or with no flush all of them.
    pub async fn down(&self, nodes: Vec<Node>, flushed: Option<&[Flushed]>) -> Result<Vec<Fate>> {
        let config = self.config();
        let (mut safe, mut fates) = (Vec::new(), Vec::new());
        for node in nodes {
            match flushed.and_then(|flushed| danger(config.sync.values(), &node, flushed)) {
                None => safe.push(node),
                Some(error) => {
                    fates.push(Fate { id: node.id, terminated: false, error: Some(error) });
                }
            }
        }
        for termination in self.terminate(&safe).await? {
            let error = termination.result.err().map(|error| error.to_string());
            fates.push(Fate { id: termination.id, terminated: error.is_none(), error });
        }
        Ok(fates)
    }
}

/// Whether terminating a node could destroy files. A pending one may be between two starts.
pub(crate) fn may_hold_files(node: &Node) -> bool {
    // Where a provider says nothing more, a node that has an address may have run.
    let is_placed =
        node.restarts.is_some() || !node.internal_addresses.is_empty() || !node.external_addresses.is_empty();
    match node.state {
        NodeState::Running => true,
        NodeState::Pending => is_placed && !node.never_ran,
        NodeState::Terminated => node.is_stopped(),
    }
}

/// Why a node is not safe to terminate. No word of a node is not word that it was flushed.
fn danger<'a>(
    mut jobs: impl Iterator<Item = &'a JobConfig>,
    node: &Node,
    flushed: &[Flushed],
) -> Option<String> {
    const REMEDY: &str = "Mend that and try again, or pass --force and lose what it has not sent";
    let pulls_it = |job: &JobConfig| match &job.from {
        Place::Node { nodes: Nodes::One(word), .. } => {
            let mut addresses = node.internal_addresses.iter().chain(&node.external_addresses);
            word == node.id.as_str() || addresses.any(|own| own.to_string() == *word)
        }
        from => matches!(from, Place::Node { .. }),
    };
    let failures: Vec<_> = flushed.iter().filter(|hop| hop.endangers(&node.id)).collect();
    let was_flushed = flushed.iter().any(|hop| hop.lane.node.as_ref() == Some(&node.id));
    if failures.iter().any(|hop| !hop.lost) {
        Some(format!("its flush failed. {REMEDY}"))
    } else if !failures.is_empty() {
        Some("it may have lost files. See `nodeferry logs` if you need to, and run this again".to_owned())
    } else if may_hold_files(node) && !was_flushed && jobs.any(pulls_it) {
        Some(format!(
            "it cannot be flushed now ({}). {REMEDY}",
            node.reason.as_deref().unwrap_or("not running")
        ))
    } else {
        None
    }
}
