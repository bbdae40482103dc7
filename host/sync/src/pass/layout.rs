//! Decides which folders a pass prepares, and which it builds out of sight. No I/O happens here.

use std::collections::BTreeSet;

use super::item::{Item, Verdict};
use super::trees::Trees;
use crate::disk::blocks::RESUMABLE;
use crate::{Entry, RelativePath, Step, Subtrees};

pub(super) struct Layout<'a> {
    /// What must be done before any file is written.
    pub(super) preparation: Vec<Step>,
    /// New folders that are staged only because one rename is quicker than one for each file.
    pub(super) staged: Subtrees,
    /// Finished folders that have work in them.
    pub(super) groups: Subtrees,
    /// The source's folders whose copies the pass makes or disturbs, in path order.
    pub(super) touched: Vec<&'a Entry>,
}

impl<'a> Layout<'a> {
    pub(super) fn new(trees: &'a Trees, items: &[Item<'a>]) -> Self {
        let changes = || {
            items
                .iter()
                .filter(|item| item.writes() || item.verdict == Verdict::Remove)
        };
        let groups: Subtrees = changes()
            .filter_map(|item| trees.folders.finished.around(&item.entry.path))
            .cloned()
            .collect();

        let mut preparation = Vec::new();
        let mut staged = Vec::<RelativePath>::new();
        let mut touched = Vec::new();
        for path in folders_of(items) {
            let source = trees.source.get(&path).filter(|entry| entry.is_folder());
            let existing = trees
                .destination
                .get(&path)
                .filter(|entry| entry.is_folder());
            let in_group = groups.covers(&path);
            let can_stage = trees.abilities.rename;
            if can_stage && groups.around(&path) == Some(&path) {
                preparation.push(Step::Stage {
                    path: path.clone(),
                    group: true,
                });
            } else if can_stage
                && existing.is_none()
                && !in_group
                && !staged.last().is_some_and(|outer| outer.contains(&path))
            {
                // A killed pass loses its stage, which must not cost a large file.
                let is_small = |entry: &Entry| entry.size() < RESUMABLE;
                if !groups.leads_to_member(&path)
                    && trees.source.subtree(&path).iter().all(is_small)
                {
                    preparation.push(Step::Stage {
                        path: path.clone(),
                        group: false,
                    });
                    staged.push(path.clone());
                }
            }

            let is_ready = existing.is_some_and(|folder| folder.status.mode & 0o700 == 0o700);
            if let Some(folder) = source.or(existing).filter(|_| {
                if in_group {
                    source.is_some()
                } else {
                    !is_ready
                }
            }) {
                preparation.push(Step::MakeFolder {
                    path,
                    mode: folder.status.mode,
                });
            }
            touched.extend(source);
        }
        Self {
            preparation,
            staged: staged.into_iter().collect(),
            groups,
            touched,
        }
    }
}

/// The folders that the items write or seal, and all those above anything that changes.
fn folders_of(items: &[Item<'_>]) -> BTreeSet<RelativePath> {
    let mut folders = BTreeSet::new();
    let mut last_parent: &[u8] = &[];
    for item in items
        .iter()
        .filter(|item| item.writes() || matches!(item.verdict, Verdict::Seal | Verdict::Remove))
    {
        let path = &item.entry.path;
        if std::mem::replace(&mut last_parent, path.split().0) != path.split().0 {
            folders.extend(path.ancestors());
        }
        if item.entry.is_folder() && item.verdict != Verdict::Remove {
            folders.insert(path.clone());
        }
    }
    folders
}
