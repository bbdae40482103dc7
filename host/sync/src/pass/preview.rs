//! Finds what differs between the ends, and changes nothing.

use super::plan::{Item, Planner, Verdict};
use super::trees::{Ends, Trees};
use super::{Options, Pass};
use crate::wire::message::Certainty;
use crate::{Change, Error, Result, Summary};

impl Pass<'_> {
    /// What [`Self::run`] would change, were nothing held, in the parts that can be read.
    pub fn outstanding(&self) -> Result<Vec<Change>> {
        self.changes().map(|(changes, _)| changes)
    }

    /// As [`Self::outstanding`], but a part that cannot be read is an error, as it is for a run.
    pub fn preview(&self) -> Result<Vec<Change>> {
        let (changes, failures) = self.changes()?;
        if failures.is_empty() { Ok(changes) } else { Err(Error::incomplete(&failures, Summary::default())) }
    }

    fn changes(&self) -> Result<(Vec<Change>, Vec<Error>)> {
        let mut ends = Ends::open(self)?;
        let trees = Trees::scan(self, &mut ends, self.scope.widened().as_ref())?;
        if trees.look_identical() {
            return Ok(Default::default());
        }
        let items = self.differences(&mut ends, &trees)?;
        let change = |item: &Item<'_>| match item.verdict {
            Verdict::Remove => Some(Change::removal(item.entry)),
            _ => self.differs(item, &items).then(|| Change::copy(item.entry)),
        };
        Ok((items.iter().filter_map(change).collect(), trees.failures().cloned().collect()))
    }

    /// The plan for `trees`, with every doubt about a file's content settled. It claims nothing.
    pub(super) fn differences<'t>(&self, ends: &mut Ends<'_>, trees: &'t Trees) -> Result<Vec<Item<'t>>> {
        let origin = self.source.origin();
        let options = Options { fsync: false, ..self.options.clone() };
        let mut items = self.ledger.update(|book| {
            trees.note_restarts(self, book, book.find_source(&origin));
            Planner::new(trees, &options, book, &origin, true).plan().items
        })?;
        settle_by_content(ends, &mut items, |item| {
            matches!(item.verdict, Verdict::Compare | Verdict::Contest)
        })?;
        self.drop_diverted_that_are_home(&mut items, trees.source.survey.shape)?;
        Ok(items)
    }

    /// For an item whose content has been compared.
    pub(super) fn differs(&self, item: &Item<'_>, items: &[Item<'_>]) -> bool {
        let Item { entry, existing, .. } = item;
        match item.verdict {
            Verdict::Compare | Verdict::Share | Verdict::Forget => false,
            Verdict::Seal => {
                self.options.peers.is_none()
                    && existing.is_some_and(|folder| folder.status.mode != entry.status.mode)
            }
            Verdict::Twin(original) => {
                let original =
                    items.binary_search_by(|item| item.entry.path.cmp(original)).map(|index| &items[index]);
                existing.is_none_or(|copy| copy.status.twin.is_none())
                    || original.is_ok_and(|original| self.differs(original, items))
            }
            _ => true,
        }
    }
}

/// Hashes the chosen files at both ends, and gives each the verdict that follows.
pub(super) fn settle_by_content(
    ends: &mut Ends<'_>,
    items: &mut [Item<'_>],
    chosen: impl Fn(&Item<'_>) -> bool,
) -> Result<()> {
    let doubtful: Vec<_> = items.iter_mut().filter(|item| item.entry.is_file() && chosen(item)).collect();
    let same = ends.compare(doubtful.iter().map(|item| item.entry))?;
    for (item, same) in doubtful.into_iter().zip(same) {
        if let Some(doubt @ (Certainty::Recent | Certainty::Open)) = same {
            item.version.certainty = doubt;
        }
        match (item.verdict, same.is_some()) {
            (Verdict::Contest, true) => item.verdict = Verdict::Share,
            (Verdict::Contest, false) => item.verdict = Verdict::Divert,
            (_, true) => item.displaced = None,
            (_, false) => item.verdict = Verdict::Copy,
        }
    }
    Ok(())
}
