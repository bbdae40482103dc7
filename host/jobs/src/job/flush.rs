//! Runs a flush: a pass over everything on every hop, whatever the policy does.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use nodeferry_base::ErrorKind;
use nodeferry_base::jittered;
use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::Event;
use nodeferry_sync::{Cancel, Summary};
use tokio::time::{sleep, timeout};

use super::Job;
use super::gather::LONGEST_QUIET;
use super::lane::Lane;
use crate::flush::{Flush, Flushed};
use crate::paths::Paths;
use crate::state::Priority;
use crate::state::passes::{Occasion, PassResult};
use crate::state::queue::{PassRequest, backoff};

/// How long a flush waits for the policy's last word.
pub(super) const POLICY_PATIENCE: Duration = Duration::from_secs(5);
/// How long it waits for what only refines it: telling a new policy what is outstanding, and pruning.
const PATIENCE: Duration = Duration::from_secs(10);
const ATTEMPTS: u32 = 3;
/// A node that is about to go is pulled until it has nothing new, but a writer may never stop.
const LAST_ROUNDS: u32 = 3;

/// Flushes jobs side by side.
pub(crate) async fn flush_jobs(jobs: &[Arc<Job>], flush: &Flush) -> Vec<Flushed> {
    let flushed = if flush.leaving {
        drain_before_termination(jobs, flush).await
    } else {
        let flush_and_prune = async |job: &Arc<Job>| {
            let mut flushed = job.flush_once(flush).await;
            job.audit(flush, &mut flushed).await;
            _ = timeout(PATIENCE, job.settle_and_prune()).await;
            let warning = job.read(|state, _| state.nothing_to_prune());
            flushed
                .first_mut()
                .into_iter()
                .for_each(|hop| hop.warnings.extend(warning.clone()));
            flushed
        };
        join_all(jobs.iter().map(flush_and_prune)).await.concat()
    };
    join_all(jobs.iter().map(|job| job.save())).await;
    flushed
}

/// Each round covers every job, since one goes stale while another is slow. A node that has failed
/// will be spared, so it drops out.
async fn drain_before_termination(jobs: &[Arc<Job>], asked: &Flush) -> Vec<Flushed> {
    let mut flush = asked.clone();
    let mut totals = vec![Vec::new(); jobs.len()];
    for round in 0..LAST_ROUNDS {
        let flushed = join_all(jobs.iter().map(|job| job.flush_once(&flush))).await;
        let hops = || flushed.iter().flatten();
        let is_safe = |node: &NodeId| !hops().any(|hop| hop.endangers(node));
        let safe: Vec<_> = hops()
            .filter_map(|hop| hop.lane.node.clone())
            .filter(is_safe)
            .collect();
        let is_over = safe.is_empty() || (round > 0 && hops().all(|hop| hop.files == 0));
        flush.nodes = Some(safe);
        totals
            .iter_mut()
            .zip(flushed)
            .for_each(|(total, latest)| add_up(total, latest));
        if is_over {
            break;
        }
    }
    join_all(
        jobs.iter()
            .zip(&mut totals)
            .map(|(job, total)| job.audit(asked, total)),
    )
    .await;
    let totals = totals.concat();
    let mut safe = flush.nodes.unwrap_or_default();
    safe.retain(|node| !totals.iter().any(|hop| hop.endangers(node)));
    jobs.iter().for_each(|job| job.release(&safe));
    totals
}

impl Job {
    /// These nodes have been flushed, and are about to end.
    pub(super) fn release(&self, nodes: &[NodeId]) {
        self.update(|state, now| state.release(nodes, now));
    }

