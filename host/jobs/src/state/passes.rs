//! What a pass may hold back, replace and delete, and what follows from how it ended.

use std::collections::BTreeSet;

use nodeferry_base::{Code, Error};
use nodeferry_runtime::policy::{self, Hop};
use nodeferry_sync::{Arrival, Links, Options, Purpose, RelativePath, Scope, Summary};

use super::queue::PassRequest;
use super::series::Proof;
use super::sightings::Sight;
use super::{Effect, JobState, LaneKey, Moment, Now, Priority};
use crate::event::Event;
use crate::paths::{Paths, for_policy};

const MOST_WARNINGS_REMEMBERED: usize = 1000;
/// A look that outlasts this many passes checks again all that it found.
const MOST_PASSES_REMEMBERED: usize = 16;

/// What a pass is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occasion {
    /// The policy asked for it.
    Policy,
    /// Its node is on its way out. Held folders are copied too, to `.nodeferry/incomplete/`.
    Departure,
    /// The same, and durably.
    Flush,
}

/// How a pass ended.
pub(crate) struct PassResult {
    /// What it copied, even if it then failed.
    pub(crate) summary: Summary,
    pub(crate) source_missing: bool,
    pub(crate) error: Option<Error>,
}

impl PassResult {
    fn changed_anything(&self) -> bool {
        self.summary.files + self.summary.deleted > 0
    }

    /// Whether it is sure to have left nothing of its paths outstanding.
    fn is_clean_sweep(&self) -> bool {
        let Summary {
            groups,
            held,
            has_deletions,
            ..
        } = &self.summary;
        self.error.is_none()
            && !self.source_missing
            && groups.is_empty()
            && held.is_empty()
            && self.summary.skipped.is_empty()
            && !has_deletions
    }
}

impl JobState {
    /// Returns the options and the scope for a pass, a look or a prune. The caller adds the peers.
    pub(crate) fn terms(
        &self,
        key: LaneKey,
        request: &PassRequest,
        occasion: Occasion,
        now: Now,
    ) -> (Options, Scope) {
        let lane = self.lane(key);
        let hop = lane.id.hop;
        let mut options = Options {
            purpose: match hop {
                _ if hop.is_to_nodes() => Purpose::Job,
                _ if hop == self.plan.first_hop() => Purpose::Results,
                _ => Purpose::Onward,
            },
            // A node that is being torn down must not take its copies with it.
            delete: self.plan.options.delete && lane.is_listed() && !lane.has_left(now),
            fsync: occasion == Occasion::Flush,
            links: if hop.is_from_nodes() && occasion == Occasion::Flush {
                Links::Check
            } else {
                self.plan.options.links
            },
            ..self.plan.options.clone()
        };
        let finished_on_driver = self.whole.keys().filter(|_| hop == Hop::DriverToBucket);
        let arrival = if hop.is_from_nodes() {
            Arrival::ByCommit
        } else {
            Arrival::AsGroups
        };
        let mut scope = Scope {
            paths: request.paths.listed(),
            groups: request
                .groups
                .iter()
                .chain(finished_on_driver)
                .cloned()
                .collect(),
            holds: if lane.id.node.is_some() {
                &self.rules.on_nodes
            } else {
                &self.rules.in_root
            }
            .clone()
            .with_checkpoints(self.recognizer(), arrival),
            copies_incomplete: occasion != Occasion::Policy,
            ..Scope::default()
        };
        self.restrain(occasion, &mut options, &mut scope);
        (options, scope)
    }

    /// Counts a quiet folder as finished only if a look has just shown no change in it. The policy may
    /// have heard nothing only because the node was out of reach, and its request may have waited long.
    pub(crate) fn confirm_quiet(&self, key: LaneKey, request: &mut PassRequest) {
        let still = request
            .quiet
            .iter()
            .filter(|folder| self.lane(key).outstanding.is_still(folder));
        request.groups.extend(still.cloned());
    }

    /// Returns the passes that are to go before one over everything, if very much is outstanding. A pass holds
    /// several hundred bytes for each file that it copies.
    pub(crate) fn slices_before(&self, key: LaneKey, request: &PassRequest) -> Vec<PassRequest> {
        // A slice would copy a finished folder file by file.
        if request.paths != Paths::All || !request.groups.is_empty() || !request.quiet.is_empty() {
            return Vec::new();
        }
        let slices = self.lane(key).outstanding.slices(Paths::MOST);
        let request = |paths| PassRequest {
            paths,
            ..PassRequest::default()
        };
        slices.into_iter().map(request).collect()
    }

