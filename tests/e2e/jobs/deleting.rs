//! A job's `delete` waits, and removes only what the job itself wrote.

use super::*;

#[test]
fn rotation_waits_for_the_checkpoint_that_takes_its_place() {
    let rig = Rig::local(1, json!({"delete": true, "policy": checkpoints()}));
    rig.checkpoint(0, "checkpoint-10", "w.pt");
    let _watch = rig.watch();
    rig.wait_for("checkpoint-10/.done", "");

    rig.write(0, "checkpoint-20/w.pt", "saving");
    fs::remove_dir_all(rig.out(0).join("checkpoint-10")).unwrap();
    rig.flush();
    assert_eq!(rig.visible(), ["checkpoint-10"]);

    // With no flush, and with a log that never rests.
    rig.write(0, "checkpoint-20/.done", "");
    wait_until("the deletion follows", || {
        rig.append(0, "train.log", "a line\n");
        rig.visible() == ["checkpoint-20", "train.log"]
    });
}

#[test]
fn rotation_waits_for_the_other_nodes_shards_too() {
    let rig = Rig::local(2, json!({"delete": true, "policy": checkpoints()}));
    let save = |node, step| rig.checkpoint(node, &format!("ckpt_{step}"), &format!("shard{node}"));
    (0..2).for_each(|node| save(node, 1));
    rig.flush();
    for node in 0..2 {
        rig.assert_holds("ckpt_1/shard0", "ckpt_1 shard0");
        save(node, 2);
        fs::remove_dir_all(rig.out(node).join("ckpt_1")).unwrap();
        rig.flush();
    }
    rig.flush();
    assert!(!rig.result("ckpt_1/shard0").exists() && !rig.result("ckpt_1/shard1").exists());
}

#[test]
fn folder_that_is_made_anew_is_a_new_source() {
    let rig = Rig::local(1, json!({"delete": true}));
    rig.write(0, "model.pt", "w");
    rig.write(0, "train.log", "old");
    rig.flush();
    fs::rename(rig.out(0), rig.out(0).with_file_name("gone")).unwrap();
    rig.write(0, "train.log", "the next run");
    rig.write(0, "scratch", "x");
    rig.flush();
    rig.assert_holds(".nodeferry/replaced/train.log", "old");

    fs::remove_file(rig.out(0).join("scratch")).unwrap();
    rig.flush();
    assert_eq!(rig.visible(), ["model.pt", "train.log"]);
}

#[test]
fn code_job_deletes_its_own_files_and_not_what_the_trainer_wrote() {
    let rig = Rig::local(
        1,
        json!({"from": "./src", "to": "*:out", "delete": true, "policy": live()}),
    );
    for path in ["train.py", "old.py", "edited.py", "lib/old.py"] {
        rig.sandbox.write(format!("src/{path}"), "code");
    }
    rig.flush();
    for path in ["model.pt", "edited.py", "lib/cache"] {
        rig.write(0, path, "the trainer's");
    }
    fs::remove_dir_all(rig.sandbox.path("src/lib")).unwrap();
    ["old.py", "edited.py"]
        .iter()
        .for_each(|name| fs::remove_file(rig.sandbox.path("src").join(name)).unwrap());
    rig.flush();
    assert_eq!(
        names(&rig.out(0)),
        ["edited.py", "lib", "model.pt", "train.py"]
    );
    assert_eq!(names(&rig.out(0).join("lib")), ["cache"]);
    assert_eq!(rig.hop(0)["outstanding"]["files"], 0);
}

#[test]
fn damaged_ledger_deletes_no_copy_that_was_pruned_from_its_node() {
    let damages: [fn(&mut Vec<u8>); 2] = [
        |bytes| bytes.truncate(bytes.len() * 85 / 100),
        |bytes| {
            let late = bytes.len() * 85 / 100;
            bytes[late] ^= 4;
        },
    ];
    for damage in damages {
        let keep_one = policy("checkpoints", json!({"marker": ".done", "keep": 1}));
        let rig = Rig::local(
            1,
            json!({"delete": true, "prune": ["node"], "policy": keep_one}),
        );
        (1..=4).for_each(|step| rig.checkpoint(0, &format!("ckpt_{step}"), "w.pt"));
        rig.flush();
        assert_eq!(names(&rig.out(0)), ["ckpt_4"]);

        let folder = rig.sandbox.path("../home/.local/state/nodeferry/ledgers");
        for ledger in names(&folder).iter().map(|name| folder.join(name)) {
            let mut bytes = fs::read(&ledger).unwrap();
            damage(&mut bytes);
            fs::write(ledger, bytes).unwrap();
        }
        rig.flush();
        rig.flush();
        (1..=4).for_each(|step| {
            rig.assert_holds(&format!("ckpt_{step}/w.pt"), &format!("ckpt_{step} w.pt"))
        });
    }
}

#[test]
fn log_that_went_to_conflicts_is_not_outstanding_and_holds_up_no_deletion() {
    let rig = Rig::local(2, json!({"delete": true, "policy": live()}));
    let _watch = rig.watch();
    rig.append(0, "train.log", "first");
    rig.wait_for("train.log", "first");
    rig.append(1, "train.log", "the second");
    rig.write(1, "old.pt", "old");
    rig.wait_for(
        &format!(".nodeferry/conflicts/{}/train.log", rig.nodes[1]),
        "the second",
    );
    rig.wait_for("old.pt", "old");
    wait_until("nothing is outstanding", || {
        rig.hop(1)["outstanding"]["files"] == 0
    });

    fs::rename(rig.out(1).join("old.pt"), rig.out(1).join("new.pt")).unwrap();
    wait_until("the rotation follows", || {
        rig.append(1, "train.log", ".");
        rig.visible() == ["new.pt", "train.log"]
    });
}
