//! What each source last delivered to one destination.
//!
//! It lets a pass skip a file by its stamps, tells whose a path is when many nodes feed one folder,
//! and remembers what was pruned. It lives in the host's state folder, so a destination holds
//! nothing but what was copied, and no node can write to it.

pub(crate) mod book;
mod durability;
mod journal;
mod shares;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use self::book::{Book, Record, Role};
use self::journal::Journal;
use crate::wire::message::{Certainty, Version};
use crate::{
    Entry, Error, Kind, Listing, Location, NodeIdentity, RelativePath, Result, Stamp, Status,
};

/// A ledger that no pass has opened for this long is removed when another is made.
const KEPT_UNUSED: Duration = Duration::from_secs(365 * 24 * 3600);

/// Clones share one book. Other processes may use the same ledger at the same time.
#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<(Book, Option<Journal>)>>);

/// What a record of an older format knew of one file.
pub struct Imported<'a> {
    pub path: &'a RelativePath,
    /// The stamp of the source's version, and the copy stamp of the destination's.
    pub version: Stamp,
    pub copy: Stamp,
    pub state: ImportedState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImportedState {
    /// Both ends still have what was copied.
    Same,
    /// The source has changed or lost it.
    Doubtful,
    PrunedAtSource,
    PrunedAtDestination,
}

impl Ledger {
    /// The ledger of `destination`, kept in `folder`. The default one is kept nowhere.
    pub fn open(folder: &Path, destination: &Location) -> Result<Self> {
        let path = file_in(folder, destination)?;
        match fs::File::open(&path) {
            Ok(existing) => drop(existing.set_modified(SystemTime::now())),
            Err(_) => {
                let made = fs::DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(folder);
                made.map_err(|cause| {
                    Error::disk("create the ledger folder", folder.display(), cause)
                })?;
                remove_unused(folder);
            }
        }
        Ok(Self(Arc::new(Mutex::new((
            Book::default(),
            Some(Journal::new(path)),
        )))))
    }

    /// Reads it now, to spare the first pass that. A failure is left for that pass to report.
    pub fn preload(&self) {
        let _ = self.update(|_| ());
    }

    /// For each of `folders` in a listing of the destination, the nodes that it takes to make it up. A
    /// file that several have counts for the last of them to join, so copies add no part.
    pub fn contributors(
        &self,
        listing: &Listing,
        folders: &[&RelativePath],
    ) -> Result<Vec<BTreeSet<NodeIdentity>>> {
        self.update(|book| {
            let of_file = |file: &Entry| {
                let records = || {
                    book.records(&file.path)
                        .iter()
                        .filter(|record| record.role != Role::Claimed)
                };
                let diverted = records().filter(|record| record.role == Role::Diverted);
                let last = records()
                    .filter(|record| record.role != Role::Diverted)
                    .max_by_key(|record| record.source);
                Vec::from_iter(diverted.chain(last).map(|record| record.source))
            };
            let of_folder = |folder: &&RelativePath| {
                let files = listing
                    .subtree(folder)
                    .iter()
                    .filter(|entry| !entry.is_folder());
                let sources: BTreeSet<_> = files.flat_map(of_file).collect();
                sources
                    .into_iter()
                    .filter_map(|source| book.origins().get(source as usize)?.node.clone())
                    .collect()
            };
            folders.iter().map(of_folder).collect()
        })
    }

    /// Whether it has ever heard of `source`.
    pub fn knows(&self, source: &Location) -> Result<bool> {
        self.update(|book| book.find_source(&source.origin()).is_some())
    }

