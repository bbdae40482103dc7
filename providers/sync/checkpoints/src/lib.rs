//! Lets logs flow, and moves a checkpoint only once it is whole.
//!
//! From nodes, the host gathers each checkpoint and asks `judge`. On other hops, `backlog` asks for them.

mod backlog;
mod config;
mod formats;
mod judge;
mod keep;
mod names;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use debounce::{Debounce, Lane, Names};
use nodeferry_sdk::policy::checkpoints::{Candidate, Checkpoints, Patterns, Verdict};
use nodeferry_sdk::policy::{
    ChangeKind, Changes, Decision, Event, Hint, Hold, Hop, Job, Policy, Transfer, controls,
};
use nodeferry_sdk::{Description, Error, Instant, Interval, Plugin, Result, describe, json};
use serde::{Deserialize, Serialize};

use crate::backlog::Backlog;
use crate::config::Config;

/// A marker that crossed earlier is not among the changes, so any folder that pauses gets a try.
const PAUSE: Interval = Interval::from_secs(1);

/// How long an empty folder on a node waits. A trainer makes it some time before the first file.
const EMPTY_FOR: Interval = Interval::from_secs(10);
/// The host limits a policy's state, and every call pays for reading it.
const MOST_BACKLOG_BYTES: usize = 128 << 10;

#[derive(Default, Serialize, Deserialize)]
struct State {
    flow: Debounce,
    new_folders: Debounce,
    /// Whether the user has been told of names with no step.
    has_warned: bool,
    backlogs: BTreeMap<Lane, Backlog>,
}

struct CheckpointPolicy;

impl Plugin for CheckpointPolicy {
    type Config = Config;

    fn describe() -> Description {
        let indexes = [
            ".metadata",
            "__*.metadata",
            "trainer_state.json",
            "*.index.json",
            "latest",
        ];
        let mut files = Vec::from_iter(
            indexes
                .into_iter()
                .chain(formats::CHECKED)
                .map(|glob| json!(glob)),
        );
        files.push(json!({"$config": "/best/file"}));
        let grants = json!({"read": {"files": files, "bytes": 64 << 20}});
        describe!()
            .wants_changes()
            .schema(Config::schema())
            .grants(grants)
    }
}

impl Policy for CheckpointPolicy {
    type State = State;

    fn decide(
        job: &Job<Config>,
        state: &mut State,
        now: Instant,
        event: Event,
    ) -> Result<Decision> {
        let mut decision = Decision::default();
        match event {
            Event::Start => start(job, &mut decision)?,
            Event::Changed(batch) => changed(job, state, now, &batch),
            Event::Hint(Hint {
                name,
                path: Some(folder),
                node,
                ..
            }) if name == "finished" => {
                if let Some(first) = job.hops.first() {
                    decision.act(Transfer::over(first.clone()).node(node).groups([folder]));
                }
            }
            Event::PassFinished(pass) | Event::PassFailed(pass) => {
                if let Some(backlog) = state
                    .backlogs
                    .get_mut(&(pass.hop.clone(), pass.node.clone()))
                {
                    backlog.ended(&pass);
                }
            }
            Event::Settled(folders) => {
                keep::prune_older(job, folders, &mut state.has_warned, &mut decision)
            }
            Event::NodeLeaving(node) => {
                let mut leaving = state
                    .backlogs
                    .extract_if(.., |lane, _| lane.1.as_ref() == Some(&node))
                    .collect();
                release_quiet(&job.config, &mut leaving, now, &mut decision);
            }
            Event::Flush => release_quiet(&job.config, &mut state.backlogs, now, &mut decision),
            _ => {}
        }
        state.flow.release(now, &mut decision);
        state.new_folders.release(now, &mut decision);
        while state.backlogs.values().map(Backlog::bytes).sum::<usize>() > MOST_BACKLOG_BYTES {
            for (lane, backlog) in &mut state.backlogs {
                backlog.spill(lane, job.config.quiet(), now, &mut decision);
            }
        }
        state
            .backlogs
            .iter_mut()
            .for_each(|(lane, backlog)| backlog.advance(lane, now, &mut decision));
        state.backlogs.retain(|_, backlog| !backlog.is_empty());
        Ok(decision)
    }
}

impl Checkpoints for CheckpointPolicy {
    fn recognize(job: &Job<Config>) -> Result<Patterns> {
        Ok(judge::patterns(&job.config))
    }

    fn judge(job: &Job<Config>, now: Instant, candidate: &Candidate) -> Result<Verdict> {
        judge::judge(&job.config, now, candidate)
    }
}

fn start(job: &Job<Config>, decision: &mut Decision) -> Result<()> {
    if job.config.keep.is_some() && job.may_prune.is_empty() {
        return Err(Error::invalid_config(
            "`keep` deletes old checkpoints, so the job must say where: add `prune: [driver]`, or `node` or `bucket`",
        ));
    }
    // From nodes, the host holds back what it recognizes.
    let needs_holds = !job.hops.contains(&Hop::NodeToDriver);
    for folders in job.config.folders.patterns().iter().filter(|_| needs_holds) {
        decision.act(Hold::new(folders, job.config.last_files()));
    }
    if job.config.best.is_some() && job.config.keep.is_none() {
        return Err(Error::invalid_config(
            "`best` spares checkpoints that `keep` would prune. Add `keep`",
        ));
    }
    controls::pin(job.config.pin.as_ref().map_or(&[], Names::patterns));
    Ok(())
}

fn changed(job: &Job<Config>, state: &mut State, now: Instant, batch: &Changes) {
    let config = &job.config;
    if batch.hop == Hop::NodeToDriver {
        // The host tells of no checkpoint here. But a new folder may be about to become one.
        state.flow.gather(&config.flow, now, batch, |change| {
            change.kind != ChangeKind::Folder
        });
        state
            .new_folders
            .gather(&config.flow, now + EMPTY_FOR, batch, |change| {
                change.kind == ChangeKind::Folder
            });
        return;
    }
    state.flow.gather(&config.flow, now, batch, |change| {
        config.checkpoint_of(change).is_none()
    });
    let backlog = state
        .backlogs
        .entry((batch.hop.clone(), batch.node.clone()))
        .or_default();
    let markers = config.last_files();
    // What an earlier hop brought arrived whole.
    let is_later_hop = job.hops.first() != Some(&batch.hop);
    let mut finished = Vec::new();
    for change in &batch.changes {
        let Some(folder) = config.checkpoint_of(change) else {
            continue;
        };
        backlog.changed(
            folder,
            change.modified,
            now + PAUSE,
            config.quiet().map(|quiet| now + quiet),
        );
        let name = change
            .path
            .get(folder.len() + 1..)
            .filter(|_| change.kind != ChangeKind::Removed);
        if is_later_hop || name.is_some_and(|name| markers.contains(&name)) {
            finished.push(folder);
        }
    }
    finished
        .into_iter()
        .for_each(|folder| backlog.hasten(folder, now + config.flow.debounce));
}

fn release_quiet(
    config: &Config,
    backlogs: &mut BTreeMap<Lane, Backlog>,
    now: Instant,
    decision: &mut Decision,
) {
    for ((hop, node), backlog) in backlogs {
        let folders = config
            .quiet()
            .map_or_else(Vec::new, |quiet| backlog.take_quiet(quiet, now));
        if !folders.is_empty() {
            decision.act(
                Transfer::over(hop.clone())
                    .node(node.clone())
                    .groups(folders),
            );
        }
    }
}

nodeferry_sdk::export_policy!(CheckpointPolicy, checkpoints);
