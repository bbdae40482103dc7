//! Clears from `.nodeferry/incomplete/` what has since arrived whole.
//!
//! Only the first part of the very file that arrived goes. Other bytes are another attempt's, perhaps
//! from before a restart, and may be all that is left of it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, AtFlags, Mode, OFlags};

use super::tree::{self, Slot, is_file, is_folder};
use crate::kept::INCOMPLETE_FOLDER;

/// `published` is what now has the name `path`, and `private` is the private folder.
pub(super) fn drop_superseded(
    private: BorrowedFd<'_>,
    path: &[u8],
    published: Slot<'_>,
) -> io::Result<()> {
    let mut names = path.split(|&byte| byte == b'/');
    descend(
        (private, INCOMPLETE_FOLDER.as_bytes()),
        &mut names,
        published,
    )
}

fn descend<'a>(
    kept: Slot<'_>,
    names: &mut impl Iterator<Item = &'a [u8]>,
    published: Slot<'_>,
) -> io::Result<()> {
    match names.next() {
        Some(name) => in_folder(kept, |folder| descend((folder, name), names, published)),
        None => compare_and_drop(kept, published),
    }
}

fn compare_and_drop(kept: Slot<'_>, published: Slot<'_>) -> io::Result<()> {
    let Some((old, new)) = tree::stat(kept.0, kept.1)?.zip(tree::stat(published.0, published.1)?)
    else {
        return Ok(());
    };
    if is_folder(&old) && is_folder(&new) {
        let whole = tree::open_folder(published.0, published.1)?;
        return in_folder(kept, |folder| {
            let names = tree::names(folder)?;
            let mut names = names.iter().map(|name| name.to_bytes());
            names.try_for_each(|name| compare_and_drop((folder, name), (whole.as_fd(), name)))
        });
    }
    let is_superseded = match (is_file(&old), is_file(&new)) {
        (true, true) => old.st_size <= new.st_size && is_start_of(open(kept)?, open(published)?)?,
        (true, false) => false,
        // A link holds no data.
        (false, _) => !is_folder(&old),
    };
    if is_superseded {
        fs::unlinkat(kept.0, kept.1, AtFlags::empty())?;
    }
    Ok(())
}

/// Runs `clear` in a folder, if there is one, and removes the folder if that leaves it empty.
fn in_folder(
    slot: Slot<'_>,
    clear: impl FnOnce(BorrowedFd<'_>) -> io::Result<()>,
) -> io::Result<()> {
    let Some(found) = tree::stat(slot.0, slot.1)?.filter(is_folder) else {
        return Ok(());
    };
    tree::make_writable(slot.0, slot.1, &found);
    clear(tree::open_folder(slot.0, slot.1)?.as_fd())?;
    let _ = fs::unlinkat(slot.0, slot.1, AtFlags::REMOVEDIR);
    Ok(())
}

fn open((folder, name): Slot<'_>) -> io::Result<File> {
    Ok(fs::openat(
        folder,
        name,
        OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )?
    .into())
}

fn is_start_of(mut part: File, mut whole: File) -> io::Result<bool> {
    let [mut ours, mut theirs] = [(); 2].map(|()| vec![0; 256 << 10]);
    loop {
        let length = part.read(&mut ours)?;
        if length == 0 {
            return Ok(true);
        }
        whole.read_exact(&mut theirs[..length])?;
        if ours[..length] != theirs[..length] {
            return Ok(false);
        }
    }
}
