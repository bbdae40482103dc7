//! What an earlier release compiled or stored still works: see tests/fixtures.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::harness::{Output, Run, Sandbox, Site, repository, wait_until};

fn fixture(name: &str) -> PathBuf {
    repository("tests/fixtures/0.1").join(name)
}

fn unpack(name: &str, into: &Path) {
    Command::new("tar")
        .arg("-xf")
        .arg(fixture(name))
        .arg("-C")
        .arg(into)
        .run()
        .ok();
}

#[test]
fn compiled_provider_and_policy_run_a_job() {
    let sandbox = Sandbox::new();
    let config = json!({
        "cluster": "test",
        "provider": {"plugin": fixture("provider.wasm"), "grants": {"connect": {"local": true}}},
        "node_types": {"worker": {}},
        "sync": {"results": {"from": "*:out", "to": "results", "policy": {"plugin": fixture("policy.wasm")}}},
    });
    sandbox.write("nodeferry.yaml", config.to_string());
    sandbox.run(&["up"]).ok();
    sandbox
        .run(&[
            "exec",
            "--all",
            "--",
            "sh",
            "-c",
            "mkdir out && echo kept >out/log",
        ])
        .ok();
    let mut watch = sandbox.command(&["watch"]).start();
    wait_until("the policy asks for the log", || {
        sandbox.path("results/log").exists()
    });
    assert_eq!(
        sandbox.run(&["status", "--json"]).ok().json()[0]["policy_error"],
        json!(null)
    );
    assert!(!watch.output().stderr.contains("warning"));
}

#[test]
#[ignore = "needs root, to put the state back at the path that its names were made from"]
fn nodes_tags_job_status_and_ledger_are_read() {
    let sandbox = Sandbox::new();
    unpack("driver.tar", &sandbox.path(".."));
    let run = |arguments: &[&str]| -> Output {
        let script = r#"mount --bind .. /run && cd /run/work && HOME=/run/home exec "$@""#;
        let mut command = sandbox.program("unshare");
        command
            .args(["--mount", "sh", "-c", script, "sh", Sandbox::BINARY])
            .args(arguments)
            .run()
            .ok()
    };
    assert_eq!(
        run(&["nodes", "--tag", "stage=two", "--json"]).json()[0]["id"],
        "local-2"
    );
    assert_eq!(
        run(&["status", "--json"]).json()[0]["hops"][1]["last_success"],
        "2026-12-26T09:14:46.590Z"
    );

    // Only the ledger knows that the path is the second node's.
    run(&[
        "exec",
        "local-1",
        "--",
        "sh",
        "-c",
        "mkdir out && echo first >out/shared.txt",
    ]);
    run(&["flush"]);
    assert_eq!(sandbox.read("results/shared.txt"), "second\n");
    assert_eq!(
        sandbox.read("results/.nodeferry/conflicts/local-1/shared.txt"),
        "first\n"
    );
}

#[test]
#[ignore = "needs root and tests/ssh-testbed"]
fn claims_on_a_state_host_are_read() {
    let site = Site::new();
    let (machine, sandbox) = (site.machine(1), site.sandbox());
    unpack("state-host.tar", &machine.path(""));
    let pool = json!({"hosts": [{"name": "m1", "host": machine.address()}], "user": "worker", "key_file": site.key()});
    let mut config = json!({"cluster": "test", "provider": {"plugin": "ssh", "config": pool}});
    sandbox.write("nodeferry.yaml", config.to_string());
    assert_eq!(
        sandbox
            .run(&["nodes", "--tag", "stage=two", "--json"])
            .ok()
            .json()[0]["id"],
        "m1"
    );

    // The release kept the same format for a plugin from a file, and no record of its owner.
    let shared = machine.path(".local/state/nodeferry/shared");
    std::fs::rename(shared.join("ssh"), shared.join("external.ssh")).unwrap();
    let grants = json!({"connect": {"ssh": {"hosts": [machine.address()], "users": ["worker"], "keys": ["ssh"]}}});
    config["provider"]["plugin"] = json!(repository("providers/components/ssh.wasm"));
    config["provider"]["grants"] = grants;
    config["credentials"] = json!({"ssh": {"ssh_key": site.key(), "hosts": ["private"]}});
    sandbox.write("nodeferry.yaml", config.to_string());
    assert_eq!(
        sandbox
            .run(&["nodes", "--tag", "stage=two", "--json"])
            .ok()
            .json()[0]["id"],
        "m1"
    );
}
