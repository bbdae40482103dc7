//! Which checkpoints count as whole on the driver, and which of them may go.

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_runtime::policy::{Hop, Place, SettledFolder};
use nodeferry_sync::{Change, RelativePath, Scope, Side, Subtrees, Summary, is_log};

use super::series::{self, Checkpoint, Proof, Series, Wholeness};
use super::{Effect, JobState, LaneKey};
use crate::event::Event;
use crate::orders::Prunes;
use crate::paths::{Paths, for_policy, policy_time};

/// One deletion of a prune: these paths, by a lane's names for them, at one of its ends.
pub(crate) struct PruneStep {
    pub(crate) lane: LaneKey,
    pub(crate) side: Side,
    pub(crate) paths: Vec<RelativePath>,
}

impl JobState {
    /// The folders that reached the driver on the policy's word, with no marker to show for it.
    pub(crate) fn finished_folders(&self) -> Vec<RelativePath> {
        self.whole.keys().cloned().collect()
    }

    /// Judges the checkpoints that a scan of the driver has `found` within some paths.
    pub(crate) fn series(&mut self, mut found: Vec<Checkpoint>, within: &Paths) -> Vec<Series> {
        let names: BTreeSet<_> = found
            .iter()
            .map(|checkpoint| checkpoint.path.to_string())
            .collect();
        let was_searched =
            |name: &str| RelativePath::new(name).is_ok_and(|path| within.covers(&path));
        self.sightings
            .forget(|name| !names.contains(name) && was_searched(name));
        for Checkpoint {
            path,
            parts,
            turn,
            proof,
            record,
            ..
        } in &mut found
        {
            (*turn, *parts) = self.sightings.found_home(path, std::mem::take(parts));
            *record = self.catalog.get(path).cloned();
            if *proof == Proof::None {
                *proof = self.whole.get(path).copied().unwrap_or(Proof::None);
            }
        }
        let all = Series::group(found);
        self.warn_of_partial(&all);
        all
    }

    /// Says why checkpoints pile up, or stay away from the bucket.
    fn warn_of_partial(&mut self, all: &[Series]) {
        let warning = |checkpoint: &Checkpoint| {
            format!(
                "{}: {} has parts from fewer nodes than the checkpoint before it, so it does not count as whole: it \
                 is not pruned, and only a flush uploads it. If it is whole, remove the older ones from {}",
                self.plan.name(),
                checkpoint.path,
                self.plan.root.display()
            )
        };
        let warnings: Vec<_> = all
            .iter()
            .flat_map(Series::left_partial)
            .map(warning)
            .collect();
        if let Some(&key) = self.current.values().next() {
            self.warn_once(key, &warnings);
        }
    }

    /// Returns where the series are that an upload of `scope` must know. A log of no checkpoint needs none.
    pub(crate) fn series_to_upload(&self, scope: &Scope) -> Paths {
        let Some(paths) = &scope.paths else {
            return Paths::All;
        };
        self.around_checkpoints(
            paths
                .iter()
                .filter(|path| !is_log(path) || self.checkpoint_around(path).is_some()),
        )
    }

    /// Holds back from the bucket each checkpoint that lacks a node's part, although it has a marker.
    /// One that is not among `all` has reached the driver since, and waits for the next pass.
    pub(crate) fn withhold_partial(all: Vec<Series>, scope: &mut Scope) {
        let members = all.into_iter().flat_map(|series| series.members);
        let complete: Subtrees = members
            .filter(|(_, wholeness)| *wholeness != Wholeness::LacksPart)
            .map(|(it, _)| it.path)
            .collect();
        scope.groups.retain(|folder| complete.covers(folder));
        scope.holds = std::mem::take(&mut scope.holds).finishing_only(complete);
    }

