//! Deletes copies that a policy no longer wants, and remembers that it did.

use super::trees::{Ends, Trees};
use super::{Pass, Side};
use crate::ledger::book::{Record, Role};
use crate::port::Port;
use crate::wire::message::{Certainty, Finish, Manner, Outcome, Step};
use crate::{Entry, Error, Excludes, RelativePath, Result, Shape, Subtrees, Summary};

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

    fn prune_destination(&self, paths: &Subtrees) -> Result<Summary> {
        let mut port = self.destination.port(self.cancel)?;
        let listing = port.scan(Some(paths), &Excludes::default())?;
        if listing.survey.shape != Shape::Folder {
            return Ok(Summary::default());
        }
        // What takes their place must outlast a power cut before they go.
        port.make_durable()?;
        let mut summary = Summary::default();
        let steps = self.ledger.update(|book| {
            let mut steps = Vec::new();
            for path in paths.iter() {
                let is_copy = |entry: &&Entry| {
                    book.records(&entry.path).iter().any(|record| record.owns() && record.describes(entry))
                };
                let (copies, others): (Vec<_>, Vec<_>) = listing.subtree(path).iter().partition(is_copy);
                for entry in &copies {
                    let delivered = book
                        .records(&entry.path)
                        .iter()
                        .filter(|record| record.owns() || record.role == Role::Shared);
                    let pruned: Vec<_> =
                        delivered.map(|&record| Record { role: Role::Pruned, ..record }).collect();
                    pruned.into_iter().for_each(|record| book.set(&entry.path, record));
                }
                summary.deleted += copies.len() as u64;
                if others.is_empty() && listing.survey.failures.is_empty() {
                    // By one rename, so that no reader finds half a checkpoint.
                    steps.extend(copies.first().map(|_| Step::Discard(path.clone())));
                } else {
                    summary.warnings.push(format!(
                        "kept part of \"{path}\" in {}: it is not what was copied there",
                        self.destination
                    ));
                    steps.extend(removals(&copies));
                }
            }
            steps
        })?;
        apply(&mut port, &steps, summary)
    }

    fn prune_source(&self, paths: &Subtrees) -> Result<Summary> {
        let mut ends = Ends::open(self)?;
        let trees = Trees::scan(self, &mut ends, Some(paths))?;
        let mut summary = Summary::default();
        // On shared storage, the copy that verifies would be the only one. Two mounts of one store
        // may number their inodes differently, so this always asks.
        if trees.destination.survey.shape != Shape::Folder
            || trees.are_one(self, &mut ends)?
            || ends.see_one_folder(None, None)? != Some(false)
        {
            return Ok(summary);
        }

        let is_final = |same: Option<Certainty>| same.is_some_and(|certainty| certainty != Certainty::Open);
        let mut verified = Vec::new();
        for path in paths.iter() {
            let entries = trees.source.subtree(path);
            let has_copy = |entry: &Entry| {
                trees
                    .destination
                    .get(&entry.path)
                    .is_some_and(|copy| copy.kind == entry.kind && copy.size() == entry.size())
            };
            if entries.iter().all(has_copy)
                && ends.compare(entries.iter().filter(|entry| entry.is_file()))?.into_iter().all(is_final)
            {
                verified.extend(entries);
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
            for (entry, copy) in
                verified.iter().filter_map(|entry| Some((entry, trees.destination.get(&entry.path)?)))
            {
                book.set(&entry.path, Record::new(source, Role::Released, entry, copy.status.copy_stamp()));
            }
        })?;
        summary.deleted = verified.len() as u64;
        apply(&mut ends.source, &removals(&verified), summary)
    }
}

/// Removes each entry if it is still as listed: folders are made writable first, and go last.
fn removals(entries: &[&Entry]) -> Vec<Step> {
    let read_only = entries.iter().filter(|entry| entry.is_folder() && entry.status.mode & 0o700 != 0o700);
    let unlock =
        read_only.map(|folder| Step::MakeFolder { path: folder.path.clone(), mode: folder.status.mode });
    unlock.chain(entries.iter().rev().map(|entry| Step::removal(entry))).collect()
}

fn apply(port: &mut Port<'_>, steps: &[Step], summary: Summary) -> Result<Summary> {
    if steps.is_empty() {
        return Ok(summary);
    }
    port.begin(crate::random_id()?, Manner::default())?;
    let failures: Vec<Error> = port.apply(steps)?.into_iter().filter_map(Outcome::failure).collect();
    port.finish(&Finish::default())?;
    failures.into_iter().next().map_or(Ok(summary), Err)
}
