//! Safe writes below one folder: never through a link, and never a half-written file in sight.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rustix::fs::{self, AtFlags};
use rustix::io::Errno;

use super::publish;
use super::root::{Address, Cursor, Root, absolute};
use super::scratch::{self, PRIVATE, Scratch, Temporary};
use super::tree::{self, Slot, is_folder, is_gone};
use crate::wire::message::{Finish, Manner, Outcome, Step, Target};
use crate::{Error, RelativePath, Result, Stamp, Status, Timestamp};

/// In the private folder: the versions that lost a path to another node's.
pub const CONFLICTS_FOLDER: &str = "conflicts";
/// In the private folder: the folders that a flush found unfinished.
pub const INCOMPLETE_FOLDER: &str = "incomplete";

/// One pass's hold on a folder. Dropping it removes the pass's temporary files.
pub struct Destination {
    root: Arc<Root>,
    manner: Manner,
    /// Made on first use, since a pass that only appends needs none.
    scratch: Mutex<Option<Arc<Scratch>>>,
    /// The folders that are being built out of sight, and whether each is a group.
    staged: RwLock<BTreeMap<RelativePath, bool>>,
    /// What the staged groups leave out of their old folders.
    dropped: Mutex<HashSet<RelativePath>>,
}

impl Destination {
    /// Opens a folder on this machine, or with `manner.single` a file's, and makes it if need be.
    pub fn open(path: &Path, manner: Manner) -> Result<Arc<Self>> {
        Self::at(&Address::new(&absolute(path)), manner)
    }

    pub(super) fn at(address: &Address, manner: Manner) -> Result<Arc<Self>> {
        let root = Root::at(address, manner.single, true)?;
        let _ = scratch::tidy(&root, None);
        let (scratch, staged, dropped) = Default::default();
        Ok(Arc::new(Self { root, manner, scratch, staged, dropped }))
    }

    /// Each thread that writes needs one.
    pub fn writer(self: &Arc<Self>) -> Writer {
        Writer { destination: self.clone(), live: self.root.cursor(), stage: None }
    }

    /// Call it when every write has ended. A group that was not published by then never is.
    pub fn finish(&self, finish: &Finish) -> Result<()> {
        self.close(finish.sweep_except.as_deref());
        if let Some((mode, modified)) = finish.root {
            tree::set_metadata(&self.root.folder, mode, modified)
                .map_err(|cause| self.root.error("write", None, cause))?;
        }
        self.make_durable().map_err(|cause| self.root.error("flush", None, cause))
    }

    /// The whole file system at once: one call is far quicker than one for each small file, and it
    /// also covers what earlier passes wrote.
    fn make_durable(&self) -> io::Result<()> {
        if self.manner.durable {
            #[cfg(target_os = "linux")]
            fs::syncfs(&self.root.folder)?;
            #[cfg(not(target_os = "linux"))]
            fs::sync();
        }
        Ok(())
    }

    fn close(&self, sweep_except: Option<&[u64]>) {
        let staged = std::mem::take(&mut *self.staged.write());
        for (path, _) in staged.into_iter().filter(|(_, group)| !group) {
            let _ = self.publish(&path, false);
        }
        self.scratch.lock().take();
        let _ = scratch::tidy(&self.root, sweep_except);
    }

    fn scratch(&self) -> io::Result<Arc<Scratch>> {
        match &mut *self.scratch.lock() {
            Some(scratch) => Ok(scratch.clone()),
            none => Ok(none.insert(Arc::new(Scratch::create(&self.root)?)).clone()),
        }
    }

    /// If `path` is in a staged folder: whether that is a group.
    fn staged_as(&self, path: &RelativePath) -> Option<bool> {
        let staged = self.staged.read();
        staged.range(..=path).next_back().filter(|(folder, _)| folder.contains(path)).map(|(_, group)| *group)
    }

