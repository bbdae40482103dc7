//! The files of a simulated job, and a pass over them that does as its terms say and no more.

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_sync::{
    Change, ChangeKind, Options, Purpose, RelativePath, Scope, Stamp, Summary, Timestamp,
};

/// A file's content. Of two with one name, the one with the lower number is the shorter.
pub(super) type Content = u32;

/// A folder on a node, on the driver or in the bucket.
#[derive(Clone, Default)]
pub(super) struct Tree {
    pub(super) files: BTreeMap<RelativePath, Content>,
    /// What is in `.nodeferry/`.
    pub(super) aside: BTreeSet<(RelativePath, Content)>,
    /// The ledger: which source wrote each file.
    pub(super) owners: BTreeMap<RelativePath, usize>,
    /// Files that were pruned here, and are not sent again.
    pub(super) pruned: BTreeSet<(RelativePath, Content)>,
}

impl Tree {
    pub(super) fn holds(&self, path: &RelativePath, content: Content) -> bool {
        let version = (path.clone(), content);
        self.files.get(path) == Some(&content)
            || self.aside.contains(&version)
            || self.pruned.contains(&version)
    }

    pub(super) fn inside<'t>(
        &'t self,
        folder: &'t RelativePath,
    ) -> impl Iterator<Item = (&'t RelativePath, Content)> {
        let files = self
            .files
            .range(folder..)
            .take_while(|(path, _)| folder.contains(path));
        files.map(|(path, content)| (path, *content))
    }

    pub(super) fn folders(&self) -> BTreeSet<RelativePath> {
        self.files.keys().filter_map(RelativePath::parent).collect()
    }

    pub(super) fn remove(&mut self, folder: &RelativePath) -> Vec<(RelativePath, Content)> {
        self.files
            .extract_if(.., |path, _| folder.contains(path))
            .collect()
    }
}

pub(super) fn change(path: &RelativePath, content: Option<Content>) -> Change {
    let size = content.unwrap_or(0).into();
    let kind = if content.is_some() {
        ChangeKind::File
    } else {
        ChangeKind::Removed
    };
    Change {
        path: path.clone(),
        kind,
        size,
        modified: Timestamp::default(),
        stamp: Stamp(size),
    }
}

/// Both ends of one hop, and the terms of a pass between them.
pub(super) struct Hop<'a> {
    pub(super) source: &'a Tree,
    pub(super) source_number: usize,
    pub(super) destination: &'a mut Tree,
    pub(super) options: Options,
    pub(super) scope: Scope,
}

impl Hop<'_> {
    fn is_in_scope(&self, path: &RelativePath) -> bool {
        let covers =
            |chosen: &RelativePath| chosen.parent().as_ref().unwrap_or(chosen).contains(path);
        self.scope
            .paths
            .as_ref()
            .is_none_or(|paths| paths.iter().any(covers))
    }

    fn is_held(&self, folder: &RelativePath) -> bool {
        self.scope.holds.matches(folder)
            && !self.scope.groups.contains(folder)
            && !self
                .source
                .inside(folder)
                .any(|(path, _)| self.scope.holds.is_marker(path))
    }

    fn unsent(&self) -> impl Iterator<Item = (&RelativePath, Content)> {
        let is_sent = |path: &RelativePath, content| {
            self.destination.files.get(path) == Some(&content)
                || self.destination.pruned.contains(&(path.clone(), content))
        };
        let files = self
            .source
            .files
            .iter()
            .map(|(path, content)| (path, *content));
        files.filter(move |(path, content)| !is_sent(path, *content))
    }

    fn deleted(&self) -> impl Iterator<Item = &RelativePath> {
        let own = self
            .destination
            .files
            .keys()
            .filter(|path| self.destination.owners.get(path) == Some(&self.source_number));
        own.filter(|path| {
            self.options.delete && !self.source.files.contains_key(path) && self.is_in_scope(path)
        })
    }

    pub(super) fn outstanding(&self) -> Vec<Change> {
        let copies = self
            .unsent()
            .filter(|(path, _)| self.is_in_scope(path))
            .map(|(path, content)| change(path, Some(content)));
        copies
            .chain(self.deleted().map(|path| change(path, None)))
            .collect()
    }

    pub(super) fn run(&mut self) -> Summary {
        let mut summary = Summary {
            has_deletions: self.deleted().next().is_some(),
            ..Summary::default()
        };
        let unsent = self.unsent().filter(|(path, _)| self.is_in_scope(path));
        for (path, content) in Vec::from_iter(unsent.map(|(path, content)| (path.clone(), content)))
        {
            if let Some(folder) = path.parent().filter(|folder| self.is_held(folder)) {
                summary.held.push(folder);
                if self.scope.copies_incomplete
                    && self.destination.aside.insert((path.clone(), content))
                {
                    summary.set_aside.push(path);
                }
                continue;
            }
            let old = self.destination.files.insert(path.clone(), content);
            if let Some(old) = old.filter(|old| {
                *old > content && matches!(self.options.purpose, Purpose::Results | Purpose::Onward)
            }) {
                self.destination.aside.insert((path.clone(), old));
                summary.set_aside.push(path.clone());
            }
            self.destination.owners.insert(path, self.source_number);
            summary.files += 1;
        }
        self.destination
            .aside
            .extend(self.source.aside.iter().cloned());
        let is_finished = |folder: &RelativePath| {
            self.is_in_scope(folder) && self.scope.holds.matches(folder) && !self.is_held(folder)
        };
        summary.groups = self
            .source
            .folders()
            .into_iter()
            .filter(is_finished)
            .collect();
        summary
    }

    /// Deletions wait until nothing else of the source is outstanding.
    pub(super) fn delete(&mut self) -> u64 {
        if self.unsent().next().is_some() || self.source.files.is_empty() {
            return 0;
        }
        let deleted = Vec::from_iter(self.deleted().cloned());
        deleted
            .iter()
            .for_each(|path| _ = self.destination.files.remove(path));
        deleted.len() as u64
    }
}
