//! Makes every hop hold, durably, all that was written before the request, whatever the policy does.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::{Event, Hop};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::lane::Lane;
use super::link::partial;
use super::paths::Paths;
use super::queue::{Request, backoff};
use super::running::Job;
use super::status::LaneId;
use crate::ErrorKind;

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
}

/// What a flush did on one hop and node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flushed {
    pub job: String,
    #[serde(flatten)]
    pub lane: LaneId,
    pub files: u64,
    pub bytes: u64,
    /// Folders that were still held, and are in `.nodeferry/incomplete/`.
    pub incomplete: Vec<String>,
    pub source_missing: bool,
    pub error: Option<String>,
}

impl Flushed {
    pub(super) fn failure(job: &str, lane: LaneId, error: String) -> Self {
        let (job, incomplete) = (job.to_owned(), Vec::new());
        Self { job, lane, files: 0, bytes: 0, incomplete, source_missing: false, error: Some(error) }
    }

    /// Whether this failed in a way that makes `node` unsafe to terminate.
    pub fn endangers(&self, node: &NodeId) -> bool {
        self.error.is_some() && self.lane.node.as_ref().is_none_or(|own| own == node)
    }
}

/// Names the job and the hop.
impl fmt::Display for Flushed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.job, self.lane)
    }
}

impl Job {
    pub(super) async fn flush(&self, flush: &Flush) -> Vec<Flushed> {
        let upload = self.upload().filter(|_| self.plan.job.hops.len() > 1);
        let is_asked = |lane: &LaneId| {
            let is_named = |nodes: &Vec<_>| lane.node.as_ref().is_some_and(|node| nodes.contains(node));
            Some(&lane.hop) == self.plan.job.hops.first()
                && flush.nodes.as_ref().is_none_or(is_named)
                && (!flush.leaving || lane.hop == Hop::NodeToDriver)
        };
        let (departing, first): (Vec<_>, Vec<_>) = self
            .lanes()
            .into_iter()
            .filter(|lane| is_asked(&lane.id))
            .partition(|lane| lane.state.lock().departing);
        if first.is_empty() && (flush.nodes.is_some() || flush.leaving) {
            return Vec::new();
        }
        self.consult_policy(&first).await;

        let mut totals: Vec<Flushed> = Vec::new();
        for round in 0..if flush.leaving { LAST_ROUNDS } else { 1 } {
            let mut flushed = join_all(first.iter().map(|lane| self.flush_lane(lane, ATTEMPTS))).await;
            // What these still send should reach the bucket too.
            _ = timeout(PATIENCE, join_all(departing.iter().map(|lane| lane.bulk.turn.lock()))).await;
            let is_still = round > 0 && flushed.iter().all(|lane| lane.files == 0);
            if let Some(upload) = upload.as_ref().filter(|_| !is_still) {
                flushed.push(self.flush_lane(upload, ATTEMPTS).await);
            }
            add_up(&mut totals, flushed);
            if is_still || totals.iter().any(|lane| lane.error.is_some()) {
                break;
            }
        }

        for lane in first.iter().filter(|_| flush.leaving) {
            let is_safe = |node| !totals.iter().any(|flushed| flushed.endangers(node));
            lane.state.lock().released = lane.id.node.as_ref().is_some_and(is_safe).then(Instant::now);
        }
        if !flush.leaving {
            _ = timeout(PATIENCE, self.tidy()).await;
        }
        self.save().await;
        totals
    }

    /// Gives the policy its last chance to call a held folder finished.
    async fn consult_policy(&self, lanes: &[Arc<Lane>]) {
        if self.state.lock().wants_changes {
            let unknown: Vec<_> = lanes.iter().filter(|lane| !lane.state.lock().is_surveyed).collect();
            _ = timeout(PATIENCE, join_all(unknown.into_iter().map(|lane| self.survey(lane)))).await;
        }
        _ = timeout(POLICY_PATIENCE, self.ask(Event::Flush)).await;
    }

    /// One pass over everything, once those under way have ended. It stands for all that are queued.
    pub(super) async fn flush_lane(&self, lane: &Arc<Lane>, attempts: u32) -> Flushed {
        let _bulk = lane.bulk.turn.lock().await;
        let _urgent = lane.urgent.turn.lock().await;
        let mut groups = lane.bulk.queue.lock().drain().groups;
        groups.extend(lane.urgent.queue.lock().drain().groups);
        let request = Request { paths: Paths::All, groups, failures: 0 };

        let (mut files, mut bytes, mut attempt) = (0, 0, 1);
        let result = loop {
            let mut work = self.work(lane, &request);
            (work.options.fsync, work.scope.salvage) = (true, true);
            let result = self.pass(lane, &request, work).await;
            let summary = result.clone().unwrap_or_else(|error| partial(&error));
            (files, bytes) = (files + summary.files, bytes + summary.bytes);
            match result {
                Err(error) if attempt < attempts && error.kind() != ErrorKind::Usage => {
                    sleep(backoff(attempt)).await
                }
                result => break result,
            }
            attempt += 1;
        };
        match result {
            Ok(_) => [&lane.bulk, &lane.urgent]
                .iter()
                .for_each(|track| track.queue.lock().succeeded(false, Instant::now())),
            Err(_) => lane.bulk.failed(request),
        }
        Flushed {
            job: self.plan.name().to_owned(),
            lane: lane.id.clone(),
            files,
            bytes,
            incomplete: result.iter().flat_map(|summary| &summary.held).map(ToString::to_string).collect(),
            source_missing: result.is_ok() && lane.state.lock().source_missing,
            error: result.err().map(|error| error.to_string()),
        }
    }
}

/// Rounds list their lanes in one order. Amounts add up, and the latest has the last word on the rest.
fn add_up(totals: &mut Vec<Flushed>, round: Vec<Flushed>) {
    for (index, latest) in round.into_iter().enumerate() {
        match totals.get_mut(index) {
            Some(total) => {
                *total =
                    Flushed { files: total.files + latest.files, bytes: total.bytes + latest.bytes, ..latest }
            }
            None => totals.push(latest),
        }
    }
}