    fn publish(&self, path: &RelativePath, group: bool) -> io::Result<Outcome> {
        let scratch = self.scratch()?;
        let (mut stage, mut live) = (scratch.stage.cursor(), self.root.cursor());
        let (from, to) = (stage.locate(path)?, live.locate(path)?);
        // Two nodes may each bring a part of one folder.
        let private = scratch::lock_private(&self.root.folder)?;
        if !group {
            let whole = publish::merge(&scratch, from, to)?;
            return Ok(if whole { Outcome::Done(Stamp::NONE) } else { Outcome::Raced });
        }
        let new = tree::open_folder(from.0, from.1)?;
        if let Ok(old) = tree::open_folder(to.0, to.1) {
            let dropped = self.dropped.lock();
            publish::carry_over(old.as_fd(), new.as_fd(), Some(path), &|path| dropped.contains(path))?;
        }
        self.make_durable()?;
        publish::replace(&scratch, from, to)?;
        let salvaged = [INCOMPLETE_FOLDER.as_bytes(), b"/", path.as_bytes()].concat();
        let _ = publish::drop_salvaged(private.as_fd(), &salvaged, new.as_fd());
        Ok(Outcome::Done(Stamp::NONE))
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        self.close(None);
    }
}

pub struct Writer {
    destination: Arc<Destination>,
    pub(super) live: Cursor,
    stage: Option<Cursor>,
}

impl Writer {
    pub fn destination(&self) -> &Arc<Destination> {
        &self.destination
    }

