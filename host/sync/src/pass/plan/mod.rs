//! Decides what a pass must do, from two listings and the ledger. No I/O happens here.

mod removals;

use std::cmp::Ordering;
use std::collections::HashMap;
use std::num::NonZeroU64;

use super::item::{Displaced, Item, Verdict};
use super::options::{Options, Purpose};
use super::rules::{Deletion, Ownership, may_delete, ownership};
use super::trees::Trees;
use crate::Signature;
use crate::ledger::book::{Book, Origin, Record, Role, SourceId};
use crate::wire::message::{Certainty, Keep};
use crate::{Entry, Holds, Kind, RelativePath, Shape, Stamp, Subtrees, is_log};

#[derive(Default)]
pub(super) struct Plan<'a> {
    /// In path order. A path that needs nothing has no item.
    pub(super) items: Vec<Item<'a>>,
    /// Files that `delete` would remove, had they not come from another node.
    pub(super) spared: usize,
    /// How many of the source's records belong to a listed path.
    pub(super) records_seen: usize,
    /// Whether `delete` has spared something only because the ledger was damaged.
    pub(super) is_ledger_in_doubt: bool,
}

/// A file with several names, and the held or finished folder that they are in. The stamp is there
/// because a number can pass to another file while a scan runs.
type Inode<'a> = (NonZeroU64, Stamp, Option<&'a RelativePath>);

pub(super) struct Planner<'a, 'b> {
    trees: &'a Trees,
    options: &'b Options,
    holds: &'b Holds,
    book: &'b Book,
    origin: &'b Origin,
    /// None if the ledger has never heard of this source.
    source: Option<SourceId>,

    /// Whether to wait for another node's claim, or to give way to it.
    patient: bool,
    /// The first name of each file that has several, and whether it is to be copied.
    originals: HashMap<Inode<'a>, (&'a RelativePath, bool)>,
    /// A folder whose path a living node holds as something else, and the verdict on its contents.
    blocked: Option<(&'a RelativePath, Verdict<'a>)>,
    /// A finished folder, and whether it was pruned and has not changed since.
    group: Option<(&'a RelativePath, bool)>,
    plan: Plan<'a>,
}

impl<'a, 'b> Planner<'a, 'b> {
    pub(super) fn new(
        trees: &'a Trees,
        options: &'b Options,
        holds: &'b Holds,
        book: &'b Book,
        origin: &'b Origin,
        patient: bool,
    ) -> Self {
        let source = book.find_source(origin);

        let (originals, blocked, group, plan) = Default::default();
        Self {
            trees,
            options,
            holds,
            book,
            origin,
            source,
            patient,
            originals,
            blocked,
            group,
            plan,
        }
    }

