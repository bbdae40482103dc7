//! Lets logs flow, and moves a checkpoint folder only once it is finished: all at once, newest first.

mod backlog;
mod config;
mod keep;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use debounce::{Debounce, Lane};
use nodeferry_sdk::policy::{
    ChangeKind, Changes, Decision, Event, Hint, Hold, Job, Policy, Transfer,
};
use nodeferry_sdk::{Description, Error, Instant, Interval, Plugin, Result, describe};
use serde::{Deserialize, Serialize};

use crate::backlog::Backlog;
use crate::config::Config;

/// A marker that crossed earlier is not among the changes, so any folder that pauses gets a try.
const PAUSE: Interval = Interval::from_secs(1);

/// The host limits a policy's state, and every call pays for reading it.
const MOST_BACKLOG_BYTES: usize = 128 << 10;

#[derive(Default, Serialize, Deserialize)]
struct State {
    flow: Debounce,
    backlogs: BTreeMap<Lane, Backlog>,
}

struct Checkpoints;

impl Plugin for Checkpoints {
    type Config = Config;

    fn describe() -> Description {
        describe!().wants_changes().schema(Config::schema())
    }
}

impl Policy for Checkpoints {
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
            Event::Settled(folders) => keep::prune_older(job, folders, &mut decision),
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

fn start(job: &Job<Config>, decision: &mut Decision) -> Result<()> {
    if job.config.keep.is_some() && job.may_prune.is_empty() {
        return Err(Error::invalid_config(
            "`keep` deletes old checkpoints, so the job must say where: add `prune: [driver]`, or `node` or `bucket`",
        ));
    }
    for folders in job.config.folders.patterns() {
        decision.act(Hold::new(folders, job.config.markers()));
    }
    Ok(())
}

fn changed(job: &Job<Config>, state: &mut State, now: Instant, batch: &Changes) {
    let config = &job.config;
    state.flow.gather(&config.flow, now, batch, |change| {
        config.checkpoint_of(change).is_none()
    });
    let backlog = state
        .backlogs
        .entry((batch.hop.clone(), batch.node.clone()))
        .or_default();
    let markers = config.markers();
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

nodeferry_sdk::export_policy!(Checkpoints);