    /// Flushes the first hop's lanes side by side, and then the upload.
    async fn flush_once(&self, flush: &Flush) -> Vec<Flushed> {
        let Some(keys) = self.read(|state, _| state.lanes_to_flush(flush)) else {
            return Vec::new();
        };
        let first: Vec<_> = keys.into_iter().filter_map(|key| self.lane(key)).collect();
        self.consult_policy(&first).await;

        let flush_first = async |lane: &Arc<Lane>| {
            let flushed = self.flush_lane(lane, ATTEMPTS).await;
            self.read(|state, _| state.counts_in_flush(lane.key, &flushed))
                .then_some(flushed)
        };
        self.look_and_gather(&first, LONGEST_QUIET).await;
        let mut flushed: Vec<_> = join_all(first.iter().map(flush_first))
            .await
            .into_iter()
            .flatten()
            .collect();
        // Those passes may be the first to have seen a checkpoint, as where the agent cannot run.
        let keys: Vec<_> = first.iter().map(|lane| lane.key).collect();
        if self.read(|state, _| state.has_unjudged(&keys))
            && self.gather_found(&first, LONGEST_QUIET).await
        {
            add_up(
                &mut flushed,
                join_all(first.iter().map(flush_first))
                    .await
                    .into_iter()
                    .flatten()
                    .collect(),
            );
        }
        if let Some(upload) = self.upload().filter(|_| self.plan.job.hops.len() > 1) {
            flushed.push(self.flush_lane(&upload, ATTEMPTS).await);
        }
        flushed
    }

    /// Gives the policy its last chance to call a held folder finished.
    async fn consult_policy(&self, lanes: &[Arc<Lane>]) {
        let unknown: Vec<_> = self.read(|state, _| {
            let is_unknown = |lane: &&Arc<Lane>| {
                state.lane(lane.key).is_listed() && !state.lane(lane.key).is_surveyed()
            };
            lanes
                .iter()
                .filter(|_| state.wants_changes() && !state.gathers())
                .filter(is_unknown)
                .collect()
        });
        let survey = async |lane: &Arc<Lane>| {
            if let Err(error) = self.look_at(lane, Paths::All).await {
                self.update(|state, now| state.look_failed(lane.key, &error, now));
            }
        };
        _ = timeout(PATIENCE, join_all(unknown.into_iter().map(survey))).await;
        _ = timeout(POLICY_PATIENCE, self.ask(Event::Flush)).await;
    }

    /// Runs one pass over everything, once those under way have ended.
    pub(super) async fn flush_lane(&self, lane: &Lane, attempts: u32) -> Flushed {
        let _bulk = lane.track(Priority::Bulk).turn.lock().await;
        let _urgent = lane.track(Priority::Urgent).turn.lock().await;
        let request = self.update(|state, _| state.begin_flush(lane.key));
        let mut summary = Summary::default();
        let mut attempt = 1;
        loop {
            let result = self.flush_pass(lane, &request).await;
            summary.held.clear();
            summary.skipped.clear();
            summary.absorb(result.summary);
            if attempt == attempts
                || result
                    .error
                    .as_ref()
                    .is_none_or(|error| error.kind() == ErrorKind::Usage)
            {
                let total = PassResult { summary, ..result };
                return self.update(|state, now| state.lane_flushed(lane.key, request, total, now));
            }
            sleep(jittered(backoff(attempt))).await;
            attempt += 1;
        }
    }

    async fn flush_pass(&self, lane: &Lane, request: &PassRequest) -> PassResult {
        let result = self
            .pass(lane, request, Occasion::Flush, &Cancel::new())
            .await;
        if result.error.is_some() || !lane.id.hop.is_from_nodes() {
            return result;
        }
        match lane.link.incarnation().await {
            Ok(incarnation) => {
                self.update(|state, _| state.lane_mut(lane.key).flushed_from(incarnation))
            }
            Err(error) => {
                return PassResult {
                    error: Some(error),
                    source_missing: false,
                    ..result
                };
            }
        }
        result
    }
}

/// Amounts and warnings add up, and the latest round has the last word on the rest.
fn add_up(totals: &mut Vec<Flushed>, round: Vec<Flushed>) {
    for mut latest in round {
        if let Some(index) = totals.iter().position(|total| total.lane == latest.lane) {
            let earlier = totals.remove(index);
            latest.files += earlier.files;
            latest.bytes += earlier.bytes;
            latest
                .warnings
                .retain(|warning| !earlier.warnings.contains(warning));
            latest.warnings.extend(earlier.warnings);
        }
        totals.push(latest);
    }
}
