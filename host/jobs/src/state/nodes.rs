//! Lanes as their nodes come and go, and whether a node left in good order or was lost.

use nodeferry_base::Error;
use nodeferry_runtime::NodeId;
use nodeferry_runtime::policy::{self};

use super::lane::Presence;
use super::sightings::Mark;
use super::{Effect, JobState, LaneKey, LaneState, Now};
use crate::event::Event;
use crate::flush::Flushed;
use crate::paths::Paths;
use crate::status::{Backlog, HopState, HopStatus, LaneId};

const MOST_REMEMBERED: usize = 100;

impl JobState {
    /// Takes the place of any lane of the same name. `source` stands for the life of its node.
    pub(crate) fn open_lane(&mut self, id: LaneId, source: Mark, now: Now) -> LaneKey {
        let key = LaneKey(self.moment(now).tick);
        if let Some(node) = &id.node {
            let job = self.plan.name().to_owned();
            self.effects.push(Effect::Report(Event::NodeJoined {
                job,
                node: node.clone(),
            }));
            self.effects
                .push(Effect::Tell(policy::Event::NodeJoined(node.clone())));
        }
        let earlier = self.past.remove(&id);
        self.current.insert(id.clone(), key);
        self.lanes
            .insert(key, LaneState::new(id, source, earlier, now));
        self.effects.push(Effect::Save);
        key
    }

    /// No task holds the lane any more.
    pub(crate) fn forget_lane(&mut self, key: LaneKey) {
        self.current.retain(|_, current| *current != key);
        self.lanes.remove(&key);
    }

    /// The provider has answered, and each running node has a lane. The others went while no process ran the job.
    pub(crate) fn nodes_listed(&mut self, now: Now) {
        self.listing_error = None;
        let gone = self
            .past
            .values()
            .filter(|hop| !matches!(hop.state, HopState::Left | HopState::Lost));
        for node in Vec::from_iter(gone.map(|hop| hop.lane.node.clone())) {
            self.note_departure(node, now);
        }
        for hop in self
            .past
            .values_mut()
            .filter(|hop| hop.state != HopState::Left)
        {
            hop.state = HopState::Lost;
            hop.outstanding.take_if(|last| last.files == 0);
        }
    }

    fn note_departure(&mut self, node: Option<NodeId>, now: Now) {
        self.departed
            .extend(node.map(|node| (node.to_string(), now.wall)));
        if self.departed.len() > MOST_REMEMBERED {
            let oldest = self
                .departed
                .iter()
                .min_by_key(|(_, time)| **time)
                .map(|(node, _)| node.clone());
            self.departed.remove(&oldest.unwrap_or_default());
        }
    }

    /// Whether an earlier process has run a lane of this name.
    pub(crate) fn has_met(&self, id: &LaneId) -> bool {
        self.past
            .get(id)
            .is_some_and(|hop| !matches!(hop.state, HopState::Left | HopState::Lost))
    }

    /// While the provider cannot list the nodes, those that are not running here are out of sight.
    pub(crate) fn listing_failed(&mut self, error: &Error, now: Now) {
        for hop in self
            .past
            .values_mut()
            .filter(|hop| matches!(hop.state, HopState::Ok | HopState::Waiting))
        {
            hop.state = HopState::Failing;
        }
        self.listing_error = Some((format!("cannot list the nodes: {error}"), now.wall));
    }

    /// The lane's node is no longer listed as running. Returns how it stood, unless that was known already.
    pub(crate) fn node_unlisted(&mut self, key: LaneKey, now: Now) -> Option<HopStatus> {
        if !self.lane(key).is_listed() {
            return None;
        }
        self.set_followed(key, false, now);
        self.note_departure(self.lane(key).id.node.clone(), now);
        let lane = self.lane_mut(key);
        let before = lane.status(now);
        lane.presence = if before.state == HopState::Left {
            Presence::Departed
        } else {
            Presence::Departing
        };
        Some(before)
    }

    pub(crate) fn departing_node_flushed(&mut self, key: LaneKey, flushed: &Flushed) {
        self.warn_once(key, &flushed.warnings);
        let lane = self.lane_mut(key);
        // A folder that was there and has gone is no sign that it was flushed.
        let has_vanished = flushed.source_missing && lane.last_success.is_some();
        if flushed.error.is_none() && !has_vanished {
            lane.presence = Presence::Departed;
        }
    }

    /// Reports whether a node left or was lost, and returns its last status. `before` is from [`Self::node_unlisted`].
    pub(crate) fn report_fate(&mut self, key: LaneKey, before: &HopStatus, now: Now) -> HopStatus {
        let lane = self.lane(key);
        let had_nothing = before.state == HopState::Waiting
            && before.outstanding.iter().all(|left| left.files == 0);
        let has_left = had_nothing || !lane.id.hop.is_from_nodes() || lane.has_left(now);
        let last = if has_left {
            let outstanding = Some(Backlog::default());
            HopStatus {
                state: HopState::Left,
                outstanding,
                last_success: lane.last_success,
                ..before.clone()
            }
        } else {
            let outstanding = before.outstanding.clone().filter(|last| last.files > 0);
            HopStatus {
                state: HopState::Lost,
                outstanding,
                ..lane.status(now)
            }
        };
        if let Some(node) = lane.id.node.clone() {
            let job = self.plan.name().to_owned();
            self.effects.push(Effect::Report(if has_left {
                Event::NodeLeft { job, node }
            } else {
                Event::NodeLost {
                    job,
                    node,
                    outstanding: last.outstanding.clone(),
                }
            }));
        }
        last
    }

    /// Whether a node that has gone lacked the job's folder to the last, and so is no loss.
    pub(crate) fn never_had_source(&self, key: LaneKey, before: &HopStatus) -> bool {
        let lane = self.lane(key);
        let is_flushed = lane.presence == Presence::Departed;
        before.state == HopState::Waiting
            && lane.source_missing
            && is_flushed
            && lane.last_success.is_none()
    }

    /// Replaces a lane by its `last` status, unless a new node has taken its name.
    pub(crate) fn close_lane(&mut self, key: LaneKey, last: HopStatus, now: Now) {
        if self.current.get(&last.lane) == Some(&key) {
            self.current.remove(&last.lane);
            if self.past.len() >= MOST_REMEMBERED {
                let least = self
                    .past
                    .values()
                    .min_by_key(|hop| (hop.state == HopState::Lost, hop.last_success));
                let least = least.map(|hop| hop.lane.clone());
                self.past.retain(|id, _| Some(id) != least.as_ref());
            }
            self.past.insert(last.lane.clone(), last);
        }
        // Checkpoints that waited for this node's part may be whole without it.
        self.reconsider_all(now);
        if let Some(upload) = self.upload() {
            self.announce(upload, |outstanding| outstanding.retell(&Paths::All));
        }
        self.effects.push(Effect::Save);
    }
}
