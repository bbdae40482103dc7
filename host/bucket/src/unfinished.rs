//! Notes of the uploads in parts that are under way.
//!
//! A bucket keeps, and bills for, the parts of an upload that was neither completed nor aborted.
//! Each note is locked by the process that is uploading, so one that can be locked is an orphan.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use nodeferry_sync::{Error, Result};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Upload {
    version: u32,
    pub(crate) key: String,
    pub(crate) id: String,
}

/// Dropping this leaves the note for a later pass.
pub(crate) struct Note {
    pub(crate) upload: Upload,
    path: PathBuf,
    _lock: File,
}

impl Note {
    pub(crate) fn write(folder: &Path, key: &str, id: &str) -> Result<Self> {
        let upload = Upload {
            version: FORMAT,
            key: key.to_owned(),
            id: id.to_owned(),
        };
        let write = || -> io::Result<_> {
            fs::create_dir_all(folder)?;
            let (mut file, path) = tempfile::Builder::new()
                .prefix("upload-")
                .tempfile_in(folder)?
                .keep()?;
            file.lock()?;
            file.write_all(&serde_json::to_vec(&upload)?)?;
            Ok((file, path))
        };
        let (_lock, path) =
            write().map_err(|cause| Error::disk("write in", folder.display(), cause))?;
        Ok(Self {
            upload,
            path,
            _lock,
        })
    }

    /// The notes that no living pass holds. Any that this version cannot read are left alone.
    pub(crate) fn orphans(folder: &Path) -> impl Iterator<Item = Self> {
        fs::read_dir(folder)
            .into_iter()
            .flatten()
            .filter_map(|entry| {
                let path = entry.ok()?.path();
                let file = File::options().read(true).write(true).open(&path).ok()?;
                file.try_lock().ok()?;
                let upload: Upload = serde_json::from_reader(io::BufReader::new(&file)).ok()?;
                (upload.version == FORMAT).then_some(Self {
                    upload,
                    path,
                    _lock: file,
                })
            })
    }

    /// Call once the upload is completed or aborted.
    pub(crate) fn discard(self) {
        // A note that stays costs the next pass one needless request.
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn note_is_an_orphan_only_once_its_upload_lets_go() {
        let folder = tempfile::tempdir().unwrap();
        let ids = || {
            Note::orphans(folder.path())
                .map(|note| note.upload.id)
                .collect::<Vec<_>>()
        };
        let dropped = Note::write(folder.path(), "k", "1").unwrap();
        let discarded = Note::write(folder.path(), "k", "2").unwrap();
        assert!(ids().is_empty());
        drop(dropped);
        discarded.discard();
        // A process that another test is starting shares the lock until it execs.
        let found = std::iter::repeat_with(ids)
            .take(100_000)
            .find(|ids| !ids.is_empty());
        assert_eq!(found.unwrap(), ["1"]);
    }

    #[test]
    fn note_of_the_first_release_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let note = include_bytes!("../../../tests/fixtures/0.1/upload-note");
        fs::write(folder.path().join("upload-kept"), note).unwrap();
        let Upload { key, id, .. } = Note::orphans(folder.path()).next().unwrap().upload;
        assert_eq!((key.as_str(), id.as_str()), ("results/model.pt", "2~kept"));
    }
}
