//! A policy that misbehaves as its config says.
//!
//! When it behaves, it copies everything at `start` and when a node joins, and nothing otherwise.

use std::hint::black_box;

use nodeferry_sdk::policy::{
    Decision, Event, Hold, Hop, Job, Place, Policy, Prune, Transfer, controls, files,
};
use nodeferry_sdk::{Description, Instant, Plugin, Result, describe, json, log};
use serde::Deserialize;

struct Rogue;

nodeferry_sdk::export_policy!(Rogue);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    misdeed: Misdeed,
    on: Occasion,
    /// What it names when it escapes or prunes.
    path: Option<String>,
    /// Whether it asks for nothing while it behaves.
    idle: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Misdeed {
    #[default]
    None,
    Trap,
    Spin,
    /// Transfers a path outside its job.
    Escape,
    /// Holds a folder outside its job.
    Hold,
    /// Prunes on the driver, with or without leave.
    Prune,
    /// Uses the hop from a bucket, whether or not the job has one.
    StrayHop,
    /// Keeps more state than it may.
    Hoard,
    /// Always asks to be woken at once.
    Restless,
    /// Answers a hint with a forced transfer of its path.
    Force,
    /// Reads this many bytes of `path` on the driver, and logs them.
    Read(u32),
    /// Skips `path` until it gets a hint.
    Skip,
    /// Adds each hint's value to a sum that it remembers, and logs that.
    Count,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Occasion {
    Start,
    /// Every event but `start`, so that it passes the check before a swap.
    #[default]
    Later,
}

impl Plugin for Rogue {
    type Config = Config;

    fn describe() -> Description {
        describe!().schema(json!({"type": "object"}))
    }
}

impl Policy for Rogue {
    type State = String;

    fn decide(
        job: &Job<Config>,
        state: &mut String,
        now: Instant,
        event: Event,
    ) -> Result<Decision> {
        let Config {
            misdeed,
            on,
            path,
            idle,
        } = &job.config;
        let path = |default| [path.as_deref().unwrap_or(default)];
        let is_due = (event == Event::Start) == (*on == Occasion::Start);
        let mut decision = Decision::default();
        match if is_due { misdeed } else { &Misdeed::None } {
            Misdeed::None if !idle && matches!(event, Event::Start | Event::NodeJoined(_)) => {
                job.hops
                    .iter()
                    .for_each(|hop| decision.act(Transfer::over(hop.clone())));
            }
            Misdeed::None => {}
            Misdeed::Trap => panic!("the rogue policy gives up"),
            Misdeed::Spin => while black_box(true) {},
            Misdeed::Escape => {
                decision.act(Transfer::over(job.hops[0].clone()).paths(path("../outside")))
            }
            Misdeed::Hold => decision.act(Hold::new(path("../outside")[0], ["done"])),
            Misdeed::Prune => decision.act(Prune::new([Place::Driver], path("precious"))),
            Misdeed::StrayHop => decision.act(Transfer::over(Hop::BucketToDriver)),
            Misdeed::Hoard => *state = "x".repeat(2 << 20),
            Misdeed::Force => {
                if let Event::Hint(hint) = &event {
                    decision.act(
                        Transfer::over(job.hops[0].clone())
                            .paths(hint.path.clone())
                            .force(),
                    );
                }
            }
            Misdeed::Read(length) => {
                let bytes = files::read(None, path("secret")[0], 0, *length).unwrap_or_default();
                log::warn(format!("read {}", String::from_utf8_lossy(&bytes)));
            }
            Misdeed::Skip | Misdeed::Count => {}
            Misdeed::Restless => decision.wake_by(now),
        }
        match (misdeed, &event) {
            (Misdeed::Skip, Event::Start) => controls::skip([(path("large")[0], "it is too dear")]),
            (Misdeed::Skip, Event::Hint(hint)) if hint.name == "trap" => {
                panic!("the rogue policy gives up")
            }
            (Misdeed::Skip, Event::Hint(_)) => controls::skip([("", ""); 0]),
            (Misdeed::Count, Event::Hint(hint)) => {
                let value = hint.value().and_then(|value| value.as_u64());
                let sum = controls::recall().unwrap_or(0) + value.unwrap_or(0);
                controls::remember(&sum)?;
                log::warn(format!("the sum is {sum}"));
            }
            _ => {}
        }
        if matches!(
            (misdeed, &event),
            (Misdeed::Skip, Event::Hint(_) | Event::NodeJoined(_))
        ) {
            decision.act(Transfer::over(job.hops[0].clone()));
        }
        // So that a later event comes even in a job with no node.
        if event == Event::Start && !is_due && !matches!(misdeed, Misdeed::None) {
            decision.wake_by(now);
        }
        Ok(decision)
    }
}
