//! Carries out one plan, in the order that keeps the destination safe at every moment.

use super::layout::Layout;
use super::plan::{Displaced, Item, Verdict};
use super::transfer::{Delivery, Transfer};
use super::trees::{Ends, Trees};
use super::{Pass, Report, Route};
use crate::disk::destination::{CONFLICTS_FOLDER, REPLACED_FOLDER};
use crate::ledger::book::{Book, Record, Role, SourceId};
use crate::wire::message::{Manner, Outcome, Step, Version};
use crate::{Entry, ErrorKind, Kind, PRIVATE_FOLDER, RelativePath, Result, Shape, Space, Stamp, Subtrees};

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
        ends: &mut Ends<'_>,
        session: u64,
        manner: Manner,
        last: bool,
    ) -> Result<()> {
        let carries_data = |item: &Item<'_>| {
            item.entry.is_file() && matches!(item.verdict, Verdict::Copy | Verdict::Compare)
        };
        let files: Vec<_> = (0..self.items.len()).filter(|&index| carries_data(&self.items[index])).collect();
        let transfer =
            Transfer { pass: self.pass, trees: self.trees, items: self.items, session, manner, insist: last };
        let routes = transfer.open_routes(&files);
        if self.pass.options.route == Route::Direct {
            // Before the destination is made, or a second `cp` would land inside it.
            routes.require()?;
        }
        // The contents of files are booked as they come.
        let mut room = self.pass.room();
        let new = self.items.iter().filter(|item| item.writes() && item.replaced().is_none());
        // Any folder above a new destination may be new too.
        let is_missing = self.trees.destination.survey.shape == Shape::Missing;
        let entries = new.count() + if is_missing { self.pass.destination.path().iter().count() } else { 0 };
        room.iter_mut().try_for_each(|room| room.add(entries as u64 * Space::ENTRY))?;
        ends.destination.begin(session, manner)?;

        self.preserve_displaced(ends)?;
        self.prepare(ends)?;
        self.apply_to_items(ends, |_, item| match (&item.entry.kind, item.writes()) {
            (Kind::Link(target), true) if item.verdict == Verdict::Copy => Some(Step::Symlink {
                path: item.entry.path.clone(),
                target: target.clone(),
                modified: item.entry.status.modified,
            }),
            _ => None,
        })?;

        transfer.run(files, routes, &mut self.deliveries, &mut self.report.summary)?;

        self.apply_to_items(ends, Self::hard_link)?;
        self.publish(ends, self.layout.staged.to_vec())?;
        // A group leaves out its extras as it is published, so they go with it or not at all.
        self.remove_extras(ends, true)?;
        let whole = self.whole_groups(ends)?;
        self.publish(ends, whole)?;
        self.delete(ends)?;
        self.seal(ends)
    }

    /// What is not this source's is overwritten only once it has been kept in the private folder.
    fn preserve_displaced(&mut self, ends: &mut Ends<'_>) -> Result<()> {
        let mut steps = Vec::new();
        for item in self.items.iter().filter(|item| item.writes() || item.is_superseded()) {
            let (whose, folder) = match &item.displaced {
                Some(Displaced::Node(node)) => {
                    (format!("the version of {node}, which is gone,"), format!("{CONFLICTS_FOLDER}/{node}"))
                }
                Some(Displaced::Unknown) => ("what was there".into(), REPLACED_FOLDER.into()),
                Some(Displaced::Earlier) => {
                    steps.push(Step::KeepReplaced(item.entry.path.clone()));
                    continue;
                }
                None => continue,
            };
            let (source, path) = (self.pass.source, item.entry.path.clone());
            self.report
                .summary
                .warnings
                .push(format!("{source} now writes \"{path}\"; {whose} is in {PRIVATE_FOLDER}/{folder}/"));
            steps.push(Step::Preserve { path, folder: RelativePath::new(folder)? });
        }
        ends.destination.apply(&steps)?.into_iter().find_map(Outcome::failure).map_or(Ok(()), Err)
    }

    fn prepare(&mut self, ends: &mut Ends<'_>) -> Result<()> {
        let steps = std::mem::take(&mut self.layout.preparation);
        for (step, outcome) in steps.iter().zip(ends.destination.apply(&steps)?) {
            match outcome {
                Outcome::Failed(error)
                    if matches!(step, Step::Stage { .. }) || error.kind() == ErrorKind::DiskFull =>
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
        ends: &mut Ends<'_>,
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
            self.deliveries[index] = Some(Delivery { outcome, version: self.version_of(&self.items[index]) });
        }
        Ok(())
    }

    fn delivery_of(&self, path: &RelativePath) -> Option<&Delivery> {
        self.deliveries[self.items.binary_search_by(|item| item.entry.path.cmp(path)).ok()?].as_ref()
    }

    /// A second name is as sure as the reading of its first.
    fn version_of(&self, item: &Item<'_>) -> Version {
        let Verdict::Twin(original) = item.verdict else { return item.version };
        self.delivery_of(original).map_or(item.version, |delivery| delivery.version)
    }

    /// None unless the first name was still this file when it was read: it may have been pointed at
    /// another since the scan. The second name is then copied alone, in the next round.
    fn hard_link(&self, item: &Item<'_>) -> Option<Step> {
        let Verdict::Twin(original) = item.verdict else { return None };
        let stamp = match self.delivery_of(original) {
            None => self.trees.destination.get(original)?.status.copy_stamp(),
            Some(Delivery { outcome: Outcome::Done(copy) | Outcome::Unchanged(copy), version }) => {
                Some(*copy).filter(|_| version.stamp == item.entry.stamp())?
            }
            Some(_) => return None,
        };
        Some(Step::HardLink { path: item.entry.path.clone(), original: original.clone(), stamp })
    }

    fn outcomes(&self) -> impl Iterator<Item = (&'a Item<'a>, Option<&Outcome>)> {
        self.items
            .iter()
            .zip(&self.deliveries)
            .map(|(item, delivery)| (item, delivery.as_ref().map(|delivery| &delivery.outcome)))
    }

    fn remove_extras(&mut self, ends: &mut Ends<'_>, in_groups: bool) -> Result<()> {
        self.apply_to_items(ends, |round, Item { entry, verdict, .. }| {
            (*verdict == Verdict::Remove && round.layout.groups.covers(&entry.path) == in_groups)
                .then(|| Step::removal(entry))
        })
    }

    /// Until every copy has arrived, what looks deleted may be all that is left of one.
    fn delete(&mut self, ends: &mut Ends<'_>) -> Result<()> {
        let copies = || self.outcomes().filter(|(item, _)| item.writes()).filter_map(|(_, outcome)| outcome);
        let failed =
            !self.report.failures.is_empty() || copies().any(|outcome| matches!(outcome, Outcome::Failed(_)));
        if failed || !self.items.iter().any(|item| item.verdict == Verdict::Remove) {
            return Ok(());
        }
        if !self.unpublished.is_empty()
            || copies().any(|outcome| matches!(outcome, Outcome::Raced | Outcome::Vanished))
        {
            self.report.rescan = true;
            return Ok(());
        }
        self.remove_extras(ends, false)
    }

    /// The groups to publish: every part arrived, and the source is still what was listed.
    fn whole_groups(&mut self, ends: &mut Ends<'_>) -> Result<Vec<RelativePath>> {
        let groups = &self.layout.groups;
        if groups.is_empty() {
            return Ok(Vec::new());
        }
        let now = ends.source.scan(Some(groups), &self.pass.options.excludes)?;
        let versions = |entries: &[Entry]| {
            entries.iter().map(|entry| (entry.path.clone(), entry.stamp())).collect::<Vec<_>>()
        };
        let unreadable = !(now.survey.failures.is_empty() && self.report.failures.is_empty());
        let (mut whole, mut settled) = (Vec::new(), Vec::new());
        for group in groups.iter() {
            let first = self.items.partition_point(|item| item.entry.path < *group);
            let inside =
                || self.outcomes().skip(first).take_while(|(item, _)| group.contains(&item.entry.path));
            let is_missing = |(item, outcome): (&Item<'_>, Option<&Outcome>)| {
                item.needs_delivery() && !outcome.is_some_and(Outcome::arrived)
            };
            let is_new = |(item, outcome): (&Item<'_>, Option<&Outcome>)| {
                matches!(outcome, Some(Outcome::Done(_)))
                    || item.entry.is_folder() && item.verdict == Verdict::Copy
            };
            if versions(now.subtree(group)) != versions(self.trees.source.subtree(group)) {
                self.report.again.push(group.clone());
            } else if inside().any(is_missing) || unreadable && !self.is_readable(ends, group)? {
                continue;
            } else if inside().any(is_new) {
                whole.push(group.clone());
            } else {
                settled.push(group.clone());
            }
        }
        self.unpublished.retain(|group| !settled.contains(group));
        Ok(whole)
    }

    /// A scan's failures name no path, so only a scan of this group alone can clear it.
    fn is_readable(&self, ends: &mut Ends<'_>, group: &RelativePath) -> Result<bool> {
        let alone = Subtrees::from_iter([group.clone()]);
        Ok(ends.source.scan(Some(&alone), &self.pass.options.excludes)?.survey.failures.is_empty())
    }

    fn publish(&mut self, ends: &mut Ends<'_>, folders: Vec<RelativePath>) -> Result<()> {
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
    fn seal(&mut self, ends: &mut Ends<'_>) -> Result<()> {
        let unpublished: Subtrees = self.unpublished.iter().cloned().collect();
        let folders: Vec<_> =
            self.layout.touched.iter().rev().filter(|folder| !unpublished.covers(&folder.path)).collect();
        let seal = |Entry { path, status, .. }: &Entry| Step::SealFolder {
            path: path.clone(),
            mode: status.mode,
            modified: status.modified,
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

    /// Writes down what was done, in the ledger and in the report, however the round ended.
    pub(super) fn record(self, book: &mut Book, source: SourceId) {
        let unpublished: Subtrees = self.unpublished.into_iter().collect();
        let Report { summary, failures, again, vanished, .. } = self.report;
        // Another pass may have met the source's next incarnation while this one ran.
        let role = if self.trees.is_current(self.pass, book, source) { Role::Owner } else { Role::Released };
        for (item, delivery) in self.items.iter().zip(self.deliveries) {
            let (entry, path) = (item.entry, &item.entry.path);
            let earlier = book.record(path, source).map(|own| own.role);
            if item.verdict == Verdict::Forget || earlier == Some(Role::Claimed) {
                book.forget(path, source);
            }
            let existing = item.existing.map_or(Stamp::NONE, |existing| existing.status.copy_stamp());
            let record =
                |role, copy, version: Version| Record { version, ..Record::new(source, role, entry, copy) };
            // Only new content gives a released copy back to its source.
            let unchanged = earlier.filter(|earlier| *earlier == Role::Released).unwrap_or(role);
            match (item.verdict, delivery.map(|Delivery { outcome, version }| (outcome, version))) {
                (_, Some((Outcome::Failed(error), _))) => failures.push(error),
                // It holds somebody else's files, and is theirs from now on.
                (Verdict::Remove, Some((Outcome::Raced, _))) if entry.is_folder() => {
                    book.forget(path, source)
                }
                (Verdict::Remove, Some((Outcome::Raced, _))) => {}
                (_, Some((Outcome::Unfinished, _))) => {
                    summary.held.push(self.trees.folders.finished.around(path).unwrap_or(path).clone());
                }
                (Verdict::Wait, _) | (Verdict::Twin(_), None) | (_, Some((Outcome::Raced, _))) => {
                    again.push(path.clone())
                }
                (_, Some((Outcome::Vanished, _))) if self.trees.source.survey.shape == Shape::Single => {
                    again.push(path.clone())
                }
                (_, Some((Outcome::Vanished, _))) => vanished.push(path.clone()),
                _ if unpublished.covers(path) => {}
                (Verdict::Share, _) => book.set(path, record(Role::Shared, existing, item.version)),
                // Only a link is compared without a transfer: the listings hold its target.
                (Verdict::Compare, None) if !entry.is_file() => {
                    book.set(path, record(unchanged, existing, item.version))
                }
                (_, None) => {}
                (Verdict::Remove, Some(_)) => {
                    summary.deleted += 1;
                    book.forget(path, source);
                }
                (_, Some((Outcome::Unchanged(copy), version))) => {
                    book.set(path, record(unchanged, copy, version))
                }
                (_, Some((Outcome::Done(copy), version))) if copy == existing => {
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

        let is_whole = |group: &&RelativePath| {
            !unpublished.covers(group)
                && (self.layout.groups.covers(group) || self.trees.destination.get(group).is_some())
        };
        summary.groups.extend(self.trees.folders.finished.iter().filter(is_whole).cloned());
    }
}
