//! Makes every hop hold, durably, all that was written before the request, whatever the policy does.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::{Event, Hop};
use nodeferry_sync::{Cancel, Summary};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::lane::{Lane, Presence};
use super::passes::Manner;
use super::queue::{Request, backoff};
use super::running::Job;
use super::status::LaneId;
use crate::place::Nodes;
use crate::{ErrorKind, Result};

/// How long a flush waits for the policy's last word.
pub(super) const POLICY_PATIENCE: Duration = Duration::from_secs(5);
/// How long it waits for what only refines it: telling a new policy what is outstanding, and pruning.
const PATIENCE: Duration = Duration::from_secs(10);
const ATTEMPTS: u32 = 3;
/// A node that is about to go is pulled until it has nothing new, but a writer may never stop.
const LAST_ROUNDS: u32 = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Flush {
    /// If given, only these nodes, and the uploads of their jobs.
    pub nodes: Option<Vec<NodeId>>,
    /// The nodes are about to be terminated, so only what comes from them matters.
    pub leaving: bool,
    /// The nodes are all that the cluster has, so it also covers those that have vanished.
    #[serde(default)]
    pub whole_cluster: bool,
    /// If given, only these jobs.
    pub jobs: Option<Vec<String>>,
}

impl Flush {
    pub(super) fn takes(&self, job: &str) -> bool {
        self.jobs.as_ref().is_none_or(|jobs| jobs.iter().any(|name| name == job))
    }
}

/// What a flush did on one hop and node.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Flushed {
    pub job: String,
    #[serde(flatten)]
    pub lane: LaneId,
    pub files: u64,
    pub bytes: u64,
    /// Folders and files that were still being saved, and are in `.nodeferry/incomplete/`.
    pub incomplete: Vec<String>,
    pub source_missing: bool,
    pub warnings: Vec<String>,
    pub error: Option<String>,
    /// The error is a loss that cannot be mended, and the next flush does not repeat it.
    #[serde(default)]
    pub lost: bool,
}

impl Flushed {
    /// With no `first_hop`, the job is taken to pull from nodes.
    pub fn unstarted(job: &str, first_hop: Option<Hop>, cause: impl fmt::Display) -> Self {
        let lane = LaneId { hop: first_hop.unwrap_or(Hop::NodeToDriver), node: None };
        Self::failure(job, lane, format!("the job never started: {cause}"))
    }

    pub(super) fn failure(job: &str, lane: LaneId, error: String) -> Self {
        Self { error: Some(error), ..Self::of(job, lane, Summary::default()) }
    }

    fn of(job: &str, lane: LaneId, Summary { files, bytes, held, warnings, .. }: Summary) -> Self {
        let (job, incomplete) = (job.to_owned(), held.iter().map(ToString::to_string).collect());
        Self {
            job,
            lane,
            files,
            bytes,
            incomplete,
            source_missing: false,
            warnings,
            error: None,
            lost: false,
        }
    }

    /// Whether this says that the nodes could not be listed.
    pub(super) fn is_unlisted(&self) -> bool {
        self.lane.node.is_none() && matches!(self.lane.hop, Hop::NodeToDriver | Hop::DriverToNode)
    }

    /// Whether this failed in a way that makes `node` unsafe to terminate.
    pub(crate) fn endangers(&self, node: &NodeId) -> bool {
        self.error.is_some() && self.lane.node.as_ref().is_none_or(|own| own == node)
    }
}

/// Names the job and the hop.
impl fmt::Display for Flushed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.job, self.lane)
    }
}