    /// Queues a pass over everything, whatever the policy says.
    pub(crate) fn request_everything(&mut self, key: LaneKey) {
        self.lane_mut(key)
            .queue(Priority::Bulk)
            .add([PassRequest::everything()]);
        self.effects.push(Effect::Serve(key, Priority::Bulk));
    }

    /// Tells the queue that `request` came from how its pass ended. One that failed is tried again.
    pub(crate) fn served(
        &mut self,
        key: LaneKey,
        priority: Priority,
        request: PassRequest,
        result: &PassResult,
        now: Now,
    ) {
        let is_upload = self.lane(key).id.hop == Hop::NodeToBucket;
        let queue = self.lane_mut(key).queue(priority);
        match &result.error {
            None if is_upload => queue.uploaded(now.steady),
            None => queue.succeeded(!result.changed_anything(), now.steady),
            Some(error) => {
                queue.failed(request, error.code() != Code::Incomplete, now.steady);
                self.effects.push(Effect::Serve(key, priority));
            }
        }
    }

    pub(crate) fn pass_ended(
        &mut self,
        key: LaneKey,
        request: &PassRequest,
        began: Moment,
        result: &PassResult,
        now: Now,
    ) {
        self.note_in_lane(key, request, began, result, now);
        self.clear_outstanding(key, request, began, result, now);
        if result.error.is_none() && !result.source_missing {
            self.source_was_found(key);
        }
        self.notice_held(key, &result.summary.held, now);
        self.take_in_groups(key, request, result);
        self.pass_on_versions(key, &result.summary.set_aside);
        self.report_pass(key, request, began, result, now);
        self.effects.push(Effect::Save);
    }

    pub(crate) fn warn_once(&mut self, key: LaneKey, warnings: &[String]) {
        let warned = &mut self.lane_mut(key).warned;
        if warned.len() > MOST_WARNINGS_REMEMBERED {
            warned.clear();
        }
        let new: Vec<_> = warnings
            .iter()
            .filter(|&warning| warned.insert(warning.clone()))
            .cloned()
            .collect();
        self.effects.extend(new.into_iter().map(Effect::Warn));
    }

    fn note_in_lane(
        &mut self,
        key: LaneKey,
        request: &PassRequest,
        began: Moment,
        result: &PassResult,
        now: Now,
    ) {
        let lane = self.lane_mut(key);
        if let Some(error) = &result.error {
            return lane.failed(error, now);
        }
        let Summary {
            held, incarnation, ..
        } = &result.summary;
        request
            .quiet
            .iter()
            .for_each(|folder| lane.outstanding.forget_stillness(folder));
        lane.source_missing = result.source_missing;
        lane.is_unanswered = false;
        if lane.first_incarnation.is_none() && incarnation.is_some() {
            lane.first_incarnation = *incarnation;
            lane.is_accounted = false;
        }
        let held = &[&held[..], &result.summary.skipped].concat();
        lane.outstanding.sent(&request.paths, held, began.now.wall);
        if request.paths == Paths::All && held.is_empty() {
            lane.caught_up = Some(began.now.wall);
        }
        if !result.source_missing {
            lane.last_success = Some(now.wall);
        }
        if !lane.is_followed {
            lane.is_surveyed = false;
            lane.look_failed = false;
        }
    }

    /// Takes a pass's word for what it has cleared, where that is sure. Otherwise a look finds out.
    fn clear_outstanding(
        &mut self,
        key: LaneKey,
        request: &PassRequest,
        began: Moment,
        result: &PassResult,
        now: Now,
    ) {
        let ended = self.moment(now);
        let mut passed = request.paths.clone();
        passed.add(result.summary.groups.iter().cloned().collect());
        let deletes = self.plan.options.delete;
        let lane = self.lane_mut(key);
        let mut doubtful = if result.is_clean_sweep() {
            lane.outstanding.clear(&passed, began)
        } else {
            lane.outstanding.affected_by(&passed)
        };
        // A file may have gone from the source after it was sent. A look at that time took its copy for a stranger's,
        // since the ledger had yet to hear of it.
        if deletes && lane.last_touched > began.tick {
            doubtful.add(passed.clone());
        }
        lane.recent_passes.push_back((ended.tick, passed));
        if lane.recent_passes.len() > MOST_PASSES_REMEMBERED {
            lane.recent_passes.pop_front();
            lane.recent_passes[0].1 = Paths::All;
        }
        self.recheck(key, doubtful);
    }

