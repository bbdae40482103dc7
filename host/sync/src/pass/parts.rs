//! Finds what one source has of some checkpoints, and how each file stands against the destination.

use std::collections::HashSet;

use super::context::Pass;
use super::item::{Item, Verdict};
use super::trees::{Ends, Trees};
use crate::ledger::book::{Origin, Record, Role};
use crate::{Entry, Error, RelativePath, Result, Subtrees, Summary, Timestamp};

/// How a source's file stands against the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// The destination has never had this version.
    New,
    Home,
    /// It was home, and has been pruned there.
    Pruned,
    /// A commit chose another source's version.
    LeftOut,
}

#[derive(Clone, Debug)]
pub struct PartEntry {
    pub entry: Entry,
    pub standing: Standing,
    /// Whether it is new, and open for writing.
    pub is_open: bool,
    /// Whether it is new only because its copy has gone, or was changed.
    pub was_home: bool,
}

/// What one source has of some checkpoints.
pub struct Parts {
    /// The checkpoints that it has a part of.
    pub checkpoints: Subtrees,
    /// When it was listed, by its own clock.
    pub listed: Timestamp,
    /// In path order, with the folders above the checkpoints.
    entries: Vec<PartEntry>,
    pub(super) origin: Origin,
}

impl Parts {
    /// Returns `path` and all that is in it.
    pub fn within(&self, path: &RelativePath) -> &[PartEntry] {
        let rest = &self.entries[self.entries.partition_point(|it| it.entry.path < *path)..];
        &rest[..rest.partition_point(|it| path.contains(&it.entry.path))]
    }

    /// Returns the folders above `path`, and those that it is made of.
    pub(super) fn folders_of<'a>(
        &'a self,
        path: &'a RelativePath,
    ) -> impl Iterator<Item = &'a Entry> {
        let above = path
            .ancestors()
            .filter_map(|folder| self.within(&folder).first());
        above
            .chain(self.within(path))
            .map(|it| &it.entry)
            .filter(|entry| entry.is_folder())
    }
}

impl Pass<'_> {
    /// Returns the source's parts of the checkpoints in the scope. It changes neither end.
    pub fn parts(&self) -> Result<Parts> {
        let mut ends = Ends::open(self)?;
        let trees = Trees::scan(self, &mut ends, self.scope.widened().as_ref())?;
        if !trees.source.survey.failures.is_empty() {
            return Err(Error::incomplete(
                &trees.source.survey.failures,
                Summary::default(),
            ));
        }
        let origin = self.source.origin();
        let source = self.ledger.update(|book| book.add_source(&origin))?;
        // On shared storage, every file is home as soon as it is written.
        let items = if trees.look_identical() {
            Vec::new()
        } else {
            self.differences(&mut ends, &trees)?
        };
        let news = items.iter().filter(|item| self.differs(item, &items));
        let news: HashSet<_> = news.map(|item| &item.entry.path).collect();

        let listed = trees.source.entries();
        let new_files = listed
            .iter()
            .filter(|entry| entry.is_file() && news.contains(&entry.path));
        let new_files: Vec<_> = new_files.map(|file| file.path.clone()).collect();
        let answers = new_files.iter().zip(ends.source.writers(&new_files)?);
        let open: HashSet<_> = answers
            .filter_map(|(path, is_open)| is_open.then_some(path))
            .collect();

        let entries = self.ledger.update(|book| {
            let describe = |entry: &Entry| {
                let copy = trees.destination.get(&entry.path);
                let own = book.record(&entry.path, source);
                let is_delivery = |own: &Record| {
                    (own.owns() || own.role == Role::Shared) && own.version.stamp == entry.stamp()
                };
                let standing = match own {
                    _ if news.contains(&entry.path) => Standing::New,
                    Some(own) if own.is_left_out(entry, copy) => Standing::LeftOut,
                    _ if copy.is_none() => Standing::Pruned,
                    _ => Standing::Home,
                };
                PartEntry {
                    entry: entry.clone(),
                    standing,
                    is_open: open.contains(&entry.path),
                    was_home: standing == Standing::New && own.is_some_and(is_delivery),
                }
            };
            listed.iter().map(describe).collect()
        })?;
        Ok(Parts {
            checkpoints: trees.folders.gathered.clone(),
            listed: trees.source.survey.began,
            entries,
            origin,
        })
    }

    /// Records the files of checkpoints that a comparison has shown to be home. No pass will, since none
    /// copies them, and each look would hash them again.
    pub(super) fn record_same_parts(&self, trees: &Trees, items: &[Item<'_>]) -> Result<()> {
        let is_same = |item: &&Item<'_>| {
            matches!(item.verdict, Verdict::Compare | Verdict::Share)
                && trees.folders.gathered.covers(&item.entry.path)
        };
        let same: Vec<_> = items
            .iter()
            .filter(is_same)
            .filter_map(|item| Some((item, item.existing?)))
            .collect();
        if same.is_empty() {
            return Ok(());
        }
        self.ledger.update(|book| {
            let source = book.add_source(&self.source.origin());
            for (item, copy) in same {
                let owner = book.records(&copy.path).iter().find(|record| record.owns());
                let role = match owner {
                    // A commit has come between.
                    Some(owner) if owner.learnt > trees.clock => continue,
                    Some(owner) if owner.source != source => Role::Shared,
                    Some(own) if own.role == Role::Released => Role::Released,
                    _ => Role::Owner,
                };
                let record = Record::new(source, role, item.entry, copy.status.copy_stamp());
                book.set(
                    &copy.path,
                    Record {
                        version: item.version,
                        ..record
                    },
                );
            }
        })
    }

    /// Accounts for the source's files that a commit did not take, so that they are no longer outstanding.
    /// Each comes with the hash of the file that has its name now, if that is as long. One that differs,
    /// and that was never home, goes to the conflicts folder.
    pub fn leave_out(&self, files: &[(&PartEntry, Option<crate::Digest>)]) -> Result<Summary> {
        let doubtful = files.iter().filter(|(_, hash)| hash.is_some());
        let doubtful: Vec<_> = doubtful
            .map(|(file, _)| (file.entry.path.clone(), file.entry.size()))
            .collect();
        let mut hashes = self.source.hash_files(&doubtful, self.cancel)?.into_iter();
        let (same, other): (Vec<_>, Vec<_>) = files
            .iter()
            .partition(|(_, hash)| hash.is_some() && hashes.next() == Some(*hash));

        let unkept = other
            .iter()
            .filter(|(file, _)| file.standing == Standing::New);
        let unkept: Vec<_> = unkept.map(|(file, _)| file.entry.path.clone()).collect();
        let summary = if unkept.is_empty() {
            Summary::default()
        } else {
            self.copy_to_conflicts(unkept)?
        };

        let paths: Vec<_> = same
            .iter()
            .map(|(file, _)| file.entry.path.clone())
            .collect();
        let copies = self
            .destination
            .scan(Some(&paths), &self.options.excludes)?;
        self.ledger.update(|book| {
            let source = book.add_source(&self.source.origin());
            for (PartEntry { entry, .. }, _) in files {
                let record = match copies.get(&entry.path) {
                    Some(copy) => {
                        Record::new(source, Role::Shared, entry, copy.status.copy_stamp())
                    }
                    None => Record::new(source, Role::Diverted, entry, crate::Stamp::NONE),
                };
                book.set(&entry.path, record);
            }
        })?;
        Ok(summary)
    }
}
