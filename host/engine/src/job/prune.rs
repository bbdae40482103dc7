//! Tells a policy which folders are safely stored, and deletes those that it no longer wants.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use nodeferry_runtime::policy::{self, Hop, Place, SettledFolder};
use nodeferry_sync::{RelativePath, Side, Summary};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::event::Event;
use super::lane::Lane;
use super::orders::Prunes;
use super::paths::{Paths, for_policy};
use super::pilot::instant;
use super::queue::backoff;
use super::running::Job;
use super::series::{self, Series, Wholeness};
use crate::Result;

/// Between two rounds, each of which asks every node.
const REST: Duration = Duration::from_millis(250);

impl Job {
    pub(super) fn tidy_everywhere(&self) {
        self.unsettle(Paths::All);
    }

    /// Has the policy told of these finished folders, and of their siblings.
    pub(super) fn tidy_around(&self, folders: impl Iterator<Item = RelativePath>) {
        let parents: Option<Paths> = folders.map(|folder| folder.parent()).collect();
        self.unsettle(self.with_other_nodes(parents.unwrap_or(Paths::All)));
    }

    fn unsettle(&self, paths: Paths) {
        let mut state = self.state.lock();
        if state.wants_changes && !self.plan.job.may_prune.is_empty() && !paths.is_empty() {
            state.unsettled.add(paths);
            self.tidy_wanted.notify_one();
        }
    }

    pub(super) fn prune_soon(&self, prunes: Prunes) {
        for (places, paths) in prunes {
            let mut state = self.state.lock();
            let waiting = state.prunes.entry(places).or_default();
            waiting.extend(paths.into_iter().take(Paths::MOST.saturating_sub(waiting.len())));
            self.tidy_wanted.notify_one();
        }
    }

    pub(super) async fn keep_tidy(self: Arc<Self>) {
        let mut failures = 0u32;
        loop {
            self.tidy_wanted.notified().await;
            failures = match self.tidy().await {
                Ok(()) => 0,
                Err(error) => {
                    if failures == 3 {
                        tracing::warn!("{}: cannot prune: {error}. Still trying", self.plan.name());
                    }
                    failures.saturating_add(1)
                }
            };
            sleep(REST.max(backoff(failures))).await;
        }
    }

    /// Work that fails is put back.
    pub(super) async fn tidy(&self) -> Result<()> {
        let _turn = self.tidying.lock().await;
        let unsettled = std::mem::take(&mut self.state.lock().unsettled);
        if !unsettled.is_empty() {
            for siblings in
                self.settled(&unsettled).await.inspect_err(|_| self.unsettle(unsettled.clone()))?
            {
                self.ask(policy::Event::Settled(siblings)).await;
            }
        }
        let prunes = std::mem::take(&mut self.state.lock().prunes);
        for (places, paths) in &prunes {
            self.prune(places, paths).await.inspect_err(|_| self.prune_soon(prunes.clone()))?;
        }
        Ok(())
    }

    /// The driver's checkpoints that are the same on every hop, by parent and run, and then by step.
    async fn settled(&self, within: &Paths) -> Result<Vec<Vec<SettledFolder>>> {
        let mut families = BTreeMap::<_, Vec<_>>::new();
        for Series { members, run } in self.settled_series(within).await? {
            for (checkpoint, wholeness) in members {
                let Some(path) = for_policy(&checkpoint.path) else { continue };
                families.entry((checkpoint.path.parent(), run)).or_default().push(SettledFolder {
                    path,
                    modified: instant(checkpoint.modified),
                    finished: wholeness >= Wholeness::Unproven,
                    unproven: wholeness == Wholeness::Unproven,
                });
            }
        }
        Ok(families.into_values().collect())
    }

    async fn settled_series(&self, within: &Paths) -> Result<Vec<Series>> {
        let mut all = self.series(within).await?;
        self.warn_of_partial(&all);
        let paths = all.iter().flat_map(|series| &series.members).map(|(it, _)| it.path.clone()).collect();
        let verified = self.verified(&paths).await?;
        all.iter_mut().for_each(|series| series.members.retain(|(it, _)| verified.contains(&it.path)));
        Ok(all)
    }

    /// Leaves out whatever holds, or is part of, the last good checkpoint of a series. A policy may
    /// take even that one from where it was written, since it is then safe at every other place.
    async fn spare_last_good(
        &self,
        places: &BTreeSet<Place>,
        paths: &mut BTreeSet<RelativePath>,
    ) -> Result<()> {
        if places.iter().all(|place| Some(*place) == self.origin()) {
            return Ok(());
        }
        let all = self.settled_series(&self.with_other_nodes(self.around_checkpoints(paths.iter()))).await?;
        let living: Vec<_> = self.present_lanes().iter().filter_map(|lane| lane.id.node.clone()).collect();
        let is_living =
            |path: &RelativePath| living.iter().any(|node| self.plan.on_node(node, path).is_some());
        for spared in series::spared(&all, self.plan.depth_of_nodes(), is_living) {
            paths.retain(|path| !path.contains(spared) && !spared.contains(path));
        }
        Ok(())
    }

    /// Where nodes are kept apart, each may hold a shard of the same checkpoint.
    fn with_other_nodes(&self, paths: Paths) -> Paths {
        if self.plan.depth_of_nodes() > 0 && !paths.is_empty() { Paths::All } else { paths }
    }

