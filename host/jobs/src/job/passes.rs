//! Runs a lane's passes, on the terms that the state gives.

use std::sync::Arc;

use nodeferry_base::Result;
use nodeferry_cluster::work::{Work, copied_before};
use nodeferry_runtime::policy::Hop;
use nodeferry_sync::{Cancel, NodeIdentity, Summary};

use super::Job;
use super::lane::Lane;
use super::link::Far;
use crate::paths::Paths;
use crate::state::passes::{Occasion, PassResult};
use crate::state::queue::PassRequest;
use crate::state::series::Series;
use crate::state::{JobState, Priority};

impl Job {
    /// Serves one of a lane's queues until the lane stops.
    pub(super) async fn serve(self: Arc<Self>, lane: Arc<Lane>, priority: Priority) {
        while let Some((request, cancel, _turn)) =
            lane.stop.run_until_cancelled(lane.next(priority)).await
        {
            let result = self.pass(&lane, &request, Occasion::Policy, &cancel).await;
            self.update(|state, now| match &result.error {
                Some(_) if cancel.is_cancelled() => state
                    .lane_mut(lane.key)
                    .queue(priority)
                    .interrupted(request),
                _ => state.served(lane.key, priority, request, &result, now),
            });
        }
    }

    pub(super) async fn pass(
        &self,
        lane: &Lane,
        request: &PassRequest,
        occasion: Occasion,
        cancel: &Cancel,
    ) -> PassResult {
        let began = self.update(JobState::moment);
        let mut request = request.clone();
        let result = match self
            .copy_and_delete(lane, &mut request, occasion, cancel)
            .await
        {
            Ok(summary) => PassResult {
                source_missing: summary.is_none(),
                summary: summary.unwrap_or_default(),
                error: None,
            },
            Err(error) => PassResult {
                source_missing: false,
                summary: copied_before(&error),
                error: Some(error),
            },
        };
        if result.error.is_none() || !cancel.is_cancelled() {
            self.update(|state, now| {
                // A flush hands its warnings to whoever asked for it.
                if occasion != Occasion::Flush {
                    state.warn_once(lane.key, &result.summary.warnings);
                }
                state.pass_ended(lane.key, &request, began, &result, now);
            });
        }
        result
    }

    /// None if the source does not exist.
    async fn copy_and_delete(
        &self,
        lane: &Lane,
        request: &mut PassRequest,
        occasion: Occasion,
        cancel: &Cancel,
    ) -> Result<Option<Summary>> {
        if !request.quiet.is_empty() {
            self.look_at(lane, Paths::Only(request.quiet.clone()))
                .await?;
            self.read(|state, _| state.confirm_quiet(lane.key, request));
        }
        let work = |occasion| Work {
            cancel: cancel.clone(),
            ..self.work(lane, request, occasion)
        };
        let mut copying = work(occasion);
        let gathers_parts = self.plan.gathers_parts();
        if gathers_parts && lane.id.hop == Hop::DriverToBucket {
            let within = self.read(|state, _| state.series_to_upload(&copying.scope));
            JobState::withhold_partial(self.series(&within).await?, &mut copying.scope);
        }
        let Some(mut summary) = lane.link.run(copying).await? else {
            return Ok(None);
        };
        // This node's old shard is a part of the last whole checkpoint, until the others have sent theirs.
        if summary.has_deletions
            && !(gathers_parts
                && self
                    .series(&Paths::All)
                    .await?
                    .iter()
                    .any(Series::awaits_part))
        {
            summary.absorb(
                lane.link
                    .delete(work(Occasion::Policy))
                    .await?
                    .unwrap_or_default(),
            );
        }
        Ok(Some(summary))
    }

    fn work(&self, lane: &Lane, request: &PassRequest, occasion: Occasion) -> Work {
        let (mut options, scope) =
            self.read(|state, now| state.terms(lane.key, request, occasion, now));
        options.peers = self.peers(lane);
        Work {
            options,
            scope,
            ..Work::default()
        }
    }

    /// Returns the work of looking at, or pruning, some paths.
    pub(super) fn work_on(&self, lane: &Lane, paths: Paths) -> Work {
        self.work(
            lane,
            &PassRequest {
                paths,
                ..PassRequest::default()
            },
            Occasion::Policy,
        )
    }

    /// Returns the living nodes, where several feed one folder.
    fn peers(&self, lane: &Lane) -> Option<Vec<NodeIdentity>> {
        match lane.id.hop {
            Hop::DriverToNode => return None,
            // With a bucket, this limits deleting to what the job itself put there.
            Hop::DriverToBucket | Hop::BucketToDriver => return Some(Vec::new()),
            Hop::NodeToDriver => {}
        }
        let listed = self.listed_lanes();
        let others = listed
            .iter()
            .map(Arc::as_ref)
            .filter(|peer| peer.id != lane.id && peer.link.driver == lane.link.driver);
        let identity = |peer: &Lane| match &peer.link.far {
            Far::Node { member, .. } => member.link().ok().map(|link| link.identity()),
            Far::Bucket(_) => None,
        };
        Some(others.chain([lane]).filter_map(identity).collect())
    }
}
