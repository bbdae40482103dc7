//! Gives a job's nodes its newest whole checkpoints.

use nodeferry_cluster::checkpoints::Check;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use nodeferry_base::jittered;
use nodeferry_base::{Error, Result};
use nodeferry_cluster::checkpoints::{Committed, Delivered, Restored, Verified};
use nodeferry_cluster::place::{Nodes, Place};
use nodeferry_sync::{Cancel, Excludes, Listing, Options, RelativePath};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::Job;
use super::gather::LONGEST_QUIET;
use super::lane::Lane;
use crate::paths::Paths;
use crate::state::passes::Occasion;
use crate::state::queue::{PassRequest, backoff};

/// How long a save must have stood still after a loss, before it is moved out of the way.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);
const ATTEMPTS: u32 = 4;

/// How much a node may be changed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Licence {
    /// It gets only files that it lacks, since a trainer may be running on it.
    Add,
    /// The user has asked, so it also loses what is left of other saves.
    Replace,
}

impl Job {
    /// Commits what is whole, moves aside what a loss has left unfinished, and brings every node up to date.
    pub(crate) async fn restore(&self) -> Result<Restored> {
        let _turn = self.restoring.lock().await;
        self.newcomers.lock().clear();
        let lanes: Vec<_> = self
            .listed_lanes()
            .into_iter()
            .filter(|lane| lane.id.node.is_some())
            .collect();
        for attempt in 1..=ATTEMPTS {
            self.look_and_gather(&lanes, LONGEST_QUIET).await;
            // A node that has just been lost fails a round or two while it is still listed.
            if !self.read(|state, _| state.has_failed_round()) {
                break;
            }
            sleep(jittered(backoff(attempt + 1))).await;
        }
        let unfinished = self.read(|state, now| {
            Vec::from_iter(
                lanes
                    .iter()
                    .flat_map(|lane| state.unfinished(lane.key, now)),
            )
        });
        if let Some(last) = unfinished
            .iter()
            .filter_map(|(_, abandoned)| *abandoned)
            .max()
        {
            sleep(ABANDONED_AFTER.saturating_sub(last.elapsed().unwrap_or_default())).await;
            self.look_and_gather(&lanes, LONGEST_QUIET).await;
        }
        let mut warnings = Vec::new();
        for cleared in join_all(lanes.iter().map(|lane| self.set_abandoned_aside(lane))).await {
            warnings.extend(cleared?);
        }
        let mut restored = self.restore_to(&lanes, Licence::Replace).await?;
        restored.warnings.extend(warnings);
        self.save().await;
        Ok(restored)
    }

    /// Restores to the nodes that join a running job.
    pub(super) async fn keep_restoring(self: Arc<Self>) {
        loop {
            self.restore_wanted.notified().await;
            let keys = self.newcomers.lock().clone();
            for attempt in 1..=ATTEMPTS {
                let turn = self.restoring.lock().await;
                let lanes: Vec<_> = keys
                    .iter()
                    .filter(|key| self.newcomers.lock().contains(key))
                    .filter_map(|&key| self.lane(key))
                    .collect();
                if lanes.is_empty() {
                    break;
                }
                let error = match self.restore_to(&lanes, Licence::Add).await {
                    Ok(restored) => restored.transfers.into_iter().find_map(|it| it.error),
                    Err(error) => Some(error.to_string()),
                };
                drop(turn);
                match error {
                    None => break,
                    Some(error) if attempt == ATTEMPTS => tracing::warn!(
                        "{}: cannot restore: {error}. `nodeferry up` tries again",
                        self.plan.name()
                    ),
                    Some(_) => sleep(jittered(backoff(attempt + 2))).await,
                }
            }
            self.newcomers.lock().retain(|key| !keys.contains(key));
        }
    }

