//! What a caller asks of a pass.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{fanout::Seat, likeness::Earlier, peers::Peers};
use crate::Digest;
use crate::Seen;
use crate::{Excludes, Holds, Links, Listing, Memory, RelativePath, Space, Subtrees, Throttle};

/// What carries file data to or from a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Route {
    /// Starts on exec, moves to a shorter way if one is open, and back if that breaks.
    #[default]
    Auto,
    /// The transport's own stream. The agent opens no port.
    Exec,
    /// TLS straight to the node, or an error.
    Direct,
}

/// Who a pass is for, which decides how much care it takes of what the destination holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    /// One `cp` or `sync`, which does as it is told.
    #[default]
    Copy,
    /// A job, which nobody watches. `delete` removes only what the job wrote, and only once nothing
    /// else of the source is outstanding.
    Job,
    /// A job that brings results home. Besides, no version gives way to a lesser one without being kept.
    Results,
    /// A later hop of such a job. It keeps only the versions that the earlier hop has not.
    Onward,
    /// A pass over the versions that a job has kept. It keeps only those of an earlier source.
    Versions,
    /// A restore. All that it replaces is kept, and so is whatever else a group's folder holds.
    Restore,
}

impl Purpose {
    pub(super) fn keeps_replaced(self) -> bool {
        matches!(self, Self::Results | Self::Onward | Self::Versions)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub purpose: Purpose,
    pub links: Links,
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
    pub peers: Option<Peers>,
    /// Bounds what listings hold.
    pub memory: Option<Memory>,
    /// If other passes send the same source to other nodes at the same time.
    pub fanout: Option<Seat>,
}

impl Options {
    /// Whether data may go around the host. A limit on bandwidth can be kept only where it does not.
    pub(super) fn may_bypass(&self) -> bool {
        self.route == Route::Auto && self.throttle.is_none()
    }

    /// Whether `delete` removes all that the source lacks, and not only what it once delivered.
    pub(super) fn is_mirror(&self) -> bool {
        self.purpose == Purpose::Copy && self.peers.is_none()
    }
}

/// The part of the source that a pass is about.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Each stands for all that is in it, and need not exist. None is everything.
    pub paths: Option<Vec<RelativePath>>,
    /// Folders that are finished, whatever the holds say. Each appears all at once.
    pub groups: Vec<RelativePath>,
    pub holds: Holds,
    /// Copies what is still held to `.nodeferry/incomplete/`.
    pub copies_incomplete: bool,
    /// Copies a file even in the middle of its save, as a pass into that folder must.
    pub takes_unfinished: bool,
    /// These are neither copied nor deleted, and stay outstanding.
    pub skipped: Subtrees,
    /// So does any file of more bytes than this.
    pub largest_file: Option<u64>,
    /// Unfinished checkpoints that a later, whole one has made needless. No deletion waits for these.
    pub overtaken: Subtrees,
    /// The hash that a file must have, to get its name on a disk.
    pub hashes: Arc<HashMap<RelativePath, Digest>>,
    /// Where to look for files like the new ones, if that is not the destination.
    pub earlier: Option<Earlier>,
    /// What the source's watcher has just seen. It may spare the first scan.
    pub seen: Seen,
    /// The source's listing, if it is a single file that the caller has just looked at. That spares it too.
    pub single: Option<Listing>,
}

impl Scope {
    pub fn skips(&self, path: &RelativePath, size: u64) -> bool {
        self.skipped.covers(path) || self.largest_file.is_some_and(|most| size > most)
    }

    /// The paths to scan: a folder that moves only whole is scanned whole.
    pub fn widened(&self) -> Option<Subtrees> {
        self.paths
            .as_ref()
            .map(|paths| self.holds.widen(paths, &self.groups))
    }
}
