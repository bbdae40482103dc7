//! `keep` goes by step, and only what is whole counts.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::*;
use crate::minio::Minio;

fn keeping(nodes: u32, config: Value) -> Rig {
    Rig::local(
        nodes,
        json!({"prune": ["node", "driver"], "policy": policy("checkpoints", config)}),
    )
}

/// Sets the time of a folder and of its files.
fn set_time(rig: &Rig, folder: &str, time: SystemTime) {
    let folder = rig.out(0).join(folder);
    for name in names(&folder).into_iter().chain([String::new()]) {
        fs::File::open(folder.join(name))
            .unwrap()
            .set_modified(time)
            .unwrap();
    }
}

#[test]
fn keep_goes_by_step_whatever_the_times_say_and_spares_a_name_with_none() {
    let rig = keeping(1, json!({"marker": ".done", "keep": 2}));
    for (name, hours) in [("best", 1), ("11", 2), ("10", 3), ("9", 4), ("8", 5)] {
        rig.checkpoint(0, &format!("checkpoint-{name}"), "w.pt");
        set_time(
            &rig,
            &format!("checkpoint-{name}"),
            UNIX_EPOCH + Duration::from_secs(3600 * hours),
        );
    }
    rig.write(0, "checkpoint-8/eval.json", "an evaluator's");
    rig.flush();
    assert_eq!(
        rig.visible(),
        ["checkpoint-10", "checkpoint-11", "checkpoint-best"]
    );
    assert_eq!(names(&rig.out(0)), rig.visible());
}

#[test]
fn crashed_saves_that_went_quiet_do_not_outrank_a_marked_one() {
    for config in [json!({"keep": 1}), json!({"keep": 1, "quiet": "1s"})] {
        let rig = keeping(1, config);
        rig.checkpoint(0, "ckpt_1", "w.pt");
        for folder in ["ckpt_2", "ckpt_3"] {
            rig.write(0, &format!("{folder}/w.pt"), "crashed, but no smaller");
            rig.write(0, &format!("{folder}/optimizer.pt"), "");
            set_time(&rig, folder, UNIX_EPOCH);
        }
        rig.flush();
        rig.assert_holds("ckpt_3/optimizer.pt", "");
        rig.assert_holds("ckpt_1/w.pt", "ckpt_1 w.pt");
    }
}

#[test]
fn with_quiet_set_a_smaller_folder_does_not_count_and_a_like_one_does() {
    let rig = keeping(1, json!({"keep": 1, "quiet": "1s"}));
    let save = |folder: &str, weights: &str| {
        rig.write(0, &format!("{folder}/w.pt"), weights.repeat(100));
        set_time(&rig, folder, UNIX_EPOCH);
        rig.flush();
    };
    save("ckpt_1", "all of it");
    save("ckpt_2", "half");
    assert_eq!(rig.visible(), ["ckpt_1"]);
    rig.assert_holds(".nodeferry/incomplete/ckpt_2/w.pt", &"half".repeat(100));
    save("ckpt_3", "all again");
    assert_eq!(rig.visible(), ["ckpt_3"]);
}

#[test]
fn keep_says_so_when_nothing_counts() {
    let rig = keeping(1, json!({"keep": 1}));
    for folder in ["ckpt_1", "ckpt_2"] {
        rig.write(0, &format!("{folder}/w.pt"), "w");
        set_time(&rig, folder, UNIX_EPOCH);
    }
    rig.flush().says("`keep` prunes nothing");
    assert_eq!(rig.visible(), ["ckpt_1", "ckpt_2"]);
}

#[test]
fn checkpoint_that_lacks_a_lost_nodes_shard_never_takes_the_place_of_a_whole_one() {
    let rig = keeping(2, json!({"marker": ".done", "keep": 1}));
    (0..2).for_each(|node| rig.checkpoint(node, "ckpt_1", &format!("shard{node}")));
    rig.flush();
    rig.sandbox
        .run(&["down", "--yes", "--force", &rig.nodes[1]])
        .ok();
    for step in [2, 3] {
        rig.checkpoint(0, &format!("ckpt_{step}"), "shard0");
        rig.flush();
        rig.assert_holds("ckpt_1/shard1", "ckpt_1 shard1");
    }
    rig.flush().says(&format!(
        "ckpt_2 is not whole: it lacks the part of {}",
        rig.nodes[1]
    ));

    // The node that is left now saves all the weights, so pruning goes on.
    for folder in ["ckpt_4", "ckpt_5"] {
        rig.write(0, &format!("{folder}/shard1"), format!("{folder} shard1"));
        rig.checkpoint(0, folder, "shard0");
        rig.flush();
    }
    assert_eq!(rig.visible(), ["ckpt_1", "ckpt_5"]);
}

#[test]
fn large_shard_does_not_stand_for_that_of_a_node_that_was_lost_before_it_began() {
    let rig = keeping(2, json!({"marker": ".done", "keep": 1}));
    (0..2).for_each(|node| rig.checkpoint(node, "ckpt_1", &format!("shard{node}")));
    rig.flush();
    rig.write(
        0,
        "ckpt_2/optimizer",
        "larger than both shards of the first",
    );
    rig.checkpoint(0, "ckpt_2", "shard0");
    rig.sandbox
        .run(&["down", "--yes", "--force", &rig.nodes[1]])
        .ok();
    rig.flush();
    assert_eq!(names(&rig.result("ckpt_1")), [".done", "shard0", "shard1"]);
}

