//! What is known of one hop and node.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use nodeferry_base::Error;
use nodeferry_sync::{Incarnation, Summary};

use super::moment::Now;
use super::outstanding::Outstanding;
use super::queue::Queue;
use super::sightings::Mark;
use crate::paths::Paths;
use crate::status::{Backlog, HopState, HopStatus, LaneId, Time};

/// After this long, a node that `down` flushed and then failed to terminate is an ordinary one again.
const RELEASE_LASTS: Duration = Duration::from_secs(120);

/// Names a lane for as long as it lasts. A new node with an old one's name gets another key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LaneKey(pub(super) u64);

/// A lane has a queue for each, so that a log never waits behind a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    Bulk,
    Urgent,
}

impl Priority {
    pub(crate) const ALL: [Self; 2] = [Self::Bulk, Self::Urgent];
}

/// How far a lane's node is on its way out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    Present,
    /// Flushed at this time in order to be terminated, and still listed as running.
    Released(Instant),
    /// No longer listed as running, and not flushed since.
    Departing,
    /// No longer listed as running, and flushed. It is pulled for as long as it answers.
    Departed,
}

pub(crate) struct LaneState {
    pub(crate) id: LaneId,
    /// The life of its node.
    pub(super) source: Mark,
    pub(super) presence: Presence,
    pub(super) queues: [Queue; 2],

    pub(super) outstanding: Outstanding,
    /// Whether its source is watched for changes.
    pub(super) is_followed: bool,
    /// Whether a whole look has been taken, and nothing has moved unseen since.
    pub(super) is_surveyed: bool,
    /// What the watcher has reported, and what passes have left in doubt, since the last look.
    pub(super) touched: Paths,
    pub(super) to_recheck: Paths,
    /// The tick of the watcher's latest report.
    pub(super) last_touched: u64,
    /// The ticks at which its latest passes ended, and what each was about.
    pub(super) recent_passes: VecDeque<(u64, Paths)>,
    pub(super) look_failed: bool,
    pub(super) gathering_failed: bool,
    /// What it has sent to the commits that a flush is waiting for.
    pub(super) gathered: Summary,
    /// It did not answer the last `status`, and has had no pass since.
    pub(super) is_unanswered: bool,
    pub(super) source_missing: bool,

    /// The life of its source at the first pass, and at the last flush.
    pub(super) first_incarnation: Option<Incarnation>,
    pub(super) incarnation: Option<Incarnation>,
    /// Whether the job's accounts know all of that.
    pub(super) is_accounted: bool,

    pub(super) last_success: Option<Time>,
    /// The destination holds all that was written before this.
    pub(super) caught_up: Option<Time>,
    pub(super) last_error: Option<(String, Time)>,
    /// Each is shown once, and not for every pass.
    pub(super) warned: BTreeSet<String>,
}

impl LaneState {
    /// `earlier` is how the lane stood when a process last ran it.
    pub(super) fn new(id: LaneId, source: Mark, earlier: Option<HopStatus>, now: Now) -> Self {
        let last_success = earlier.as_ref().and_then(|earlier| earlier.last_success);
        Self {
            id,
            source,
            presence: Presence::Present,
            queues: Default::default(),
            outstanding: Outstanding::default(),
            is_followed: false,
            is_surveyed: false,
            touched: Paths::default(),
            to_recheck: Paths::default(),
            last_touched: 0,
            recent_passes: VecDeque::new(),
            look_failed: false,
            gathering_failed: false,
            gathered: Summary::default(),
            is_unanswered: false,
            source_missing: false,
            first_incarnation: None,
            incarnation: None,
            is_accounted: false,
            last_success,
            caught_up: last_success.or(Some(now.wall)),
            last_error: earlier.and_then(|earlier| earlier.last_error.zip(earlier.last_error_at)),
            warned: BTreeSet::new(),
        }
    }

    pub(crate) fn queue(&mut self, priority: Priority) -> &mut Queue {
        &mut self.queues[priority as usize]
    }

    /// Whether it has been flushed on its way out.
    pub(super) fn has_left(&self, now: Now) -> bool {
        match self.presence {
            Presence::Released(time) => now.steady.saturating_duration_since(time) < RELEASE_LASTS,
            presence => presence == Presence::Departed,
        }
    }

    pub(crate) fn is_listed(&self) -> bool {
        matches!(self.presence, Presence::Present | Presence::Released(_))
    }

    /// Whether `status` can go by the watcher, and needs no look.
    pub(crate) fn knows_outstanding(&self) -> bool {
        self.is_followed && (self.is_surveyed || self.look_failed)
    }

    pub(crate) fn is_surveyed(&self) -> bool {
        self.is_surveyed
    }

    pub(crate) fn outstanding(&self) -> &Outstanding {
        &self.outstanding
    }

    /// Notes how it answered a request for its status.
    pub(crate) fn answered(&mut self, failure: Option<&Error>, now: Now) {
        self.is_unanswered = failure.is_some();
        failure
            .into_iter()
            .for_each(|error| self.failed(error, now));
    }

    /// Notes the life of its source at the end of a flush.
    pub(crate) fn flushed_from(&mut self, incarnation: Option<Incarnation>) {
        self.incarnation = incarnation;
    }

    pub(super) fn failed(&mut self, error: &Error, now: Now) {
        self.last_error = Some((error.to_string(), now.wall));
    }

    /// The same as `caught_up`, but finer where every change is being seen.
    pub(super) fn complete_until(&self, now: Now) -> Option<Time> {
        if self.is_followed && self.is_surveyed && !self.look_failed {
            return Some(self.outstanding.oldest().unwrap_or(now.wall));
        }
        self.caught_up
    }

    pub(super) fn lag(&self, now: Now) -> Option<Duration> {
        let Time(time) = self.complete_until(now).filter(|_| !self.has_left(now))?;
        Some(now.wall.0.duration_since(time).unwrap_or_default())
    }

    pub(super) fn status(&self, now: Now) -> HopStatus {
        let is_blind = self.look_failed || self.is_unanswered;
        let state = if self.has_left(now) {
            HopState::Left
        } else if is_blind || self.gathering_failed || self.queues.iter().any(Queue::is_failing) {
            HopState::Failing
        } else if self.source_missing {
            HopState::Waiting
        } else {
            HopState::Ok
        };
        // Out of sight, a node's last backlog still names what to miss. An empty one says nothing.
        let is_telling =
            |backlog: &Backlog| !is_blind || (self.id.node.is_some() && backlog.files > 0);
        let (last_error, last_error_at) = self.last_error.clone().unzip();
        HopStatus {
            lane: self.id.clone(),
            state,
            last_success: self.last_success,
            outstanding: self
                .is_surveyed
                .then(|| self.outstanding.backlog())
                .filter(is_telling),
            last_error,
            last_error_at,
        }
    }
}
