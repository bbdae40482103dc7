//! The demo, and everything in `examples/` that is about jobs.

use super::*;
use crate::harness::{Namespace, Pod};
use crate::minio::Minio;

#[test]
fn demo_swaps_policies_and_leaves_only_its_results() {
    let mut sandbox = Sandbox::new();
    sandbox.set("TMPDIR", sandbox.path(""));
    let demo = sandbox
        .run(&["demo", "--json"])
        .ok()
        .says("checkpoints")
        .says("terminated");
    assert!(!demo.stderr.contains("error"), "{demo}");
    let results = PathBuf::from(demo.json()["results"].as_str().unwrap());
    assert_eq!(
        names(results.parent().unwrap()),
        ["nodeferry.yaml", "results", "train.sh"]
    );
    assert_eq!(names(&results).len(), 3);
    for node in names(&results) {
        assert_eq!(
            names(&results.join(&node)),
            [".nodeferry", "checkpoint_50", "checkpoint_60", "train.log"]
        );
        assert!(
            fs::read_to_string(results.join(node).join("train.log"))
                .unwrap()
                .ends_with("finished\n")
        );
    }
    let works_there = |process: &String| {
        fs::read_link(format!("/proc/{process}/cwd"))
            .is_ok_and(|cwd| cwd.starts_with(sandbox.path("")))
    };
    wait_until("no process is left", || {
        !names(Path::new("/proc")).iter().any(works_there)
    });
}

fn example(sandbox: Sandbox, file: &str, edit: impl Fn(String) -> String) -> Rig {
    sandbox.write(
        "nodeferry.yaml",
        edit(fs::read_to_string(repository(file)).unwrap()),
    );
    sandbox.run(&["up"]).ok();
    Rig {
        nodes: sandbox.node_ids(),
        sandbox,
        config: Value::Null,
    }
}

#[test]
fn live_example_sends_code_out_and_brings_logs_back() {
    let rig = example(Sandbox::new(), "examples/live.yaml", |text| text);
    let _watch = rig.watch();
    for skipped_or_sent in ["src/__pycache__/train.pyc", "src/train.py"] {
        rig.sandbox.write(skipped_or_sent, "x");
    }
    let code = rig.sandbox.node_home(&rig.nodes[1]).join("src");
    wait_until("the code is on a node", || names(&code) == ["train.py"]);
    rig.append(1, "train.log", "x");
    rig.wait_for(&format!("{}/train.log", rig.nodes[1]), "x");
}

#[test]
fn outsiders_policy_copies_once_its_budget_is_spent() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "components/budget.wasm",
        fs::read(repository("examples/budget/components/budget.wasm")).unwrap(),
    );
    let rig = example(sandbox, "examples/budget/nodeferry.yaml", |text| text);
    let _watch = rig.watch();
    rig.append(0, "small", "x");
    wait_until("it is outstanding", || {
        rig.hop(0)["outstanding"]["files"] == 1
    });
    assert!(!rig.result("small").exists());
    rig.append(0, "large", noise("weights", 1_000_000));
    rig.wait_for("small", "x");
}

#[test]
#[ignore = "needs the test cluster and MinIO: run tests/run"]
fn checkpoints_example_carries_a_checkpoint_from_a_pod_to_the_bucket() {
    let (namespace, minio) = (Namespace::new(), Minio::start());
    let mut sandbox = namespace.sandbox();
    minio
        .env()
        .iter()
        .for_each(|(name, value)| sandbox.set(name, value));
    let here = |text: String| {
        text.replace("busybox:1", Pod::IMAGE)
            .replace("s3://experiments/tuning", &minio.url("run"))
    };
    let rig = example(sandbox, "examples/checkpoints.yaml", here);
    let _watch = rig.watch();
    let write = "mkdir -p /tmp/results/t/checkpoint_1 && cd /tmp/results/t/checkpoint_1 && echo w > weights && touch .done";
    namespace.shell(&rig.nodes[0], write).ok();
    wait_until("it is in the bucket", || {
        minio.names("run") == ["t/checkpoint_1/.done", "t/checkpoint_1/weights"]
    });
    rig.sandbox.run(&["down", "--yes"]).ok();
}
