//! Copies the folders in `.nodeferry/` that hold results, each by a pass of its own.
//!
//! Such a pass finds the private folders nested in its own, and copies those in turn.

use std::path::PathBuf;
use std::sync::Arc;

use nodeferry_sync::{
    CONFLICTS_FOLDER, Change, Destination, ErrorKind, Kind, Links, Location, Options, PRIVATE_FOLDER,
    REPLACED_FOLDER, RelativePath, Scope, Step, Summary,
};

use super::download::apply;
use super::error::{Error, Result};
use super::layout::KEPT_FOLDERS;
use super::round::{Round, incomplete};
use super::{Bucket, Pass};

/// `PARENT/.nodeferry/NAME`, at either end.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct KeptFolder {
    /// None is the root.
    pub(super) parent: Option<RelativePath>,
    pub(super) name: &'static str,
}

impl KeptFolder {
    fn path(&self) -> PathBuf {
        let parent = self.parent.as_ref().map_or_else(PathBuf::new, |parent| parent.as_path().to_owned());
        parent.join(PRIVATE_FOLDER).join(self.name)
    }

    pub(super) fn on_driver(&self, pass: &Pass) -> PathBuf {
        pass.driver.join(self.path())
    }

    /// The path that `inner` in this folder is a version of. In `conflicts/`, its first name is a node's.
    fn original(&self, inner: &RelativePath) -> Option<RelativePath> {
        let inner = match self.name {
            CONFLICTS_FOLDER => inner.as_bytes().splitn(2, |&byte| byte == b'/').nth(1)?,
            _ => inner.as_bytes(),
        };
        self.parent.as_ref().map_or_else(|| RelativePath::new(inner), |parent| parent.join(inner)).ok()
    }

    pub(super) fn in_bucket(&self, pass: &Pass) -> Result<Bucket> {
        let path = self.path();
        let joined = path.to_str().and_then(|name| pass.bucket.join(name).ok());
        joined.ok_or_else(|| {
            incomplete(format!(
                "a bucket cannot name the kept versions in {path:?}; rename the folder that holds them"
            ))
        })
    }
}

