//! Runs a lane's passes, and tells everyone concerned how each one ended.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use nodeferry_runtime::policy::{self, Hop};
use nodeferry_sync::{Cancel, Links, Options, Purpose, RelativePath, Scope, Summary};

use super::event::Event;
use super::lane::Lane;
use super::link::Far;
use super::paths::{Paths, for_policy};
use super::queue::Request;
use super::running::Job;
use super::series::Proof;
use super::sightings::Sight;
use super::status::Time;
use crate::work::Work;
use crate::{Error, Result};

const MOST_WARNINGS_REMEMBERED: usize = 1000;

pub(super) fn changed_anything(summary: &Summary) -> bool {
    summary.files + summary.deleted > 0
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    Plain,
    /// Also copies held folders, to `.nodeferry/incomplete/`.
    Salvage,
    /// The same, and durably.
    Flush,
}

impl Job {
    /// Serves one of a lane's queues until the lane stops.
    pub(super) async fn serve(self: Arc<Self>, lane: Arc<Lane>, urgent: bool) {
        let track = lane.track(urgent);
        while let Some((request, cancel, _turn)) = lane.stop.run_until_cancelled(track.next()).await {
            match self.pass(&lane, &request, Manner::Plain, &cancel).await {
                Ok(summary) => track.queue.lock().succeeded(!changed_anything(&summary), Instant::now()),
                Err(_) if cancel.is_cancelled() => track.queue.lock().interrupted(request),
                Err(error) => track.failed(request, &error),
            }
        }
    }

    /// A request under the job's options, and the holds that are in force now.
    fn work(&self, lane: &Lane, request: &Request) -> Work {
        let is_going = {
            let lane = lane.state.lock();
            !lane.is_listed() || lane.has_left()
        };
        // A node that is being torn down must not take its copies with it.
        let delete = self.plan.options.delete && !is_going;
        // What a later hop would replace, the driver has kept already.
        let is_first = self.plan.job.hops.first() == Some(&lane.id.hop);
        let purpose =
            if is_first && lane.id.hop != Hop::DriverToNode { Purpose::Results } else { Purpose::Job };
        let options = Options { purpose, delete, peers: self.peers(lane), ..self.plan.options.clone() };

        let state = self.state.lock();
        let mut groups: Vec<_> = request.groups.iter().cloned().collect();
        let holds = match lane.link.far {
            Far::Node { .. } => state.rules.on_nodes.clone(),
            Far::Bucket(_) => state.rules.in_root.clone(),
        };
        if lane.id.hop == Hop::DriverToBucket {
            groups.extend(state.whole.keys().cloned());
        }
        Work {
            options,
            scope: Scope { paths: request.paths.listed(), groups, holds, ..Scope::default() },
            ..Work::default()
        }
    }

    /// The work of looking at, or pruning, some paths.
    pub(super) fn work_on(&self, lane: &Lane, paths: Paths) -> Work {
        self.work(lane, &Request { paths, ..Request::default() })
    }

    /// The living nodes, where several feed one folder.
    fn peers(&self, lane: &Lane) -> Option<Vec<nodeferry_sync::NodeIdentity>> {
        match lane.id.hop {
            Hop::DriverToNode => return None,
            // With a bucket, this limits deleting to what the job itself put there.
            Hop::DriverToBucket | Hop::BucketToDriver => return Some(Vec::new()),
            Hop::NodeToDriver => {}
        }
        let living =
            self.lanes().into_iter().filter(|peer| peer.id == lane.id || peer.state.lock().is_listed());
        let identity = |peer: Arc<Lane>| match &peer.link.far {
            Far::Node { member, .. } => member.link().ok().map(|link| link.identity()),
            Far::Bucket(_) => None,
        };
        Some(living.filter(|peer| peer.link.driver == lane.link.driver).filter_map(identity).collect())
    }

