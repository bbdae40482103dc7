//! Decides what a pass must do, from two listings and the ledger. No I/O happens here.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::num::NonZeroU64;

use super::{Options, Purpose, Trees};
use crate::ledger::book::{Book, Origin, Record, Role, SourceId};
use crate::wire::message::{Certainty, Keep, Version};
use crate::{Entry, Kind, RelativePath, Shape, Stamp, Subtrees, is_log};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict<'a> {
    /// It differs, or is missing.
    Copy,
    /// Only its content can tell whether it differs.
    Compare,
    /// It is a second name for this file.
    Twin(&'a RelativePath),
    /// The folder is there, and needs its mode and time.
    Seal,
    /// It is only at the destination, which is the item's entry.
    Remove,
    /// The source's record of it has no more use.
    Forget,
    /// A living node owns the path. If the content is the same, it is shared; if not, diverted.
    Contest,
    Share,
    Divert,
    /// A living node is about to write the path.
    Wait,
}

pub(super) struct Item<'a> {
    pub(super) entry: &'a Entry,
    pub(super) existing: Option<&'a Entry>,
    pub(super) verdict: Verdict<'a>,
    /// Whose version is at the destination, if it must be kept when this item overwrites it.
    pub(super) displaced: Option<Displaced>,
    /// For a file that replaces this source's own earlier one. The destination decides, since only it
    /// sees the sizes as they are at that moment.
    pub(super) keep: Keep,
    /// What to record of the source, if no transfer tells better.
    pub(super) version: Version,
}

pub(super) enum Displaced {
    Node(Box<str>),
    Unknown,
    /// The source's own earlier version, which a link or a folder is about to replace.
    Earlier,
}

impl<'a> Item<'a> {
    fn new(entry: &'a Entry, existing: Option<&'a Entry>, verdict: Verdict<'a>) -> Self {
        Self { entry, existing, verdict, displaced: None, keep: Keep::default(), version: entry.into() }
    }

    /// What is at the destination now, and will be kept nowhere once this is written.
    pub(super) fn replaced(&self) -> Option<&Entry> {
        self.existing.filter(|_| self.displaced.is_none())
    }

    pub(super) fn writes(&self) -> bool {
        matches!(self.verdict, Verdict::Copy | Verdict::Compare | Verdict::Twin(_))
    }

    /// A folder's record says that the source has a part in it, and goes only with that part.
    pub(super) fn follows_deletion(&self) -> bool {
        (self.verdict == Verdict::Remove && !self.is_superseded())
            || (self.verdict == Verdict::Forget && self.entry.is_folder())
    }

    /// Whether it is left from an earlier save of a checkpoint, and moves to the private folder.
    pub(super) fn is_superseded(&self) -> bool {
        self.verdict == Verdict::Remove && self.displaced.is_some()
    }

    /// Whether its group is incomplete until it has been delivered.
    pub(super) fn needs_delivery(&self) -> bool {
        match self.entry.kind {
            _ if self.verdict == Verdict::Wait => true,
            Kind::File => self.writes(),
            Kind::Link(_) => self.verdict == Verdict::Copy,
            Kind::Folder => false,
        }
    }
}

#[derive(Default)]
pub(super) struct Plan<'a> {
    /// In path order. A path that needs nothing has no item.
    pub(super) items: Vec<Item<'a>>,
    /// Files that `delete` would remove, had they not come from another node.
    pub(super) spared: usize,
    /// How many of the source's records belong to a listed path.
    pub(super) records_seen: usize,
}

/// A file with several names, and the held or finished folder that they are in. The stamp is there
/// because a number can pass to another file while a scan runs.
type Inode<'a> = (NonZeroU64, Stamp, Option<&'a RelativePath>);

