//! Plays the host's part in one job: keeps what is outstanding, and ends each pass that is asked for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nodeferry_jobs::rehearsal::{self, BATCH};
use nodeferry_runtime::policy::{
    Action, Change, Changes, Event, Hold, Hop, Job, JobPath, Pass, Place, Reach, Transfer,
};
use nodeferry_runtime::{NodeId, Policy};

use crate::check::{Checked, Miss, require};

/// Timers are counted, not hours, so that a policy may wait for as long as its config says.
const MOST_TIMERS: usize = 2000;
/// How many passes may be asked for in answer to those that moved nothing, before one moves something.
const MOST_IDLE_PASSES: usize = 100;

type Lane = (Hop, Option<NodeId>);

/// The first lapse of each kind that belongs to no one timeline.
#[derive(Default)]
pub(super) struct Habits {
    pub restless: Option<String>,
    pub fickle: Option<String>,
}

pub(super) struct Simulation<'a> {
    policy: &'a Policy,
    job: &'a Job,
    habits: &'a mut Habits,
    pub now: SystemTime,
    /// Whether each call is made twice, and the answers compared.
    pub repeats: bool,
    /// How many of the next passes fail before they succeed.
    pub failures: usize,
    /// The holds in force, and each path that has been pruned or asked for as a group.
    pub holds: Vec<Hold>,
    pub pruned: Vec<JobPath>,
    pub grouped: Vec<JobPath>,
    /// A folder that only a transfer of it as a group can move.
    pub held: Option<JobPath>,
    remembered: Arc<[u8]>,
    state: Vec<u8>,
    wake_at: Option<SystemTime>,
    joined: BTreeSet<NodeId>,
    /// By lane and path.
    outstanding: BTreeMap<Lane, BTreeMap<Vec<u8>, Change>>,
    asked: VecDeque<Transfer>,
}

pub(super) fn dawn() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_700_000_000)
}

pub(super) fn has_nodes(hop: Hop) -> bool {
    matches!(hop, Hop::NodeToDriver | Hop::DriverToNode)
}

impl<'a> Simulation<'a> {
    pub(super) fn new(policy: &'a Policy, job: &'a Job, habits: &'a mut Habits) -> Self {
        let outstanding = job.hops.iter().filter(|hop| !has_nodes(**hop));
        let outstanding = outstanding
            .map(|hop| ((*hop, None), BTreeMap::new()))
            .collect();
        let (state, wake_at, joined, asked) = Default::default();
        let now = dawn();
        Self {
            policy,
            job,
            habits,
            now,
            repeats: true,
            failures: 0,
            holds: Vec::new(),
            pruned: Vec::new(),
            grouped: Vec::new(),
            held: None,
            remembered: Arc::default(),
            state,
            wake_at,
            joined,
            outstanding,
            asked,
        }
    }

    pub(super) fn starts_at_nodes_with_judge(&self) -> bool {
        self.job.hops.contains(&Hop::NodeToDriver)
            && !self.policy.plugin().optional_interfaces().is_empty()
    }

    /// Whether it may prune anywhere but on the nodes, where the newest checkpoint may go too.
    pub(super) fn may_lose_last_copy(&self) -> bool {
        self.job.may_prune.iter().any(|place| *place != Place::Node)
            && self.job.hops.first() == Some(&Hop::NodeToDriver)
    }

    pub(super) fn hears_of_settled_folders(&self) -> bool {
        self.policy.wants_changes() && !self.job.may_prune.is_empty()
    }

    /// Begins a session as the host does: with empty state, then every node, then all that is outstanding.
    pub(super) async fn start(&mut self) -> Checked {
        self.state.clear();
        self.asked.clear();
        self.tell(Event::Start).await?;
        let lanes = self.outstanding.clone();
        for node in lanes.keys().filter_map(|(_, node)| node.clone()) {
            self.tell(Event::NodeJoined(node)).await?;
        }
        for (lane, changes) in lanes {
            self.change(lane, changes.into_values().collect()).await?;
        }
        Ok(())
    }

    /// Does nothing in a job with no nodes.
    pub(super) async fn join(&mut self, name: &str) -> Checked {
        let Some(hop) = self.job.hops.iter().find(|hop| has_nodes(**hop)) else {
            return Ok(());
        };
        let node: NodeId = name.parse()?;
        self.joined.insert(node.clone());
        self.outstanding
            .insert((*hop, Some(node.clone())), BTreeMap::new());
        self.tell(Event::NodeJoined(node)).await
    }

