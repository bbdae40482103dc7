//! One commit for the parts of several nodes.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use super::super::{Rig, events, names, policy};
use super::{index, zip};
use crate::harness::{noise, wait_until};

#[test]
fn sharded_checkpoint_appears_only_with_every_shard_that_its_index_names() {
    let rig = Rig::local(3, json!({}));
    let mut watch = rig.watch();
    rig.shard(0, "any", 0, "a");
    rig.shard(1, "any", 1, "b");
    rig.wait_until_delayed("any", "no node has .metadata");
    rig.write(0, "any/.metadata", index(3));
    rig.wait_until_delayed("any", "no node has __2_0.distcp");

    rig.shard(2, "any", 2, "c");
    rig.write(0, "any/.metadata", index(3));
    rig.wait_for_commit("any");
    assert_eq!(
        rig.inside("any"),
        [".metadata", "__0_0.distcp", "__1_0.distcp", "__2_0.distcp"]
    );
    assert_eq!(rig.committed()[0]["nodes"], json!(rig.nodes));
    wait_until("the commit is reported", || {
        events(&mut watch, "committed").len() == 1
    });
    assert!(rig.flush().text().matches("0 files").count() == 3);
    assert_eq!(rig.inside(".nodeferry"), ["checkpoints"]);
}

#[test]
fn survivors_old_shard_never_stands_for_a_lost_nodes_new_one() {
    let rig = Rig::local(2, json!({}));
    rig.shard(0, "step_5", 1, "first attempt");
    rig.age(0, "step_5/__1_0.distcp", 20);
    rig.save_distributed("step_5", &[0, 1], "second attempt");
    rig.lose(1);
    let flushed = rig
        .sandbox
        .run(&["flush"])
        .says("__1_0.distcp is of an earlier attempt");
    assert_eq!(rig.visible(), [""; 0], "{}", flushed.text());
    rig.assert_holds(
        ".nodeferry/incomplete/step_5/__0_0.distcp",
        "second attempt",
    );
}

#[test]
fn step_that_is_saved_again_with_ranks_dealt_anew_is_one_attempts() {
    let rig = Rig::local(3, json!({}));
    let _watch = rig.watch();
    rig.save_distributed("step_5", &[0, 1, 2], "first");
    rig.wait_for_commit("step_5");

    rig.shard(1, "step_5", 0, "second");
    rig.wait_for_reason("step_5", "earlier attempt");
    rig.assert_holds("step_5/__0_0.distcp", "first");
    rig.save_distributed("step_5", &[1, 0], "second");
    rig.wait_for("step_5/__1_0.distcp", "second");
    rig.assert_holds("step_5/__0_0.distcp", "second");
    assert_eq!(
        rig.inside("step_5"),
        [".metadata", "__0_0.distcp", "__1_0.distcp"]
    );
    rig.assert_holds(".nodeferry/replaced/step_5/__2_0.distcp", "first");
    assert!(!rig.flush().text().contains("unfinished"));
}

#[test]
fn copy_on_each_node_is_sent_once() {
    let rig = Rig::local(3, json!({}));
    for node in 0..3 {
        rig.checkpoint(node, "checkpoint-1", "weights");
    }
    let flushed = rig.sandbox.run(&["flush", "--json"]).ok().json();
    assert_eq!(
        flushed
            .as_array()
            .unwrap()
            .iter()
            .map(|hop| hop["files"].as_u64().unwrap())
            .sum::<u64>(),
        2
    );
    assert_eq!(rig.inside(".nodeferry"), ["checkpoints"]);
    assert_eq!(rig.states(), ["checkpoint-1 whole"]);
}

#[test]
fn with_no_index_a_node_that_had_a_part_before_is_waited_for_and_a_late_part_reopens() {
    let rig = Rig::local(3, json!({}));
    (0..2).for_each(|node| rig.checkpoint(node, "checkpoint-1", &format!("shard-{node}")));
    let _watch = rig.watch();
    rig.wait_for_commit("checkpoint-1");

    rig.checkpoint(0, "checkpoint-2", "shard-0");
    rig.wait_until_delayed("checkpoint-2", &rig.nodes[1]);
    rig.checkpoint(1, "checkpoint-2", "shard-1");
    rig.wait_for_commit("checkpoint-2");
    rig.checkpoint(2, "checkpoint-2", "shard-2");
    rig.wait_for_commit("checkpoint-2/shard-2");
    assert_eq!(rig.committed()[1]["files"], 4);
    assert_eq!(rig.status()["checkpoints"][0]["step"], 2);
}

#[test]
fn parts_says_how_many_to_expect_of_the_first() {
    let rig = Rig::local(
        2,
        json!({"policy": policy("checkpoints", json!({"parts": 2}))}),
    );
    let _watch = rig.watch();
    rig.checkpoint(0, "checkpoint-1", "shard-0");
    rig.wait_until_delayed("checkpoint-1", "1 of 2 parts");
    rig.write(1, "checkpoint-1/shard-1", "no marker of its own");
    rig.wait_for_commit("checkpoint-1/shard-1");
    assert_eq!(rig.states(), ["checkpoint-1 whole"]);
}

