//! The ledger's contents: for each path of a destination, what each source last did with it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use indexmap::map::Entry as Place;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::durability::Durability;
use super::shares::Shares;
use crate::wire::message::{Certainty, Digest, Version};
use crate::{Entry, Incarnation, NodeIdentity, RelativePath, Stamp, Timestamp};

/// A location, as the ledger remembers it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// None for the driver.
    pub(crate) node: Option<NodeIdentity>,
    pub(crate) path: Vec<u8>,
}

impl Origin {
    pub(crate) fn new(node: Option<NodeIdentity>, path: &Path) -> Self {
        // Rebuilt from its parts, so that a trailing slash makes no other origin.
        Self {
            node,
            path: PathBuf::from_iter(path)
                .into_os_string()
                .into_encoded_bytes(),
        }
    }
}

/// An origin's place in the book.
pub(crate) type SourceId = u32;

/// What a source has to do with a path of the destination. Stored: add cases only at the end.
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
    /// The destination holds this source's version, and may be the only place that does: the source
    /// pruned it or was restarted. A deletion at the source does not touch it.
    Released,
    /// The same, but only because the ledger was damaged. The source owns it again once a pass has
    /// found the same content at both ends.
    Unconfirmed,
    /// Somebody else put the same content there first.
    Found,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) source: SourceId,
    pub(crate) role: Role,
    pub(crate) folder: bool,
    pub(crate) version: Version,
    /// The copy stamp at the destination.
    pub(crate) copy: Stamp,
    /// Stands for the content and the mode, where one end is a store and cannot hash its copy. Otherwise
    /// it is [`Stamp::NONE`].
    #[serde(skip)]
    pub(crate) content: Stamp,
    /// The book's clock when this process learnt of the record.
    #[serde(skip)]
    pub(crate) learnt: u64,
    /// The period in which it was set, which tells whether the copy is durable.
    #[serde(skip)]
    pub(crate) period: u32,
}

impl Record {
    pub(crate) fn new(source: SourceId, role: Role, entry: &Entry, copy: Stamp) -> Self {
        Self {
            source,
            role,
            folder: entry.is_folder(),
            version: entry.into(),
            copy,
            content: Stamp::NONE,
            learnt: 0,
            period: 0,
        }
    }

    /// Whether the destination got its content from this source.
    pub(crate) fn owns(&self) -> bool {
        self.role == Role::Owner || self.may_be_only_copy()
    }

    pub(crate) fn may_be_only_copy(&self) -> bool {
        matches!(self.role, Role::Released | Role::Unconfirmed)
    }

    /// Whether the source still has the `entry` of this record, and the destination has another's in its place.
    pub(crate) fn is_left_out(&self, entry: &Entry, existing: Option<&Entry>) -> bool {
        let was_replaced =
            self.role == Role::Shared && existing.is_some_and(|copy| !self.describes(copy));
        (self.role == Role::Diverted || was_replaced) && self.version.stamp == entry.stamp()
    }

    /// Whether `existing` is still what this record saw at the destination.
    pub(crate) fn describes(&self, existing: &Entry) -> bool {
        self.folder == existing.is_folder()
            && (self.folder || self.copy == existing.status.copy_stamp())
    }
}

/// Returns the [`Record::content`] of a file whose whole transfer ends with `digest`.
pub(crate) fn content_stamp(digest: &Digest, mode: u32) -> Stamp {
    Stamp::of(digest).with(mode.into())
}

/// One line of the journal. Stored: add cases only at the end.
#[derive(Serialize, Deserialize)]
pub(super) enum Edit {
    AddSource(Origin),
    Set(RelativePath, Record),
    Forget(RelativePath, SourceId),
    /// The source is in this incarnation. If it was in another, what that one delivered is released.
    Incarnation(SourceId, Incarnation),
    /// The destination is on this mount. If it was on another, what was not durable is in doubt.
    Mount(Stamp),
    /// The records that follow belong to this period, which began at this time.
    Period(u32, Timestamp),
    /// The copies of all periods before this one are durable.
    DurableBefore(u32),
    /// As `Set`, with the record's content.
    SetWithContent(RelativePath, Record, Stamp),
}

impl Edit {
    fn set(path: &RelativePath, record: Record) -> Self {
        match record.content {
            Stamp::NONE => Self::Set(path.clone(), record),
            content => Self::SetWithContent(path.clone(), record, content),
        }
    }
}

