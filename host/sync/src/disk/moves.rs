//! Tells whether something was moved while a scan ran, which the scan may then have missed.

use std::os::fd::OwnedFd;
use std::time::Duration;

use super::root::Cursor;
use super::tree;
use crate::{RelativePath, Status, Timestamp, is_private};

/// A file system's clock may be a tick behind the one that a scan reads.
const TICK: Duration = Duration::from_millis(10);
/// A file that is renamed sooner than this after its last write was saved that way, and not moved.
const SAVE: Duration = Duration::from_secs(1);

/// Looks in the root and in `folders`. A rename sets the change time of what is moved and of both
/// its folders, and leaves the modification time of what is moved.
pub(super) fn any_since(cursor: &mut Cursor, folders: &[RelativePath], began: Timestamp) -> bool {
    let since = began.earlier_by(TICK);
    let has_changed =
        |folder: &OwnedFd| Status::of(folder).is_ok_and(|status| status.changed >= since);
    let root = tree::open_folder(&cursor.root().folder, b".");
    // All are chosen before any is listed, which leaves little time for a further move.
    let opened = [root]
        .into_iter()
        .chain(folders.iter().map(|folder| cursor.open_folder(folder)));
    let changed: Vec<_> = opened.flatten().filter(has_changed).collect();
    changed.iter().any(|folder| {
        let names = tree::names(folder).unwrap_or_default();
        names
            .iter()
            .map(|name| name.to_bytes())
            .filter(|name| !is_private(name))
            .any(|name| {
                let Ok(Some(found)) = tree::stat(folder, name) else {
                    return false;
                };
                let Status {
                    changed, modified, ..
                } = Status::from(&found);
                let least_age = if tree::is_folder(&found) {
                    Duration::ZERO
                } else {
                    SAVE
                };
                changed >= since && modified < changed.min(began).earlier_by(least_age)
            })
    })
}
