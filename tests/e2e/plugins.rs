//! Providers that misbehave, and the edges of the `kubernetes` one, through the command line.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::harness::{Namespace, Output, Pod, Run, Sandbox, repository, wait_until};

const CLUSTER_LABEL: &str = "nodeferry.dev/cluster";

fn fixture(name: &str) -> PathBuf {
    repository(&format!("tests/plugins/components/{name}.wasm"))
}

/// Makes the rogue provider serve the cluster `mine`. It commits its deed whenever it lists nodes.
fn employ_rogue(sandbox: &Sandbox, deed: Value, grants: &Value) {
    let provider =
        json!({"plugin": fixture("rogue-provider"), "config": {"do": deed}, "grants": grants});
    let limits = json!({"provider_cpu_time": "1s", "max_nodes": 2});
    sandbox.write(
        "nodeferry.yaml",
        json!({"cluster": "mine", "provider": provider, "limits": limits}).to_string(),
    );
}

fn all_verbs_in(namespace: &Namespace) -> Value {
    let verbs = ["get", "list", "create", "patch", "delete"];
    json!({"kubernetes": [{"resources": ["pods"], "verbs": verbs, "namespaces": [namespace.name]}]})
}

/// Has the rogue provider send one request to `namespace`.
fn ask(sandbox: &Sandbox, grants: &Value, namespace: &Namespace, mut request: Value) -> Output {
    request["namespace"] = json!(namespace.name);
    employ_rogue(sandbox, json!({"kubernetes": request}), grants);
    sandbox.run(&["nodes", "--json"])
}

/// The names of the objects that the request showed to the plugin.
#[track_caller]
fn seen(output: Output) -> Value {
    serde_json::from_str(output.ok().json()[0]["tags"]["result"].as_str().unwrap()).unwrap()
}

fn pod_of(cluster: &str, name: &str) -> Pod {
    let mut pod = Pod::busybox(name);
    pod.0["metadata"]["labels"][CLUSTER_LABEL] = json!(cluster);
    pod
}

/// A pod that is never scheduled, so nothing but the test changes it.
fn idle(pod: Pod) -> Value {
    pod.spec("schedulerName", json!("nobody")).0
}

#[test]
fn misbehaving_provider_fails_with_its_name_and_the_cause() {
    let sandbox = Sandbox::new();
    for (deed, cause) in [
        (json!("spin"), "used up its CPU time of 1s"),
        (json!("eat-memory"), "memory limit of 256 MiB"),
        (json!("panic"), "the rogue provider gives up"),
        (
            json!({"nodes": [{"id": "$(reboot)"}]}),
            "`$(reboot)` is not a valid node id",
        ),
        (json!({"local-nodes": 1}), "connect: {local: true}"),
    ] {
        employ_rogue(&sandbox, deed, &json!({}));
        let output = sandbox
            .run(&["nodes"])
            .exits(1)
            .says("plugin rogue-provider")
            .says(cause);
        assert!(
            output.stdout.is_empty() && output.stderr.lines().count() == 1,
            "{output}"
        );
        assert!(!output.stderr.contains('\x1b'), "{output}");
    }
}

#[test]
fn file_that_is_no_provider_is_refused_for_what_it_is() {
    let sandbox = Sandbox::new();
    let mut newer = std::fs::read(fixture("rogue-wasi")).unwrap();
    while let Some(start) = newer.windows(6).position(|window| window == b"@0.1.0") {
        newer[start + 3] = b'9';
    }
    for (file, cause) in [
        (
            sandbox.write("text.wasm", "hello"),
            "is not a WebAssembly component",
        ),
        (
            sandbox.write("module.wasm", b"\0asm\x01\0\0\0"),
            "is a core WebAssembly module",
        ),
        (
            sandbox.write("newer.wasm", newer),
            "version `0.9.0` of the plugin contract",
        ),
        (fixture("other-world"), "is a component for another world"),
        (
            fixture("rogue-policy"),
            "is a sync policy, not a node provider",
        ),
    ] {
        sandbox.write(
            "nodeferry.yaml",
            json!({"cluster": "mine", "provider": {"plugin": file}}).to_string(),
        );
        sandbox
            .run(&["nodes"])
            .exits(2)
            .says(file.file_name().unwrap().to_str().unwrap())
            .says(cause);
    }
}

