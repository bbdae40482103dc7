//! Copies into the destination's private folder what may not have its own name yet, or ever.

use std::collections::HashSet;

use super::context::Pass;
use super::item::{Displaced, Item, Verdict};
use super::options::{Options, Scope};
use super::state::Report;
use super::trees::Trees;
use crate::kept::{CONFLICTS_FOLDER, INCOMPLETE_FOLDER};
use crate::ledger::book::{Record, Role, SourceId};
use crate::{PRIVATE_FOLDER, RelativePath, Result, Shape, Stamp, Subtrees, Summary};

impl Pass<'_> {
    /// Copies what is still held.
    pub(super) fn copy_incomplete(&self, shape: Shape, report: &mut Report) -> Result<()> {
        if self.scope.copies_incomplete && !report.summary.held.is_empty() {
            let scope = Scope {
                paths: Some(report.summary.held.clone()),
                takes_unfinished: true,
                ..Scope::default()
            };
            let copied = self.aside(INCOMPLETE_FOLDER, &scope, shape, |pass| pass.run())?;
            report.summary.set_aside.extend(
                report
                    .summary
                    .held
                    .iter()
                    .filter(|_| copied.files > 0)
                    .cloned(),
            );
            report.summary.absorb_amounts(copied);
        }
        Ok(())
    }

    /// Copies the versions that lost their path to another node's.
    pub(super) fn divert(
        &self,
        items: &[Item<'_>],
        source: SourceId,
        shape: Shape,
        report: &mut Report,
    ) -> Result<()> {
        let diverted: Vec<&Item<'_>> = items
            .iter()
            .filter(|item| item.verdict == Verdict::Divert)
            .collect();
        if diverted.is_empty() {
            return Ok(());
        }
        let folder = self.conflicts_folder();
        let paths = diverted
            .iter()
            .map(|item| item.entry.path.clone())
            .collect();
        let scope = Scope {
            paths: Some(paths),
            takes_unfinished: self.scope.takes_unfinished,
            ..Scope::default()
        };
        let copied = self.aside(&folder, &scope, shape, |pass| pass.run())?;
        let unfinished: Subtrees = copied.held.iter().cloned().collect();
        report.summary.held.extend_from_slice(&unfinished);
        if copied.files > 0 {
            report
                .summary
                .set_aside
                .extend(diverted.iter().map(|item| item.entry.path.clone()));
        }
        report.summary.absorb_amounts(copied);
        self.ledger.update(|book| {
            for Item { entry, displaced, .. } in diverted {
                if unfinished.covers(&entry.path) {
                    continue;
                }
                let is_news = book.record(&entry.path, source).is_none_or(|own| own.role != Role::Diverted);
                if let (true, Some(Displaced::Node(owner))) = (is_news, displaced) {
                    report.summary.warnings.push(format!(
                        "conflict: \"{}\" belongs to {owner}; the version in {} goes to {PRIVATE_FOLDER}/{folder}/, \
                         which is never pruned. Put {{node}} in the destination to keep nodes apart",
                        entry.path, self.source
                    ));
                }
                book.set(&entry.path, Record::new(source, Role::Diverted, entry, Stamp::NONE));
            }
        })
    }

    /// Copies files that a commit has left out.
    pub(super) fn copy_to_conflicts(&self, paths: Vec<RelativePath>) -> Result<Summary> {
        let folder = self.conflicts_folder();
        let scope = Scope {
            paths: Some(paths.clone()),
            takes_unfinished: true,
            ..Scope::default()
        };
        let mut summary = Summary::default();
        summary.absorb_amounts(self.aside(&folder, &scope, Shape::Folder, |pass| pass.run())?);
        summary.warnings.extend(paths.first().map(|first| format!(
            "\"{first}\"{} in {} is of another save or copy than the one committed, and goes to {PRIVATE_FOLDER}/{folder}/",
            if paths.len() > 1 { ", with others," } else { "" },
            self.source
        )));
        summary.set_aside = paths;
        Ok(summary)
    }

    /// Drops the items for the conflicts folder that it holds already.
    pub(super) fn drop_diverted_that_are_home(
        &self,
        items: &mut Vec<Item<'_>>,
        trees: &Trees,
    ) -> Result<()> {
        // Only a commit decides whose version of a gathered file gets its name.
        let is_diverted = |item: &Item<'_>| {
            item.verdict == Verdict::Divert && !trees.folders.gathered.covers(&item.entry.path)
        };
        let shape = trees.source.survey.shape;
        let diverted = items.iter().filter(|item| is_diverted(item));
        let paths: Vec<_> = diverted.map(|item| item.entry.path.clone()).collect();
        if paths.is_empty() {
            return Ok(());
        }
        let scope = Scope {
            paths: Some(paths),
            ..Scope::default()
        };
        let changes = self.aside(&self.conflicts_folder(), &scope, shape, |pass| {
            pass.outstanding()
        })?;
        let missing: HashSet<_> = changes.into_iter().map(|change| change.path).collect();
        items.retain(|item| !is_diverted(item) || missing.contains(&item.entry.path));
        Ok(())
    }

    fn conflicts_folder(&self) -> String {
        let node = self
            .source
            .origin()
            .node
            .map_or("driver".into(), |node| node.name);
        format!("{CONFLICTS_FOLDER}/{node}")
    }

    /// Calls `work` with a pass from a part of the source into `folder`.
    fn aside<T>(
        &self,
        folder: &str,
        scope: &Scope,
        shape: Shape,
        work: impl FnOnce(Pass<'_>) -> Result<T>,
    ) -> Result<T> {
        let path = self.destination.path();
        let inside = match (shape, path.file_name()) {
            (Shape::Single, Some(name)) => {
                path.with_file_name(PRIVATE_FOLDER).join(folder).join(name)
            }
            _ => path.join(PRIVATE_FOLDER).join(folder),
        };
        // What is there may be a link that a node sent.
        let destination = &self.destination.at(&inside).unfollowed();
        let ledger = &self.ledger.beside(destination)?;
        let options = &Options {
            delete: false,
            ..self.options.clone()
        };
        work(Pass {
            destination,
            ledger,
            options,
            scope,
            ..*self
        })
    }
}
