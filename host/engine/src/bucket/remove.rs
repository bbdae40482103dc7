//! Deletes and prunes, at either end.

use std::collections::BTreeSet;
use std::sync::Arc;

use nodeferry_sync::{Destination, Finish, Manner, RelativePath, Step, Subtrees};

use super::compare::Verdict;
use super::delivery::{Author, Delivery, End};
use super::download::apply;
use super::error::{Error, Result};
use super::layout::{self, Form};
use super::plan::Paths;
use super::round::Round;
use super::survey::Stored;

impl Round<'_> {
    /// Whether a pass wrote what the destination has at `path`, and nobody has changed it since.
    pub(super) fn is_ours(&self, path: &RelativePath) -> Result<bool> {
        let end = self.pass.destination();
        let Some(delivery) = self.record.get(path).filter(|delivery| delivery.author == Author::Us(end))
        else {
            return Ok(false);
        };
        if end == End::Bucket {
            return Ok(self.survey.objects.get(path).is_some_and(|stored| delivery.is_of(stored)));
        }
        match self.survey.driver.get(path).map(|entry| self.is_as_delivered(entry, &delivery)) {
            None | Some(Err(Error::Sync(_))) => Ok(false),
            Some(answer) => answer,
        }
    }

    /// Whether the object at `path` was sent from the driver's folder as it is now, and not before a user
    /// cleared the disk and the folder was made anew.
    pub(super) fn is_from_this_folder(&self, path: &RelativePath) -> bool {
        let now = self.survey.driver.survey.incarnation.folder;
        self.record
            .get(path)
            .is_some_and(|delivery| delivery.folder.zip(now).is_none_or(|(then, now)| then == now))
    }

    /// Leaves out the folders whose marker would stay behind, and then vouch for what is gone. A marker
    /// among `sources` vouches for the source's folder, which is what remains.
    pub(super) fn without_marked_folders(
        &self,
        end: End,
        mut doomed: Vec<RelativePath>,
        sources: &Paths,
    ) -> Vec<RelativePath> {
        let folders: BTreeSet<_> = doomed.iter().flat_map(RelativePath::ancestors).collect();
        let stays = |marker: RelativePath| {
            self.describe(end, &marker).is_some()
                && doomed.binary_search(&marker).is_err()
                && !sources.contains_key(&marker)
        };
        let marked: Subtrees =
            folders.into_iter().filter(|folder| self.markers_of(folder).any(stays)).collect();
        doomed.retain(|path| !marked.covers(path));
        doomed
    }

    pub(super) fn delete_objects(&self, paths: &[RelativePath]) -> Result<()> {
        self.remove_objects(paths)?;
        paths.iter().try_for_each(|path| self.record.set(path, None))
    }

    pub(super) fn delete_files(&self, destination: &Arc<Destination>, paths: &[RelativePath]) -> Result<()> {
        self.remove_files(destination, paths)?.into_iter().try_for_each(|path| self.record.set(path, None))
    }

    pub(super) fn prune(&self, end: End, paths: &Subtrees) -> Result<()> {
        let mut present = self.present(end);
        present.retain(|path, _| paths.covers(path));
        let mut doomed = Vec::new();
        for (path, verdict) in self.compare_all(&present)? {
            if end == self.pass.source() && verdict == Verdict::Differs {
                self.warn(format!("did not prune {path}: it has no verified copy"));
            } else if end == self.pass.destination() && !self.is_ours(path)? {
                self.warn(format!("did not prune {path}: this job has no record of writing that version"));
            } else {
                doomed.push(path.clone());
            }
        }
        let doomed = self.without_marked_folders(end, doomed, &Paths::new());
        // Remembered first, or a crash in between would have the next pass undo it.
        self.mark_pruned(end, paths)?;
        if doomed.is_empty() {
            return Ok(());
        }

        if end == End::Driver {
            let destination = self.destination()?;
            self.remove_files(&destination, &doomed)?;
            return Ok(destination.finish(&Finish::default())?);
        }
        if end == self.pass.source() {
            // The driver's copies are about to be the only ones.
            let manner = Manner { single: self.survey.is_single(), durable: true, ..Manner::default() };
            Destination::open(self.pass.driver, manner)?.finish(&Finish::default())?;
        }
        self.remove_objects(&doomed)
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
            self.survey.driver.get(path).is_none()
                && !self.survey.objects.contains_key(path)
                && !self.pass.options.excludes.covers(path, false)
        };
        let gone = self.record.paths(|path, delivery| delivery.pruned.is_some() && is_gone(path));
        gone.iter().try_for_each(|path| self.record.set(path, None))
    }

    /// Removes markers first. A shadowed object goes before the one that shadows it, or it would come back.
    fn remove_objects(&self, paths: &[RelativePath]) -> Result<()> {
        let is_anyones = self.pass.options.delete && !self.pass.removes_only_its_own();
        let mut shadowed = Vec::new();
        for path in paths {
            let ours = self.record.get(path).and_then(|delivery| delivery.shadows);
            let goes = |older: &&Stored| is_anyones || ours.as_ref() == Some(&older.object.version);
            shadowed.extend(self.survey.objects_at(path).skip(1).filter(goes).map(|older| older.key.clone()));
        }
        let keys = |paths: Vec<&RelativePath>| {
            paths
                .into_iter()
                .filter_map(|path| self.survey.objects.get(path))
                .map(|stored| stored.key.clone())
                .collect()
        };
        let (markers, rest): (Vec<_>, Vec<_>) = paths.iter().partition(|path| self.is_marker(path));
        self.workers.wait(self.store.delete(&shadowed))?;
        self.remove_keys(keys(markers))?;
        self.remove_keys(keys(rest))?;
        self.summary.lock().deleted += paths.len() as u64;
        Ok(())
    }

    /// Also removes the objects that spell out their names.
    pub(super) fn remove_keys(&self, keys: Vec<String>) -> Result<()> {
        let spellings: Vec<_> = keys.iter().filter_map(|key| layout::spelling_key(key)).collect();
        self.workers.wait(self.store.delete(&keys))?;
        self.workers.wait(self.store.delete(&spellings))
    }

    /// Removes those that are still as they were surveyed, and the folders that this leaves empty.
    /// Returns the paths that went.
    fn remove_files<'p>(
        &self,
        destination: &Arc<Destination>,
        paths: &'p [RelativePath],
    ) -> Result<Vec<&'p RelativePath>> {
        let (markers, rest): (Vec<_>, Vec<_>) = paths.iter().partition(|path| self.is_marker(path));
        let mut removed = Vec::new();
        // In reverse, so that a folder comes after what is in it.
        for path in markers.into_iter().chain(rest.into_iter().rev()) {
            self.workers.check()?;
            let step = match self.survey.driver.get(path) {
                Some(entry) if entry.is_folder() => Step::RemoveFolder(path.clone()),
                Some(entry) => Step::Remove { path: path.clone(), stamp: entry.status.copy_stamp() },
                None => continue,
            };
            if self.tolerate(path, apply(destination, &step))? == Some(true) {
                removed.push(path);
            }
        }
        let has_own_object = |folder: &RelativePath| {
            self.survey.objects.get(folder).is_some_and(|stored| stored.form == Form::Folder)
                && paths.binary_search(folder).is_err()
        };
        let folders: BTreeSet<_> = removed.iter().flat_map(|path| path.ancestors()).collect();
        for folder in folders.iter().rev().filter(|folder| !has_own_object(folder)) {
            self.tolerate(folder, apply(destination, &Step::RemoveFolder(folder.clone())))?;
        }
        self.summary.lock().deleted += removed.len() as u64;
        Ok(removed)
    }

    fn markers_of(&self, folder: &RelativePath) -> impl Iterator<Item = RelativePath> {
        self.pass.scope.holds.markers(folder).filter_map(|name| folder.join(name.as_bytes()).ok())
    }

    fn is_marker(&self, path: &RelativePath) -> bool {
        path.ancestors().any(|folder| self.markers_of(&folder).any(|marker| marker == *path))
    }
}
