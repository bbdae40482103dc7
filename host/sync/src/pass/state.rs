//! What the rounds of one pass have come to so far.

use crate::{Entry, Error, Listing, RelativePath, Result, Subtrees, Summary, Timestamp};

#[derive(Default)]
pub(super) struct Report {
    pub(super) summary: Summary,
    pub(super) failures: Vec<Error>,
    /// The paths that need another round.
    pub(super) again: Vec<RelativePath>,
    /// Whether deletions were put off until the whole scope has been scanned again.
    pub(super) rescan: bool,
    /// The files that the current round found gone.
    pub(super) vanished: Vec<RelativePath>,
    /// The files that have reached a destination which cannot rename.
    pub(super) arrived: Vec<RelativePath>,
    pub(super) sightings: Vec<Sighting>,
    /// The mode and time for the destination, if this pass made it.
    pub(super) root: Option<(u32, Timestamp)>,
}

impl Report {
    /// Runs `work` on a new report, and returns its summary: as such, or inside the error.
    pub(super) fn of(work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Summary> {
        let mut report = Self::default();
        match work(&mut report) {
            Err(error) => Err(error.after(report.summary)),
            Ok(()) if report.failures.is_empty() => Ok(report.summary),
            Ok(()) => Err(Error::incomplete(&report.failures, report.summary)),
        }
    }
}

/// What one round saw of the source.
pub(super) struct Sighting {
    pub(super) listing: Listing,
    /// The listed files that were gone when their turn came.
    pub(super) vanished: Subtrees,
}

impl Sighting {
    pub(super) fn is_disturbed(&self) -> bool {
        self.listing.survey.shifted || !self.vanished.is_empty()
    }

    pub(super) fn has(&self, entry: &Entry) -> bool {
        self.listing
            .get(&entry.path)
            .is_some_and(|seen| seen.status.inode == entry.status.inode)
            && !self.vanished.covers(&entry.path)
    }

    pub(super) fn vanished_inodes(&self) -> impl Iterator<Item = u64> {
        self.vanished
            .iter()
            .filter_map(|path| Some(self.listing.get(path)?.status.inode))
    }
}
