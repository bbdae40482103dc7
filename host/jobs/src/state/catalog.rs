//! The checkpoints that have been committed on the driver, and what follows from them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use nodeferry_cluster::checkpoints::{Committed, State, series_name, step};
use nodeferry_sync::{Charge, RelativePath, Subtrees};

use super::{JobState, Now};
use crate::status::NewestCheckpoint;

/// `status` shows no more series than this, the latest first.
const MOST_SHOWN: usize = 50;

#[derive(Default)]
pub(crate) struct Catalog {
    /// By their paths in the root.
    committed: BTreeMap<RelativePath, Arc<Committed>>,
    _charges: Vec<Charge>,
}

impl Catalog {
    pub(crate) fn get(&self, path: &RelativePath) -> Option<&Arc<Committed>> {
        self.committed.get(path)
    }

    pub(super) fn remove(&mut self, path: &RelativePath) {
        self.committed.remove(path);
    }

    /// Returns the folders that come before `path` in its series, going by names: the latest first.
    pub(super) fn before(&self, path: &RelativePath) -> Vec<&Arc<Committed>> {
        let mut earlier: Vec<_> = earlier_steps(&self.committed, path)
            .map(|(_, it)| it)
            .collect();
        earlier.sort_by_cached_key(|it| std::cmp::Reverse(step(it.path.name())));
        earlier
    }

    fn newest_whole(&self) -> impl Iterator<Item = &Arc<Committed>> {
        let mut newest = BTreeMap::<_, &Arc<Committed>>::new();
        for it in self
            .committed
            .values()
            .filter(|it| it.save.state == State::Whole && !it.save.is_pointer)
        {
            let known = newest.entry(it.series()).or_insert(it);
            if it.age() > known.age() {
                *known = it;
            }
        }
        newest.into_values()
    }

    pub(crate) fn pointers(&self) -> impl Iterator<Item = &Arc<Committed>> {
        self.committed.values().filter(|it| it.save.is_pointer)
    }
}

/// Returns those of `all` that are beside `path`, and whose names differ from its only by a lower step.
pub(super) fn earlier_steps<'a, T>(
    all: &'a BTreeMap<RelativePath, T>,
    path: &RelativePath,
) -> impl Iterator<Item = (&'a RelativePath, &'a T)> + use<'a, T> {
    let digit = path.name().iter().position(u8::is_ascii_digit).unwrap_or(0);
    let stem = path.as_bytes()[..path.as_bytes().len() - path.name().len() + digit].to_vec();
    let first = RelativePath::new([&stem[..], b"0"].concat()).unwrap_or_else(|_| path.clone());
    let own = (path.parent(), series_name(path));
    let own_step = step(path.name());
    let near = all
        .range(first..)
        .take_while(move |(other, _)| other.as_bytes().starts_with(&stem));
    near.filter(move |(other, _)| {
        (other.parent(), series_name(other)) == own && step(other.name()) < own_step
    })
}

impl JobState {
    pub(crate) fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// The driver's records have been read afresh.
    pub(crate) fn catalog_read(&mut self, found: Vec<Committed>, charges: Vec<Charge>) {
        self.catalog = Catalog {
            committed: BTreeMap::new(),
            _charges: charges,
        };
        found.into_iter().for_each(|it| self.enter_in_catalog(it));
    }

    pub(super) fn enter_in_catalog(&mut self, committed: Committed) {
        committed
            .path
            .ancestors()
            .for_each(|folder| self.catalog.remove(&folder));
        self.recognize_again(&committed);
        self.catalog
            .committed
            .insert(committed.path.clone(), Arc::new(committed));
    }

    /// Has the recognizer know each committed folder, whatever showed it to be a checkpoint.
    pub(super) fn recognize_committed(&mut self) {
        for committed in Vec::from_iter(self.catalog.committed.values().cloned()) {
            self.recognize_again(&committed);
        }
    }

