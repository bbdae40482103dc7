//! One hop and node of a job. Each lane runs its own passes, so a dead or slow one holds up no other.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeferry_sync::{Cancel, Incarnation};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::link::Link;
use super::orders::Transfer;
use super::outstanding::Outstanding;
use super::paths::Paths;
use super::queue::{Next, Queue, Request};
use super::status::{Backlog, HopState, HopStatus, LaneId, Time};
use crate::Error;

pub(super) struct Lane {
    pub id: LaneId,
    pub link: Link,
    pub urgent: Track,
    pub bulk: Track,
    pub state: Mutex<LaneState>,
    /// Says that there is more in `touched` or `to_recheck`.
    pub look_wanted: Notify,
    /// Ends the lane's tasks. A pass under way finishes first.
    pub stop: CancellationToken,
}

#[derive(Default)]
pub(super) struct LaneState {
    pub outstanding: Outstanding,
    /// Whether a whole look has been taken, and nothing has moved unseen since.
    pub is_surveyed: bool,
    /// Keeps the source watched.
    pub following: Option<DropGuard>,
    pub touched: Paths,
    pub to_recheck: Paths,
    pub look_failed: bool,
    /// It did not answer the last `status`, and has had no pass since.
    pub is_unanswered: bool,
    pub source_missing: bool,
    pub presence: Presence,
    /// The life of its source at the first pass, and at the last flush.
    pub first_incarnation: Option<Incarnation>,
    pub incarnation: Option<Incarnation>,
    /// Whether the job's accounts know all of that.
    pub is_accounted: bool,
    pub last_success: Option<Time>,
    /// The destination holds all that was written before this.
    pub caught_up: Option<Time>,
    pub last_error: Option<(String, Time)>,
    /// Each is shown once, and not for every pass.
    pub warned: BTreeSet<String>,
}

/// How far a lane's node is on its way out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Presence {
    #[default]
    Present,
    /// Flushed at this time in order to be terminated, and still listed as running.
    Released(Instant),
    /// No longer listed as running, and not flushed since.
    Departing,
    /// No longer listed as running, and flushed. It is pulled for as long as it answers.
    Departed,
}

impl LaneState {
    /// Whether it has been flushed on its way out. A node that `down` then fails to terminate is an
    /// ordinary one again after a while.
    pub(super) fn has_left(&self) -> bool {
        match self.presence {
            Presence::Released(time) => time.elapsed().as_secs() < 120,
            presence => presence == Presence::Departed,
        }
    }

    pub(super) fn is_listed(&self) -> bool {
        matches!(self.presence, Presence::Present | Presence::Released(_))
    }

    /// The same as `caught_up`, but finer where every change is being seen.
    pub(super) fn complete_until(&self) -> Option<Time> {
        if self.following.is_some() && self.is_surveyed && !self.look_failed {
            return Some(self.outstanding.oldest().unwrap_or_else(Time::now));
        }
        self.caught_up
    }

    pub(super) fn lag(&self) -> Option<Duration> {
        let Time(time) = self.complete_until().filter(|_| !self.has_left())?;
        Some(time.elapsed().unwrap_or_default())
    }

    pub(super) fn failed(&mut self, error: &Error) {
        self.last_error = Some((error.to_string(), Time::now()));
    }

    pub(super) fn unanswered(&mut self, error: &Error) {
        self.is_unanswered = true;
        self.failed(error);
    }
}

/// A queue, and the one pass at a time that serves it.
#[derive(Default)]
pub(super) struct Track {
    pub queue: Mutex<Queue>,
    /// Held for each pass. It is fair, so no stream of requests can starve a flush.
    pub turn: tokio::sync::Mutex<()>,
    /// Cancels the policy's pass under way, if there is one.
    running: Mutex<Cancel>,
    wake: Notify,
}

