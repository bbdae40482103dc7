//! The checkpoints that nodes have something new of, and when each is looked at again.
//!
//! A round lists some of them on the nodes, has the policy judge them, and commits those that are whole.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use nodeferry_base::Error;
use nodeferry_cluster::checkpoints::{Committed, step};
use nodeferry_sync::{Change, ChangeKind, Patterns, Recognizer, RelativePath, Summary};

use super::passes::PassResult;
use super::queue::{PassRequest, backoff};
use super::ruling::Shape;
use super::{Effect, JobState, LaneKey, Moment, Now};
use crate::event::Event;
use crate::paths::Paths;
use crate::status::Waiting;

/// Between a change and the round that it calls for, so that a writer does not keep every node scanning.
const DEBOUNCE: Duration = Duration::from_millis(50);
/// Closing a file changes nothing that a look could see, so one that is open is asked about this often.
const WHILE_OPEN: Duration = Duration::from_millis(250);
/// Small checkpoints share a round, up to these amounts. A large one has its own, so that it is not kept waiting.
const MOST_IN_A_ROUND: usize = 256;
const MOST_SHARED_BYTES: u64 = 64 << 20;
const MOST_BESIDE: usize = 64;

/// A checkpoint that waits for its commit.
#[derive(Default)]
pub(super) struct Pending {
    /// The lanes that have something new of it.
    pub(super) lanes: BTreeSet<LaneKey>,
    hinted: BTreeSet<LaneKey>,
    due: Option<Instant>,
    is_running: bool,
    failures: u32,
    /// The tick at which the last round that has ended began.
    judged: u64,
    pub(super) delay: Option<Delay>,
}

/// Why a round has not committed a checkpoint.
#[derive(Clone, Debug, Default)]
pub(crate) struct Delay {
    pub(crate) reason: String,
    /// When time alone may change that.
    pub(crate) until: Option<SystemTime>,
    pub(crate) is_open: bool,
    /// Whether it is one file.
    pub(crate) is_single: bool,
    /// A checkpoint, by its path in the root, whose commit may change that.
    pub(crate) awaits: Option<RelativePath>,
    pub(crate) shape: Shape,
}

/// One checkpoint of a round.
#[derive(Clone)]
pub(crate) struct Subject {
    pub(crate) in_root: RelativePath,
    /// By the nodes' name for it.
    pub(crate) path: RelativePath,
    pub(crate) hinted: BTreeSet<LaneKey>,
    pub(crate) committed: Option<Arc<Committed>>,
    pub(crate) previous: Option<Arc<Committed>>,
    pub(crate) beside: Vec<RelativePath>,
    /// How many nodes could have a part.
    pub(crate) nodes: u32,
}

/// Checkpoints that share a folder on the driver, and are gathered together.
pub(crate) struct Round {
    pub(crate) subjects: Vec<Subject>,
    /// The lanes that are known to have a part. No other round uses these meanwhile.
    pub(crate) lanes: BTreeSet<LaneKey>,
    /// The other lanes that could have one.
    pub(crate) others: Vec<LaneKey>,
    /// Whether a flush waits for it.
    pub(crate) is_urgent: bool,
    began: Moment,
}

/// What a round came to for one of its subjects.
pub(crate) enum Fate {
    /// Nothing of it is outstanding now. With its commit, if this round made one.
    Home(Option<Committed>),
    Delayed(Delay),
}

/// What a round did.
#[derive(Default)]
pub(crate) struct RoundResult {
    /// By path in the root. A subject that is missing has met the error.
    pub(crate) fates: BTreeMap<RelativePath, Fate>,
    /// Its `groups` are the checkpoints that the lane had a part in.
    pub(crate) sent: BTreeMap<LaneKey, Summary>,
    /// With the lane that is to blame, if one is.
    pub(crate) error: Option<(Option<LaneKey>, Error)>,
}

pub(crate) enum NextRound {
    Run(Round),
    At(Instant),
    Idle,
}

