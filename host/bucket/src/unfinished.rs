//! Notes of the uploads in parts that are under way, so that a later pass can resume or abort each.
//!
//! A bucket keeps, and bills for, the parts of an upload that was neither completed nor aborted.
//! Each note is locked by the process that is uploading, so one that can be locked is an orphan. It is a line of JSON
//! for the upload, and one for each part that has arrived.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeferry_sync::{Digest, Error, Result};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Upload {
    version: u32,
    pub(crate) key: String,
    pub(crate) id: String,
    /// The size and the metadata, which were fixed when it began.
    #[serde(default)]
    pub(crate) file: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) index: usize,
    /// Of its bytes: their MD5 if a node sent them, or else half their BLAKE3.
    pub(crate) digest: Digest,
    pub(crate) tag: String,
}

/// Dropping this leaves the note for a later pass.
pub(crate) struct Note {
    pub(crate) upload: Upload,
    pub(crate) parts: HashMap<usize, Part>,
    path: PathBuf,
    file: File,
}

impl Note {
    pub(crate) fn write(folder: &Path, key: &str, id: &str, file: String) -> Result<Self> {
        let upload = Upload {
            version: FORMAT,
            key: key.to_owned(),
            id: id.to_owned(),
            file,
        };
        let write = || -> io::Result<_> {
            fs::create_dir_all(folder)?;
            let (file, path) = tempfile::Builder::new()
                .prefix(&name_for(key))
                .tempfile_in(folder)?
                .keep()?;
            nodeferry_base::lock_file(&file)?;
            (&file).write_all(&serde_json::to_vec(&upload)?)?;
            Ok((file, path))
        };
        let (file, path) =
            write().map_err(|cause| Error::disk("write in", folder.display(), cause))?;
        Ok(Self {
            upload,
            parts: HashMap::new(),
            path,
            file,
        })
    }

    /// The notes that no living pass holds: all, or those for `key`. Any that this version cannot read are left alone.
    pub(crate) fn orphans(folder: &Path, key: Option<&str>) -> impl Iterator<Item = Self> + use<> {
        let start = key.map(name_for).unwrap_or_default();
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries
            .filter(move |entry| entry.file_name().to_string_lossy().starts_with(&start))
            .filter_map(|entry| Self::read(entry.path()))
    }

    fn read(path: PathBuf) -> Option<Self> {
        let file = File::options().read(true).append(true).open(&path).ok()?;
        file.try_lock().ok()?;
        let mut lines = io::BufReader::new(&file).lines().map_while(Result::ok);
        let upload: Upload = serde_json::from_str(&lines.next()?).ok()?;
        let parts = lines.filter_map(|line| serde_json::from_str::<Part>(&line).ok());
        let parts = parts.map(|part| (part.index, part)).collect();
        (upload.version == FORMAT).then_some(Self {
            upload,
            parts,
            path,
            file,
        })
    }

    pub(crate) fn add(&mut self, part: Part) {
        // A part that is not on record is only sent again.
        if let Ok(line) = serde_json::to_string(&part) {
            let _ = self.file.write_all(format!("\n{line}").as_bytes());
        }
        self.parts.insert(part.index, part);
    }

    /// How long ago its last part arrived.
    pub(crate) fn age(&self) -> Duration {
        let modified = self
            .file
            .metadata()
            .and_then(|metadata| metadata.modified());
        modified
            .ok()
            .and_then(|time| time.elapsed().ok())
            .unwrap_or_default()
    }

    /// Call once the upload is completed or aborted.
    pub(crate) fn discard(&self) {
        // A note that stays costs the next pass one needless request.
        let _ = fs::remove_file(&self.path);
    }
}

fn name_for(key: &str) -> String {
    format!(
        "upload-{:.16}-",
        blake3::hash(key.as_bytes()).to_hex().as_str()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn note_is_an_orphan_only_once_its_upload_lets_go() {
        let folder = tempfile::tempdir().unwrap();
        let ids = || {
            Note::orphans(folder.path(), None)
                .map(|note| note.upload.id)
                .collect::<Vec<_>>()
        };
        let dropped = Note::write(folder.path(), "k", "1", String::new()).unwrap();
        let discarded = Note::write(folder.path(), "k", "2", String::new()).unwrap();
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
        let Upload { key, id, .. } = Note::orphans(folder.path(), None).next().unwrap().upload;
        assert_eq!((key.as_str(), id.as_str()), ("results/model.pt", "2~kept"));
    }
}
