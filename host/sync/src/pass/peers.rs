//! The living nodes that feed one destination.

use std::collections::HashSet;
use std::sync::Arc;

use crate::NodeIdentity;

/// Cheap to clone, since each of them has a pass that needs them all.
#[derive(Clone, Debug, Default)]
pub struct Peers(Arc<(HashSet<NodeIdentity>, Vec<u64>)>);

impl Peers {
    pub fn contains(&self, node: &NodeIdentity) -> bool {
        self.0.0.contains(node)
    }

    pub(super) fn are_several(&self) -> bool {
        self.0.0.len() > 1
    }

    /// Returns the [`tag`] of each.
    pub(super) fn tags(&self) -> &[u64] {
        &self.0.1
    }
}

impl FromIterator<NodeIdentity> for Peers {
    fn from_iter<I: IntoIterator<Item = NodeIdentity>>(nodes: I) -> Self {
        let nodes = HashSet::from_iter(nodes);
        let tags = nodes.iter().map(|node| tag(Some(node))).collect();
        Self(Arc::new((nodes, tags)))
    }
}

/// Marks the partial files of one source.
pub(super) fn tag(node: Option<&NodeIdentity>) -> u64 {
    node.map_or(0, |node| {
        crc32fast::hash(format!("{}/{}", node.name, node.instance).as_bytes()).into()
    })
}
