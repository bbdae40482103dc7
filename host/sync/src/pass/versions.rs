//! Carries the versions in `.nodeferry/` to and from a store, each folder of them by a pass of its own.
//!
//! A store is the last stop of a job's results, so it must hold what earlier hops have set aside. Such a
//! pass finds the private folders that are nested in its own, and carries those in turn.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use super::commit::in_store;
use super::context::Pass;
use super::options::{Options, Purpose, Scope};
use super::rules::{Deletion, may_delete};
use super::state::Report;
use crate::disk::commit::remove_records;
use crate::entry::Kind;
use crate::error::{Error, ErrorKind, Result};
use crate::exclude::Excludes;
use crate::kept::{
    CONFLICTS_FOLDER, INCOMPLETE_FOLDER, KEPT_FOLDERS, RECORDS_FOLDER, REPLACED_FOLDER,
    original_name,
};
use crate::links::Links;
use crate::listing::{Listing, Shape};
use crate::location::Location;
use crate::path::{PRIVATE_FOLDER, RelativePath, Subtrees};
use crate::report::Change;
use crate::wire::message::{Finish, Manner, Step};

/// For each path, the size of the longest version of it that the source keeps.
pub(super) type KeptSizes = HashMap<RelativePath, u64>;

/// `PARENT/.nodeferry/NAME`, at either end.
pub(super) struct KeptFolder {
    /// None is the root.
    parent: Option<RelativePath>,
    name: &'static str,
}

impl KeptFolder {
    fn path(&self) -> PathBuf {
        let parent = self
            .parent
            .as_ref()
            .map_or(Path::new(""), RelativePath::as_path);
        parent.join(PRIVATE_FOLDER).join(self.name)
    }

    /// A link in its place is not followed.
    fn within(&self, root: &Location) -> Location {
        root.join(self.path()).unfollowed()
    }

    /// Returns the path that `inner` is a version of. In `conflicts/`, its first name is a node's.
    fn original(&self, inner: &RelativePath) -> Option<RelativePath> {
        let inner = match self.name {
            CONFLICTS_FOLDER => inner.as_bytes().splitn(2, |&byte| byte == b'/').nth(1)?,
            _ => inner.as_bytes(),
        };
        let inner = original_name(inner);
        match &self.parent {
            Some(parent) => parent.join(inner).ok(),
            None => RelativePath::new(inner).ok(),
        }
    }

    /// Fails unless the whole way to it is free of links, since a pass follows those in its own path.
    fn check_way(&self, root: &Location) -> Result<()> {
        let path = self.path();
        let mut way = PathBuf::new();
        for name in &path {
            way.push(name);
            match root.join(&way).unfollowed().kind()? {
                Some(Kind::Folder) => {}
                None => break,
                Some(_) => {
                    let message =
                        format!("cannot write {path:?}: {way:?} is a file or a link; remove it");
                    return Err(Error::invalid(message));
                }
            }
        }
        Ok(())
    }
}

