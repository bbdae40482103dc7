//! Gives a job a lane for each node as it comes, and saves what it can as each goes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeferry_runtime::{Filter, NodeId, policy};
use nodeferry_sync::Cancel;

use super::event::Event;
use super::flush::POLICY_PATIENCE;
use super::lane::{Lane, Presence};
use super::link::{Far, LazyLedger, Link};
use super::members::Member;
use super::passes::{Manner, warn_once};
use super::paths::Paths;
use super::queue::Request;
use super::running::Job;
use super::status::{Backlog, HopState, HopStatus, LaneId};
use crate::Result;
use crate::cluster::NodeKey;
use crate::place::fill;

/// A pod that is deleted runs on for its grace period, and may write its last checkpoint in it. So a
/// node that has left is pulled while it answers, and this often its provider must still know of it.
const GRACE: Duration = Duration::from_secs(45);
const MOST_REMEMBERED: usize = 100;

impl Job {
    pub(super) fn set_members(self: &Arc<Self>, members: &[Arc<Member>]) -> Result<()> {
        let (Some((_, folder)), Some(&hop)) = (&self.plan.nodes, self.plan.job.hops.first()) else {
            return Ok(());
        };
        let mut joining: Vec<_> = members.iter().collect();
        for lane in self.lanes() {
            let Far::Node { member, .. } = &lane.link.far else { continue };
            if let Some(index) = joining.iter().position(|other| Arc::ptr_eq(member, other)) {
                joining.swap_remove(index);
            } else {
                self.let_go(&lane, members.iter().any(|other| other.node.id == member.node.id));
            }
        }
        joining.sort_by_key(|member| &member.node.id);
        for member in joining {
            let (node, driver) = (&member.node.id, self.plan.driver_folder(&member.node.id));
            let ledger = if hop == policy::Hop::NodeToDriver && driver == self.plan.root {
                Arc::clone(&self.ledger)
            } else {
                LazyLedger::new(self.context.cluster.host().state().ledgers()?)
            };
            let far = Far::Node { member: Arc::clone(member), folder: fill(folder, node.as_str()), ledger };
            self.open_lane(
                LaneId { hop, node: Some(node.clone()) },
                Link { hop, driver, far, host: Arc::clone(self.context.cluster.host()) },
            );
        }
        // These went while no process was running the job.
        let mut state = self.state.lock();
        state.listing_error = None;
        for hop in state.past.values_mut().filter(|hop| hop.state != HopState::Left) {
            hop.state = HopState::Lost;
            hop.outstanding.take_if(|last| last.files == 0);
        }
        Ok(())
    }

    /// A node that another has replaced under its name is past asking.
    fn let_go(self: &Arc<Self>, lane: &Arc<Lane>, is_replaced: bool) {
        let Some(node) = lane.id.node.clone() else { return };
        if lane.state.lock().is_listed() {
            self.set_following(lane, false);
            let before = lane.status();
            if matches!(&lane.link.far, Far::Node { member, .. } if member.is_borrowed()) {
                lane.stop.cancel();
            }
            lane.state.lock().presence =
                if before.state == HopState::Left { Presence::Departed } else { Presence::Departing };
            let heard = self.ask(policy::Event::NodeLeaving(node.clone()));
            if is_replaced {
                self.report_fate(&node, lane, &before);
            } else {
                self.spawn(Arc::clone(self).see_off(node, Arc::clone(lane), before, heard));
            }
        }
        if is_replaced {
            lane.stop.cancel();
        }
    }

