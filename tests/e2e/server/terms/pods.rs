//! Both kinds of Kubernetes identity, on the test cluster.

use super::*;
use crate::harness::{Namespace, Pod};

const ALL: &[&str] = &["get", "list", "create", "patch", "delete"];

struct Tenant {
    client: Client,
    namespace: Namespace,
    pod: String,
}

fn pods(namespace: Option<&str>) -> Value {
    let config = namespace.map_or(json!({}), |name| json!({"namespace": name}));
    let worker = json!({"config": {"spec": Pod::busybox("").0["spec"]}});
    json!({"provider": {"plugin": "kubernetes", "config": config}, "node_types": {"worker": worker}})
}

/// Red has a kubeconfig of its own. For blue the server, which is the cluster's administrator,
/// impersonates. Both grants and RBAC hold each to its namespace, where it has a pod.
fn tenants() -> (Server, [Tenant; 2]) {
    let [red, blue] = [Namespace::new(), Namespace::new()];
    let rules = [("pods", ALL), ("pods/exec", &["create"][..])];
    let [token, _] = [&red, &blue].map(|namespace| namespace.account("tenant", &rules));
    let sandbox = red.sandbox();
    sandbox.write(
        "red.kubeconfig",
        red.sandbox_as(json!({"token": token}))
            .read("../kubeconfig"),
    );
    let tenants = json!({
        "red": {"kubernetes": {"kubeconfig": "red.kubeconfig"}, "grants": grants(&[&red.name])},
        "blue": {"kubernetes": {"impersonate": {"user": user(&blue)}}, "grants": grants(&[&blue.name])},
    });
    let server = serve(sandbox, &json!({"tenants": tenants}));
    let tenants = [("red", red), ("blue", blue)].map(|(name, namespace)| {
        let client = server.writer(name);
        let pod = one_node(&client, pods(None));
        namespace.wait_for_phase(&pod, "Running");
        upload_rogue(&client);
        Tenant {
            client,
            namespace,
            pod,
        }
    });
    (server, tenants)
}

fn user(namespace: &Namespace) -> String {
    format!("system:serviceaccount:{}:tenant", namespace.name)
}

fn grants(namespaces: &[&str]) -> Value {
    let rule = json!({"resources": ["pods"], "verbs": ALL, "namespaces": namespaces});
    json!({"kubernetes": [rule], "connect": {"pods": namespaces}})
}

/// Tries each way to `other`'s pod. Each must be refused with `cause`.
fn pry(own: &Tenant, other: &Tenant, cause: &str) {
    let (client, namespace, before) = (
        &own.client,
        &other.namespace.name,
        other.namespace.get(&other.pod),
    );
    nodes_of(client, pods(Some(namespace))).is(403).says(cause);
    for (verb, body) in [
        ("list", Value::Null),
        ("get", Value::Null),
        ("create", Pod::busybox("planted").0),
        ("patch", json!({"metadata": {"labels": {"seen": "yes"}}})),
        ("delete", Value::Null),
    ] {
        let request =
            json!({"verb": verb, "namespace": namespace, "name": other.pod, "body": body});
        nodes_of(client, rogue(json!({"kubernetes": request})))
            .is(403)
            .says(cause);
    }
    let claim = json!({"id": "stolen", "pod": [namespace, other.pod, before["metadata"]["uid"]]});
    nodes_of(client, rogue(json!({"nodes": [claim]}))).ok();
    exec(client, "stolen", "touch /tmp/visited").is(403);
    client.get(&format!("{C}/nodes/stolen/logs")).is(403);
    assert!(failure(sync(client, "stolen:/etc", "taken")).is_some());

    other
        .namespace
        .shell(&other.pod, "test ! -e /tmp/visited")
        .ok();
    let after = other
        .namespace
        .kubectl(&["get", "pods", "-o", "json"])
        .run()
        .ok()
        .json()["items"]
        .clone();
    assert_eq!(after.as_array().unwrap().len(), 1);
    for key in ["uid", "labels", "deletionTimestamp"] {
        assert_eq!(after[0]["metadata"][key], before["metadata"][key]);
    }
}

#[test]
#[ignore = "needs the test cluster"]
fn grants_hold_each_tenant_to_its_own_pods() {
    let (_server, [red, blue]) = tenants();
    for Tenant {
        client,
        namespace,
        pod,
    } in [&red, &blue]
    {
        shell(
            client,
            pod,
            &format!(
                "mkdir -p /tmp/out && echo {} > /tmp/out/name",
                namespace.name
            ),
        );
        assert_eq!(failure(sync(client, "*:/tmp/out", "out")), None);
        assert_eq!(
            client.get("/v1/files?path=out/name").ok().text().trim(),
            namespace.name
        );
    }
    pry(&red, &blue, "has no grant");
    pry(&blue, &red, "has no grant");
}

#[test]
#[ignore = "needs the test cluster"]
fn identity_holds_each_tenant_to_its_own_pods_even_if_its_grants_do_not() {
    let (server, [red, blue]) = tenants();
    let mut file: Value = serde_json::from_str(&server.sandbox.read("tenants.yaml")).unwrap();
    file["defaults"] = json!({"may_share": ["namespaces"]});
    file["tenants"]["red"]["grants"] = grants(&[&red.namespace.name, &blue.namespace.name]);
    file["tenants"]["blue"]["grants"] = grants(&[&blue.namespace.name, &red.namespace.name]);
    server.sandbox.write("tenants.yaml", file.to_string());
    server.operator().post("/v1/reload", json!({})).ok();
    for (own, other) in [(&red, &blue), (&blue, &red)] {
        pry(own, other, &user(&own.namespace));
    }
    // An exec is a connection of its own, which must not fall back on the server's identity.
    let rules =
        r#"{"rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list"]}]}"#;
    blue.namespace
        .kubectl(&["patch", "role", "tenant", "-p", rules])
        .run()
        .ok();
    nodes_of(&blue.client, pods(None)).ok();
    wait_until("its exec is forbidden", || {
        exec(&blue.client, &blue.pod, "true")
            .text()
            .contains("pods/exec")
    });
}

#[test]
#[ignore = "needs the test cluster"]
fn tenant_without_an_identity_does_not_borrow_the_servers() {
    let namespace = Namespace::new();
    let server = serve(namespace.sandbox(), &json!({"tenants": {"red": {}}}));
    let refusal = server
        .writer("red")
        .put(C, pods(None))
        .says("Ask the operator");
    assert!(!refusal.text().contains(&namespace.name), "{refusal}");
}