    /// The host flushes a node that leaves, so nothing of it stays outstanding.
    pub(super) async fn leave(&mut self, name: &str) -> Checked {
        let node: NodeId = name.parse()?;
        self.outstanding
            .retain(|lane, _| lane.1.as_ref() != Some(&node));
        self.tell(Event::NodeLeaving(node)).await
    }

    /// Changes files at every source of the first hop.
    pub(super) async fn write(&mut self, changes: &[Change]) -> Checked {
        let first = self
            .outstanding
            .keys()
            .filter(|(hop, _)| self.job.hops.first() == Some(hop));
        for lane in first.cloned().collect::<Vec<_>>() {
            self.change(lane, changes.to_vec()).await?;
        }
        Ok(())
    }

    /// The host copies everything, whatever the answer.
    pub(super) async fn flush(&mut self) -> Checked {
        self.tell(Event::Flush).await?;
        let all = |&hop| Transfer {
            hop,
            node: None,
            paths: None,
            group: false,
            urgent: false,
            force: false,
        };
        self.asked.extend(self.job.hops.iter().map(all));
        self.run_passes().await
    }

    /// Runs passes and timers until nothing is outstanding.
    pub(super) async fn settle(&mut self) -> Checked {
        let began = self.now;
        let mut timers = 0;
        loop {
            self.run_passes().await?;
            let waiting = self
                .outstanding
                .iter()
                .find_map(|(lane, changes)| Some((lane.0, changes.values().next()?)));
            let Some((hop, change)) = waiting else {
                return Ok(());
            };
            let neglect = format!("it has not asked for {:.80} on {hop}", change.path);
            let due = self
                .wake_at
                .ok_or_else(|| Miss::Broken(format!("{neglect}, and has set no timer")))?;
            require(timers < MOST_TIMERS, || {
                let waited = Duration::from_secs(
                    self.now.duration_since(began).unwrap_or_default().as_secs(),
                );
                format!(
                    "{neglect} after {timers} timers and {}",
                    humantime::format_duration(waited)
                )
            })?;
            timers += 1;
            // A long wait is the same call over and over.
            self.repeats &= timers < 50;
            self.wake(due).await?;
        }
    }

    /// Lets a few timers pass with nothing to do.
    pub(super) async fn idle(&mut self) -> Checked {
        for _ in 0..3 {
            let Some(due) = self.wake_at else { break };
            self.wake(due).await?;
            self.run_passes().await?;
        }
        Ok(())
    }

    pub(super) async fn tell(&mut self, event: Event) -> Checked {
        self.now += Duration::from_millis(1);
        let during = |miss: Miss| miss.during(format!("at `{}`", name(&event)));
        let reach = Reach {
            remembered: self.remembered.clone(),
            ..Reach::default()
        };
        let decide = || {
            self.policy
                .decide(self.job, &self.state, self.now, &event, &reach)
        };
        let decision = decide().await.map_err(|error| during(error.into()))?;
        if self.repeats && self.habits.fickle.is_none() && decide().await.as_ref() != Ok(&decision)
        {
            self.habits.fickle = Some(format!(
                "it gave two answers to one `{}`. Use `now` for the time, and nothing random, such as the order \
                 of a hash map",
                name(&event)
            ));
        }
        rehearsal::vet(&decision, &self.joined).map_err(|error| during(error.into()))?;
        (self.state, self.wake_at) = (decision.state, decision.wake_at);
        if let Some(value) = decision.controls.remembered {
            self.remembered = value.into();
        }
        for action in decision.actions {
            match action {
                Action::Transfer(transfer) if transfer.paths == Some(Vec::new()) => {}
                Action::Transfer(transfer) => {
                    self.grouped.extend(
                        transfer
                            .paths
                            .iter()
                            .flatten()
                            .filter(|_| transfer.group)
                            .cloned(),
                    );
                    self.asked.push_back(transfer);
                }
                Action::Hold(hold) => self.holds.push(hold),
                Action::Prune(prune) => self.pruned.extend(prune.paths),
            }
        }
        Ok(())
    }

    async fn wake(&mut self, due: SystemTime) -> Checked {
        self.now = self.now.max(due);
        self.tell(Event::Timer).await?;
        if self.wake_at.is_some_and(|next| next <= self.now) {
            let lapse = "its answer to `timer` has a `wake-at` that is not after `now`";
            self.habits.restless.get_or_insert_with(|| lapse.to_owned());
            // As the host slows such a policy down.
            self.now += Duration::from_secs(1);
        }
        Ok(())
    }

