//! Which lanes a flush covers, and whether it has brought everything home.

use std::collections::{BTreeMap, BTreeSet};

use nodeferry_cluster::place::Nodes;
use nodeferry_runtime::NodeId;
use nodeferry_sync::Incarnation;

use super::accounts::Finding;
use super::lane::Presence;
use super::passes::PassResult;
use super::queue::PassRequest;
use super::{JobState, LaneKey, Now, Priority};
use crate::flush::{Flush, Flushed};
use crate::status::{Backlog, LaneId};

impl JobState {
    /// Returns the lanes of the first hop that `flush` is about. None if it does not concern the job at all.
    pub(crate) fn lanes_to_flush(&self, flush: &Flush) -> Option<Vec<LaneKey>> {
        let is_named = |lane: &LaneId| {
            let is_among =
                |nodes: &Vec<_>| lane.node.as_ref().is_some_and(|node| nodes.contains(node));
            flush.nodes.as_ref().is_none_or(is_among)
        };
        let hop = self.plan.first_hop();
        let first = self
            .lanes()
            .filter(|(_, lane)| lane.id.hop == hop && is_named(&lane.id));
        let first: Vec<_> = first.map(|(key, _)| key).collect();
        // Nodes that have ended have no lane, but what they sent earlier may yet need its upload.
        let is_concerned = !first.is_empty()
            || flush.nodes.is_none()
            || flush.whole_cluster
            || matches!(self.plan.nodes, Some((Nodes::Every, _)))
            || self.past.keys().any(is_named);
        (is_concerned && (!flush.leaving || hop.is_from_nodes())).then_some(first)
    }

    /// Returns one request for everything. It stands for all that are queued.
    pub(crate) fn begin_flush(&mut self, key: LaneKey) -> PassRequest {
        let mut request = PassRequest::everything();
        self.lane_mut(key)
            .queues
            .iter_mut()
            .for_each(|queue| request.absorb(queue.drain()));
        request
    }

    /// `total` is what all attempts copied, and how the last one ended.
    pub(crate) fn lane_flushed(
        &mut self,
        key: LaneKey,
        request: PassRequest,
        total: PassResult,
        now: Now,
    ) -> Flushed {
        if total.error.is_some() {
            self.served(key, Priority::Bulk, request, &total, now);
        } else {
            self.lane_mut(key)
                .queues
                .iter_mut()
                .for_each(|queue| queue.succeeded(false, now.steady));
        }
        let PassResult {
            mut summary,
            source_missing,
            error,
        } = total;
        summary.absorb(std::mem::take(&mut self.lane_mut(key).gathered));
        let reasons = summary.held.iter().filter_map(|path| {
            Some(format!(
                "{path} is not whole: {}",
                self.reason_for(key, path)?
            ))
        });
        let skips = summary.skipped.iter().map(|path| {
            format!("{path} was not copied: the policy skips it, and the job sets `may_skip`")
        });
        summary
            .warnings
            .extend(reasons.chain(skips).collect::<Vec<_>>());
        summary.warnings.sort();
        summary.warnings.dedup();
        let error = error.map(|error| error.to_string());
        Flushed {
            source_missing,
            error,
            ..Flushed::of(self.plan.name(), self.lane(key).id.clone(), summary)
        }
    }

    /// Whether a lane's result belongs in the flush's. The accounts speak for a node that has ended, and
    /// one that takes nothing more is no failure.
    pub(crate) fn counts_in_flush(&self, key: LaneKey, flushed: &Flushed) -> bool {
        let lane = self.lane(key);
        let has_ended =
            lane.presence == Presence::Departed || (!lane.is_listed() && lane.id.hop.is_to_nodes());
        !has_ended || (flushed.error.is_none() && !flushed.source_missing)
    }

    /// These nodes have been flushed, and are about to be terminated.
    pub(crate) fn release(&mut self, nodes: &[NodeId], now: Now) {
        let is_named = |id: &LaneId| id.node.as_ref().is_some_and(|node| nodes.contains(node));
        for lane in self
            .lanes
            .values_mut()
            .filter(|lane| lane.is_listed() && is_named(&lane.id))
        {
            lane.presence = Presence::Released(now.steady);
        }
    }