    /// Takes in what a record of an older format knew of `source`.
    pub fn import(&self, source: &Location, copies: &[Imported<'_>]) -> Result<()> {
        self.update(|book| {
            let source = book.add_source(&source.origin());
            for Imported {
                path,
                version,
                copy,
                state,
            } in copies
            {
                let role = match state {
                    ImportedState::Same => Role::Owner,
                    ImportedState::Doubtful => Role::Unconfirmed,
                    ImportedState::PrunedAtSource => Role::Released,
                    ImportedState::PrunedAtDestination => Role::Pruned,
                };
                let entry = Entry {
                    path: (*path).clone(),
                    kind: Kind::File,
                    status: Status::default(),
                    settled: true,
                };
                let version = Version {
                    stamp: *version,
                    certainty: Certainty::Settled,
                };
                book.set(
                    path,
                    Record {
                        version,
                        ..Record::new(source, role, &entry, *copy)
                    },
                );
                // Such a record knew no folder. One that is pruned stays so only while all in it does.
                for path in path.ancestors() {
                    let is_pruned = book
                        .record(&path, source)
                        .is_none_or(|own| own.role == Role::Pruned);
                    let role = if is_pruned && role == Role::Pruned {
                        role
                    } else {
                        Role::Owner
                    };
                    let folder = Entry {
                        path,
                        kind: Kind::Folder,
                        ..entry.clone()
                    };
                    book.set(
                        &folder.path,
                        Record::new(source, role, &folder, Stamp::NONE),
                    );
                }
            }
        })
    }

    /// Returns the ledger of another destination, kept where this one is.
    pub(crate) fn beside(&self, destination: &Location) -> Result<Self> {
        self.folder().map_or_else(
            || Ok(Self::default()),
            |folder| Self::open(&folder, destination),
        )
    }

    /// The same, or None if no pass has written to that destination.
    pub(crate) fn existing_beside(&self, destination: &Location) -> Result<Option<Self>> {
        match self.folder() {
            Some(folder) if file_in(&folder, destination)?.exists() => {
                Self::open(&folder, destination).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Has `entries` share the paths that the book holds already.
    pub(crate) fn share_paths(&self, entries: &mut [Entry]) {
        let (book, _) = &*self.0.lock();
        for entry in entries {
            if let Some(known) = book.known(&entry.path) {
                entry.path = known.clone();
            }
        }
    }

    fn folder(&self) -> Option<PathBuf> {
        Some(self.0.lock().1.as_ref()?.path.parent()?.to_owned())
    }

    /// Runs `change` on the current book, alone among all threads and processes, and saves it.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Book) -> T) -> Result<T> {
        let (book, journal) = &mut *self.0.lock();
        let Some(journal) = journal else {
            let result = change(book);
            book.take_unsaved();
            return Ok(result);
        };
        let updated = journal.catch_up(book).and_then(|file| {
            let result = change(book);
            journal.save(&file, book).map(|()| result)
        });
        updated.map_err(|cause| Error::disk("use the ledger", journal.path.display(), cause))
    }
}

fn file_in(folder: &Path, destination: &Location) -> Result<PathBuf> {
    let mut origin = destination.origin();
    if origin.node.is_none() && destination.is_driver() {
        origin.path = without_links(destination.path())
            .into_os_string()
            .into_encoded_bytes();
    }
    let key = postcard::to_stdvec(&origin).map_err(|error| Error::invalid(error.to_string()))?;
    Ok(folder.join(&blake3::hash(&key).to_hex()[..32]))
}

/// The same for every spelling of a path, whether or not its last parts exist yet.
fn without_links(path: &Path) -> PathBuf {
    let resolved = path.ancestors().find_map(|base| {
        Some(
            base.canonicalize()
                .ok()?
                .join(path.strip_prefix(base).ok()?),
        )
    });
    resolved.as_deref().unwrap_or(path).components().collect()
}

fn remove_unused(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let unused = entry
            .metadata()
            .and_then(|metadata| metadata.modified())
            .ok()
            .and_then(|time| time.elapsed().ok());
        if unused.is_some_and(|unused| unused > KEPT_UNUSED) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(folder: &tempfile::TempDir) -> Ledger {
        Ledger::open(folder.path(), &Location::driver("/results")).unwrap()
    }

    fn file(folder: &tempfile::TempDir) -> PathBuf {
        fs::read_dir(folder)
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path()
    }

    fn write(ledger: &Ledger, name: &str, stamps: std::ops::Range<u64>) {
        let version = Version {
            stamp: Stamp(1),
            certainty: Certainty::Settled,
        };
        let record = |stamp| Record {
            source: 0,
            role: Role::Owner,
            folder: false,
            version,
            copy: Stamp(stamp),
            content: Stamp::NONE,
            learnt: 0,
            period: 0,
        };
        let path = RelativePath::new(name).unwrap();
        ledger
            .update(|book| stamps.for_each(|stamp| book.set(&path, record(stamp))))
            .unwrap();
    }

    fn read(ledger: &Ledger, name: &str) -> Option<u64> {
        ledger
            .update(|book| {
                book.record(&RelativePath::new(name).unwrap(), 0)
                    .map(|record| record.copy.0)
            })
            .unwrap()
    }

    #[test]
    fn two_handles_see_each_others_edits_across_a_compaction() {
        let folder = tempfile::tempdir().unwrap();
        let first = open(&folder);
        let second = open(&folder);
        write(&first, "a", 1..2);
        write(&second, "b", 0..20_000);
        assert!(fs::metadata(file(&folder)).unwrap().len() < 200);
        write(&first, "c", 3..4);
        assert_eq!(
            ["a", "b", "c"].map(|name| read(&second, name)),
            [Some(1), Some(19_999), Some(3)]
        );
        assert_eq!(read(&first, "b"), Some(19_999));
    }

    #[test]
    fn a_journal_torn_at_any_byte_keeps_its_whole_batches_and_takes_more() {
        let folder = tempfile::tempdir().unwrap();
        write(&open(&folder), "a", 1..2);
        let first_batch_ends = fs::metadata(file(&folder)).unwrap().len() as usize;
        write(&open(&folder), "b", 2..3);
        let whole = fs::read(file(&folder)).unwrap();
        for length in 0..whole.len() {
            fs::write(file(&folder), &whole[..length]).unwrap();
            write(&open(&folder), "c", 3..4);
            let expected = [(length >= first_batch_ends).then_some(1), None, Some(3)];
            assert_eq!(
                ["a", "b", "c"].map(|name| read(&open(&folder), name)),
                expected,
                "{length}"
            );
        }
    }

    fn record(ledger: &Ledger, name: &str) -> Option<Record> {
        ledger
            .update(|book| book.record(&RelativePath::new(name).unwrap(), 0).copied())
            .unwrap()
    }

    #[test]
    fn no_cut_and_no_flipped_bit_gives_back_the_right_to_delete() {
        let folder = tempfile::tempdir().unwrap();
        write(&open(&folder), "a", 1..2);
        let released = Record {
            role: Role::Released,
            ..record(&open(&folder), "a").unwrap()
        };
        open(&folder)
            .update(|book| book.set(&RelativePath::new("a").unwrap(), released))
            .unwrap();
        let whole = fs::read(file(&folder)).unwrap();
        let cuts = (0..whole.len()).map(|length| whole[..length].to_vec());
        let flips = (0..8 * whole.len()).map(|bit| {
            let mut bytes = whole.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            bytes
        });
        for damaged in cuts.chain(flips) {
            fs::write(file(&folder), &damaged).unwrap();
            // Twice, since the first reader mends the file. One that takes it for a newer format stops.
            for _ in 0..2 {
                let role = open(&folder)
                    .update(|book| book.records(&RelativePath::new("a").unwrap()).to_vec());
                assert!(
                    role.unwrap_or_default()
                        .iter()
                        .all(|record| record.role != Role::Owner),
                    "{damaged:?}"
                );
            }
        }
    }

    #[test]
    fn a_new_mount_puts_in_doubt_only_what_was_not_flushed_even_after_a_compaction() {
        for compacted in [false, true] {
            let folder = tempfile::tempdir().unwrap();
            let ledger = open(&folder);
            ledger.update(|book| book.set_mount(Stamp(1))).unwrap();
            write(&ledger, "flushed", 1..2);
            let period = ledger.update(|book| book.begin_flush()).unwrap().unwrap();
            write(&ledger, "meanwhile", 1..2);
            ledger.update(|book| book.flushed(period)).unwrap();
            write(&ledger, "later", 0..if compacted { 20_000 } else { 1 });

            let settled = |mount| {
                open(&folder)
                    .update(|book| book.set_mount(Stamp(mount)))
                    .unwrap();
                let certainty = |name| record(&open(&folder), name).unwrap().version.certainty;
                ["flushed", "meanwhile", "later"].map(|name| certainty(name) == Certainty::Settled)
            };
            assert_eq!(settled(1), [true, true, true]);
            assert!(!ledger.update(|book| book.is_flush_due()).unwrap());
            assert_eq!(settled(2), [true, false, false]);
            assert!(ledger.update(|book| book.is_flush_due()).unwrap());
        }
    }

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        write(&open(&folder), "a", 1..2);
        let mut bytes = fs::read(file(&folder)).unwrap();
        bytes[16] = 3;
        fs::write(file(&folder), &bytes).unwrap();
        assert!(
            open(&folder)
                .update(|_| ())
                .unwrap_err()
                .to_string()
                .contains("format version 3")
        );
        assert_eq!(fs::read(file(&folder)).unwrap(), bytes);
    }
}