    pub(super) fn plan(mut self) -> Plan<'a> {
        let mut sources = self.trees.source.entries().iter().peekable();
        let mut copies = self.trees.destination.entries().iter().peekable();
        loop {
            let order = match (sources.peek(), copies.peek()) {
                (None, None) => return self.finish(),
                (Some(entry), Some(existing)) => entry.path.cmp(&existing.path),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
            };
            match (
                sources.next_if(|_| order.is_le()),
                copies.next_if(|_| order.is_ge()),
            ) {
                (Some(entry), existing) => {
                    self.judge(entry, existing);
                    // A folder that has become a file stays or goes whole.
                    while !entry.is_folder()
                        && copies
                            .next_if(|inner| entry.path.contains(&inner.path))
                            .is_some()
                    {}
                }
                (None, extra) => extra.into_iter().for_each(|extra| self.judge_extra(extra)),
            }
        }
    }

    fn record_of(&self, copy: &Entry) -> Option<&'b Record> {
        self.own_record(self.book.records(&copy.path))
    }

    fn ownership(&self, copy: &Entry) -> Ownership {
        ownership(self.record_of(copy), copy)
    }

    fn own_record(&self, records: &'b [Record]) -> Option<&'b Record> {
        records
            .iter()
            .find(|record| Some(record.source) == self.source)
    }

    /// Whether the record is that of another node, which still lives.
    fn lives(&self, record: &Record) -> bool {
        let node = self.origin_of(record).and_then(|other| other.node.as_ref());
        let node = node.filter(|&node| Some(node) != self.origin.node.as_ref());
        node.zip(self.options.peers.as_ref())
            .is_some_and(|(node, peers)| peers.contains(node))
    }

    /// Whether another node is about to write the path, or has done so since the scan began.
    fn is_writing(&self, record: &Record) -> bool {
        self.lives(record)
            && (record.role == Role::Claimed || record.owns() && record.learnt > self.trees.clock)
    }

    fn origin_of(&self, record: &Record) -> Option<&'b Origin> {
        self.book.origins().get(record.source as usize)
    }

    fn judge(&mut self, entry: &'a Entry, existing: Option<&'a Entry>) {
        let records = self.book.records(&entry.path);
        let own = self.own_record(records);
        self.plan.records_seen += usize::from(own.is_some());
        let is_trusted =
            |own: &&Record| own.role != Role::Unconfirmed && own.version.vouches_for(entry);
        let trusted = own.filter(is_trusted).filter(|_| !self.options.checksum);
        if self.stays_pruned(entry, existing) || self.stays_left_out(entry, existing, own) {
            return;
        }

        let rival = self.rival(records, entry, existing);
        let verdict = match (
            self.blocked
                .filter(|(folder, _)| folder.contains(&entry.path)),
            rival,
        ) {
            (Some(_), _) if trusted.is_some_and(|own| own.role == Role::Diverted) => {
                self.stays_diverted()
            }
            (Some((_, verdict)), _) => Some(verdict),
            (None, Some(rival)) => self.judge_rivalry(entry, existing, trusted, rival),
            (None, None) => self.judge_own(entry, existing, own, trusted),
        };
        let Some(mut verdict) = verdict else { return };
        let rival = rival.and_then(|rival| self.origin_of(rival)?.node.as_ref());
        let mut displaced = rival.map(|node| Displaced::Node(node.name.as_str().into()));
        if let Some(existing) =
            existing.filter(|existing| rival.is_none() && self.destroys_unknown(entry, existing))
        {
            displaced = Some(Displaced::Unknown);
            if verdict == Verdict::Copy
                && existing.kind == entry.kind
                && existing.size() == entry.size()
            {
                verdict = Verdict::Compare;
            }
        }
        if let Some(existing) =
            existing.filter(|it| self.options.purpose == Purpose::Restore && it.is_file())
        {
            displaced = Some(Displaced::Earlier);
            if verdict == Verdict::Copy && entry.is_file() && existing.size() == entry.size() {
                verdict = Verdict::Compare;
            }
        }
        let mut item = Item {
            displaced,
            ..Item::new(entry, existing, verdict)
        };
        if self.options.purpose.keeps_replaced() && item.displaced.is_none() {
            self.guard_earlier_version(&mut item, own);
        }
        item.trusted = self.trusted_part(&item, own);
        self.plan.items.push(item);
    }

    /// Between flushes, a job compares only the end of a large log with the copy that it has made itself.
    fn trusted_part(&self, item: &Item<'_>, own: Option<&Record>) -> u64 {
        let Options {
            purpose,
            fsync,
            checksum,
            ..
        } = *self.options;
        let is_routine = matches!(purpose, Purpose::Job | Purpose::Results | Purpose::Onward)
            && !fsync
            && !checksum;
        let Some(copy) = item
            .existing
            .filter(|_| is_routine && item.carries_data() && is_log(&item.entry.path))
        else {
            return 0;
        };
        let has_not_changed = own.is_some_and(|own| own.version.stamp == item.entry.stamp());
        if ownership(own, copy) == Ownership::Ours
            && (has_not_changed || copy.size() < item.entry.size())
        {
            Signature::trusted_of(copy.size(), item.entry.size())
        } else {
            0
        }
    }

    /// Whether a commit has chosen another node's version of a file that has not changed since.
    fn stays_left_out(
        &self,
        entry: &Entry,
        existing: Option<&Entry>,
        own: Option<&Record>,
    ) -> bool {
        own.is_some_and(|own| own.is_left_out(entry, existing))
            && self.trees.folders.gathered.covers(&entry.path)
    }

    /// A flush takes no record's word for it that the conflicts folder still has the file.
    fn stays_diverted(&self) -> Option<Verdict<'a>> {
        self.options.fsync.then_some(Verdict::Divert)
    }

    /// Less never destroys more: says when the destination is to keep what `item` replaces.
    fn guard_earlier_version(&self, item: &mut Item<'_>, own: Option<&Record>) {
        let Some(existing) = item.existing else {
            return;
        };
        let is_only_copy = own.is_some_and(Record::may_be_only_copy);
        let was_open = own.is_some_and(|own| own.version.certainty == Certainty::Open);
        let is_kept_by_source = self
            .trees
            .kept
            .get(&existing.path)
            .is_some_and(|size| *size >= existing.size());
        item.keep = match self.options.purpose {
            _ if is_only_copy => Keep::Always,
            Purpose::Versions => Keep::Never,
            Purpose::Onward if is_kept_by_source => Keep::Never,
            Purpose::Results if !was_open && !is_log(&item.entry.path) => Keep::IfLongerOrOpen,
            _ => Keep::IfLonger,
        };
        let is_lost = match (&existing.kind, item.verdict) {
            _ if item.keep == Keep::Never => false,
            (Kind::Link(_), _) => false,
            (Kind::File, Verdict::Twin(_)) => {
                let is_same = (existing.size(), existing.status.modified)
                    == (item.entry.size(), item.entry.status.modified);
                existing.size() > item.entry.size() || is_only_copy && !is_same
            }
            (Kind::File, _) => !item.entry.is_file(),
            (Kind::Folder, _) => {
                !item.entry.is_folder() && self.trees.destination.subtree(&existing.path).len() > 1
            }
        };
        item.displaced = is_lost.then_some(Displaced::Earlier);
    }

    fn is_pruned(&self, entry: &Entry) -> bool {
        let own = self.own_record(self.book.records(&entry.path));
        own.is_some_and(|own| {
            own.role == Role::Pruned
                && (own.folder && entry.is_folder() || own.version.stamp == entry.stamp())
        })
    }

    /// A finished folder comes back whole if any part of it has changed.
    fn stays_pruned(&mut self, entry: &Entry, existing: Option<&Entry>) -> bool {
        // A scan beside a prune may still list what that is about to remove.
        if existing.is_some_and(|copy| self.ownership(copy) != Ownership::Condemned)
            || self.trees.destination.survey.shape == Shape::Missing
            || !self.is_pruned(entry)
        {
            return false;
        }
        let folders = &self.trees.folders;
        let Some(folder) = folders
            .finished
            .around(&entry.path)
            .or(folders.gathered.around(&entry.path))
        else {
            return true;
        };
        let known = self
            .group
            .filter(|(known, _)| *known == folder)
            .map(|(_, pruned)| pruned);
        let pruned = known.unwrap_or_else(|| {
            self.trees.source.subtree(folder).iter().all(|entry| {
                self.is_pruned(entry) || self.stays_left_out(entry, None, self.record_of(entry))
            })
        });
        self.group = Some((folder, pruned));
        pruned
    }

    /// The other source that has the path, or is about to. Folders are no one's alone.
    fn rival(
        &self,
        records: &'b [Record],
        entry: &Entry,
        existing: Option<&Entry>,
    ) -> Option<&'b Record> {
        if self.options.peers.is_none()
            || entry.is_folder() && existing.is_some_and(Entry::is_folder)
        {
            return None;
        }
        let others = records.iter().filter(|record| {
            Some(record.source) != self.source && !(record.folder && entry.is_folder())
        });
        others
            .filter(|record| record.owns() && existing.is_some() || self.is_writing(record))
            .max_by_key(|record| self.lives(record))
    }

    fn judge_rivalry(
        &mut self,
        entry: &'a Entry,
        existing: Option<&Entry>,
        trusted: Option<&Record>,
        rival: &Record,
    ) -> Option<Verdict<'a>> {
        let lives = self.lives(rival);
        let waits = self.patient
            && self.is_writing(rival)
            && (rival.role == Role::Claimed || existing.is_none());
        if entry.is_folder() && lives {
            self.blocked = Some((
                &entry.path,
                if waits {
                    Verdict::Wait
                } else {
                    Verdict::Divert
                },
            ));
        }
        let alike = existing
            .is_some_and(|existing| existing.kind == entry.kind && existing.size() == entry.size());
        match trusted {
            // Even a dead node's path passes only to the next one that writes it.
            Some(own) if own.role == Role::Diverted && (lives || !entry.is_folder()) => {
                return self.stays_diverted();
            }
            Some(own)
                if own.role == Role::Shared
                    && existing.is_some_and(|existing| own.describes(existing)) =>
            {
                return None;
            }
            _ => {}
        }
        Some(match (lives, alike, entry.is_file()) {
            _ if waits => Verdict::Wait,
            (_, true, false) => Verdict::Share,
            (true, true, true) => Verdict::Contest,
            (true, false, _) => Verdict::Divert,
            (false, true, true) => Verdict::Compare,
            (false, false, _) => Verdict::Copy,
        })
    }

    /// Whether writing `entry` would destroy something that this source did not bring, and that the
    /// user would not expect to lose.
    fn destroys_unknown(&self, entry: &Entry, existing: &Entry) -> bool {
        let is_mirrored = self.options.is_mirror() && self.trees.allows_deletion(self.options);
        let is_store = !self.trees.abilities.folders;
        if is_store && entry.target().is_some() && self.options.purpose == Purpose::Copy {
            // Such a link only hides what it replaces.
            return false;
        }
        if !existing.is_folder() {
            // An object and a folder of one name do not look like rivals to the user of a bucket.
            let is_surprise = is_store && existing.is_file() && entry.is_folder() && !is_mirrored;
            let is_guarded = self.options.peers.is_some() || is_surprise;
            let is_replaced = entry.is_file() || entry.kind != existing.kind;
            return is_guarded
                && is_replaced
                && matches!(
                    self.ownership(existing),
                    Ownership::Foreign | Ownership::Condemned
                );
        }
        // The listing does not show what is excluded.
        let is_all_listed = self.options.excludes.is_empty();
        let mut contents = self
            .trees
            .destination
            .subtree(&existing.path)
            .iter()
            .filter(|inner| !inner.is_folder());
        let may_go = |copy: &Entry| may_delete(Deletion::Obstacle, self.record_of(copy), copy);
        !(entry.is_folder() || is_all_listed && (is_mirrored || contents.all(may_go)))
    }

    fn judge_own(
        &mut self,
        entry: &'a Entry,
        existing: Option<&Entry>,
        own: Option<&Record>,
        trusted: Option<&Record>,
    ) -> Option<Verdict<'a>> {
        let existing = existing.filter(|existing| existing.kind == entry.kind);
        let recorded = |own: Option<&Record>| {
            let own = own.filter(|own| own.owns() || own.role == Role::Found);
            own.zip(existing)
                .is_some_and(|(own, existing)| own.describes(existing))
        };
        // What a listing does not show may be the same.
        let same_metadata = existing.is_some_and(|Entry { status, .. }| {
            !(status.has_metadata() && entry.status.has_metadata())
                || (status.mode, status.modified) == (entry.status.mode, entry.status.modified)
        });
        let verdict = match (&entry.kind, existing) {
            (_, None) => Some(Verdict::Copy),
            // With many sources, a folder's time is that of the last one to change it.
            (Kind::Folder, Some(_)) => {
                let own = own.filter(|own| own.owns() && own.role != Role::Unconfirmed);
                let unchanged = own.is_some_and(|own| own.version.stamp == entry.stamp());
                (!(unchanged && (same_metadata || self.options.peers.is_some())))
                    .then_some(Verdict::Seal)
            }
            (Kind::Link(_), Some(_)) => {
                // A store's link costs a request to read, unless the record is of this very link.
                let is_current =
                    |own: &&Record| !self.trees.has_store || own.version.stamp == entry.stamp();
                (!recorded(
                    own.filter(is_current)
                        .filter(|own| own.role != Role::Unconfirmed),
                ))
                .then_some(Verdict::Compare)
            }
            (Kind::File, Some(_)) if recorded(trusted) => None,
            (Kind::File, Some(existing)) if same_metadata && existing.size() == entry.size() => {
                Some(Verdict::Compare)
            }
            (Kind::File, Some(_)) => Some(Verdict::Copy),
        };

        // A held or finished folder moves at its own time, so it shares no file with the rest.
        let Some(twin) = entry
            .status
            .twin
            .filter(|_| entry.is_file() && self.trees.abilities.hard_links)
        else {
            return verdict;
        };
        let folders = &self.trees.folders;
        let key = (
            twin,
            entry.stamp(),
            folders
                .held
                .around(&entry.path)
                .or(folders.finished.around(&entry.path)),
        );
        let (original, copied) = *self
            .originals
            .entry(key)
            .or_insert((&entry.path, verdict.is_some()));
        if *original == entry.path {
            verdict
        } else {
            (copied || verdict.is_some()).then_some(Verdict::Twin(original))
        }
    }
}