impl Pending {
    fn due_by(&mut self, time: Instant) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }
}

impl JobState {
    pub(crate) fn gathers(&self) -> bool {
        self.recognizer.is_some()
    }

    pub(crate) fn recognizer(&self) -> Option<&Recognizer> {
        self.recognizer.as_ref().map(|(_, recognizer)| recognizer)
    }

    /// With none, passes copy checkpoints like any other files.
    pub(crate) fn set_recognizer(&mut self, recognizer: Option<(Patterns, Recognizer)>, now: Now) {
        if self.recognizer.as_ref().map(|it| &it.0) != recognizer.as_ref().map(|it| &it.0) {
            self.recognizer = recognizer;
            self.recognize_committed();
            self.effects.push(Effect::Save);
            for key in Vec::from_iter(self.current.values().copied()) {
                self.announce(key, |outstanding| outstanding.retell(&Paths::All));
            }
        }
        if !self.gathers() {
            self.pending.clear();
        }
        self.reconsider_all(now);
    }

    fn is_gathered_from(&self, key: LaneKey) -> bool {
        self.gathers() && self.lane(key).id.hop.is_from_nodes()
    }

    /// Returns the changes that the policy has not heard of. They count as heard from now on.
    pub(crate) fn take_untold(&mut self, key: LaneKey, now: Now) -> Vec<Change> {
        self.notice_checkpoints(key, now);
        self.lane_mut(key).outstanding.take_untold()
    }

    /// Takes the news of checkpoints out of what the policy is to hear, and has those gathered.
    pub(super) fn notice_checkpoints(&mut self, key: LaneKey, now: Now) {
        if !self.is_gathered_from(key) {
            return;
        }
        let folders = self
            .lane(key)
            .outstanding
            .untold()
            .filter(|change| change.kind == ChangeKind::Folder);
        for folder in Vec::from_iter(folders.map(|change| change.path.clone())) {
            self.notice_container(key, &folder);
        }
        let present = self
            .lane(key)
            .outstanding
            .untold()
            .filter(|change| change.kind != ChangeKind::Removed);
        let present: Vec<_> = present
            .map(|change| (change.path.clone(), change.kind == ChangeKind::Folder))
            .collect();
        for (path, _) in &present {
            if let Some(folder) = self.recognizer().and_then(|it| it.signed_by(path)) {
                self.learn(key, &folder, Recognizer::learn_series);
            }
        }
        for (path, is_folder) in present {
            if let Some(checkpoint) = self.recognizer().and_then(|it| it.around(&path, is_folder)) {
                self.lane_mut(key).outstanding.mark_told(&path);
                self.notice(key, &checkpoint, now);
            }
        }
    }

    /// If `folder` shows the one above it to be no checkpoint, the policy is to hear of what else is in that.
    fn notice_container(&mut self, key: LaneKey, folder: &RelativePath) {
        let in_root = self.in_root(key, folder);
        let Some((_, recognizer)) = &mut self.recognizer else {
            return;
        };
        let container = recognizer.learn_container(folder);
        in_root
            .iter()
            .for_each(|folder| _ = recognizer.learn_container(folder));
        for key in Vec::from_iter(
            self.current
                .values()
                .copied()
                .filter(|_| container.is_some()),
        ) {
            self.announce(key, |outstanding| {
                outstanding.retell(&container.iter().cloned().collect())
            });
        }
    }

    fn learn(
        &mut self,
        key: LaneKey,
        folder: &RelativePath,
        learn: fn(&mut Recognizer, &RelativePath),
    ) {
        let in_root = self.in_root(key, folder);
        if let Some((_, recognizer)) = &mut self.recognizer {
            in_root
                .iter()
                .chain([folder])
                .for_each(|path| learn(recognizer, path));
        }
    }

