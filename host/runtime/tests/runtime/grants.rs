//! Each grant, and its twin without.

use nodeferry_runtime::ErrorKind::{Denied, InvalidConfig};
use nodeferry_runtime::{Filter, Launch, Limits, PluginSource, Tags};
use serde_json::{Value, json};

use crate::rig::{RUNTIME, Rig, assert_fails};

const VERBS: [&str; 5] = ["get", "list", "create", "patch", "delete"];

fn pods(verbs: &[&str], namespace: &str) -> Rig {
    Rig::granting(
        json!({"kubernetes": [{"resources": ["pods"], "verbs": verbs, "namespaces": [namespace]}]}),
    )
}

fn request(verb: &str) -> Value {
    json!({"kubernetes": {"verb": verb, "namespace": "a", "name": "p", "body": {}}})
}

#[tokio::test]
async fn each_verb_works_with_its_grant() {
    let mine = json!({"metadata": {"name": "p", "labels": {"nodeferry.dev/cluster": "mine"}}, "items": []});
    for (verb, method) in VERBS
        .into_iter()
        .zip(["GET", "GET", "POST", "PATCH", "DELETE"])
    {
        let rig = pods(&[verb], "a").answering([(200, mine.clone()), (200, mine.clone())]);
        rig.commit(request(verb)).await.unwrap();
        assert!(
            rig.requests()
                .last()
                .unwrap()
                .0
                .starts_with(&format!("{method} /api/v1/namespaces/a/pods"))
        );
    }
}

#[tokio::test]
async fn without_its_grant_no_verb_reaches_the_server() {
    for verb in VERBS {
        let others: Vec<_> = VERBS.into_iter().filter(|other| *other != verb).collect();
        for rig in [Rig::default(), pods(&others, "a"), pods(&VERBS, "b")] {
            let grant = format!(
                r#"kubernetes: [{{resources: [pods], verbs: [{verb}], namespaces: ["a"]}}]"#
            );
            assert_fails(
                rig.commit(request(verb)).await,
                Denied,
                &["rogue-provider", &grant],
            );
            assert_eq!(rig.requests(), []);
        }
    }
}

#[tokio::test]
async fn no_name_reaches_a_subresource_or_another_path() {
    for (part, text) in [
        ("name", "p/exec"),
        ("name", ".."),
        ("name", "p?watch=1"),
        ("name", "p%2Flog"),
        ("name", ""),
    ]
    .into_iter()
    .chain([("resource", "pods/log"), ("namespace", "a/../b")])
    {
        let mut deed = request("get");
        deed["kubernetes"][part] = json!(text);
        assert_fails(
            pods(&VERBS, "*").commit(deed).await,
            InvalidConfig,
            &["is not a Kubernetes"],
        );
    }
}

#[tokio::test]
async fn listing_the_apis_needs_some_kubernetes_grant() {
    let groups = json!({"groups": [{"versions": [{"groupVersion": "ray.io/v1"}]}]});
    let granted = pods(&["get"], "a").answering([(200, groups)]);
    assert_eq!(
        granted.commit(json!("api-versions")).await,
        Ok(json!(["v1", "ray.io/v1"]))
    );
    assert_fails(
        Rig::default().commit(json!("api-versions")).await,
        Denied,
        &["no grant"],
    );
}

#[tokio::test]
async fn local_nodes_need_their_grant() {
    let (granted, bare) = (
        Rig::granting(json!({"connect": {"local": true}})),
        Rig::default(),
    );
    granted.commit(json!({"local-nodes": 1})).await.unwrap();
    assert_fails(
        bare.commit(json!({"local-nodes": 1})).await,
        Denied,
        &["connect: {local: true}"],
    );
    assert_eq!(
        (
            granted.memory.nodes.lock().len(),
            bare.memory.nodes.lock().len()
        ),
        (1, 0)
    );
}

#[tokio::test]
async fn a_connection_needs_a_grant_of_its_own() {
    let (pod, local) = (
        json!({"id": "n", "pod": ["a", "p", "1"]}),
        json!({"id": "n", "local": "n"}),
    );
    for (node, right, wrong, advice) in [
        (
            pod,
            json!({"pods": ["a"]}),
            json!({"pods": ["b"], "local": true}),
            r#"connect: {pods: ["a"]}"#,
        ),
        (
            local,
            json!({"local": true}),
            json!({"pods": ["*"]}),
            "connect: {local: true}",
        ),
    ] {
        let check = async |connect| {
            let provider = Rig::granting(json!({"connect": connect}))
                .rogue(json!({"nodes": [node]}))
                .await;
            let nodes = provider.list(&Filter::default()).await.unwrap();
            provider.check_connection(nodes[0].connection.as_ref().unwrap())
        };
        assert_eq!(check(right).await, Ok(()));
        assert_fails(check(wrong).await, Denied, &["rogue-provider", advice]);
    }
}

#[tokio::test]
async fn only_a_built_in_gets_the_grants_that_it_asks_for() {
    let all = Filter::default();
    assert_eq!(
        Rig::default()
            .provider("local", Value::Null)
            .await
            .list(&all)
            .await,
        Ok(Vec::new())
    );

    let same_bytes = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../providers/components/local.wasm"
    );
    let file = RUNTIME
        .load(&PluginSource::File(same_bytes.into()), &Limits::default())
        .await
        .unwrap();
    let provider = Rig::default().configure(file, Value::Null).await.unwrap();
    assert_fails(
        provider.list(&all).await,
        Denied,
        &["local.wasm", "no grant"],
    );
}

#[tokio::test]
async fn written_grants_replace_those_of_a_built_in() {
    let provider = Rig::granting(json!({}))
        .provider("local", Value::Null)
        .await;
    assert_fails(
        provider.list(&Filter::default()).await,
        Denied,
        &["no grant"],
    );
}

#[tokio::test]
async fn a_read_only_provider_is_never_asked_for_a_change() {
    let provider = Rig::default()
        .provider("kubernetes", json!({"selector": ""}))
        .await;
    let id = "p".parse().unwrap();
    assert_eq!(provider.grants().connect.pods, ["current"]);
    assert_fails(
        provider.create(&Launch::default()).await,
        Denied,
        &["read-only", "manage: true"],
    );
    assert_fails(
        provider.set_tags(&id, &Tags::new()).await,
        Denied,
        &["read-only"],
    );
    assert_fails(provider.terminate(&[id]).await, Denied, &["read-only"]);
}

#[tokio::test]
async fn wasi_holds_no_variable_argument_or_folder() {
    let nodes = Rig::default()
        .provider("rogue-wasi", Value::Null)
        .await
        .list(&Filter::default())
        .await
        .unwrap();
    assert_eq!(
        json!(nodes[0].tags),
        json!({"arguments": "0", "folders": "0", "variables": "0"})
    );
}
