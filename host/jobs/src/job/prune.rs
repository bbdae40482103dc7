//! Tells a policy which folders are safely stored, and deletes those that it no longer wants.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use nodeferry_base::{Error, Result};
use nodeferry_runtime::policy::{self, Place};
use nodeferry_sync::Cancel;
use nodeferry_sync::{RelativePath, Summary};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::Job;
use super::hub::Hub;
use super::lane::Lane;
use crate::paths::Paths;
use crate::state::JobState;
use crate::state::queue::backoff;
use crate::state::series::Series;

/// Between two rounds, each of which asks every node.
const REST: Duration = Duration::from_millis(250);

impl Job {
    pub(super) async fn keep_pruning(self: Arc<Self>) {
        let mut failures = 0u32;
        loop {
            self.prune_wanted.notified().await;
            failures = match self.settle_and_prune().await {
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
    pub(super) async fn settle_and_prune(&self) -> Result<()> {
        let _turn = self.pruning.lock().await;
        let unsettled = self.update(|state, _| state.take_unsettled());
        let settled = self.settled_series(&unsettled).await;
        for siblings in JobState::families(
            settled.inspect_err(|_| self.update(|state, _| state.unsettle(unsettled)))?,
        ) {
            self.ask(policy::Event::Settled(siblings)).await;
        }
        let prunes = self.update(|state, _| state.take_prunes());
        for (places, paths) in &prunes {
            let pruned = self.prune(places, paths.clone()).await;
            pruned.inspect_err(|_| self.update(|state, _| state.order_prunes(prunes.clone())))?;
        }
        Ok(())
    }

    /// Returns the driver's checkpoints that are the same on every hop.
    async fn settled_series(&self, within: &Paths) -> Result<Vec<Series>> {
        let mut all = self.series(within).await?;
        let paths = all
            .iter()
            .flat_map(|series| &series.members)
            .map(|(it, _)| it.path.clone())
            .collect();
        let verified = self.verified(paths).await?;
        all.iter_mut()
            .for_each(|series| series.members.retain(|(it, _)| verified.contains(&it.path)));
        Ok(all)
    }

    /// Returns those of `paths` that every hop says, just now, it has copied all of.
    async fn verified(&self, mut paths: BTreeSet<RelativePath>) -> Result<BTreeSet<RelativePath>> {
        let lanes = self.listed_lanes();
        let ask = async |lane: &Arc<Lane>| {
            let own: Paths = self.read(|state, _| {
                paths
                    .iter()
                    .filter_map(|path| state.on_lane(lane.key, path))
                    .collect()
            });
            let outstanding = if own.is_empty() {
                None
            } else {
                lane.link.outstanding(self.work_on(lane, own)).await?
            };
            Ok::<_, Error>(outstanding.unwrap_or_default())
        };
        let answers = try_join_all(lanes.iter().map(ask)).await?;
        for (lane, outstanding) in lanes.iter().zip(answers) {
            self.update(|state, _| state.drop_uncopied(lane.key, outstanding, &mut paths));
        }
        Ok(paths)
    }

    async fn prune(&self, places: &BTreeSet<Place>, wanted: BTreeSet<RelativePath>) -> Result<()> {
        let mut paths = self.verified(wanted).await?;
        let settled = self
            .settled_series(&self.read(|state, _| state.series_at_stake(places, &paths)))
            .await?;
        self.read(|state, _| state.spare_last_good(&settled, &mut paths));
        let pointers = self.read(|state, _| {
            state
                .catalog()
                .pointers()
                .map(|it| it.path.clone())
                .collect()
        });
        let pointers = self.verified(pointers).await?;
        self.read(|state, _| state.spare_needed(&pointers, &mut paths));
        let root = self.root.clone();
        let paths = spawn_blocking(move || without_linked(&root, paths)).await??;
        if paths.is_empty() {
            return Ok(());
        }
        // What tells one run from another must outlast this process, now that older ones will not.
        self.save().await;
        // First, or an upload could see the driver's copy gone and delete the bucket's after it.
        if let Some(upload) = self.upload().filter(|_| places.contains(&Place::Driver)) {
            let work = self.work_on(&upload, Paths::Only(paths.clone()));
            upload
                .link
                .release(work, paths.iter().cloned().collect())
                .await?;
        }
        let mut pruned = Summary::default();
        for step in self.read(|state, _| state.prune_steps(places, &paths)) {
            let Some(lane) = self.lane(step.lane) else {
                continue;
            };
            let work = self.work_on(&lane, step.paths.iter().cloned().collect());
            pruned.absorb(
                lane.link
                    .prune(work, step.side, step.paths)
                    .await?
                    .unwrap_or_default(),
            );
        }
        self.update(|state, _| state.pruned(places, &paths, pruned));
        Ok(())
    }
}

/// Leaves out the paths that a link in the same folder leads to or into, as `best` does.
fn without_linked(root: &Hub, mut paths: BTreeSet<RelativePath>) -> Result<BTreeSet<RelativePath>> {
    let cancel = Cancel::new();
    let root = root.location(&cancel)?;
    let parents: BTreeSet<_> = paths.iter().map(RelativePath::parent).collect();
    for parent in parents {
        let folder = parent
            .as_ref()
            .map_or_else(|| root.clone(), |parent| root.join(parent.as_path()));
        for target in folder.link_targets(&cancel)? {
            let is_named =
                |path: &RelativePath| target.iter().any(|name| name.as_bytes() == path.name());
            paths.retain(|path| path.parent() != parent || !is_named(path));
        }
    }
    Ok(paths)
}