impl Pass<'_> {
    /// Returns the source's folders of versions that this pass is to carry.
    pub(super) fn kept_folders(&self, source: &Listing) -> Result<Vec<KeptFolder>> {
        // A pass that copies what is unfinished shares its source with one that has carried them.
        // What a node keeps is its own affair.
        let has_node = self.source.agent().or(self.destination.agent()).is_some();
        if self.store_side().is_none()
            || has_node
            || self.scope.takes_unfinished
            || source.survey.shape != Shape::Folder
        {
            return Ok(Vec::new());
        }
        let mut found = Vec::new();
        let root = source.survey.has_private_folder.then_some(None);
        for parent in root
            .into_iter()
            .chain(source.survey.private_folders.iter().cloned().map(Some))
        {
            let is_folder =
                |location: Location| Ok::<_, Error>(location.kind()? == Some(Kind::Folder));
            let private = KeptFolder {
                parent: parent.clone(),
                name: "",
            }
            .path()
            .components()
            .collect::<PathBuf>();
            if !self.source.is_store() && !self.source.join(private).unfollowed().is_folder() {
                continue;
            }
            for folder in KEPT_FOLDERS.map(|name| KeptFolder {
                parent: parent.clone(),
                name,
            }) {
                if is_folder(folder.within(self.source))? {
                    found.push(folder);
                }
            }
        }
        Ok(found)
    }

    pub(super) fn kept_sizes(&self, folders: &[KeptFolder]) -> Result<KeptSizes> {
        let mut sizes = KeptSizes::new();
        for folder in folders
            .iter()
            .filter(|folder| [REPLACED_FOLDER, CONFLICTS_FOLDER].contains(&folder.name))
        {
            for entry in folder
                .within(self.source)
                .scan(None, &Excludes::default())?
                .entries()
            {
                if let Some(path) = folder.original(&entry.path) {
                    let longest = sizes.entry(path).or_default();
                    *longest = entry.size().max(*longest);
                }
            }
        }
        Ok(sizes)
    }

    /// Copies the folders. Returns whether all that was in `replaced/` has arrived.
    pub(super) fn carry_kept(&self, folders: &[KeptFolder], report: &mut Report) -> Result<bool> {
        let mut have_replaced_arrived = true;
        for folder in folders {
            let way = if self.destination.is_store() {
                Ok(())
            } else {
                folder.check_way(self.destination)
            };
            let summary = match way.and_then(|()| self.over_kept(folder, |pass| pass.run())) {
                Ok(summary) => summary,
                // An unfinished copy is removed once its folder is whole.
                Err(error) if error.kind() == ErrorKind::SourceMissing => continue,
                Err(error)
                    if matches!(error.kind(), ErrorKind::Incomplete | ErrorKind::Invalid) =>
                {
                    have_replaced_arrived &= folder.name != REPLACED_FOLDER;
                    let summary = error.partial().cloned().unwrap_or_default();
                    report.failures.push(error);
                    summary
                }
                Err(error) => return Err(error),
            };
            if folder.name != RECORDS_FOLDER {
                report.summary.absorb_amounts(summary);
            }
        }
        Ok(have_replaced_arrived)
    }

    /// Returns what is outstanding in the folders, under the paths that those are versions of.
    pub(super) fn kept_changes(&self, folders: &[KeptFolder]) -> Result<Vec<Change>> {
        let selected = self.scope.widened();
        let mut changes = Vec::new();
        for folder in folders {
            let inside = match self.over_kept(folder, |pass| pass.outstanding()) {
                // If it has gone there is nothing to send, and a run reports any other such fault.
                Err(error)
                    if matches!(error.kind(), ErrorKind::SourceMissing | ErrorKind::Invalid) =>
                {
                    continue;
                }
                inside => inside?,
            };
            for change in inside {
                let path = folder.original(&change.path);
                let path =
                    path.filter(|path| selected.as_ref().is_none_or(|paths| paths.covers(path)));
                changes.extend(path.map(|path| Change { path, ..change }));
            }
        }
        Ok(changes)
    }

    /// Calls `work` with a pass over all of `folder`. It deletes nothing, and keeps links as they are.
    fn over_kept<T>(&self, folder: &KeptFolder, work: fn(&Pass<'_>) -> Result<T>) -> Result<T> {
        let source = &folder.within(self.source);
        let destination = &folder.within(self.destination);
        let purpose = if self.options.purpose == Purpose::Copy {
            Purpose::Copy
        } else {
            Purpose::Versions
        };
        let options = &Options {
            purpose,
            delete: false,
            links: Links::Keep,
            ..self.options.clone()
        };
        let ledger = &self.ledger.beside(destination)?;
        work(&Pass {
            source,
            destination,
            ledger,
            options,
            scope: &Scope::default(),
            ..*self
        })
    }

    /// Removes from a store's `incomplete/` what has since `arrived` whole. A disk does that as it commits.
    pub(super) fn discard_unfinished_copies(&self, arrived: &[RelativePath]) -> Result<()> {
        // What a node once left there may be of another attempt, and all that remains of it.
        if self.source.agent().is_some() {
            return Ok(());
        }
        self.discard_kept(INCOMPLETE_FOLDER, arrived)
    }

    /// Removes the records of checkpoints that have `gone` from the destination.
    pub(super) fn discard_records(&self, gone: &[RelativePath]) -> Result<()> {
        if self.destination.is_driver() {
            return remove_records(&self.destination.address, gone);
        }
        if self.destination.is_store() && self.source.identity().is_some() {
            let records = self.destination.join(PRIVATE_FOLDER).join(RECORDS_FOLDER);
            return in_store::remove_all(&records, &gone.iter().cloned().collect());
        }
        self.discard_kept(RECORDS_FOLDER, gone)
    }

    fn discard_kept(&self, name: &'static str, paths: &[RelativePath]) -> Result<()> {
        // Any folder above a path may be the one that keeps something of it.
        let mut by_parent = BTreeMap::<_, Vec<_>>::new();
        for path in paths {
            by_parent.entry(None).or_default().push(path.clone());
            for parent in path.ancestors() {
                let inside = RelativePath::new(&path.as_bytes()[parent.as_bytes().len() + 1..])?;
                by_parent.entry(Some(parent)).or_default().push(inside);
            }
        }
        for (parent, paths) in by_parent {
            let folder = KeptFolder { parent, name };
            self.discard_from(&folder, &paths.into_iter().collect())?;
        }
        Ok(())
    }

    /// Removes the copies of `paths` that we wrote in `folder`, unless the source still keeps them there.
    fn discard_from(&self, folder: &KeptFolder, paths: &Subtrees) -> Result<()> {
        let destination = folder.within(self.destination);
        let Some(ledger) = self.ledger.existing_beside(&destination)? else {
            return Ok(());
        };
        let at_source = folder.within(self.source);
        let mut stale: Vec<_> = ledger.update(|book| {
            book.paths()
                .filter(|path| paths.covers(path))
                .cloned()
                .collect()
        })?;
        stale.retain(|path| matches!(at_source.join(path.as_path()).unfollowed().kind(), Ok(None)));
        if stale.is_empty() {
            return Ok(());
        }
        stale.sort();
        let mut port = destination.port(self.cancel)?;
        let listing = port.scan(Some(&stale.iter().cloned().collect()), &Excludes::default())?;
        let steps: Vec<_> = ledger.update(|book| {
            let copies = stale.iter().rev().filter_map(|path| listing.get(path));
            let ours = copies.filter(|copy| {
                book.records(&copy.path)
                    .iter()
                    .any(|record| may_delete(Deletion::PruneCopy, Some(record), copy))
            });
            ours.map(Step::removal).collect()
        })?;
        port.begin(crate::random::id()?, Manner::default())?;
        port.apply(&steps)?;
        port.finish(&Finish::default())?;
        ledger.update(|book| stale.iter().for_each(|path| book.forget_all(path)))
    }
}
