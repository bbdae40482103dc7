//! Each framework's files, written in its own order, with no settings.

use std::fs;
use std::io::Write;

use serde_json::json;

use super::super::{Rig, policy};
use super::{index, zip};
use crate::minio::Minio;

fn tensors(data: &str) -> Vec<u8> {
    let header = json!({"__metadata__": {"format": "pt"}, "w": {"data_offsets": [0, data.len()]}})
        .to_string();
    [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        data.as_bytes(),
    ]
    .concat()
}

fn trainer(step: u32, best: u32) -> Vec<(String, Vec<u8>)> {
    let state = format!("{{\n  \"best_model_checkpoint\": \"/out/checkpoint-{best}\"\n}}\n");
    let files = [
        ("config.json", b"{}".to_vec()),
        ("model.safetensors", tensors("weights")),
        ("training_args.bin", zip("arguments")),
        ("optimizer.pt", zip("optimizer")),
        ("rng_state.pth", zip("random")),
        ("trainer_state.json", state.into_bytes()),
    ];
    files
        .map(|(name, bytes)| (format!("checkpoint-{step}/{name}"), bytes))
        .into()
}

#[test]
fn no_layout_appears_before_its_last_file() {
    let within = |folder: &str, files: Vec<(&str, Vec<u8>)>| {
        files
            .into_iter()
            .map(|(name, bytes)| (format!("{folder}/{name}"), bytes))
            .collect()
    };
    let layouts: [(&str, &str, Vec<_>); 5] = [
        ("checkpoint-10", "trainer_state.json", trainer(10, 10)),
        (
            "checkpoints/checkpoint_0",
            "random_states_0",
            within(
                "checkpoints/checkpoint_0",
                vec![
                    ("model.safetensors", tensors("w")),
                    ("optimizer.bin", zip("o")),
                    ("random_states_0.pkl", zip("r")),
                ],
            ),
        ),
        (
            "epoch=0-step=4.ckpt",
            "meta.pt",
            within(
                "epoch=0-step=4.ckpt",
                vec![
                    ("__0_0.distcp", zip("w")),
                    (".metadata", index(1)),
                    ("meta.pt", zip("m")),
                ],
            ),
        ),
        (
            "alone",
            ".metadata",
            within(
                "alone",
                vec![("__0_0.distcp", zip("w")), ("__0.metadata", index(1))],
            ),
        ),
        (
            "global_step7",
            "latest",
            within(
                "global_step7",
                vec![
                    ("mp_rank_00_model_states.pt", zip("m")),
                    ("zero_pp_rank_0_mp_rank_00_optim_states.pt", zip("o")),
                ],
            ),
        ),
    ];
    let rig = Rig::local(1, json!({}));
    let _watch = rig.watch();
    for (_, _, files) in &layouts {
        files[..files.len() - 1]
            .iter()
            .for_each(|(path, bytes)| rig.write(0, path, bytes));
    }
    for (folder, lacking, files) in &layouts {
        rig.wait_until_delayed(folder, lacking);
        files
            .last()
            .iter()
            .for_each(|(path, bytes)| rig.write(0, path, bytes));
    }
    layouts
        .iter()
        .for_each(|(folder, ..)| rig.wait_for_commit(folder));
    assert_eq!(
        rig.states()
            .iter()
            .filter(|it| it.ends_with(" whole"))
            .count(),
        layouts.len()
    );
}

#[test]
fn orbax_appears_once_every_node_has_renamed_it() {
    let rig = Rig::local(2, json!({}));
    let _watch = rig.watch();
    let unfinished = "100.orbax-checkpoint-tmp";
    (0..2).for_each(|node| {
        rig.write(
            node,
            &format!("{unfinished}/ocdbt.process_{node}/d/data"),
            "w",
        )
    });
    ["_CHECKPOINT_METADATA", "commit_success.txt"]
        .iter()
        .for_each(|name| rig.write(0, &format!("{unfinished}/{name}"), "{}"));
    rig.wait_until_delayed(unfinished, "not renamed");
    let rename =
        |node| fs::rename(rig.out(node).join(unfinished), rig.out(node).join("100")).unwrap();
    rename(0);
    rig.wait_until_delayed("100", "not renamed");
    rename(1);
    rig.wait_for_commit("100");
    assert_eq!(
        rig.inside("100"),
        [
            "_CHECKPOINT_METADATA",
            "commit_success.txt",
            "ocdbt.process_0",
            "ocdbt.process_1"
        ]
    );
}