    /// Returns the lanes that the accounts have yet to hear of, each with the first life of its source.
    pub(crate) fn take_unaccounted(&mut self) -> Vec<(LaneKey, Option<Incarnation>)> {
        let is_new = |lane: &super::LaneState| lane.id.hop.is_from_nodes() && !lane.is_accounted;
        let new: Vec<_> = self
            .lanes()
            .filter(|(_, lane)| is_new(lane))
            .map(|(key, lane)| (key, lane.first_incarnation))
            .collect();
        new.iter()
            .for_each(|(key, _)| self.lane_mut(*key).is_accounted = true);
        new
    }

    pub(crate) fn accounting_failed(&mut self) {
        self.lanes
            .values_mut()
            .for_each(|lane| lane.is_accounted = false);
    }

    /// Returns the nodes whose flush succeeded, each with the life of its source.
    pub(crate) fn flushed_sources(
        &self,
        flushed: &[Flushed],
    ) -> BTreeMap<NodeId, Option<Incarnation>> {
        let succeeded = flushed.iter().filter(|hop| hop.error.is_none());
        let lanes = succeeded
            .filter_map(|hop| self.current.get(&hop.lane))
            .map(|&key| self.lane(key));
        lanes
            .filter_map(|lane| Some((lane.id.node.clone()?, lane.incarnation)))
            .collect()
    }

    /// Adds to `flushed` the nodes that it could not reach.
    pub(crate) fn add_findings(
        &self,
        findings: Vec<(NodeId, Finding)>,
        flushed: &mut Vec<Flushed>,
        now: Now,
    ) {
        let has_ended =
            |finding: &Finding| matches!(finding, Finding::Ended { .. } | Finding::Closed);
        let living: BTreeSet<_> = findings
            .iter()
            .filter(|(_, it)| !has_ended(it))
            .map(|(node, _)| node.clone())
            .collect();
        for (node, finding) in findings {
            let lane = LaneId {
                hop: self.plan.first_hop(),
                node: Some(node.clone()),
            };
            let has_failed = |hop: &Flushed| hop.lane == lane && hop.error.is_some();
            let is_listed = self
                .current
                .get(&lane)
                .is_some_and(|&key| self.lane(key).is_listed());
            // A node that has ended is not expected to answer.
            if has_ended(&finding) && !living.contains(&node) && !is_listed {
                flushed.retain(|hop| !has_failed(hop));
            }
            let lost = !matches!(finding, Finding::Unflushed { .. });
            if let Some(error) = self
                .describe(&lane, finding, now)
                .filter(|_| lost || !flushed.iter().any(has_failed))
            {
                flushed.push(Flushed {
                    lost,
                    ..Flushed::failure(self.plan.name(), lane, error)
                });
            }
        }
    }

    /// None if it is no news.
    fn describe(&self, lane: &LaneId, finding: Finding, now: Now) -> Option<String> {
        const ONCE: &str = "This is reported once: run the command again to go on";
        let because = |reason: Option<String>| {
            reason
                .map(|reason| format!(" ({reason})"))
                .unwrap_or_default()
        };
        Some(match finding {
            Finding::Closed => return None,
            Finding::Unflushed { reason } => format!(
                "it cannot be flushed now{}. Try again once it runs",
                because(reason)
            ),
            Finding::Restarted => {
                format!(
                    "it was restarted, which wiped the job's folder: what it had not sent by then is lost. {ONCE}"
                )
            }
            Finding::Ended { reason } => {
                let last = self
                    .hops(now)
                    .into_iter()
                    .find(|hop| hop.lane == *lane)
                    .and_then(|hop| hop.outstanding);
                let missing = match last.filter(|last| last.files > 0) {
                    Some(Backlog { files, paths, .. }) => {
                        let more = if files > paths.len() as u64 {
                            ", …"
                        } else {
                            ""
                        };
                        format!(
                            "it had not sent {}{more}, nor anything that it wrote after it was last seen",
                            paths.join(", ")
                        )
                    }
                    None => "what it wrote after its last pass is lost".to_owned(),
                };
                format!(
                    "it ended{} without a last flush, and {missing}. {ONCE}",
                    because(reason)
                )
            }
        })
    }
}
