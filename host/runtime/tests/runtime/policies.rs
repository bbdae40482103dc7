//! What the host makes of a policy's decisions.

use std::time::SystemTime;

use nodeferry_runtime::ErrorKind::{BadReply, Denied, OverLimit, Trapped};
use nodeferry_runtime::policy::{Action, Decision, Event, Hop, Job, JobPath, Place, Prune};
use nodeferry_runtime::{Error, Limits, Policy};
use serde_json::{Value, json};

use crate::rig::{assert_fails, plugin};

async fn decide(config: Value, may_prune: &[Place], event: Event) -> Result<Decision, Error> {
    let job = Job {
        name: "job".to_owned(),
        hops: vec![Hop::NodeToDriver],
        may_prune: may_prune.to_vec(),
    };
    let policy = Policy::new(plugin("rogue-policy").await, config, Limits::default())?;
    policy
        .decide(&job, &[], SystemTime::now(), &event, &Default::default())
        .await
}

#[tokio::test]
async fn a_misdeed_fails_the_decision_and_names_the_cause() {
    for (misdeed, kind, cause) in [
        ("trap", Trapped, "the rogue policy gives up"),
        ("spin", OverLimit, "CPU time of 1s"),
        ("escape", BadReply, "`../outside` is outside the job"),
        ("hold", BadReply, "`../outside` is outside the job"),
        ("stray-hop", BadReply, "no hop bucket-to-driver"),
        ("hoard", OverLimit, "limit of 1 MiB"),
    ] {
        let config = json!({"misdeed": misdeed});
        assert_fails(
            decide(config.clone(), &[], Event::Timer).await,
            kind,
            &["rogue-policy", cause],
        );
        assert_eq!(
            decide(config, &[], Event::Start)
                .await
                .unwrap()
                .actions
                .len(),
            1
        );
    }
}

#[tokio::test]
async fn pruning_needs_leave_for_that_place() {
    let config = json!({"misdeed": "prune", "path": "old/\0ff"});
    let prune = Prune {
        places: vec![Place::Driver],
        paths: vec![JobPath::from_bytes(b"old/\xff").unwrap()],
    };
    assert_eq!(
        decide(config.clone(), &[Place::Driver], Event::Timer)
            .await
            .unwrap()
            .actions,
        [Action::Prune(prune)]
    );
    assert_fails(
        decide(config, &[Place::Node, Place::Bucket], Event::Timer).await,
        Denied,
        &["prune: [driver]"],
    );
}

#[tokio::test]
async fn leave_to_prune_ends_at_the_edge_of_the_job() {
    let outcome = decide(
        json!({"misdeed": "prune", "path": "/home"}),
        &[Place::Driver],
        Event::Timer,
    )
    .await;
    assert_fails(outcome, BadReply, &["`/home` is outside the job"]);
}
