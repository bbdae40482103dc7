//! One entry of the record: what is known of one path.

use nodeferry_sync::Stamp;
use serde::{Deserialize, Serialize};

use super::layout::Form;
use super::store::Version;
use super::survey::Stored;

/// One end of a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum End {
    Driver,
    Bucket,
}

/// Who made a copy, and so whether pruning and a job's `delete` may remove it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Author {
    /// A pass with this record wrote the copy at that end.
    Us(End),
    /// The copy was found there, with the right content.
    Other,
    /// A pass wrote it, but the record may have lost a later `pruned` mark. It is ours again once a
    /// pass sees the path at both ends.
    Unconfirmed,
}

/// A version of an object, and the content that it has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Delivery {
    pub(super) form: Form,
    pub(super) version: Version,
    pub(super) size: u64,
    /// BLAKE3.
    pub(super) hash: [u8; 32],
    pub(super) mode: Option<u32>,
    /// Of the driver's file with that content. None if it cannot be trusted to change with it.
    pub(super) stamp: Option<Stamp>,
    /// The mount under which that file may have been only in memory. After a power cut it can have
    /// the same stamp, and other bytes. None once it has been read under a later mount.
    pub(super) cached_in: Option<Stamp>,
    /// The birth of the driver's folder at the time, if that is known. A new one is a new source.
    pub(super) folder: Option<Stamp>,
    /// The object's own time in milliseconds, when it was downloaded. A new mode changes only this.
    pub(super) written_at: Option<u64>,
    pub(super) author: Author,
    /// The version of the file that we wrote at this path, before it became a link.
    pub(super) shadows: Option<Version>,
    /// The end that lacks it on purpose.
    pub(super) pruned: Option<End>,
}

impl Delivery {
    pub(super) fn is_of(&self, stored: &Stored) -> bool {
        let object = &stored.object;
        !object.version.as_str().is_empty()
            && (self.form, &self.version, self.size) == (stored.form, &object.version, object.size)
    }
}
