//! A policy that copies each change at once, but for the one flaw that its config names. `plugin check`
//! must find each.

use nodeferry_sdk::policy::{
    ChangeKind, Changes, Decision, Event, Hold, Hop, Job, Policy, Prune, Transfer,
};
use nodeferry_sdk::{Description, Error, Instant, NodeId, Plugin, Result, describe, json};
use serde::{Deserialize, Serialize};

wit_bindgen::generate!({
    inline: "package wrong:policy;
        package wasi:random@0.2.0 { interface random { get-random-u64: func() -> u64; } }
        world gambler { import wasi:random/random@0.2.0; }",
    generate_all,
});

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Flaw {
    None,
    RefusesEveryJob,
    NeverUploads,
    /// Once it has seen a link, it sets timer after timer and never copies.
    Dawdles,
    /// Answers each pass with another.
    Chatters,
    NamesAStranger,
    OnlyAscii,
    FirstNodeOnly,
    StopsAtAFailure,
    IgnoresOldChanges,
    TrustsHints,
    StopsAtAFlush,
    KeepsEveryPath,
    Restless,
    Gambles,
    FinishesAtOnce,
    PrunesAll,
}

#[derive(Deserialize)]
struct Config {
    flaw: Flaw,
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    started: Instant,
    first_node: Option<NodeId>,
    stopped: bool,
    paths: Vec<String>,
    luck: u64,
}

struct Wrong;

nodeferry_sdk::export_policy!(Wrong);

impl Plugin for Wrong {
    type Config = Config;

    fn describe() -> Description {
        describe!()
            .wants_changes()
            .schema(json!({"type": "object"}))
    }
}

impl Policy for Wrong {
    type State = State;

    fn decide(
        job: &Job<Config>,
        state: &mut State,
        now: Instant,
        event: Event,
    ) -> Result<Decision> {
        let mut decision = Decision::default();
        match (job.config.flaw, event) {
            (Flaw::RefusesEveryJob, _) => return Err(Error::invalid_config("no job will do")),
            (Flaw::Restless, Event::Timer | Event::PassFinished(_)) => decision.wake_by(now),
            (Flaw::Dawdles, Event::Timer) => decision.wake_by(now + 60_000),
            (Flaw::Dawdles, Event::Changed(batch))
                if batch
                    .changes
                    .iter()
                    .any(|change| change.kind == ChangeKind::Link) =>
            {
                decision.wake_by(now + 60_000)
            }
            (Flaw::Gambles, Event::Start) => state.luck = wasi::random::random::get_random_u64(),
            (Flaw::Chatters, Event::PassFinished(pass)) => decision.act(Transfer::over(pass.hop)),
            (Flaw::TrustsHints, Event::Hint(hint)) => {
                state.paths.push(hint.path.expect("a hint has a path"))
            }
            (Flaw::StopsAtAFailure, Event::PassFailed(_)) | (Flaw::StopsAtAFlush, Event::Flush) => {
                state.stopped = true;
            }
            (Flaw::FinishesAtOnce, Event::Start) => decision.act(Hold::new("save-*", ["done"])),
            (Flaw::PrunesAll, Event::Settled(folders)) => {
                decision.act(Prune::new(
                    job.may_prune.clone(),
                    folders.into_iter().map(|it| it.path),
                ));
            }
            (_, Event::Start) => state.started = now,
            (_, Event::NodeJoined(node)) => drop(state.first_node.get_or_insert(node)),
            (flaw, Event::Changed(batch)) => changed(flaw, state, batch, &mut decision),
            _ => {}
        }
        Ok(decision)
    }
}

fn changed(flaw: Flaw, state: &mut State, batch: Changes, decision: &mut Decision) {
    let Changes {
        hop,
        mut node,
        changes,
        ..
    } = batch;
    match flaw {
        Flaw::NeverUploads if hop == Hop::DriverToBucket => return,
        Flaw::FirstNodeOnly if node.is_some() && node != state.first_node => return,
        Flaw::IgnoresOldChanges if changes.iter().all(|change| change.modified < state.started) => {
            return;
        }
        Flaw::FinishesAtOnce if changes.iter().any(|change| change.path == "save-7") => {
            decision.act(Transfer::over(hop.clone()).groups(["save-7"]));
        }
        Flaw::NamesAStranger => node = Some("stranger".to_owned()),
        Flaw::OnlyAscii => {
            assert!(
                changes.iter().all(|change| change.path.is_ascii()),
                "a name is not ASCII"
            )
        }
        Flaw::KeepsEveryPath => state
            .paths
            .extend(changes.into_iter().map(|change| change.path)),
        _ => {}
    }
    if !state.stopped {
        decision.act(Transfer::over(hop).node(node));
    }
}
