//! Temporary folders on the driver, for files on their way between two places that cannot meet.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nodeferry_base::state::remove_folder;
use nodeferry_base::{Error, Result};

/// A new private folder, removed when this is dropped.
pub struct Staging {
    path: PathBuf,
    /// Tells a folder in use from one that a killed process left.
    _lock: File,
}

impl Staging {
    /// Makes one in `parent`, and removes any that were abandoned there.
    pub fn new(parent: &Path) -> Result<Self> {
        Self::create(parent).map_err(|error| Error::io("make a staging folder in", parent, error))
    }

    /// Makes one beside this one.
    pub(crate) fn another(&self) -> Result<Self> {
        Self::new(self.path.parent().unwrap_or(&self.path))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    fn create(parent: &Path) -> io::Result<Self> {
        // Without this lock, a folder could be taken for abandoned before its own lock is held.
        let turn = File::open(parent)?;
        turn.lock()?;
        for entry in fs::read_dir(parent)?.flatten() {
            if File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok()) {
                _ = remove_folder(&entry.path());
            }
        }
        let path = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent)?
            .keep();
        let lock = File::open(&path)?;
        nodeferry_base::lock_file(&lock)?;
        Ok(Self { path, _lock: lock })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // What stays is tried again when the next staging folder is made.
        _ = remove_folder(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn abandoned_folder_is_removed_and_one_in_use_is_kept() {
        let parent = tempfile::tempdir().unwrap();
        let abandoned = parent.path().join("abandoned");
        fs::create_dir_all(abandoned.join("read-only/inner")).unwrap();
        fs::set_permissions(abandoned.join("read-only"), Permissions::from_mode(0o500)).unwrap();

        let first = Staging::new(parent.path()).unwrap();
        let second = Staging::new(parent.path()).unwrap();
        assert!(!abandoned.exists());
        assert!(first.path().is_dir());

        drop((first, second));
        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
    }
}