    /// Writes a whole file, in a folder that exists. It appears only if `fill` succeeds.
    pub fn put(
        &mut self,
        path: &RelativePath,
        mode: u32,
        modified: Timestamp,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<Stamp> {
        let written = self.temporary().and_then(|mut temporary| {
            fill(&mut temporary.file).inspect_err(|_| temporary.name.remove())?;
            self.install(temporary, &Target { path: path.clone(), replaces: None }, mode, modified)
        });
        match written {
            Ok(Outcome::Done(stamp)) => Ok(stamp),
            Ok(_) => Ok(Stamp::NONE),
            Err(cause) => Err(self.error("write", path, cause)),
        }
    }

    /// The outcome is `Done`, `Raced` or `Failed`.
    pub fn apply(&mut self, step: &Step) -> Outcome {
        let done = |result: io::Result<()>| result.map(|()| Outcome::Done(Stamp::NONE));
        let (action, path, result) = match step {
            Step::Stage { path, group } => ("write", path, done(self.stage(path, *group))),
            Step::Publish(path) => ("write", path, self.publish(path)),
            Step::MakeFolder { path, mode } => {
                ("create the folder", path, done(self.make_folder(path, *mode)))
            }
            Step::SealFolder { path, mode, modified } => {
                ("write", path, self.seal_folder(path, *mode, *modified))
            }
            Step::Symlink { path, target, modified } => ("link", path, self.symlink(path, target, *modified)),
            Step::HardLink { path, original } => ("link", path, self.hard_link(path, original)),
            Step::Remove { path, stamp } => ("remove", path, self.remove(path, Some(*stamp))),
            Step::RemoveFolder(path) => ("remove", path, self.remove(path, None)),
            Step::Discard(path) => ("remove", path, done(self.discard(path))),
            Step::Preserve { path, node } => {
                ("keep the old version of", path, done(self.preserve(path, node)))
            }
        };
        result.unwrap_or_else(|cause| Outcome::Failed(self.error(action, path, cause)))
    }

    pub(super) fn error(&self, action: &str, path: &RelativePath, cause: io::Error) -> Error {
        self.destination.root.error(action, Some(path), cause)
    }

    pub(super) fn is_staged(&self, path: &RelativePath) -> bool {
        self.destination.staged_as(path).is_some()
    }

    /// Closes the folders kept open, which another writer may have moved.
    pub(super) fn forget(&mut self) {
        self.live.forget();
        self.stage = None;
    }

    pub(super) fn temporary(&self) -> io::Result<Temporary> {
        Temporary::new(&*self.destination.scratch()?)
    }

    pub(super) fn partial(&self, path: &RelativePath) -> io::Result<Option<Temporary>> {
        let root = &self.destination.root;
        Temporary::partial(
            root,
            self.destination.manner.tag,
            root.single.as_deref().map_or(path.as_bytes(), OsStrExt::as_bytes),
        )
    }

    /// The cursor for where `path` is being built.
    fn cursor(&mut self, path: &RelativePath) -> io::Result<&mut Cursor> {
        if !self.is_staged(path) {
            return Ok(&mut self.live);
        }
        match &mut self.stage {
            Some(stage) => Ok(stage),
            none => Ok(none.insert(self.destination.scratch()?.stage.cursor())),
        }
    }

    /// Writes a small verified file straight into a staged folder, which saves its rename.
    pub(super) fn write_staged(
        &mut self,
        path: &RelativePath,
        data: &[u8],
        mode: u32,
        modified: Timestamp,
    ) -> io::Result<Outcome> {
        let (folder, name) = self.cursor(path)?.locate(path)?;
        let mut file = match tree::create_file(folder, name) {
            // An attempt over another route got this far.
            Err(Errno::EXIST) => {
                tree::remove_all(folder, name).and_then(|()| tree::create_file(folder, name))?
            }
            created => created?,
        };
        let written = file.write_all(data).and_then(|()| Ok(tree::set_metadata(&file, mode, modified)?));
        written.inspect_err(|_| _ = tree::remove_all(folder, name))?;
        Ok(Outcome::Done(Status::of(&file)?.copy_stamp()))
    }

    /// Gives a verified file its name.
    pub(super) fn install(
        &mut self,
        temporary: Temporary,
        target: &Target,
        mode: u32,
        modified: Timestamp,
    ) -> io::Result<Outcome> {
        let staged_as = self.destination.staged_as(&target.path);
        // If a group is cut off, its stage is dropped. A second name lets its large files resume.
        let keep = temporary.resumable && staged_as == Some(true);
        let mut install = || {
            tree::set_metadata(&temporary.file, mode, modified)?;
            if staged_as.is_none()
                && let Some(old) = self.live.stat(&target.path)?
            {
                if target.replaces.is_some_and(|expected| expected != Status::from(&old).copy_stamp()) {
                    return Ok(Outcome::Raced);
                }
                // A power cut must not leave an empty file where the old one was.
                if self.destination.manner.durable {
                    temporary.file.sync_data()?;
                }
            }
            self.place(
                &target.path,
                |spare| tree::link_or_copy(temporary.name.slot(), spare),
                (!keep).then(|| temporary.name.slot()),
            )
        };
        let outcome = install();
        if !keep && !matches!(outcome, Ok(Outcome::Done(_))) {
            temporary.name.remove();
        }
        outcome
    }

    /// Renames to `path` what is `ready`, or else what `make` puts at a spare name.
    fn place(
        &mut self,
        path: &RelativePath,
        make: impl FnOnce(Slot<'_>) -> io::Result<()>,
        ready: Option<Slot<'_>>,
    ) -> io::Result<Outcome> {
        let scratch = self.destination.scratch()?;
        let spare = scratch.spare();
        let from = match ready {
            Some(ready) => ready,
            None => make(spare.slot()).map(|()| spare.slot())?,
        };
        let to = self.cursor(path)?.locate(path)?;
        let stamp = Status::from(&tree::stat(from.0, from.1)?.ok_or(Errno::NOENT)?).copy_stamp();
        publish::replace(&scratch, from, to)?;
        Ok(Outcome::Done(stamp))
    }

    fn stage(&mut self, path: &RelativePath, group: bool) -> io::Result<()> {
        tree::make_folders(&self.destination.scratch()?.stage.folder, path.split().0)?;
        self.destination.staged.write().insert(path.clone(), group);
        Ok(())
    }

    fn publish(&mut self, path: &RelativePath) -> io::Result<Outcome> {
        self.forget();
        let group = self.destination.staged.write().remove(path).ok_or(Errno::NOENT)?;
        self.destination.publish(path, group)
    }

    fn make_folder(&mut self, path: &RelativePath, mode: u32) -> io::Result<()> {
        let (parent, name) = self.cursor(path)?.locate(path)?;
        let make = || fs::mkdirat(parent, name, tree::mode(mode | 0o700));
        match make() {
            Err(Errno::EXIST) => match tree::stat(parent, name)? {
                Some(found) if is_folder(&found) => {
                    tree::make_writable(parent, name, &found);
                    Ok(())
                }
                _ => Ok(tree::remove_all(parent, name).and_then(|()| make())?),
            },
            made => Ok(made?),
        }
    }

    fn seal_folder(&mut self, path: &RelativePath, mode: u32, modified: Timestamp) -> io::Result<Outcome> {
        match self.live.locate(path).and_then(|(parent, name)| tree::open_folder(parent, name)) {
            Ok(folder) => {
                Ok(tree::set_metadata(folder, mode, modified).map(|()| Outcome::Done(Stamp::NONE))?)
            }
            Err(cause) if is_gone(cause) => Ok(Outcome::Raced),
            Err(cause) => Err(cause.into()),
        }
    }

    fn symlink(&mut self, path: &RelativePath, target: &[u8], modified: Timestamp) -> io::Result<Outcome> {
        let make = |(folder, name): Slot<'_>| {
            fs::symlinkat(target, folder, name)?;
            let _ = fs::utimensat(folder, name, &tree::times(modified), AtFlags::SYMLINK_NOFOLLOW);
            Ok(())
        };
        self.place(path, make, None)
    }

    fn hard_link(&mut self, path: &RelativePath, original: &RelativePath) -> io::Result<Outcome> {
        // In a staged group, a file that did not change is still only in the old folder.
        let mut holder = self.cursor(original)?.root().cursor();
        if holder.stat(original)?.is_none() {
            holder = self.destination.root.cursor();
        }
        let (folder, name) = holder.locate(original)?;
        if tree::stat(folder, name)?.is_none_or(|found| is_folder(&found)) {
            return Ok(Outcome::Raced);
        }
        self.place(path, |spare| tree::link_or_copy((folder, name), spare), None)
    }

    /// Removes the file or link with this stamp, or with none, an empty folder.
    fn remove(&mut self, path: &RelativePath, stamp: Option<Stamp>) -> io::Result<Outcome> {
        let Some(found) = self.live.stat(path)? else { return Ok(Outcome::Done(Stamp::NONE)) };
        if stamp != (!is_folder(&found)).then(|| Status::from(&found).copy_stamp()) {
            return Ok(Outcome::Raced);
        }
        if self.destination.staged_as(path) == Some(true) {
            self.destination.dropped.lock().insert(path.clone());
            return Ok(Outcome::Done(Stamp::NONE));
        }
        let (folder, name) = self.live.locate(path)?;
        match fs::unlinkat(folder, name, if stamp.is_some() { AtFlags::empty() } else { AtFlags::REMOVEDIR })
        {
            Ok(()) | Err(Errno::NOENT) => Ok(Outcome::Done(Stamp::NONE)),
            Err(Errno::NOTEMPTY | Errno::EXIST) => Ok(Outcome::Raced),
            Err(cause) => Err(cause.into()),
        }
    }

    fn discard(&mut self, path: &RelativePath) -> io::Result<()> {
        let spare = self.destination.scratch()?.spare();
        let ((folder, name), aside) = (self.live.locate(path)?, spare.slot());
        tree::stat(folder, name)?.filter(is_folder).inspect(|found| tree::make_writable(folder, name, found));
        match fs::renameat(folder, name, aside.0, aside.1) {
            Err(Errno::XDEV) => Ok(tree::remove_all(folder, name)?),
            renamed => Ok(renamed?),
        }
    }

    fn preserve(&mut self, path: &RelativePath, node: &RelativePath) -> io::Result<()> {
        let scratch = self.destination.scratch()?;
        let kept_in = [PRIVATE, CONFLICTS_FOLDER.as_bytes(), node.as_bytes(), path.split().0].join(&b'/');
        let kept_in = tree::make_folders(&self.destination.root.folder, &kept_in)?;
        let (spare, old) = (scratch.spare(), self.live.locate(path)?);
        tree::link_or_copy(old, spare.slot())?;
        publish::replace(&scratch, spare.slot(), (kept_in.as_fd(), old.1))
    }
}
