//! Gives a job a lane for each node as it comes, and saves what it can as each goes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeferry_runtime::policy;

use super::event::Event;
use super::flush::POLICY_PATIENCE;
use super::lane::Lane;
use super::link::{Far, LazyLedger, Link};
use super::members::Member;
use super::queue::Request;
use super::running::Job;
use super::status::{Backlog, HopState, HopStatus, LaneId};
use crate::Result;
use crate::place::fill;

/// A pod that is deleted runs on for its grace period, and may write its last checkpoint in it.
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
            } else if !std::mem::replace(&mut lane.state.lock().departing, true) {
                self.spawn(Arc::clone(self).see_off(Arc::clone(&lane)));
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
                Link { hop, driver, far, state: self.context.cluster.host().state().clone() },
            );
        }
        // These went while no process was running the job.
        let mut state = self.state.lock();
        for hop in state.past.values_mut().filter(|hop| hop.state != HopState::Left) {
            hop.state = HopState::Lost;
        }
        Ok(())
    }

    async fn see_off(self: Arc<Self>, lane: Arc<Lane>) {
        let Some(node) = lane.id.node.clone() else { return };
        self.set_following(&lane, false);
        let before = lane.status();
        _ = tokio::time::timeout(POLICY_PATIENCE, self.ask(policy::Event::NodeLeaving(node.clone()))).await;
        lane.stop.cancel();

        let is_source = lane.id.hop == policy::Hop::NodeToDriver;
        let mut answers =
            is_source && self.flush_lane(&lane, 1).await.error.is_none() && !lane.state.lock().source_missing;
        let had_nothing =
            before.state == HopState::Waiting && before.outstanding.iter().all(|left| left.files == 0);
        let job = self.plan.name().to_owned();
        if answers || had_nothing || !is_source || before.state == HopState::Left {
            self.report(Event::NodeLeft { job, node });
            let (outstanding, last_success) = (Some(Backlog::default()), lane.state.lock().last_success);
            self.remember(&lane, HopStatus { state: HopState::Left, outstanding, last_success, ..before });
        } else {
            self.report(Event::NodeLost { job, node, outstanding: before.outstanding.clone() });
            self.remember(
                &lane,
                HopStatus { state: HopState::Lost, outstanding: before.outstanding, ..lane.status() },
            );
        }

        let since = Instant::now();
        while answers && since.elapsed() < GRACE {
            tokio::time::sleep(Duration::from_millis(500)).await;
            let mut work = self.work(&lane, &Request::everything());
            work.scope.salvage = true;
            answers = self.pass(&lane, &Request::everything(), work).await.is_ok()
                && !lane.state.lock().source_missing;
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
