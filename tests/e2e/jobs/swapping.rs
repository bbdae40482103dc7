//! Changing plugins and jobs while they run.

use super::*;

fn component(name: &str) -> Vec<u8> {
    fs::read(repository(&format!("providers/components/{name}.wasm"))).unwrap()
}

#[test]
fn new_policy_hears_of_what_the_old_one_left_outstanding() {
    let mut rig = Rig::local(1, json!({"policy": dormant()}));
    let _watch = rig.watch_past_first_pass();
    rig.append(0, "before", "x");
    rig.set_policy(live());
    let swaps = rig.sandbox.run(&["reload", "--json"]).ok().json();
    assert_eq!(
        (swaps.as_array().unwrap().len(), &swaps[0]["plugin"]),
        (1, &json!("live"))
    );
    assert!(swaps[0]["swap_seconds"].as_f64().unwrap() > 0.0);
    rig.wait_for("before", "x");

    rig.set_policy(policy("live", json!({"debounce": "1h"})));
    rig.sandbox.run(&["reload"]).ok();
    rig.append(0, "between", "x");
    wait_until("the slow policy has heard", || {
        rig.hop(0)["outstanding"]["paths"] == json!(["between"])
    });
    rig.set_policy(live());
    rig.wait_for("between", "x");
}

#[test]
fn overwritten_component_is_swapped_in_unasked_and_can_be_rolled_back() {
    let mut rig = Rig::local(1, json!({"policy": policy("./mine.wasm", json!({}))}));
    rig.sandbox.write("mine.wasm", component("periodic"));
    let mut watch = rig.watch_past_first_pass();
    let digest = || rig.sandbox.run(&["reload", "--json"]).ok().json()[0]["digest"].take();
    let first = digest();
    rig.sandbox
        .run(&["plugin", "rollback"])
        .exits(1)
        .says("no such swap");

    rig.append(0, "x", "x");
    rig.sandbox.write("mine.wasm", component("live"));
    rig.wait_for("x", "x");
    assert_eq!(
        rig.sandbox
            .run(&["plugin", "rollback", "job", "--json"])
            .ok()
            .json()[0]["digest"],
        first
    );

    // An edit elsewhere in the config does not bring back what was rolled back. A reload does.
    rig.config["sync"]["other"] = json!({"from": "*:other", "to": "./other"});
    rig.save();
    watch.wait_for("\"started\"");
    let swaps = rig.sandbox.run(&["reload", "--json"]).ok().json();
    assert_eq!(
        (&swaps[0]["outcome"], &swaps[1]["outcome"]),
        (&json!("swapped"), &json!("unchanged"))
    );
}

#[test]
fn broken_policy_is_refused_and_the_old_one_stays() {
    let mut rig = Rig::local(1, json!({"policy": live()}));
    rig.sandbox.write("junk.wasm", "not a component");
    let _watch = rig.watch();
    for (broken, cause) in [
        (policy("./junk.wasm", json!({})), "junk.wasm"),
        (policy("local", json!({})), "provider"),
        (policy("periodic", json!({"every": true})), "every"),
        (rogue("trap", "start"), "gives up"),
        (rogue("spin", "start"), "rogue-policy"),
    ] {
        rig.set_policy(broken);
        rig.sandbox
            .run(&["reload"])
            .exits(2)
            .says("refused")
            .says(cause);
        let status = rig.status();
        assert!(
            status["policy"] == "live" && status["refused"].as_str().unwrap().contains(cause),
            "{status}"
        );
    }
    rig.append(0, "x", "x");
    rig.wait_for("x", "x");
}

#[test]
fn watch_outlives_a_broken_config_and_can_still_be_reached() {
    let rig = Rig::local(1, json!({"policy": dormant()}));
    let _watch = rig.watch_past_first_pass();
    rig.sandbox.write("nodeferry.yaml", "cluster: [");
    rig.sandbox.run(&["reload"]).exits(2).says("nodeferry.yaml");
    assert!(
        rig.status()["refused"]
            .as_str()
            .unwrap()
            .contains("nodeferry.yaml")
    );
    rig.append(0, "x", "x");
    rig.sandbox.run(&["flush"]).ok();
    rig.assert_holds("x", "x");

    rig.save();
    wait_until("the mended config is taken", || {
        rig.status()["refused"].is_null()
    });
}

