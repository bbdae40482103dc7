//! Pods whose own command is the trainer.

use std::fs;

use serde_json::json;

use super::super::{Rig, dormant, on_pods};
use crate::harness::{Namespace, Pod, repository};

const TRAINER: &str = "until [ -e /tmp/go ]; do sleep 0.1; done; mkdir -p /tmp/out; echo last > /tmp/out/result; exit 7";

fn pod(script: &str) -> Pod {
    Pod::busybox("worker")
        .running(script)
        .spec("restartPolicy", json!("Never"))
}

fn with_linger(namespace: &Namespace, limit: &str) -> Rig {
    let mut rig = on_pods(namespace, 0, pod(TRAINER), json!({"policy": dormant()}));
    rig.config["provider"]["config"] = json!({"linger": limit});
    rig.save();
    rig.sandbox.run(&["up", "worker=1"]).ok();
    rig.nodes = rig.sandbox.node_ids();
    rig
}

#[track_caller]
fn end_trainer(namespace: &Namespace, rig: &Rig) {
    namespace.shell(&rig.nodes[0], "touch /tmp/go");
    namespace.wait_for_phase(&rig.nodes[0], "Failed");
    let status = &namespace.get(&rig.nodes[0])["status"]["containerStatuses"][0];
    assert_eq!(status["state"]["terminated"]["exitCode"], 7);
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn pod_exits_with_its_trainers_code_once_it_has_been_flushed() {
    let namespace = Namespace::new();
    let rig = with_linger(&namespace, "1h");
    let _watch = rig.watch();
    end_trainer(&namespace, &rig);
    rig.assert_holds("result", "last\n");
    rig.flush();
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn pod_that_nobody_flushes_exits_at_its_limit() {
    let namespace = Namespace::new();
    end_trainer(&namespace, &with_linger(&namespace, "1s"));
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn manuals_lines_do_the_same_for_a_pod_that_others_make() {
    let manual = fs::read_to_string(repository("docs/checkpoints.md")).unwrap();
    let mut blocks = manual
        .split("```sh\n")
        .map(|rest| rest.split("```").next().unwrap());
    let lines = blocks
        .find(|block| block.starts_with("python train.py"))
        .unwrap();
    let namespace = Namespace::new();
    let rig = on_pods(
        &namespace,
        1,
        pod(&lines.replace("python train.py", &format!("({TRAINER})"))),
        json!({}),
    );
    let _watch = rig.watch();
    end_trainer(&namespace, &rig);
    rig.assert_holds("result", "last\n");
}
