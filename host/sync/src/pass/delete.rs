//! A job's deletions. They wait, since what replaces a deleted file may not have arrived yet.

use super::context::Pass;
use super::item::{Item, Verdict};
use super::state::Report;
use super::trees::{Ends, Trees};
use crate::{Result, Subtrees, Summary, is_log};

impl Pass<'_> {
    /// Removes what the source has deleted within the scope, if nothing else of the whole source is
    /// outstanding or held. Otherwise the deletions stay outstanding themselves.
    pub fn delete(&self) -> Result<Summary> {
        Report::of(|report| self.delete_if_caught_up(&mut Ends::open(self)?, report))
    }

    fn delete_if_caught_up(&self, ends: &mut Ends, report: &mut Report) -> Result<()> {
        let trees = Trees::scan(self, ends, None)?;
        if ends.source.may_have_missed_a_move(&trees.source)? {
            return Ok(());
        }
        let mut items = self.differences(ends, &trees)?;
        let is_in_the_way = |item: &Item<'_>| {
            let is_held = trees.folders.held.covers(&item.entry.path);
            // A log that is being written never catches up, and replaces nothing.
            let has_grown = item
                .existing
                .is_some_and(|copy| copy.is_file() && copy.size() <= item.entry.size());
            let is_growing_log =
                is_log(&item.entry.path) && (has_grown || item.verdict == Verdict::Divert);
            // A store's folder is no more than what is in it.
            let is_mere_name = item.entry.is_folder() && trees.has_store;
            self.differs(item, &items)
                && !is_mere_name
                && !self.scope.overtaken.covers(&item.entry.path)
                && (is_held || !(item.verdict == Verdict::Remove || is_growing_log))
        };
        if items.iter().any(is_in_the_way) {
            return Ok(());
        }
        let scope = self.scope.widened();
        items.retain(|item| {
            let path = &item.entry.path;
            item.follows_deletion()
                && scope.as_ref().is_none_or(|paths| paths.covers(path))
                && !self.scope.skipped.covers(path)
        });
        if items.is_empty() {
            return Ok(());
        }
        if self.options.purpose.keeps_replaced() {
            // Or a power cut could take the new checkpoint after the old one has gone.
            ends.destination.make_durable()?;
        }
        // A committed checkpoint goes all at once, with the parts that other nodes wrote.
        let committed = self.scope.holds.classify(&trees.destination, &[]).gathered;
        let parts = items
            .iter()
            .filter(|item| item.verdict == Verdict::Remove && !item.entry.is_folder());
        let deleted: Subtrees = parts
            .filter_map(|item| committed.around(&item.entry.path))
            .cloned()
            .collect();
        if !deleted.is_empty() {
            report.summary.absorb(self.prune_destination(&deleted)?);
            items.retain(|item| !deleted.covers(&item.entry.path));
        }
        let source = self
            .ledger
            .update(|book| book.add_source(&self.source.origin()))?;
        self.act(ends, &trees, &items, source, false, report)?;
        if self.destination.is_store() {
            let gone: Subtrees = items.iter().map(|item| item.entry.path.clone()).collect();
            self.discard_records(&gone)?;
        }
        Ok(())
    }
}
