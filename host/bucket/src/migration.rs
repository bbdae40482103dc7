//! Takes a bucket record, which release 0.1 kept for each pair of folders, into the ledger.
//!
//! The record is a header and a log of checksummed frames. It is left where it is.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nodeferry_sync::{
    Entry, Error, Excludes, Imported, ImportedState, Pass, RelativePath, Result, Stamp, Status,
    Timestamp,
};
use serde::Deserialize;

use crate::Bucket;

const HEADER: &[u8] = b"nodeferry bucket record\n\x01";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum End {
    Driver,
    Bucket,
}

/// A version of an object, and the content that it has.
#[derive(Debug, Deserialize)]
struct Copied {
    e_tag: String,
    size: u64,
    blake3: [u8; 32],
    /// Of the driver's file with that content.
    stamp: Option<Stamp>,
    /// The end that lacks it on purpose.
    pruned: Option<End>,
}

impl Copied {
    fn object_stamp(&self) -> Stamp {
        Status::of_object(
            0,
            self.size,
            Stamp::of(self.e_tag.as_bytes()),
            Timestamp::default(),
        )
        .copy_stamp()
    }

    fn is_content_of(&self, file: &Entry, folder: &Path) -> bool {
        let hash = || {
            Some(
                blake3::Hasher::new()
                    .update_reader(File::open(folder.join(file.path.as_path())).ok()?)
                    .ok()?
                    .finalize(),
            )
        };
        let has_stamp = [file.stamp(), file.status.copy_stamp()]
            .map(Some)
            .contains(&self.stamp);
        file.is_file()
            && file.size() == self.size
            && (has_stamp || hash().is_some_and(|hash| hash == self.blake3))
    }
}

impl Bucket {
    /// Imports the record of copies between the ends of `pass`, unless its ledger knows them already.
    /// One end is this bucket, and the other is on the driver.
    pub fn import_record(&self, pass: &Pass<'_>) -> Result<()> {
        if !self.connection.state_folder.join("records").exists()
            || pass.ledger.knows(pass.source)?
        {
            return Ok(());
        }
        let (source, driver, bucket) = match pass.source.is_store() {
            true => (End::Bucket, pass.destination, pass.source),
            false => (End::Driver, pass.source, pass.destination),
        };
        // The record's name has the region in it, which only the server can confirm.
        bucket.kind()?;
        let address = self.connection.client(pass.cancel)?.address();
        let folder: PathBuf = driver.path().components().collect();
        let file = self.connection.state(
            "records",
            &[
                address.as_bytes(),
                self.url.key.as_bytes(),
                folder.as_os_str().as_bytes(),
            ],
        );
        let record = match std::fs::read(&file) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(()),
            read => parse(&read.map_err(|cause| Error::disk("read", file.display(), cause))?),
        };

        let files = driver.scan(None, &Excludes::default())?;
        let objects = bucket.scan(None, &Excludes::default())?;
        let imported = record.iter().map(|(path, copied)| {
            let file = files
                .get(path)
                .filter(|file| copied.is_content_of(file, &folder));
            let object = objects
                .get(path)
                .filter(|object| object.status.copy_stamp() == copied.object_stamp());
            let (original, copy) = match source {
                End::Driver => (file, copied.object_stamp()),
                End::Bucket => (
                    object,
                    file.map_or(Stamp::NONE, |file| file.status.copy_stamp()),
                ),
            };
            let state = match (copied.pruned, original) {
                (Some(end), _) if end == source => ImportedState::PrunedAtSource,
                (_, None) => ImportedState::Doubtful,
                (Some(_), Some(_)) => ImportedState::PrunedAtDestination,
                (None, Some(_)) => ImportedState::Same,
            };
            Imported {
                path,
                version: original.map_or(Stamp::NONE, Entry::stamp),
                copy,
                state,
            }
        });
        pass.ledger
            .import(pass.source, &imported.collect::<Vec<_>>())
    }
}

/// Reads up to the first damaged frame.
fn parse(bytes: &[u8]) -> BTreeMap<RelativePath, Copied> {
    let mut record = BTreeMap::new();
    let mut frames = bytes.strip_prefix(HEADER).unwrap_or_default();
    while let Ok(((checksum, body), rest)) = postcard::take_from_bytes::<(u32, &[u8])>(frames)
        && crc32fast::hash(body) == checksum
        && let Ok(updates) = postcard::from_bytes::<Vec<(RelativePath, Option<Copied>)>>(body)
    {
        for (path, copied) in updates {
            match copied {
                Some(copied) => record.insert(path, copied),
                None => record.remove(&path),
            };
        }
        frames = rest;
    }
    record
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn record_of_the_first_release_is_read() {
        let record = parse(include_bytes!("../../../tests/fixtures/0.1/bucket-record"));
        let kept = &record[&RelativePath::new("shared.txt").unwrap()];
        assert_eq!(
            (kept.size, kept.blake3),
            (7, *blake3::hash(b"second\n").as_bytes())
        );
    }
}