    async fn change(&mut self, lane: Lane, changes: Vec<Change>) -> Checked {
        let by_path = changes
            .iter()
            .map(|change| (change.path.as_bytes().to_vec(), change.clone()));
        self.outstanding
            .entry(lane.clone())
            .or_default()
            .extend(by_path);
        let mut batches = changes.chunks(BATCH);
        while let Some(batch) = batches.next().filter(|_| self.policy.wants_changes()) {
            let hop = lane.0;
            let node = lane.1.clone();
            let more = batches.len() > 0;
            self.tell(Event::Changed(Changes {
                hop,
                node,
                changes: batch.to_vec(),
                more,
            }))
            .await?;
        }
        Ok(())
    }

    pub(super) async fn run_passes(&mut self) -> Checked {
        let mut idle = 0;
        while let Some(transfer) = self.asked.pop_front() {
            let is_meant = |(hop, node): &&Lane| {
                *hop == transfer.hop
                    && (node.is_none() || transfer.node.is_none() || *node == transfer.node)
            };
            for lane in self
                .outstanding
                .keys()
                .filter(is_meant)
                .cloned()
                .collect::<Vec<_>>()
            {
                let queued = self.asked.len();
                let moved = self.pass(lane, &transfer).await?;
                idle = if moved {
                    0
                } else {
                    idle + self.asked.len() - queued
                };
                require(idle < MOST_IDLE_PASSES, || {
                    "it answers each finished pass by asking for another, without end".to_owned()
                })?;
            }
        }
        Ok(())
    }

    /// Returns whether it moved anything.
    async fn pass(&mut self, lane: Lane, transfer: &Transfer) -> Checked<bool> {
        let hop = lane.0;
        let paths = transfer.paths.clone();
        let pass = Pass {
            hop,
            node: lane.1.clone(),
            paths,
            groups: Vec::new(),
            files: 0,
            bytes: 0,
            error: None,
        };
        if self.failures > 0 {
            self.failures -= 1;
            let error = Some("the connection was lost".to_owned());
            self.tell(Event::PassFailed(Pass {
                error,
                ..pass.clone()
            }))
            .await?;
        }
        let outstanding = self.outstanding.entry(lane).or_default();
        let held = self
            .held
            .clone()
            .filter(|folder| !self.grouped.contains(folder));
        let held = take(outstanding, Some(held.as_slice()));
        let moved = take(outstanding, transfer.paths.as_deref());
        outstanding.extend(
            held.into_iter()
                .map(|change| (change.path.as_bytes().to_vec(), change)),
        );
        let groups = transfer
            .paths
            .clone()
            .filter(|_| transfer.group)
            .unwrap_or_default();
        let bytes = moved
            .iter()
            .fold(0u64, |sum, change| sum.saturating_add(change.size));
        let files = moved.len() as u64;
        if let Some(next) = self
            .job
            .hops
            .iter()
            .skip_while(|earlier| **earlier != hop)
            .nth(1)
        {
            self.change((*next, None), moved).await?;
        }
        self.tell(Event::PassFinished(Pass {
            groups,
            files,
            bytes,
            ..pass
        }))
        .await?;
        Ok(files > 0)
    }
}

/// Removes the changes that a transfer of `paths` covers. The folders above a path come with it.
fn take(outstanding: &mut BTreeMap<Vec<u8>, Change>, paths: Option<&[JobPath]>) -> Vec<Change> {
    let Some(paths) = paths else {
        return std::mem::take(outstanding).into_values().collect();
    };
    let mut taken = Vec::new();
    for path in paths.iter().map(JobPath::as_bytes) {
        let ends = (0..=path.len()).filter(|end| path.get(*end).is_none_or(|byte| *byte == b'/'));
        taken.extend(ends.filter_map(|end| outstanding.remove(&path[..end])));
        // `0` is the byte after `/`.
        let inside = [path, b"/"].concat()..[path, b"0"].concat();
        taken.extend(
            outstanding
                .extract_if(inside, |_, _| true)
                .map(|(_, change)| change),
        );
    }
    taken
}

fn name(event: &Event) -> &'static str {
    match event {
        Event::Start => "start",
        Event::Timer => "timer",
        Event::Changed(_) => "changed",
        Event::Settled(_) => "settled",
        Event::NodeJoined(_) => "node-joined",
        Event::NodeLeaving(_) => "node-leaving",
        Event::Hint(_) => "hint",
        Event::PassFinished(_) => "pass-finished",
        Event::PassFailed(_) => "pass-failed",
        Event::Flush => "flush",
    }
}