pub(super) struct Planner<'a, 'b> {
    trees: &'a Trees,
    options: &'b Options,
    book: &'b Book,
    origin: &'b Origin,
    /// None if the ledger has never heard of this source.
    source: Option<SourceId>,
    /// For each of the book's sources: whether it is another node that still lives.
    living: Vec<bool>,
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
        book: &'b Book,
        origin: &'b Origin,
        patient: bool,
    ) -> Self {
        let peers = options.peers.as_deref().unwrap_or_default();
        let lives = |other: &Origin| {
            other.node != origin.node && other.node.as_ref().is_some_and(|node| peers.contains(node))
        };
        let (source, living) = (book.find_source(origin), book.origins().iter().map(lives).collect());
        let (originals, blocked, group, plan) = Default::default();
        Self { trees, options, book, origin, source, living, patient, originals, blocked, group, plan }
    }

    pub(super) fn plan(mut self) -> Plan<'a> {
        let mut sources = self.trees.source.entries().iter().peekable();
        let mut copies = self.trees.destination.entries().iter().peekable();
        loop {
            let order = match (sources.peek(), copies.peek()) {
                (None, None) => return self.with_superseded(),
                (Some(entry), Some(existing)) => entry.path.cmp(&existing.path),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
            };
            match (sources.next_if(|_| order.is_le()), copies.next_if(|_| order.is_ge())) {
                (Some(entry), existing) => {
                    self.judge(entry, existing);
                    // A folder that has become a file stays or goes whole.
                    while !entry.is_folder()
                        && copies.next_if(|inner| entry.path.contains(&inner.path)).is_some()
                    {
                    }
                }
                (None, extra) => extra.into_iter().for_each(|extra| self.judge_extra(extra)),
            }
        }
    }

    /// A checkpoint that a restarted source saves again must not take over files of the earlier save, under
    /// the new marker. It is saved again if the largest file that the source had in it is replaced.
    fn with_superseded(mut self) -> Plan<'a> {
        let trees = self.trees;
        let replaced =
            self.plan.items.iter().filter(|item| item.keep == Keep::Always && item.verdict == Verdict::Copy);
        let groups: Subtrees =
            replaced.filter_map(|item| trees.folders.finished.around(&item.entry.path)).cloned().collect();
        let is_earlier = |copy: &&Entry| {
            let records = self.book.records(&copy.path);
            let is_shared = records.iter().any(|record| Some(record.source) != self.source);
            let own =
                self.own_record(records).filter(|own| own.role == Role::Released && own.describes(copy));
            !copy.is_folder() && own.is_some() && !is_shared
        };
        let mut superseded = Vec::new();
        for group in groups.iter() {
            let earlier = || trees.destination.subtree(group).iter().filter(is_earlier);
            let is_replaced = |old: &Entry| {
                trees.source.get(&old.path).is_some_and(|new| new.status.modified != old.status.modified)
            };
            if earlier().max_by_key(|copy| copy.size()).is_some_and(is_replaced) {
                let left = earlier().filter(|copy| trees.source.get(&copy.path).is_none());
                superseded.extend(left.map(|copy| Item {
                    displaced: Some(Displaced::Earlier),
                    ..Item::new(copy, Some(copy), Verdict::Remove)
                }));
            }
        }
        if !superseded.is_empty() {
            self.plan.items.extend(superseded);
            self.plan.items.sort_by(|a, b| a.entry.path.cmp(&b.entry.path));
        }
        self.plan
    }

    fn own_record(&self, records: &'b [Record]) -> Option<&'b Record> {
        records.iter().find(|record| Some(record.source) == self.source)
    }

    fn lives(&self, record: &Record) -> bool {
        self.living.get(record.source as usize) == Some(&true)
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
        let trusted = own.filter(|own| own.version.vouches_for(entry) && !self.options.checksum);
        if self.stays_pruned(entry, existing) {
            return;
        }

        let rival = self.rival(records, entry, existing);
        let verdict = match (self.blocked.filter(|(folder, _)| folder.contains(&entry.path)), rival) {
            (Some(_), _) if trusted.is_some_and(|own| own.role == Role::Diverted) => self.stays_diverted(),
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
            if verdict == Verdict::Copy && existing.kind == entry.kind && existing.size() == entry.size() {
                verdict = Verdict::Compare;
            }
        }
        let mut item = Item { displaced, ..Item::new(entry, existing, verdict) };
        if self.options.purpose == Purpose::Results && item.displaced.is_none() {
            self.guard_earlier_version(&mut item, own);
        }
        self.plan.items.push(item);
    }

    /// A flush takes no record's word for it that the conflicts folder still has the file.
    fn stays_diverted(&self) -> Option<Verdict<'a>> {
        self.options.fsync.then_some(Verdict::Divert)
    }

    /// Less never destroys more: says when the destination is to keep what `item` replaces.
    fn guard_earlier_version(&self, item: &mut Item<'_>, own: Option<&Record>) {
        let Some(existing) = item.existing else { return };
        let is_only_copy = own.is_some_and(|own| own.role == Role::Released);
        let was_open = own.is_some_and(|own| own.version.certainty == Certainty::Open);
        item.keep = match () {
            () if is_only_copy => Keep::Always,
            () if was_open || is_log(&item.entry.path) => Keep::IfLonger,
            () => Keep::IfLongerOrOpen,
        };
        let is_lost = match (&existing.kind, item.verdict) {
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
        if existing.is_some()
            || self.trees.destination.survey.shape == Shape::Missing
            || !self.is_pruned(entry)
        {
            return false;
        }
        let Some(folder) = self.trees.folders.finished.around(&entry.path) else { return true };
        let known = self.group.filter(|(known, _)| *known == folder).map(|(_, pruned)| pruned);
        let pruned = known
            .unwrap_or_else(|| self.trees.source.subtree(folder).iter().all(|entry| self.is_pruned(entry)));
        self.group = Some((folder, pruned));
        pruned
    }

    /// The other source that has the path, or is about to. Folders are no one's alone.
    fn rival(&self, records: &'b [Record], entry: &Entry, existing: Option<&Entry>) -> Option<&'b Record> {
        if self.options.peers.is_none() || entry.is_folder() && existing.is_some_and(Entry::is_folder) {
            return None;
        }
        let others = records
            .iter()
            .filter(|record| Some(record.source) != self.source && !(record.folder && entry.is_folder()));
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
        let waits =
            self.patient && self.is_writing(rival) && (rival.role == Role::Claimed || existing.is_none());
        if entry.is_folder() && lives {
            self.blocked = Some((&entry.path, if waits { Verdict::Wait } else { Verdict::Divert }));
        }
        let alike =
            existing.is_some_and(|existing| existing.kind == entry.kind && existing.size() == entry.size());
        match trusted {
            // Even a dead node's path passes only to the next one that writes it.
            Some(own) if own.role == Role::Diverted && (lives || !entry.is_folder()) => {
                return self.stays_diverted();
            }
            Some(own)
                if own.role == Role::Shared && existing.is_some_and(|existing| own.describes(existing)) =>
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
        let is_ours = |copy: &Entry| {
            let own = self.own_record(self.book.records(&copy.path));
            own.is_some_and(|own| own.owns() || own.role == Role::Claimed)
        };
        let shared = self.options.peers.is_some();
        if !existing.is_folder() {
            return shared && !is_ours(existing) && (entry.is_file() || entry.kind != existing.kind);
        }
        // The listing does not show what is excluded.
        let all_listed = self.options.excludes.globs().is_empty();
        let mirrored = self.is_mirror() && self.trees.allows_deletion(self.options);
        let mut contents =
            self.trees.destination.subtree(&existing.path).iter().filter(|inner| !inner.is_folder());
        let is_untouched = |copy: &Entry| {
            let own = self.own_record(self.book.records(&copy.path));
            own.is_some_and(|own| own.role == Role::Claimed || own.owns() && own.describes(copy))
        };
        !(entry.is_folder() || all_listed && (mirrored || contents.all(is_untouched)))
    }

    /// Whether `delete` removes all that the source lacks, and not only what it once delivered.
    fn is_mirror(&self) -> bool {
        self.options.purpose == Purpose::Copy && self.options.peers.is_none()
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
            own.zip(existing).is_some_and(|(own, existing)| own.owns() && own.describes(existing))
        };
        let same_metadata = existing.is_some_and(|Entry { status, .. }| {
            (status.mode, status.modified) == (entry.status.mode, entry.status.modified)
        });
        let verdict = match (&entry.kind, existing) {
            (_, None) => Some(Verdict::Copy),
            // With many sources, a folder's time is that of the last one to change it.
            (Kind::Folder, Some(_)) => {
                let unchanged = own.is_some_and(|own| own.owns() && own.version.stamp == entry.stamp());
                (!(unchanged && (same_metadata || self.options.peers.is_some()))).then_some(Verdict::Seal)
            }
            (Kind::Link(_), Some(_)) => (!recorded(own)).then_some(Verdict::Compare),
            (Kind::File, Some(_)) if recorded(trusted) => None,
            (Kind::File, Some(existing)) if same_metadata && existing.size() == entry.size() => {
                Some(Verdict::Compare)
            }
            (Kind::File, Some(_)) => Some(Verdict::Copy),
        };

        // A held or finished folder moves at its own time, so it shares no file with the rest.
        let Some(twin) = entry.status.twin.filter(|_| entry.is_file()) else { return verdict };
        let folders = &self.trees.folders;
        let key =
            (twin, entry.stamp(), folders.held.around(&entry.path).or(folders.finished.around(&entry.path)));
        let (original, copied) = *self.originals.entry(key).or_insert((&entry.path, verdict.is_some()));
        if *original == entry.path {
            verdict
        } else {
            (copied || verdict.is_some()).then_some(Verdict::Twin(original))
        }
    }

    fn judge_extra(&mut self, extra: &'a Entry) {
        let records = self.book.records(&extra.path);
        let own = self.own_record(records);
        self.plan.records_seen += usize::from(own.is_some());
        let from_another_node = records.iter().any(|record| {
            (record.owns() || record.role == Role::Shared)
                && record.describes(extra)
                && self.origin_of(record).is_some_and(|other| other.node != self.origin.node)
        });
        let delivered = own.is_some_and(|own| own.role == Role::Owner && own.describes(extra));

        let verdict = match own.map(|own| own.role) {
            Some(Role::Released) => return,
            Some(Role::Shared | Role::Diverted | Role::Claimed) => Verdict::Forget,
            _ if !self.trees.allows_deletion(self.options) => return,
            Some(_) if from_another_node => Verdict::Forget,
            None if from_another_node => return self.plan.spared += usize::from(!extra.is_folder()),
            _ if delivered || self.is_mirror() => Verdict::Remove,
            _ => return,
        };
        self.plan.items.push(Item::new(extra, Some(extra), verdict));
    }
}
