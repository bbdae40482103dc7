//! Faults that a real API server will not produce on demand.

use nodeferry_runtime::ErrorKind::{Denied, Other, Unavailable};
use nodeferry_runtime::Launch;
use serde_json::{Value, json};

use crate::rig::{Rig, assert_fails};

fn rig(answers: impl IntoIterator<Item = (u16, Value)>) -> Rig {
    let rule =
        json!({"resources": ["pods"], "verbs": ["list", "patch", "delete"], "namespaces": ["a"]});
    Rig::granting(json!({"kubernetes": [rule]})).answering(answers)
}

fn request(verb: &str) -> Value {
    json!({"kubernetes": {"verb": verb, "namespace": "a", "name": "p", "body": {}}})
}

fn page(name: &str, token: &str) -> (u16, Value) {
    (
        200,
        json!({"metadata": {"continue": token}, "items": [{"metadata": {"name": name}}]}),
    )
}

fn pod(cluster: &str, version: &str) -> (u16, Value) {
    let labels = json!({"nodeferry.dev/cluster": cluster});
    (
        200,
        json!({"metadata": {"name": "p", "uid": "u", "resourceVersion": version, "labels": labels}}),
    )
}

#[tokio::test]
async fn a_list_that_expires_between_pages_starts_again() {
    let rig = rig([
        page("stale", "one"),
        (410, json!({})),
        page("a", "two+"),
        page("b", ""),
    ]);
    assert_eq!(rig.commit(request("list")).await, Ok(json!(["a", "b"])));
    let requests = rig.requests();
    assert_eq!(requests[2], requests[0]);
    assert_eq!(requests[3].0, format!("{}&continue=two%2B", requests[0].0));
}

#[tokio::test]
async fn a_list_whose_token_follows_its_items_is_paged_too() {
    let first = json!({"items": [{"metadata": {"name": "a"}}], "metadata": {"continue": "one"}});
    let rig = rig([(200, first), page("b", "")]);
    assert_eq!(rig.commit(request("list")).await, Ok(json!(["a", "b"])));
    assert!(rig.requests()[1].0.ends_with("&continue=one"));
}

#[tokio::test]
async fn a_list_is_capped_over_all_its_pages() {
    let name = "n".repeat(33 << 20);
    let rig = rig([page(&name, "one"), page(&name, "")]);
    assert_fails(
        rig.commit(request("list")).await,
        Other,
        &["limit of 64 MiB: narrow the query"],
    );
}

#[tokio::test]
async fn a_list_that_fails_midway_gives_no_part() {
    let rig =
        rig((0..5).flat_map(|_| [page("a", "one"), (503, json!({"message": "etcd is down"}))]));
    assert_fails(
        rig.commit(request("list")).await,
        Unavailable,
        &["etcd is down"],
    );
}

#[tokio::test]
async fn a_pod_that_leaves_the_cluster_after_the_check_is_not_changed() {
    for (verb, condition) in [("patch", "metadata"), ("delete", "preconditions")] {
        let rig = rig([pod("mine", "1"), (409, json!({})), pod("theirs", "2")]);
        assert_fails(
            rig.commit(request(verb)).await,
            Denied,
            &["not in cluster mine"],
        );
        assert_eq!(rig.requests()[1].1[condition]["resourceVersion"], "1");
    }
}

#[tokio::test]
async fn a_pod_that_only_changes_after_the_check_is_tried_again() {
    let rig = rig([
        pod("mine", "1"),
        (409, json!({})),
        pod("mine", "2"),
        pod("mine", "3"),
    ]);
    assert_eq!(rig.commit(request("patch")).await, Ok(json!(["p"])));
    assert_eq!(rig.requests()[3].1["metadata"]["resourceVersion"], "2");
}

#[tokio::test]
async fn a_repeated_launch_finds_the_pod_that_its_key_made() {
    let create = async |key: &str, answers: Vec<(u16, Value)>| {
        let rig = Rig::default().answering(answers);
        let (config, idempotency_key) = (json!({"spec": {}}), Some(key.to_owned()));
        let launch = Launch {
            config,
            count: 1,
            idempotency_key,
            ..Launch::default()
        };
        let outcome = rig
            .provider("kubernetes", Value::Null)
            .await
            .create(&launch)
            .await;
        (
            outcome.map(|nodes| nodes[0].id.to_string()),
            rig.requests().pop().unwrap().1,
        )
    };
    let (none, lost) = ((200, json!({"items": []})), (418, Value::Null));
    let (_, mut made) = create("key", vec![none.clone(), lost.clone()]).await;
    let name = made["metadata"]["name"].as_str().unwrap().to_owned();
    (made["metadata"]["uid"], made["metadata"]["namespace"]) = (json!("u"), json!("current"));

    let listed = vec![(200, json!({"items": [made]}))];
    let raced = vec![none.clone(), (409, json!({})), (200, made)];
    for answers in [listed, raced] {
        assert_eq!(create("key", answers).await.0.as_ref(), Ok(&name));
    }
    assert_ne!(
        create("another", vec![none, lost]).await.1["metadata"]["name"],
        name
    );
}

#[tokio::test]
async fn terminate_repeats_only_the_pods_that_failed() {
    let (found, deleted) = (pod("mine", "1"), (200, json!({})));
    let answers = [
        found.clone(),
        deleted.clone(),
        found.clone(),
        (503, json!({})),
        found,
        deleted,
    ];
    let rig = Rig::default().answering(answers);
    let ids = ["done", "slow"].map(|id| id.parse().unwrap());
    let ended = rig
        .provider("kubernetes", Value::Null)
        .await
        .terminate(&ids)
        .await
        .unwrap();
    assert_eq!(
        Vec::from_iter(ended.into_iter().map(|end| end.result)),
        [Ok(()), Ok(())]
    );
    let requests = rig.requests();
    let deletions = requests
        .iter()
        .filter_map(|(line, _)| line.strip_prefix("DELETE /api/v1/namespaces/current/pods/"));
    assert_eq!(Vec::from_iter(deletions), ["done", "slow", "slow"]);
}