    /// A trainer would take such a save for the newest, and fail on it. Returns what to tell the user.
    async fn set_abandoned_aside(&self, lane: &Lane) -> Result<Vec<String>> {
        let is_abandoned =
            |last: &SystemTime| last.elapsed().is_ok_and(|time| time >= ABANDONED_AFTER);
        let unfinished = self.read(|state, now| state.unfinished(lane.key, now));
        let (abandoned, others): (Vec<_>, Vec<_>) = unfinished
            .into_iter()
            .partition(|(_, last)| last.as_ref().is_some_and(is_abandoned));
        let paths: Vec<_> = abandoned.into_iter().map(|(path, _)| path).collect();
        let node = lane.link.name();
        let stays = others
            .iter()
            .map(|(path, _)| format!("{node} has an unfinished {path}, which was left as it is"));
        let moved = paths.iter().map(|path| {
            format!("{node} had an unfinished {path}, which is in .nodeferry/incomplete/ now")
        });
        let warnings = stays.chain(moved).collect();
        if !paths.is_empty() {
            let request = PassRequest {
                paths: paths.iter().cloned().collect(),
                ..PassRequest::default()
            };
            self.pass(lane, &request, Occasion::Flush, &Cancel::new())
                .await
                .error
                .map_or(Ok(()), Err)?;
            let folder = lane.link.far_end().await?;
            spawn_blocking(move || folder.set_aside(&paths, &Cancel::new())).await??;
        }
        Ok(warnings)
    }

    async fn restore_to(&self, lanes: &[Arc<Lane>], licence: Licence) -> Result<Restored> {
        let cluster = &self.context.cluster;
        let cancel = Cancel::new();
        let places = self.plan.config.checkpoint_places();
        let mut check = Check::OnArrival;
        loop {
            let verified = Verified::find(&places, check, cluster.host(), None, &cancel).await?;
            let deliver = async |lane: &Arc<Lane>| {
                let delivered = self.deliver(lane, &verified, licence, &cancel).await;
                let failed = |error: Error| Delivered {
                    error: Some(error.to_string()),
                    ..Delivered::default()
                };
                Delivered {
                    node: Some(lane.link.name()),
                    ..delivered.unwrap_or_else(failed)
                }
            };
            let has_any = verified.checkpoints().next().is_some();
            let transfers = join_all(lanes.iter().filter(|_| has_any).map(deliver)).await;
            let job = Some(self.plan.name().to_owned());
            match verified.conclude(transfers) {
                Some(restored) => return Ok(Restored { job, ..restored }),
                None => check = Check::OnDriver,
            }
        }
    }

    async fn deliver(
        &self,
        lane: &Lane,
        verified: &Verified,
        licence: Licence,
        cancel: &Cancel,
    ) -> Result<Delivered> {
        let all: Vec<_> = verified.checkpoints().map(|it| it.path.clone()).collect();
        let folder = lane.link.far_end().await?;
        let destination = Place::Node {
            nodes: Nodes::One(lane.link.name()),
            path: folder.path().to_owned(),
        };
        let scanned = all.clone();
        let has =
            spawn_blocking(move || folder.scan(Some(&scanned), &Excludes::default())).await??;
        let unfinished: Vec<_> = self
            .read(|state, now| state.unfinished(lane.key, now))
            .into_iter()
            .map(|(path, _)| path)
            .collect();

        let mut paths = Vec::new();
        for checkpoint in verified.checkpoints() {
            if has.get(&checkpoint.path).is_none() {
                paths.push(checkpoint.path.clone());
            } else if unfinished.contains(&checkpoint.path) {
                continue;
            } else if licence == Licence::Replace && !self.may_be_saving_again(lane, checkpoint) {
                paths.push(checkpoint.path.clone());
            } else {
                paths.extend(lacking(checkpoint, &has));
            }
        }
        let options = Options {
            route: self.plan.options.route,
            throttle: self.plan.options.throttle.clone(),
            ..Options::default()
        };
        let mut delivered = verified
            .deliver(
                &paths,
                &destination,
                options,
                Some(&*self.context.cluster),
                cancel,
            )
            .await?;
        // So that the ledger knows these for copies, and never takes them for a new save.
        self.look_at(lane, Paths::from_iter(all)).await?;
        Ok(delivered.pop().unwrap_or_default())
    }

    /// Whether the lane's node wrote a checkpoint that is saved under one name again and again, and whose
    /// other writers all live. A restore could then overwrite a newer save.
    fn may_be_saving_again(&self, lane: &Lane, Committed { save, .. }: &Committed) -> bool {
        let all_live = self.read(|state, _| save.nodes.iter().all(|node| state.is_listed(node)));
        save.step.is_empty() && all_live && save.nodes.contains(&lane.link.name())
    }
}

fn lacking<'a>(
    checkpoint: &'a Committed,
    has: &'a Listing,
) -> impl Iterator<Item = RelativePath> + 'a {
    checkpoint
        .save
        .files
        .iter()
        .filter_map(|file| file.within(&checkpoint.path))
        .filter(|path| has.get(path).is_none())
}
