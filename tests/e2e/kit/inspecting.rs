//! `plugin inspect` and `plugin list`.

use serde_json::{Value, json};

use super::{fixture, repository};
use crate::harness::Sandbox;

#[test]
fn grants_that_inspect_shows_work_when_pasted() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "mine.wasm",
        std::fs::read(repository("providers/components/local.wasm")).unwrap(),
    );
    let config = "cluster: c\nnode_types: {worker: {}}\nprovider:\n  plugin: ./mine.wasm\n";
    sandbox.write("nodeferry.yaml", config);
    sandbox.run(&["up"]).exits(1).says("has no grant");
    let shown = sandbox.run(&["plugin", "inspect"]).ok().text();
    let grants = shown
        .lines()
        .skip_while(|line| *line != "grants:")
        .map(|line| format!("  {line}\n"));
    sandbox.write(
        "nodeferry.yaml",
        config.to_owned() + &grants.collect::<String>(),
    );
    sandbox.run(&["up"]).ok();
}

#[test]
fn inspect_shows_the_grants_of_a_config_and_the_schema_even_if_it_is_refused() {
    let sandbox = Sandbox::new();
    let plugin = repository("examples/cloud-rust/components/cloud-rust.wasm")
        .display()
        .to_string();
    let inspect =
        |more: &[&str]| sandbox.run(&[&["plugin", "inspect", "--json", &plugin], more].concat());
    let typical = inspect(&[]).ok().json();
    let sum = sandbox
        .program("sha256sum")
        .arg(&plugin)
        .output()
        .unwrap()
        .stdout;
    assert_eq!(
        typical["digest"],
        format!("sha256:{}", String::from_utf8_lossy(&sum[..64]))
    );
    assert_eq!(
        [&typical["name"], &typical["version"], &typical["kind"]],
        ["cloud-rust", "0.1.0", "provider"]
    );
    assert_eq!(typical["grants"]["http"][0]["url"], "https://cloud.example");

    let own = inspect(&["--config", "{url: 'https://own.example'}"])
        .ok()
        .json();
    assert_eq!(
        own["grants"],
        json!({"http": [{"url": "https://own.example", "credentials": ["cloud"]}]})
    );
    assert_eq!(
        [&typical["grants_for_config"], &own["grants_for_config"]],
        [false, true]
    );
    let refused = inspect(&["--config", "{ulr: x}"])
        .exits(2)
        .says("did you mean `url`")
        .json();
    assert_eq!(refused["config_schema"]["required"], json!(["url"]));
    inspect(&["--config", "{"])
        .exits(2)
        .says("--config is not YAML");

    let wrong = sandbox
        .run(&["plugin", "inspect", "--json", &fixture("wrong-provider")])
        .ok()
        .json();
    assert_eq!(
        wrong["optional_interfaces"],
        json!(["lifecycle", "diagnose"])
    );
    sandbox
        .run(&["plugin", "inspect"])
        .exits(2)
        .says("Name a plugin");
}

#[test]
fn list_has_the_built_ins_and_the_configs_own() {
    let (sandbox, policy) = (Sandbox::new(), fixture("wrong-policy"));
    let job = json!({"from": "*:a", "to": "./a", "policy": {"plugin": policy}});
    let config =
        json!({"cluster": "c", "provider": {"plugin": "./missing.wasm"}, "sync": {"a": job}});
    sandbox.write("nodeferry.yaml", config.to_string());
    let listed = sandbox
        .run(&["plugin", "list", "--json"])
        .exits(1)
        .says("missing.wasm")
        .json();
    let row = |plugin: &Value| {
        ["name", "kind", "source"]
            .map(|key| plugin[key].as_str().unwrap())
            .join(" ")
    };
    let rows: Vec<_> = listed.as_array().unwrap().iter().map(row).collect();
    for expected in [
        "kubernetes provider built-in",
        "live policy built-in",
        &format!("wrong-policy policy {policy}"),
    ] {
        assert_eq!(
            rows.iter().filter(|row| *row == expected).count(),
            1,
            "{rows:?}"
        );
    }
}
