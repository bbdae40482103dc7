//! A job's decisions, as a state machine with no I/O, no locks and no clock of its own.
//!
//! Each method that takes `&mut self` is an event. It changes the state, and may leave [`Effect`]s for
//! the tasks in [`crate::job`] to carry out. Each that takes `&self` is a decision.
//!
//! | Question | Where |
//! |---|---|
//! | What is outstanding? | `outstanding`, fed by `looks` and `passes` |
//! | When does a pass run, and run again? | `queue` |
//! | What may a pass hold back, replace or delete? | `passes` |
//! | When is a checkpoint gathered, and may it be committed? | `gathering` and `ruling` |
//! | Which checkpoints on the driver are whole? | `catalog`, and `series` for those with no record |
//! | Which may be pruned? | `pruning` |
//! | Did a flush bring everything home? | `flushing` and `accounts` |
//! | Did a node leave, or was it lost? | `nodes` |

pub(crate) mod accounts;
mod catalog;
pub(crate) mod controls;
mod flushing;
pub(crate) mod gathering;
mod lane;
pub(crate) mod looks;
mod meter;
mod moment;
mod nodes;
mod outstanding;
pub(crate) mod passes;
mod pruning;
pub(crate) mod queue;
pub(crate) mod record;
pub(crate) mod rules;
pub(crate) mod ruling;
pub(crate) mod series;
pub(crate) mod sightings;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use nodeferry_runtime::policy::{self, Hop};
use nodeferry_sync::{Patterns, Recognizer, RelativePath};

pub(crate) use self::lane::{LaneKey, LaneState, Priority};
use self::meter::Meter;
pub(crate) use self::moment::{Moment, Now};
use self::rules::{Rules, Whole};
use self::sightings::Sightings;
use crate::event::Event;
use crate::orders::{Prunes, Transfer};
use crate::paths::Paths;
use crate::plan::Plan;
use crate::status::{HopState, HopStatus, JobStatus, LaneId, Time};

/// What the state asks of the tasks around it.
#[derive(Debug)]
pub(crate) enum Effect {
    /// A queue has a request.
    Serve(LaneKey, Priority),
    CancelPass(LaneKey, Priority),
    /// The lane has paths to look at.
    Look(LaneKey),
    /// The lane has changes that the policy has not heard of.
    TellChanges(LaneKey),
    Tell(policy::Event),
    Report(Event),
    Warn(String),
    /// There are checkpoints to tell the policy of, or to prune.
    Prune,
    /// A round of gathering may be due, or has ended.
    Gather,
    /// The job's record is out of date.
    Save,
}

pub(crate) struct JobState {
    plan: Arc<Plan>,
    /// Every lane that a task still holds, even if a new node has taken its name.
    lanes: BTreeMap<LaneKey, LaneState>,
    current: BTreeMap<LaneId, LaneKey>,
    /// The last word on lanes that are not running: those of an earlier process, and of nodes now gone.
    past: BTreeMap<LaneId, HopStatus>,
    rules: Arc<Rules>,
    whole: Whole,
    /// Set if the policy judges checkpoints, with the patterns that it was compiled from.
    recognizer: Option<(Patterns, Recognizer)>,
    /// The name and config of that policy, if it is built in. It judges on while its successor only fails.
    pub(crate) built_in_judge: Option<(String, serde_json::Value)>,
    /// By their paths in the root.
    pending: BTreeMap<RelativePath, gathering::Pending>,
    /// The lanes that a round is using.
    gathering: BTreeSet<LaneKey>,
    /// How many flushes are waiting for rounds.
    flushes_waiting: u32,
    catalog: catalog::Catalog,
    /// When each node was seen to go.
    departed: BTreeMap<String, Time>,
    controls: controls::Controls,
    sightings: Sightings,
    wants_changes: bool,
    /// Whether the source has ever existed, on any node.
    source_found: bool,
    /// Set while the provider cannot list the nodes.
    listing_error: Option<(String, Time)>,
    /// Where finished folders have arrived since the policy last heard what is settled.
    unsettled: Paths,
    prunes: Prunes,
    sent: Meter,
    /// Counts up, to put events in order and to name lanes.
    ticks: u64,
    effects: Vec<Effect>,
}

impl JobState {
    pub(crate) fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// Marks the start of a look or a pass, for comparing with what happens meanwhile.
    pub(crate) fn moment(&mut self, now: Now) -> Moment {
        self.ticks += 1;
        Moment {
            tick: self.ticks,
            now,
        }
    }

    pub(crate) fn lane(&self, key: LaneKey) -> &LaneState {
        &self.lanes[&key]
    }

    /// None if no task holds the lane any more.
    pub(crate) fn id_of(&self, key: LaneKey) -> Option<&LaneId> {
        self.lanes.get(&key).map(|lane| &lane.id)
    }

    pub(crate) fn lane_mut(&mut self, key: LaneKey) -> &mut LaneState {
        self.lanes
            .get_mut(&key)
            .unwrap_or_else(|| unreachable!("a lane's state lasts as long as its key is held"))
    }

    /// The lanes that are in force, in the order of their names.
    pub(crate) fn lanes(&self) -> impl Iterator<Item = (LaneKey, &LaneState)> {
        self.current.values().map(|&key| (key, self.lane(key)))
    }

