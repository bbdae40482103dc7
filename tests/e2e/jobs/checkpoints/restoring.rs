//! `checkpoints`, `restore`, and the job key `restore`.

use std::fs;
use std::io::Write;

use serde_json::json;

use super::super::{Rig, names};
use super::zip;
use crate::harness::{Sandbox, wait_until};
use crate::minio::Minio;

#[test]
fn restore_falls_back_from_a_damaged_checkpoint_and_says_so() {
    let rig = Rig::local(2, json!({}));
    rig.save_distributed("run/step_9", &[0, 1], "nine");
    rig.save_distributed("run/step_10", &[0, 1], "ten");
    rig.flush();
    let latest = rig.sandbox.run(&["checkpoints", "--latest"]).ok().text();
    assert_eq!(
        latest.trim_end(),
        rig.result("run/step_10").to_str().unwrap()
    );

    fs::write(rig.result("run/step_10/__1_0.distcp"), "TEN").unwrap();
    rig.sandbox
        .run(&["restore", "results/run", "resume"])
        .ok()
        .says("step_10/__1_0.distcp is not what its record says");
    assert_eq!(names(&rig.sandbox.path("resume")), ["step_9"]);

    fs::write(rig.result("run/step_9/__1_0.distcp"), "NINE").unwrap();
    rig.sandbox
        .run(&["restore", "results", "none"])
        .exits(1)
        .says("no checkpoint of run/step_* is intact");
    assert!(!rig.sandbox.path("none").exists());
    rig.sandbox
        .run(&["restore", "resume", "none"])
        .exits(1)
        .says("has no checkpoint");
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn another_machine_restores_from_the_bucket_alone() {
    let minio = Minio::start();
    let mut rig = Rig::local(
        2,
        json!({"to": "./results/{node}", "upload": minio.url("run")}),
    );
    let mut elsewhere = Sandbox::new();
    for (name, value) in minio.env() {
        rig.sandbox.set(&name, &value);
        elsewhere.set(&name, &value);
    }
    (1..=3).for_each(|step| rig.checkpoint(0, &format!("checkpoint-{step}"), "weights"));
    rig.write(1, "last.ckpt", zip("last"));
    rig.write(1, "train.log", "no checkpoint");
    rig.flush();
    let [first, second] = [&rig.nodes[0], &rig.nodes[1]];
    minio.delete(&format!("run/{first}/checkpoint-3/weights"));

    let listed = elsewhere
        .run(&["checkpoints", &minio.url("run"), "--json"])
        .ok()
        .json();
    assert_eq!(listed.as_array().unwrap().len(), 3, "{listed}");
    elsewhere
        .run(&["restore", &minio.url("run"), "resume"])
        .ok();
    assert_eq!(
        names(&elsewhere.path("resume").join(first)),
        ["checkpoint-2"]
    );
    assert_eq!(names(&elsewhere.path("resume").join(second)), ["last.ckpt"]);
}

#[test]
fn up_gives_every_node_the_newest_whole_step_and_clears_what_a_loss_left() {
    let rig = Rig::local(2, json!({"restore": true}));
    rig.save_distributed("step_1", &[0, 1], "one");
    rig.write(1, "last.ckpt", zip("one"));
    rig.flush();
    rig.shard(0, "step_2", 0, "two");
    rig.lose(1);

    rig.sandbox.run(&["up"]).ok().says("unfinished step_2");
    for node in rig.sandbox.node_ids() {
        let out = rig.sandbox.node_home(&node).join("out");
        assert_eq!(
            names(&out.join("step_1")),
            [".metadata", "__0_0.distcp", "__1_0.distcp"]
        );
        assert_eq!(fs::read(out.join("last.ckpt")).unwrap(), zip("one"));
        assert!(!out.join("step_2").exists());
    }
    rig.assert_holds(".nodeferry/incomplete/step_2/__0_0.distcp", "two");

    // A restored copy is no save, and does not come back over a later one.
    rig.write(0, "last.ckpt", zip("two"));
    rig.sandbox.run(&["flush"]);
    assert!(!rig.flush().text().contains("unfinished"));
    assert_eq!(fs::read(rig.result("last.ckpt")).unwrap(), zip("two"));
    assert!(!rig.result(".nodeferry/conflicts").exists());
}

#[test]
fn up_with_no_loss_leaves_a_save_under_way_alone() {
    let rig = Rig::local(1, json!({"restore": true}));
    rig.write(0, "last.ckpt", zip("one"));
    rig.flush();
    let mut saving = fs::File::create(rig.out(0).join("last.ckpt")).unwrap();
    saving.write_all(b"PK").unwrap();
    rig.shard(0, "step_2", 0, "two");
    rig.sandbox
        .run(&["up", "worker=2"])
        .ok()
        .says("left as it is");
    assert_eq!(fs::read(rig.out(0).join("last.ckpt")).unwrap(), b"PK");
    assert!(rig.out(0).join("step_2").exists());

    // The trainer dies, and its node lives.
    drop(saving);
    rig.sandbox.run(&["up"]).ok();
    assert_eq!(fs::read(rig.out(0).join("last.ckpt")).unwrap(), zip("one"));
}

#[test]
fn node_that_joins_a_watch_gets_the_newest() {
    let rig = Rig::local(1, json!({"restore": true}));
    let _watch = rig.watch();
    rig.checkpoint(0, "checkpoint-1", "weights");
    rig.wait_for_commit("checkpoint-1");
    rig.sandbox.run(&["up", "worker=2", "--no-wait"]).ok();
    let new = rig.sandbox.node_home(&rig.sandbox.node_ids()[1]);
    wait_until("the new node has it", || {
        new.join("out/checkpoint-1/weights").exists()
    });
}

#[test]
fn exec_on_all_tells_each_node_its_rank() {
    let rig = Rig::local(2, json!({}));
    let script = "echo $NODEFERRY_RANK/$NODEFERRY_NODES@$NODEFERRY_HEAD_ADDRESS";
    let ended = rig
        .sandbox
        .run(&["exec", "--all", "--json", "--", "sh", "-c", script])
        .ok()
        .json();
    let nodes = rig.sandbox.run(&["nodes", "--json"]).ok().json();
    let head = nodes[0]["internal_addresses"][0].as_str().unwrap();
    for rank in 0..2 {
        assert_eq!(ended[rank]["stdout"], format!("{rank}/2@{head}\n"));
    }
}

#[test]
fn restore_keeps_what_is_in_its_way_and_mixes_no_saves() {
    let rig = Rig::local(1, json!({}));
    rig.checkpoint(0, "checkpoint-1", "weights");
    rig.write(0, "last.ckpt", zip("old"));
    rig.flush();
    rig.sandbox
        .write("resume/checkpoint-1/other", "of another save");
    rig.sandbox.write("resume/last.ckpt", zip("new"));
    rig.sandbox
        .run(&["restore", "results", "resume"])
        .ok()
        .says("is kept in .nodeferry/replaced/");
    assert_eq!(
        names(&rig.sandbox.path("resume/checkpoint-1")),
        [".done", "weights"]
    );
    assert_eq!(
        rig.sandbox
            .read("resume/.nodeferry/replaced/checkpoint-1/other"),
        "of another save"
    );
    assert_eq!(
        fs::read(rig.sandbox.path("resume/.nodeferry/replaced/last.ckpt")).unwrap(),
        zip("new")
    );
    assert!(
        !rig.sandbox
            .run(&["restore", "results", "resume"])
            .ok()
            .stderr
            .contains("kept")
    );
}
