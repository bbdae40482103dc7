//! What is missing or unreachable gets an error that says what to do, and nothing is lost.

use std::net::TcpListener;

use serde_json::json;

use crate::harness::{Namespace, Pod, Sandbox, Tree};

/// A machine whose kubeconfig leads to a port of this one.
fn pointed_at(port: u16) -> Sandbox {
    let cluster =
        json!({"server": format!("https://127.0.0.1:{port}"), "insecure-skip-tls-verify": true});
    let kubeconfig = json!({
        "current-context": "work",
        "contexts": [{"name": "work", "context": {"cluster": "work", "user": "ada"}}],
        "clusters": [{"name": "work", "cluster": cluster}],
        "users": [{"name": "ada", "user": {"token": "hunter2"}}],
    });
    let mut sandbox = Sandbox::new();
    sandbox.set(
        "KUBECONFIG",
        sandbox.write("../kubeconfig", kubeconfig.to_string()),
    );
    sandbox
}

/// Mirrors `source` into a folder that holds results already, which must fail and change nothing.
#[track_caller]
fn assert_mirroring_fails(sandbox: &Sandbox, source: &str, says: &[&str]) {
    sandbox.write("out/model.bin", "weeks of work");
    let before = Tree::read(&sandbox.path("out"));
    let failed = sandbox.run(&["sync", "--delete", source, "./out"]).exits(1);
    says.iter().fold(failed, |failed, text| failed.says(text));
    Tree::read(&sandbox.path("out")).assert_same(&before);
}

#[test]
fn without_any_cluster_the_ways_to_name_one_are_given() {
    Sandbox::new()
        .run(&["nodes"])
        .exits(2)
        .says("--kubeconfig")
        .says("nodeferry demo");
    Sandbox::new()
        .run(&["nodes", "--kubeconfig", "absent"])
        .exits(2)
        .says("there is no file");
    pointed_at(0)
        .run(&["nodes", "--context", "wrok"])
        .exits(2)
        .says("one of: work");
}

#[test]
fn broken_kubeconfig_is_named_and_not_quoted() {
    let sandbox = pointed_at(0);
    sandbox.write(
        "../kubeconfig",
        "users:\n- name: ada\n  user: {token: hunter2, [\n",
    );
    let refused = sandbox
        .run(&["nodes"])
        .exits(2)
        .says("kubeconfig: it is malformed at line");
    assert!(!refused.stderr.contains("hunter2"), "{refused}");
}

#[test]
fn cluster_that_refuses_connections_is_named() {
    let port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let server = format!("cannot reach Kubernetes at https://127.0.0.1:{port}");
    assert_mirroring_fails(
        &pointed_at(port),
        "pod:/data",
        &[&server, "refused", "--context"],
    );
}

#[test]
fn cluster_that_never_answers_is_given_up_on() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    assert_mirroring_fails(
        &pointed_at(silent.local_addr().unwrap().port()),
        "pod:/data",
        &["timed out"],
    );
}

#[test]
fn mistake_in_the_config_is_a_usage_error_with_its_place() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&["up", "-f", "absent.yaml"])
        .exits(2)
        .says("absent.yaml: cannot read it");
    sandbox.write(
        "nodeferry.yaml",
        "cluster: test\nprovder: {plugin: local}\n",
    );
    sandbox
        .run(&["up"])
        .exits(2)
        .says("nodeferry.yaml:2: unknown key `provder`. Did you mean `provider`?");
    sandbox.write(
        "nodeferry.yaml",
        "cluster: test\nprovider: {plugin: kubernets}\n",
    );
    sandbox.run(&["up"]).exits(2).says("kubernetes");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn missing_pod_container_or_path_is_named() {
    let namespace = Namespace::new();
    namespace.start([Pod::busybox("worker")]);
    namespace.create(
        &Pod::busybox("waiting")
            .spec("schedulingGates", json!([{"name": "held"}]))
            .0,
    );
    let sandbox = namespace.sandbox();
    assert_mirroring_fails(
        &sandbox,
        "wroker:/tmp",
        &["no node wroker", &namespace.name, "nodeferry nodes"],
    );
    assert_mirroring_fails(&sandbox, "worker:/absent", &["worker", "/absent"]);
    assert_mirroring_fails(
        &sandbox,
        "waiting:/tmp",
        &["still pending (SchedulingGated)"],
    );
    sandbox
        .run(&["exec", "worker", "-c", "mian", "--", "true"])
        .exits(125)
        .says("Choose one of: main");
    sandbox
        .run(&["logs", "worker", "-c", "mian"])
        .exits(1)
        .says("Choose one of: main");
    sandbox
        .run(&["exec", "--all", "--", "true"])
        .exits(125)
        .says("-l");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn missing_permission_is_named_with_its_verb() {
    let namespace = Namespace::new();
    namespace.start([Pod::busybox("worker")]);
    let user = |name, rules| namespace.sandbox_as(json!({"token": namespace.account(name, rules)}));

    let nobody = user("nobody", &[("configmaps", &["get"])]);
    assert_mirroring_fails(&nobody, "worker:/tmp", &["cannot get resource \"pods\""]);

    let reader = user("reader", &[("pods", &["get"])]);
    assert_mirroring_fails(
        &reader,
        "worker:/tmp",
        &["resource \"pods/exec\"", "get and create"],
    );
    reader
        .run(&["logs", "worker"])
        .exits(1)
        .says("the verb get on pods/log");

    let least = user("least", &[("pods", &["get"]), ("pods/exec", &["create"])]);
    assert_eq!(
        least.run(&["exec", "worker", "--", "hostname"]).ok().text(),
        "worker\n"
    );
}
