//! `flush`, and the flushes of `down` and of a watch that is stopped.

use rustix::process::Signal;

use super::*;
use crate::harness::assert_same_tree;
use crate::minio::{Minio, files};

#[test]
fn ctrl_c_sigterm_and_sighup_flush_first() {
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let rig = Rig::local(1, json!({"policy": dormant()}));
        let watch = rig.watch_past_first_pass();
        rig.append(0, "last", "words");
        watch.signal(signal);
        assert!(watch.wait().ok().text().contains("\"flushed\""));
        assert_same_tree(rig.out(0), rig.result(""));
    }
}

#[test]
fn watch_under_nohup_goes_on_ignoring_sighup() {
    let rig = Rig::local(1, json!({"policy": live()}));
    let mut watch = rig
        .sandbox
        .program("nohup")
        .args([Sandbox::BINARY, "watch"])
        .start();
    watch.wait_for("Watching");
    watch.signal(Signal::HUP);
    for name in ["a", "b"] {
        rig.append(0, name, "x");
        rig.wait_for(name, "x");
    }
    assert!(!watch.output().stderr.contains("Flushing"));
}

#[test]
fn second_signal_abandons_the_flush() {
    let rig = Rig::local(1, json!({"bandwidth": "10k", "policy": dormant()}));
    let mut watch = rig.watch_past_first_pass();
    rig.append(0, "weights", noise("weights", 8 << 20));
    watch.signal(Signal::INT);
    watch.wait_for("Flushing");
    watch.signal(Signal::INT);
    watch.wait().exits(130);
    assert!(!rig.result("weights").exists());
}

#[test]
fn flush_asks_the_watch_or_else_does_the_work() {
    let rig = Rig::local(1, json!({"policy": dormant()}));
    let mut watch = rig.watch_past_first_pass();
    rig.append(0, "a", "1");
    assert_eq!(
        rig.sandbox.run(&["flush", "--json"]).ok().json()[0]["files"],
        1
    );
    rig.assert_holds("a", "1");
    wait_until("the watch reports it", || {
        events(&mut watch, "pass-finished").len() == 2
    });

    drop(watch);
    rig.append(0, "a", "2");
    let flushes = [(); 3].map(|()| rig.sandbox.command(&["flush"]).start());
    for flush in flushes {
        flush.wait().ok();
        rig.assert_holds("a", "12");
    }
}

#[test]
fn node_terminated_just_after_its_last_write_loses_nothing() {
    for watched in [true, false] {
        let rig = Rig::local(2, json!({"policy": dormant()}));
        let _watch = watched.then(|| rig.watch_past_first_pass());
        (0..2).for_each(|node| rig.append(node, &format!("last-{node}"), "words"));
        rig.sandbox.run(&["down", "--yes"]).ok();
        (0..2).for_each(|node| rig.assert_holds(&format!("last-{node}"), "words"));
    }
}

#[test]
fn node_that_goes_down_takes_no_copy_with_it_under_delete() {
    let rig = Rig::local(
        1,
        json!({"delete": true, "policy": policy("live", json!({"debounce": 0}))}),
    );
    (0..2000).for_each(|n| rig.append(0, &format!("t{}/{n}.log", n % 50), "x"));
    let mut watch = rig.watch();
    rig.sandbox.run(&["down", "--yes"]).ok();
    watch.wait_for("node-left");
    assert_eq!(files(&rig.result("")).len(), 2000);
}

#[test]
fn down_spares_a_node_whose_flush_fails_unless_forced() {
    let rig = Rig::local(2, json!({"to": "./results/{node}/out"}));
    (0..2).for_each(|node| rig.append(node, "x", "x"));
    append(&rig.result(&rig.nodes[0]), "a file where a folder must go");
    rig.sandbox.run(&["flush"]).exits(1).says("not flushed");
    rig.sandbox
        .run(&["down", "--yes"])
        .exits(1)
        .says("not flushed")
        .says("pass --force");
    assert_eq!(rig.sandbox.node_ids(), rig.nodes[..1]);
    rig.assert_holds(&format!("{}/out/x", rig.nodes[1]), "x");

    rig.sandbox.run(&["down", "--yes", "--force"]).ok();
    assert!(rig.sandbox.node_ids().is_empty());
}

#[test]
fn flush_warns_of_a_source_that_does_not_exist() {
    Rig::local(1, json!({"from": "*:typo"}))
        .sandbox
        .run(&["flush"])
        .ok()
        .says("the source does not exist");
}

#[test]
fn flush_completes_whatever_the_policy_does() {
    for broken in [
        rogue("trap", "start"),
        rogue("spin", "later"),
        policy("./absent.wasm", json!({})),
    ] {
        let rig = Rig::local(1, json!({"policy": broken}));
        rig.append(0, "x", "x");
        rig.sandbox.run(&["flush"]).ok();
        rig.assert_holds("x", "x");
    }
}

