//! The `local` provider, and the cap on nodes.

use nodeferry_runtime::ErrorKind::{InvalidConfig, NotFound, OverLimit};
use nodeferry_runtime::{Filter, Launch, Tags};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::rig::{Rig, assert_fails};

fn tag(key: &str, value: &str) -> Tags {
    Tags::from([(key.to_owned(), value.to_owned())])
}

fn launch(count: u32) -> Launch {
    Launch {
        count,
        tags: tag("role", "worker"),
        ..Launch::default()
    }
}

#[tokio::test]
async fn nodes_are_created_tagged_filtered_and_terminated() {
    let provider = Rig::default().provider("local", Value::Null).await;
    let nodes = provider.create(&launch(2)).await.unwrap();
    assert_eq!(provider.list(&Filter::default()).await.unwrap(), nodes);

    provider
        .set_tags(&nodes[1].id, &tag("a key", "é \"x\""))
        .await
        .unwrap();
    let tagged = provider
        .list(&Filter {
            tags: tag("a key", "é \"x\""),
            ..Filter::default()
        })
        .await
        .unwrap();
    assert_eq!(
        (tagged.len(), &tagged[0].id, &*tagged[0].tags["role"]),
        (1, &nodes[1].id, "worker")
    );

    for _ in 0..2 {
        assert_eq!(
            provider.terminate(&[nodes[1].id.clone()]).await.unwrap()[0].result,
            Ok(())
        );
    }
    assert_eq!(provider.list(&Filter::default()).await.unwrap(), nodes[..1]);
    assert_fails(
        provider.set_tags(&nodes[1].id, &Tags::new()).await,
        NotFound,
        &["has no node"],
    );
}

#[tokio::test]
async fn a_repeated_launch_makes_only_the_missing_nodes() {
    let provider = Rig::default().provider("local", Value::Null).await;
    let keyed = |count| Launch {
        idempotency_key: Some("key".to_owned()),
        ..launch(count)
    };
    let first = provider.create(&keyed(1)).await.unwrap();
    assert_eq!(provider.create(&keyed(2)).await.unwrap()[0], first[0]);
    assert_eq!(provider.list(&Filter::default()).await.unwrap().len(), 2);
}

#[tokio::test]
async fn tags_set_side_by_side_are_all_kept() {
    let provider = Rig::default().provider("local", Value::Null).await;
    let id = provider.create(&launch(1)).await.unwrap().remove(0).id;
    let set = |index: u32| {
        let (provider, id) = (provider.clone(), id.clone());
        async move {
            provider
                .set_tags(&id, &tag(&index.to_string(), ""))
                .await
                .unwrap()
        }
    };
    (0..10).map(set).collect::<JoinSet<_>>().join_all().await;
    assert_eq!(
        provider.list(&Filter::id(id)).await.unwrap()[0].tags.len(),
        11
    );
}

#[tokio::test]
async fn a_bad_launch_is_refused_by_name() {
    let provider = Rig::default().provider("local", Value::Null).await;
    let misspelt = Launch {
        config: json!({"comand": []}),
        ..launch(1)
    };
    assert_fails(
        provider.create(&misspelt).await,
        InvalidConfig,
        &["`comand`", "`command`"],
    );
    let unlistable = Launch {
        tags: tag("k", "\n"),
        ..launch(1)
    };
    assert_fails(
        provider.create(&unlistable).await,
        InvalidConfig,
        &["the tag `k`"],
    );
}

#[tokio::test]
async fn state_from_a_newer_release_is_refused() {
    let rig = Rig::default();
    rig.memory
        .state
        .lock()
        .entry("local".to_owned())
        .or_default()
        .value = br#"{"version": 2}"#.to_vec();
    let error = rig
        .provider("local", Value::Null)
        .await
        .list(&Filter::default())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("upgrade nodeferry"), "{error}");
}

#[tokio::test]
async fn two_launches_cannot_both_take_the_last_room() {
    let rig = Rig::default().limiting(json!({"max_nodes": 3}));
    let (provider, two) = (rig.provider("local", Value::Null).await, launch(2));
    let (first, second) = tokio::join!(provider.create(&two), provider.create(&two));
    assert_eq!(first.unwrap().len(), 2);
    assert_fails(second, OverLimit, &["`limits.max_nodes` is 3"]);
    assert_eq!(rig.memory.nodes.lock().len(), 2);
}

#[tokio::test]
async fn max_nodes_binds_a_plugin_that_creates_nodes_unasked() {
    let rig = Rig::granting(json!({"connect": {"local": true}})).limiting(json!({"max_nodes": 3}));
    assert!(
        rig.commit(json!({"local-nodes": 9}))
            .await
            .unwrap_err()
            .to_string()
            .contains("max_nodes")
    );
    assert_eq!(rig.memory.nodes.lock().len(), 3);
}
