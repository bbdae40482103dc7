//! What the host does with a policy's decisions, good and bad.

use super::*;
use crate::minio::Minio;

impl Rig {
    fn write_checkpoint(&self, folder: &str) {
        self.append(0, &format!("{folder}/weights"), folder);
        self.append(0, &format!("{folder}/.done"), "");
    }
}

fn keeping(count: u32) -> Value {
    policy("checkpoints", json!({"marker": ".done", "keep": count}))
}

#[test]
fn checkpoint_waits_for_its_marker_or_a_hint_while_logs_flow() {
    let rig = Rig::local(1, json!({"policy": checkpoints()}));
    let _watch = rig.watch();
    for path in ["t/ckpt_1/state.json", "t/ckpt_2/state.json", "t/train.log"] {
        rig.append(0, path, "x");
    }
    rig.wait_for("t/train.log", "x");
    assert_eq!(names(&rig.result("t")), ["train.log"]);

    rig.append(0, "t/ckpt_1/.done", "");
    rig.wait_for("t/ckpt_1/state.json", "x");
    assert_eq!(names(&rig.result("t")), ["ckpt_1", "train.log"]);

    rig.sandbox
        .run(&["hint", "finished", "../t"])
        .exits(2)
        .says("outside the job");
    rig.sandbox
        .run(&["hint", "finished", "t/ckpt_2", "--job", "other"])
        .exits(2)
        .says("no running job");
    rig.sandbox
        .run(&["hint", "finished", "./t/ckpt_2/", "--node", &rig.nodes[0]])
        .ok();
    rig.wait_for("t/ckpt_2/state.json", "x");
}

#[test]
fn quiet_checkpoint_moves_with_no_marker() {
    let rig = Rig::local(
        1,
        json!({"policy": policy("checkpoints", json!({"quiet": "300ms"}))}),
    );
    let _watch = rig.watch();
    rig.append(0, "checkpoint_000001/weights", "w");
    rig.wait_for("checkpoint_000001/weights", "w");
}

#[test]
fn keep_prunes_what_an_earlier_policy_brought_and_it_is_not_fetched_again() {
    let mut rig = Rig::local(
        1,
        json!({"prune": ["driver"], "delete": true, "policy": live()}),
    );
    (1..=3).for_each(|n| rig.write_checkpoint(&format!("t/ckpt_{n}")));
    rig.write_checkpoint("u/ckpt_1");
    let watch = rig.watch();
    rig.sandbox.run(&["flush"]).ok();
    rig.set_policy(keeping(2));
    wait_until("the oldest is pruned", || {
        names(&rig.result("t")) == ["ckpt_2", "ckpt_3"]
    });
    rig.write_checkpoint("t/ckpt_4");
    wait_until("the next is pruned", || {
        names(&rig.result("t")) == ["ckpt_3", "ckpt_4"]
    });

    drop(watch);
    rig.write_checkpoint("t/ckpt_5");
    rig.sandbox.run(&["flush"]).ok();
    assert_eq!(names(&rig.result("t")), ["ckpt_4", "ckpt_5"]);
    assert_eq!(
        (
            names(&rig.result("u")).len(),
            names(&rig.out(0).join("t")).len()
        ),
        (1, 5)
    );
}

