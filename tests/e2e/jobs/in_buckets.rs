//! What a job keeps in a bucket, and what it may remove there.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Rig, append, checkpoints, dormant, live, names, policy};
use crate::harness::{Run, noise, wait_until};
use crate::minio::{Minio, files};

fn rig(minio: &Minio, nodes: u32, job: Value) -> Rig {
    let mut rig = Rig::local(nodes, job);
    minio
        .env()
        .iter()
        .for_each(|(name, value)| rig.sandbox.set(name, value));
    rig
}

/// A job from the driver's `results` straight to the prefix `run`.
fn straight(minio: &Minio, policy: Value) -> Rig {
    rig(
        minio,
        0,
        json!({"from": "./results", "to": minio.url("run"), "delete": true, "policy": policy}),
    )
}

fn keeping_one() -> Value {
    policy(
        "checkpoints",
        json!({"marker": ".done", "keep": 1, "debounce": 0, "upload_debounce": 0}),
    )
}

fn save(folder: &Path) {
    append(&folder.join("weights"), "w");
    append(&folder.join(".done"), "");
}

fn flush(rig: &Rig) {
    rig.sandbox.run(&["flush"]).ok();
}

/// The ledgers whose source is the driver, and not a node.
fn ledgers_of_uploads(rig: &Rig) -> Vec<PathBuf> {
    let home = rig.sandbox.path("../home");
    let source = rig
        .sandbox
        .path("results")
        .into_os_string()
        .into_encoded_bytes();
    let has = |bytes: &[u8], part: &[u8]| bytes.windows(part.len()).any(|text| text == part);
    let names_source = |bytes: &[u8]| has(bytes, &source) && !has(bytes, b".nodeferry/checkpoints");
    let found = files(&home)
        .into_iter()
        .filter(|(name, bytes)| name.contains("/ledgers/") && names_source(bytes));
    found.map(|(name, _)| home.join(name)).collect()
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn every_nodes_version_reaches_the_bucket_and_comes_back() {
    let minio = Minio::start();
    let rig = rig(&minio, 3, json!({"upload": minio.url("run")}));
    (0..3).for_each(|node| rig.append(node, "train.log", format!("node {node}")));
    rig.sandbox.run(&["down", "--yes"]).ok();
    let mut versions: Vec<_> = minio.tree("run").into_values().collect();
    versions.sort();
    assert_eq!(versions, [b"node 0", b"node 1", b"node 2"]);
    rig.sandbox.run(&["sync", &minio.url("run"), "back"]).ok();
    assert_eq!(files(&rig.sandbox.path("back")), files(&rig.result("")));
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn conflicting_and_replaced_versions_go_up_without_a_flush() {
    let minio = Minio::start();
    let eager = policy("live", json!({"upload_debounce": 0}));
    let rig = rig(
        &minio,
        2,
        json!({"upload": minio.url("run"), "policy": eager}),
    );
    let _watch = rig.watch();
    let wait_for = |text: &str| {
        wait_until(text, || {
            minio
                .tree("run")
                .values()
                .any(|found| found == text.as_bytes())
        })
    };
    rig.append(0, "train.log", "the first node's crash");
    wait_for("the first node's crash");
    rig.append(1, "train.log", "the second node");
    wait_for("the second node");
    fs::rename(
        rig.sandbox.write("new", "again"),
        rig.out(0).join("train.log"),
    )
    .unwrap();
    wait_for("again");
    assert_eq!(
        minio.tree("run")[".nodeferry/replaced/train.log"],
        b"the first node's crash"
    );
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn pruning_takes_links_and_odd_names_but_spares_what_someone_else_wrote() {
    let minio = Minio::start();
    let prune = ["node", "driver", "bucket"];
    let rig = rig(
        &minio,
        1,
        json!({"upload": minio.url("run"), "prune": prune, "policy": keeping_one()}),
    );
    let first = rig.out(0).join("ckpt_1");
    append(&first.join("odd\nname"), "x");
    symlink("weights", first.join("link")).unwrap();
    fs::create_dir(first.join("empty")).unwrap();
    save(&first);
    flush(&rig);
    assert_eq!(minio.names("run").len(), 5);
    minio.put("run/ckpt_1/eval.json", "theirs");

    let _watch = rig.watch();
    save(&rig.out(0).join("ckpt_2"));
    let left = ["ckpt_1/eval.json", "ckpt_2/.done", "ckpt_2/weights"];
    wait_until("the first is pruned", || minio.names("run") == left);
    assert_eq!([names(&rig.out(0)), rig.visible()], [["ckpt_2"]; 2]);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn delete_spares_objects_that_someone_else_wrote_or_changed() {
    let minio = Minio::start();
    let rig = straight(&minio, dormant());
    minio.put("run/found", "same");
    for name in ["changed", "found", "ours", "stays"] {
        append(&rig.result(name), "same");
    }
    flush(&rig);
    minio.put("run/changed", "theirs");
    for name in ["changed", "found", "ours"] {
        fs::remove_file(rig.result(name)).unwrap();
    }
    flush(&rig);
    assert_eq!(minio.names("run"), ["changed", "found", "stays"]);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn delete_from_a_bucket_spares_files_that_someone_else_wrote_or_changed() {
    let minio = Minio::start();
    let rig = rig(
        &minio,
        0,
        json!({"from": minio.url("in"), "delete": true, "policy": dormant()}),
    );
    append(&rig.result("found"), "same");
    for name in ["changed", "found", "ours", "stays"] {
        minio.put(&format!("in/{name}"), "same");
    }
    flush(&rig);
    append(&rig.result("changed"), ", and more");
    for name in ["changed", "found", "ours"] {
        minio.delete(&format!("in/{name}"));
    }
    flush(&rig);
    assert_eq!(names(&rig.result("")), ["changed", "found", "stays"]);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn damaged_ledger_deletes_no_checkpoint_that_only_the_bucket_has() {
    let minio = Minio::start();
    let job = json!({"upload": minio.url("run"), "prune": ["node", "driver"], "delete": true, "policy": keeping_one()});
    let rig = rig(&minio, 1, job);
    save(&rig.out(0).join("ckpt_1"));
    rig.append(0, "scratch", "x");
    flush(&rig);
    let [record] = &ledgers_of_uploads(&rig)[..] else {
        panic!("{:?}", ledgers_of_uploads(&rig))
    };
    let before_the_mark = fs::read(record).unwrap().len();
    let watch = rig.watch();
    save(&rig.out(0).join("ckpt_2"));
    wait_until("the first is pruned", || !rig.result("ckpt_1").exists());
    flush(&rig);
    drop(watch);

    let whole = fs::read(record).unwrap();
    let mut flipped = whole.clone();
    flipped[before_the_mark + 9] ^= 1;
    let all = minio.names("run");
    assert_eq!(all.len(), 5);
    for damaged in [
        &whole[..before_the_mark],
        &whole[..before_the_mark + 9],
        &flipped,
    ] {
        fs::write(record, damaged).unwrap();
        flush(&rig);
        flush(&rig);
        assert_eq!(minio.names("run"), all);
    }
    // What a pass has seen at both ends since then follows the source again.
    fs::remove_file(rig.out(0).join("scratch")).unwrap();
    flush(&rig);
    assert_eq!(minio.names("run"), all[..4]);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn deletion_waits_for_a_held_checkpoint() {
    let minio = Minio::start();
    let rig = straight(&minio, checkpoints());
    save(&rig.result("ckpt_1"));
    flush(&rig);
    append(&rig.result("ckpt_2/weights"), "half");
    fs::remove_dir_all(rig.result("ckpt_1")).unwrap();
    flush(&rig);
    assert_eq!(
        minio.names("run"),
        [
            ".nodeferry/incomplete/ckpt_2/weights",
            "ckpt_1/.done",
            "ckpt_1/weights"
        ]
    );
    save(&rig.result("ckpt_2"));
    flush(&rig);
    assert_eq!(minio.names("run"), ["ckpt_2/.done", "ckpt_2/weights"]);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn object_that_gives_way_to_a_shorter_file_is_kept_within_the_bound() {
    let minio = Minio::start();
    let rig = straight(&minio, dormant());
    let first = noise("first", 17 << 20);
    rig.sandbox.write("results/run/model", &first);
    flush(&rig);
    for size in (1..=7).rev() {
        rig.sandbox.write("results/run/model", "x".repeat(size));
        rig.sandbox
            .run(&["flush"])
            .ok()
            .says("is kept in .nodeferry/replaced/");
    }
    let mut objects = minio.tree("run");
    assert!(objects.remove(".nodeferry/replaced/run/model") == Some(first));
    assert_eq!(objects.remove("run/model").unwrap(), b"x");
    let sizes: Vec<_> = objects.values().map(Vec::len).collect();
    assert!(
        sizes.len() == 4 && sizes.contains(&7) && sizes.contains(&2),
        "{sizes:?}"
    );
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn half_of_a_save_in_place_does_not_replace_its_object_but_a_log_does() {
    let minio = Minio::start();
    let rig = straight(&minio, live());
    for name in ["last.pt", "train.log"] {
        append(&rig.result(name), "the good one");
    }
    flush(&rig);
    let mut open = ["last.pt", "train.log"].map(|name| File::create(rig.result(name)).unwrap());
    open.iter_mut()
        .for_each(|file| file.write_all(b"half").unwrap());
    rig.sandbox.run(&["flush"]).ok().says("last.pt");
    let expected = [
        (".nodeferry/incomplete/last.pt", "half"),
        (".nodeferry/replaced/train.log", "the good one"),
        ("last.pt", "the good one"),
        ("train.log", "half"),
    ];
    assert_eq!(
        minio.tree("run"),
        expected
            .map(|(name, text)| (name.into(), text.into()))
            .into()
    );

    open[0].write_all(b", and now all of it").unwrap();
    drop(open);
    flush(&rig);
    assert_eq!(
        minio.names("run"),
        [".nodeferry/replaced/train.log", "last.pt", "train.log"]
    );
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn folder_renamed_during_a_flush_arrives_under_its_new_name() {
    let minio = Minio::start();
    let job = json!({"from": "./results", "to": minio.url("run"), "bandwidth": "1M", "policy": dormant()});
    let rig = rig(&minio, 0, job);
    append(&rig.result("a"), "x");
    // A limited upload has two connections, and these take both for some seconds.
    for name in ["b", "c"] {
        append(&rig.result(name), noise(name, 3 << 20));
    }
    append(&rig.result("tmp/weights"), "w");
    let flushing = rig.sandbox.command(&["flush"]).start();
    wait_until("the upload has begun", || !minio.names("run").is_empty());
    fs::rename(rig.result("tmp"), rig.result("done")).unwrap();
    flushing.wait().ok();
    assert_eq!(
        minio.tree("run").get("done/weights").map(Vec::as_slice),
        Some(&b"w"[..])
    );
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn pruning_between_two_hops_spares_what_someone_put_on_the_driver() {
    let minio = Minio::start();
    let prune = ["node", "driver", "bucket"];
    let rig = rig(
        &minio,
        1,
        json!({"upload": minio.url("run"), "prune": prune, "policy": keeping_one()}),
    );
    save(&rig.out(0).join("ckpt_1"));
    flush(&rig);
    append(&rig.result("ckpt_1/eval.json"), "theirs");
    save(&rig.out(0).join("ckpt_2"));
    flush(&rig);
    assert_eq!(names(&rig.result("ckpt_1")), ["eval.json"]);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn run_after_the_driver_was_cleared_destroys_nothing_of_the_earlier_one() {
    let minio = Minio::start();
    let rig = rig(
        &minio,
        2,
        json!({"upload": minio.url("run"), "delete": true}),
    );
    let first = [
        ("last.pt", "the first run's"),
        ("old.pt", "old"),
        ("train.log", "1"),
    ];
    first
        .iter()
        .for_each(|(name, text)| rig.write(0, name, text));
    rig.sandbox.run(&["down", "--yes", &rig.nodes[0]]).ok();
    fs::remove_dir_all(rig.result("")).unwrap();

    rig.write(1, "train.log", "longer");
    for text in ["short", "tiny", "0"] {
        rig.write(1, "last.pt", text);
        flush(&rig);
    }
    let versions: Vec<_> = minio.tree("run").into_values().collect();
    for text in [
        "the first run's",
        "old",
        "1",
        "longer",
        "short",
        "tiny",
        "0",
    ] {
        assert!(
            versions.contains(&text.into()),
            "{text} is not among {:?}",
            minio.names("run")
        );
    }
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn object_is_kept_before_a_shorter_file_if_the_driver_no_longer_had_its_copy() {
    let minio = Minio::start();
    let rig = rig(&minio, 1, json!({"upload": minio.url("run")}));
    rig.write(0, "last.pt", "all of it");
    flush(&rig);
    fs::remove_file(rig.result("last.pt")).unwrap();
    rig.write(0, "last.pt", "half");
    flush(&rig);
    assert_eq!(
        minio.tree("run")[".nodeferry/replaced/last.pt"],
        b"all of it"
    );
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn status_does_not_say_that_nothing_is_outstanding_in_an_outage() {
    let minio = Minio::start();
    let rig = rig(
        &minio,
        1,
        json!({"upload": minio.url("run"), "policy": live()}),
    );
    let _watch = rig.watch();
    rig.append(0, "a.log", "a");
    flush(&rig);
    drop(minio);
    rig.append(0, "b.log", "b");
    let upload = || {
        rig.status()["hops"]
            .as_array()
            .unwrap()
            .iter()
            .find(|hop| hop["node"].is_null())
            .cloned()
    };
    wait_until("the upload fails", || {
        upload().is_some_and(|hop| hop["state"] == "failing")
    });
    assert_ne!(upload().unwrap()["outstanding"]["files"], 0);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn checkpoint_that_a_new_source_saves_again_is_no_mixture_of_both() {
    let minio = Minio::start();
    let marked = policy("checkpoints", json!({"marker": ".done"}));
    let rig = rig(
        &minio,
        1,
        json!({"upload": minio.url("run"), "policy": marked}),
    );
    rig.write(0, "ckpt_1/optimizer", "old");
    rig.checkpoint(0, "ckpt_1", "weights");
    flush(&rig);

    fs::rename(rig.out(0), rig.out(0).with_file_name("earlier")).unwrap();
    save(&rig.out(0).join("ckpt_1"));
    flush(&rig);
    assert_eq!(names(&rig.result("ckpt_1")), [".done", "weights"]);
    let stored = minio.tree("run");
    assert!(
        !stored.contains_key("ckpt_1/optimizer"),
        "{:?}",
        stored.keys()
    );
    assert_eq!(stored[".nodeferry/replaced/ckpt_1/optimizer"], b"old");
    assert_eq!(
        stored[".nodeferry/replaced/ckpt_1/weights"],
        b"ckpt_1 weights"
    );
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn appended_line_is_scanned_and_planned_once_on_each_hop() {
    let minio = Minio::start();
    let rig = rig(
        &minio,
        1,
        json!({"upload": minio.url("run"), "policy": policy("checkpoints", json!({"upload_debounce": 0}))}),
    );
    rig.append(0, "logs/train.log", "0");
    let mut watch = rig
        .sandbox
        .command(&["watch", "--json", "--verbose"])
        .start();
    let mut scans_once_at_rest = |content: &str| {
        wait_until("the line is in the bucket", || {
            minio
                .tree("run")
                .get("logs/train.log")
                .is_some_and(|log| log == content.as_bytes())
        });
        wait_until("nothing is outstanding", || {
            let status = rig.sandbox.run(&["status", "--json"]).ok().json();
            status[0]["hops"]
                .as_array()
                .unwrap()
                .iter()
                .all(|hop| hop["outstanding"]["files"] == 0)
        });
        let log = watch.output().stderr;
        ["node-to-driver", "driver-to-bucket"].map(|hop| {
            let counts = log
                .lines()
                .filter_map(|line| line.split_once(&format!("{hop}: scanned and planned ")));
            counts
                .map(|(_, count)| count.trim_end_matches(" times").parse::<u32>().unwrap())
                .sum::<u32>()
        })
    };
    let mut content = "0".to_owned();
    let mut before = scans_once_at_rest(&content);
    // On a busy machine, one write may reach a watcher as two reports.
    let mut fewest = [u32::MAX; 2];
    for _ in 0..5 {
        rig.append(0, "logs/train.log", "1");
        content.push('1');
        let after = scans_once_at_rest(&content);
        fewest = [0, 1].map(|hop| fewest[hop].min(after[hop] - before[hop]));
        before = after;
    }
    assert_eq!(fewest, [1, 1]);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn object_that_another_deleted_goes_up_again_when_a_prune_misses_it() {
    let minio = Minio::start();
    let job = json!({"upload": minio.url("run"), "prune": ["driver"], "policy": keeping_one()});
    let rig = rig(&minio, 1, job);
    let _watch = rig.watch();
    rig.checkpoint(0, "checkpoint-1", "weights");
    wait_until("it is up", || {
        minio
            .names("run")
            .contains(&"checkpoint-1/.done".to_owned())
    });
    minio.delete("run/checkpoint-1/weights");
    rig.checkpoint(0, "checkpoint-2", "weights");
    wait_until("it is up again", || {
        minio
            .names("run")
            .contains(&"checkpoint-1/weights".to_owned())
    });
}