#[test]
fn plugins_run_where_address_space_is_too_small_for_the_pool() {
    let sandbox = Sandbox::with_local_nodes(1, "");
    let limited = [
        "-c",
        r#"ulimit -v 3000000 && exec "$0" nodes --json"#,
        Sandbox::BINARY,
    ];
    assert_eq!(
        sandbox.program("sh").args(limited).run().ok().json()[0]["id"],
        sandbox.node_ids()[0]
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn another_namespace_is_reached_only_with_its_grant() {
    let (home, other) = (Namespace::new(), Namespace::new());
    other.create(&idle(pod_of("mine", "target")));
    let sandbox = home.sandbox();
    for verb in ["list", "get", "patch", "create", "delete"] {
        let body = if verb == "create" {
            idle(Pod::busybox("planted"))
        } else {
            json!({})
        };
        let request = json!({"verb": verb, "name": "target", "body": body});
        ask(&sandbox, &all_verbs_in(&home), &other, request.clone())
            .exits(1)
            .says("plugin rogue-provider")
            .says(&format!(
                "no grant to {verb} pods in namespace {}",
                other.name
            ));
        ask(&sandbox, &all_verbs_in(&other), &other, request).ok();
    }
    assert_eq!(
        other
            .kubectl(&["get", "pods", "-o", "name"])
            .run()
            .ok()
            .text(),
        "pod/planted\n"
    );
    assert_eq!(
        other.get("planted")["metadata"]["labels"][CLUSTER_LABEL],
        "mine"
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn another_clusters_pod_is_neither_seen_nor_changed() {
    let namespace = Namespace::new();
    for pod in [
        pod_of("mine", "ours"),
        pod_of("other", "theirs"),
        Pod::busybox("nobodys"),
    ] {
        namespace.create(&idle(pod));
    }
    let (sandbox, mut grants) = (namespace.sandbox(), all_verbs_in(&namespace));
    let send = |grants: &Value, request| ask(&sandbox, grants, &namespace, request);
    assert_eq!(
        seen(send(&grants, json!({"verb": "list"}))),
        json!(["ours"])
    );
    let selector = format!("{CLUSTER_LABEL}=other");
    assert_eq!(
        seen(send(&grants, json!({"verb": "list", "selector": selector}))),
        json!([])
    );
    for name in ["theirs", "nobodys"] {
        let before = namespace.get(name);
        assert_eq!(
            seen(send(&grants, json!({"verb": "get", "name": name}))),
            json!([])
        );
        for verb in ["patch", "delete"] {
            let body = json!({"metadata": {"labels": {CLUSTER_LABEL: "mine"}}});
            send(&grants, json!({"verb": verb, "name": name, "body": body}))
                .exits(1)
                .says("plugin rogue-provider")
                .says(&format!(
                    "may not {verb} pods/{name}, which is not in cluster mine"
                ));
        }
        assert_eq!(namespace.get(name), before);
    }

    grants["kubernetes"][0]["selector"] = json!("app=test");
    assert_eq!(
        seen(send(&grants, json!({"verb": "list"}))),
        json!(["nobodys", "ours", "theirs"])
    );
    assert_eq!(
        seen(send(&grants, json!({"verb": "get", "name": "theirs"}))),
        json!(["theirs"])
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn no_request_puts_a_pod_outside_its_cluster() {
    let (namespace, other) = (Namespace::new(), Namespace::new());
    namespace.create(&idle(pod_of("mine", "ours")));
    let (sandbox, grants) = (namespace.sandbox(), all_verbs_in(&namespace));
    let send = |verb, body| {
        ask(
            &sandbox,
            &grants,
            &namespace,
            json!({"verb": verb, "name": "ours", "body": body}),
        )
    };
    let pointer = "/metadata/labels/nodeferry.dev~1cluster";
    for patch in [
        json!({"metadata": {"labels": {CLUSTER_LABEL: "other"}}}),
        json!({"metadata": {"labels": null}}),
        json!([{"op": "remove", "path": pointer}]),
        json!([{"op": "copy", "from": "/metadata/labels/app", "path": pointer}]),
    ] {
        send("patch", patch)
            .exits(1)
            .says("plugin rogue-provider")
            .says("out of");
    }
    send("create", idle(pod_of("other", "planted")))
        .exits(1)
        .says("only the host sets the label");
    let mut elsewhere = idle(Pod::busybox("planted"));
    elsewhere["metadata"]["namespace"] = json!(other.name);
    send("create", elsewhere)
        .exits(2)
        .says("does not match the namespace");

    send(
        "patch",
        json!([{"op": "add", "path": "/metadata/labels/a", "value": "b"}]),
    )
    .ok();
    send(
        "patch",
        json!([{"op": "remove", "path": "/metadata/labels/app"}]),
    )
    .ok();
    assert_eq!(
        namespace.get("ours")["metadata"]["labels"],
        json!({"a": "b", CLUSTER_LABEL: "mine"})
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn max_nodes_binds_a_provider_that_hides_its_pods() {
    let namespace = Namespace::new();
    let (sandbox, grants) = (namespace.sandbox(), all_verbs_in(&namespace));
    let create = |name| {
        ask(
            &sandbox,
            &grants,
            &namespace,
            json!({"verb": "create", "body": idle(Pod::busybox(name))}),
        )
    };
    create("first").ok();
    create("second").ok();
    create("third").exits(1).says("`limits.max_nodes` is 2");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn max_nodes_counts_the_pods_of_every_grant_once() {
    let (home, other) = (Namespace::new(), Namespace::new());
    let (sandbox, mut grants) = (home.sandbox(), all_verbs_in(&home));
    let mut second = all_verbs_in(&other)["kubernetes"][0].take();
    second["selector"] = json!("app=test");
    grants["kubernetes"].as_array_mut().unwrap().push(second);
    let create = |namespace, name| {
        ask(
            &sandbox,
            &grants,
            namespace,
            json!({"verb": "create", "body": idle(Pod::busybox(name))}),
        )
    };
    create(&other, "first").ok();
    create(&home, "second").ok();
    other.kubectl(&["label", "pod", "first", "app-"]).run().ok();
    for namespace in [&home, &other] {
        create(namespace, "third")
            .exits(1)
            .says("`limits.max_nodes` is 2");
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn max_nodes_counts_a_deleted_pod_that_may_run_on_for_long() {
    let namespace = Namespace::new();
    let (sandbox, grants) = (namespace.sandbox(), all_verbs_in(&namespace));
    let send = |request| ask(&sandbox, &grants, &namespace, request);
    let create = |name| send(json!({"verb": "create", "body": idle(Pod::busybox(name))}));
    let stubborn = |name, grace: u32| {
        pod_of("mine", name)
            .running("trap '' TERM; sleep inf")
            .spec("terminationGracePeriodSeconds", json!(grace))
    };
    namespace.start([stubborn("brief", 170), stubborn("lasting", 86_400)]);
    for name in ["brief", "lasting"] {
        send(json!({"verb": "delete", "name": name})).ok();
    }
    let outcomes = [create("first"), create("second")];
    namespace
        .kubectl(&[
            "delete",
            "pods",
            "--all",
            "--grace-period=1",
            "--wait=false",
        ])
        .run()
        .ok();
    let [first, second] = outcomes;
    first.ok();
    second.exits(1).says("`limits.max_nodes` is 2");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn connecting_to_a_pod_needs_the_grant_and_the_pods_uid() {
    let namespace = Namespace::new();
    namespace.start([pod_of("other", "theirs").running("echo secret; exec sleep inf")]);
    let sandbox = namespace.sandbox();
    let logs = |uid: &Value, grants: Value| {
        let node = json!({"id": "node", "pod": [namespace.name, "theirs", uid]});
        employ_rogue(&sandbox, json!({"nodes": [node]}), &grants);
        sandbox.run(&["logs", "node"])
    };
    let (uid, granted) = (
        &namespace.get("theirs")["metadata"]["uid"],
        json!({"connect": {"pods": [namespace.name]}}),
    );
    logs(uid, all_verbs_in(&namespace))
        .exits(1)
        .says("plugin rogue-provider")
        .says("no grant to connect to pod theirs");
    assert!(
        logs(&json!("a-guess"), granted.clone())
            .exits(1)
            .stdout
            .is_empty()
    );
    wait_until("the log is read", || {
        logs(uid, granted.clone()).ok().text() == "secret\n"
    });
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn wide_grant_does_not_make_the_kubernetes_provider_adopt_pods() {
    let namespace = Namespace::new();
    namespace.create(&idle(pod_of("mine", "ours")));
    namespace.create(&idle(Pod::busybox("stranger")));
    let (sandbox, mut grants) = (namespace.sandbox(), all_verbs_in(&namespace));
    grants["kubernetes"][0]["selector"] = json!("");
    let config = json!({"cluster": "mine", "provider": {"plugin": "kubernetes", "grants": grants}});
    sandbox.write("nodeferry.yaml", config.to_string());
    assert_eq!(sandbox.node_ids(), ["ours"]);
    sandbox
        .run(&["down", "--yes", "stranger"])
        .exits(1)
        .says("no node stranger");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn pod_made_under_a_selector_matches_it_and_keeps_exact_tags() {
    let namespace = Namespace::new();
    let sandbox = namespace.sandbox();
    let provider =
        json!({"plugin": "kubernetes", "config": {"selector": "team==a,!retired", "manage": true}});
    let worker = json!({"count": 1, "config": idle(Pod::busybox("Trainer"))});
    let config = json!({"cluster": "mine", "provider": provider, "node_types": {"worker": worker}});
    sandbox.write("nodeferry.yaml", config.to_string());
    sandbox.run(&["up", "--no-wait"]).ok();
    let id = &sandbox.node_ids()[0];
    assert!(id.starts_with("trainer-"), "{id}");

    for (value, label) in [
        ("short", json!("short")),
        (&"long ".repeat(99), Value::Null),
    ] {
        sandbox.run(&["tag", id, &format!("note={value}")]).ok();
        assert_eq!(
            sandbox.run(&["nodes", "--json"]).ok().json()[0]["tags"]["note"],
            value
        );
        assert_eq!(namespace.get(id)["metadata"]["labels"]["note"], label);
    }
    sandbox
        .run(&["tag", id, "retired=yes"])
        .exits(1)
        .says("its labels would not match");

    // One label is the selector's, and one the template's.
    sandbox.run(&["tag", id, "team=b", "app=my run"]).ok();
    namespace
        .kubectl(&["annotate", "pod", id, r#"tag.nodeferry.dev/x=["",""]"#])
        .run()
        .ok();
    let (nodes, pod) = (
        sandbox.run(&["nodes", "--json"]).ok().json(),
        namespace.get(id),
    );
    assert_eq!(
        [&nodes[0]["tags"]["team"], &nodes[0]["tags"]["app"]],
        ["b", "my run"]
    );
    assert_eq!(
        [
            &pod["metadata"]["labels"]["team"],
            &pod["metadata"]["labels"]["app"]
        ],
        ["a", "test"]
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn list_of_more_than_a_page_is_whole() {
    let namespace = Namespace::new();
    let object = |index| {
        let metadata = json!({"name": format!("a{index}"), "labels": {CLUSTER_LABEL: "mine"}});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
    };
    namespace
        .create(&json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter((0..1001).map(object))}));
    let mut grants = all_verbs_in(&namespace);
    grants["kubernetes"][0]["resources"] = json!(["configmaps"]);
    let request = json!({"verb": "count", "resource": "configmaps"});
    assert_eq!(
        seen(ask(&namespace.sandbox(), &grants, &namespace, request)),
        1001
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn pod_that_ran_out_of_memory_says_so() {
    let namespace = Namespace::new();
    let hungry = Pod::busybox("hungry")
        .running("x=x; while :; do x=$x$x; done")
        .container("resources", json!({"limits": {"memory": "32Mi"}}))
        .spec("restartPolicy", json!("Never"));
    namespace.create(&hungry.0);
    namespace.wait_for_phase("hungry", "Failed");
    let nodes = namespace
        .sandbox()
        .run(&["nodes", "--all", "--json"])
        .ok()
        .json();
    assert_eq!(
        [&nodes[0]["state"], &nodes[0]["reason"]],
        ["terminated", "OOMKilled"]
    );
}
