//! From an address to its pod.

use serde_json::{Value, json};

use crate::harness::{Namespace, Pod, Run};

/// A pod that is never scheduled, so that no kubelet corrects its status.
fn pod_with_status(namespace: &Namespace, name: &str, status: Value) {
    let pod = Pod::busybox(name).spec("schedulerName", json!("nobody"));
    namespace.create(&pod.0);
    let patch = json!({"status": status}).to_string();
    namespace
        .kubectl(&[
            "patch",
            "pod",
            name,
            "--subresource=status",
            "--type=merge",
            "-p",
            &patch,
        ])
        .run()
        .ok();
}

fn status(phase: &str, addresses: &[&str], host: &str) -> Value {
    let all: Value = addresses
        .iter()
        .map(|address| json!({"ip": address}))
        .collect();
    json!({"phase": phase, "podIP": addresses[0], "podIPs": all, "hostIP": host, "hostIPs": [{"ip": host}]})
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn running_pod_is_found_by_its_address_or_a_worker_url() {
    let namespace = Namespace::new();
    namespace.start([Pod::busybox("one"), Pod::busybox("two")]);
    let address = namespace.get("two")["status"]["podIP"]
        .as_str()
        .unwrap()
        .to_owned();
    let sandbox = namespace.sandbox();
    for text in [
        address.clone(),
        format!("{address}:4021"),
        format!("tcp://{address}:4021"),
    ] {
        assert_eq!(sandbox.run(&["find", &text]).ok().text(), "two\n");
    }
    assert_eq!(
        sandbox.run(&["find", &address, "--json"]).ok().json()["internal_addresses"],
        json!([address])
    );
    sandbox
        .run(&["find", "two"])
        .exits(2)
        .says("holds no IP address");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn second_address_of_a_dual_stack_pod_is_found_however_it_is_spelt() {
    let namespace = Namespace::new();
    pod_with_status(
        &namespace,
        "dual",
        status("Running", &["192.0.2.7", "fd00::7"], "192.0.2.100"),
    );
    let sandbox = namespace.sandbox();
    for text in [
        "192.0.2.7",
        "fd00::7",
        "FD00:0:0::0007",
        "[fd00::7]:4021",
        "tls://[fd00::7]:4021",
    ] {
        assert_eq!(sandbox.run(&["find", text]).ok().text(), "dual\n");
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn finished_pod_does_not_claim_a_reused_address() {
    let namespace = Namespace::new();
    pod_with_status(
        &namespace,
        "succeeded",
        status("Succeeded", &["192.0.2.7"], "192.0.2.100"),
    );
    pod_with_status(
        &namespace,
        "failed",
        status("Failed", &["192.0.2.7"], "192.0.2.100"),
    );
    let sandbox = namespace.sandbox();
    sandbox
        .run(&["find", "192.0.2.7"])
        .exits(1)
        .says("no living node");
    pod_with_status(
        &namespace,
        "living",
        status("Running", &["192.0.2.7"], "192.0.2.100"),
    );
    assert_eq!(sandbox.run(&["find", "192.0.2.7"]).ok().text(), "living\n");
    assert_eq!(
        sandbox.run(&["find", "192.0.2.100"]).ok().text(),
        "living\n"
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn machines_address_names_a_pod_only_if_it_has_one_and_no_pod_owns_the_address() {
    let namespace = Namespace::new();
    let sandbox = namespace.sandbox();
    pod_with_status(
        &namespace,
        "first",
        status("Running", &["192.0.2.1"], "192.0.2.100"),
    );
    assert_eq!(sandbox.run(&["find", "192.0.2.100"]).ok().text(), "first\n");

    pod_with_status(
        &namespace,
        "second",
        status("Running", &["192.0.2.2"], "192.0.2.100"),
    );
    let ambiguous = sandbox
        .run(&["find", "tcp://192.0.2.100:4021"])
        .exits(1)
        .says("first, second");
    assert_eq!(ambiguous.text(), "");

    pod_with_status(
        &namespace,
        "owner",
        status("Running", &["192.0.2.100"], "192.0.2.101"),
    );
    assert_eq!(sandbox.run(&["find", "192.0.2.100"]).ok().text(), "owner\n");
}