    /// Those of them whose nodes the provider lists as running.
    pub(crate) fn listed_lanes(&self) -> impl Iterator<Item = (LaneKey, &LaneState)> {
        self.lanes().filter(|(_, lane)| lane.is_listed())
    }

    pub(crate) fn upload(&self) -> Option<LaneKey> {
        self.current
            .get(&LaneId {
                hop: Hop::DriverToBucket,
                node: None,
            })
            .copied()
    }

    pub(crate) fn rules(&self) -> &Arc<Rules> {
        &self.rules
    }

    pub(crate) fn wants_changes(&self) -> bool {
        self.wants_changes
    }

    /// A session of a policy has begun. What the last one wanted pruned stays.
    pub(crate) fn policy_started(&mut self, wants_changes: bool) {
        self.wants_changes = wants_changes;
        self.prunes.clear();
    }

    /// Tells a new session, which knows nothing yet, of every node and all that is outstanding.
    pub(crate) fn brief_policy(&mut self) {
        let nodes = self.current.keys().filter_map(|lane| lane.node.clone());
        self.effects
            .extend(nodes.map(policy::Event::NodeJoined).map(Effect::Tell));
        for key in Vec::from_iter(self.current.values().copied()) {
            self.lane_mut(key).outstanding.retell(&Paths::All);
            self.effects.push(Effect::TellChanges(key));
        }
        self.unsettle(Paths::All);
    }

    pub(crate) fn set_rules(&mut self, rules: Arc<Rules>) {
        self.rules = rules;
    }

    /// Takes the transfers of one decision of the policy's.
    pub(crate) fn order_transfers(&mut self, transfers: &[Transfer], now: Now) {
        for (id, key) in self
            .current
            .clone()
            .into_iter()
            .filter(|_| !transfers.is_empty())
        {
            let mut own: Vec<_> = transfers
                .iter()
                .filter(|transfer| transfer.is_for(&id))
                .collect();
            own.retain(|Transfer { request, .. }| {
                !self.notice_hinted(key, &(&request.groups | &request.quiet), now)
            });
            let own = own.into_iter();
            let Some(lane) = self.lanes.get_mut(&key) else {
                continue;
            };
            for folder in own.clone().flat_map(|transfer| &transfer.request.quiet) {
                lane.outstanding.believe_still(folder);
            }
            for priority in Priority::ALL {
                let own = own
                    .clone()
                    .filter(|transfer| transfer.urgent == (priority == Priority::Urgent));
                let (forced, plain): (Vec<_>, Vec<_>) = own.partition(|transfer| transfer.force);
                let queue = lane.queue(priority);
                queue.add(plain.iter().map(|transfer| transfer.request.clone()));
                forced
                    .iter()
                    .rev()
                    .for_each(|transfer| queue.add_first(transfer.request.clone()));
                self.effects
                    .extend((!forced.is_empty()).then_some(Effect::CancelPass(key, priority)));
                self.effects.extend(
                    (forced.len() + plain.len() > 0).then_some(Effect::Serve(key, priority)),
                );
            }
        }
    }

    /// All of the job's status but what only its policy and its controller know.
    pub(crate) fn status(&self, now: Now) -> JobStatus {
        let lag = self.lanes().filter_map(|(_, lane)| lane.lag(now)).max();
        JobStatus {
            job: self.plan.name().to_owned(),
            hops: self.hops(now).into_iter().chain(self.unlisted()).collect(),
            source_found: self.source_found,
            lag_seconds: lag.map(|lag| lag.as_millis() as f64 / 1e3),
            checkpoints: self.newest_checkpoints(now),
            waiting: self.waiting(),
            skipped: self.skipped(),
            sent_files: self.sent.files,
            sent_bytes: self.sent.bytes,
            bytes_per_second: self.sent.rate(now.steady).round() as u64,
            ..JobStatus::default()
        }
    }

    fn hops(&self, now: Now) -> Vec<HopStatus> {
        let mut hops = self.past.clone();
        for (_, lane) in self.lanes() {
            hops.entry(lane.id.clone())
                .or_insert_with(|| lane.status(now));
        }
        hops.into_values().collect()
    }

    /// Stands for the nodes that may have come since the provider last answered.
    fn unlisted(&self) -> Option<HopStatus> {
        let (error, time) = self.listing_error.clone()?;
        Some(HopStatus {
            lane: LaneId {
                hop: self.plan.first_hop(),
                node: None,
            },
            state: HopState::Failing,
            last_success: None,
            outstanding: None,
            last_error: Some(error),
            last_error_at: Some(time),
        })
    }

    /// Returns the root's name for one of a lane's paths.
    fn in_root(&self, key: LaneKey, path: &RelativePath) -> Option<RelativePath> {
        match &self.lane(key).id.node {
            Some(node) => self.plan.in_root(node, path),
            None => Some(path.clone()),
        }
    }

    /// Returns a lane's name for a path of the root, if the path concerns it.
    pub(crate) fn on_lane(&self, key: LaneKey, path: &RelativePath) -> Option<RelativePath> {
        match &self.lane(key).id.node {
            Some(node) => self.plan.on_node(node, path),
            None => Some(path.clone()),
        }
    }
}