    /// Counts a quiet folder as finished only if a fresh look shows no change. The policy may have
    /// heard nothing only because the node was out of reach, and its request may have waited long.
    async fn confirm_quiet(&self, lane: &Arc<Lane>, request: &mut Request) -> Result<()> {
        if !request.quiet.is_empty() {
            self.look(lane, Paths::Only(request.quiet.clone()), &Paths::default()).await?;
            let state = lane.state.lock();
            request
                .groups
                .extend(request.quiet.iter().filter(|folder| state.outstanding.is_still(folder)).cloned());
        }
        Ok(())
    }

    /// None if the source does not exist.
    async fn run_pass(
        &self,
        lane: &Arc<Lane>,
        request: &mut Request,
        manner: Manner,
        cancel: &Cancel,
    ) -> Result<Option<Summary>> {
        self.confirm_quiet(lane, request).await?;
        let work = || Work { cancel: cancel.clone(), ..self.work(lane, request) };
        let mut copying = work();
        copying.scope.salvage = manner != Manner::Plain;
        copying.options.fsync = manner == Manner::Flush;
        match lane.id.hop {
            Hop::NodeToDriver if manner == Manner::Flush => copying.options.links = Links::Check,
            Hop::DriverToBucket => self.withhold_partial(&mut copying.scope).await?,
            _ => {}
        }
        let Some(mut summary) = lane.link.run(copying).await? else { return Ok(None) };
        // This node's old shard is a part of the last whole checkpoint, until the others have sent theirs.
        if summary.has_deletions && !self.awaits_part().await? {
            summary.absorb(lane.link.delete(work()).await?.unwrap_or_default());
        }
        Ok(Some(summary))
    }

    pub(super) async fn pass(
        &self,
        lane: &Arc<Lane>,
        request: &Request,
        manner: Manner,
        cancel: &Cancel,
    ) -> Result<Summary> {
        let (started, began, request) = (Instant::now(), Time::now(), &mut request.clone());
        let result = self.run_pass(lane, request, manner, cancel).await;
        let summary = match &result {
            Err(error) if cancel.is_cancelled() => return Err(error.clone()),
            Err(error) => error.partial(),
            Ok(summary) => summary.clone().unwrap_or_default(),
        };
        note(lane, request, &result, &summary, began);
        // A flush hands its warnings to whoever asked for it.
        if manner != Manner::Flush {
            warn_once(lane, &summary.warnings);
        }
        if matches!(result, Ok(Some(_))) {
            self.source_was_found(lane);
        }
        self.take_in_groups(lane, request, &summary);
        if lane.id.hop == Hop::NodeToDriver && summary.files > 0 {
            self.recheck_upload(lane, &request.paths);
        }
        self.save_soon();

        let (job, error) = (self.plan.name().to_owned(), result.as_ref().err().map(Error::to_string));
        let Summary { files, bytes, data_bytes, deleted, .. } = summary;
        if changed_anything(&summary) {
            self.state.lock().sent.add(files, data_bytes, Instant::now());
            let named =
                |group: &&RelativePath| matches!(&request.paths, Paths::Only(paths) if paths.contains(group));
            let groups = summary.groups.iter().filter(named).map(ToString::to_string).collect();
            let (job, lane, seconds) = (job.clone(), lane.id.clone(), started.elapsed().as_secs_f64());
            self.report(Event::PassFinished { job, lane, files, bytes, deleted, groups, seconds });
        }
        // That a departed node no longer answers is no news.
        if let Some(error) = error.clone().filter(|_| lane.state.lock().is_listed()) {
            self.report(Event::PassFailed { job, lane: lane.id.clone(), error });
        }
        let listed = |paths: &[RelativePath]| paths.iter().filter_map(for_policy).collect();
        let (paths, groups) = (request.paths.listed().as_deref().map(listed), listed(&summary.groups));
        let pass =
            policy::Pass { hop: lane.id.hop, node: lane.id.node.clone(), paths, groups, files, bytes, error };
        self.tell(if result.is_ok() {
            policy::Event::PassFinished(pass)
        } else {
            policy::Event::PassFailed(pass)
        });
        result.map(|_| summary)
    }

