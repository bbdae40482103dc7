//! The ledger's contents: for each path of a destination, what each source last did with it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::wire::message::Version;
use crate::{Entry, NodeIdentity, RelativePath, Stamp};

/// A location, as the ledger remembers it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// None for the driver.
    pub(crate) node: Option<NodeIdentity>,
    pub(crate) path: Vec<u8>,
}

impl Origin {
    pub(crate) fn new(node: Option<NodeIdentity>, path: &Path) -> Self {
        // Rebuilt from its parts, so that a trailing slash makes no other origin.
        Self { node, path: PathBuf::from_iter(path).into_os_string().into_encoded_bytes() }
    }
}

/// An origin's place in the book.
pub(crate) type SourceId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    /// The destination holds this source's version.
    Owner,
    /// A pass is about to make it the owner.
    Claimed,
    /// It has the same content as the owner.
    Shared,
    /// Its version went to the conflicts folder.
    Diverted,
    /// The destination's copy was pruned, and is not to be fetched again.
    Pruned,
    /// The source's copy was pruned, so the destination's is not to be deleted.
    Released,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) source: SourceId,
    pub(crate) role: Role,
    pub(crate) folder: bool,
    pub(crate) version: Version,
    /// The copy stamp at the destination.
    pub(crate) copy: Stamp,
    /// The book's clock when this process learnt of the record.
    #[serde(skip)]
    pub(crate) learnt: u64,
}

impl Record {
    pub(crate) fn new(source: SourceId, role: Role, entry: &Entry, copy: Stamp) -> Self {
        Self { source, role, folder: entry.is_folder(), version: entry.into(), copy, learnt: 0 }
    }

    /// Whether the destination got its content from this source.
    pub(crate) fn owns(&self) -> bool {
        matches!(self.role, Role::Owner | Role::Released)
    }

    /// Whether `existing` is still what this record saw at the destination.
    pub(crate) fn describes(&self, existing: &Entry) -> bool {
        self.folder == existing.is_folder() && (self.folder || self.copy == existing.status.copy_stamp())
    }
}

/// One line of the journal. Stored: add cases only at the end.
#[derive(Serialize, Deserialize)]
pub(super) enum Edit {
    AddSource(Origin),
    Set(RelativePath, Record),
    Forget(RelativePath, SourceId),
}

#[derive(Default)]
pub(crate) struct Book {
    sources: Vec<Origin>,
    paths: HashMap<RelativePath, Vec<Record>>,
    /// The edits that the journal does not have yet, encoded.
    pub(super) unsaved: Vec<u8>,
    /// All the edits so far, to tell when the journal is mostly dead.
    pub(super) edits: usize,
    /// Counts edits too, but never goes back. It tells which records are newer than a scan.
    pub(crate) clock: u64,
}

impl Book {
    pub(crate) fn find_source(&self, origin: &Origin) -> Option<SourceId> {
        self.sources.iter().position(|known| known == origin).map(|index| index as SourceId)
    }

    pub(crate) fn add_source(&mut self, origin: &Origin) -> SourceId {
        self.find_source(origin).unwrap_or_else(|| {
            self.edit(Edit::AddSource(origin.clone()));
            self.sources.len() as SourceId - 1
        })
    }

    pub(crate) fn origins(&self) -> &[Origin] {
        &self.sources
    }

    pub(crate) fn records(&self, path: &RelativePath) -> &[Record] {
        self.paths.get(path).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn record(&self, path: &RelativePath, source: SourceId) -> Option<&Record> {
        self.records(path).iter().find(|record| record.source == source)
    }

    pub(crate) fn paths_of(&self, source: SourceId) -> impl Iterator<Item = &RelativePath> {
        let has = move |records: &[Record]| records.iter().any(|record| record.source == source);
        self.paths.iter().filter(move |(_, records)| has(records)).map(|(path, _)| path)
    }

    pub(crate) fn set(&mut self, path: &RelativePath, record: Record) {
        if self.record(path, record.source).is_none_or(|old| *old != Record { learnt: old.learnt, ..record })
        {
            self.edit(Edit::Set(path.clone(), record));
        }
    }

    pub(crate) fn forget(&mut self, path: &RelativePath, source: SourceId) {
        if self.record(path, source).is_some() {
            self.edit(Edit::Forget(path.clone(), source));
        }
    }

    fn edit(&mut self, edit: Edit) {
        // Writing to a vector cannot fail.
        let _ = postcard::to_io(&edit, &mut self.unsaved);
        self.replay(edit);
    }

    pub(super) fn replay(&mut self, edit: Edit) {
        self.edits += 1;
        self.clock += 1;
        match edit {
            Edit::AddSource(origin) => self.sources.push(origin),
            Edit::Set(path, new) => {
                let records = self.paths.entry(path).or_insert_with(|| Vec::with_capacity(1));
                // A folder can have many owners, and anything else only one.
                let displaced = |old: &Record| new.owns() && old.owns() && !(new.folder && old.folder);
                records.retain(|old| old.source != new.source && !displaced(old));
                records.push(Record { learnt: self.clock, ..new });
            }
            Edit::Forget(path, source) => {
                let Some(records) = self.paths.get_mut(&path) else { return };
                records.retain(|record| record.source != source);
                if records.is_empty() {
                    self.paths.remove(&path);
                }
            }
        }
    }

    /// Growing a step at a time would hash each path again and again.
    pub(super) fn make_room(&mut self, encoded_bytes: usize) {
        const TYPICAL_EDIT: usize = 64;
        self.paths.reserve(encoded_bytes / TYPICAL_EDIT);
    }

    pub(super) fn clear(&mut self) {
        *self = Self { clock: self.clock, ..Self::default() };
    }

    pub(super) fn is_mostly_dead(&self) -> bool {
        self.edits > 10_000 && self.edits > 3 * self.paths.len() && self.edits > 3 * self.live_edits()
    }

    pub(super) fn live_edits(&self) -> usize {
        self.sources.len() + self.paths.values().map(Vec::len).sum::<usize>()
    }

    /// The fewest edits that rebuild this book, encoded.
    pub(super) fn snapshot(&self) -> Vec<u8> {
        let sources = self.sources.iter().cloned().map(Edit::AddSource);
        let records = self
            .paths
            .iter()
            .flat_map(|(path, records)| records.iter().map(|&record| Edit::Set(path.clone(), record)));
        let mut encoded = Vec::new();
        sources.chain(records).for_each(|edit| drop(postcard::to_io(&edit, &mut encoded)));
        encoded
    }
}
