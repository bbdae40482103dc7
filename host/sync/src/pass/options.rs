//! What a caller asks of a pass.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Excludes, Holds, NodeIdentity, RelativePath, Space, Subtrees, Throttle};

/// What carries file data to or from a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Route {
    /// Starts on exec, moves to direct if that connects, and back if it breaks.
    #[default]
    Auto,
    /// The transport's own stream. The agent opens no port.
    Exec,
    /// TLS straight to the node, or an error.
    Direct,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub excludes: Excludes,
    /// Removes from the destination what the source does not have.
    pub delete: bool,
    /// Compares content, even where the stamps say that nothing changed.
    pub checksum: bool,
    /// Returns only when the destination, with all that earlier passes wrote, is on stable storage.
    pub fsync: bool,
    pub route: Route,
    pub throttle: Option<Throttle>,
    /// Bounds what is written on the driver.
    pub space: Option<Arc<Space>>,
    /// The living nodes, if many feed this destination. Each path then has an owner: another
    /// node's version goes to the conflicts folder, and `delete` removes only the source's own.
    pub peers: Option<Vec<NodeIdentity>>,
}

/// The part of the source that a pass is about.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Each stands for all that is in it, and need not exist. None is everything.
    pub paths: Option<Vec<RelativePath>>,
    /// Folders that are finished, whatever the holds say. Each appears all at once.
    pub groups: Vec<RelativePath>,
    pub holds: Holds,
    /// Copies the folders that are still held to `.nodeferry/incomplete/`.
    pub salvage: bool,
}

impl Scope {
    /// The paths to scan: a folder that moves only whole is scanned whole.
    pub fn widened(&self) -> Option<Subtrees> {
        self.paths.as_ref().map(|paths| self.holds.widen(paths, &self.groups))
    }
}