    fn notice(
        &mut self,
        key: LaneKey,
        checkpoint: &RelativePath,
        now: Now,
    ) -> Option<&mut Pending> {
        let pending = self
            .pending
            .entry(self.in_root(key, checkpoint)?)
            .or_default();
        pending.lanes.insert(key);
        if pending.due.is_none_or(|due| due > now.steady + DEBOUNCE) {
            pending.due = Some(now.steady + DEBOUNCE);
            self.effects.push(Effect::Gather);
        }
        Some(pending)
    }

    /// A pass has left these where they are.
    pub(super) fn notice_held(&mut self, key: LaneKey, held: &[RelativePath], now: Now) {
        for path in held
            .iter()
            .filter(|_| self.is_gathered_from(key))
            .collect::<Vec<_>>()
        {
            let is_checkpoint = self
                .recognizer()
                .is_some_and(|it| it.matches(path, true) || it.matches(path, false));
            let is_watched = self.lane(key).is_followed
                && self
                    .in_root(key, path)
                    .and_then(|path| self.pending.get(&path))
                    .is_some_and(|it| it.lanes.contains(&key));
            // Where nothing is watched, it may be a folder that only this pass has seen the sign of.
            if !is_watched && (is_checkpoint || !self.lane(key).is_followed) {
                self.notice(key, path, now);
            }
        }
    }

    /// The policy has called these folders finished. Returns false if a pass is to copy them.
    pub(super) fn notice_hinted(
        &mut self,
        key: LaneKey,
        folders: &BTreeSet<RelativePath>,
        now: Now,
    ) -> bool {
        if folders.is_empty() || !self.is_gathered_from(key) {
            return false;
        }
        for folder in folders {
            self.learn(key, folder, Recognizer::learn);
            let checkpoint = self
                .recognizer()
                .and_then(|it| it.around(folder, true))
                .unwrap_or(folder.clone());
            if let Some(pending) = self
                .notice(key, &checkpoint, now)
                .filter(|_| checkpoint == *folder)
            {
                pending.hinted.insert(key);
            }
        }
        true
    }

    /// A file that goes from a checkpoint is no news to a look, but may be to the policy.
    pub(super) fn reconsider_touched(&mut self, key: LaneKey, touched: &Paths, now: Now) {
        let waiting = self
            .pending
            .iter()
            .filter(|(_, it)| it.delay.is_some() && it.lanes.contains(&key));
        let on_lane = waiting.filter_map(|(path, _)| self.on_lane(key, path));
        for path in
            Vec::from_iter(on_lane.filter(|path| touched.covers(path) || touched.leads_into(path)))
        {
            self.notice(key, &path, now);
        }
    }

    pub(super) fn reconsider_all(&mut self, now: Now) {
        self.pending
            .values_mut()
            .for_each(|pending| pending.due_by(now.steady));
        self.effects.push(Effect::Gather);
    }