    /// The lane stays listed until the end, so that a flush meanwhile covers it.
    async fn see_off(
        self: Arc<Self>,
        node: NodeId,
        lane: Arc<Lane>,
        before: HopStatus,
        heard: impl Future<Output = bool>,
    ) {
        _ = tokio::time::timeout(POLICY_PATIENCE, heard).await;
        let has_source = || !lane.state.lock().source_missing;
        let is_pulled = lane.id.hop == policy::Hop::NodeToDriver;
        let was_waiting = before.state == HopState::Waiting;
        let mut answers = is_pulled && !lane.stop.is_cancelled() && self.flush_departing(&lane).await;
        let last_word = self.report_fate(&node, &lane, &before);

        let (mut confirmed, everything) = (Instant::now(), Request::everything());
        while answers && !lane.stop.is_cancelled() {
            tokio::time::sleep(Duration::from_millis(500)).await;
            if confirmed.elapsed() > GRACE {
                let listed = self.context.cluster.nodes(Filter::id(node.clone())).await;
                if listed.is_ok_and(|nodes| nodes.is_empty()) {
                    break;
                }
                confirmed = Instant::now();
            }
            let _turn = lane.bulk.turn.lock().await;
            answers = self.pass(&lane, &everything, Manner::Salvage, &Cancel::new()).await.is_ok();
        }
        lane.stop.cancel();
        self.account_for(&lane, was_waiting && !has_source()).await;
        self.remember(&lane, last_word);
        // Checkpoints that waited for this node's part may be whole without it.
        if let Some(upload) = self.upload() {
            self.announce(&upload, |outstanding| outstanding.retell(&Paths::All));
        }
    }

    /// A node that lacked the job's folder to the last is no loss. Of any other the next
    /// flush will judge.
    async fn account_for(&self, lane: &Lane, never_had_source: bool) {
        let Far::Node { member, .. } = &lane.link.far else { return };
        let node = NodeKey::from(&member.node);
        let is_no_loss = never_had_source && {
            let state = lane.state.lock();
            state.presence == Presence::Departed && state.last_success.is_none()
        };
        let mut saved = self.save_accounts().await;
        if is_no_loss {
            saved = self.change_accounts(|accounts| accounts.close(node)).await;
        }
        if let Err(error) = saved {
            tracing::warn!("{}: {error}", self.plan.name());
        }
    }

    async fn flush_departing(&self, lane: &Arc<Lane>) -> bool {
        let flushed = self.flush_lane(lane, 1).await;
        warn_once(lane, &flushed.warnings);
        // A folder that was there and has gone is no sign that it was flushed.
        let has_vanished = flushed.source_missing && lane.state.lock().last_success.is_some();
        if flushed.error.is_none() && !has_vanished {
            lane.state.lock().presence = Presence::Departed;
        }
        flushed.error.is_none()
    }

    /// Says whether a node left or was lost, and returns its last status.
    fn report_fate(&self, node: &NodeId, lane: &Lane, before: &HopStatus) -> HopStatus {
        let had_nothing =
            before.state == HopState::Waiting && before.outstanding.iter().all(|left| left.files == 0);
        let has_left =
            had_nothing || lane.id.hop != policy::Hop::NodeToDriver || lane.state.lock().has_left();
        let (job, node, now) = (self.plan.name().to_owned(), node.clone(), lane.status());
        if has_left {
            self.report(Event::NodeLeft { job, node });
            let (outstanding, last_success) = (Some(Backlog::default()), now.last_success);
            HopStatus { state: HopState::Left, outstanding, last_success, ..before.clone() }
        } else {
            let outstanding = before.outstanding.clone().filter(|last| last.files > 0);
            self.report(Event::NodeLost { job, node, outstanding: outstanding.clone() });
            HopStatus { state: HopState::Lost, outstanding, ..now }
        }
    }

    /// Replaces a lane by its last status, unless a new node has taken its name.
    fn remember(&self, lane: &Arc<Lane>, status: HopStatus) {
        let mut state = self.state.lock();
        if state.lanes.get(&lane.id).is_some_and(|current| Arc::ptr_eq(current, lane)) {
            state.lanes.remove(&lane.id);
            if state.past.len() >= MOST_REMEMBERED {
                let least =
                    state.past.values().min_by_key(|hop| (hop.state == HopState::Lost, hop.last_success));
                let least = least.map(|hop| hop.lane.clone());
                state.past.retain(|id, _| Some(id) != least.as_ref());
            }
            state.past.insert(lane.id.clone(), status);
        }
        self.save_soon();
    }
}
