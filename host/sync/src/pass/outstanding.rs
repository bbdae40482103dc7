//! Finds what is outstanding: what differs between the ends. It changes neither.

use super::compare::settle_by_content;
use super::context::Pass;
use super::item::{Item, Verdict};
use super::options::{Options, Purpose};
use super::plan::Planner;
use super::trees::{Ends, Trees};
use crate::entry::Medium;
use crate::{Change, Entry, Error, Result, Summary};

impl Pass<'_> {
    /// Returns what [`Self::run`] would change, were nothing held, in the parts that can be read. For a job
    /// into a store, a version in `.nodeferry/` counts as a change of the path that it is a version of.
    pub fn outstanding(&self) -> Result<Vec<Change>> {
        self.changes().map(|(changes, _)| changes)
    }

    /// As [`Self::outstanding`], but a part that cannot be read is an error, as it is for a run.
    pub fn dry_run(&self) -> Result<Vec<Change>> {
        let (changes, failures) = self.changes()?;
        if failures.is_empty() {
            Ok(changes)
        } else {
            Err(Error::incomplete(&failures, Summary::default()))
        }
    }

    fn changes(&self) -> Result<(Vec<Change>, Vec<Error>)> {
        let mut ends = Ends::open(self)?;
        let trees = Trees::scan(self, &mut ends, self.scope.widened().as_ref())?;
        if trees.look_identical() {
            return Ok(Default::default());
        }
        let items = self.differences(&mut ends, &trees)?;
        let mut changes = self.changes_in(&trees, &items);
        if self.destination.is_store() && self.options.purpose != Purpose::Copy {
            changes.extend(self.kept_changes(&self.kept_folders(&trees.source)?)?);
            changes.sort_by(|a, b| a.path.cmp(&b.path));
            changes.dedup_by(|later, earlier| later.path == earlier.path);
        }
        Ok((changes, trees.failures().cloned().collect()))
    }

    /// Returns what `items` would change. Their content must have been compared.
    pub(super) fn changes_in(&self, trees: &Trees, items: &[Item<'_>]) -> Vec<Change> {
        // In a store, such a folder comes and goes with what is in it.
        let is_implied = |entry: &Entry| {
            let has_contents = || trees.is_empty_at_source(&entry.path) != Some(true);
            let is_for_store = entry.is_folder()
                && !trees.abilities.folders
                && entry.status.medium == Medium::Disk;
            entry.status.medium == Medium::Implied || is_for_store && has_contents()
        };
        let change = |item: &Item<'_>| match item.verdict {
            _ if is_implied(item.entry) => None,
            Verdict::Remove => Some(Change::removal(item.entry)),
            _ => self.differs(item, items).then(|| Change::copy(item.entry)),
        };
        items.iter().filter_map(change).collect()
    }

    /// The plan for `trees`, with every doubt about a file's content settled. It claims nothing.
    pub(super) fn differences<'t>(
        &self,
        ends: &mut Ends,
        trees: &'t Trees,
    ) -> Result<Vec<Item<'t>>> {
        let origin = self.source.origin();
        let options = Options {
            fsync: false,
            ..self.options.clone()
        };
        let mut items = self.ledger.update(|book| {
            trees.note_restarts(self, book, book.find_source(&origin));
            Planner::new(trees, &options, &self.scope.holds, book, &origin, true)
                .plan()
                .items
        })?;
        settle_by_content(self, ends, &mut items, |item| {
            matches!(item.verdict, Verdict::Compare | Verdict::Contest)
        })?;
        self.record_same_parts(trees, &items)?;
        self.drop_diverted_that_are_home(&mut items, trees)?;
        Ok(items)
    }

    /// For an item whose content has been compared.
    pub(super) fn differs(&self, item: &Item<'_>, items: &[Item<'_>]) -> bool {
        let Item {
            entry, existing, ..
        } = item;
        match item.verdict {
            Verdict::Compare | Verdict::Share | Verdict::Forget => false,
            Verdict::Seal => {
                let is_known =
                    |folder: &&Entry| folder.status.has_metadata() && entry.status.has_metadata();
                self.options.peers.is_none()
                    && existing
                        .filter(is_known)
                        .is_some_and(|folder| folder.status.mode != entry.status.mode)
            }
            Verdict::Twin(original) => {
                let original = items
                    .binary_search_by(|item| item.entry.path.cmp(original))
                    .map(|index| &items[index]);
                existing.is_none_or(|copy| copy.status.twin.is_none())
                    || original.is_ok_and(|original| self.differs(original, items))
            }
            _ => true,
        }
    }
}