    /// Returns the round for the newest checkpoint that is due, and whose nodes no other round is using.
    pub(crate) fn next_round(&mut self, now: Now) -> NextRound {
        let current: BTreeSet<_> = self.current.values().copied().collect();
        self.pending.retain(|_, pending| {
            pending.lanes.retain(|key| current.contains(key));
            pending.is_running || !pending.lanes.is_empty()
        });
        let free = self
            .pending
            .iter()
            .filter(|(_, it)| !it.is_running && it.lanes.is_disjoint(&self.gathering));
        let (mut due, later): (Vec<_>, Vec<_>) =
            free.partition(|(_, it)| it.due.is_some_and(|due| due <= now.steady));
        // Folders first: a node may have thousands of files that are named like checkpoints.
        let is_file = |path| self.recognizer().is_some_and(|it| it.matches(path, false));
        due.sort_by_cached_key(|(path, _)| (is_file(path), std::cmp::Reverse(step(path.name()))));
        let Some(lanes) = due.first().map(|(_, newest)| newest.lanes.clone()) else {
            return later
                .iter()
                .filter_map(|(_, it)| it.due)
                .min()
                .map_or(NextRound::Idle, NextRound::At);
        };

        let mut subjects = Vec::new();
        let mut bytes = 0u64;
        for (in_root, pending) in due.into_iter().filter(|(_, it)| it.lanes.is_subset(&lanes)) {
            let Some(subject) = self.subject(in_root, pending) else {
                continue;
            };
            let sizes = pending
                .lanes
                .iter()
                .map(|&key| self.lane(key).outstanding.bytes_within(&subject.path));
            bytes = sizes.fold(bytes, u64::saturating_add);
            if !subjects.is_empty()
                && (bytes > MOST_SHARED_BYTES || subjects.len() == MOST_IN_A_ROUND)
            {
                break;
            }
            subjects.push(subject);
        }
        let is_urgent = self.flushes_waiting > 0;
        let could_have = |(key, lane): &(LaneKey, &super::LaneState)| {
            let shares_folder = lane.id.hop.is_from_nodes() && self.plan.depth_of_nodes() == 0;
            shares_folder && !lanes.contains(key) && (is_urgent || !lane.look_failed)
        };
        let others = self
            .lanes()
            .filter(could_have)
            .map(|(key, _)| key)
            .collect();
        for subject in &subjects {
            let pending = self.pending.entry(subject.in_root.clone()).or_default();
            pending.is_running = true;
            pending.due = None;
        }
        self.gathering.extend(&lanes);
        NextRound::Run(Round {
            subjects,
            lanes,
            others,
            is_urgent,
            began: self.moment(now),
        })
    }

    fn subject(&self, in_root: &RelativePath, pending: &Pending) -> Option<Subject> {
        let key = *pending.lanes.first()?;
        let after = self
            .pending
            .range(in_root..)
            .skip(1)
            .take(MOST_BESIDE)
            .map(|(path, _)| path);
        let beside = after
            .filter(|path| path.parent() == in_root.parent())
            .filter_map(|path| self.on_lane(key, path));
        Some(Subject {
            in_root: in_root.clone(),
            path: self.on_lane(key, in_root)?,
            hinted: pending.hinted.clone(),
            committed: self.catalog.get(in_root).cloned(),
            previous: self.catalog.before(in_root).first().copied().cloned(),
            beside: beside.collect(),
            nodes: if self.plan.depth_of_nodes() > 0 {
                1
            } else {
                self.current.keys().filter(|id| id.node.is_some()).count() as u32
            },
        })
    }

    pub(crate) fn round_ended(&mut self, round: Round, mut result: RoundResult, now: Now) {
        self.gathering.retain(|key| !round.lanes.contains(key));
        let mut parents = BTreeSet::new();
        for subject in &round.subjects {
            let fate = result.fates.remove(&subject.in_root);
            parents.extend(matches!(fate, Some(Fate::Home(_))).then(|| subject.in_root.parent()));
            self.settle_subject(subject, fate, round.began, now);
        }
        // A pointer may go now, and a later step may have been compared with an older one.
        let beside = self.pending.iter_mut().filter(|(path, it)| {
            (it.delay.is_some() || it.is_running) && parents.contains(&path.parent())
        });
        beside.for_each(|(_, pending)| pending.due_by(now.steady));
        for (key, summary) in result.sent {
            self.report_sent(key, summary, round.began, now);
        }
        for &key in round
            .lanes
            .iter()
            .filter(|key| self.lanes.contains_key(key))
            .collect::<Vec<_>>()
        {
            self.lane_mut(key).gathering_failed = false;
        }
        if let Some((blamed, error)) = result.error {
            let blamed = blamed
                .or(round.lanes.first().copied())
                .filter(|key| self.lanes.contains_key(key));
            if let Some(key) = blamed {
                self.lane_mut(key).gathering_failed = true;
                let failed = PassResult {
                    summary: Summary::default(),
                    source_missing: false,
                    error: Some(error),
                };
                self.pass_ended(key, &PassRequest::default(), round.began, &failed, now);
            }
        }
        self.effects.push(Effect::Gather);
    }