#[test]
fn pruning_on_a_node_alone_keeps_the_drivers_copies() {
    let job =
        json!({"to": "./results/{node}", "prune": ["node"], "delete": true, "policy": keeping(1)});
    let rig = Rig::local(1, job);
    let _watch = rig.watch();
    (1..=3).for_each(|n| rig.write_checkpoint(&format!("ckpt_{n}")));
    wait_until("the node keeps one", || names(&rig.out(0)) == ["ckpt_3"]);
    rig.sandbox.run(&["flush"]).ok();
    assert_eq!(
        names(&rig.result(&rig.nodes[0])),
        [".nodeferry", "ckpt_1", "ckpt_2", "ckpt_3"]
    );
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn nothing_is_pruned_until_the_newer_checkpoint_is_in_the_bucket() {
    let mut minio = Minio::start();
    let job = json!({"upload": minio.url("run"), "prune": ["node", "driver", "bucket"], "policy": keeping(1)});
    let mut rig = Rig::local(1, job);
    minio
        .env()
        .iter()
        .for_each(|(name, value)| rig.sandbox.set(name, value));
    let _watch = rig.watch();
    // With no marker, only the host's record tells the second hop that this one is whole.
    rig.append(0, "ckpt_1/weights", "w");
    rig.sandbox.run(&["hint", "finished", "ckpt_1"]).ok();
    wait_until("the first is in the bucket", || {
        minio.names("run") == ["ckpt_1/weights"]
    });

    minio.stop();
    rig.write_checkpoint("ckpt_2");
    // A flush ends with a round of pruning.
    rig.sandbox.run(&["flush"]).exits(1);
    assert_eq!(
        [names(&rig.out(0)), rig.visible()],
        [["ckpt_1", "ckpt_2"]; 2]
    );

    minio.restart();
    wait_until("the bucket keeps one", || {
        minio.names("run") == ["ckpt_2/.done", "ckpt_2/weights"]
    });
    assert_eq!([names(&rig.out(0)), rig.visible()], [["ckpt_2"]; 2]);
}

#[test]
fn path_outside_the_job_and_pruning_without_leave_are_refused_and_reported() {
    let mut rig = Rig::local(1, json!({"policy": dormant()}));
    rig.append(0, "precious", "x");
    rig.append(0, "../outside", "x");
    let mut watch = rig.watch();
    rig.wait_for("precious", "x");
    for (misdeed, cause) in [("escape", "outside the job"), ("prune", "prune")] {
        rig.set_policy(rogue(misdeed, "start"));
        rig.sandbox
            .run(&["reload"])
            .exits(2)
            .says("rogue-policy")
            .says(cause);

        rig.set_policy(rogue(misdeed, "later"));
        rig.sandbox.run(&["reload"]).ok();
        let names_it = |error: &Value| {
            error
                .as_str()
                .is_some_and(|error| error.contains("rogue-policy") && error.contains(cause))
        };
        wait_until("status reports it", || {
            names_it(&rig.status()["policy_error"])
        });
        wait_until("watch reports it", || {
            events(&mut watch, "policy-failed")
                .iter()
                .any(|event| names_it(&event["error"]))
        });
    }
    rig.sandbox.run(&["flush"]).ok();
    rig.assert_holds("precious", "x");
    assert!(!rig.sandbox.path("outside").exists());
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn policy_with_leave_cannot_prune_what_the_bucket_lacks() {
    let mut minio = Minio::start();
    let job =
        json!({"upload": minio.url("run"), "prune": ["driver"], "policy": rogue("prune", "start")});
    let mut rig = Rig::local(1, job);
    minio
        .env()
        .iter()
        .for_each(|(name, value)| rig.sandbox.set(name, value));
    rig.append(0, "precious", "x");
    minio.stop();
    rig.sandbox.run(&["flush"]).exits(1);
    rig.assert_holds("precious", "x");

    minio.restart();
    rig.sandbox.run(&["flush"]).ok();
    assert!(!rig.result("precious").exists());
    assert_eq!(minio.names("run"), ["precious"]);
}

#[test]
fn host_copies_for_a_failing_policy_under_holds_that_outlive_it_and_a_kill() {
    let mut rig = Rig::local(1, json!({"policy": checkpoints()}));
    let watch = rig.watch();
    rig.wait_until_recorded("ckpt_*");
    rig.set_policy(rogue("trap", "later"));
    rig.sandbox.run(&["reload"]).ok();
    drop(watch);

    rig.write_checkpoint("ckpt_1");
    rig.append(0, "ckpt_2/weights", "half");
    let _watch = rig.watch();
    rig.wait_for("ckpt_1/weights", "ckpt_1");
    assert!(!rig.result("ckpt_2").exists());
    assert!(
        rig.sandbox
            .run(&["status"])
            .ok()
            .text()
            .contains("The policy is failing")
    );
    rig.sandbox.run(&["flush"]).ok();
    assert_eq!(names(&rig.result("")), [".nodeferry", "ckpt_1"]);
}

#[test]
fn forced_transfer_goes_ahead_of_the_pass_under_way_which_then_finishes() {
    let rig = Rig::local(
        1,
        json!({"bandwidth": "1M", "policy": rogue("force", "later")}),
    );
    rig.append(0, "small", "x");
    let _watch = rig.watch();
    let force = |path| _ = rig.sandbox.run(&["hint", "now", path]).ok();
    let weights = rig.start_slow_pass(|| force("weights"));
    force("small");
    rig.wait_for("small", "x");
    assert!(!rig.result("weights").exists());
    rig.wait_for("weights", weights);
}

#[test]
fn folder_that_changes_after_it_was_judged_quiet_stays_held() {
    // The release's policy judges no checkpoints, and asks for a quiet folder as a group.
    let released = repository("tests/fixtures/0.1/checkpoints.wasm");
    let released = |config| policy(released.to_str().unwrap(), config);
    let mut rig = Rig::local(
        1,
        json!({"bandwidth": "1M", "policy": released(json!({"quiet": 0}))}),
    );
    let _watch = rig.watch_past_first_pass();
    rig.start_slow_pass(|| ());
    rig.append(0, "ckpt_1/shard", "half");
    wait_until("it is seen", || {
        rig.hop(0)["outstanding"]["paths"][0] == "ckpt_1/shard"
    });
    // Once this is answered, so is the change and its timer, and the folder's transfer waits behind the slow pass.
    rig.sandbox.run(&["hint", "ping"]).ok();
    rig.set_policy(released(json!({"marker": ".done"})));
    rig.sandbox.run(&["reload"]).ok();

    rig.append(0, "ckpt_1/shard", " and more");
    rig.append(0, "behind", "x");
    rig.wait_for("behind", "x");
    assert!(!rig.result("ckpt_1").exists());
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn pruning_under_delete_leaves_the_bucket_its_copies_with_their_links() {
    let minio = Minio::start();
    let eager = policy(
        "checkpoints",
        json!({"marker": ".done", "keep": 1, "debounce": 0, "upload_debounce": 0}),
    );
    let job = json!({"upload": minio.url("run"), "prune": ["node", "driver"], "delete": true, "policy": eager});
    let mut rig = Rig::local(1, job);
    minio
        .env()
        .iter()
        .for_each(|(name, value)| rig.sandbox.set(name, value));
    rig.append(0, "ckpt_0/weights", "w");
    std::os::unix::fs::symlink("weights", rig.out(0).join("ckpt_0/link")).unwrap();
    rig.append(0, "ckpt_0/.done", "");
    let mut watch = rig.watch();
    for newest in (1..=6).map(|n| format!("ckpt_{n}")) {
        rig.write_checkpoint(&newest);
        wait_until("the one before is pruned", || rig.visible() == [&*newest]);
    }
    rig.sandbox.run(&["flush"]).ok();
    assert_eq!(minio.names("run").len(), 15);
    assert_eq!(names(&rig.out(0)), ["ckpt_6"]);
    assert!(
        events(&mut watch, "pass-finished")
            .iter()
            .all(|pass| pass["deleted"] == 0)
    );
}
