//! Carries out one plan, in the order that keeps the destination safe at every moment.

mod record;

use super::context::Pass;
use super::item::{Displaced, Item, Verdict};
use super::layout::Layout;
use super::rules::{GroupFacts, Readiness, wholeness};
use super::state::Report;
use super::transfer::{Delivery, Transfer};
use super::trees::{Ends, Trees};
use crate::entry::Medium;
use crate::kept::{CONFLICTS_FOLDER, REPLACED_FOLDER};
use crate::wire::message::{Keep, Manner, Outcome, Step, Version, first_failure};
use crate::{
    Entry, ErrorKind, Kind, PRIVATE_FOLDER, RelativePath, Result, Shape, Space, Stamp, Subtrees,
};

pub(super) struct Round<'a, 'r> {
    pass: &'a Pass<'a>,
    trees: &'a Trees,
    items: &'a [Item<'a>],
    layout: Layout<'a>,
    report: &'r mut Report,
    /// What became of each item. None if it was never tried.
    deliveries: Vec<Option<Delivery>>,
    /// Staged folders whose contents have not reached their place.
    unpublished: Vec<RelativePath>,
    sealed: Vec<&'a Entry>,
}

impl<'a, 'r> Round<'a, 'r> {
    pub(super) fn new(
        pass: &'a Pass<'a>,
        trees: &'a Trees,
        items: &'a [Item<'a>],
        report: &'r mut Report,
    ) -> Self {
        let layout = Layout::new(trees, items);
        let unpublished = layout.groups.to_vec();
        Self {
            pass,
            trees,
            items,
            layout,
            report,
            deliveries: vec![None; items.len()],
            unpublished,
            sealed: Vec::new(),
        }
    }

    /// Begins `session` at the destination. The caller finishes it.
    pub(super) fn run(
        &mut self,
        ends: &mut Ends,
        session: u64,
        manner: Manner,
        last: bool,
    ) -> Result<()> {
        let indices = (0..self.items.len()).filter(|&index| self.items[index].carries_data());
        let (markers, files): (Vec<_>, Vec<_>) =
            indices.partition(|&index| self.items[index].is_marker);
        let transfer = Transfer {
            pass: self.pass,
            trees: self.trees,
            items: self.items,
            session,
            manner,
            insist: last,
        };
        // Before the destination is made. If it then failed, a second `cp` would land inside that.
        let ways = transfer.open_ways(&files)?;
        // The contents of files are booked as they come.
        let mut room = self.pass.room();
        let new = self
            .items
            .iter()
            .filter(|item| item.writes() && item.replaced().is_none());
        // Any folder above a new destination may be new too.
        let is_missing = self.trees.destination.survey.shape == Shape::Missing;
        let entries = new.count()
            + if is_missing {
                self.pass.destination.path().iter().count()
            } else {
                0
            };
        room.iter_mut()
            .try_for_each(|room| room.add(entries as u64 * Space::ENTRY))?;
        ends.destination.begin(session, manner)?;

        self.preserve_displaced(ends)?;
        self.withdraw_markers(ends, &markers)?;
        self.prepare(ends)?;
        self.apply_to_items(ends, |_, item| match (&item.entry.kind, item.writes()) {
            (Kind::Link(target), true) if item.verdict == Verdict::Copy => Some(Step::Symlink {
                path: item.entry.path.clone(),
                target: target.as_bytes().into(),
                modified: item.entry.status.modified,
            }),
            _ => None,
        })?;

        transfer.run(
            files,
            ways,
            ends,
            &mut self.deliveries,
            &mut self.report.summary,
        )?;

        self.apply_to_items(ends, Self::hard_link)?;
        if self.trees.abilities.rename {
            self.commit_by_rename(ends)?;
            self.delete(ends)?;
            self.seal(ends)
        } else {
            self.commit_by_marker(ends, &transfer, markers)?;
            self.delete(ends)
        }
    }

    fn commit_by_rename(&mut self, ends: &mut Ends) -> Result<()> {
        self.publish(ends, self.layout.staged.to_vec())?;
        // A group leaves out its extras as it is published, so they go with it or not at all.
        self.remove_extras(ends, |round, path| round.layout.groups.covers(path))?;
        let (new, unchanged): (Vec<_>, Vec<_>) = self
            .whole_groups(ends)?
            .into_iter()
            .partition(|group| self.has_news(group));
        self.unpublished.retain(|group| !unchanged.contains(group));
        self.publish(ends, new)
    }

    /// Removes the markers of the groups that are about to change, so that none vouches for a mixture.
    fn withdraw_markers(&mut self, ends: &mut Ends, markers: &[usize]) -> Result<()> {
        let mut steps = Vec::new();
        for item in markers.iter().map(|&index| &self.items[index]) {
            let Some(old) = item.existing.filter(|old| old.is_file()) else {
                continue;
            };
            if item.keep == Keep::Always && item.displaced.is_none() {
                steps.push(Step::KeepReplaced(old.path.clone()));
            }
            steps.push(Step::removal(old));
        }
        first_failure(ends.destination.apply(&steps)?)
    }

    /// Sends the markers of the groups that are whole, after all else in those is as it should be.
    fn commit_by_marker(
        &mut self,
        ends: &mut Ends,
        transfer: &Transfer<'a>,
        mut markers: Vec<usize>,
    ) -> Result<()> {
        let whole: Subtrees = self.whole_groups(ends)?.into_iter().collect();
        self.remove_extras(ends, |_, path| whole.covers(path))?;
        self.unpublished.retain(|group| !whole.covers(group));
        self.seal(ends)?;

        markers.retain(|&index| whole.covers(&self.items[index].entry.path));
        let sent = transfer.run(
            markers.clone(),
            transfer.open_ways(&markers)?,
            ends,
            &mut self.deliveries,
            &mut self.report.summary,
        );
        let has_arrived = |index: &usize| {
            self.deliveries[*index]
                .as_ref()
                .is_some_and(|it| it.outcome.arrived())
        };
        let unmarked = markers.iter().filter(|index| !has_arrived(index));
        let unmarked: Vec<_> = unmarked
            .filter_map(|&index| whole.around(&self.items[index].entry.path))
            .cloned()
            .collect();
        self.unpublished.extend(unmarked);
        sent
    }

    /// What is not this source's is overwritten only once it has been kept in the private folder.
    fn preserve_displaced(&mut self, ends: &mut Ends) -> Result<()> {
        let mut steps = Vec::new();
        for item in self
            .items
            .iter()
            .filter(|item| item.writes() || item.is_superseded)
        {
            let (whose, folder) = match &item.displaced {
                Some(Displaced::Node(node)) => (
                    format!("the version of {node}, which is gone,"),
                    format!("{CONFLICTS_FOLDER}/{node}"),
                ),
                Some(Displaced::Unknown) => ("what was there".into(), REPLACED_FOLDER.into()),
                Some(Displaced::Earlier) => {
                    steps.push(Step::KeepReplaced(item.entry.path.clone()));
                    continue;
                }
                None => continue,
            };
            let source = self.pass.source;
            let path = item.entry.path.clone();
            self.report.summary.warnings.push(format!(
                "{source} now writes \"{path}\"; {whose} is in {PRIVATE_FOLDER}/{folder}/"
            ));
            self.report.summary.set_aside.push(path.clone());
            steps.push(Step::Preserve {
                path,
                folder: RelativePath::new(folder)?,
            });
        }
        first_failure(ends.destination.apply(&steps)?)
    }

    fn prepare(&mut self, ends: &mut Ends) -> Result<()> {
        let steps = std::mem::take(&mut self.layout.preparation);
        for (step, outcome) in steps.iter().zip(ends.destination.apply(&steps)?) {
            match outcome {
                Outcome::Failed(error)
                    if matches!(step, Step::Stage { .. })
                        || error.kind() == ErrorKind::DiskFull =>
                {
                    return Err(error);
                }
                Outcome::Failed(error) => self.report.failures.push(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Applies the step that `step_for` gives each item, innermost first, and notes the outcomes.
    fn apply_to_items(
        &mut self,
        ends: &mut Ends,
        step_for: impl Fn(&Self, &Item<'_>) -> Option<Step>,
    ) -> Result<()> {
        let chosen = self
            .items
            .iter()
            .enumerate()
            .rev()
            .filter_map(|(index, item)| Some((index, step_for(self, item)?)));
        let (indices, steps): (Vec<_>, Vec<_>) = chosen.unzip();
        for (index, outcome) in indices.into_iter().zip(ends.destination.apply(&steps)?) {
            self.deliveries[index] = Some(Delivery {
                outcome,
                version: self.version_of(&self.items[index]),
                content: Stamp::NONE,
            });
        }
        Ok(())
    }

    fn delivery_of(&self, path: &RelativePath) -> Option<&Delivery> {
        self.deliveries[self
            .items
            .binary_search_by(|item| item.entry.path.cmp(path))
            .ok()?]
        .as_ref()
    }

    /// A second name is as sure as the reading of its first.
    fn version_of(&self, item: &Item<'_>) -> Version {
        let Verdict::Twin(original) = item.verdict else {
            return item.version;
        };
        self.delivery_of(original)
            .map_or(item.version, |delivery| delivery.version)
    }

    /// None unless the first name was still this file when it was read: it may have been pointed at
    /// another since the scan. The second name is then copied alone, in the next round.
    fn hard_link(&self, item: &Item<'_>) -> Option<Step> {
        let Verdict::Twin(original) = item.verdict else {
            return None;
        };
        let stamp = match self.delivery_of(original) {
            None => self.trees.destination.get(original)?.status.copy_stamp(),
            Some(Delivery {
                outcome: Outcome::Done(copy) | Outcome::Unchanged(copy),
                version,
                ..
            }) => Some(*copy).filter(|_| version.stamp == item.entry.stamp())?,
            Some(_) => return None,
        };
        Some(Step::HardLink {
            path: item.entry.path.clone(),
            original: original.clone(),
            stamp,
        })
    }

    fn outcomes(&self) -> impl Iterator<Item = (&'a Item<'a>, Option<&Outcome>)> {
        self.items
            .iter()
            .zip(&self.deliveries)
            .map(|(item, delivery)| (item, delivery.as_ref().map(|delivery| &delivery.outcome)))
    }

    /// Removes the chosen extras. Markers go first, so that none outlasts what it vouches for.
    fn remove_extras(
        &mut self,
        ends: &mut Ends,
        is_chosen: impl Fn(&Self, &RelativePath) -> bool,
    ) -> Result<()> {
        for are_markers in [true, false] {
            self.apply_to_items(ends, |round, Item { entry, verdict, .. }| {
                let is_due = *verdict == Verdict::Remove
                    && round.pass.scope.holds.is_marker(&entry.path) == are_markers;
                (is_due && is_chosen(round, &entry.path)).then(|| Step::removal(entry))
            })?;
        }
        Ok(())
    }

    /// Until every copy has arrived, what looks deleted may be all that is left of one.
    fn delete(&mut self, ends: &mut Ends) -> Result<()> {
        let copies = || {
            self.outcomes()
                .filter(|(item, _)| item.writes())
                .filter_map(|(_, outcome)| outcome)
        };
        let failed = !self.report.failures.is_empty()
            || copies().any(|outcome| matches!(outcome, Outcome::Failed(_)));
        if failed
            || !self
                .items
                .iter()
                .any(|item| item.verdict == Verdict::Remove)
        {
            return Ok(());
        }
        if !self.unpublished.is_empty()
            || copies().any(|outcome| matches!(outcome, Outcome::Raced | Outcome::Vanished))
        {
            self.report.rescan = true;
            return Ok(());
        }
        self.remove_extras(ends, |round, path| !round.layout.groups.covers(path))
    }

    /// Returns the groups that may be committed.
    fn whole_groups(&mut self, ends: &mut Ends) -> Result<Vec<RelativePath>> {
        let groups = &self.layout.groups;
        if groups.is_empty() {
            return Ok(Vec::new());
        }
        let now = ends
            .source
            .scan(Some(groups), &self.pass.options.excludes)?;
        let versions = |entries: &[Entry]| {
            entries
                .iter()
                .map(|entry| (entry.path.clone(), entry.stamp()))
                .collect::<Vec<_>>()
        };
        let has_no_failure = now.survey.failures.is_empty() && self.report.failures.is_empty();
        let mut whole = Vec::new();
        for group in groups.iter() {
            let is_missing = |(item, outcome): (&Item<'_>, Option<&Outcome>)| {
                item.needs_delivery() && !item.is_marker && !outcome.is_some_and(Outcome::arrived)
            };
            let facts = GroupFacts {
                source_held_still: versions(now.subtree(group))
                    == versions(self.trees.source.subtree(group)),
                all_was_readable: has_no_failure || self.is_readable(ends, group)?,
                all_arrived: !self.outcomes_in(group).any(is_missing),
            };
            match wholeness(facts) {
                Readiness::Whole => whole.push(group.clone()),
                Readiness::Changed => self.report.again.push(group.clone()),
                Readiness::Incomplete => {}
            }
        }
        Ok(whole)
    }

    fn outcomes_in(
        &self,
        group: &RelativePath,
    ) -> impl Iterator<Item = (&'a Item<'a>, Option<&Outcome>)> {
        let first = self.items.partition_point(|item| item.entry.path < *group);
        self.outcomes()
            .skip(first)
            .take_while(|(item, _)| group.contains(&item.entry.path))
    }

    /// Whether the stage holds anything of `group` that its live folder lacks.
    fn has_news(&self, group: &RelativePath) -> bool {
        self.outcomes_in(group).any(|(item, outcome)| {
            matches!(outcome, Some(Outcome::Done(_)))
                || item.entry.is_folder() && item.verdict == Verdict::Copy
        })
    }

    /// A scan's failures name no path, so only a scan of this group alone can clear it.
    fn is_readable(&self, ends: &mut Ends, group: &RelativePath) -> Result<bool> {
        let alone = Subtrees::from_iter([group.clone()]);
        Ok(ends
            .source
            .scan(Some(&alone), &self.pass.options.excludes)?
            .survey
            .failures
            .is_empty())
    }

    fn publish(&mut self, ends: &mut Ends, folders: Vec<RelativePath>) -> Result<()> {
        let steps: Vec<_> = folders.iter().cloned().map(Step::Publish).collect();
        for (folder, outcome) in folders.into_iter().zip(ends.destination.apply(&steps)?) {
            self.unpublished.retain(|other| *other != folder);
            match outcome {
                Outcome::Done(_) => {}
                Outcome::Failed(error) => {
                    self.report.failures.push(error);
                    self.unpublished.push(folder);
                }
                _ => self.report.again.push(folder),
            }
        }
        Ok(())
    }

    /// Last, and innermost first, since any change in a folder moves its time.
    fn seal(&mut self, ends: &mut Ends) -> Result<()> {
        let unpublished: Subtrees = self.unpublished.iter().cloned().collect();
        let touched = self
            .layout
            .touched
            .iter()
            .rev()
            .filter(|folder| !unpublished.covers(&folder.path));
        // A folder that a store only implies has no mode or time to give.
        let (implied, folders): (Vec<&Entry>, Vec<_>) =
            touched.partition(|it| it.status.medium == Medium::Implied);
        self.sealed.extend(implied);
        let seal = |Entry { path, status, .. }: &Entry| Step::SealFolder {
            path: path.clone(),
            mode: status.mode,
            modified: status.modified,
            is_empty: if self.trees.abilities.folders {
                None
            } else {
                self.trees.is_empty_at_source(path)
            },
        };
        let steps: Vec<_> = folders.iter().map(|folder| seal(folder)).collect();
        for (folder, outcome) in folders.into_iter().zip(ends.destination.apply(&steps)?) {
            match outcome {
                Outcome::Done(_) => self.sealed.push(folder),
                Outcome::Failed(error) => self.report.failures.push(error),
                _ => {}
            }
        }
        Ok(())
    }
}
