//! The path that a user named, and what is there.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nodeferry_base::text::printable;
use rustix::fs::{AtFlags, CWD, FileType, Stat};
use serde::{Deserialize, Serialize};

use super::jail::Jailed;
use crate::{Error, Kind, LinkTarget, Result};

/// A path as the user gave it. A relative one, or one that starts with `~`, starts at home.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub(crate) path: Vec<u8>,
    /// If the path itself is a link: whether it stands for its target.
    pub(crate) follow: bool,
    /// Whether the links below it do too. Only for a source, and never in a jail.
    pub(crate) dereference: bool,
}

impl Address {
    pub(crate) fn new(path: &Path) -> Self {
        Self {
            path: path.as_os_str().as_bytes().to_vec(),
            follow: true,
            dereference: false,
        }
    }

    pub(crate) fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.path))
    }

    pub(crate) fn resolve(&self) -> PathBuf {
        let path = self.as_path();
        if path.is_absolute() {
            return path.to_owned();
        }
        let home = std::env::var_os("HOME")
            .filter(|home| !home.is_empty())
            .unwrap_or_else(|| "/".into());
        Path::new(&home).join(path.strip_prefix("~").unwrap_or(path))
    }

    /// What is there, or None.
    pub(crate) fn stat(&self) -> Result<Option<Stat>> {
        self.look(|_, _, stat| Ok(stat))
    }

    pub(crate) fn kind(&self) -> Result<Option<Kind>> {
        let special = || {
            let path = show(&self.resolve());
            Error::invalid(format!(
                "{path} is a socket, FIFO or device; name a file or folder"
            ))
        };
        let kind = self.look(|folder, name, stat| kind_of(folder, name, &stat))?;
        kind.map(|kind| kind.ok_or_else(special)).transpose()
    }

    /// Shows `read` what is there, with the folder and the name by which it was found.
    fn look<T>(
        &self,
        read: impl FnOnce(BorrowedFd<'_>, &[u8], Stat) -> rustix::io::Result<T>,
    ) -> Result<Option<T>> {
        let path = self.resolve();
        let at = |folder: BorrowedFd<'_>, name: &OsStr, follow| -> io::Result<T> {
            let flags = if follow {
                AtFlags::empty()
            } else {
                AtFlags::SYMLINK_NOFOLLOW
            };
            Ok(read(
                folder,
                name.as_bytes(),
                rustix::fs::statat(folder, name, flags)?,
            )?)
        };
        let found = match Jailed::find(&path).filter(|jailed| !jailed.is_top()) {
            Some(jailed) => jailed
                .parent(false)
                .and_then(|(folder, name)| at(folder.as_fd(), name, false)),
            None => at(CWD, path.as_os_str(), self.follow),
        };
        match found {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            found => found
                .map(Some)
                .map_err(|cause| Error::disk("read", show(&path), cause)),
        }
    }
}

/// None for a socket, FIFO or device.
pub(super) fn kind_of(
    folder: BorrowedFd<'_>,
    name: &[u8],
    stat: &Stat,
) -> rustix::io::Result<Option<Kind>> {
    Ok(match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Some(Kind::File),
        FileType::Directory => Some(Kind::Folder),
        FileType::Symlink => Some(Kind::Link(LinkTarget::new(
            rustix::fs::readlinkat(folder, name, Vec::new())?.into_bytes(),
        ))),
        _ => None,
    })
}

pub(super) fn show(path: &Path) -> String {
    printable(path.as_os_str().as_bytes())
}

/// On the driver, a relative path starts at the current folder.
pub(crate) fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}
