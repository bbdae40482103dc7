//! Looks at the checkpoints that the driver holds, for the decisions that depend on which are whole.

use std::collections::BTreeSet;

use nodeferry_runtime::policy::Hop;
use nodeferry_sync::{Location, RelativePath, Scope, Subtrees};
use tokio::task::spawn_blocking;

use super::lane::Lane;
use super::link::Far;
use super::passes::warn_once;
use super::paths::Paths;
use super::running::Job;
use super::series::{Checkpoint, Proof, Series, Wholeness};
use super::sightings::{Sight, mark};
use crate::place::Nodes;
use crate::{Error, Result};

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
        let mut found = spawn_blocking(move || {
            let listing = root.scan(paths.as_deref(), &excludes)?;
            let found = holds.classify(&listing, &Vec::from_iter(whole.keys().cloned()));
            let folders: Vec<_> = found.held.iter().chain(found.finished.iter()).collect();
            let parts = match ledger {
                Some(ledger) => ledger.of(&root)?.contributors(&listing, &folders)?,
                None => vec![BTreeSet::new(); folders.len()],
            };
            let describe = |(path, parts): (&RelativePath, BTreeSet<_>)| {
                let files = || listing.subtree(path).iter().filter(|entry| !entry.is_folder());
                let marked = holds.is_marked(&listing, path).then_some(Proof::Declared);
                Checkpoint {
                    path: path.clone(),
                    proof: marked.or(whole.get(path).copied()).unwrap_or(Proof::None),
                    parts: parts.iter().map(|node| mark(node, 0)).collect(),
                    turn: 0,
                    files: files().count(),
                    bytes: files().fold(0, |sum, file| sum.saturating_add(file.size())),
                    modified: files().map(|file| file.status.modified).max().unwrap_or_default(),
                }
            };
            Ok::<Vec<_>, Error>(folders.into_iter().zip(parts).map(describe).collect())
        })
        .await??;

        let names: BTreeSet<_> = found.iter().map(|checkpoint| checkpoint.path.to_string()).collect();
        let was_searched = |name: &str| RelativePath::new(name).is_ok_and(|path| within.covers(&path));
        let mut state = self.state.lock();
        state.sightings.forget(|name| !names.contains(name) && was_searched(name));
        for Checkpoint { path, parts, turn, .. } in &mut found {
            (*turn, *parts) = state.sightings.found_home(path, std::mem::take(parts));
        }
        drop(state);
        Ok(Series::group(found))
    }

    /// Notes the checkpoints that hold `paths`, which a look or a pass has found at a lane's source.
    pub(super) fn note_sighting<'a>(
        &self,
        sight: Sight,
        lane: &Lane,
        paths: impl Iterator<Item = &'a RelativePath>,
    ) {
        if self.plan.job.hops.first() != Some(&lane.id.hop) {
            return;
        }
        let source = match &lane.link.far {
            Far::Node { member, .. } => {
                member.link().map_or(0, |link| mark(&link.identity(), member.node.restarts.unwrap_or(0)))
            }
            Far::Bucket(_) => 0,
        };
        let mut state = self.state.lock();
        let checkpoint = |path: RelativePath| {
            path.ancestors().chain([path.clone()]).find(|folder| state.rules.in_root.matches(folder))
        };
        let found: BTreeSet<_> =
            paths.filter_map(|path| self.in_root(lane, path)).filter_map(checkpoint).collect();
        if !found.is_empty() {
            state.sightings.saw(sight, source, found);
        }
    }

    /// Says why checkpoints pile up, or stay away from the bucket.
    pub(super) fn warn_of_partial(&self, all: &[Series]) {
        let warning = |checkpoint: &Checkpoint| {
            format!(
                "{}: {} has parts from fewer nodes than the checkpoint before it, so it does not count as whole: it \
                 is not pruned, and only a flush uploads it. If it is whole, remove the older ones from {}",
                self.plan.name(),
                checkpoint.path,
                self.plan.root.display()
            )
        };
        let warnings: Vec<_> = all.iter().flat_map(Series::left_partial).map(warning).collect();
        self.lanes().iter().take(1).for_each(|lane| warn_once(lane, &warnings));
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
        let all = self.series(&within).await?;
        self.warn_of_partial(&all);
        let all = all.into_iter().flat_map(|series| series.members);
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
