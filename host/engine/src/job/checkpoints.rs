//! Looks at the checkpoints that the driver holds, for the decisions that depend on which are whole.

use std::collections::BTreeSet;

use nodeferry_runtime::policy::Hop;
use nodeferry_sync::{Location, RelativePath, Scope, Subtrees};
use tokio::task::spawn_blocking;

use super::paths::Paths;
use super::running::Job;
use super::series::{Checkpoint, Proof, Series, Wholeness};
use crate::Result;
use crate::place::Nodes;

impl Job {
    /// Every series that has a checkpoint `within`.
    pub(super) async fn series(&self, within: &Paths) -> Result<Vec<Series>> {
        let (holds, whole) = {
            let state = self.state.lock();
            (state.rules.in_root.clone(), state.whole.clone())
        };
        if holds.is_empty() && whole.is_empty() || within.is_empty() {
            return Ok(Vec::new());
        }
        let root = Location::driver(&self.plan.root);
        let excludes = self.plan.options.excludes.clone();
        let paths = within.listed();
        let ledger = self.gathers_parts().then(|| self.ledger.clone());
        spawn_blocking(move || {
            let listing = root.scan(paths.as_deref(), &excludes)?;
            let found = holds.classify(&listing, &Vec::from_iter(whole.keys().cloned()));
            let folders: Vec<_> = found.held.iter().chain(found.finished.iter()).collect();
            let parts = match ledger {
                Some(ledger) => ledger.of(&root)?.contributors(&folders)?,
                None => vec![BTreeSet::new(); folders.len()],
            };
            let describe = |(path, parts): (&RelativePath, _)| {
                let files = || listing.subtree(path).iter().filter(|entry| !entry.is_folder());
                let marked = holds.is_marked(&listing, path).then_some(Proof::Declared);
                Checkpoint {
                    path: path.clone(),
                    proof: marked.or(whole.get(path).copied()).unwrap_or(Proof::None),
                    parts,
                    files: files().count(),
                    bytes: files().fold(0, |sum, file| sum.saturating_add(file.size())),
                    modified: files().map(|file| file.status.modified).max().unwrap_or_default(),
                }
            };
            Ok(Series::group(folders.into_iter().zip(parts).map(describe).collect()))
        })
        .await?
    }

    /// The folders in which `paths` have, or are, checkpoints. Those hold their series.
    pub(super) fn around_checkpoints<'a>(&self, paths: impl Iterator<Item = &'a RelativePath>) -> Paths {
        let state = self.state.lock();
        let is_checkpoint =
            |path: &RelativePath| state.rules.in_root.matches(path) || state.whole.contains_key(path);
        let folder = |path: &RelativePath| match path.ancestors().chain([path.clone()]).find(is_checkpoint) {
            Some(checkpoint) => checkpoint.parent(),
            None => Some(path.clone()),
        };
        paths.map(folder).collect::<Option<Paths>>().unwrap_or(Paths::All)
    }

    /// Holds back from the bucket each checkpoint that lacks a node's part, although it has a marker.
    /// One that reaches the driver after this look waits for the next pass.
    pub(super) async fn withhold_partial(&self, scope: &mut Scope) -> Result<()> {
        if !self.gathers_parts() {
            return Ok(());
        }
        let within = scope.paths.as_ref().map_or(Paths::All, |paths| self.around_checkpoints(paths.iter()));
        let all = self.series(&within).await?.into_iter().flat_map(|series| series.0);
        let complete: Subtrees =
            all.filter(|(_, wholeness)| *wholeness != Wholeness::LacksPart).map(|(it, _)| it.path).collect();
        scope.groups.retain(|folder| complete.covers(folder));
        scope.holds = std::mem::take(&mut scope.holds).finishing_only(complete);
        Ok(())
    }

    /// Whether the newest checkpoint of some series still lacks a node's part.
    pub(super) async fn awaits_part(&self) -> Result<bool> {
        Ok(self.gathers_parts() && self.series(&Paths::All).await?.iter().any(Series::awaits_part))
    }

    /// Whether several nodes may each write a part of one folder on the driver.
    fn gathers_parts(&self) -> bool {
        self.plan.job.hops.first() == Some(&Hop::NodeToDriver)
            && matches!(self.plan.nodes, Some((Nodes::Every, _)))
            && self.plan.depth_of_nodes() == 0
    }
}