    /// Returns the folders in which `paths` have, or are, checkpoints. Those hold their series.
    fn around_checkpoints<'a>(&self, paths: impl Iterator<Item = &'a RelativePath>) -> Paths {
        let folder = |path: &RelativePath| match self.checkpoint_around(path) {
            Some(checkpoint) => checkpoint.parent(),
            None => Some(path.clone()),
        };
        paths
            .map(folder)
            .collect::<Option<Paths>>()
            .unwrap_or(Paths::All)
    }

    /// Where nodes are kept apart, each may hold a shard of the same checkpoint.
    pub(super) fn with_other_nodes(&self, paths: Paths) -> Paths {
        if self.plan.depth_of_nodes() > 0 && !paths.is_empty() {
            Paths::All
        } else {
            paths
        }
    }

    /// Has the policy told of the finished folders within `paths`.
    pub(crate) fn unsettle(&mut self, paths: Paths) {
        if self.wants_changes && !self.plan.job.may_prune.is_empty() && !paths.is_empty() {
            self.unsettled.add(paths);
            self.effects.push(Effect::Prune);
        }
    }

    pub(crate) fn take_unsettled(&mut self) -> Paths {
        std::mem::take(&mut self.unsettled)
    }

    pub(crate) fn order_prunes(&mut self, prunes: Prunes) {
        for (places, paths) in prunes {
            let waiting = self.prunes.entry(places).or_default();
            waiting.extend(
                paths
                    .into_iter()
                    .take(Paths::MOST.saturating_sub(waiting.len())),
            );
            self.effects.push(Effect::Prune);
        }
    }

    pub(crate) fn take_prunes(&mut self) -> Prunes {
        std::mem::take(&mut self.prunes)
    }

    /// Takes from `paths` those that a lane has not copied all of, going by what is `outstanding` on it just now.
    pub(crate) fn drop_uncopied(
        &mut self,
        key: LaneKey,
        outstanding: Vec<Change>,
        paths: &mut BTreeSet<RelativePath>,
    ) {
        let uncopied: BTreeSet<_> = outstanding.into_iter().map(|change| change.path).collect();
        let has_some = |path: RelativePath| {
            uncopied
                .range(&path..)
                .next()
                .is_some_and(|first| path.contains(first))
        };
        paths.retain(|path| !self.on_lane(key, path).is_some_and(has_some));
        // No watcher sees a copy go from the destination.
        self.recheck(key, Paths::Only(uncopied));
    }

    /// Returns `settled` as a policy hears of it: by parent and run, and then by step.
    pub(crate) fn families(settled: Vec<Series>) -> Vec<Vec<SettledFolder>> {
        let mut families = BTreeMap::<_, Vec<_>>::new();
        for Series { members, run } in settled {
            let is_pointer =
                |it: &Checkpoint| it.record.as_ref().is_some_and(|it| it.save.is_pointer);
            for (checkpoint, wholeness) in members.into_iter().filter(|(it, _)| !is_pointer(it)) {
                let Some(path) = for_policy(&checkpoint.path) else {
                    continue;
                };
                families
                    .entry((checkpoint.path.parent(), run))
                    .or_default()
                    .push(SettledFolder {
                        path,
                        modified: policy_time(checkpoint.modified),
                        finished: wholeness >= Wholeness::Unproven,
                        is_file: checkpoint.is_file,
                        unproven: wholeness == Wholeness::Unproven,
                    });
            }
        }
        families.into_values().collect()
    }

    /// Returns where the series are that a prune must spare the last good checkpoint of. A policy may take
    /// even that one from where it was written, since it is then safe at every other place.
    pub(crate) fn series_at_stake(
        &self,
        places: &BTreeSet<Place>,
        paths: &BTreeSet<RelativePath>,
    ) -> Paths {
        if places.iter().all(|place| *place == self.origin()) {
            return Paths::default();
        }
        self.with_other_nodes(self.around_checkpoints(paths.iter()))
    }

    /// Takes from `paths` whatever holds, or is part of, the last good checkpoint of a `settled` series.
    pub(crate) fn spare_last_good(&self, settled: &[Series], paths: &mut BTreeSet<RelativePath>) {
        let living = || {
            self.listed_lanes()
                .filter_map(|(_, lane)| lane.id.node.as_ref())
        };
        let is_living =
            |path: &RelativePath| living().any(|node| self.plan.on_node(node, path).is_some());
        for spared in series::spared(settled, self.plan.depth_of_nodes(), is_living) {
            paths.retain(|path| !path.contains(spared) && !spared.contains(path));
        }
    }

    /// Returns the deletions in the order that data flows, since a source is checked against its destination.
    pub(crate) fn prune_steps(
        &self,
        places: &BTreeSet<Place>,
        paths: &BTreeSet<RelativePath>,
    ) -> Vec<PruneStep> {
        let mut steps = Vec::new();
        for &hop in &self.plan.job.hops {
            // Between two hops, the one that wrote the driver prunes it: only that knows what others put there.
            let is_ours = |(side, place): &(Side, Place)| {
                places.contains(place)
                    && (hop == self.plan.first_hop() || *side == Side::Destination)
            };
            for (side, _) in ends(hop).into_iter().filter(is_ours) {
                for (lane, _) in self.listed_lanes().filter(|(_, lane)| lane.id.hop == hop) {
                    let paths: Vec<_> = paths
                        .iter()
                        .filter_map(|path| self.on_lane(lane, path))
                        .collect();
                    steps.extend((!paths.is_empty()).then_some(PruneStep { lane, side, paths }));
                }
            }
        }
        steps
    }

    pub(crate) fn pruned(
        &mut self,
        places: &BTreeSet<Place>,
        paths: &BTreeSet<RelativePath>,
        summary: Summary,
    ) {
        let is_pruned_in_root = places.contains(&self.plan.hub_place());
        if is_pruned_in_root {
            self.whole.retain(|folder, _| !paths.contains(folder));
        }
        if is_pruned_in_root && summary.warnings.is_empty() {
            paths.iter().for_each(|path| self.catalog.remove(path));
        }
        if places.contains(&self.origin()) {
            paths
                .iter()
                .for_each(|path| self.sightings.left_sources(path));
        }
        self.effects
            .extend(summary.warnings.into_iter().map(Effect::Warn));
        if summary.deleted > 0 {
            self.effects.push(Effect::Report(Event::Pruned {
                job: self.plan.name().to_owned(),
                places: places.iter().copied().collect(),
                paths: paths.iter().map(ToString::to_string).collect(),
            }));
        }
        self.effects.push(Effect::Save);
    }

    /// Where the job's files are written.
    fn origin(&self) -> Place {
        ends(self.plan.first_hop())[0].1
    }
}

fn ends(hop: Hop) -> [(Side, Place); 2] {
    let (source, destination) = match hop {
        Hop::NodeToDriver => (Place::Node, Place::Driver),
        Hop::DriverToNode => (Place::Driver, Place::Node),
        Hop::NodeToBucket => (Place::Node, Place::Bucket),
        Hop::BucketToNode => (Place::Bucket, Place::Node),
        Hop::DriverToBucket => (Place::Driver, Place::Bucket),
        Hop::BucketToDriver => (Place::Bucket, Place::Driver),
    };
    [(Side::Source, source), (Side::Destination, destination)]
}
