//! The whole job, on real pods.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;

use super::*;
use crate::harness::Tree;
use crate::minio::{Minio, files};

const SHARD_BYTES: usize = 20_000;
const CHECKPOINT: [&str; 4] = [".done", "a", "b", "c"];

/// Each pod writes under its own name.
fn trees_of_pods(namespace: &Namespace, rig: &Rig) -> Tree {
    Tree(
        rig.nodes
            .iter()
            .flat_map(|pod| namespace.tree(pod, "/tmp/out").0)
            .collect(),
    )
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn up_exec_watch_and_down_bring_every_byte_home() {
    let namespace = Namespace::new();
    let rig = on_pods(&namespace, 3, Pod::busybox("worker"), json!({}));
    let on_all = |script: &str| {
        let script = format!("mkdir -p /tmp/out/$HOSTNAME && cd /tmp/out/$HOSTNAME && {script}");
        rig.sandbox
            .run(&["exec", "--all", "--", "sh", "-c", &script])
            .ok();
    };
    on_all("head -c 3000000 /dev/urandom > weights && echo first > train.log");
    let watch = rig.watch();
    rig.nodes
        .iter()
        .for_each(|pod| rig.wait_for(&format!("{pod}/train.log"), "first\n"));

    on_all("echo last >> train.log && head -c 100000 /dev/urandom > final && ln -s final latest");
    let written = trees_of_pods(&namespace, &rig);
    rig.sandbox.run(&["down", "--yes"]).ok();
    written.assert_same(&Tree::read(&rig.result("")).without_records());
    watch.signal(Signal::INT);
    watch.wait().ok();
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn deleted_pod_is_followed_through_its_grace_period() {
    let namespace = Namespace::new();
    let script = "mkdir /tmp/out; trap 'sleep 5; echo saved > /tmp/out/on-sigterm' TERM; while :; do sleep 0.1; done";
    let pod = Pod::busybox("worker")
        .running(script)
        .spec("terminationGracePeriodSeconds", json!(30));
    let rig = on_pods(&namespace, 1, pod, json!({"policy": dormant()}));
    let mut watch = rig.watch();
    wait_until("the pod has had its pass", || {
        rig.hop(0)["last_success"].is_string()
    });
    namespace
        .kubectl(&["delete", "pod", &rig.nodes[0], "--wait=false"])
        .run()
        .ok();
    rig.wait_for("on-sigterm", "saved\n");

    watch.wait_for("node-left");
    namespace
        .shell(&rig.nodes[0], "echo x > /tmp/out/last")
        .ok();
    let flushed = rig.sandbox.run(&["flush", "--json"]).ok().json();
    assert_eq!(flushed[0]["node"], rig.nodes[0]);
    rig.assert_holds("last", "x\n");
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn down_spares_a_pod_between_restarts_and_flushes_those_that_the_watch_does_not_select() {
    let namespace = Namespace::new();
    let labelled = |name: &str, script: &str| {
        let mut pod = Pod::busybox(name).running(&format!(
            "mkdir -p /tmp/out; echo x > /tmp/out/{name}; {script}"
        ));
        pod.0["metadata"]["labels"] = json!({"app": "job", "role": name});
        pod.spec("restartPolicy", json!("Always"))
    };
    namespace.start([
        labelled("head", "exec sleep inf"),
        labelled("worker", "exec sleep inf"),
        labelled("crasher", "exit 1"),
    ]);
    let config = json!({
        "cluster": "test",
        "provider": {"plugin": "kubernetes", "config": {"selector": "app=job", "manage": true}},
        "sync": {"job": {"from": "*:/tmp/out", "to": "./results"}},
    });
    let rig = Rig {
        sandbox: namespace.sandbox(),
        config,
        nodes: Vec::new(),
    };
    rig.save();
    let mut watch = rig.sandbox.command(&["watch", "-l", "role=head"]).start();
    watch.wait_for("Watching");
    wait_until("the crasher has crashed", || {
        namespace.get("crasher")["status"]["containerStatuses"][0]["restartCount"] != 0
    });

    rig.sandbox
        .run(&["down", "--yes"])
        .exits(1)
        .says("crasher is not terminated");
    rig.assert_holds("worker", "x\n");
    assert_eq!(rig.sandbox.node_ids(), ["crasher"]);
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn pod_that_dies_is_reported_lost_with_what_it_had_not_sent() {
    let namespace = Namespace::new();
    let script = "mkdir -p /tmp/out/ckpt_1; echo half > /tmp/out/ckpt_1/w; until [ -e /tmp/die ]; do sleep 0.1; done; exit 1";
    let pod = Pod::busybox("worker")
        .running(script)
        .spec("restartPolicy", json!("Never"));
    let rig = on_pods(&namespace, 1, pod, json!({"policy": checkpoints()}));
    let mut watch = rig.watch();
    wait_until("it is outstanding", || {
        rig.hop(0)["outstanding"]["bytes"] == 5
    });
    namespace.shell(&rig.nodes[0], "touch /tmp/die");
    watch.wait_for("node-lost");
    let hop = rig.hop(0);
    assert_eq!(
        (&hop["state"], &hop["outstanding"]["paths"]),
        (&json!("lost"), &json!(["ckpt_1/w"]))
    );
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn pod_where_the_agent_cannot_run_is_pulled_with_tar() {
    let namespace = Namespace::new();
    let locked = json!({"runAsUser": 1234, "readOnlyRootFilesystem": true});
    let worker = json!({"config": {"spec": Pod::busybox("worker").container("securityContext", locked).0["spec"]}});
    let job = json!({"from": "*:/dev/shm/out", "policy": checkpoints()});
    let rig = Rig::up(namespace.sandbox(), "kubernetes", worker, job);
    rig.sandbox
        .run(&["flush"])
        .ok()
        .says("the source does not exist");
    namespace
        .shell(
            &rig.nodes[0],
            "mkdir -p /dev/shm/out/ckpt_1; cd /dev/shm/out; echo 1 > log; echo half > ckpt_1/w",
        )
        .ok();
    let _watch = rig.watch();
    rig.wait_for("log", "1\n");
    assert!(
        rig.hop(0)["last_error"]
            .as_str()
            .unwrap()
            .contains("the agent cannot run there")
    );

    namespace
        .shell(&rig.nodes[0], "echo 2 >> /dev/shm/out/log")
        .ok();
    rig.sandbox.run(&["down", "--yes"]).ok();
    rig.assert_holds("log", "1\n2\n");
    rig.assert_holds(".nodeferry/incomplete/ckpt_1/w", "half\n");
    assert!(!rig.result("ckpt_1").exists());
}

/// Asserts that every checkpoint on the driver is whole, and adds it to `seen`.
fn read_driver(results: &Path, pods: &[String], seen: &mut BTreeSet<PathBuf>) {
    for pod in pods.iter().map(|pod| results.join(pod)) {
        for folder in names(&pod)
            .iter()
            .filter(|name| name.starts_with("ckpt_"))
            .map(|name| pod.join(name))
        {
            assert_eq!(names(&folder), CHECKPOINT, "{}", folder.display());
            let is_whole = |shard: &&str| {
                fs::metadata(folder.join(shard)).unwrap().len() == SHARD_BYTES as u64
            };
            assert!(CHECKPOINT[1..].iter().all(is_whole), "{}", folder.display());
            seen.insert(folder);
        }
    }
}

/// The marker sorts first, so a listing that has it must have the rest.
fn read_bucket(minio: &Minio) {
    let keys = minio.names("run");
    for folder in keys.iter().filter_map(|key| key.strip_suffix("/.done")) {
        assert!(
            CHECKPOINT
                .iter()
                .all(|name| keys.contains(&format!("{folder}/{name}"))),
            "{folder}"
        );
    }
}

/// Stops the reader even if the test fails.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
#[ignore = "needs the test cluster and MinIO: run tests/run"]
fn hundred_swaps_and_kills_lose_nothing_and_never_show_half_a_checkpoint() {
    let writer = format!(
        "mkdir -p /tmp/out/$HOSTNAME; cd /tmp/out/$HOSTNAME; n=0
         until [ -e /tmp/stop ]; do
           n=$((n + 1)); mkdir ckpt_$n
           for shard in a a b b c c; do
             head -c {} /dev/urandom >> ckpt_$n/$shard; echo $n $shard >> train.log; sleep 0.1
           done
           touch ckpt_$n/.done
         done
         touch /tmp/stopped; exec sleep inf",
        SHARD_BYTES / 2
    );
    let (namespace, minio) = (Namespace::new(), Minio::start());
    let job = json!({"upload": minio.url("run"), "policy": checkpoints()});
    let mut rig = on_pods(&namespace, 3, Pod::busybox("worker").running(&writer), job);
    minio
        .env()
        .iter()
        .for_each(|(name, value)| rig.sandbox.set(name, value));
    rig.config["limits"] = json!({"policy_cpu_time": "300ms"});
    let good = |debounce: u64| {
        policy(
            "checkpoints",
            json!({"marker": ".done", "debounce": format!("{debounce}ms")}),
        )
    };

    let (results, pods, stop) = (rig.result(""), rig.nodes.clone(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let mut seen = BTreeSet::new();
            while !stop.load(Ordering::Relaxed) {
                read_driver(&results, &pods, &mut seen);
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
            seen.len()
        });
        let reading = StopOnDrop(&stop);
        let mut watch = rig.watch();
        rig.wait_until_recorded("ckpt_*");
        for swap in 0..100 {
            let (next, code) = match swap % 10 {
                1 | 6 => (rogue("trap", "later"), 0),
                3 => (rogue("spin", "later"), 0),
                4 => (rogue("trap", "start"), 2),
                8 => (rogue("spin", "start"), 2),
                _ => (good(swap), 0),
            };
            rig.set_policy(next);
            rig.sandbox.run(&["reload"]).exits(code);
            // Under a good policy, a trapping one and a spinning one.
            if [30, 51, 73].contains(&swap) {
                watch.signal(Signal::KILL);
                watch.wait();
                watch = rig.watch();
            }
            if swap % 10 == 9 {
                let size = || {
                    fs::metadata(results.join(&pods[0]).join("train.log"))
                        .map_or(0, |log| log.len())
                };
                let before = size();
                wait_until("logs still flow", || size() > before);
                read_bucket(&minio);
            }
        }
        drop(reading);
        assert!(
            reader.join().unwrap() > 3,
            "the reader saw too few checkpoints to prove anything"
        );

        for pod in &pods {
            namespace
                .shell(
                    pod,
                    "touch /tmp/stop; until [ -e /tmp/stopped ]; do sleep 0.1; done",
                )
                .ok();
        }
        rig.sandbox.run(&["flush"]).ok();
    });
    trees_of_pods(&namespace, &rig).assert_same(&Tree::read(&results).without_records());
    let (bucket, driver): (BTreeMap<_, _>, _) = (minio.tree("run"), files(&results));
    assert!(bucket == driver, "the bucket has {:?}", bucket.keys());
}
