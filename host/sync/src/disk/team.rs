//! Keeps a folder that several users share usable by all of them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, Gid, Mode};
use rustix::io::{Errno, Result};

use super::tree::{self, Slot, is_folder};

/// Opens a folder, and makes it if it is missing. Whoever may write in `parent` may then write in it.
pub(super) fn make_shared_folder(parent: impl AsFd, name: &[u8]) -> Result<OwnedFd> {
    match fs::mkdirat(&parent, name, Mode::from_raw_mode(0o777)) {
        Err(Errno::EXIST) => return tree::open_folder(&parent, name),
        made => made?,
    }
    let folder = tree::open_folder(&parent, name)?;
    let above = fs::fstat(&parent)?;
    if above.st_mode & 0o022 != 0 {
        // Another user who is refused here falls back to a folder of their own.
        let _ = fs::fchown(&folder, None, Some(Gid::from_raw(above.st_gid)));
        let _ = fs::fchmod(&folder, Mode::from_raw_mode(above.st_mode) | Mode::RWXU);
    }
    Ok(folder)
}

/// Gives what was made elsewhere the group that it would have had if it had been made in `parent`.
pub(super) fn adopt(made: Slot<'_>, parent: BorrowedFd<'_>) -> Result<()> {
    let parent = fs::fstat(parent)?;
    if !Mode::from_raw_mode(parent.st_mode).contains(Mode::SGID) {
        return Ok(());
    }
    match join_group(made, parent.st_gid) {
        // Only a member can give a file to a group.
        Err(Errno::PERM | Errno::INVAL | Errno::OPNOTSUPP | Errno::NOSYS) => Ok(()),
        joined => joined,
    }
}

fn join_group((parent, name): Slot<'_>, group: u32) -> Result<()> {
    let found = tree::stat(parent, name)?.ok_or(Errno::NOENT)?;
    let mode = Mode::from_raw_mode(found.st_mode);
    if found.st_gid != group {
        fs::chownat(
            parent,
            name,
            None,
            Some(Gid::from_raw(group)),
            AtFlags::SYMLINK_NOFOLLOW,
        )?;
    }
    // What was made in a folder that passes this group on has it already.
    if !is_folder(&found) || found.st_gid == group && mode.contains(Mode::SGID) {
        return Ok(());
    }
    let folder = tree::open_folder(parent, name)?;
    fs::fchmod(&folder, mode | Mode::SGID)?;
    let names = tree::names(&folder)?;
    names
        .iter()
        .try_for_each(|name| join_group((folder.as_fd(), name.to_bytes()), group))
}
