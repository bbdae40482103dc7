//! The nodes that nodeferry itself has launched and terminated.
//!
//! A provider soon forgets a node that has ended. With this, a flush can tell one that vanished
//! with its files from one that was terminated on purpose.

use std::collections::{BTreeSet, VecDeque};
use std::time::UNIX_EPOCH;

use nodeferry_base::Result;
use nodeferry_base::state::Record;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::{Cluster, Node, NodeId};

const FILE: &str = "history.json";
/// Of each kind. Beyond it the oldest are forgotten.
const MOST_NODES: usize = 5000;

/// Tells a node from a later one of the same name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeKey {
    pub id: NodeId,
    /// Seconds since the epoch.
    pub created: Option<u64>,
}

impl From<&Node> for NodeKey {
    fn from(node: &Node) -> Self {
        let created = node
            .created
            .and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Self {
            id: node.id.clone(),
            created: created.map(|time| time.as_secs()),
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct History {
    /// Those that `up` launched, and that were not terminated since.
    pub launched: VecDeque<NodeKey>,
    pub terminated: VecDeque<NodeKey>,
}

impl Record for History {
    const VERSION: u32 = 1;
}

impl Cluster {
    pub async fn history(&self) -> Result<History> {
        let path = self.folder()?.join(FILE);
        spawn_blocking(move || History::read(&path)).await?
    }

    pub(super) async fn note_launched(&self, nodes: &[Node]) {
        let keys: Vec<_> = nodes.iter().map(NodeKey::from).collect();
        self.change_history(|history| history.launched.extend(keys))
            .await;
    }

    pub(super) async fn note_terminated(&self, nodes: Vec<NodeKey>) {
        self.change_history(|history| {
            let ids: BTreeSet<_> = nodes.iter().map(|node| &node.id).collect();
            history.launched.retain(|node| !ids.contains(&node.id));
            history.terminated.extend(nodes);
        })
        .await;
    }

    /// The nodes are launched or terminated whatever happens here, so a failure only warns.
    async fn change_history(&self, change: impl FnOnce(&mut History) + Send + 'static) {
        let bounded = |history: &mut History| {
            change(history);
            for nodes in [&mut history.launched, &mut history.terminated] {
                nodes.drain(..nodes.len().saturating_sub(MOST_NODES));
            }
        };
        let changed = async {
            let path = self.folder()?.join(FILE);
            spawn_blocking(move || History::update(&path, bounded)).await?
        };
        if let Err(error) = changed.await {
            tracing::warn!("{error}");
        }
    }
}
