//! Terminates nodes, but none whose files a flush has not saved.

use nodeferry_base::{Error, Result};
use nodeferry_cluster::config::JobConfig;
use nodeferry_cluster::place::{Nodes, Place};
use nodeferry_cluster::{Cluster, Node, NodeId};
use serde::{Deserialize, Serialize};

use crate::flush::{Flush, Flushed};
use crate::state::accounts::may_hold_files;

/// The nodes that a user has chosen to terminate. No other is, even if it has appeared since.
#[derive(Default)]
pub struct Down {
    pub nodes: Vec<Node>,
    /// Nodes that were named, and that the provider no longer lists. Their jobs may owe an upload.
    pub gone: Vec<NodeId>,
    /// Whether what belongs to the cluster as a whole goes too.
    pub is_whole: bool,
    /// With no flush.
    pub force: bool,
}

pub struct Downed {
    pub flushed: Vec<Flushed>,
    pub fates: Vec<Fate>,
    /// How the removal of the rest of the cluster went.
    pub rest: Result<()>,
}

/// What became of a node that was to be terminated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fate {
    pub id: NodeId,
    pub terminated: bool,
    pub error: Option<String>,
}

impl Down {
    /// Has `flush` flush the nodes, wherever their jobs run, and terminates those that it shows to be safe.
    pub async fn run<F>(self, cluster: &Cluster, flush: impl FnOnce(Flush) -> F) -> Result<Downed>
    where
        F: Future<Output = Result<Vec<Flushed>>>,
    {
        let ids: Vec<_> = self
            .nodes
            .iter()
            .map(|node| node.id.clone())
            .chain(self.gone)
            .collect();
        let mut flushed = Vec::new();
        // Even with no node left, an upload may be owed, or a loss be yet to report.
        if !self.force && (self.is_whole || !ids.is_empty()) {
            let last = Flush {
                nodes: Some(ids),
                leaving: true,
                whole_cluster: self.is_whole,
                jobs: None,
            };
            flushed = flush(last).await.map_err(Self::stopped_by)?;
        }

        let config = cluster.config();
        let mut safe = Vec::new();
        let mut fates = Vec::new();
        for node in self.nodes {
            match danger(config.sync.values(), &node, &flushed).filter(|_| !self.force) {
                None => safe.push(node),
                error => fates.push(Fate {
                    id: node.id,
                    terminated: false,
                    error,
                }),
            }
        }
        for termination in cluster.terminate(&safe).await? {
            let error = termination.result.err().map(|error| error.to_string());
            fates.push(Fate {
                id: termination.id,
                terminated: error.is_none(),
                error,
            });
        }

        let is_clean = fates.iter().all(|fate| fate.terminated)
            && flushed.iter().all(|hop| hop.error.is_none());
        let is_whole = self.is_whole && config.selection.selector.is_none();
        let rest = if is_clean && is_whole {
            cluster.destroy().await
        } else {
            Ok(())
        };
        Ok(Downed {
            flushed,
            fates,
            rest,
        })
    }

    /// Says of an error that it came before any node was terminated.
    pub fn stopped_by(error: Error) -> Error {
        error.context("nothing was terminated (--force skips the flush)")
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
        Place::Node {
            nodes: Nodes::One(word),
            ..
        } => {
            let mut addresses = node
                .internal_addresses
                .iter()
                .chain(&node.external_addresses);
            word == node.id.as_str() || addresses.any(|own| own.to_string() == *word)
        }
        from => matches!(from, Place::Node { .. }),
    };
    let failures: Vec<_> = flushed
        .iter()
        .filter(|hop| hop.endangers(&node.id))
        .collect();
    let was_flushed = flushed
        .iter()
        .any(|hop| hop.lane.node.as_ref() == Some(&node.id));
    if failures.iter().any(|hop| !hop.lost) {
        Some(format!("its flush failed. {REMEDY}"))
    } else if !failures.is_empty() {
        Some(
            "it may have lost files. See `nodeferry logs` if you need to, and run this again"
                .to_owned(),
        )
    } else if may_hold_files(node) && !was_flushed && jobs.any(pulls_it) {
        Some(format!(
            "it cannot be flushed now ({}). {REMEDY}",
            node.reason.as_deref().unwrap_or("not running")
        ))
    } else {
        None
    }
}
