//! Copies into the destination's private folder what may not have its own name yet, or ever.

use super::plan::{Displaced, Item, Verdict};
use super::{Options, Pass, Report, Scope};
use crate::disk::destination::{CONFLICTS_FOLDER, INCOMPLETE_FOLDER};
use crate::ledger::book::{Record, Role, SourceId};
use crate::{PRIVATE_FOLDER, Result, Shape, Stamp, Subtrees, Summary};

impl Pass<'_> {
    /// Copies what is still held.
    pub(super) fn salvage(&self, shape: Shape, report: &mut Report) -> Result<()> {
        if self.scope.salvage && !report.summary.held.is_empty() {
            let scope = Scope {
                paths: Some(report.summary.held.clone()),
                takes_unfinished: true,
                ..Scope::default()
            };
            report.summary.absorb(self.aside(INCOMPLETE_FOLDER, &scope, shape)?);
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
        let diverted: Vec<&Item<'_>> = items.iter().filter(|item| item.verdict == Verdict::Divert).collect();
        if diverted.is_empty() {
            return Ok(());
        }
        let node = self.source.origin().node.map_or("driver".into(), |node| node.name);
        let folder = format!("{CONFLICTS_FOLDER}/{node}");
        let paths = diverted.iter().map(|item| item.entry.path.clone()).collect();
        let scope =
            Scope { paths: Some(paths), takes_unfinished: self.scope.takes_unfinished, ..Scope::default() };
        let copied = self.aside(&folder, &scope, shape)?;
        let unfinished: Subtrees = copied.held.iter().cloned().collect();
        report.summary.absorb(copied);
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

    /// Copies a part of the source into `folder`, by a pass of its own.
    fn aside(&self, folder: &str, scope: &Scope, shape: Shape) -> Result<Summary> {
        let path = self.destination.path();
        let inside = match (shape, path.file_name()) {
            (Shape::Single, Some(name)) => path.with_file_name(PRIVATE_FOLDER).join(folder).join(name),
            _ => path.join(PRIVATE_FOLDER).join(folder),
        };
        // What is there may be a link that a node sent.
        let destination = &self.destination.at(&inside).unfollowed();
        let ledger = &self.ledger.beside(destination)?;
        let options = &Options { delete: false, ..self.options.clone() };
        Pass { destination, ledger, options, scope, ..*self }.run()
    }
}