    /// Has the upload look at what a pull has put in `.nodeferry/`, where the driver's watcher does not see it.
    fn pass_on_versions(&mut self, key: LaneKey, set_aside: &[RelativePath]) {
        if let Some(upload) = self.upload().filter(|&upload| upload != key) {
            self.recheck(
                upload,
                set_aside
                    .iter()
                    .filter_map(|path| self.in_root(key, path))
                    .collect(),
            );
        }
    }

    /// Finished folders that have arrived can go on to the bucket, and may leave older ones spare.
    fn take_in_groups(&mut self, key: LaneKey, request: &PassRequest, result: &PassResult) {
        let Summary { groups, held, .. } = &result.summary;
        self.note_sighting(Sight::Pass, key, groups.iter().chain(held));
        let arrived: Vec<_> = groups
            .iter()
            .filter_map(|folder| Some((folder, self.in_root(key, folder)?)))
            .collect();
        if matches!(
            self.lane(key).id.hop,
            Hop::NodeToDriver | Hop::NodeToBucket | Hop::BucketToDriver
        ) {
            let mut news = BTreeSet::new();
            for (folder, path) in &arrived {
                let mut is_news = result.changed_anything();
                if request.groups.contains(*folder) {
                    let proof = if request.quiet.contains(*folder) {
                        Proof::Quiet
                    } else {
                        Proof::Declared
                    };
                    is_news |= self.whole.insert(path.clone(), proof).is_none();
                }
                news.extend(is_news.then(|| path.clone()));
            }
            // The driver's watcher may have seen them first, while they still counted as held.
            if let Some(upload) = self.upload().filter(|_| !news.is_empty()) {
                self.announce(upload, |outstanding| outstanding.retell(&Paths::Only(news)));
            }
        }
        if result.changed_anything() {
            let parents: Option<Paths> = arrived.iter().map(|(_, path)| path.parent()).collect();
            self.unsettle(self.with_other_nodes(parents.unwrap_or(Paths::All)));
        }
    }

    fn report_pass(
        &mut self,
        key: LaneKey,
        request: &PassRequest,
        began: Moment,
        result: &PassResult,
        now: Now,
    ) {
        let Summary {
            files,
            bytes,
            data_bytes,
            deleted,
            ref groups,
            ..
        } = result.summary;
        let job = self.plan.name().to_owned();
        let lane = self.lane(key).id.clone();
        if result.changed_anything() {
            self.sent.add(files, data_bytes, now.steady);
            let is_named = |group: &&RelativePath| matches!(&request.paths, Paths::Only(paths) if paths.contains(group));
            self.effects.push(Effect::Report(Event::PassFinished {
                job: job.clone(),
                lane: lane.clone(),
                files,
                bytes,
                deleted,
                groups: groups
                    .iter()
                    .filter(is_named)
                    .map(ToString::to_string)
                    .collect(),
                seconds: (now.steady - began.now.steady).as_secs_f64(),
            }));
        }
        let error = result.error.as_ref().map(Error::to_string);
        // A node that has gone is not expected to answer.
        if let Some(error) = error.clone().filter(|_| self.lane(key).is_listed()) {
            self.effects.push(Effect::Report(Event::PassFailed {
                job,
                lane: lane.clone(),
                error,
            }));
        }
        let listed = |paths: &[RelativePath]| paths.iter().filter_map(for_policy).collect();
        let paths = request.paths.listed().as_deref().map(listed);
        let event = if error.is_none() {
            policy::Event::PassFinished
        } else {
            policy::Event::PassFailed
        };
        let pass = policy::Pass {
            hop: lane.hop,
            node: lane.node,
            paths,
            groups: listed(groups),
            files,
            bytes,
            error,
        };
        self.effects.push(Effect::Tell(event(pass)));
    }
}