/// Flushes jobs side by side.
pub(super) async fn flush_jobs(jobs: &[Arc<Job>], flush: &Flush) -> Vec<Flushed> {
    let flushed = if flush.leaving {
        drain_before_termination(jobs, flush).await
    } else {
        let flush_and_prune = async |job: &Arc<Job>| {
            let mut flushed = job.flush_once(flush).await;
            job.audit(flush, &mut flushed).await;
            _ = timeout(PATIENCE, job.tidy()).await;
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
        let safe: Vec<_> = hops().filter_map(|hop| hop.lane.node.clone()).filter(is_safe).collect();
        let is_over = safe.is_empty() || (round > 0 && hops().all(|hop| hop.files == 0));
        flush.nodes = Some(safe);
        totals.iter_mut().zip(flushed).for_each(|(total, latest)| add_up(total, latest));
        if is_over {
            break;
        }
    }
    join_all(jobs.iter().zip(&mut totals).map(|(job, total)| job.audit(asked, total))).await;
    let totals = totals.concat();
    let safe: Vec<_> =
        flush.nodes.iter().flatten().filter(|node| !totals.iter().any(|hop| hop.endangers(node))).collect();
    let is_safe = |lane: &Arc<Lane>| lane.id.node.as_ref().is_some_and(|node| safe.contains(&node));
    for lane in jobs.iter().flat_map(|job| job.lanes()).filter(is_safe) {
        let mut state = lane.state.lock();
        if state.is_listed() {
            state.presence = Presence::Released(Instant::now());
        }
    }
    totals
}

impl Job {
    /// The first hop's lanes side by side, and then the upload.
    async fn flush_once(&self, flush: &Flush) -> Vec<Flushed> {
        let is_named = |lane: &LaneId| {
            let is_among = |nodes: &Vec<_>| lane.node.as_ref().is_some_and(|node| nodes.contains(node));
            flush.nodes.as_ref().is_none_or(is_among)
        };
        let first_hop = self.plan.job.hops.first();
        let mut first = self.lanes();
        first.retain(|lane| Some(&lane.id.hop) == first_hop && is_named(&lane.id));
        // Nodes that have ended have no lane, but what they sent earlier may yet need its upload.
        let is_concerned = !first.is_empty()
            || flush.nodes.is_none()
            || flush.whole_cluster
            || matches!(self.plan.nodes, Some((Nodes::Every, _)))
            || self.state.lock().past.keys().any(is_named);
        if !is_concerned || (flush.leaving && first_hop != Some(&Hop::NodeToDriver)) {
            return Vec::new();
        }
        self.consult_policy(&first).await;

        let flush_first = async |lane: &Arc<Lane>| {
            let flushed = self.flush_lane(lane, ATTEMPTS).await;
            // The audit speaks for a node that has ended, and one that takes nothing more is no failure.
            let state = lane.state.lock();
            let has_ended = state.presence == Presence::Departed
                || (!state.is_listed() && lane.id.hop == Hop::DriverToNode);
            (!has_ended || (flushed.error.is_none() && !flushed.source_missing)).then_some(flushed)
        };
        let mut flushed: Vec<_> =
            join_all(first.iter().map(flush_first)).await.into_iter().flatten().collect();
        if let Some(upload) = self.upload().filter(|_| self.plan.job.hops.len() > 1) {
            flushed.push(self.flush_lane(&upload, ATTEMPTS).await);
        }
        flushed
    }

    /// Gives the policy its last chance to call a held folder finished.
    async fn consult_policy(&self, lanes: &[Arc<Lane>]) {
        if self.state.lock().wants_changes {
            let unknown: Vec<_> = lanes
                .iter()
                .filter(|lane| {
                    let state = lane.state.lock();
                    state.is_listed() && !state.is_surveyed
                })
                .collect();
            _ = timeout(PATIENCE, join_all(unknown.into_iter().map(|lane| self.survey(lane)))).await;
        }
        _ = timeout(POLICY_PATIENCE, self.ask(Event::Flush)).await;
    }

    /// One pass over everything, once those under way have ended. It stands for all that are queued.
    pub(super) async fn flush_lane(&self, lane: &Arc<Lane>, attempts: u32) -> Flushed {
        let _bulk = lane.bulk.turn.lock().await;
        let _urgent = lane.urgent.turn.lock().await;
        let mut request = Request::everything();
        request.absorb(lane.bulk.queue.lock().drain());
        request.absorb(lane.urgent.queue.lock().drain());

        let (mut total, mut attempt) = (Summary::default(), 1);
        let error = loop {
            let result = self.flush_pass(lane, &request).await;
            total.held.clear();
            total.absorb(result.clone().unwrap_or_else(|error| error.partial()));
            match result {
                Err(error) if attempt < attempts && error.kind() != ErrorKind::Usage => {
                    sleep(backoff(attempt)).await
                }
                result => break result.err(),
            }
            attempt += 1;
        };
        match &error {
            None => [&lane.bulk, &lane.urgent]
                .iter()
                .for_each(|track| track.queue.lock().succeeded(false, Instant::now())),
            Some(error) => lane.bulk.failed(request, error),
        }
        total.warnings.sort();
        total.warnings.dedup();
        let source_missing = error.is_none() && lane.state.lock().source_missing;
        let error = error.map(|error| error.to_string());
        Flushed { source_missing, error, ..Flushed::of(self.plan.name(), lane.id.clone(), total) }
    }

    async fn flush_pass(&self, lane: &Arc<Lane>, request: &Request) -> Result<Summary> {
        let summary = self.pass(lane, request, Manner::Flush, &Cancel::new()).await?;
        if lane.id.hop == Hop::NodeToDriver {
            let incarnation = lane.link.incarnation().await?;
            lane.state.lock().incarnation = incarnation;
        }
        Ok(summary)
    }
}

/// Amounts and warnings add up, and the latest round has the last word on the rest.
fn add_up(totals: &mut Vec<Flushed>, round: Vec<Flushed>) {
    for mut latest in round {
        if let Some(index) = totals.iter().position(|total| total.lane == latest.lane) {
            let earlier = totals.remove(index);
            latest.files += earlier.files;
            latest.bytes += earlier.bytes;
            latest.warnings.retain(|warning| !earlier.warnings.contains(warning));
            latest.warnings.extend(earlier.warnings);
        }
        totals.push(latest);
    }
}
