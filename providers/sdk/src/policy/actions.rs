//! Short ways to make actions.

use super::{Action, Hold, Hop, Path, Place, Prune, SettledFolder, Transfer};
use crate::NodeId;

fn strings(items: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}

impl Transfer {
    /// Everything outstanding on a hop, for every node.
    pub fn over(hop: Hop) -> Self {
        Self {
            hop,
            node: None,
            paths: None,
            group: false,
            urgent: false,
            force: false,
            extra: Vec::new(),
        }
    }

    /// Only for this node. Takes an event's optional node as it is.
    pub fn node(self, node: impl Into<Option<NodeId>>) -> Self {
        Self {
            node: node.into(),
            ..self
        }
    }

    /// Only these paths. A folder stands for all that is in it.
    pub fn paths(self, paths: impl IntoIterator<Item = impl Into<Path>>) -> Self {
        Self {
            paths: Some(strings(paths)),
            ..self
        }
    }

    /// Only these finished folders, each of which appears all at once.
    pub fn groups(self, folders: impl IntoIterator<Item = impl Into<Path>>) -> Self {
        Self {
            group: true,
            ..self.paths(folders)
        }
    }

    /// In the queue that never waits for bulk data.
    pub fn urgent(self) -> Self {
        Self {
            urgent: true,
            ..self
        }
    }

    /// Ahead of the pass under way, which starts again afterwards.
    pub fn force(self) -> Self {
        Self {
            force: true,
            ..self
        }
    }
}

impl Hold {
    /// Holds back the folders that match a glob, until a file named as one of `markers` is in them.
    pub fn new(
        folders: impl Into<String>,
        markers: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            folders: folders.into(),
            markers: strings(markers),
            extra: Vec::new(),
        }
    }
}

impl Prune {
    pub fn new(
        places: impl Into<Vec<Place>>,
        paths: impl IntoIterator<Item = impl Into<Path>>,
    ) -> Self {
        Self {
            places: places.into(),
            paths: strings(paths),
            extra: Vec::new(),
        }
    }
}

impl From<Transfer> for Action {
    fn from(transfer: Transfer) -> Self {
        Self::Transfer(transfer)
    }
}

impl From<Hold> for Action {
    fn from(hold: Hold) -> Self {
        Self::Hold(hold)
    }
}

impl From<Prune> for Action {
    fn from(prune: Prune) -> Self {
        Self::Prune(prune)
    }
}

impl SettledFolder {
    /// Whether it is finished only in that it stood still, as a save that crashed does too.
    pub fn is_unproven(&self) -> bool {
        self.extra.iter().any(|(key, _)| key == "unproven")
    }

    /// Whether it is a checkpoint of one file, and no folder.
    pub fn is_file(&self) -> bool {
        self.extra.iter().any(|(key, _)| key == "file")
    }
}

impl super::Hint {
    /// The value that came with it, if any did.
    pub fn value(&self) -> Option<crate::Value> {
        let (_, json) = self.extra.iter().find(|(key, _)| key == "value")?;
        serde_json::from_str(json).ok()
    }
}
