use nodeferry_sdk::json;
use nodeferry_sdk::policy::checkpoints::{Candidate, Committed, File, Part, Verdict};
use nodeferry_sdk::policy::{Hop, Simulation};

use crate::CheckpointPolicy;

const INDEX: &str = "\x0c__0_0.distcp \x0c__1_0.distcp";
const STATE: &str = "{\n  \"best_model_checkpoint\": null\n}\n";

/// A node's number, a file's name, its age in seconds and its text.
type Written = (usize, &'static str, u64, &'static str);

/// Returns each chosen file after its node, or else the reason to wait.
fn judge(written: &[Written], previous_note: Option<&str>) -> String {
    let mut job = Simulation::<CheckpointPolicy>::new(json!({}), [Hop::NodeToDriver]);
    let mut parts = Vec::new();
    for node in 0..=written.iter().map(|it| it.0).max().unwrap() {
        let id = Some(format!("n{node}"));
        let mut files = Vec::new();
        for (_, name, age, text) in written.iter().filter(|it| it.0 == node) {
            let path = format!("checkpoint-1/{name}");
            job.surroundings
                .files
                .insert((id.clone(), path.clone()), text.as_bytes().to_vec());
            let modified = job.now() - age * 1000;
            files.push(File {
                path,
                size: text.len() as u64,
                modified,
                is_open: false,
                is_new: true,
                target: None,
                extra: vec![],
            });
        }
        parts.push(Part {
            node: id,
            since: None,
            is_hinted: false,
            files,
            extra: vec![],
        });
    }
    let previous = previous_note.map(|note| Committed {
        is_proven: true,
        files: 3,
        note: note.to_owned(),
        extra: vec![],
    });
    let candidate = Candidate {
        path: "checkpoint-1".into(),
        is_folder: true,
        nodes: parts.len() as u32,
        parts,
        committed: None,
        previous,
        beside: vec![],
        extra: vec![],
    };
    match job.judge(&candidate).unwrap() {
        Verdict::Wait(wait) => wait.reason,
        Verdict::Commit(declared) => {
            let files = declared
                .files
                .iter()
                .map(|it| it.path.replace("checkpoint-1", it.node.as_deref().unwrap()));
            let state = if declared.is_proven {
                "whole"
            } else {
                "unproven"
            };
            format!("{state}: {}", files.collect::<Vec<_>>().join(" "))
        }
    }
}

#[test]
fn distributed_checkpoint_is_of_one_attempt_or_waits() {
    let rank_0 = [(0, "__0_0.distcp", 10, "new"), (0, ".metadata", 9, INDEX)];
    for (more, expected) in [
        (
            &[(1, "__1_0.distcp", 10, "new")][..],
            "whole: n0/.metadata n0/__0_0.distcp n1/__1_0.distcp",
        ),
        (&[], "no node has __1_0.distcp"),
        (
            &[(0, "__1_0.distcp", 60, "old")],
            "__1_0.distcp is of an earlier attempt",
        ),
        (
            &[(1, "__1_0.distcp", 600, "old")],
            "__1_0.distcp is of an earlier attempt",
        ),
        (
            &[(1, "__1_0.distcp", 2, "saved again")],
            "__1_0.distcp is newer than .metadata",
        ),
        (
            &[
                (0, "__1_0.distcp", 60, "old"),
                (1, "__1_0.distcp", 10, "new"),
                (1, "__0_0.distcp", 60, "old"),
                (2, "__2_0.distcp", 60, "old"),
            ],
            "whole: n0/.metadata n0/__0_0.distcp n1/__1_0.distcp",
        ),
    ] {
        assert_eq!(judge(&[&rank_0, more].concat(), None), expected);
    }
}

#[test]
fn trainer_needs_its_state_last_and_every_rank() {
    let weights = (0, "pytorch_model.bin", 10, "weights");
    let state = (0, "trainer_state.json", 9, STATE);
    let random = (0, "rng_state_0.pth", 10, "random");
    for (written, expected) in [
        (&[weights, random][..], "no node has trainer_state.json"),
        (
            &[
                weights,
                (0, "trainer_state.json", 9, "{\n  \"log\": [{\n  }"),
            ],
            "trainer_state.json is cut short",
        ),
        (
            &[(0, "pytorch_model.bin", 1, "again"), state],
            "pytorch_model.bin is newer than trainer_state.json",
        ),
        (
            &[weights, state, (0, "checkpoint-is-incomplete.txt", 9, "")],
            "it has checkpoint-is-incomplete.txt",
        ),
        (
            &[
                state,
                (
                    0,
                    "model.index.json",
                    10,
                    r#"{"weight_map": {"w": "shard"}}"#,
                ),
            ],
            "no node has shard",
        ),
        (&[weights, state, random], "no node has rng_state_1.pth"),
        (
            &[weights, state, random, (1, "rng_state_2.pth", 10, "random")],
            "no node has the rng_state of rank 1",
        ),
        (
            &[state, random, (1, "rng_state_1.pth", 10, "random")],
            "whole: n0/rng_state_0.pth n1/rng_state_1.pth n0/trainer_state.json",
        ),
    ] {
        assert_eq!(judge(written, None), expected);
    }
}

#[test]
fn one_marker_speaks_for_other_nodes_only_in_a_run_that_marks_so() {
    let written = [(0, "a", 10, "a"), (1, "b", 10, "b"), (0, ".done", 9, "")];
    assert_eq!(judge(&written, None), "unproven: n0/.done n0/a n1/b");
    assert_eq!(judge(&written, Some("one")), "whole: n0/.done n0/a n1/b");
    assert_eq!(
        judge(&written, Some("each")),
        "the part of n1 has no marker"
    );
    assert_eq!(
        judge(&written[..2], None),
        "it has only just stopped changing"
    );
    assert_eq!(judge(&[(0, "a", 31, "a")], None), "unproven: n0/a");
}