    fn settle_subject(
        &mut self,
        Subject { in_root, path, .. }: &Subject,
        fate: Option<Fate>,
        began: Moment,
        now: Now,
    ) {
        let Some(pending) = self.pending.get_mut(in_root) else {
            return;
        };
        pending.is_running = false;
        pending.judged = began.tick;
        pending.failures = if fate.is_some() {
            0
        } else {
            pending.failures.saturating_add(1)
        };
        match fate {
            None => {
                pending.delay = None;
                pending.due = Some(now.steady + backoff(pending.failures));
            }
            Some(Fate::Delayed(delay)) => {
                let wait = delay.until.map(|time| {
                    time.duration_since(now.wall.0)
                        .unwrap_or_default()
                        .max(DEBOUNCE)
                });
                let wait = wait
                    .into_iter()
                    .chain(delay.is_open.then_some(WHILE_OPEN))
                    .min();
                wait.and_then(|wait| now.steady.checked_add(wait))
                    .into_iter()
                    .for_each(|time| pending.due_by(time));
                let awaited = delay.awaits.clone();
                pending.delay = Some(delay);
                // The pointer may be all that its checkpoint was waiting for.
                let awaited = awaited.and_then(|path| self.pending.get_mut(&path));
                awaited
                    .filter(|it| it.delay.as_ref().is_none_or(|delay| delay.awaits.is_none()))
                    .into_iter()
                    .for_each(|it| it.due_by(now.steady));
            }
            Some(Fate::Home(committed)) => {
                let lanes = pending.lanes.clone();
                pending.delay = None;
                if pending.due.is_none() {
                    self.pending.remove(in_root);
                } else if committed.is_some() {
                    pending.hinted.clear();
                }
                for key in lanes
                    .into_iter()
                    .filter(|key| self.lanes.contains_key(key))
                    .collect::<Vec<_>>()
                {
                    let affected = self
                        .lane(key)
                        .outstanding
                        .affected_by(&Paths::from_iter([path.clone()]));
                    self.recheck(key, affected);
                }
                committed
                    .into_iter()
                    .for_each(|committed| self.take_in_commit(committed));
            }
        }
    }

    fn take_in_commit(&mut self, committed: Committed) {
        let listed = committed.listed();
        self.effects.push(Effect::Report(Event::Committed {
            job: self.plan.name().to_owned(),
            path: listed.path,
            step: listed.step,
            state: listed.state,
            nodes: listed.nodes,
            files: listed.files,
            bytes: listed.bytes,
        }));
        let path = committed.path.clone();
        self.enter_in_catalog(committed);
        self.recheck_rotated(&path);
        let parent = path
            .parent()
            .map_or(Paths::All, |parent| Paths::from_iter([parent]));
        self.unsettle(self.with_other_nodes(parent));
        if let Some(upload) = self.upload() {
            self.recheck(upload, Paths::from_iter([path]));
        }
    }

    /// The steps before a new commit may have been deleted at their sources, and may follow them now.
    fn recheck_rotated(&mut self, committed: &RelativePath) {
        if !self.plan.options.delete {
            return;
        }
        let Some(previous) = self
            .catalog
            .before(committed)
            .first()
            .map(|it| it.path.clone())
        else {
            return;
        };
        for key in Vec::from_iter(self.current.values().copied()) {
            if let Some(path) = self
                .on_lane(key, &previous)
                .filter(|_| self.is_gathered_from(key))
            {
                self.recheck(key, Paths::from_iter([path]));
            }
            self.remind_of_removals(key);
        }
    }

