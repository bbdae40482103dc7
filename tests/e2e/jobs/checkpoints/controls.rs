//! What else a policy can do, and what it is refused.

use std::fs;
use std::io::Write;

use serde_json::{Value, json};

use super::super::{Rig, events, policy};
use crate::harness::{Run, Running, repository, wait_until};

fn plugin(path: &str, config: Value) -> Value {
    policy(repository(path).to_str().unwrap(), config)
}

fn rogue(config: Value) -> Value {
    plugin("tests/plugins/components/rogue-policy.wasm", config)
}

fn judge(misdeed: &str) -> Value {
    plugin(
        "tests/plugins/components/rogue-judge.wasm",
        json!({"misdeed": misdeed}),
    )
}

fn granted(mut policy: Value, read: Value) -> Value {
    policy["grants"] = json!({"read": read});
    policy
}

/// Names the config, which then needs no consent to its grants.
fn watch(rig: &Rig) -> Running {
    let mut watch = rig
        .sandbox
        .command(&["-f", "nodeferry.yaml", "watch", "--json"])
        .start();
    watch.wait_for("\"watching\"");
    watch
}

#[track_caller]
fn wait_for_failure(watch: &mut Running, text: &str) {
    wait_until(&format!("the policy fails with {text}"), || {
        events(watch, "policy-failed")
            .iter()
            .any(|it| it["error"].as_str().unwrap().contains(text))
    });
}

#[test]
fn policy_reads_only_within_its_grant() {
    let reading =
        |length: u32, path: &str| rogue(json!({"misdeed": {"read": length}, "path": path}));
    let grant = json!({"files": ["*.json"], "bytes": "4Ki"});
    for (policy, refusal) in [
        (granted(reading(100, "a/metrics.json"), grant.clone()), None),
        (
            reading(100, "a/metrics.json"),
            Some("no grant to read a/metrics.json"),
        ),
        (
            granted(reading(100, "secret"), grant.clone()),
            Some("no grant to read secret"),
        ),
        (
            granted(reading(5000, "a/metrics.json"), grant.clone()),
            Some("no grant to read over 4096 bytes"),
        ),
        (
            granted(reading(100, "../outside.json"), grant.clone()),
            Some("its read was refused"),
        ),
    ] {
        let mut rig = Rig::local(0, json!({}));
        ["results/a/metrics.json", "results/secret", "outside.json"]
            .iter()
            .for_each(|path| drop(rig.sandbox.write(path, "contents")));
        rig.set_policy(policy);
        let mut watch = watch(&rig);
        match refusal {
            None => watch.wait_for("read contents"),
            Some(refusal) => {
                wait_for_failure(&mut watch, refusal);
                watch.signal(rustix::process::Signal::TERM);
                assert!(!watch.wait().stderr.contains("read contents"));
            }
        }
    }
}

#[test]
fn declaration_that_breaks_a_promise_is_refused_and_reported() {
    for (misdeed, nodes, is_open, refusal) in [
        ("none", 1, true, "still being written"),
        ("none", 2, false, "named save-1/weights twice"),
        ("invent", 1, false, "that part has no elsewhere"),
        ("read", 1, false, "no grant to read save-1/weights"),
    ] {
        let rig = Rig::local(nodes, json!({"policy": judge(misdeed)}));
        (0..nodes as usize)
            .for_each(|node| rig.write(node, "save-1/weights", format!("of node {node}")));
        let mut open =
            is_open.then(|| fs::File::create(rig.out(0).join("save-1/weights")).unwrap());
        open.iter_mut()
            .for_each(|file| file.write_all(b"half").unwrap());
        rig.flush().says("unfinished");
        assert_eq!(rig.visible(), [""; 0]);
        let mut watch = rig.watch();
        rig.flush();
        wait_for_failure(&mut watch, refusal);
    }
}

#[test]
fn outsiders_policy_has_its_checkpoints_committed() {
    let rig = Rig::local(2, json!({"policy": judge("none")}));
    (0..2).for_each(|node| rig.write(node, &format!("save-1/part-{node}"), "x"));
    rig.flush();
    assert_eq!(rig.states(), ["save-1 whole"]);
    assert_eq!(rig.inside("save-1"), ["part-0", "part-1"]);
}

#[test]
fn skip_outlasts_a_flush_only_if_the_job_allows_it() {
    for may_skip in [false, true] {
        let rig = Rig::local(
            1,
            json!({"may_skip": may_skip, "policy": rogue(json!({"misdeed": "skip"}))}),
        );
        ["large", "small"]
            .iter()
            .for_each(|name| rig.write(0, name, name));
        let _watch = rig.watch();
        rig.wait_for("small", "small");
        assert_eq!(rig.visible(), ["small"]);
        assert_eq!(
            rig.status()["skipped"],
            json!([{"path": "large", "reason": "it is too dear"}])
        );

        let flushed = rig.flush();
        assert_eq!(rig.result("large").exists(), !may_skip);
        if may_skip {
            flushed.says("large was not copied");
            rig.sandbox.run(&["hint", "lift"]).ok();
            rig.wait_for("large", "large");
        }
    }
}

#[test]
fn policy_remembers_across_a_restart_and_hears_a_hints_value() {
    let rig = Rig::local(1, json!({"policy": rogue(json!({"misdeed": "count"}))}));
    for (value, sum) in [("3", 3), ("4", 7)] {
        let mut watch = rig.watch();
        rig.sandbox.run(&["hint", "add", "--value", value]).ok();
        watch.wait_for(&format!("the sum is {sum}"));
        rig.flush();
    }
}

#[test]
fn example_sends_no_large_file_during_working_hours() {
    let hours = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 3600;
    let is_weekday = (hours / 24 + 3) % 7 < 5;
    let config = json!({"largest": 5, "from": 0, "until": 24});
    let rig = Rig::local(
        1,
        json!({"policy": plugin("examples/working-hours/components/working-hours.wasm", config)}),
    );
    rig.write(0, "large", "over five bytes");
    rig.write(0, "small", "s");
    let mut watch = rig.watch();
    wait_until("a pass has ended", || {
        !events(&mut watch, "pass-finished").is_empty()
    });
    assert_eq!(rig.result("large").exists(), !is_weekday);
    rig.flush();
    rig.assert_holds("large", "over five bytes");
}

#[test]
fn policy_config_is_set_on_the_command_line() {
    let rig = Rig::local(1, json!({}));
    let arguments = ["sync", "*:out", "other", "--watch", "--policy-config"];
    rig.sandbox
        .command(&arguments)
        .arg("{kep: 1}")
        .run()
        .exits(2)
        .says("keep");
    let mut watch = rig
        .sandbox
        .command(&arguments)
        .args(["{marker: OK}", "--json"])
        .start();
    rig.write(0, "checkpoint-1/OK", "");
    watch.wait_for("\"committed\"");
}
