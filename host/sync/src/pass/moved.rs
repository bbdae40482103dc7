//! Finds files that were moved while a pass ran, and so were seen under neither name.

use std::collections::HashSet;

use super::context::Pass;
use super::state::{Report, Sighting};
use super::trees::Ends;
use crate::{Entry, RelativePath, Result};

impl Pass<'_> {
    /// Scans the source once more, for files older than the pass that no round has dealt with.
    /// None if there are none. An empty list means that this scan was disturbed too.
    ///
    /// A move from a folder that was yet to be listed into one that had been leaves no trace, so a
    /// flush always looks.
    pub(super) fn find_moved(
        &self,
        ends: &mut Ends,
        report: &Report,
    ) -> Result<Option<Vec<RelativePath>>> {
        let sightings = &report.sightings;
        let is_needed = self.options.fsync || sightings.iter().any(Sighting::is_disturbed);
        let Some(first) = sightings.first().filter(|_| is_needed) else {
            return Ok(None);
        };
        let now = ends
            .source
            .scan(self.scope.widened().as_ref(), &self.options.excludes)?;
        let is_doubtful = ends.source.may_have_missed_a_move(&now)?;
        let vanished: HashSet<_> = sightings
            .iter()
            .flat_map(Sighting::vanished_inodes)
            .collect();
        let is_old = |entry: &Entry| {
            entry.status.modified < first.listing.survey.began
                || vanished.contains(&entry.status.inode)
        };
        let is_missed = |entry: &&Entry| {
            !entry.is_folder()
                && is_old(entry)
                && !sightings.iter().any(|sighting| sighting.has(entry))
        };
        let moved: Vec<_> = now
            .entries()
            .iter()
            .filter(is_missed)
            .map(|entry| entry.path.clone())
            .collect();
        Ok((is_doubtful || !moved.is_empty()).then_some(moved))
    }
}