impl Track {
    /// Takes the transfers of one decision.
    fn ask<'a>(&self, transfers: impl Iterator<Item = &'a Transfer>) {
        let (forced, plain): (Vec<_>, Vec<_>) = transfers.partition(|transfer| transfer.force);
        let mut queue = self.queue.lock();
        queue.add(plain.iter().map(|transfer| transfer.request.clone()));
        for transfer in forced.iter().rev() {
            queue.add_first(transfer.request.clone());
            self.cancel_pass();
        }
        if !(plain.is_empty() && forced.is_empty()) {
            self.wake.notify_one();
        }
    }

    pub(super) fn cancel_pass(&self) {
        self.running.lock().cancel();
    }

    pub(super) fn ask_for_everything(&self) {
        self.queue.lock().add([Request::everything()]);
        self.wake.notify_one();
    }

    pub(super) fn failed(&self, request: Request, error: &Error) {
        self.queue.lock().failed(request, !error.is_incomplete(), Instant::now());
        self.wake.notify_one();
    }

    /// Waits until a request is due, and returns it with the turn to run it.
    pub(super) async fn next(&self) -> (Request, Cancel, tokio::sync::MutexGuard<'_, ()>) {
        loop {
            let turn = self.turn.lock().await;
            let until = {
                let mut queue = self.queue.lock();
                match queue.next(Instant::now()) {
                    Next::Run(request) => {
                        let cancel = Cancel::new();
                        *self.running.lock() = cancel.clone();
                        return (request, cancel, turn);
                    }
                    Next::At(time) => Some(time),
                    Next::Idle => None,
                }
            };
            drop(turn);
            match until {
                Some(time) => _ = tokio::time::timeout_at(time.into(), self.wake.notified()).await,
                None => self.wake.notified().await,
            }
        }
    }
}

impl Lane {
    /// `earlier` is how the lane stood when a process last ran it.
    pub(super) fn new(
        id: LaneId,
        link: Link,
        earlier: Option<HopStatus>,
        stop: CancellationToken,
    ) -> Arc<Self> {
        let mut state = LaneState::default();
        if let Some(earlier) = earlier {
            state.last_success = earlier.last_success;
            state.last_error = earlier.last_error.zip(earlier.last_error_at);
        }
        state.caught_up = state.last_success.or(Some(Time::now()));
        let (urgent, bulk) = Default::default();
        Arc::new(Self { id, link, urgent, bulk, state: Mutex::new(state), look_wanted: Notify::new(), stop })
    }

    /// Takes those of a decision's transfers that are for this lane.
    pub(super) fn ask(&self, transfers: &[Transfer]) {
        let own = transfers.iter().filter(|transfer| transfer.is_for(&self.id));
        for folder in own.clone().flat_map(|transfer| &transfer.request.quiet) {
            self.state.lock().outstanding.believe_still(folder);
        }
        for urgent in [true, false] {
            self.track(urgent).ask(own.clone().filter(|transfer| transfer.urgent == urgent));
        }
    }

    pub(super) fn track(&self, urgent: bool) -> &Track {
        if urgent { &self.urgent } else { &self.bulk }
    }

    pub(super) fn status(&self) -> HopStatus {
        let retrying = [&self.urgent, &self.bulk].iter().any(|track| track.queue.lock().is_failing());
        let lane = self.state.lock();
        let state = match () {
            () if lane.has_left() => HopState::Left,
            () if retrying || lane.look_failed || lane.is_unanswered => HopState::Failing,
            () if lane.source_missing => HopState::Waiting,
            () => HopState::Ok,
        };
        let (last_error, last_error_at) = lane.last_error.clone().unzip();
        // Out of sight, a node's last backlog still names what to miss. An empty one says nothing.
        let is_blind = lane.look_failed || lane.is_unanswered;
        let is_telling = |backlog: &Backlog| !is_blind || (self.id.node.is_some() && backlog.files > 0);
        let outstanding = lane.is_surveyed.then(|| lane.outstanding.backlog()).filter(is_telling);
        HopStatus {
            lane: self.id.clone(),
            state,
            last_success: lane.last_success,
            outstanding,
            last_error,
            last_error_at,
        }
    }
}

#[cfg(test)]
mod tests {
    use nodeferry_runtime::policy::{self, Action, Hop};

    use super::super::orders::Orders;
    use super::super::paths::tests::only;
    use super::*;

    fn ask(track: &Track, path: &str, force: bool) {
        let (hop, paths) = (Hop::NodeToDriver, Some(vec![path.parse().unwrap()]));
        let transfer = policy::Transfer { hop, node: None, paths, group: false, urgent: false, force };
        track.ask(Orders::new(&[Action::Transfer(transfer)], &BTreeSet::new()).unwrap().transfers.iter());
    }

    #[tokio::test]
    async fn only_a_forced_request_cancels_the_pass_under_way() {
        let track = Track::default();
        ask(&track, "running", false);
        let (_, cancel, turn) = track.next().await;
        ask(&track, "plain", false);
        assert!(!cancel.is_cancelled());
        ask(&track, "forced", true);
        assert!(cancel.is_cancelled());

        drop(turn);
        let (request, cancel, _turn) = track.next().await;
        assert_eq!((request.paths, cancel.is_cancelled()), (only(&["forced"]), false));
    }
}