#[test]
fn rollback_ends_a_policys_failing() {
    let mut rig = Rig::local(1, json!({"policy": live()}));
    let _watch = rig.watch();
    rig.set_policy(rogue("spin", "later"));
    wait_until("the policy fails", || {
        rig.status()["policy_error"].is_string()
    });
    rig.sandbox
        .run(&["hint", "anything"])
        .exits(1)
        .says("is failing");
    rig.sandbox.run(&["plugin", "rollback"]).ok();
    let status = rig.status();
    assert_eq!(
        (&status["policy"], &status["policy_error"]),
        (&json!("live"), &Value::Null)
    );
}

#[test]
fn provider_is_checked_swapped_and_rolled_back_under_a_running_job() {
    let mut rig = Rig::local(1, json!({"policy": live()}));
    let mut watch = rig.watch();
    rig.sandbox.write("mine.wasm", component("local"));
    // Only a built-in gets grants unasked, so this one's trial list is denied.
    rig.config["provider"] = json!({"plugin": "./mine.wasm"});
    rig.save();
    rig.sandbox
        .run(&["reload"])
        .exits(2)
        .says("provider: refused");
    rig.append(0, "a", "x");
    rig.wait_for("a", "x");

    rig.config["provider"]["grants"] = json!({"connect": {"local": true}});
    rig.save();
    wait_until("it is swapped", || {
        events(&mut watch, "swap")
            .iter()
            .any(|swap| swap["outcome"] == "swapped")
    });
    rig.sandbox.run(&["up", "worker=2"]).ok();
    rig.nodes = rig.sandbox.node_ids();
    rig.append(1, "b", "x");
    rig.wait_for("b", "x");
    assert_eq!(
        rig.sandbox
            .run(&["plugin", "rollback", "--provider", "--json"])
            .ok()
            .json()[0]["plugin"],
        "local"
    );
    assert_eq!(events(&mut watch, "node-joined").len(), 2);
}

#[test]
fn job_whose_folders_change_starts_again_and_one_that_is_removed_stops() {
    let mut rig = Rig::local(1, json!({"to": "./before", "policy": live()}));
    let mut watch = rig.watch_past_first_pass();
    rig.config["sync"]["job"]["to"] = json!("./results");
    rig.save();
    rig.wait_for("first-0", "x");
    rig.append(0, "after", "x");
    rig.wait_for("after", "x");
    assert_eq!(names(&rig.sandbox.path("before")), ["first-0"]);

    rig.config["sync"] = json!({});
    rig.save();
    watch.wait_for("\"stopped\"");
    assert_eq!(rig.status(), Value::Null);
}

#[test]
fn provider_is_swapped_when_only_a_credential_is_narrowed_or_deleted() {
    let mut rig = Rig::local(1, json!({"policy": dormant()}));
    let bound_to = |hosts: &[&str]| json!({"vendor": {"env": "TOKEN", "hosts": hosts}});
    rig.config["credentials"] = bound_to(&["a.test", "b.test"]);
    rig.save();
    let mut watch = rig.watch();
    for (credentials, swaps) in [(bound_to(&["a.test"]), 1), (json!({}), 2)] {
        rig.config["credentials"] = credentials;
        rig.save();
        wait_until("the provider is swapped", || {
            let all = events(&mut watch, "swap");
            all.iter()
                .filter(|swap| swap["job"].is_null() && swap["outcome"] == "swapped")
                .count()
                == swaps
        });
    }
}

#[test]
fn old_provider_loses_a_deleted_credential_even_if_the_new_one_is_refused() {
    let mut rig = Rig::local(1, json!({"policy": dormant()}));
    rig.config["credentials"] = json!({"vendor": {"env": "TOKEN", "hosts": ["a.test"]}});
    rig.save();
    let mut watch = rig.watch();
    rig.config["credentials"] = json!({});
    rig.config["provider"]["config"] = json!({"mistyped": true});
    rig.save();
    watch.wait_for("without what the config has taken from it");
}