#[test]
fn checkpoints_of_nodes_that_are_kept_apart_keep_a_step_in_common() {
    let keep_one = policy("checkpoints", json!({"marker": ".done", "keep": 1}));
    let rig = Rig::local(
        2,
        json!({"to": "./results/{node}", "prune": ["driver"], "policy": keep_one}),
    );
    let on_driver = |node: usize| names(&rig.result(&rig.nodes[node])).split_off(1);
    (0..2).for_each(|node| rig.checkpoint(node, "ckpt_1", "shard"));
    rig.checkpoint(0, "ckpt_2", "shard");
    rig.flush();
    assert_eq!(on_driver(0), ["ckpt_1", "ckpt_2"]);
    rig.checkpoint(1, "ckpt_2", "shard");
    rig.flush();
    assert_eq!([on_driver(0), on_driver(1)], [["ckpt_2"], ["ckpt_2"]]);
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn bucket_gets_no_marker_and_prunes_nothing_until_every_shard_has_come() {
    let minio = Minio::start();
    let config = json!({"marker": ".done", "keep": 1, "upload_debounce": "50ms"});
    let everywhere = ["node", "driver", "bucket"];
    let job = json!({"upload": minio.url("run"), "prune": everywhere, "policy": policy("checkpoints", config)});
    let mut rig = Rig::local(2, job);
    minio
        .env()
        .iter()
        .for_each(|(name, value)| rig.sandbox.set(name, value));
    let visible = || {
        minio
            .names("run")
            .into_iter()
            .filter(|name| !name.contains(".nodeferry"))
            .collect::<Vec<_>>()
    };
    (0..2).for_each(|node| rig.checkpoint(node, "ckpt_1", &format!("shard{node}")));
    rig.flush();

    let _watch = rig.watch();
    rig.checkpoint(0, "ckpt_2", "shard0");
    rig.flush().says("kept in .nodeferry/incomplete/: ckpt_2");
    assert_eq!(
        visible(),
        ["ckpt_1/.done", "ckpt_1/shard0", "ckpt_1/shard1"]
    );

    rig.checkpoint(1, "ckpt_2", "shard1");
    wait_until("the new one takes its place", || {
        visible() == ["ckpt_2/.done", "ckpt_2/shard0", "ckpt_2/shard1"]
    });
}

#[test]
fn run_that_starts_over_keeps_its_own_checkpoints_and_the_old_runs() {
    for is_watched in [false, true] {
        let rig = keeping(2, json!({"marker": ".done", "keep": 2}));
        let _watch = is_watched.then(|| rig.watch());
        let save = |node: usize, steps: &[u32]| {
            steps
                .iter()
                .for_each(|step| rig.checkpoint(node, &format!("ckpt_{step}"), "w.pt"));
            rig.flush();
        };
        save(0, &[70, 80, 90]);
        rig.sandbox.run(&["down", "--yes", &rig.nodes[0]]).ok();
        save(1, &[10]);
        save(1, &[20, 30]);
        wait_until("each run has two", || {
            rig.visible() == ["ckpt_20", "ckpt_30", "ckpt_80", "ckpt_90"]
        });
        assert_eq!(names(&rig.out(1)), ["ckpt_20", "ckpt_30"]);

        for step in [80, 90, 91, 92] {
            save(1, &[step]);
            assert!(rig.result(&format!("ckpt_{step}")).exists());
        }
        wait_until("the new run has passed the old", || {
            rig.visible() == ["ckpt_91", "ckpt_92"]
        });
    }
}

#[test]
fn node_that_has_finished_does_not_keep_the_others_from_pruning() {
    let keep_one = policy("checkpoints", json!({"marker": ".done", "keep": 1}));
    let rig = Rig::local(
        2,
        json!({"to": "./results/{node}", "prune": ["node", "driver"], "policy": keep_one}),
    );
    rig.checkpoint(1, "ckpt_1", "w.pt");
    (1..=4).for_each(|step| rig.checkpoint(0, &format!("ckpt_{step}"), "w.pt"));
    rig.flush();
    assert_eq!(names(&rig.out(0)), ["ckpt_1", "ckpt_4"]);
}

#[test]
fn rollback_on_one_node_keeps_the_new_checkpoints_and_a_link_keeps_its_own() {
    let rig = keeping(1, json!({"marker": ".done", "keep": 1}));
    [50, 60, 90]
        .iter()
        .for_each(|step| rig.checkpoint(0, &format!("ckpt_{step}"), "w.pt"));
    std::os::unix::fs::symlink("ckpt_50", rig.out(0).join("best")).unwrap();
    rig.flush();
    fs::remove_dir_all(rig.out(0).join("ckpt_90")).unwrap();
    rig.checkpoint(0, "ckpt_60", "again.pt");
    rig.flush();
    assert_eq!(names(&rig.out(0)), ["best", "ckpt_50", "ckpt_60"]);
    assert_eq!(rig.visible(), ["best", "ckpt_50", "ckpt_60", "ckpt_90"]);
}