#[test]
fn stage_outlives_a_killed_host() {
    let rig = Rig::local(2, json!({"bandwidth": "2M"}));
    let weights = noise("weights", 6 << 20);
    rig.write(1, "step_1/__1_0.distcp", &weights);
    rig.write(0, "step_1/__0_0.distcp", noise("small", 1 << 20));
    rig.write(0, "step_1/.metadata", index(2));
    let watch = rig.watch();
    wait_until("the small shard is in the stage", || {
        let stages = names(&rig.result(".nodeferry/stage"))
            .into_iter()
            .map(|job| rig.result(".nodeferry/stage").join(job));
        stages
            .flat_map(|stage| names(&stage).into_iter().map(move |node| stage.join(node)))
            .any(|node| node.join("step_1/__0_0.distcp").exists())
    });
    watch.signal(Signal::KILL);
    watch.wait();
    assert_eq!(rig.visible(), [""; 0]);

    let _watch = rig.watch();
    rig.wait_for("step_1/__1_0.distcp", &weights);
    rig.flush();
    assert!(rig.status()["sent_bytes"].as_u64().unwrap() < (6 << 20) + 1000);
    assert_eq!(rig.inside(".nodeferry"), ["checkpoints"]);
}

#[test]
fn rotation_deletes_a_checkpoint_whole_and_never_the_last() {
    let rig = Rig::local(2, json!({"delete": true}));
    let _watch = rig.watch();
    rig.save_distributed("step_1", &[0, 1], "1");
    rig.wait_for_commit("step_1");
    // Only rank 0 rotates, and this one does so before it saves.
    fs::remove_dir_all(rig.out(0).join("step_1")).unwrap();
    rig.flush();
    assert_eq!(rig.states(), ["step_1 whole"]);

    rig.save_distributed("step_2", &[0, 1], "2");
    wait_until("the old one has gone", || rig.visible() == ["step_2"]);
    rig.flush();
    assert_eq!(rig.visible(), ["step_2"]);
    assert_eq!(rig.inside(".nodeferry/checkpoints"), ["step_2"]);
}

#[test]
fn flush_waits_out_the_quiet_time_of_a_closed_folder() {
    let rig = Rig::local(
        1,
        json!({"policy": policy("checkpoints", json!({"quiet": "2s"}))}),
    );
    rig.write(0, "checkpoint_1/weights", "w");
    rig.sandbox.run(&["down", "--yes"]).ok();
    assert_eq!(rig.states(), ["checkpoint_1 unproven"]);
}

#[test]
fn keep_spares_what_is_pinned_best_or_no_step() {
    let best = json!({"file": "metrics.json", "key": "eval.loss", "mode": "min"});
    let config = json!({"keep": 1, "pin": "*-3", "best": best});
    let rig = Rig::local(
        1,
        json!({"prune": ["driver"], "policy": policy("checkpoints", config)}),
    );
    for (step, loss) in [(1, "0.9"), (2, "0.1"), (3, "0.8"), (4, "NaN"), (5, "0.7")] {
        rig.write(
            0,
            &format!("checkpoint-{step}/metrics.json"),
            format!(r#"{{"eval": {{"loss": {loss}}}}}"#),
        );
        rig.checkpoint(0, &format!("checkpoint-{step}"), "weights");
    }
    ["sample_1.pt", "sample_2.pt"]
        .iter()
        .for_each(|name| rig.write(0, name, zip(name)));
    rig.flush();
    assert_eq!(
        rig.visible(),
        [
            "checkpoint-2",
            "checkpoint-3",
            "checkpoint-5",
            "sample_1.pt",
            "sample_2.pt"
        ]
    );
}

#[test]
fn keep_counts_each_ranks_files_apart() {
    let rig = Rig::local(
        2,
        json!({"prune": ["driver"], "policy": policy("checkpoints", json!({"keep": 1}))}),
    );
    for (step, rank) in [(9, 0), (9, 1), (10, 0), (10, 1)] {
        rig.write(rank, &format!("ckpt_{step}_rank{rank}.pt"), zip("w"));
    }
    rig.flush();
    assert_eq!(rig.visible(), ["ckpt_10_rank0.pt", "ckpt_10_rank1.pt"]);
}

#[test]
fn evaluators_notes_leave_a_checkpoint_whole() {
    let rig = Rig::local(1, json!({}));
    rig.write(0, "checkpoint-1/large", noise("large", 10_000));
    rig.checkpoint(0, "checkpoint-1", "weights");
    for notes in ["", "first", "second"] {
        rig.write(0, "checkpoint-1/eval.json", notes);
        rig.flush();
        rig.assert_holds("checkpoint-1/eval.json", notes);
        assert_eq!(rig.states(), ["checkpoint-1 whole"]);
    }
}

#[test]
fn keep_says_so_when_no_name_matches() {
    let rig = Rig::local(
        1,
        json!({"prune": ["driver"], "policy": policy("checkpoints", json!({"keep": 1}))}),
    );
    rig.checkpoint(0, "save1", "weights");
    rig.flush().says("the policy has found no checkpoint");
}

#[test]
fn file_that_a_committed_checkpoint_loses_is_brought_again() {
    let rig = Rig::local(2, json!({}));
    rig.save_distributed("step_1", &[0, 1], "weights");
    rig.flush();
    let lose = |name: &str| {
        let copy = rig.result(&format!("step_1/{name}"));
        let content = fs::read(&copy).unwrap();
        fs::remove_file(&copy).unwrap();
        rig.flush();
        assert_eq!(fs::read(&copy).unwrap(), content);
        assert_eq!(rig.states(), ["step_1 whole"]);
        assert_eq!(rig.committed()[0]["nodes"].as_array().unwrap().len(), 2);
    };
    lose("__1_0.distcp");
    let _watch = rig.watch();
    lose("__0_0.distcp");
    lose("__1_0.distcp");
    lose(".metadata");
}