#[test]
fn file_that_is_open_or_cut_short_does_not_replace_the_whole_one() {
    let rig = Rig::local(1, json!({}));
    let _watch = rig.watch();
    for (name, first, second) in [
        ("last.ckpt", zip("1"), zip("the second save")),
        (
            "model.safetensors",
            tensors("1"),
            tensors("the second save"),
        ),
    ] {
        rig.write(0, name, &first);
        rig.wait_for(name, &first);
        let mut file = fs::File::create(rig.out(0).join(name)).unwrap();
        file.write_all(&second[..second.len() - 5]).unwrap();
        rig.wait_for_reason(name, "is writing");
        drop(file);
        rig.wait_for_reason(name, "cut short");
        rig.flush();
        assert_eq!(fs::read(rig.result(name)).unwrap(), first);
        assert!(rig.result(".nodeferry/incomplete").join(name).exists());
        rig.write(0, name, &second);
        rig.wait_for(name, &second);
    }
}

#[test]
fn trainers_best_is_not_pruned() {
    let rig = Rig::local(
        1,
        json!({"prune": ["driver", "node"], "policy": policy("checkpoints", json!({"keep": 1}))}),
    );
    for (step, best) in [(10, 10), (20, 20), (30, 20), (40, 20)] {
        trainer(step, best)
            .iter()
            .for_each(|(path, bytes)| rig.write(0, path, bytes));
    }
    rig.flush();
    assert_eq!(rig.visible(), ["checkpoint-20", "checkpoint-40"]);
    rig.sandbox.run(&["restore", "results", "resume"]).ok();
    assert_eq!(
        super::names(&rig.sandbox.path("resume")),
        ["checkpoint-20", "checkpoint-40"]
    );
}

#[test]
#[ignore = "needs MinIO: run tests/run"]
fn pointer_never_names_a_checkpoint_that_is_not_there() {
    let minio = Minio::start();
    let mut rig = Rig::local(2, json!({"upload": minio.url("run")}));
    minio
        .env()
        .iter()
        .for_each(|(name, value)| rig.sandbox.set(name, value));
    let _watch = rig.watch();
    let states = |step: u32, rank: usize| {
        rig.write(
            rank,
            &format!("global_step{step}/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"),
            zip("o"),
        )
    };
    let rank_0 = |step: u32| {
        rig.write(
            0,
            &format!("global_step{step}/mp_rank_00_model_states.pt"),
            zip("m"),
        );
        states(step, 0);
        rig.write(0, "latest", format!("global_step{step}"));
    };
    states(1, 1);
    rank_0(1);
    rig.wait_for("latest", "global_step1");
    assert_eq!(rig.inside("global_step1").len(), 3);

    rank_0(2);
    rig.wait_for_reason("latest", "global_step2");
    rig.wait_until_delayed("global_step2", &rig.nodes[1]);
    rig.flush();
    assert_eq!(minio.tree("run")["latest"], b"global_step1");
    states(2, 1);
    rig.flush();
    assert_eq!(minio.tree("run")["latest"], b"global_step2");
    assert_eq!(minio.names("run/global_step2").len(), 3);
}

#[test]
fn folder_that_only_holds_checkpoints_is_none_itself() {
    let rig = Rig::local(1, json!({}));
    let _watch = rig.watch();
    for folder in ["checkpoint_dir", "ckpt_llama3"] {
        rig.write(0, &format!("{folder}/train.log"), "flows");
        rig.checkpoint(0, &format!("{folder}/checkpoint-1"), "weights");
        rig.write(0, &format!("{folder}/checkpoint-2/weights"), "half");
        rig.wait_for(&format!("{folder}/train.log"), "flows");
        rig.wait_for_commit(&format!("{folder}/checkpoint-1"));
        rig.wait_until_delayed(&format!("{folder}/checkpoint-2"), "stopped changing");
    }
    assert_eq!(
        rig.states(),
        [
            "checkpoint_dir/checkpoint-1 whole",
            "ckpt_llama3/checkpoint-1 whole"
        ]
    );
}

#[test]
fn weights_in_shards_and_the_files_of_a_step_are_each_one_checkpoint() {
    let rig = Rig::local(1, json!({}));
    let _watch = rig.watch();
    let shards = [
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
    ];
    let index = json!({"weight_map": {"a": shards[0], "b": shards[1]}}).to_string();
    shards
        .iter()
        .for_each(|name| rig.write(0, &format!("best/{name}"), tensors("1")));
    rig.write(0, "best/model.safetensors.index.json", &index);
    rig.wait_for_commit("best");
    rig.write(0, &format!("best/{}", shards[0]), tensors("2"));
    rig.wait_for_reason("best", "newer than model.safetensors.index.json");
    assert_eq!(
        fs::read(rig.result("best").join(shards[0])).unwrap(),
        tensors("1")
    );

    rig.write(0, "step_3/model.pt", zip("m"));
    rig.write(0, "step_3/optim.pt", "PK");
    rig.write(0, "data/sample_7.pt", zip("data"));
    rig.wait_until_delayed("step_3", "optim.pt is cut short");
    rig.wait_for("data/sample_7.pt", zip("data"));
    assert_eq!(rig.states(), ["best whole"]);
}
