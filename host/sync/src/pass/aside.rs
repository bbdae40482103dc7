//! Copies into the destination's private folder what may not have its own name yet, or ever.

use super::plan::{Displaced, Item, Verdict};
use super::{Options, Pass, Report, Scope};
use crate::disk::destination::{CONFLICTS_FOLDER, INCOMPLETE_FOLDER};
use crate::ledger::book::{Record, Role, SourceId};
use crate::{PRIVATE_FOLDER, RelativePath, Result, Shape, Stamp, Summary};

impl Pass<'_> {
    /// Copies the folders that are still held.
    pub(super) fn salvage(&self, report: &mut Report) -> Result<()> {
        if self.scope.salvage && !report.summary.held.is_empty() {
            let salvaged = self.aside(INCOMPLETE_FOLDER, report.summary.held.clone(), Shape::Folder)?;
            report.summary.absorb(salvaged);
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
        report.summary.absorb(self.aside(&folder, paths, shape)?);
        self.ledger.update(false, |book| {
            for Item { entry, displaced, .. } in diverted {
                let is_news = book.record(&entry.path, source).is_none_or(|own| own.role != Role::Diverted);
                if let (true, Some(Displaced::Node(owner))) = (is_news, displaced) {
                    report.summary.warnings.push(format!(
                        "conflict: \"{}\" belongs to {owner}; the version in {} goes to {PRIVATE_FOLDER}/{folder}/",
                        entry.path, self.source
                    ));
                }
                book.set(&entry.path, Record::new(source, Role::Diverted, entry, Stamp::NONE));
            }
        })
    }

    /// Copies `paths` into `folder`, by a pass of their own.
    fn aside(&self, folder: &str, paths: Vec<RelativePath>, shape: Shape) -> Result<Summary> {
        let path = self.destination.path();
        let inside = match (shape, path.file_name()) {
            (Shape::Single, Some(name)) => path.with_file_name(PRIVATE_FOLDER).join(folder).join(name),
            _ => path.join(PRIVATE_FOLDER).join(folder),
        };
        // What is there may be a link that a node sent.
        let destination = &self.destination.at(&inside).unfollowed();
        let ledger = &self.ledger.beside(destination)?;
        let options = &Options { delete: false, ..self.options.clone() };
        let scope = &Scope { paths: Some(paths), ..Scope::default() };
        Pass { destination, ledger, options, scope, ..*self }.run()
    }
}