#[derive(Default)]
pub(crate) struct Book {
    sources: Vec<Origin>,
    ids: HashMap<Origin, SourceId>,
    shares: Shares,
    /// Dense, with a path's first record in place: there may be millions, and few have a second.
    paths: IndexMap<RelativePath, SmallVec<[Record; 1]>>,
    incarnations: HashMap<SourceId, Incarnation>,
    durability: Durability,
    /// The edits that the journal does not have yet, encoded.
    unsaved: Vec<u8>,
    /// Whether to lose one of them could cost a copy, or undo a prune.
    is_unsaved_vital: bool,
    /// All the edits so far, to tell when the journal is mostly dead.
    pub(super) edits: usize,
    /// Counts edits too, but never goes back. It tells which records are newer than a scan.
    pub(crate) clock: u64,
    /// Whether this process has found the journal damaged.
    pub(crate) was_damaged: bool,
}

impl Book {
    pub(crate) fn find_source(&self, origin: &Origin) -> Option<SourceId> {
        self.ids.get(origin).copied()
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
        self.paths.get(path).map_or(&[], SmallVec::as_slice)
    }

    pub(crate) fn record(&self, path: &RelativePath, source: SourceId) -> Option<&Record> {
        self.records(path)
            .iter()
            .find(|record| record.source == source)
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &RelativePath> {
        self.paths.keys()
    }

    /// Returns its own clone of `path`, if it has one.
    pub(super) fn known(&self, path: &RelativePath) -> Option<&RelativePath> {
        self.paths.get_key_value(path).map(|(known, _)| known)
    }

    pub(crate) fn shares(&self) -> &Shares {
        &self.shares
    }

    /// It goes through the paths of every source.
    pub(crate) fn paths_of(&self, source: SourceId) -> impl Iterator<Item = &RelativePath> {
        let has = move |records: &[Record]| records.iter().any(|record| record.source == source);
        self.paths
            .iter()
            .filter(move |(_, records)| has(records))
            .map(|(path, _)| path)
    }

    pub(crate) fn set(&mut self, path: &RelativePath, record: Record) {
        let is_same = |old: &Record| {
            *old == Record {
                learnt: old.learnt,
                period: old.period,
                ..record
            }
        };
        if !self.record(path, record.source).is_some_and(is_same) {
            self.edit(Edit::set(path, record));
        }
    }

    pub(crate) fn incarnation(&self, source: SourceId) -> Option<&Incarnation> {
        self.incarnations.get(&source)
    }

    pub(crate) fn set_incarnation(&mut self, source: SourceId, incarnation: Incarnation) {
        self.edit(Edit::Incarnation(source, incarnation));
    }

    pub(crate) fn set_mount(&mut self, mount: Stamp) {
        if self.durability.mount != Some(mount) {
            self.edit(Edit::Mount(mount));
            if self.paths.is_empty() {
                self.begin_period();
            }
        }
    }

    /// Whether it is time to make the destination durable, so that a reboot will not put it in doubt.
    pub(crate) fn is_flush_due(&self) -> bool {
        self.durability.is_flush_due(Timestamp::now())
    }

    /// Call it before the destination is made durable, and [`Self::flushed`] after. None if no
    /// record waits for that.
    pub(crate) fn begin_flush(&mut self) -> Option<u32> {
        self.durability.has_unflushed().then(|| self.begin_period())
    }

    pub(crate) fn flushed(&mut self, period: u32) {
        self.edit(Edit::DurableBefore(period));
    }

    fn begin_period(&mut self) -> u32 {
        let period = self.durability.period.saturating_add(1);
        self.edit(Edit::Period(period, Timestamp::now()));
        period
    }

    /// Takes from one source's records the right to delete.
    fn release(&mut self, source: SourceId) {
        for record in self.paths.values_mut().flatten() {
            if record.source == source && matches!(record.role, Role::Owner | Role::Unconfirmed) {
                record.role = Role::Released;
            }
        }
    }

    /// Takes that right from all records, since the journal may have lost a word against it.
    pub(super) fn note_damage(&mut self) {
        self.was_damaged = true;
        for record in self
            .paths
            .values_mut()
            .flatten()
            .filter(|record| record.role == Role::Owner)
        {
            record.role = Role::Unconfirmed;
        }
    }

    fn doubt_unflushed(&mut self) {
        for record in self.paths.values_mut().flatten() {
            if !self.durability.is_durable(record.period)
                && record.version.certainty == Certainty::Settled
            {
                record.version.certainty = Certainty::Recent;
            }
        }
    }

    pub(crate) fn forget(&mut self, path: &RelativePath, source: SourceId) {
        if self.record(path, source).is_some() {
            self.edit(Edit::Forget(path.clone(), source));
        }
    }

    pub(crate) fn forget_all(&mut self, path: &RelativePath) {
        for record in self.records(path).to_vec() {
            self.forget(path, record.source);
        }
    }

    fn edit(&mut self, edit: Edit) {
        if let Edit::Set(_, record) | Edit::SetWithContent(_, record, _) = &edit {
            self.is_unsaved_vital |= matches!(record.role, Role::Released | Role::Pruned);
        }
        // Writing to a vector cannot fail.
        let _ = postcard::to_io(&edit, &mut self.unsaved);
        self.replay(edit);
    }

    /// The encoded edits that the journal lacks, and whether it must wait for them to reach the disk.
    pub(super) fn take_unsaved(&mut self) -> (Vec<u8>, bool) {
        (
            std::mem::take(&mut self.unsaved),
            std::mem::take(&mut self.is_unsaved_vital),
        )
    }

    pub(super) fn replay(&mut self, edit: Edit) {
        self.edits += 1;
        self.clock += 1;
        match edit {
            Edit::AddSource(origin) => {
                self.ids
                    .entry(origin.clone())
                    .or_insert(self.sources.len() as SourceId);
                self.sources.push(origin);
            }
            Edit::Set(path, record) => self.insert(path, record),
            Edit::SetWithContent(path, record, content) => {
                self.insert(path, Record { content, ..record })
            }
            Edit::Incarnation(source, incarnation) => {
                if self.incarnations.insert(source, incarnation).is_some() {
                    self.release(source);
                }
            }
            Edit::Mount(mount) => {
                self.doubt_unflushed();
                self.durability.remount(mount);
            }
            Edit::Period(period, began) => {
                (self.durability.period, self.durability.began) = (period, began)
            }
            Edit::DurableBefore(period) => {
                self.durability.durable_before = self.durability.durable_before.max(period);
            }
            Edit::Forget(path, source) => {
                let Some(records) = self.paths.get_mut(&path) else {
                    return;
                };
                if let Some(index) = records.iter().position(|record| record.source == source) {
                    records.remove(index);
                    self.shares.remove(source, &path);
                }
                if records.is_empty() {
                    self.paths.swap_remove(&path);
                }
            }
        }
    }

    fn insert(&mut self, path: RelativePath, new: Record) {
        // A folder can have many owners, and anything else only one.
        let is_displaced = |old: &Record| new.owns() && old.owns() && !(new.folder && old.folder);
        self.shares.add(new.source, &path);
        let records = match self.paths.entry(path) {
            Place::Vacant(place) => place.insert(SmallVec::new()),
            Place::Occupied(mut place) => {
                let path = place.key().clone();
                place.get_mut().retain(|old| {
                    let goes = old.source == new.source || is_displaced(old);
                    if goes {
                        self.shares.remove(old.source, &path);
                    }
                    !goes
                });
                place.into_mut()
            }
        };
        records.push(Record {
            learnt: self.clock,
            period: self.durability.note_record(),
            ..new
        });
    }

    /// Growing a step at a time would hash each path again and again.
    pub(super) fn make_room(&mut self, encoded_bytes: usize) {
        const TYPICAL_EDIT: usize = 64;
        self.paths.reserve(encoded_bytes / TYPICAL_EDIT);
    }

    pub(super) fn clear(&mut self) {
        *self = Self {
            clock: self.clock,
            ..Self::default()
        };
    }

    pub(super) fn is_mostly_dead(&self) -> bool {
        self.edits > 10_000
            && self.edits > 3 * self.paths.len()
            && self.edits > 3 * self.live_edits()
    }

    pub(super) fn live_edits(&self) -> usize {
        self.sources.len() + self.paths.values().map(SmallVec::len).sum::<usize>()
    }

    /// The fewest edits that rebuild this book, encoded.
    pub(super) fn snapshot(&self) -> Vec<u8> {
        let Durability {
            mount,
            period,
            began,
            durable_before,
            ..
        } = self.durability;
        let sources = self.sources.iter().cloned().map(Edit::AddSource);
        let incarnations = self
            .incarnations
            .iter()
            .map(|(&source, &now)| Edit::Incarnation(source, now));
        let records = |durable: bool| {
            let all = self
                .paths
                .iter()
                .flat_map(|(path, records)| records.iter().map(move |record| (path, record)));
            all.filter(move |(_, record)| self.durability.is_durable(record.period) == durable)
                .map(|(path, &record)| Edit::set(path, record))
        };
        let edits = sources
            .chain(incarnations)
            .chain(mount.map(Edit::Mount))
            // A journal starts in period 0, and any record that is durable has that one behind it.
            .chain(records(true))
            .chain([
                Edit::DurableBefore(durable_before),
                Edit::Period(period, began),
            ])
            .chain(records(false));
        let mut encoded = Vec::new();
        edits.for_each(|edit| drop(postcard::to_io(&edit, &mut encoded)));
        encoded
    }
}
