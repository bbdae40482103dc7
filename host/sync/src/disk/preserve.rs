//! Keeps what is about to be overwritten in the private folder.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::Stat;
use rustix::io::Errno;

use super::publish;
use super::scratch::PRIVATE;
use super::tree::{self, is_folder};
use super::writer::Writer;
use crate::kept::{KeptVersion, REPLACED_FOLDER, kept_version_name, with_suffix};
use crate::{RelativePath, Status};

impl Writer {
    /// Keeps what is not the source's own. Nothing kept before is replaced: a name that is taken gets
    /// a number.
    pub(super) fn preserve(&mut self, path: &RelativePath, folder: &[u8]) -> io::Result<()> {
        let preserved = self.keep_in(folder, path, |name, look| {
            let mut free = name.to_vec();
            for number in 1.. {
                if look(&free)?.is_none() {
                    break;
                }
                free = with_suffix(name, &number.to_string());
            }
            Ok(free)
        });
        preserved.map(drop)
    }

    /// Keeps an earlier version from the same source, within the bound on those.
    pub(super) fn keep_replaced(&mut self, path: &RelativePath) -> io::Result<()> {
        let is_new = self.keep_in(REPLACED_FOLDER.as_bytes(), path, |name, look| {
            kept_version_name(name, |name| {
                look(name).map(|found| found.as_ref().map(describe))
            })
        })?;
        if is_new {
            self.destination().note_replaced(path);
        }
        Ok(())
    }

    /// `choose` picks a name, given a way to see what has one. False if there was nothing new to keep.
    fn keep_in(
        &mut self,
        folder: &[u8],
        path: &RelativePath,
        choose: impl FnOnce(&[u8], &mut Look<'_>) -> io::Result<Vec<u8>>,
    ) -> io::Result<bool> {
        let scratch = self.destination().scratch()?;
        let Some(found) = self.live.stat(path)? else {
            return Ok(false);
        };
        let kept_in = self.make_kept_folders(folder, path)?;
        let old = self.live.locate(path)?;
        let mut is_kept_already = false;
        let name = choose(old.1, &mut |name| {
            let taken = tree::stat(&kept_in, name)?;
            is_kept_already |=
                taken.is_some_and(|it| (it.st_dev, it.st_ino) == (found.st_dev, found.st_ino));
            Ok(taken)
        })?;
        if is_kept_already {
            return Ok(false);
        }
        let place = (kept_in.as_fd(), &name[..]);
        if is_folder(&found) {
            tree::make_writable(old.0, old.1, &found);
            // What has the name is moved out of the way first, or it would be exchanged into `old`.
            tree::remove_all(place.0, place.1)?;
            publish::replace(&scratch, old, place)?;
        } else {
            let spare = scratch.spare();
            tree::link_or_copy(old, spare.slot())?;
            publish::replace(&scratch, spare.slot(), place)?;
        }
        Ok(true)
    }

    /// A name on the way may belong to a file that was kept before it became a folder.
    fn make_kept_folders(&self, folder: &[u8], path: &RelativePath) -> io::Result<OwnedFd> {
        let mut parent = tree::make_folders(
            &self.destination().root.folder,
            &[PRIVATE, folder].join(&b'/'),
        )?;
        for name in path.split().0.split(|&byte| byte == b'/') {
            parent = match tree::make_folders(&parent, name) {
                Err(Errno::NOTDIR | Errno::LOOP) => {
                    tree::make_folders(&parent, &with_suffix(name, "d"))?
                }
                made => made?,
            };
        }
        Ok(parent)
    }
}

type Look<'a> = dyn FnMut(&[u8]) -> io::Result<Option<Stat>> + 'a;

/// Its change time is when it lost its own name.
fn describe(stat: &Stat) -> KeptVersion {
    let Status { size, changed, .. } = Status::from(stat);
    let kept_at =
        UNIX_EPOCH + Duration::new(changed.seconds.max(0).cast_unsigned(), changed.nanoseconds);
    KeptVersion { size, kept_at }
}