    /// Those of `paths` that every hop says, just now, it has copied all of.
    async fn verified(&self, paths: &BTreeSet<RelativePath>) -> Result<BTreeSet<RelativePath>> {
        let lanes = self.present_lanes();
        let lacking = try_join_all(lanes.iter().map(|lane| self.lacking(lane, paths))).await?;
        Ok(paths - &lacking.into_iter().flatten().collect())
    }

    /// Those of `paths` that one lane has not copied all of.
    async fn lacking(&self, lane: &Lane, paths: &BTreeSet<RelativePath>) -> Result<Vec<RelativePath>> {
        let own = self.own_names(lane, paths);
        if own.is_empty() {
            return Ok(Vec::new());
        }
        let uncopied = lane.link.uncopied(self.work_on(lane, own.into_iter().collect())).await?;
        let uncopied: BTreeSet<_> = uncopied.into_iter().flatten().collect();
        let has_some =
            |path: RelativePath| uncopied.range(&path..).next().is_some_and(|first| path.contains(first));
        Ok(paths.iter().filter(|path| self.own_name(lane, path).is_some_and(has_some)).cloned().collect())
    }

    async fn prune(&self, places: &BTreeSet<Place>, wanted: &BTreeSet<RelativePath>) -> Result<()> {
        let mut paths = self.verified(wanted).await?;
        self.spare_last_good(places, &mut paths).await?;
        let root = self.plan.root.clone();
        let paths = spawn_blocking(move || without_linked(&root, paths)).await?;
        if paths.is_empty() {
            return Ok(());
        }
        // What tells one run from another must outlast this process, now that older ones will not.
        self.save().await;
        // First, or an upload could see the driver's copy gone and delete the bucket's after it.
        if let Some(upload) = self.upload().filter(|_| places.contains(&Place::Driver)) {
            let work = self.work_on(&upload, Paths::Only(paths.clone()));
            upload.link.keep_copies(work, paths.iter().cloned().collect()).await?;
        }
        // In the order that data flows, since a source is checked against its destination as it goes.
        let (lanes, mut pruned) = (self.present_lanes(), Summary::default());
        for (index, hop) in self.plan.job.hops.iter().enumerate() {
            // Between two hops, the one that wrote the driver prunes it: only that knows what others put there.
            let is_ours = |(side, place): &(Side, Place)| {
                places.contains(place) && (index == 0 || *side == Side::Destination)
            };
            for (side, _) in ends(*hop).into_iter().filter(is_ours) {
                for lane in lanes.iter().filter(|lane| lane.id.hop == *hop) {
                    let on_lane = self.own_names(lane, &paths);
                    if !on_lane.is_empty() {
                        let work = self.work_on(lane, on_lane.iter().cloned().collect());
                        pruned.absorb(lane.link.prune(work, side, on_lane).await?.unwrap_or_default());
                    }
                }
            }
        }
        self.note_pruned(places, &paths);
        pruned.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        if pruned.deleted > 0 {
            let (job, places) = (self.plan.name().to_owned(), places.iter().copied().collect());
            self.report(Event::Pruned {
                job,
                places,
                paths: paths.iter().map(ToString::to_string).collect(),
            });
        }
        Ok(())
    }

    fn note_pruned(&self, places: &BTreeSet<Place>, paths: &BTreeSet<RelativePath>) {
        let mut state = self.state.lock();
        if places.contains(&Place::Driver) {
            state.whole.retain(|folder, _| !paths.contains(folder));
        }
        if self.origin().is_some_and(|origin| places.contains(&origin)) {
            paths.iter().for_each(|path| state.sightings.left_sources(path));
        }
        self.save_soon();
    }

    /// Where the job's files are written.
    fn origin(&self) -> Option<Place> {
        self.plan.job.hops.first().map(|&hop| ends(hop)[0].1)
    }

    fn present_lanes(&self) -> Vec<Arc<Lane>> {
        self.lanes().into_iter().filter(|lane| lane.state.lock().is_listed()).collect()
    }

    /// A lane's name for a path of the root, if the path concerns it.
    fn own_name(&self, lane: &Lane, path: &RelativePath) -> Option<RelativePath> {
        match &lane.id.node {
            Some(node) => self.plan.on_node(node, path),
            None => Some(path.clone()),
        }
    }

    fn own_names(&self, lane: &Lane, paths: &BTreeSet<RelativePath>) -> Vec<RelativePath> {
        paths.iter().filter_map(|path| self.own_name(lane, path)).collect()
    }
}

/// Leaves out the paths that a link in the same folder leads to or into, as `best` does.
fn without_linked(root: &Path, mut paths: BTreeSet<RelativePath>) -> BTreeSet<RelativePath> {
    let parents: BTreeSet<_> = paths.iter().map(RelativePath::parent).collect();
    for parent in parents {
        let folder = parent.as_ref().map_or_else(|| root.to_owned(), |parent| root.join(parent.as_path()));
        for target in
            folder.read_dir().into_iter().flatten().flatten().flat_map(|entry| entry.path().read_link())
        {
            let is_named = |path: &RelativePath| target.iter().any(|name| name.as_bytes() == path.name());
            paths.retain(|path| path.parent() != parent || !is_named(path));
        }
    }
    paths
}

fn ends(hop: Hop) -> [(Side, Place); 2] {
    let (source, destination) = match hop {
        Hop::NodeToDriver => (Place::Node, Place::Driver),
        Hop::DriverToNode => (Place::Driver, Place::Node),
        Hop::DriverToBucket => (Place::Driver, Place::Bucket),
        Hop::BucketToDriver => (Place::Bucket, Place::Driver),
    };
    [(Side::Source, source), (Side::Destination, destination)]
}
