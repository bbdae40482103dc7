//! Decides what the destination loses: what the source lacks, and what is left of an earlier save.

use super::{Plan, Planner};
use crate::ledger::book::Role;
use crate::pass::item::{Displaced, Item, Verdict};
use crate::pass::options::Purpose;
use crate::pass::rules::{Deletion, Ownership, may_delete};
use crate::wire::message::Keep;
use crate::{Entry, RelativePath, Subtrees};
use std::collections::HashSet;

impl<'a> Planner<'a, '_> {
    pub(super) fn judge_extra(&mut self, extra: &'a Entry) {
        let records = self.book.records(&extra.path);
        let own = self.own_record(records);
        self.plan.records_seen += usize::from(own.is_some());
        let from_another_node = records.iter().any(|record| {
            (record.owns() || record.role == Role::Shared)
                && record.describes(extra)
                && self
                    .origin_of(record)
                    .is_some_and(|other| other.node != self.origin.node)
        });
        let why = if self.options.is_mirror() {
            Deletion::Mirror
        } else {
            Deletion::Follow
        };

        let verdict = match own.map(|own| own.role) {
            // A committed checkpoint loses no file by itself.
            _ if self.trees.folders.gathered.covers(&extra.path) => return,
            Some(Role::Released | Role::Unconfirmed) => return,
            Some(Role::Shared | Role::Diverted | Role::Claimed) => Verdict::Forget,
            _ if !self.trees.allows_deletion(self.options) => return,
            // The source has something there that is never copied.
            _ if self.trees.skipped.covers(&extra.path) => return,
            Some(_) if from_another_node => Verdict::Forget,
            None if from_another_node => {
                return self.plan.spared += usize::from(!extra.is_folder());
            }
            _ if why == Deletion::Mirror && self.book.was_damaged => {
                return self.plan.is_ledger_in_doubt = true;
            }
            _ if may_delete(why, own, extra) => Verdict::Remove,
            _ => return,
        };
        self.plan.items.push(Item::new(extra, Some(extra), verdict));
    }

    pub(super) fn finish(mut self) -> Plan<'a> {
        let superseded = match self.options.purpose {
            Purpose::Onward => self.set_aside_by_source(),
            Purpose::Restore => self.of_other_saves(),
            _ => self.superseded(),
        };
        if !superseded.is_empty() {
            let paths: HashSet<_> = superseded.iter().map(|item| &item.entry.path).collect();
            self.plan
                .items
                .retain(|item| !paths.contains(&item.entry.path));
            self.plan.items.extend(superseded);
            self.plan
                .items
                .sort_by(|a, b| a.entry.path.cmp(&b.entry.path));
        }
        self.spare_marked_folders();
        self.plan
    }

    /// Returns the finished folders in which an item passes `test`.
    fn groups_with(&self, test: impl Fn(&Item<'_>) -> bool) -> Subtrees {
        let items = self.plan.items.iter().filter(|item| test(item));
        items
            .filter_map(|item| self.trees.folders.finished.around(&item.entry.path))
            .cloned()
            .collect()
    }

    /// A checkpoint that a restarted source saves again must not take over files of the earlier save, under
    /// the new marker. It is saved again if the largest file that the source had in it is replaced.
    fn superseded(&self) -> Vec<Item<'a>> {
        let trees = self.trees;
        let is_earlier = |copy: &&Entry| {
            let records = self.book.records(&copy.path);
            let is_shared = records
                .iter()
                .any(|record| Some(record.source) != self.source);
            !copy.is_folder() && !is_shared && self.ownership(copy) == Ownership::OnlyCopy
        };
        let is_replaced = |old: &Entry| {
            let new = trees.source.get(&old.path);
            new.is_some_and(|new| new.status.modified != old.status.modified)
        };
        let mut superseded = Vec::new();
        for group in self
            .groups_with(|item| item.keep == Keep::Always && item.verdict == Verdict::Copy)
            .iter()
        {
            let earlier = || trees.destination.subtree(group).iter().filter(is_earlier);
            if earlier()
                .max_by_key(|copy| copy.size())
                .is_some_and(is_replaced)
            {
                let left = earlier().filter(|copy| trees.source.get(&copy.path).is_none());
                superseded.extend(left.map(|copy| Item {
                    displaced: Some(Displaced::Earlier),
                    ..Item::superseded(copy)
                }));
            }
        }
        superseded
    }

    /// The same on a later hop, where the earlier one has moved such files to its private folder.
    fn set_aside_by_source(&self) -> Vec<Item<'a>> {
        let trees = self.trees;
        let is_set_aside = |copy: &&Entry| {
            trees.source.get(&copy.path).is_none()
                && trees.kept.contains_key(&copy.path)
                && may_delete(Deletion::Follow, self.record_of(copy), copy)
        };
        let groups = self.groups_with(|item| item.writes());
        let copies = groups
            .iter()
            .flat_map(|group| trees.destination.subtree(group));
        copies.filter(is_set_aside).map(Item::superseded).collect()
    }

    /// Returns the files that the folders of restored groups hold besides.
    fn of_other_saves(&self) -> Vec<Item<'a>> {
        let trees = self.trees;
        let groups = self.groups_with(|item| item.verdict == Verdict::Copy);
        let copies = groups
            .iter()
            .flat_map(|group| trees.destination.subtree(group));
        let others =
            copies.filter(|copy| !copy.is_folder() && trees.source.get(&copy.path).is_none());
        others
            .map(|copy| Item {
                displaced: Some(Displaced::Earlier),
                ..Item::superseded(copy)
            })
            .collect()
    }

    /// Takes back the deletions in a folder whose marker would stay behind, and vouch for what is gone.
    fn spare_marked_folders(&mut self) {
        let is_deletion = |item: &Item<'_>| item.verdict == Verdict::Remove && !item.is_superseded;
        let doomed: Vec<_> = self
            .plan
            .items
            .iter()
            .filter(|item| is_deletion(item))
            .map(|item| item.entry)
            .collect();
        let is_accounted_for = |marker: &RelativePath| {
            // A marker that the source has vouches for the source's folder, which is what remains.
            let is_replaced = self.trees.source.get(marker).is_some();
            // One that several nodes wrote goes with the last of their parts.
            let is_shared =
                self.book.records(marker).iter().any(|record| {
                    Some(record.source) != self.source || record.role == Role::Shared
                });
            is_replaced || is_shared
        };
        let spared = self
            .holds
            .left_marked(&self.trees.destination, &doomed, is_accounted_for);
        self.plan
            .items
            .retain(|item| !(is_deletion(item) && spared.covers(&item.entry.path)));
    }
}
