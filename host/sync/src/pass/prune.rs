//! Deletes copies that a policy no longer wants, and remembers that it did.

use super::compare::compare_files;
use super::context::{Pass, Side};
use super::rules::{Deletion, may_delete};
use super::trees::{Ends, Trees};
use crate::entry::Medium;
use crate::ledger::book::{Book, Record, Role};
use crate::port::Port;
use crate::wire::message::{Finish, Manner, Step, first_failure};
use crate::{Entry, Excludes, Listing, RelativePath, Result, Shape, Subtrees, Summary};

/// What pruning has decided to remove from one end.
#[derive(Default)]
struct Doomed<'a> {
    /// Folders that go by one rename, so that no reader finds half a checkpoint.
    whole: Vec<RelativePath>,
    /// Entries that go one by one, in path order.
    entries: Vec<&'a Entry>,
}

impl Pass<'_> {
    /// At the destination, removes what the ledger shows to be an unchanged copy; it is not fetched
    /// again unless it changes. The source is not contacted.
    ///
    /// At the source, removes a path only if all of it has the same hash at the destination, and is
    /// on stable storage there. `delete` then leaves the destination's copy alone.
    pub fn prune(&self, side: Side, paths: &[RelativePath]) -> Result<Summary> {
        let paths = paths.iter().cloned().collect();
        match side {
            Side::Destination => self.prune_destination(&paths),
            Side::Source => self.prune_source(&paths),
        }
    }

    /// Records durably that the source is about to lose `paths` by way of another hop, so that `delete`
    /// does not follow it.
    pub fn release(&self, paths: &[RelativePath]) -> Result<()> {
        let paths: Subtrees = paths.iter().cloned().collect();
        self.ledger.update(|book| {
            let Some(source) = book.find_source(&self.source.origin()) else {
                return;
            };
            let covered: Vec<_> = book
                .paths_of(source)
                .filter(|path| paths.covers(path))
                .cloned()
                .collect();
            for path in covered {
                let own = book
                    .record(&path, source)
                    .filter(|own| own.owns() || own.role == Role::Found);
                if let Some(&own) = own {
                    book.set(
                        &path,
                        Record {
                            role: Role::Released,
                            ..own
                        },
                    );
                }
            }
        })
    }

    pub(super) fn prune_destination(&self, paths: &Subtrees) -> Result<Summary> {
        let mut port = self.destination.port(self.cancel)?;
        let listing = port.scan(Some(paths), &Excludes::default())?;
        let mut summary = Summary::default();
        if listing.survey.shape != Shape::Folder {
            return Ok(summary);
        }
        // What takes their place must outlast a power cut before they go.
        port.make_durable()?;
        let mut doomed = Doomed::default();
        let mut gone = Vec::new();
        self.ledger.update(|book| {
            for path in paths.iter() {
                let (copies, is_all) = self.copies_to_prune(book, &listing, path);
                copies.iter().for_each(|copy| mark_pruned(book, &copy.path));
                summary.deleted += copies
                    .iter()
                    .filter(|copy| copy.status.medium != Medium::Implied)
                    .count() as u64;
                if is_all {
                    gone.push(path.clone());
                } else {
                    let place = self.destination;
                    summary.warnings.push(format!(
                        "kept part of \"{path}\" in {place}: it is not what was copied there"
                    ));
                }
                if is_all && self.destination.abilities().rename && !copies.is_empty() {
                    doomed.whole.push(path.clone());
                } else {
                    doomed.entries.extend(copies);
                }
            }
        })?;
        self.remove(&mut port, &doomed)?;
        self.discard_records(&gone).map(|()| summary)
    }

    /// Returns what may go of `path`, and whether that is all of it.
    fn copies_to_prune<'l>(
        &self,
        book: &Book,
        listing: &'l Listing,
        path: &RelativePath,
    ) -> (Vec<&'l Entry>, bool) {
        let may_go = |copy: &&Entry| {
            let mut records = book.records(&copy.path).iter();
            copy.status.medium == Medium::Implied
                || records.any(|record| may_delete(Deletion::PruneCopy, Some(record), copy))
        };
        let all = listing.subtree(path);
        let mut copies: Vec<_> = all.iter().filter(may_go).collect();
        let spared = self.scope.holds.left_marked(listing, &copies, |_| false);
        copies.retain(|copy| !spared.covers(&copy.path));
        let is_all = copies.len() == all.len() && listing.survey.failures.is_empty();
        (copies, is_all)
    }

    fn prune_source(&self, paths: &Subtrees) -> Result<Summary> {
        let mut ends = Ends::open(self)?;
        let trees = Trees::scan(self, &mut ends, Some(paths))?;
        let mut summary = Summary::default();
        if trees.destination.survey.shape != Shape::Folder
            || self.may_be_one_folder(&trees, &mut ends)?
        {
            return Ok(summary);
        }
        let mut verified = Vec::new();
        for path in paths.iter() {
            if self.has_verified_copy(&trees, &mut ends, path)? {
                verified.extend(trees.source.subtree(path));
            } else {
                summary.warnings.push(format!(
                    "did not prune \"{path}\" from {}: {} does not hold all of it",
                    self.source, self.destination
                ));
            }
        }
        if verified.is_empty() {
            return Ok(summary);
        }

        ends.destination.make_durable()?;
        self.ledger.update(|book| {
            let source = book.add_source(&self.source.origin());
            for entry in &verified {
                if let Some(copy) = trees.destination.get(&entry.path) {
                    book.set(
                        &entry.path,
                        Record::new(source, Role::Released, entry, copy.status.copy_stamp()),
                    );
                }
            }
        })?;
        summary.deleted = verified
            .iter()
            .filter(|entry| entry.status.medium != Medium::Implied)
            .count() as u64;
        let doomed = Doomed {
            entries: verified,
            ..Doomed::default()
        };
        self.remove(&mut ends.source, &doomed).map(|()| summary)
    }

    /// On shared storage, the copy that verifies would be the only one. Two mounts of one store may
    /// number their inodes differently, so this always asks.
    fn may_be_one_folder(&self, trees: &Trees, ends: &mut Ends) -> Result<bool> {
        Ok(!trees.has_store
            && (trees.are_one(self, ends)? || ends.see_one_folder(None, None)? != Some(false)))
    }

    fn has_verified_copy(
        &self,
        trees: &Trees,
        ends: &mut Ends,
        path: &RelativePath,
    ) -> Result<bool> {
        let mut files = Vec::new();
        for entry in trees.source.subtree(path) {
            match trees.destination.get(&entry.path) {
                Some(copy) if copy.kind == entry.kind && copy.size() == entry.size() => {
                    files.extend(entry.is_file().then_some((entry, copy)));
                }
                _ => return Ok(false),
            }
        }
        let mut answers = files.iter().zip(compare_files(self, ends, &files)?);
        Ok(answers.all(|((file, _), same)| {
            may_delete(
                Deletion::PruneSource(same.map(|same| same.certainty)),
                None,
                file,
            )
        }))
    }

    /// Removes each entry if it is still as listed. Markers go first, and folders last.
    fn remove(&self, port: &mut Port, Doomed { whole, entries }: &Doomed<'_>) -> Result<()> {
        if whole.is_empty() && entries.is_empty() {
            return Ok(());
        }
        let read_only = entries
            .iter()
            .filter(|entry| entry.is_folder() && entry.status.mode & 0o700 != 0o700);
        let unlock = read_only.map(|folder| Step::MakeFolder {
            path: folder.path.clone(),
            mode: folder.status.mode,
        });
        let (markers, rest): (Vec<&Entry>, Vec<_>) = entries
            .iter()
            .partition(|it| self.scope.holds.is_marker(&it.path));
        let first: Vec<_> = unlock
            .chain(markers.into_iter().map(Step::removal))
            .collect();
        let discards = whole.iter().cloned().map(Step::Discard);
        let then: Vec<_> = rest
            .into_iter()
            .rev()
            .map(Step::removal)
            .chain(discards)
            .collect();

        port.begin(crate::random::id()?, Manner::default())?;
        let mut outcomes = port.apply(&first)?;
        outcomes.extend(port.apply(&then)?);
        port.finish(&Finish::default())?;
        first_failure(outcomes)
    }
}

/// Remembers that each source's copy was pruned. That comes first, or after a crash the next pass would undo it.
fn mark_pruned(book: &mut Book, path: &RelativePath) {
    let mut delivered = book.records(path).to_vec();
    delivered.retain(|record| record.owns() || matches!(record.role, Role::Shared | Role::Claimed));
    for record in delivered {
        book.set(
            path,
            Record {
                role: Role::Pruned,
                ..record
            },
        );
    }
}
