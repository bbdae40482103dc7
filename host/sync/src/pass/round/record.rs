//! Writes down what a round has done.

use super::Round;
use crate::ledger::book::{Book, Record, Role, SourceId};
use crate::pass::item::Verdict;
use crate::pass::state::Report;
use crate::pass::transfer::Delivery;
use crate::wire::message::{Outcome, Version};
use crate::{RelativePath, Shape, Stamp, Subtrees};

impl Round<'_, '_> {
    /// Writes down what was done, in the ledger and in the report, however the round ended.
    pub(in crate::pass) fn record(self, book: &mut Book, source: SourceId) {
        let unpublished: Subtrees = self.unpublished.into_iter().collect();
        let Report {
            summary,
            failures,
            again,
            vanished,
            arrived,
            ..
        } = self.report;
        // Another pass may have met the source's next incarnation while this one ran.
        let role = if self.trees.is_current(self.pass, book, source) {
            Role::Owner
        } else {
            Role::Released
        };
        for (item, delivery) in self.items.iter().zip(self.deliveries) {
            let entry = item.entry;
            let path = &item.entry.path;
            let earlier = book.record(path, source).map(|own| own.role);
            if item.verdict == Verdict::Forget
                && matches!(earlier, Some(Role::Owner | Role::Shared))
                && !entry.is_folder()
            {
                give_up_share(book, path, source);
            } else if item.verdict == Verdict::Forget || earlier == Some(Role::Claimed) {
                book.forget(path, source);
            }
            let existing = item
                .existing
                .map_or(Stamp::NONE, |existing| existing.status.copy_stamp());
            let content = delivery
                .as_ref()
                .map_or(Stamp::NONE, |delivery| delivery.content);
            let record = |role, copy, version: Version| Record {
                version,
                content,
                ..Record::new(source, role, entry, copy)
            };
            // Only new content gives a released copy back to its source.
            let unchanged = earlier
                .filter(|earlier| *earlier == Role::Released)
                .unwrap_or(role);
            let is_resent = self.trees.has_store && entry.is_file();
            let has_arrived = delivery
                .as_ref()
                .is_some_and(|delivery| delivery.outcome.arrived());
            if has_arrived && item.carries_data() && !self.trees.abilities.rename {
                arrived.push(path.clone());
            }
            match (
                item.verdict,
                delivery.map(
                    |Delivery {
                         outcome, version, ..
                     }| (outcome, version),
                ),
            ) {
                (_, Some((Outcome::Failed(error), _))) => failures.push(error),
                // It holds somebody else's files, and is theirs from now on.
                (Verdict::Remove, Some((Outcome::Raced, _))) if entry.is_folder() => {
                    book.forget(path, source)
                }
                (Verdict::Remove, Some((Outcome::Raced, _))) => {}
                (_, Some((Outcome::Unfinished, _))) => {
                    summary.held.push(
                        self.trees
                            .folders
                            .finished
                            .around(path)
                            .unwrap_or(path)
                            .clone(),
                    );
                }
                (Verdict::Wait, _) | (Verdict::Twin(_), None) | (_, Some((Outcome::Raced, _))) => {
                    again.push(path.clone())
                }
                (_, Some((Outcome::Vanished, _)))
                    if self.trees.source.survey.shape == Shape::Single =>
                {
                    again.push(path.clone())
                }
                (_, Some((Outcome::Vanished, _))) => vanished.push(path.clone()),
                _ if unpublished.covers(path) && self.trees.abilities.rename => {}
                (Verdict::Share, _) => book.set(path, record(Role::Shared, existing, item.version)),
                // Only a link is compared without a transfer: the listings hold its target.
                (Verdict::Compare, None) if !entry.is_file() => {
                    book.set(path, record(unchanged, existing, item.version))
                }
                (_, None) => {}
                (Verdict::Remove, Some((outcome, _))) => {
                    summary.deleted += u64::from(matches!(outcome, Outcome::Done(_)));
                    book.forget(path, source);
                }
                (_, Some((Outcome::Unchanged(copy), version))) => {
                    book.set(path, record(unchanged, copy, version))
                }
                (_, Some((Outcome::Done(copy), version))) if copy == existing && !is_resent => {
                    book.set(path, record(unchanged, copy, version));
                }
                (_, Some((Outcome::Done(copy), version))) => {
                    summary.files += 1;
                    summary.bytes = summary.bytes.saturating_add(entry.size());
                    book.set(path, record(role, copy, version));
                }
            }
        }
        for folder in self.sealed {
            book.set(&folder.path, Record::new(source, role, folder, Stamp::NONE));
        }

        let held: Subtrees = summary
            .held
            .iter()
            .filter(|_| !self.trees.abilities.rename)
            .cloned()
            .collect();
        let is_whole = |group: &&RelativePath| {
            !unpublished.covers(group)
                && (self.layout.groups.covers(group)
                    || self.trees.destination.get(group).is_some() && !held.covers(group))
        };
        summary
            .groups
            .extend(self.trees.folders.finished.iter().filter(is_whole).cloned());
    }
}

/// Takes a source off a file that several nodes wrote alike. The last of them owns it instead, and so removes it.
fn give_up_share(book: &mut Book, path: &RelativePath, source: SourceId) {
    let is_other_holder =
        |record: &Record| record.source != source && (record.owns() || record.role == Role::Shared);
    if book.records(path).iter().any(is_other_holder) {
        book.forget(path, source);
    } else if let Some(&own) = book.record(path, source) {
        book.set(
            path,
            Record {
                role: Role::Owner,
                ..own
            },
        );
    }
}
