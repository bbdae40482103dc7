//! Pods that restart or end: nothing of theirs is destroyed, and no flush passes over them in silence.

use super::*;

/// Its container ends when `/tmp/die` appears.
fn mortal(restart_policy: &str) -> Pod {
    let script = "until rm /tmp/die 2>/dev/null; do sleep 0.1; done; exit 1";
    Pod::busybox("worker")
        .running(script)
        .spec("restartPolicy", json!(restart_policy))
}

fn write(namespace: &Namespace, pod: &str, script: &str) {
    namespace
        .shell(
            pod,
            &format!("mkdir -p /tmp/out && cd /tmp/out && {script}"),
        )
        .ok();
}

fn container(namespace: &Namespace, pod: &str) -> Value {
    namespace.get(pod)["status"]["containerStatuses"][0].clone()
}

fn restart(namespace: &Namespace, pod: &str) {
    let before = container(namespace, pod)["restartCount"].clone();
    namespace.shell(pod, "touch /tmp/die");
    wait_until("the container runs again", || {
        let now = container(namespace, pod);
        now["restartCount"] != before && now["state"]["running"].is_object()
    });
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn restarted_container_erases_nothing_and_fails_one_flush() {
    let namespace = Namespace::new();
    let rig = on_pods(
        &namespace,
        1,
        mortal("Always"),
        json!({"delete": true, "policy": live()}),
    );
    let pod = &rig.nodes[0];
    write(&namespace, pod, "echo crash >train.log; echo w >model.pt");
    let _watch = rig.watch();
    rig.flush();

    restart(&namespace, pod);
    write(&namespace, pod, "echo a longer start >train.log");
    rig.wait_for("train.log", "a longer start\n");
    rig.sandbox
        .run(&["flush"])
        .exits(1)
        .says(pod)
        .says("it was restarted");
    rig.flush();
    rig.assert_holds("model.pt", "w\n");
    rig.assert_holds(".nodeferry/replaced/train.log", "crash\n");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn restart_with_the_folder_on_a_volume_is_no_loss_and_keeps_what_it_overwrites() {
    let namespace = Namespace::new();
    let pod = mortal("Always").volume(json!({"emptyDir": {}}), "/tmp/out");
    let rig = on_pods(&namespace, 1, pod, json!({"delete": true}));
    let pod = &rig.nodes[0];
    write(
        &namespace,
        pod,
        "echo crash >train.log; echo 1 >steps.log; echo w >model.pt",
    );
    rig.flush();

    restart(&namespace, pod);
    write(
        &namespace,
        pod,
        "echo a longer start >train.log; echo 2 >>steps.log; rm model.pt",
    );
    rig.flush();
    assert_eq!(rig.visible(), ["model.pt", "steps.log", "train.log"]);
    assert_eq!(names(&rig.result(".nodeferry/replaced")), ["train.log"]);
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn pod_that_ended_or_vanished_with_nobody_watching_fails_one_command() {
    for (ending, command) in [
        ("exit", &["flush"][..]),
        ("exit", &["down", "--yes"]),
        ("delete", &["down", "--yes"]),
    ] {
        let namespace = Namespace::new();
        let rig = on_pods(&namespace, 1, mortal("Never"), json!({}));
        let pod = &rig.nodes[0];
        write(&namespace, pod, "echo w >model.pt");
        if ending == "exit" {
            namespace.shell(pod, "touch /tmp/die");
            namespace.wait_for_phase(pod, "Failed");
        } else {
            namespace.kubectl(&["delete", "pod", pod]).run().ok();
        }
        rig.sandbox
            .run(command)
            .exits(1)
            .says(pod)
            .says("without a last flush");
        if ending == "exit" {
            assert_eq!(namespace.get(pod)["status"]["phase"], "Failed");
        }
        rig.sandbox.run(command).ok();
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn stopped_watch_fails_for_a_pod_that_it_lost_and_names_what_was_not_sent() {
    let namespace = Namespace::new();
    let rig = on_pods(
        &namespace,
        1,
        mortal("Never"),
        json!({"policy": checkpoints()}),
    );
    write(
        &namespace,
        &rig.nodes[0],
        "mkdir ckpt_1; echo half >ckpt_1/w",
    );
    let mut watch = rig.watch();
    wait_until("it is outstanding", || {
        rig.hop(0)["outstanding"]["files"] == 1
    });
    namespace.shell(&rig.nodes[0], "touch /tmp/die");
    watch.wait_for("node-lost");
    namespace.wait_for_phase(&rig.nodes[0], "Failed");
    watch.signal(rustix::process::Signal::INT);
    watch.wait().exits(1).says("it had not sent ckpt_1/w");
    rig.flush();
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn pod_that_ran_and_now_cannot_pull_its_image_fails_every_flush_and_is_spared() {
    let namespace = Namespace::new();
    let pod = mortal("Always").volume(json!({"emptyDir": {}}), "/tmp/out");
    let rig = on_pods(&namespace, 1, pod, json!({}));
    let pod = &rig.nodes[0];
    write(&namespace, pod, "echo w >model.pt");
    namespace
        .kubectl(&[
            "set",
            "image",
            &format!("pod/{pod}"),
            "main=testbed.local/absent:1",
        ])
        .run()
        .ok();
    namespace.shell(pod, "touch /tmp/die");
    wait_until("it waits for its image", || {
        container(&namespace, pod)["state"]["waiting"]["reason"]
            .as_str()
            .is_some_and(|it| it.contains("Image"))
    });
    for _ in 0..2 {
        rig.sandbox
            .run(&["flush"])
            .exits(1)
            .says("cannot be flushed now");
        rig.sandbox
            .run(&["down", "--yes"])
            .exits(1)
            .says("is not terminated");
    }
    rig.sandbox.run(&["down", "--yes", "--force"]).ok();
    rig.flush();
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn pod_that_never_ran_holds_up_no_flush() {
    let namespace = Namespace::new();
    let pod = Pod::busybox("worker").container("image", json!("testbed.local/absent:1"));
    let config = json!({
        "cluster": "test",
        "provider": {"plugin": "kubernetes"},
        "node_types": {"worker": {"config": {"spec": pod.0["spec"]}}},
        "sync": {"job": {"from": "*:/tmp/out", "to": "./results"}},
    });
    let rig = Rig {
        sandbox: namespace.sandbox(),
        config,
        nodes: Vec::new(),
    };
    rig.save();
    rig.sandbox.run(&["up"]).exits(1).says("cannot start");
    rig.flush();
    rig.sandbox.run(&["down", "--yes"]).ok();
}

#[test]
fn nodes_that_were_terminated_on_purpose_are_no_loss() {
    for watched in [true, false] {
        let rig = Rig::local(2, json!({"policy": dormant()}));
        let _watch = watched.then(|| rig.watch_past_first_pass());
        rig.append(0, "x", "x");
        rig.flush();
        rig.sandbox
            .run(&["down", "--yes", "--force", &rig.nodes[0]])
            .ok();
        rig.flush();
        rig.sandbox.run(&["down", "--yes"]).ok();
        rig.flush();
        rig.sandbox.run(&["up"]).ok();
        rig.flush();
    }
}

#[test]
fn down_says_before_it_asks_that_a_source_has_never_existed() {
    let rig = Rig::local(2, json!({"from": "*:typo"}));
    rig.append(0, "model.pt", "w");
    rig.sandbox
        .run(&["down"])
        .exits(2)
        .says("its source has never existed on any node");
    assert_eq!(rig.sandbox.node_ids(), rig.nodes);

    rig.append(0, "../typo/x", "x");
    rig.sandbox.run(&["down", "--yes", &rig.nodes[0]]).ok();
    assert!(
        !rig.sandbox
            .run(&["down", "--yes"])
            .ok()
            .stderr
            .contains("never existed")
    );
}
