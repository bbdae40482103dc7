//! A call that goes over a limit fails alone, and says why.

use std::sync::Arc;

use nodeferry_runtime::ErrorKind::{OverLimit, Trapped};
use nodeferry_runtime::{Filter, Tags};
use serde_json::json;

use crate::rig::{Rig, assert_fails};

#[tokio::test]
async fn a_misdeed_fails_only_its_own_call() {
    for (deed, limits, kind, cause) in [
        (
            "spin",
            json!({"provider_cpu_time": "200ms"}),
            OverLimit,
            "CPU time of 200ms",
        ),
        (
            "eat-memory",
            json!({}),
            OverLimit,
            "memory limit of 256 MiB",
        ),
        (
            "eat-memory",
            json!({"memory": "8MiB"}),
            OverLimit,
            "memory limit of 8 MiB",
        ),
        (
            "panic",
            json!({}),
            Trapped,
            "the rogue provider gives up\\u{1b}[2J",
        ),
        ("recurse", json!({}), Trapped, "trapped: "),
    ] {
        let provider = Rig::default()
            .limiting(limits)
            .provider("rogue-provider", json!({"do": deed, "when": "now"}))
            .await;
        let now = Filter {
            tags: Tags::from([("now".to_owned(), String::new())]),
            ..Filter::default()
        };
        assert_fails(
            provider.list(&now).await,
            kind,
            &["plugin rogue-provider (", cause],
        );
        assert_eq!(
            provider.list(&Filter::default()).await,
            Ok(Vec::new()),
            "after {deed}"
        );
    }
}

#[tokio::test]
async fn waiting_spends_wall_time_and_no_cpu_time() {
    let provider =
        Rig::default().limiting(json!({"provider_cpu_time": "200ms", "wall_time": "1s"}));
    assert_fails(
        provider.commit(json!("sleep")).await,
        OverLimit,
        &["wall time of 1s", "limits.wall_time"],
    );
}

#[tokio::test]
async fn a_spinning_call_holds_up_no_other_on_its_thread() {
    let spinning = Rig::default()
        .limiting(json!({"provider_cpu_time": "1h"}))
        .rogue(json!("spin"))
        .await;
    let honest = Rig::default().rogue(json!({"nodes": [{"id": "a"}]})).await;
    let all = Filter::default();
    let later = async {
        tokio::task::yield_now().await;
        honest.list(&all).await
    };
    tokio::select! {
        biased;
        stopped = spinning.list(&all) => panic!("{stopped:?}"),
        nodes = later => assert_eq!(nodes.unwrap().len(), 1),
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn more_calls_than_the_pool_holds_wait_their_turn() {
    let rig = Rig::default();
    let provider = rig.rogue(json!({"hoard": 1})).await;
    let mut calls = tokio::task::JoinSet::new();
    for provider in vec![provider; 300] {
        calls.spawn(async move { provider.list(&Filter::default()).await.unwrap().len() });
    }
    assert_eq!(calls.join_all().await, [1; 300]);
}

#[tokio::test]
async fn state_is_capped() {
    let rig = Rig::default();
    assert!(
        rig.commit(json!({"hoard": 1 << 20}))
            .await
            .unwrap_err()
            .to_string()
            .contains("limit of 1 MiB")
    );
    assert!(rig.memory.state.lock().is_empty());
    rig.commit(json!({"hoard": 1000})).await.unwrap();
    assert_eq!(rig.memory.state.lock()["rogue-provider"].value.len(), 1002);
}

#[tokio::test]
async fn a_reply_is_capped() {
    let rig = Rig::default();
    assert_fails(
        rig.commit(json!({"ramble": 65 << 20})).await,
        OverLimit,
        &["limit of 64 MiB"],
    );
    let nodes = rig
        .rogue(json!({"ramble": 1 << 20}))
        .await
        .list(&Filter::default())
        .await
        .unwrap();
    assert!(nodes[0].reason.as_ref().unwrap().len() < 300);
}

#[tokio::test]
async fn what_wasi_allocates_for_a_guest_is_capped() {
    let take = async |config| {
        Rig::default()
            .provider("rogue-wasi", config)
            .await
            .list(&Filter::default())
            .await
    };
    take(json!({"random": 64 << 10, "timers": 100}))
        .await
        .unwrap();
    assert_fails(
        take(json!({"random": (64 << 10) + 1})).await,
        Trapped,
        &["exceeds"],
    );
    assert_fails(
        take(json!({"timers": 2000})).await,
        Trapped,
        &["resource table"],
    );
}

#[tokio::test]
async fn logs_are_named_escaped_and_capped() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_writer(Arc::new(file.reopen().unwrap()))
        .finish();
    let _logging = tracing::subscriber::set_default(subscriber);
    Rig::default().commit(json!("shout")).await.unwrap();
    let log = std::fs::read_to_string(&file).unwrap();
    let lines: Vec<_> = log.lines().collect();
    assert!(
        lines[0].contains("plugin rogue-provider") && lines[0].ends_with("look\\u{1b}[2J"),
        "{}",
        lines[0]
    );
    assert!(lines.len() < 1000 && lines.last().unwrap().contains("logs too much"));
}
