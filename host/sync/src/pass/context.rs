//! The two ends of a pass, and all that a caller gives it.

use super::options::{Options, Scope};
use crate::{Cancel, Ledger, Location, Progress, Room, Space};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Source,
    Destination,
}

/// If the source is a single file, the destination names its copy.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub source: &'a Location,
    pub destination: &'a Location,
    /// The destination's.
    pub ledger: &'a Ledger,
    pub options: &'a Options,
    pub scope: &'a Scope,
    pub progress: &'a Progress,
    pub cancel: &'a Cancel,
}

impl Pass<'_> {
    /// Returns the end that is a store, if one is. Of two, it is the destination.
    pub(super) fn store_side(&self) -> Option<Side> {
        if self.destination.is_store() {
            Some(Side::Destination)
        } else {
            self.source.is_store().then_some(Side::Source)
        }
    }

    /// Returns an empty booking, if the destination's disk is limited.
    pub(super) fn room(&self) -> Option<Room> {
        self.options
            .space
            .as_ref()
            .filter(|_| self.destination.is_driver())
            .map(Space::room)
    }
}