    /// What a lane has sent to a commit counts as a pass of its own.
    fn report_sent(&mut self, key: LaneKey, summary: Summary, began: Moment, now: Now) {
        if !self.lanes.contains_key(&key) {
            return;
        }
        let request = PassRequest {
            paths: summary.groups.iter().cloned().collect(),
            ..PassRequest::default()
        };
        if self.flushes_waiting > 0 {
            self.lane_mut(key).gathered.absorb(summary.clone());
        } else {
            self.warn_once(key, &summary.warnings);
        }
        self.pass_ended(
            key,
            &request,
            began,
            &PassResult {
                summary,
                source_missing: false,
                error: None,
            },
            now,
        );
    }

    /// Has each checkpoint of `lanes` judged at once. Returns those, and the tick from which a round counts.
    pub(crate) fn hasten_gathering(
        &mut self,
        lanes: &[LaneKey],
        now: Now,
    ) -> (Vec<RelativePath>, u64) {
        let concerned = self
            .pending
            .iter_mut()
            .filter(|(_, it)| lanes.iter().any(|key| it.lanes.contains(key)));
        let paths = concerned.map(|(path, pending)| {
            pending.due_by(now.steady);
            path.clone()
        });
        let paths = paths.collect();
        self.effects.push(Effect::Gather);
        (paths, self.moment(now).tick)
    }

    /// Whether one of `lanes` has, or has just had, a checkpoint that was not judged before their last passes.
    pub(crate) fn has_unjudged(&self, lanes: &[LaneKey]) -> bool {
        self.pending
            .values()
            .any(|it| it.judged == 0 && lanes.iter().any(|key| it.lanes.contains(key)))
    }

    /// Whether the last round of some checkpoint has failed.
    pub(crate) fn has_failed_round(&self) -> bool {
        self.pending.values().any(|it| it.failures > 0)
    }

    pub(crate) fn set_flush_waiting(&mut self, is_waiting: bool) {
        self.flushes_waiting = if is_waiting {
            self.flushes_waiting + 1
        } else {
            self.flushes_waiting - 1
        };
    }

    /// Returns how `path` stands with the rounds that began after `tick`.
    pub(crate) fn progress(&self, path: &RelativePath, tick: u64) -> Progress {
        match self.pending.get(path) {
            None => Progress::Home,
            Some(pending) if pending.judged < tick => Progress::Unjudged,
            Some(pending) => pending
                .delay
                .as_ref()
                .and_then(|delay| delay.until)
                .map_or(Progress::Stuck, Progress::Until),
        }
    }

    /// Whether no round can have a use for what is in the stage.
    pub(crate) fn is_stage_idle(&self) -> bool {
        let mut lanes = self
            .listed_lanes()
            .filter(|(_, lane)| lane.id.hop.is_from_nodes());
        let is_judged = |it: &Pending| !it.is_running && it.failures == 0 && it.judged > 0;
        self.pending.values().all(is_judged)
            && lanes.all(|(_, lane)| {
                lane.is_surveyed || lane.last_success.is_some() && !lane.is_followed
            })
    }

    /// Returns the latest few checkpoints that a round has not committed, each with the reason.
    pub(super) fn waiting(&self) -> Vec<Waiting> {
        let mut delayed: Vec<_> = self
            .pending
            .iter()
            .filter_map(|(path, it)| Some((path, it.delay.as_ref()?)))
            .collect();
        delayed.sort_by_key(|(_, delay)| std::cmp::Reverse(delay.shape.span.map(|(_, last)| last)));
        let describe = |(path, delay): (&RelativePath, &Delay)| Waiting {
            path: path.to_string(),
            reason: delay.reason.clone(),
        };
        delayed
            .into_iter()
            .take(Waiting::MOST)
            .map(describe)
            .collect()
    }

    pub(super) fn reason_for(&self, key: LaneKey, path: &RelativePath) -> Option<&str> {
        Some(
            &self
                .pending
                .get(&self.in_root(key, path)?)?
                .delay
                .as_ref()?
                .reason,
        )
    }
}

/// How far a checkpoint has come, for a flush that waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Unjudged,
    /// It may be whole by this time.
    Until(SystemTime),
    /// Waiting will not make it whole.
    Stuck,
    Home,
}