    fn recognize_again(&mut self, Committed { path, save, .. }: &Committed) {
        let Some((_, recognizer)) = self.recognizer.as_mut().filter(|_| !save.is_single()) else {
            return;
        };
        let mut files = save.files.iter().filter_map(|file| file.within(path));
        let is_signed = files.any(|file| recognizer.signed_by(&file).as_ref() == Some(path));
        for folder in self.plan.on_nodes(path).iter().chain([path]) {
            recognizer.learn_container(folder);
            if is_signed {
                recognizer.learn_series(folder);
            } else {
                recognizer.learn(folder);
            }
        }
    }

    /// Returns the checkpoints that stay although their source has deleted them: the newest whole one of
    /// each series that has steps, what a pointer names, and those that are pinned.
    pub(crate) fn undeletable(&self) -> Subtrees {
        let newest = self
            .catalog
            .newest_whole()
            .filter(|it| !it.save.step.is_empty())
            .map(|it| it.path.clone());
        let named = self.catalog.pointers().flat_map(|it| it.refers_to());
        let pinned = self
            .catalog
            .committed
            .keys()
            .filter(|path| self.controls.pins.covers(path, true))
            .cloned();
        newest.chain(named).chain(pinned).collect()
    }

    /// Returns the unfinished checkpoints whose series has a later one that is whole. No deletion waits for those.
    pub(crate) fn overtaken(&self) -> Vec<RelativePath> {
        let earlier = self
            .catalog
            .newest_whole()
            .flat_map(|newest| earlier_steps(&self.pending, &newest.path));
        earlier
            .filter(|(_, it)| it.delay.is_some())
            .map(|(path, _)| path.clone())
            .collect()
    }

    /// Returns a warning if the job may prune, and its policy has recognized nothing in all that has come.
    pub(crate) fn nothing_to_prune(&self) -> Option<String> {
        let has_any = !(self.catalog.committed.is_empty()
            && self.pending.is_empty()
            && self.sightings.is_empty());
        let is_in_vain =
            self.gathers() && self.source_found && !self.plan.job.may_prune.is_empty() && !has_any;
        is_in_vain.then(|| format!("{}: nothing is pruned, since the policy has found no checkpoint. If there are some, give it their names", self.plan.name()))
    }

    /// Takes from `paths` what is pinned, and what a checkpoint that stays refers to. A pointer that is not
    /// among the `settled` may still name an earlier one in the bucket.
    pub(crate) fn spare_needed(
        &self,
        settled: &BTreeSet<RelativePath>,
        paths: &mut BTreeSet<RelativePath>,
    ) {
        let doomed: Subtrees = paths.iter().cloned().collect();
        let mut needed = Vec::new();
        for it in self.catalog.committed.values() {
            if self.controls.pins.covers(&it.path, true) {
                needed.push(it.path.clone());
            } else if doomed.covers(&it.path) {
                continue;
            }
            if it.save.is_pointer && !settled.contains(&it.path) {
                needed.extend(it.has_referred_to());
            }
            needed.extend(it.refers_to());
        }
        let needed: Subtrees = needed.into_iter().collect();
        paths.retain(|path| {
            !(needed.covers(path)
                || needed.leads_to_member(path)
                || self.controls.pins.covers(path, true))
        });
    }

    pub(super) fn newest_checkpoints(&self, now: Now) -> Vec<NewestCheckpoint> {
        let mut newest: Vec<_> = self.catalog.newest_whole().collect();
        newest.sort_by_key(|it| std::cmp::Reverse(it.save.committed));
        let describe = |it: &Arc<Committed>| {
            let listed = it.listed();
            let age = now
                .wall
                .0
                .duration_since(it.save.committed_at())
                .unwrap_or_default();
            NewestCheckpoint {
                series: listed.series,
                path: listed.path,
                step: listed.step,
                age_seconds: age.as_millis() as f64 / 1e3,
            }
        };
        newest.into_iter().take(MOST_SHOWN).map(describe).collect()
    }
}