#[test]
fn flush_keeps_an_unfinished_folder_from_its_own_name() {
    let rig = Rig::local(
        1,
        json!({"policy": policy("checkpoints", json!({"quiet": "1h"}))}),
    );
    for path in [
        "ckpt_1/weights",
        "ckpt_2/weights",
        "ckpt_2/.done",
        "ckpt_3/weights",
    ] {
        rig.append(0, path, "w");
    }
    fs::File::open(rig.out(0).join("ckpt_1/weights"))
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    fs::File::open(rig.out(0).join("ckpt_1"))
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    rig.sandbox
        .run(&["flush"])
        .ok()
        .says("kept in .nodeferry/incomplete/: ckpt_3");
    assert_eq!(names(&rig.result("")), [".nodeferry", "ckpt_1", "ckpt_2"]);
    rig.assert_holds(".nodeferry/incomplete/ckpt_3/weights", "w");
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn bucket_outage_holds_up_no_pull_and_down_waits_for_both_hops() {
    let mut minio = Minio::start();
    let mut rig = Rig::local(1, json!({"upload": minio.url("run"), "policy": live()}));
    minio
        .env()
        .iter()
        .for_each(|(name, value)| rig.sandbox.set(name, value));
    let _watch = rig.watch_past_first_pass();
    wait_until("the bucket has it", || minio.names("run") == ["first-0"]);

    minio.stop();
    rig.append(0, "during.log", "x");
    rig.wait_for("during.log", "x");
    rig.sandbox
        .run(&["down", "--yes"])
        .exits(1)
        .says("driver → bucket: not flushed");
    minio.restart();
    wait_until("the upload is retried", || minio.names("run").len() == 2);

    rig.append(0, "last", "words");
    let written = files(&rig.out(0));
    rig.sandbox.run(&["down", "--yes"]).ok();
    assert_eq!(minio.tree("run"), written);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn failed_pull_does_not_block_the_upload_of_what_the_driver_has() {
    let minio = Minio::start();
    let mut rig = Rig::local(
        2,
        json!({"to": "./results/{node}/out", "upload": minio.url("run")}),
    );
    minio
        .env()
        .iter()
        .for_each(|(name, value)| rig.sandbox.set(name, value));
    (0..2).for_each(|node| rig.append(node, "x", "x"));
    append(&rig.result(&rig.nodes[0]), "a file where a folder must go");
    rig.sandbox.run(&["flush"]).exits(1);
    assert_eq!(
        minio.names("run"),
        [rig.nodes[0].clone(), format!("{}/out/x", rig.nodes[1])]
    );
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn job_can_follow_a_bucket() {
    let minio = Minio::start();
    let mut rig = Rig::local(0, json!({"from": minio.url("in"), "policy": live()}));
    minio
        .env()
        .iter()
        .for_each(|(name, value)| rig.sandbox.set(name, value));
    let _watch = rig.watch();
    wait_until("the empty prefix is seen as normal", || {
        rig.status()["hops"][0]["state"] == "waiting"
    });
    minio.put("in/data/x", "x");
    rig.wait_for("data/x", "x");
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn sync_watch_into_a_bucket_needs_no_cluster() {
    let (minio, mut sandbox) = (Minio::start(), Sandbox::new());
    minio
        .env()
        .iter()
        .for_each(|(name, value)| sandbox.set(name, value));
    let mut watch = sandbox
        .command(&["sync", "./results", &minio.url("run"), "--watch"])
        .start();
    watch.wait_for("Watching");
    sandbox.write("results/x", "x");
    wait_until("it is uploaded", || minio.names("run") == ["x"]);
    watch.signal(Signal::TERM);
    watch.wait().ok();
}

#[test]
fn down_flushes_by_itself_the_jobs_that_the_watch_lacks_or_refused() {
    let mut rig = Rig::local(1, json!({"policy": dormant()}));
    let watch = rig.watch_past_first_pass();
    rig.config["sync"]["refused"] =
        json!({"from": "*:out", "to": "./refused", "policy": {"plugin": "./absent.wasm"}});
    rig.save();
    rig.sandbox.run(&["reload"]).exits(2);
    let refused = rig.sandbox.run(&["status", "--json"]).ok().json()[1].clone();
    assert!(
        refused["watching"] == false && refused["refused"].is_string(),
        "{refused}"
    );

    rig.config["sync"]["job"]["to"] = json!("./elsewhere");
    rig.sandbox.write("other.yaml", rig.config.to_string());
    rig.append(0, "last", "words");
    rig.sandbox.run(&["down", "--yes", "-f", "other.yaml"]).ok();
    assert_eq!(
        ["results", "refused", "elsewhere"].map(|to| rig.sandbox.read(format!("{to}/last"))),
        ["words"; 3]
    );
    watch.signal(Signal::INT);
    watch.wait().exits(1).says("the job never started");
}

#[test]
fn job_that_is_removed_or_given_another_source_is_flushed_first() {
    let mut rig = Rig::local(1, json!({"policy": dormant()}));
    let _watch = rig.watch_past_first_pass();
    rig.append(0, "a", "x");
    rig.append(0, "../next/first", "x");
    rig.config["sync"]["job"]["from"] = json!("*:next");
    rig.save();
    rig.wait_for("a", "x");
    rig.wait_for("first", "x");

    rig.append(0, "../next/b", "x");
    rig.config["sync"] = json!({});
    rig.save();
    rig.wait_for("b", "x");
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn down_uploads_the_unfinished_folders_of_nodes_that_are_kept_apart() {
    let minio = Minio::start();
    let mut rig = Rig::local(
        1,
        json!({"to": "./results/{node}", "upload": minio.url("run"), "policy": checkpoints()}),
    );
    minio
        .env()
        .iter()
        .for_each(|(name, value)| rig.sandbox.set(name, value));
    rig.append(0, "ckpt_1/weights", "half");
    rig.sandbox.run(&["down", "--yes"]).ok();
    let salvaged = format!("{}/.nodeferry/incomplete/ckpt_1/weights", rig.nodes[0]);
    assert_eq!(minio.names("run"), [&*salvaged]);

    // With no node left, the driver's files still go on. One that the server refuses costs its folder the marker.
    for name in [" .. ", ".done"] {
        append(&rig.result("gone/ckpt_2").join(name), "x");
    }
    append(&rig.result("gone/log"), "x");
    rig.sandbox
        .run(&["down", "--yes"])
        .exits(1)
        .says("cannot hold the name");
    assert_eq!(minio.names("run"), ["gone/log", &salvaged]);
}
