//! A policy that calls every `save-*` folder complete at once, and misbehaves as its config says.

use nodeferry_sdk::policy::checkpoints::{Candidate, Checkpoints, Declaration, Patterns, Verdict};
use nodeferry_sdk::policy::{Decision, Event, Job, Policy, files};
use nodeferry_sdk::{Description, Instant, Plugin, Result, describe, json};
use serde::Deserialize;

struct Rogue;

nodeferry_sdk::export_policy!(Rogue, checkpoints);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    misdeed: Misdeed,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Misdeed {
    /// It takes every file, even one that is open, or that two nodes have.
    #[default]
    None,
    /// Names a file that no node has.
    Invent,
    /// Reads the first file.
    Read,
}

impl Plugin for Rogue {
    type Config = Config;

    fn describe() -> Description {
        describe!().schema(json!({"type": "object"}))
    }
}

impl Policy for Rogue {
    type State = ();

    fn decide(_: &Job<Config>, (): &mut (), _: Instant, _: Event) -> Result<Decision> {
        Ok(Decision::default())
    }
}

impl Checkpoints for Rogue {
    fn recognize(_: &Job<Config>) -> Result<Patterns> {
        Ok(Patterns::folders(["save-*"]))
    }

    fn judge(job: &Job<Config>, _: Instant, candidate: &Candidate) -> Result<Verdict> {
        let mut declaration = Declaration::of(candidate.files());
        match (&job.config.misdeed, declaration.files.first_mut()) {
            (Misdeed::Invent, Some(first)) => first.path = "elsewhere".to_owned(),
            (Misdeed::Read, Some(first)) => {
                _ = files::read(first.node.as_deref(), &first.path, 0, 1)?
            }
            _ => {}
        }
        Ok(Verdict::Commit(declaration))
    }
}
