//! Folders that no path may leave, such as those of a server's tenants.
//!
//! A user's own path may lead through links. In a jail a node may have sent that link, and may swap it
//! in at any moment, so the path is opened name by name and no link is followed. Being a jail is a fact
//! about the folder, and not an argument that one of the many callers could forget to pass on.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use parking_lot::RwLock;
use rustix::fs::{Mode, OFlags};

use super::tree::{make_folders, open_folder};

/// None is ever taken out: a pass may outlive its tenant.
static JAILS: RwLock<BTreeSet<PathBuf>> = RwLock::new(BTreeSet::new());

/// From now on in this process, a path that starts with `folder`, which is absolute, stays in it.
pub fn jail(folder: &Path) {
    JAILS.write().insert(folder.to_owned());
}

/// A path that starts in a jail.
pub(super) struct Jailed<'a> {
    jail: &'a Path,
    inside: &'a Path,
}

impl<'a> Jailed<'a> {
    /// Of nested jails the outermost counts, since a link in it could stand in for the inner one.
    pub(super) fn find(path: &'a Path) -> Option<Self> {
        let jails = JAILS.read();
        let jail = path
            .ancestors()
            .filter(|above| jails.contains(*above))
            .last()?;
        Some(Self {
            jail,
            inside: path.strip_prefix(jail).ok()?,
        })
    }

    pub(super) fn is_top(&self) -> bool {
        self.inside.as_os_str().is_empty()
    }

    /// With `create`, makes the folder and those above it.
    pub(super) fn folder(&self, create: bool) -> io::Result<OwnedFd> {
        let top = rustix::fs::open(
            self.jail,
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        self.inside
            .components()
            .try_fold(top, |folder, step| match step {
                Component::Normal(name) if create => Ok(make_folders(folder, name.as_bytes())?),
                Component::Normal(name) => Ok(open_folder(folder, name.as_bytes())?),
                _ => Err(leaves()),
            })
    }

    /// The folder that holds the path, and its name there.
    pub(super) fn parent(&self, create: bool) -> io::Result<(OwnedFd, &'a OsStr)> {
        let (inside, name) = self
            .inside
            .parent()
            .zip(self.inside.file_name())
            .ok_or_else(leaves)?;
        Ok((
            Self {
                jail: self.jail,
                inside,
            }
            .folder(create)?,
            name,
        ))
    }
}

fn leaves() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidInput,
        "it is not inside the tenant's folder",
    )
}