/// Has each group that is written get its markers last, even those that the destination has already.
/// That is the only commit which a destination without renames has.
pub(super) fn resend_markers<'a>(trees: &'a Trees, holds: &Holds, items: &mut Vec<Item<'a>>) {
    let written = items.iter().filter(|item| item.writes());
    let groups: Subtrees = written
        .filter_map(|item| trees.folders.finished.around(&item.entry.path))
        .cloned()
        .collect();
    let markers = groups.iter().flat_map(|group| holds.marker_paths(group));
    let markers = markers
        .filter_map(|marker| trees.source.get(&marker))
        .filter(|marker| marker.is_file());
    let mut unchanged = Vec::new();
    for marker in markers {
        match items.binary_search_by(|item| item.entry.path.cmp(&marker.path)) {
            Ok(index) => items[index].is_marker = true,
            Err(_) => {
                let item = Item::new(marker, trees.destination.get(&marker.path), Verdict::Copy);
                unchanged.push(Item {
                    is_marker: true,
                    keep: Keep::Never,
                    ..item
                });
            }
        }
    }
    if !unchanged.is_empty() {
        items.extend(unchanged);
        items.sort_by(|a, b| a.entry.path.cmp(&b.entry.path));
        items.dedup_by(|a, b| a.entry.path == b.entry.path);
    }
}