    pub(super) fn source_was_found(&self, lane: &Lane) {
        if self.plan.job.hops.first() == Some(&lane.id.hop) {
            self.state.lock().source_found = true;
        }
    }

    /// Has the upload look at what a pull was about. The driver's watcher does not see a version that
    /// went to `.nodeferry/`.
    fn recheck_upload(&self, lane: &Lane, pulled: &Paths) {
        let Some(upload) = self.upload() else { return };
        let paths = match (pulled, &lane.id.node) {
            (Paths::Only(paths), Some(node)) => {
                paths.iter().filter_map(|path| self.plan.in_root(node, path)).collect()
            }
            _ => Paths::All,
        };
        let mut state = upload.state.lock();
        if state.following.is_some() {
            state.to_recheck.add(paths);
            upload.look_wanted.notify_one();
        }
    }

    /// The root's name for one of a lane's paths.
    pub(super) fn in_root(&self, lane: &Lane, path: &RelativePath) -> Option<RelativePath> {
        match &lane.id.node {
            Some(node) => self.plan.in_root(node, path),
            None => Some(path.clone()),
        }
    }

    /// Finished folders that have arrived can go on to the bucket, and may leave older ones spare.
    fn take_in_groups(&self, lane: &Lane, request: &Request, summary: &Summary) {
        self.note_sighting(Sight::Pass, lane, summary.groups.iter().chain(&summary.held));
        let in_root = |path: &RelativePath| self.in_root(lane, path);
        if matches!(lane.id.hop, Hop::NodeToDriver | Hop::BucketToDriver) {
            let mut state = self.state.lock();
            let mut news = BTreeSet::new();
            for folder in &summary.groups {
                let Some(path) = in_root(folder) else { continue };
                let mut is_news = changed_anything(summary);
                if request.groups.contains(folder) {
                    let proof = if request.quiet.contains(folder) { Proof::Quiet } else { Proof::Declared };
                    is_news |= state.whole.insert(path.clone(), proof).is_none();
                }
                news.extend(is_news.then_some(path));
            }
            drop(state);
            // The driver's watcher may have seen them first, while they still counted as held.
            if let Some(upload) = self.upload().filter(|_| !news.is_empty()) {
                self.announce(&upload, |outstanding| outstanding.retell(&Paths::Only(news)));
            }
        }
        if changed_anything(summary) {
            self.tidy_around(summary.groups.iter().filter_map(in_root));
        }
    }
}

fn note(lane: &Lane, request: &Request, result: &Result<Option<Summary>>, summary: &Summary, began: Time) {
    let mut state = lane.state.lock();
    match result {
        Ok(found) => {
            request.quiet.iter().for_each(|folder| state.outstanding.forget_stillness(folder));
            state.source_missing = found.is_none();
            state.is_unanswered = false;
            if state.first_incarnation.is_none() && summary.incarnation.is_some() {
                state.first_incarnation = summary.incarnation;
                state.is_accounted = false;
            }
            state.outstanding.sent(&request.paths, &summary.held, began);
            if request.paths == Paths::All && summary.held.is_empty() {
                state.caught_up = Some(began);
            }
            state.last_success = found.as_ref().map(|_| Time::now()).or(state.last_success);
        }
        Err(error) => state.failed(error),
    }
    if state.following.is_some() {
        let mut passed = request.paths.clone();
        passed.add(summary.groups.iter().cloned().collect());
        let affected = state.outstanding.affected_by(&passed);
        state.to_recheck.add(affected);
        lane.look_wanted.notify_one();
    } else if result.is_ok() {
        state.is_surveyed = false;
        state.look_failed = false;
    }
}

pub(super) fn warn_once(lane: &Lane, warnings: &[String]) {
    let mut state = lane.state.lock();
    if state.warned.len() > MOST_WARNINGS_REMEMBERED {
        state.warned.clear();
    }
    for warning in warnings.iter().filter(|warning| state.warned.insert((*warning).clone())) {
        tracing::warn!("{warning}");
    }
}
