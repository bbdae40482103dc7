//! What the host makes of a provider's answers.

use std::collections::BTreeMap;

use nodeferry_runtime::ErrorKind::{BadReply, Denied, Other, Throttled, Trapped};
use nodeferry_runtime::{Launch, NodeId, NodeType};
use serde_json::json;

use crate::rig::{Rig, assert_fails};

#[tokio::test]
async fn one_bad_node_fails_the_whole_list() {
    for (node, cause) in [
        (
            json!({"id": "a; rm -rf ~"}),
            "`a; rm -rf ~` is not a valid node id",
        ),
        (json!({"id": "../a"}), "not a valid node id"),
        (json!({"id": "good"}), "lists node good twice"),
        (
            json!({"id": "a", "address": "10.0.0.1 -oProxyCommand"}),
            "not an IP address",
        ),
        (
            json!({"id": "a", "tags": [["k", "\u{1b}[2J"]]}),
            "control character",
        ),
        (
            json!({"id": "a", "tags": [["k", "1"], ["k", "2"]]}),
            "occurs twice",
        ),
        (
            json!({"id": "a", "pod": ["ns", "p/exec?x=", "1"]}),
            "not a pod's name",
        ),
        (
            json!({"id": "a", "pod": ["ns", "p", ""]}),
            "not a pod's UID",
        ),
        (json!({"id": "a", "local": ".."}), "not a valid node id"),
    ] {
        let outcome = Rig::default()
            .commit(json!({"nodes": [{"id": "good"}, node]}))
            .await;
        assert_fails(outcome, BadReply, &["rogue-provider", cause]);
    }
}

#[tokio::test]
async fn a_short_launch_is_an_error() {
    let provider = Rig::default().rogue(json!({"nodes": []})).await;
    let outcome = provider
        .create(&Launch {
            count: 3,
            ..Launch::default()
        })
        .await;
    assert_fails(
        outcome,
        BadReply,
        &["3 nodes were asked for, and it gave 2"],
    );
}

#[tokio::test]
async fn terminate_goes_in_batches_and_one_failure_stops_no_other() {
    let ids =
        ["fatal", "a", "a", "stuck", "b", "forgotten", "c"].map(|id| id.parse::<NodeId>().unwrap());
    let ended = Rig::default()
        .rogue(json!({"nodes": []}))
        .await
        .terminate(&ids)
        .await
        .unwrap();
    let kinds: Vec<_> = ended
        .iter()
        .map(|end| (end.id.as_str(), end.result.as_ref().err().map(|e| e.kind())))
        .collect();
    let (trapped, failed, unsaid) = (Some(Trapped), Some(Other), Some(BadReply));
    assert_eq!(
        kinds,
        [
            ("fatal", trapped),
            ("a", trapped),
            ("stuck", failed),
            ("b", None),
            ("forgotten", unsaid),
            ("c", None)
        ]
    );
    assert_fails(ended[2].result.clone(), Other, &["in a batch of 2"]);
}

#[tokio::test]
async fn a_throttled_call_is_repeated_within_its_wall_time() {
    assert_eq!(
        Rig::default().commit(json!({"throttle": 2})).await,
        Ok(json!(3))
    );
    let hasty = Rig::default().limiting(json!({"wall_time": "1s"}));
    assert_fails(
        hasty.commit(json!({"throttle": 100})).await,
        Throttled,
        &["slow down"],
    );
}

#[tokio::test]
async fn optional_interfaces_are_called_where_they_are_exported() {
    let rig = Rig::default();
    let provider = rig.rogue(json!({"throttle": 0})).await;
    provider.ensure().await.unwrap();
    provider.destroy().await.unwrap();
    provider.after_round().await.unwrap();
    assert_eq!(rig.memory.state.lock()["rogue-provider"].value, b"3");
    assert_eq!(provider.safe_to_scale().await, Ok(false));
    assert_eq!(
        provider.diagnose(&Default::default()).await.unwrap()[0].detail,
        "none\\u{1b}[2J"
    );
    assert_eq!(
        provider.render(false).await,
        Ok(Some(vec![json!({"kind": "Nothing"})]))
    );
    assert_fails(provider.render(true).await, Denied, &["no backend"]);

    let mut node_types = BTreeMap::from([("worker".to_owned(), NodeType::default())]);
    assert_eq!(
        provider.complete(&mut node_types).await,
        Ok(json!({"do": "spin"}))
    );
    assert_eq!(node_types["worker"].resources["CPU"], 2.0);
    assert_fails(
        provider.config_for_head().await,
        BadReply,
        &["\"do\" is a required property"],
    );
}

#[tokio::test]
async fn optional_interfaces_are_harmless_where_they_are_not() {
    let config = json!({"namespace": "a"});
    let provider = Rig::default().provider("kubernetes", config.clone()).await;
    assert_eq!(
        (provider.ensure().await, provider.safe_to_scale().await),
        (Ok(()), Ok(true))
    );
    assert_eq!(
        (
            provider.render(false).await,
            provider.diagnose(&Default::default()).await
        ),
        (Ok(None), Ok(Vec::new()))
    );
    assert_eq!(provider.config_for_head().await, Ok(config));
}
