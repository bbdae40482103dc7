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
    /// The last flush of nodes that are about to be terminated.
    pub fn before_down(nodes: &[Node]) -> Self {
        Self { nodes: Some(nodes.iter().map(|node| node.id.clone()).collect()), leaving: true, jobs: None }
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
                Some(danger) => {
                    let error = format!(
                        "{danger}. Mend that and try again, or pass --force and lose what it has not sent"
                    );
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

/// Why a node is not safe to terminate. No word of a node is not word that it was flushed.
fn danger<'a>(
    mut jobs: impl Iterator<Item = &'a JobConfig>,
    node: &Node,
    flushed: &[Flushed],
) -> Option<String> {
    let addresses = || node.internal_addresses.iter().chain(&node.external_addresses);
    let pulls_it = |job: &JobConfig| match &job.from {
        Place::Node { nodes: Nodes::One(word), .. } => {
            word == node.id.as_str() || addresses().any(|own| own.to_string() == *word)
        }
        from => matches!(from, Place::Node { .. }),
    };
    let reason = node.reason.as_deref().unwrap_or("not running");
    let may_hold_files = match node.state {
        NodeState::Running => true,
        // Between two restarts of its container, unless it was never placed or never got its image.
        NodeState::Pending => addresses().next().is_some() && !reason.contains("Image"),
        NodeState::Terminated => false,
    };
    let was_flushed = flushed.iter().any(|hop| hop.lane.node.as_ref() == Some(&node.id));
    if flushed.iter().any(|hop| hop.endangers(&node.id)) {
        Some("its flush failed".to_owned())
    } else {
        (may_hold_files && !was_flushed && jobs.any(pulls_it))
            .then(|| format!("it cannot be flushed now ({reason})"))
    }
}