impl Round<'_> {
    /// Those that the driver has in one folder. A link in their place is not followed.
    pub(super) fn kept_on_driver(&self, parent: Option<&RelativePath>) -> Vec<KeptFolder> {
        let is_folder = |path: &std::path::Path| Location::driver(path).unfollowed().is_folder();
        let folders = KEPT_FOLDERS.map(|name| KeptFolder { parent: parent.cloned(), name });
        if self.survey.is_single() || !folders[0].on_driver(self.pass).parent().is_some_and(is_folder) {
            return Vec::new();
        }
        folders.into_iter().filter(|folder| is_folder(&folder.on_driver(self.pass))).collect()
    }

    /// Whether an earlier hop has set a version of `path` aside, or `path` is such a version itself.
    pub(super) fn driver_keeps_versions_of(&self, path: &RelativePath) -> bool {
        let has_version = |folder: KeptFolder| {
            let inner =
                folder.parent.as_ref().and_then(|parent| path.as_path().strip_prefix(parent.as_path()).ok());
            let holds = |top: PathBuf| top.join(inner.unwrap_or(path.as_path())).symlink_metadata().is_ok();
            let top = folder.on_driver(self.pass);
            match folder.name {
                CONFLICTS_FOLDER => {
                    top.read_dir().into_iter().flatten().flatten().any(|node| holds(node.path()))
                }
                name => name == REPLACED_FOLDER && holds(top),
            }
        };
        self.pass.driver.iter().any(|name| name == PRIVATE_FOLDER)
            || self.kept_in_root_and(&Vec::from_iter(path.ancestors())).into_iter().any(has_version)
    }

    fn kept_in_root_and(&self, parents: &[RelativePath]) -> Vec<KeptFolder> {
        let parents = [None].into_iter().chain(parents.iter().map(Some));
        parents.flat_map(|parent| self.kept_on_driver(parent)).collect()
    }

    /// What an upload would send from them, under the paths in the scope that they are versions of.
    pub(super) fn kept_changes(&self) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        for folder in self.kept_in_root_and(&self.survey.driver.survey.private_folders) {
            let inside = match self.within(&folder, |pass| pass.outstanding()) {
                // If it is gone there is nothing to send, and the upload reports any other fault.
                Err(Error::Sync(error)) if !error.is_cancelled() => continue,
                inside => inside?,
            };
            for change in inside {
                let path = folder.original(&change.path).filter(|path| self.survey.covers(path));
                changes.extend(path.map(|path| Change { path, ..change }));
            }
        }
        Ok(changes)
    }

    /// Uploads those of the root and of `parents`.
    pub(super) fn upload_kept(&self, parents: &[RelativePath]) -> Result<()> {
        if self.is_salvage() {
            return Ok(());
        }
        let mut replaced_arrived = self.replaced_arrived.lock();
        for folder in self.kept_in_root_and(parents) {
            let arrived = self.copy_kept(&folder)?;
            *replaced_arrived &= arrived || folder.name != REPLACED_FOLDER;
        }
        Ok(())
    }

    pub(super) fn download_kept(&self, destination: &Arc<Destination>) -> Result<()> {
        if self.is_salvage() {
            return Ok(());
        }
        for folder in &self.survey.kept {
            match self.make_parent(destination, folder) {
                Ok(()) => _ = self.copy_kept(folder)?,
                Err(Error::Sync(failure)) => self.fail(failure),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Such a pass shares its source with the pass that began it, which has copied the kept folders.
    fn is_salvage(&self) -> bool {
        self.pass.scope.takes_unfinished
    }

    /// Fails unless the whole way to `folder` is free of links: a pass follows those in its own path.
    fn make_parent(&self, destination: &Arc<Destination>, folder: &KeptFolder) -> Result<()> {
        let path = folder.path();
        let steps: Vec<_> = path.ancestors().filter(|step| !step.as_os_str().is_empty()).collect();
        for step in steps.into_iter().rev() {
            match Location::driver(self.pass.driver.join(step)).unfollowed().kind()? {
                Some(Kind::Folder) => {}
                None => break,
                Some(_) => {
                    return Err(incomplete(format!(
                        "cannot write {path:?}: {step:?} is a file or a link; remove it"
                    )));
                }
            }
        }
        for path in folder.parent.iter().flat_map(|parent| parent.ancestors().chain([parent.clone()])) {
            apply(destination, &Step::MakeFolder { path, mode: 0o777 })?;
        }
        Ok(())
    }

    /// Returns whether all of it arrived.
    fn copy_kept(&self, folder: &KeptFolder) -> Result<bool> {
        self.take_in(self.within(folder, |pass| pass.run()))
    }

    /// Calls `work` with a pass over all of `folder`.
    fn within<T>(&self, folder: &KeptFolder, work: impl FnOnce(Pass) -> Result<T>) -> Result<T> {
        let bucket = &folder.in_bucket(self.pass)?;
        let driver = &folder.on_driver(self.pass);
        work(Pass { bucket, driver, options: &self.options_beside(), scope: &Scope::default(), ..*self.pass })
    }

    /// The options of a pass to or from a private folder. It deletes nothing, and keeps links as they are.
    pub(super) fn options_beside(&self) -> Options {
        Options { delete: false, links: Links::Keep, ..self.pass.options.clone() }
    }

    /// Adds what such a pass did to this one's report. Returns whether it copied everything.
    pub(super) fn take_in(&self, result: Result<Summary>) -> Result<bool> {
        let (summary, arrived) = match result {
            Ok(summary) => (summary, true),
            // An unfinished copy is removed once its folder is whole.
            Err(Error::Sync(error)) if error.kind() == ErrorKind::SourceMissing => return Ok(true),
            Err(Error::Sync(error)) if matches!(error.kind(), ErrorKind::Incomplete | ErrorKind::Invalid) => {
                let summary = error.partial().cloned().unwrap_or_default();
                self.fail(error);
                (summary, false)
            }
            Err(error) => return Err(error),
        };
        self.summary.lock().absorb(Summary { groups: Vec::new(), held: Vec::new(), ..summary });
        Ok(arrived)
    }
}
