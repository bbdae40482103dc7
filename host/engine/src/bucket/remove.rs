//! Deletes and prunes, at either end.

use std::collections::BTreeSet;
use std::sync::Arc;

use nodeferry_sync::{Destination, Finish, RelativePath, Step, Subtrees};

use super::compare::Verdict;
use super::download::apply;
use super::error::Result;
use super::record::{Delivery, End};
use super::round::Round;

impl Round<'_> {
    pub(super) fn delete_objects(&self, paths: &[RelativePath]) -> Result<()> {
        self.remove_markers_first(paths)?;
        paths.iter().try_for_each(|path| self.record.set(path, None))
    }

    pub(super) fn delete_files(&self, destination: &Arc<Destination>, paths: &[RelativePath]) -> Result<()> {
        self.remove_files(destination, paths)?.into_iter().try_for_each(|path| self.record.set(path, None))
    }

    pub(super) fn prune(&self, end: End, paths: &Subtrees) -> Result<()> {
        let present: BTreeSet<_> = self.present(end).into_iter().filter(|path| paths.covers(path)).collect();
        let mut doomed = Vec::new();
        for (path, verdict) in self.compare_all(&present)? {
            if verdict == Verdict::Differs && end == self.pass.source() {
                self.warn(format!("did not prune {path}: it has no verified copy"));
            } else {
                doomed.push(path.clone());
            }
        }
        // Remembered first, or a crash in between would have the next pass undo it.
        self.mark_pruned(end, paths)?;

        match end {
            End::Bucket => self.remove_markers_first(&doomed),
            End::Driver if doomed.is_empty() => Ok(()),
            End::Driver => {
                let destination = self.destination()?;
                self.remove_files(&destination, &doomed)?;
                Ok(destination.finish(&Finish::default())?)
            }
        }
    }

    pub(super) fn mark_pruned(&self, end: End, paths: &Subtrees) -> Result<()> {
        for path in self.record.paths(|path, _| paths.covers(path)) {
            self.record.change(&path, |delivery| Some(Delivery { pruned: Some(end), ..delivery? }))?;
        }
        self.record.save(true)
    }

    /// Keeps the record from growing with every checkpoint that both ends have pruned.
    pub(super) fn forget_what_both_ends_pruned(&self) -> Result<()> {
        if self.survey.selected.is_some() || !self.survey.driver.survey.failures.is_empty() {
            return Ok(());
        }
        let is_gone = |path: &RelativePath| {
            self.file(path).is_none()
                && !self.survey.objects.contains_key(path)
                && !self.pass.options.excludes.covers(path, false)
        };
        let gone = self.record.paths(|path, delivery| delivery.pruned.is_some() && is_gone(path));
        gone.iter().try_for_each(|path| self.record.set(path, None))
    }

    fn remove_markers_first(&self, paths: &[RelativePath]) -> Result<()> {
        let (markers, rest): (Vec<_>, Vec<_>) = paths.iter().partition(|path| self.is_marker(path));
        self.remove_objects(markers)?;
        self.remove_objects(rest)?;
        self.summary.lock().deleted += paths.len() as u64;
        Ok(())
    }

    pub(super) fn remove_objects<'p>(&self, paths: impl IntoIterator<Item = &'p RelativePath>) -> Result<()> {
        let keys: Vec<_> = paths.into_iter().map(|path| self.survey.key(path)).collect::<Result<_>>()?;
        self.workers.wait(self.store.delete(&keys))
    }

    /// Removes those that are still as they were surveyed, and the folders that this leaves empty.
    /// Returns the files that went.
    fn remove_files<'p>(
        &self,
        destination: &Arc<Destination>,
        paths: &'p [RelativePath],
    ) -> Result<Vec<&'p RelativePath>> {
        let (markers, rest): (Vec<_>, Vec<_>) = paths.iter().partition(|path| self.is_marker(path));
        let mut removed = Vec::new();
        for path in markers.into_iter().chain(rest) {
            self.workers.check()?;
            let Some(entry) = self.survey.driver.get(path) else { continue };
            let step = Step::Remove { path: path.clone(), stamp: entry.status.copy_stamp() };
            if self.tolerate(path, apply(destination, &step))? == Some(true) {
                removed.push(path);
            }
        }
        let folders: BTreeSet<_> = removed.iter().flat_map(|path| path.ancestors()).collect();
        for folder in folders.iter().rev() {
            self.tolerate(folder, apply(destination, &Step::RemoveFolder(folder.clone())))?;
        }
        self.summary.lock().deleted += removed.len() as u64;
        Ok(removed)
    }

    fn is_marker(&self, path: &RelativePath) -> bool {
        let marks = |folder: &RelativePath, name: &str| {
            folder.join(name.as_bytes()).is_ok_and(|marker| marker == *path)
        };
        path.ancestors().any(|folder| self.pass.scope.holds.markers(&folder).any(|name| marks(&folder, name)))
    }
}
